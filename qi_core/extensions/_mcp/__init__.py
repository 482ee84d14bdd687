"""The plugin that offers the tools of MCP servers, as deferred tools."""

import asyncio
import importlib.util
import math
import os
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from qi_core import Tool, hookimpl
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Layer, Section
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._mcp.adapting import prefixes
from qi_core.extensions._mcp.declaration import Declaration, declared
from qi_core.extensions._mcp.server import Server
from qi_core.extensions._shared.programs import PROJECT_VARIABLE
from qi_core.masking import Masker

_NO_SDK = "It needs the extra mcp. In a clone: pip install '.[mcp]'"


class Settings(Section):
    connect_timeout_ms: PositiveInt = 30_000


class _Servers:
    """The servers that are declared, and /mcp. With none, this is all that there is."""

    __name__ = "mcp"

    def __init__(
        self,
        layers: Sequence[tuple[Layer, Path]],
        environ: Mapping[str, str],
        seconds: float,
        mask: Callable[[str], str],
    ) -> None:
        self.servers: dict[str, Server] = {}
        self.skipped: dict[str, str | None] = {}
        """Why each of the others is not used; None if it is disabled."""
        self.remarks: list[str] = []
        self.hook_timeout = seconds + 30
        self._mask = mask
        last = {k: it for it in layers for k in it[0].read(dict[str, Any], "mcpServers")}
        for name, prefix in prefixes(last).items():
            try:
                server, private = declared(last[name][0], name, last[name][1], environ)
                if server.is_off:
                    self.skipped[name] = None
                else:
                    _check(server)
                    own_mask = partial(self._mask_with, Masker(private))
                    self.servers[name] = Server(name, prefix, server, own_mask, seconds)
            except ConfigError as error:
                self.skipped[name] = str(error)

    def _mask_with(self, masker: Masker, text: str) -> str:
        return self._mask(masker.mask(text))

    @hookimpl
    def qi_notices(self) -> list[str]:
        notices = [
            f"The MCP server {k} is skipped. {why}" for k, why in self.skipped.items() if why
        ]
        for name, server in self.servers.items():
            if server.failure:
                notices.append(f"The MCP server {name} failed. {server.failure}")
            notices += server.left_out
        return [*map(self._mask, [*notices, *self.remarks])]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Show the MCP servers; or `tools NAME`, or `reconnect NAME`"
        return [Command(name="mcp", description=description, function=self._run)]

    async def _run(self, call: Invocation) -> Outcome:
        action, _, name = call.arguments.partition(" ")
        if action not in ("", "tools", "reconnect"):
            raise InvalidInput("/mcp takes nothing, tools [NAME] or reconnect [NAME].")
        if (name := name.strip()) and name not in self.servers:
            names = ", ".join(self.servers) or "none"
            raise InvalidInput(f"{name!r:.60} is no MCP server in use. Those are: {names}.")
        chosen = [self.servers[name]] if name else [*self.servers.values()]
        # The overview waits only for what it starts, so that a single look tells how that ended.
        awaited = [it for it in chosen if action or it.state != "connecting"]
        await asyncio.gather(
            *(it.reconnect() if action == "reconnect" else it.ready() for it in awaited)
        )
        if action != "tools":
            return self._overview(failed=bool(action) and any(it.failure for it in chosen))
        tools = [tool for server in chosen for tool in server.tools]
        rows = [[it.name, f"{it.description:.100}"] for it in tools]
        data = [{"name": it.name, "description": it.description} for it in tools]
        return Outcome(table=Table(columns=["Tool", "Description"], rows=rows), data=data)

    def _overview(self, *, failed: bool) -> Outcome:
        data = [
            {
                "name": k,
                "transport": it.declared.transport,
                "state": it.state,
                "tools": len(it.tools),
            }
            for k, it in self.servers.items()
        ]
        for name, why in self.skipped.items():
            state = "skipped" if why else "disabled"
            data.append({"name": name, "transport": "", "state": state, "tools": 0})
        if not data:
            text = "There are no MCP servers. Add one to mcpServers in settings.json."
            return Outcome(text=text, data=[])
        rows = [[*map(str, it.values())] for it in data]
        table = Table(columns=["Server", "Transport", "State", "Tools"], rows=rows)
        return Outcome(table=table, data=data, failed=failed)


class _Connected(_Servers):
    """Those, and their tools. They start with the first request that offers a search."""

    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self) -> AsyncIterator[None]:
        for server in self.servers.values():
            server.forget_inherited()
        try:
            yield
        finally:
            await asyncio.gather(*(it.stop() for it in self.servers.values()))

    @hookimpl
    def qi_context(self, tools: Sequence[Tool]) -> Mapping[str, str] | None:
        if not self.servers or all(it.name != "tool_search" for it in tools):
            return None
        for server in self.servers.values():
            if not server.failure:
                server.start()
        return {"MCP servers": f"{', '.join(self.servers)}. Find their tools with tool_search."}

    @hookimpl
    async def qi_find_tools(self, names: Set[str] | None) -> list[Tool]:
        wanted = [
            server
            for server in self.servers.values()
            if names is None or any(name.startswith(server.prefix) for name in names)
        ]
        await asyncio.gather(*(it.ready() for it in wanted))
        return [tool for server in wanted for tool in server.tools]


def _check(server: Declaration) -> None:
    """Find what is wrong at once, since a short run may end before a connection has failed."""
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError(_NO_SDK)
    if server.transport == "stdio":
        if not os.path.isdir(server.cwd):
            raise ConfigError(f"Its cwd, {server.cwd}, is not a folder.")
        if not shutil.which(server.command, path=server.env.get("PATH")):
            word = server.command.split()[0] + " ..." * (" " in server.command)
            raise ConfigError(f"There is no program {word}. Install it; arguments go in args.")


def mcp_servers(
    servers: Mapping[str, Mapping[str, Any]],
    *,
    cwd: str | os.PathLike[str] = ".",
    connect_timeout: float = 30,
) -> object:
    """Return the plugin for servers that are written as in `mcpServers`. It serves one runtime.

    Their programs start in `cwd`, outside any sandbox. It needs the extra `mcp`.
    """
    is_number = isinstance(connect_timeout, int | float) and not isinstance(connect_timeout, bool)
    if not (is_number and 0 < connect_timeout < math.inf):
        raise ConfigError(f"connect_timeout= is {connect_timeout!r:.60}; give seconds, over 0.")
    folder = Path(cwd).expanduser().absolute()
    layer = Layer(scope="flag", source="mcp_servers()", folder=folder, data={"mcpServers": servers})
    plugin = _Connected([(layer, folder)], os.environ, connect_timeout, str)
    for name, why in plugin.skipped.items():
        if why:
            raise ConfigError(f"The MCP server {name} cannot be used. {why}")
    return plugin


@hookimpl
def qi_setup(config: Config) -> list[object]:
    layers = config.layers("mcpServers")
    places = [(it, config.working_folder(it)) for it in layers]
    seconds = config.read(Settings, "mcp").connect_timeout_ms / 1000
    environ = {**config.environ, PROJECT_VARIABLE: str(config.project)}
    plugin = (_Connected if layers else _Servers)(places, environ, seconds, config.mask)
    apart = {str(folder) for _, folder in places} - {str(config.cwd), str(config.project)}
    for name, server in plugin.servers.items():
        config.hide(server.declared.model_dump())
        relative = any(it.partition("/")[0] in (".", "..") for it in server.declared.args)
        if relative and server.declared.cwd in apart:
            plugin.remarks.append(
                f"The MCP server {name} starts outside the project, since that is not trusted. "
                f"Begin the paths in its args with ${{{PROJECT_VARIABLE}}}, or /trust the project."
            )
    return [plugin]
