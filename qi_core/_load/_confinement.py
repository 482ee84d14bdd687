"""What the settings allow the tools to do: the workspace, and the policy."""

import os
from collections.abc import Iterable
from pathlib import Path

from qi_core._load._settings import Settings
from qi_core._store import SessionStore
from qi_core._workspace import Workspace
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.extensions import permissions
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace


def workspace(
    config: Config, settings: Settings, readable: Iterable[Path], store: SessionStore
) -> Workspace:
    mode = settings.sandbox.mode
    outside = (it for it in config._readable if not it.resolve().is_relative_to(config.cwd))
    readable = [*readable, *outside]
    if mode == "danger-full-access":
        return LocalWorkspace(config.cwd, env=dict(os.environ), readable=readable)
    for layer in config.layers("sandbox", "readable")[-1:]:
        readable += [layer.folder / os.path.expanduser(it) for it in settings.sandbox.readable]
    # A command that could write to the store could approve itself.
    sessions = getattr(store, "_place", None) if mode == "workspace-write" else None
    return SandboxWorkspace(
        config.cwd,
        read_only=mode == "read-only",
        network=settings.sandbox.network,
        readable=readable,
        hidden=filter(None, [config.user_folder, sessions]),
    )


def policy(config: Config, settings: Settings) -> object:
    assert settings.permissions
    try:
        return permissions(**settings.permissions.model_dump())
    except ConfigError as error:
        sources = " or ".join(layer.source for layer in config.layers("permissions"))
        raise ConfigError(f"{sources} is wrong at permissions: {error}") from None
