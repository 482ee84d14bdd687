"""What the settings allow the tools to do: the workspace, and the policy."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

from qi_core._settings import Settings, UserFiles
from qi_core._store import SessionStore
from qi_core._workspace import SandboxMode, Workspace
from qi_core.errors import ConfigError
from qi_core.extensions import permissions
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace


def mode(given: SandboxMode | None, settings: Settings) -> SandboxMode:
    if given not in (None, *(modes := get_args(SandboxMode))):
        raise ConfigError(f"{given!r:.60} is not a sandbox mode. Use {', '.join(modes)}.")
    return given or settings.sandbox.mode


def workspace(
    root: Path,
    mode: SandboxMode,
    files: UserFiles,
    environ: Mapping[str, str],
    readable: Iterable[Path],
    store: SessionStore,
) -> Workspace:
    if mode == "danger-full-access":
        return LocalWorkspace(root, env=environ, readable=readable)
    settings = files.settings.sandbox
    # A command that could write to the store could approve itself.
    sessions = getattr(store, "_place", None) if mode == "workspace-write" else None
    return SandboxWorkspace(
        root,
        read_only=mode == "read-only",
        network=settings.network,
        readable=[*readable, *(files.folder / os.path.expanduser(it) for it in settings.readable)],
        hidden=filter(None, [files.folder, sessions]),
    )


def policy(files: UserFiles) -> list[object]:
    if not (rules := files.settings.permissions):
        return []
    try:
        return [permissions(**rules.model_dump())]
    except ConfigError as error:
        raise ConfigError(f"{files.folder / 'settings.json'}: {error}") from None
