"""What the settings allow the tools to do: the workspace, and the policy."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from qi_core._hooks.specs import hookimpl
from qi_core._load.settings import Settings
from qi_core._protocols import Workspace
from qi_core._store import SessionStore
from qi_core._tools import Tool
from qi_core.config import Config, Layer
from qi_core.errors import ConfigError
from qi_core.extensions import permissions
from qi_core.extensions._context_files import local_files
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace
from qi_core.workspaces._sandbox import NoSandbox

_MORE = "additionalDirectories"


class _Unconfined:
    """Stands in for a sandbox that was asked for but not required, where there is none."""

    __name__ = "sandbox"

    def __init__(self, read_only: bool, why: str) -> None:
        self._read_only = read_only
        self._why = why.partition(". ")[0]

    @hookimpl
    def qi_notices(self) -> list[str]:
        instead = "commands are not confined, and have the network. The file tools are confined"
        if self._read_only:
            instead = "only the tools that change nothing are offered"
        return [f"{self._why}. So {instead}."]

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        return [it for it in tools if it.read_only or not self._read_only]


def make_workspace(
    config: Config,
    settings: Settings,
    readable: Iterable[Path],
    store: SessionStore,
    env: Mapping[str, str],
) -> tuple[Workspace, list[object]]:
    """Return the workspace, and any plugin that has to make up for what it lacks.

    `env` is for commands that run with no sandbox.
    """
    mode = settings.sandbox.mode
    outside = (it for it in config._readable if not it.resolve().is_relative_to(config.cwd))
    readable, writable = [*readable, *outside], _paths(config.layers(_MORE), _MORE)
    if mode == "danger-full-access":
        return LocalWorkspace(config.cwd, env=env, readable=readable, writable=writable), []
    readable += readable_in_sandbox(config)
    # A command that could write to the store could approve itself.
    location = getattr(store, "location", None)
    sessions = location if mode == "workspace-write" and isinstance(location, Path) else None
    try:
        return SandboxWorkspace(
            config.cwd,
            read_only=mode == "read-only",
            network=settings.sandbox.network,
            readable=readable,
            writable=writable,
            hidden=filter(None, [config.user_folder, sessions]),
        ), []
    except NoSandbox as error:
        if settings.sandbox.required:
            raise
        plain = LocalWorkspace(config.cwd, readable=readable, writable=writable)
        return plain, [_Unconfined(mode == "read-only", str(error))]


def context_file_paths(config: Config, sandboxed: bool) -> list[Path]:
    """Return the context files, which the model may need to read if it was given only an index."""
    files = local_files(config.cwd, config.user_folder.resolve(), sandboxed)
    return [
        file
        for file, boundary in files
        if file.is_file() and file.resolve().is_relative_to(boundary)
    ]


def readable_in_sandbox(config: Config) -> list[Path]:
    """Return the paths of `sandbox.readable`."""
    return _paths(config.layers("sandbox", "readable")[-1:], "sandbox", "readable")


def _paths(layers: Iterable[Layer], *key: str) -> list[Path]:
    return [of.folder / os.path.expanduser(it) for of in layers for it in of.read(list[str], *key)]


def permissions_plugin(config: Config, settings: Settings) -> object:
    assert settings.permissions
    try:
        return permissions(**settings.permissions.model_dump())
    except ConfigError as error:
        sources = " or ".join(layer.source for layer in config.layers("permissions"))
        raise ConfigError(f"{sources} is wrong at permissions: {error}") from None
