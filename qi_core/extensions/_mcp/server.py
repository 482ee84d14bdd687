"""The state and the tools of one MCP server, which last from one connection to the next."""

import asyncio
import contextvars
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TextIO

from qi_core import Context, Tool, ToolError, ToolResult
from qi_core._util.text_and_json import Json, as_object
from qi_core.errors import ConfigError
from qi_core.extensions._mcp.conversion import portable_schema, safe_names
from qi_core.extensions._mcp.declaration import Declaration
from qi_core.extensions._shared.background import preload

if TYPE_CHECKING:
    from qi_core.extensions._mcp.connection import Connection

_RETRY_SECONDS = 60
"""How long after a failure a tool search tries to connect again. A tool call tries at once."""
_MAX_TOOL_NAME_CHARS = 64
_MAX_DESCRIPTION_CHARS = 4000
_STDERR_READ_BYTES = 8000
_STDERR_SHOWN_CHARS = 400


class Server:
    """One MCP server. It connects on demand, and connects again after a connection is lost.

    Args:
        prefix: The start of the names of the server's tools.
        mask: Removes secrets from messages about the server.
        connect_timeout: The seconds that the server may take to connect and list its tools.
    """

    def __init__(
        self,
        name: str,
        prefix: str,
        declaration: Declaration,
        mask: Callable[[str], str],
        connect_timeout: float,
    ) -> None:
        self.name = name
        self.prefix = prefix
        self.declaration = declaration
        self.tools: Sequence[Tool] = ()
        """The tools are kept when a connection ends, so that a call to one can reconnect."""
        self.failure: str | None = None
        """Why the last connection failed. It is cleared when the server next lists its tools."""
        self.skipped_tool_notices: Sequence[str] = ()
        self._mask = mask
        self._connect_timeout = connect_timeout
        self._task: asyncio.Task[None] | None = None
        """The task that runs the latest connection."""
        self._connection: Connection | None = None
        self._attempt_done = asyncio.Event()
        """Set when the latest attempt to connect has listed the tools, or has failed."""
        self._stopping = False
        self._retry_at = -math.inf
        self._pid = os.getpid()

    def reset_after_fork(self) -> None:
        """In a forked child, leave the connection to the parent. The next call makes a new one."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._task = None
            self._connection = None
            self._stopping = False

    @property
    def state(self) -> str:
        """The state that /mcp shows."""
        if self._task and not self._attempt_done.is_set():
            return "connecting"
        if self._connection and not self._connection.closing:
            return "connected"
        return "failed" if self.failure else "disconnected"

    def start(self) -> None:
        """Begin to connect, unless the tools are already known or an attempt failed recently."""
        if not self.tools and time.monotonic() >= self._retry_at:
            self._connect()

    async def wait_until_ready(self) -> None:
        """Do as `start` does, and wait until any attempt to connect has succeeded or failed."""
        self.start()
        if self._task:
            await self._attempt_done.wait()

    async def stop(self) -> None:
        """Close the connection, and wait until it has ended."""
        self._stopping = True
        if self._connection:
            self._connection.close()
        try:
            if self._task and not self._task.done():
                await asyncio.wait([self._task])
        finally:
            self._stopping = False

    async def reconnect(self) -> None:
        """Replace the connection, and wait until the new one has succeeded or failed."""
        await self.stop()
        self._connect()
        await self._attempt_done.wait()

    def _connect(self) -> None:
        if self.state in ("connecting", "connected"):
            return
        self._attempt_done = asyncio.Event()
        self._task = asyncio.create_task(
            self._run_connection(self._task, self._attempt_done),
            name=f"mcp {self.name}",
            # The task outlives the hook or call that starts it, so it inherits no context.
            context=contextvars.Context(),
        )

    async def _run_connection(
        self, previous_task: asyncio.Task[None] | None, attempt_done: asyncio.Event
    ) -> None:
        """Run one connection until it ends. If it fails, put the reason in `failure`."""
        connection = None
        with tempfile.TemporaryFile("w+") as stderr:
            try:
                if previous_task and not previous_task.done():
                    await asyncio.wait([previous_task])
                await preload(f"{__package__}.connection")  # The SDK takes a second to import.
                from qi_core.extensions._mcp.connection import Connection

                if not self._stopping:
                    connection = self._connection = Connection(self.declaration, stderr)
                    on_tools = partial(self._update_tools, attempt_done)
                    await connection.run(self._connect_timeout, on_tools)
                    if not attempt_done.is_set() and not self._stopping:
                        raise ConnectionError("The connection closed")
            except Exception as error:
                if not self._stopping:
                    self.failure = self._describe_failure(error, connection, stderr)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
            finally:
                self._connection = None
                attempt_done.set()

    async def _update_tools(self, attempt_done: asyncio.Event, definitions: list[Json]) -> None:
        tools, notices = await asyncio.to_thread(self._build_tools, definitions)
        self.tools = tools
        self.skipped_tool_notices = notices
        self.failure = None
        attempt_done.set()

    def _build_tools(self, definitions: list[Json]) -> tuple[list[Tool], list[str]]:
        """Return a tool for each usable definition, and a notice for each of the others."""
        by_name = {str(definition.get("name")): definition for definition in definitions}
        tools: list[Tool] = []
        notices: list[str] = []
        for name, safe_name in safe_names(by_name, _MAX_TOOL_NAME_CHARS - len(self.prefix)).items():
            definition = by_name[name]
            try:
                tool = Tool(
                    name=self.prefix + safe_name,
                    description=str(definition.get("description") or name)[:_MAX_DESCRIPTION_CHARS],
                    parameters=portable_schema(definition.get("inputSchema", {})),
                    function=partial(self._call_tool, name),
                    read_only=as_object(definition.get("annotations")).get("readOnlyHint") is True,
                    # A call may have to connect first.
                    timeout=self.declaration.timeout_ms / 1000 + self._connect_timeout + 10,
                    deferred=True,
                )
                tools.append(tool)
            except (ConfigError, TypeError, RecursionError) as error:
                notices.append(
                    f"The MCP tool {name:.80} of {self.name} is left out. {error!s:.300}"
                )
        return tools, notices

    async def _call_tool(self, name: str, arguments: Json, ctx: Context) -> ToolResult:
        self._connect()
        await self._attempt_done.wait()
        if self._connection is None or self._connection.closing:
            raise ToolError(f"Not run: {self.name} cannot be reached. {self.failure or ''}")
        if result := await self._connection.call_tool(name, arguments, ctx.progress):
            return result
        raise ToolError(
            f"The connection to {self.name} was lost, so this call may or may not have run. "
            "The next call connects again."
        )

    def _describe_failure(
        self, error: BaseException, connection: "Connection | None", stderr: TextIO
    ) -> str:
        """Return why a connection failed, with the end of the server's stderr and no secrets.

        The text goes to the model as well as to the user.
        """
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if connection and connection.error_status:
            text = f"It answered HTTP {connection.error_status}. Check its url, type and headers."
        elif isinstance(error, TimeoutError):
            text = f"It did not answer in {self._connect_timeout:g} s. Raise mcp.connectTimeoutMs."
        else:
            text = f"{str(error).rstrip('.') or type(error).__name__}."
        start = max(os.fstat(stderr.fileno()).st_size - _STDERR_READ_BYTES, 0)
        if tail := os.pread(stderr.fileno(), _STDERR_READ_BYTES, start).strip():
            # Masking comes first, since the cut could leave half of a key.
            text += f" It said: {self._mask(tail.decode(errors='replace'))[-_STDERR_SHOWN_CHARS:]}"
        return self._mask(text)
