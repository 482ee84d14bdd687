"""One server, through all of its connections."""

import asyncio
import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextvars import Context as Variables
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from qi_core import Context, Tool, ToolError, ToolResult
from qi_core.errors import ConfigError
from qi_core.extensions._mcp.adapting import portable, safe_names
from qi_core.extensions._mcp.declaration import Declaration

if TYPE_CHECKING:
    from qi_core.extensions._mcp.connection import Connection

_RETRY_SECONDS = 60
"""How long after a failure to connect a search tries again. A call tries at once."""
_DESCRIPTION_CHARS = 4000


class Server:
    """`mask` takes out the text that no message about it may show."""

    def __init__(
        self,
        name: str,
        prefix: str,
        declared: Declaration,
        mask: Callable[[str], str],
        seconds: float,
    ) -> None:
        self.name = name
        self.prefix = prefix
        self.declared = declared
        self.tools: Sequence[Tool] = ()
        """They outlast a connection, so that a call can bring the next one about."""
        self.failure: str | None = None
        self.left_out: Sequence[str] = ()
        self._mask = mask
        self._seconds = seconds
        self._owner: asyncio.Task[None] | None = None
        self._connection: Connection | None = None
        self._settled = asyncio.Event()
        self._stopping = False
        self._retry_at = -math.inf
        self._process = os.getpid()

    def forget_inherited(self) -> None:
        """In a forked child, leave the connection to the parent. The next call makes a new one."""
        if self._process != os.getpid():
            self._owner = self._connection = None
            self._stopping, self._process = False, os.getpid()

    @property
    def state(self) -> str:
        if self._owner and not self._settled.is_set():
            return "connecting"
        return "connected" if self._live else "failed" if self.failure else "disconnected"

    @property
    def _live(self) -> bool:
        return self._connection is not None and not self._connection.ending

    def start(self) -> None:
        """Begin to connect, unless its tools are known or it has lately failed."""
        if not self.tools and time.monotonic() >= self._retry_at:
            self._connect()

    async def ready(self) -> None:
        self.start()
        if self._owner:
            await self._settled.wait()

    async def stop(self) -> None:
        self._stopping = True
        if self._connection:
            self._connection.end()
        try:
            if self._owner and not self._owner.done():
                await asyncio.wait([self._owner])
        finally:
            self._stopping = False

    async def reconnect(self) -> None:
        await self.stop()
        self._connect()
        await self._settled.wait()

    def _connect(self) -> None:
        if self.state not in ("connecting", "connected"):
            self._settled = asyncio.Event()
            life = self._own(self._owner, self._settled)
            # It outlives the hook or the call that happens to start it.
            self._owner = asyncio.create_task(life, name=f"mcp {self.name}", context=Variables())

    async def _own(self, earlier: asyncio.Task[None] | None, settled: asyncio.Event) -> None:
        connection = None
        with tempfile.TemporaryFile("w+") as errors:
            try:
                if earlier and not earlier.done():
                    await asyncio.wait([earlier])
                # The SDK takes a second to import.
                sdk = await asyncio.to_thread(importlib.import_module, f"{__package__}.connection")
                if not self._stopping:
                    connection = self._connection = sdk.Connection(self.declared, errors)
                    await connection.run(self._seconds, partial(self._listed, settled))
                    if not settled.is_set() and not self._stopping:
                        raise ConnectionError("The connection closed")
            except Exception as error:
                if not self._stopping:
                    self.failure = self._explain(error, connection, errors)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
            finally:
                self._connection = None
                settled.set()

    async def _listed(self, settled: asyncio.Event, found: list[dict[str, Any]]) -> None:
        self.tools, self.left_out = await asyncio.to_thread(self._adapt, found)
        self.failure = None
        settled.set()

    def _adapt(self, found: list[dict[str, Any]]) -> tuple[list[Tool], list[str]]:
        by_name = {str(it.get("name")): it for it in found}
        tools, left_out = [], []
        for name, safe in safe_names(by_name, 64 - len(self.prefix)).items():
            given = by_name[name]
            hints = given.get("annotations")
            try:
                tool = Tool(
                    name=self.prefix + safe,
                    description=str(given.get("description") or name)[:_DESCRIPTION_CHARS],
                    parameters=portable(given.get("inputSchema", {})),
                    function=partial(self._call, name),
                    read_only=isinstance(hints, dict) and hints.get("readOnlyHint") is True,
                    timeout=self.declared.timeout_ms / 1000 + self._seconds + 10,
                    deferred=True,
                )
                tools.append(tool)
            except (ConfigError, TypeError, RecursionError) as error:
                left_out.append(
                    f"The MCP tool {name:.80} of {self.name} is left out. {error!s:.300}"
                )
        return tools, left_out

    async def _call(self, name: str, arguments: dict[str, Any], ctx: Context) -> ToolResult:
        self._connect()
        await self._settled.wait()
        if not (self._live and self._connection):
            raise ToolError(f"Not run: {self.name} cannot be reached. {self.failure or ''}")
        if result := await self._connection.call(name, arguments, ctx.progress):
            return result
        raise ToolError(
            f"The connection to {self.name} was lost, so this call may or may not have run. "
            "The next call connects again."
        )

    def _explain(self, error: BaseException, connection: "Connection | None", log: TextIO) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if connection and connection.status:
            text = f"It answered HTTP {connection.status}. Check its url, type and headers."
        elif isinstance(error, TimeoutError):
            text = f"It did not answer in {self._seconds:g} s. Raise mcp.connectTimeoutMs."
        else:
            text = f"{str(error).rstrip('.') or type(error).__name__}."
        size = os.fstat(log.fileno()).st_size
        if tail := os.pread(log.fileno(), 8000, max(size - 8000, 0)).strip():
            text += f" It said: {self._mask(tail.decode(errors='replace'))[-400:]}"
        return self._mask(text)
