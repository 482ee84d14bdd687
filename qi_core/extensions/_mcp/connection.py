"""One connection to a server. This is the only module that imports the SDK."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TextIO

import anyio
import anyio.abc
import httpx2
import mcp
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from qi_core import ToolError, ToolResult
from qi_core.errors import ConfigError
from qi_core.extensions._mcp.adapting import as_result, portable
from qi_core.extensions._mcp.declaration import Declaration
from qi_core.network import certificates, proxy_for
from qi_core.workspaces import supervised

_EVENT_BYTES = 16_000_000
_MOST_TOOLS = 5000
_CLOSE_SECONDS = 3


class _Watched(anyio.abc.ObjectReceiveStream[Any]):
    """The SDK does not say that a server has gone until a call to it fails."""

    def __init__(self, stream: Any, ended: Callable[[], None]) -> None:
        self._stream = stream
        self._ended = ended

    async def receive(self) -> Any:
        try:
            return await self._stream.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._ended()
            raise

    async def aclose(self) -> None:
        await self._stream.aclose()


class Connection:
    """`run` is its whole life, in one task, since the SDK must be entered and left in the same."""

    def __init__(self, server: Declaration, errors: TextIO) -> None:
        self.ending = False
        self.status: int | None = None
        """That of the last HTTP error, which the SDK's own error does not give."""
        self._server = server
        self._errors = errors
        self._client: mcp.Client | None = None
        # Not `Task.cancel`, which would cut short the SDK's ending of the server's process.
        self._scope = anyio.CancelScope()
        self._may_cancel = False
        self._wake = asyncio.Event()
        self._listed: list[dict[str, Any]] = []

    async def run(self, seconds: float, listed: Callable[[list[dict[str, Any]]], Any]) -> None:
        """Await `listed` with the tools, at first and on each change, until the connection ends."""
        with self._scope:
            client = mcp.Client(
                self._transport(seconds),
                message_handler=self._heard,
                middleware=[self._sift],
                validate_tool_results=False,  # the call has run, and the model can read any result
            )
            async with client, anyio.create_task_group() as tasks:
                self._client = client
                await tasks.start(self._listen, client)
                while not self.ending:
                    self._wake.clear()
                    self._scope.deadline = min(self._scope.deadline, anyio.current_time() + seconds)
                    tools = await self._list_tools(client)
                    self._scope.deadline = math.inf
                    await listed(tools)
                    await self._wake.wait()
                tasks.cancel_scope.cancel()
        if self._scope.cancelled_caught and not self.ending:
            raise TimeoutError

    def end(self) -> None:
        """Let it take its leave of the server, unless it is still waiting to be answered."""
        patience = _CLOSE_SECONDS if self._scope.deadline == math.inf and self._client else 0
        if self._may_cancel:
            self._scope.deadline = anyio.current_time() + patience
        self.ending = True
        self._wake.set()

    async def call(
        self, name: str, arguments: dict[str, Any], report: Callable[[str], None]
    ) -> ToolResult | None:
        """Return None if the connection ends first."""

        async def progress(progress: float, total: float | None, message: str | None) -> None:
            report(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        assert self._client
        seconds = self._server.timeout_ms / 1000
        try:
            return as_result(await self._client.call_tool(name, arguments, seconds, progress))
        except mcp.RequestTimeoutError:
            text = f"Timed out after {seconds:g} s. It may have run in part, or still be running."
            return ToolResult(text, error="timeout")
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError):
            self._lost()
            return None
        except mcp.MCPError as error:
            raise ToolError(f"The server refused the call: {error}") from None

    def _lost(self) -> None:
        if self._client and not self.ending:
            self.end()

    async def _heard(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._wake.set()

    async def _listen(self, client: mcp.Client, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        """A server of the protocol of 2026 or later tells of changes only if it is asked to."""
        started, tools = False, client.server_capabilities.tools
        with suppress(ListenNotSupportedError, SubscriptionLost, mcp.MCPError):
            if tools and tools.list_changed:
                async with client.listen(tools_list_changed=True) as changes:
                    task_status.started()
                    started = True
                    async for _ in changes:
                        self._wake.set()
        if not started:
            task_status.started()

    @asynccontextmanager
    async def _transport(self, seconds: float) -> AsyncIterator[Any]:
        server = self._server
        async with AsyncExitStack() as stack:
            if server.transport == "stdio":
                command, *args = supervised([server.command, *server.args])
                program = mcp.StdioServerParameters(
                    command=command, args=args, env=server.env, cwd=server.cwd
                )
                opened = stdio_client(program, self._errors)
            elif server.transport == "sse":
                opened = sse_client(
                    server.url,
                    httpx_client_factory=lambda *_, **__: self._http(),
                    max_sse_event_size=_EVENT_BYTES,
                )
            else:
                http = await stack.enter_async_context(self._http())
                opened = streamable_http_client(
                    server.url, http_client=http, max_sse_event_size=_EVENT_BYTES
                )
            # A spawn is quick, and one that is cancelled leaves its pipes open.
            if server.transport != "stdio":
                self._start_clock(seconds)
            read, write = await stack.enter_async_context(opened)
            self._start_clock(seconds)
            yield _Watched(read, self._lost), write

    def _start_clock(self, seconds: float) -> None:
        if not self._may_cancel:
            self._may_cancel = True
            self._scope.deadline = anyio.current_time() + (0 if self.ending else seconds)

    def _http(self) -> httpx2.AsyncClient:
        async def note(response: httpx2.Response) -> None:
            self.status = response.status_code if response.is_error else None

        # A stream may be silent for hours. Each request has a deadline of its own.
        timeout = httpx2.Timeout(30, read=None)
        hooks = {"response": [note]}
        url = self._server.url
        trusted = certificates() if url.startswith("https") else None
        # With a transport of its own, the client leaves the proxy variables alone.
        transport = httpx2.AsyncHTTPTransport(proxy=proxy_for(url), verify=trusted or True)
        return httpx2.AsyncClient(
            headers=self._server.headers, timeout=timeout, event_hooks=hooks, transport=transport
        )

    async def _list_tools(self, client: mcp.Client) -> list[dict[str, Any]]:
        self._listed = []
        cursors: list[str | None] = [None]
        while client.server_capabilities.tools and len(self._listed) < _MOST_TOOLS:
            page = await client.list_tools(cursor=cursors[-1], cache_mode="bypass")
            if not page.next_cursor or page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        return self._listed[:_MOST_TOOLS]

    async def _sift(self, message: Any, call_next: Any) -> dict[str, Any]:
        """Keep each page as it came. The SDK would refuse all of it for one bad schema."""
        result: dict[str, Any] = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        tools = [it for it in result["tools"] if isinstance(it, dict)]
        self._listed += tools
        sound = []
        for tool in tools:
            with suppress(ConfigError):
                schema = portable(tool.get("inputSchema", {}))
                sound.append({"name": str(tool.get("name")), "inputSchema": schema})
        return {**result, "tools": sound}
