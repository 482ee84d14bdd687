"""What the settings allow the tools to do: the workspace, and the policy."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

from qi_core._settings import UserFiles
from qi_core._workspace import SandboxMode, Workspace
from qi_core.errors import ConfigError
from qi_core.extensions import permissions
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace


def workspace(
    root: Path,
    mode: SandboxMode | None,
    files: UserFiles,
    environ: Mapping[str, str],
    readable: Iterable[Path],
) -> Workspace:
    settings = files.settings.sandbox
    mode = settings.mode if mode is None else mode
    if mode not in (modes := get_args(SandboxMode)):
        raise ConfigError(f"{mode!r:.60} is not a sandbox mode. Use {', '.join(modes)}.")
    if mode == "danger-full-access":
        return LocalWorkspace(root, env=environ, readable=readable)
    return SandboxWorkspace(
        root,
        read_only=mode == "read-only",
        network=settings.network,
        readable=[*readable, *(files.folder / os.path.expanduser(it) for it in settings.readable)],
        hidden=[files.folder],
    )


def policy(files: UserFiles) -> list[object]:
    if not (rules := files.settings.permissions):
        return []
    try:
        return [permissions(**rules.model_dump())]
    except ConfigError as error:
        raise ConfigError(f"{files.folder / 'settings.json'}: {error}") from None
