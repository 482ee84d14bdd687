"""The process of `qi acp`: its two pipes, and its end."""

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

_PATIENCE_SECONDS = 5


async def serve(arguments: Namespace) -> int:
    loop, endings = asyncio.get_running_loop(), asyncio.Queue[int]()
    writer, reader = await _take_stdout(), _take_stdin(lambda: endings.put_nowait(0))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, endings.put_nowait, 128 + number)
    agent, unanswered = Agent(arguments), _Unanswered()
    tasks = [
        asyncio.create_task(
            acp.run_agent(cast(acp.Agent, agent), writer, reader, observers=[unanswered.note])
        ),
        asyncio.create_task(writer.wait_closed()),
    ]
    for task in tasks:
        task.add_done_callback(lambda _: endings.put_nowait(0))
    code = await endings.get()
    # What has been asked is still answered, as far as anyone listens. A prompt is cancelled.
    await unanswered.wait(writer, but="session/prompt")
    await agent.aclose()
    await unanswered.wait(writer)
    if not writer.is_closing():
        writer.transport.abort()  # a client that has stopped reading must not hold up the exit
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return code


class _Unanswered:
    """The client's requests that have had no response."""

    def __init__(self) -> None:
        self._methods: dict[str, Any] = {}

    def note(self, event: StreamEvent) -> None:
        id, method = repr(event.message.get("id")), event.message.get("method")
        if event.direction == StreamDirection.INCOMING and method and "id" in event.message:
            self._methods[id] = method
        elif event.direction == StreamDirection.OUTGOING and not method:
            self._methods.pop(id, None)

    async def wait(self, writer: asyncio.StreamWriter, *, but: str = "") -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await asyncio.sleep(0.01)  # for the last requests to be read
                while not writer.is_closing() and (
                    any(it != but for it in self._methods.values())
                    or (not but and writer.transport.get_write_buffer_size())
                ):
                    await asyncio.sleep(0.01)


async def _take_stdout() -> asyncio.StreamWriter:
    loop, file = asyncio.get_running_loop(), os.fdopen(os.dup(1), "wb", buffering=0)
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    try:
        transport, _ = await loop.connect_write_pipe(lambda: protocol, file)
    except ValueError:
        raise InvalidInput("qi acp is for an editor to start, and must write to a pipe.") from None
    _output.divert_stdout()
    return asyncio.StreamWriter(transport, protocol, None, loop)


def _take_stdin(ended: Callable[[], None]) -> asyncio.StreamReader:
    """The reader never gets the end of the input, at which the SDK would drop its responses."""
    loop, reader, source = asyncio.get_running_loop(), asyncio.StreamReader(), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a plugin could read a request away

    def read() -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError):
                while data := os.read(source, 2**16):
                    loop.call_soon_threadsafe(reader.feed_data, data)
            loop.call_soon_threadsafe(reader.feed_data, b"\n")
            loop.call_soon_threadsafe(ended)

    threading.Thread(target=read, daemon=True).start()
    return reader
