"""The plugin that offers the tools of MCP servers as deferred tools.

`declaration` reads a server's settings, and `server` keeps the server's state and tools from one
connection to the next. Only `connection` imports the MCP SDK, when a server is first started.
"""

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
from qi_core.extensions._mcp.conversion import tool_prefixes
from qi_core.extensions._mcp.declaration import Declaration, read_declaration
from qi_core.extensions._mcp.server import Server
from qi_core.extensions._shared.programs import PROJECT_VARIABLE
from qi_core.masking import Masker


class Settings(Section):
    """The settings under `mcp`."""

    connect_timeout_ms: PositiveInt = 30_000


class _McpCommand:
    """The declared servers, their notices and /mcp. With no servers, this is the whole plugin.

    Args:
        layers: The layers of settings that declare servers, lowest first, each with the folder in
            which its servers start.
        environ: The values for the variables in declarations.
        connect_timeout: The seconds that a server may take to connect.
        mask: Removes the user's keys from messages.
    """

    __name__ = "mcp"

    def __init__(
        self,
        layers: Sequence[tuple[Layer, Path]],
        environ: Mapping[str, str],
        connect_timeout: float,
        mask: Callable[[str], str],
    ) -> None:
        self.servers: dict[str, Server] = {}
        self.skipped: dict[str, str | None] = {}
        """The reason why each unused server was skipped, or None if the server is disabled."""
        self.warnings: list[str] = []
        self.hook_timeout = connect_timeout + 30
        self._mask = mask
        # The highest layer that names a server provides its whole declaration.
        sources = {
            name: (layer, folder)
            for layer, folder in layers
            for name in layer.read(dict[str, Any], "mcpServers")
        }
        for name, prefix in tool_prefixes(sources).items():
            layer, folder = sources[name]
            try:
                declaration, secrets = read_declaration(layer, name, folder, environ)
                if declaration.is_off:
                    self.skipped[name] = None
                    continue
                _check_can_start(declaration)
                server_mask = partial(self._mask_with, Masker(secrets))
                self.servers[name] = Server(name, prefix, declaration, server_mask, connect_timeout)
            except ConfigError as error:
                self.skipped[name] = str(error)

    def _mask_with(self, masker: Masker, text: str) -> str:
        return self._mask(masker.mask(text))

    @hookimpl
    def qi_notices(self) -> list[str]:
        notices = [
            f"The MCP server {name} is skipped. {reason}"
            for name, reason in self.skipped.items()
            if reason
        ]
        for name, server in self.servers.items():
            if server.failure:
                notices.append(f"The MCP server {name} failed. {server.failure}")
            notices += server.skipped_tool_notices
        return [self._mask(notice) for notice in [*notices, *self.warnings]]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Show the MCP servers; or `tools NAME`, or `reconnect NAME`"
        return [Command(name="mcp", description=description, function=self._run_command)]

    async def _run_command(self, call: Invocation) -> Outcome:
        action, _, name = call.arguments.partition(" ")
        if action not in ("", "tools", "reconnect"):
            raise InvalidInput("/mcp takes nothing, tools [NAME] or reconnect [NAME].")
        servers = self._select_servers(name.strip())
        if action == "tools":
            await asyncio.gather(*(server.wait_until_ready() for server in servers))
            return _tool_table([tool for server in servers for tool in server.tools])
        if action == "reconnect":
            await asyncio.gather(*(server.reconnect() for server in servers))
            return self._server_table(failed=any(server.failure for server in servers))
        # The overview waits for the servers that it starts, so that one /mcp shows whether they
        # work. It does not wait for those that were already connecting.
        waited_for = [server for server in servers if server.state != "connecting"]
        await asyncio.gather(*(server.wait_until_ready() for server in waited_for))
        return self._server_table(failed=False)

    def _select_servers(self, name: str) -> list[Server]:
        """Return the server with this name, or every server if the name is empty."""
        if not name:
            return list(self.servers.values())
        if name not in self.servers:
            names = ", ".join(self.servers) or "none"
            raise InvalidInput(f"{name!r:.60} is not an MCP server in use. Those are: {names}.")
        return [self.servers[name]]

    def _server_table(self, *, failed: bool) -> Outcome:
        data = [
            {
                "name": name,
                "transport": server.declaration.transport,
                "state": server.state,
                "tools": len(server.tools),
            }
            for name, server in self.servers.items()
        ]
        for name, reason in self.skipped.items():
            state = "skipped" if reason else "disabled"
            data.append({"name": name, "transport": "", "state": state, "tools": 0})
        if not data:
            text = "There are no MCP servers. Add one to mcpServers in settings.json."
            return Outcome(text=text, data=[])
        rows = [[str(value) for value in item.values()] for item in data]
        table = Table(columns=["Server", "Transport", "State", "Tools"], rows=rows)
        return Outcome(table=table, data=data, failed=failed)


class _McpPlugin(_McpCommand):
    """The full plugin, which also offers the servers' tools.

    The servers start with the first request that offers `tool_search`.
    """

    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self) -> AsyncIterator[None]:
        for server in self.servers.values():
            server.reset_after_fork()
        try:
            yield
        finally:
            await asyncio.gather(*(server.stop() for server in self.servers.values()))

    @hookimpl
    def qi_context(self, tools: Sequence[Tool]) -> Mapping[str, str] | None:
        if not self.servers or all(tool.name != "tool_search" for tool in tools):
            return None
        for server in self.servers.values():
            if not server.failure:
                server.start()
        return {"MCP servers": f"{', '.join(self.servers)}. Find their tools with tool_search."}

    @hookimpl
    async def qi_find_tools(self, names: Set[str] | None) -> list[Tool]:
        servers = [
            server
            for server in self.servers.values()
            if names is None or any(name.startswith(server.prefix) for name in names)
        ]
        await asyncio.gather(*(server.wait_until_ready() for server in servers))
        return [tool for server in servers for tool in server.tools]


def _tool_table(tools: Sequence[Tool]) -> Outcome:
    rows = [[tool.name, f"{tool.description:.100}"] for tool in tools]
    data = [{"name": tool.name, "description": tool.description} for tool in tools]
    return Outcome(table=Table(columns=["Tool", "Description"], rows=rows), data=data)


def _check_can_start(declaration: Declaration) -> None:
    """Raise ConfigError for the problems that show without connecting.

    A short run may end before a connection has failed, and the user would then get no notice.
    """
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError("It needs the extra mcp. In a clone: pip install '.[mcp]'")
    if declaration.transport != "stdio":
        return
    if not os.path.isdir(declaration.cwd):
        raise ConfigError(f"Its cwd, {declaration.cwd}, is not a folder.")
    if not shutil.which(declaration.command, path=declaration.env.get("PATH")):
        program = declaration.command.split()[0]  # The other words may hold a key.
        if " " in declaration.command:
            program += " ..."
        raise ConfigError(f"There is no program {program}. Install it; arguments go in args.")


def mcp_servers(
    servers: Mapping[str, Mapping[str, Any]],
    *,
    cwd: str | os.PathLike[str] = ".",
    connect_timeout: float = 30,
) -> object:
    """Return the plugin that offers the tools of MCP servers. Use it in one runtime only.

    It needs the extra `mcp`.

    Args:
        servers: The servers by name, written as in the setting `mcpServers`.
        cwd: The folder in which the servers' programs start. They run outside any sandbox.
        connect_timeout: The seconds that a server may take to connect.
    """
    is_number = isinstance(connect_timeout, int | float) and not isinstance(connect_timeout, bool)
    if not (is_number and 0 < connect_timeout < math.inf):
        raise ConfigError(
            f"connect_timeout= is {connect_timeout!r:.60}. Give a number of seconds above 0."
        )
    folder = Path(cwd).expanduser().absolute()
    layer = Layer(scope="flag", source="mcp_servers()", folder=folder, data={"mcpServers": servers})
    plugin = _McpPlugin([(layer, folder)], os.environ, connect_timeout, mask=str)
    for name, reason in plugin.skipped.items():
        if reason:
            raise ConfigError(f"The MCP server {name} cannot be used. {reason}")
    return plugin


@hookimpl
def qi_setup(config: Config) -> list[object]:
    layers = [(layer, config.working_folder(layer)) for layer in config.layers("mcpServers")]
    connect_timeout = config.read(Settings, "mcp").connect_timeout_ms / 1000
    environ = {**config.environ, PROJECT_VARIABLE: str(config.project)}
    plugin_class = _McpPlugin if layers else _McpCommand
    plugin = plugin_class(layers, environ, connect_timeout, config.mask)
    outside_project = {str(folder) for _, folder in layers} - {str(config.cwd), str(config.project)}
    for name, server in plugin.servers.items():
        declaration = server.declaration
        config.hide(declaration.model_dump())
        has_relative_path = any(arg.partition("/")[0] in (".", "..") for arg in declaration.args)
        if has_relative_path and declaration.cwd in outside_project:
            plugin.warnings.append(
                f"The MCP server {name} starts outside the project, since that is not trusted. "
                f"Begin the paths in its args with ${{{PROJECT_VARIABLE}}}, or /trust the project."
            )
    return [plugin]
