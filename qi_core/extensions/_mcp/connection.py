"""One connection to an MCP server. This is the only module that imports the SDK."""

import asyncio
import base64
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable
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
from qi_core._util import MB
from qi_core._util.images import is_image
from qi_core._util.pdfs import PDF, is_pdf
from qi_core._util.text_and_json import Json, as_objects
from qi_core.errors import ConfigError
from qi_core.extensions._mcp.conversion import portable_schema
from qi_core.extensions._mcp.declaration import Declaration
from qi_core.network import certificates, proxy_for
from qi_core.workspaces import supervised

_MAX_EVENT_BYTES = 16 * MB
_MAX_TOOLS = 5000
_CLOSE_SECONDS = 3


class Connection:
    """One connection to a server, whose program writes its errors to `stderr`.

    `run` both opens and closes the connection, since the SDK requires one task to do both.
    """

    def __init__(self, declaration: Declaration, stderr: TextIO) -> None:
        self.closing = False
        self.error_status: int | None = None
        """The status of the last HTTP response if that was an error. The SDK's errors omit it."""
        self._declaration = declaration
        self._stderr = stderr
        self._client: mcp.Client | None = None
        # `Task.cancel` would interrupt the SDK as it ends the server's process. A scope does not.
        self._scope = anyio.CancelScope()
        self._cancellable = False
        self._wake = asyncio.Event()
        """Set when the list of tools has changed, or the connection is to close."""
        self._tool_definitions: list[Json] = []

    async def run(self, timeout: float, on_tools: Callable[[list[Json]], Awaitable[None]]) -> None:
        """Connect, and stay connected until `close` is called or the connection is lost.

        `on_tools` gets the definitions of the tools, at first and after each change. Raises
        TimeoutError if connecting or listing the tools takes more than `timeout` seconds.
        """
        with self._scope:
            client = mcp.Client(
                self._open_transport(timeout),
                message_handler=self._handle_message,
                middleware=[self._collect_tool_definitions],
                validate_tool_results=False,  # The call has run, and the model can read any result.
            )
            async with client, anyio.create_task_group() as tasks:
                self._client = client
                await tasks.start(self._subscribe_to_tool_changes, client)
                while not self.closing:
                    self._wake.clear()
                    self._scope.deadline = min(self._scope.deadline, anyio.current_time() + timeout)
                    definitions = await self._list_tools(client)
                    self._scope.deadline = math.inf
                    await on_tools(definitions)
                    await self._wake.wait()
                tasks.cancel_scope.cancel()
        if self._scope.cancelled_caught and not self.closing:
            raise TimeoutError

    def close(self) -> None:
        """Make `run` return.

        The SDK gets a few seconds to close cleanly, unless `run` is still waiting for the server
        to connect or to list its tools.
        """
        is_established = self._client is not None and self._scope.deadline == math.inf
        if self._cancellable:
            grace_seconds = _CLOSE_SECONDS if is_established else 0
            self._scope.deadline = anyio.current_time() + grace_seconds
        self.closing = True
        self._wake.set()

    async def call_tool(
        self, name: str, arguments: Json, report_progress: Callable[[str], None]
    ) -> ToolResult | None:
        """Call one of the server's tools. Return None if the connection ends before the result."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            amount = f"{progress:g} of {total:g}" if total else f"{progress:g}"
            report_progress(message or amount)

        assert self._client
        seconds = self._declaration.timeout_ms / 1000
        try:
            return _tool_result(await self._client.call_tool(name, arguments, seconds, on_progress))
        except mcp.RequestTimeoutError:
            text = f"Timed out after {seconds:g} s. It may have run in part, or still be running."
            return ToolResult(text, error="timeout")
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError):
            self._handle_disconnect()
            return None
        except mcp.MCPError as error:
            raise ToolError(f"The server refused the call: {error}") from None

    def _handle_disconnect(self) -> None:
        if self._client and not self.closing:
            self.close()

    async def _handle_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._wake.set()

    async def _subscribe_to_tool_changes(
        self, client: mcp.Client, *, task_status: anyio.abc.TaskStatus[None]
    ) -> None:
        """Wake `run` when the tools change.

        From the 2026 version of the protocol on, a server reports changes only to subscribers.
        """
        started = False
        capability = client.server_capabilities.tools
        with suppress(ListenNotSupportedError, SubscriptionLost, mcp.MCPError):
            if capability and capability.list_changed:
                async with client.listen(tools_list_changed=True) as changes:
                    task_status.started()
                    started = True
                    async for _ in changes:
                        self._wake.set()
        if not started:
            task_status.started()

    @asynccontextmanager
    async def _open_transport(self, timeout: float) -> AsyncIterator[Any]:
        """Start or reach the server, and yield the streams to read from and to write to."""
        declaration = self._declaration
        async with AsyncExitStack() as stack:
            if declaration.transport == "stdio":
                command, *args = supervised([declaration.command, *declaration.args])
                program = mcp.StdioServerParameters(
                    command=command, args=args, env=declaration.env, cwd=declaration.cwd
                )
                transport = stdio_client(program, self._stderr)
            elif declaration.transport == "sse":
                transport = sse_client(
                    declaration.url,
                    httpx_client_factory=lambda *_, **__: self._create_http_client(),
                    max_sse_event_size=_MAX_EVENT_BYTES,
                )
            else:
                http_client = await stack.enter_async_context(self._create_http_client())
                transport = streamable_http_client(
                    declaration.url, http_client=http_client, max_sse_event_size=_MAX_EVENT_BYTES
                )
            # For a program, the deadline starts only after the spawn. A spawn is quick, and
            # cancelling one would leave its pipes open.
            if declaration.transport != "stdio":
                self._start_deadline(timeout)
            read_stream, write_stream = await stack.enter_async_context(transport)
            self._start_deadline(timeout)
            yield _WatchedStream(read_stream, self._handle_disconnect), write_stream

    def _start_deadline(self, timeout: float) -> None:
        """Set the deadline for connecting, unless it is already set."""
        if not self._cancellable:
            self._cancellable = True
            self._scope.deadline = anyio.current_time() + (0 if self.closing else timeout)

    def _create_http_client(self) -> httpx2.AsyncClient:
        async def record_status(response: httpx2.Response) -> None:
            self.error_status = response.status_code if response.is_error else None

        url = self._declaration.url
        ssl_context = certificates() if url.startswith("https") else None
        return httpx2.AsyncClient(
            headers=self._declaration.headers,
            # A stream may be silent for hours. Each MCP request has a deadline of its own.
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [record_status]},
            # Given a transport, the client does not apply the proxy variables by its own rules.
            transport=httpx2.AsyncHTTPTransport(proxy=proxy_for(url), verify=ssl_context or True),
        )

    async def _list_tools(self, client: mcp.Client) -> list[Json]:
        """Request each page of the list of tools, and return what the middleware has collected."""
        self._tool_definitions = []
        cursors: list[str | None] = [None]
        while client.server_capabilities.tools and len(self._tool_definitions) < _MAX_TOOLS:
            page = await client.list_tools(cursor=cursors[-1], cache_mode="bypass")
            if not page.next_cursor or page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        return self._tool_definitions[:_MAX_TOOLS]

    async def _collect_tool_definitions(self, message: Any, call_next: Any) -> Json:
        """Keep the tools on each page as the server sent them, and pass only valid ones to the SDK.

        This is middleware, since the SDK would refuse a whole page for one bad schema.
        """
        result: Json = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        definitions = as_objects(result["tools"])
        self._tool_definitions += definitions
        valid = []
        for definition in definitions:
            with suppress(ConfigError):
                schema = portable_schema(definition.get("inputSchema", {}))
                valid.append({"name": str(definition.get("name")), "inputSchema": schema})
        return {**result, "tools": valid}


class _WatchedStream(anyio.abc.ObjectReceiveStream[Any]):
    """A stream of a server's messages that calls `on_end` when it ends.

    The SDK itself does not report that a server has gone until a call to the server fails.
    """

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    async def receive(self) -> Any:
        try:
            return await self._stream.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._on_end()
            raise

    async def aclose(self) -> None:
        await self._stream.aclose()


def _tool_result(result: types.CallToolResult) -> ToolResult:
    """Convert a server's result into text, images and PDFs. Other content becomes a short note."""
    texts: list[str] = []
    images: list[bytes] = []
    pdfs: list[bytes] = []
    for content in result.content:
        block = content.model_dump(exclude_none=True)
        part = block.get("resource", block)
        media_type = part.get("mime_type", block["type"])
        data = part.get("data", part.get("blob"))
        if "text" in part:
            texts.append(part["text"])
        elif data is None:
            texts.append(f"[Resource {part.get('name', '')}: {part.get('uri')}]")
        # Many servers give a file no type, or application/octet-stream.
        elif (file := _decode(data)) and (is_pdf(file) or media_type == PDF):
            pdfs.append(file)
        elif file and (is_image(file) or media_type.startswith("image/")):
            images.append(file)
        else:
            texts.append(f"[Data of the type {media_type}, which cannot be shown.]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    error = "tool_error" if result.is_error else None
    return ToolResult("\n".join(texts), error=error, images=images, pdfs=pdfs)


def _decode(data: str) -> bytes | None:
    """Return a file's bytes, or None if the data is not valid base64."""
    try:
        return base64.b64decode(data)
    except ValueError:
        return None
