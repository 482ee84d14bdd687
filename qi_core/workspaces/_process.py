"""Running a program so that nothing of it outlives the call."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from qi_core._tasks import uninterrupted

_Reader = Callable[[bytes], None]

_TERM_SECONDS = 1
"""How long a program has to clean up before it is killed."""
_DRAIN_SECONDS = 1
"""How long to read on, if a process that left the session keeps the pipe open."""


class _Child(asyncio.SubprocessProtocol):
    def __init__(self, output: _Reader, errors: _Reader | None) -> None:
        loop = asyncio.get_running_loop()
        self._readers = {1: output, 2: errors} if errors else {1: output}
        self._transport: asyncio.SubprocessTransport | None = None
        self.exited: asyncio.Future[Any] = loop.create_future()
        self.drained: asyncio.Future[Any] = loop.create_future()
        self.refused: asyncio.Future[Any] = loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self.refused.done():
            try:
                self._readers[fd](data)
            except Exception as error:
                self.refused.set_result(error)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if self._readers.pop(fd, None) and not self._readers:
            self.drained.set_result(None)

    def process_exited(self) -> None:
        assert self._transport is not None
        self.exited.set_result(self._transport.get_returncode() or 0)

    async def start(
        self, command: Sequence[str], cwd: str, env: Mapping[str, str], input: bytes
    ) -> None:
        transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: self,
            *command,
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE if input else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if 2 in self._readers else subprocess.STDOUT,
            start_new_session=True,  # its own session to signal, and no terminal to prompt on
        )
        if input:
            pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
            pipe.write(input)
            pipe.close()

    async def end(self) -> None:
        if self._transport is None:
            return
        leader = self._transport.get_pid()
        if sys.platform == "win32":  # untested
            kill = ["taskkill", "/F", "/T", "/PID", str(leader)]
            if not self.exited.done():
                await asyncio.to_thread(subprocess.run, kill, capture_output=True)
        else:
            try:
                if not self.exited.done():
                    _signal(leader, signal.SIGTERM)
                    await asyncio.wait([self.exited], timeout=_TERM_SECONDS)
            finally:
                _signal(leader, signal.SIGKILL)
        await asyncio.wait([self.exited, self.drained], timeout=_DRAIN_SECONDS)
        self._transport.close()


def _signal(leader: int, number: signal.Signals) -> None:
    """Signal a program's process group and, on Linux, the others of its session."""
    groups = {leader}
    # `timeout` and job control put a command in a group of its own.
    with suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == leader:
                    groups.add(os.getpgid(pid))
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


async def run_process(
    command: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    input: bytes,
    output: _Reader,
    errors: _Reader | None,
) -> int:
    """Do what `Workspace.run` promises, with this exact environment."""
    child = _Child(output, errors)
    try:
        await uninterrupted(child.start(command, cwd, env, input))
        await asyncio.wait([child.exited, child.refused], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await uninterrupted(child.end())
    if child.refused.done():
        raise child.refused.result()
    code: int = child.exited.result()
    return code if code >= 0 else 128 - code
