"""The process of `qi acp`: taking over standard input and output, and shutting down."""

import asyncio
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import acp
from acp.connection import StreamDirection, StreamEvent

from qi_cli import _output
from qi_cli._acp.agent import Agent
from qi_core.errors import InvalidInput

_SHUTDOWN_SECONDS = 5


async def serve(arguments: Namespace) -> int:
    """Serve until a pipe closes or a signal arrives, and return the exit code."""
    loop = asyncio.get_running_loop()
    exit_codes = asyncio.Queue[int]()
    writer = await _take_stdout()
    reader = _take_stdin(lambda: exit_codes.put_nowait(0))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, exit_codes.put_nowait, 128 + number)
    agent = Agent(arguments)
    requests = _OpenRequests()
    tasks = [
        asyncio.create_task(
            acp.run_agent(cast(acp.Agent, agent), writer, reader, observers=[requests.observe])
        ),
        asyncio.create_task(writer.wait_closed()),
    ]
    for task in tasks:
        task.add_done_callback(lambda _: exit_codes.put_nowait(0))
    code = await exit_codes.get()
    # Open requests are still answered while the client reads. Closing the agent cancels prompts.
    await requests.wait(writer, except_method="session/prompt")
    await agent.aclose()
    await requests.wait(writer)
    if not writer.is_closing():
        writer.transport.abort()  # A client that has stopped reading must not delay the exit.
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return code


class _OpenRequests:
    """The client's requests that have no response yet."""

    def __init__(self) -> None:
        self._methods: dict[str, Any] = {}

    def observe(self, event: StreamEvent) -> None:
        id = repr(event.message.get("id"))
        method = event.message.get("method")
        if event.direction == StreamDirection.INCOMING and method and "id" in event.message:
            self._methods[id] = method
        elif event.direction == StreamDirection.OUTGOING and not method:
            self._methods.pop(id, None)

    async def wait(self, writer: asyncio.StreamWriter, *, except_method: str = "") -> None:
        """Wait a limited time for the requests to be answered, apart from those of one method.

        Without `except_method`, this also waits until the client has read the responses.
        """

        def is_done() -> bool:
            if any(method != except_method for method in self._methods.values()):
                return False
            return bool(except_method) or not writer.transport.get_write_buffer_size()

        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await asyncio.sleep(0.01)  # This lets the SDK read the last requests.
                while not (writer.is_closing() or is_done()):
                    await asyncio.sleep(0.01)


async def _take_stdout() -> asyncio.StreamWriter:
    """Reserve standard output for the protocol. Any other output goes to standard error."""
    loop = asyncio.get_running_loop()
    file = os.fdopen(os.dup(1), "wb", buffering=0)
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    try:
        transport, _ = await loop.connect_write_pipe(lambda: protocol, file)
    except ValueError:
        raise InvalidInput("qi acp is for an editor to start, and must write to a pipe.") from None
    _output.divert_stdout()
    return asyncio.StreamWriter(transport, protocol, None, loop)


def _take_stdin(on_end: Callable[[], None]) -> asyncio.StreamReader:
    """Reserve standard input for the protocol, and call `on_end` when the input ends.

    The returned reader never reports that end, since the SDK would then drop its responses.
    """
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader()
    source = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Otherwise a plugin could consume a request.

    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError):
                while data := os.read(source, 2**16):
                    loop.call_soon_threadsafe(reader.feed_data, data)
            loop.call_soon_threadsafe(reader.feed_data, b"\n")
            loop.call_soon_threadsafe(on_end)

    threading.Thread(target=read, daemon=True).start()
    return reader
