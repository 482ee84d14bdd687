"""Running a program so that none of its processes outlives the call, or this process.

This uses `subprocess` and not the event loop's own support, which differs between loops.
uvloop gives a program sockets in place of pipes, and then /dev/stdin and /dev/stderr do not open.
"""

import asyncio
import errno
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import FileIO

from qi_core._util.aio import call_off_loop, start_thread, thread_result, uninterrupted
from qi_core.errors import WorkspaceError
from qi_core.workspaces._watchdog import watchdog
from qi_core.workspaces._watchdog_program import TERM_SECONDS, process_ids, signal_sessions

_OutputCallback = Callable[[bytes], None]

_DRAIN_SECONDS = 1
"""How long to keep reading if a process that left the program's session holds the pipe open."""
_HANG_UP_SECONDS = TERM_SECONDS + 2
"""How long a connection has to end what it runs on the far side, and then itself."""
_READ_BYTES = 256 * 1024
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_PIECE_CHARS = 32_000
"""The length of one piece of a long script.

Linux limits one argument to 128 KiB, and a character takes up to four bytes.
"""


async def run_process(
    command: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    input: bytes,
    output: _OutputCallback,
    errors: _OutputCallback | None,
    *,
    is_connection: bool = False,
) -> int:
    """Run a program as `Workspace.run` describes, with exactly this environment.

    Args:
        is_connection: Whether the program is one such as ssh. Its input then stays open, and is
            closed to ask it to end. If it does end, what it leaves running is spared, since that
            may be a connection that others share.
    """
    with ExitStack() as cleanup:
        with ExitStack() as child_ends:  # the program's ends of the pipes, closed once it starts
            stdout, child_stdout = _pipe(cleanup, child_ends)
            stderr, child_stderr = None, child_stdout
            if errors:
                stderr, child_stderr = _pipe(cleanup, child_ends)
            child_stdin, stdin = None, None
            if input:
                child_stdin, stdin = _pipe(child_ends, cleanup)
            process = _start(command, cwd, env, child_stdin, child_stdout, child_stderr, cleanup)
        child = _RunningProgram(process)
        child.start_reading(stdout, output)
        if stderr and errors:
            child.start_reading(stderr, errors)
        if stdin:
            child.start_writing(stdin, input, close=not is_connection)
        try:
            await asyncio.wait(
                [child.exited, child.callback_error], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            await uninterrupted(child.hang_up(stdin) if is_connection and stdin else child.end())
    if child.callback_error.done():
        raise child.callback_error.result()
    code: int = child.exited.result()
    return code if code >= 0 else 128 - code


def _pipe(closes_reading: ExitStack, closes_writing: ExitStack) -> tuple[FileIO, FileIO]:
    """Return the reading and writing ends of a new pipe, each closed by its own exit stack."""
    reading, writing = os.pipe()
    return (
        closes_reading.enter_context(FileIO(reading, "r")),
        closes_writing.enter_context(FileIO(writing, "w")),
    )


def _start(
    command: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    stdin: FileIO | None,
    stdout: FileIO,
    stderr: FileIO,
    cleanup: ExitStack,
) -> subprocess.Popen[bytes]:
    """Start a program, and register it with the watchdog until `cleanup` closes."""
    # The program runs before we learn its id. If we die in between, its pipe identifies it.
    name = f"pipe:[{os.fstat(stdout.fileno()).st_ino}]"
    if sys.platform != "win32":
        cleanup.callback(lambda: _unwatch(name))  # a lambda, since `name` changes below
        watchdog().update(add=name)
    try:
        process = subprocess.Popen(
            split_long_script(command),
            cwd=cwd,
            env=env,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,  # so it can be signalled whole, and has no terminal
        )
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        raise WorkspaceError(
            "The command and its variables are too long for this system. "
            "Put the long text in a file, or send it to standard input."
        ) from error
    if sys.platform != "win32":
        pipe_name = name
        name = str(process.pid)
        with suppress(OSError):  # The program is running by now, so the caller must get it.
            watchdog().update(add=name, remove=pipe_name)
    return process


def split_long_script(command: Sequence[str]) -> Sequence[str]:
    """Pass the long script of a final `sh -c SCRIPT` in pieces, which the shell joins again."""
    if len(command) < 3 or command[-2] != "-c" or os.path.basename(command[-3]) not in _SHELLS:
        return command
    script = command[-1]
    if len(script) <= _PIECE_CHARS:
        return command
    pieces = [script[start : start + _PIECE_CHARS] for start in range(0, len(script), _PIECE_CHARS)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return [*command[:-1], f'eval "set --; {joined}"', command[-3], *pieces]


def _unwatch(name: str) -> None:
    with suppress(OSError):
        watchdog().update(remove=name)


class _RunningProgram:
    """A running program, and the tasks that serve its pipes."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._pid = process.pid
        self._readers: list[asyncio.Task[None]] = []
        self._writers: list[asyncio.Task[None]] = []
        self.exited = asyncio.ensure_future(thread_result(start_thread(process.wait)))
        self.callback_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Gets the first exception that an output callback raises, as its result."""

    def start_reading(self, pipe: FileIO, callback: _OutputCallback) -> None:
        async def read_all() -> None:
            while data := await _read(pipe):
                if not self.callback_error.done():
                    try:
                        callback(data)
                    except Exception as error:
                        self.callback_error.set_result(error)

        self._readers.append(asyncio.create_task(read_all()))

    def start_writing(self, pipe: FileIO, data: bytes, *, close: bool) -> None:
        async def write_all() -> None:
            with suppress(OSError):  # A program need not read all of its input.
                await _write(pipe, data)
            if close:
                pipe.close()

        self._writers.append(asyncio.create_task(write_all()))

    async def hang_up(self, stdin: FileIO) -> None:
        """Close the program's input, and end the program only if it does not then exit."""
        for writer in self._writers:
            writer.cancel()
        await asyncio.wait(self._writers)
        stdin.close()
        await asyncio.wait([self.exited], timeout=_HANG_UP_SECONDS)
        await (self._drain() if self.exited.done() else self.end())

    async def end(self) -> None:
        """End the program and the processes that it started, and read the remaining output."""
        if sys.platform == "win32":  # untested
            kill = ["taskkill", "/F", "/T", "/PID", str(self._pid)]
            if not self.exited.done():
                await asyncio.to_thread(subprocess.run, kill, capture_output=True)
        else:
            is_running = not self.exited.done()
            try:
                if is_running:
                    signal_sessions([self._pid], signal.SIGTERM, process_ids(use_ps=True))
                    await asyncio.wait([self.exited], timeout=TERM_SECONDS)
            finally:
                # `ps` is too slow to run after every command that has exited by itself.
                signal_sessions([self._pid], signal.SIGKILL, process_ids(use_ps=is_running))
        await self._drain()

    async def _drain(self) -> None:
        """Read the remaining output, and stop serving the pipes."""
        tasks = [self.exited, *self._readers]
        await asyncio.wait(tasks, timeout=_DRAIN_SECONDS)
        unfinished = [task for task in (*tasks, *self._writers) if not task.done()]
        for task in unfinished:
            task.cancel()
        if unfinished:
            await asyncio.wait(unfinished)  # so that the loop lets go of the pipes


async def _read(pipe: FileIO) -> bytes:
    if sys.platform == "win32":  # where the event loop cannot wait for such a pipe
        data: bytes = await call_off_loop(pipe.read, _READ_BYTES)
        return data
    loop = asyncio.get_running_loop()
    os.set_blocking(pipe.fileno(), False)
    while True:
        await _wait_until_ready(pipe, loop.add_reader, loop.remove_reader)
        with suppress(BlockingIOError):
            return os.read(pipe.fileno(), _READ_BYTES)


async def _write(pipe: FileIO, data: bytes) -> None:
    if sys.platform == "win32":
        await call_off_loop(pipe.write, data)
        return
    loop = asyncio.get_running_loop()
    os.set_blocking(pipe.fileno(), False)
    unwritten = memoryview(data)
    while True:
        written = pipe.write(unwritten) or 0  # None means that the pipe is full
        unwritten = unwritten[written:]
        if not unwritten:
            return
        await _wait_until_ready(pipe, loop.add_writer, loop.remove_writer)


async def _wait_until_ready(
    pipe: FileIO, add: Callable[..., None], remove: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    descriptor = pipe.fileno()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
