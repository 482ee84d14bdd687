"""Running a program so that nothing of it outlives the call, or this process.

It uses `subprocess` and not the event loop's own support, which differs between loops: uvloop
gives a program sockets in place of pipes, and /dev/stdin or /dev/stderr cannot be opened on those.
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

_Reader = Callable[[bytes], None]

_DRAIN_SECONDS = 1
"""How long to read on, if a process that left the session keeps the pipe open."""
_READ_BYTES = 256 * 1024
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_PIECE_CHARS = 32_000
"""Linux limits one argument to 128 KiB, and a character takes up to four bytes."""


async def run_process(
    command: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    input: bytes,
    output: _Reader,
    errors: _Reader | None,
) -> int:
    """Do what `Workspace.run` promises, with this exact environment."""
    with ExitStack() as cleanup:
        with ExitStack() as childs_ends:
            stdout, childs_stdout = _pipe(cleanup, childs_ends)
            stderr, childs_stderr = _pipe(cleanup, childs_ends) if errors else (None, childs_stdout)
            childs_stdin, stdin = _pipe(childs_ends, cleanup) if input else (None, None)
            process = _start(command, cwd, env, childs_stdin, childs_stdout, childs_stderr, cleanup)
        child = _Child(process)
        child.read(stdout, output)
        if stderr and errors:
            child.read(stderr, errors)
        if stdin:
            child.write(stdin, input)
        try:
            await asyncio.wait([child.exited, child.refused], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await uninterrupted(child.end())
    if child.refused.done():
        raise child.refused.result()
    code: int = child.exited.result()
    return code if code >= 0 else 128 - code


def _pipe(closes_reading: ExitStack, closes_writing: ExitStack) -> tuple[FileIO, FileIO]:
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
    """Start a program, which the watchdog knows of until `cleanup` closes."""
    # The program runs before we learn its id. If we die in between, its pipe identifies it.
    name = f"pipe:[{os.fstat(stdout.fileno()).st_ino}]"
    if sys.platform != "win32":
        cleanup.callback(lambda: _unwatch(name))
        watchdog().update(add=name)
    try:
        process = subprocess.Popen(
            _with_script_split(command),
            cwd=cwd,
            env=env,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,  # its own session to signal, and no terminal to prompt on
        )
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        raise WorkspaceError(
            "The command and its variables are too long for this system. "
            "Put the long text in a file, or send it to standard input."
        ) from error
    if sys.platform != "win32":
        pipe_name, name = name, str(process.pid)
        with suppress(OSError):  # The program is running by now, so the caller must get it.
            watchdog().update(add=name, remove=pipe_name)
    return process


def _with_script_split(command: Sequence[str]) -> Sequence[str]:
    """Pass the long script of a final `sh -c SCRIPT` in pieces, which the shell joins again."""
    if len(command) < 3 or command[-2] != "-c" or os.path.basename(command[-3]) not in _SHELLS:
        return command
    if len(script := command[-1]) <= _PIECE_CHARS:
        return command
    pieces = [script[start : start + _PIECE_CHARS] for start in range(0, len(script), _PIECE_CHARS)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return [*command[:-1], f'eval "set --; {joined}"', command[-3], *pieces]


def _unwatch(name: str) -> None:
    with suppress(OSError):
        watchdog().update(remove=name)


class _Child:
    """A running program, and the tasks that serve its pipes."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._pid = process.pid
        self._readers: list[asyncio.Task[None]] = []
        self._writers: list[asyncio.Task[None]] = []
        self.exited = asyncio.ensure_future(thread_result(start_thread(process.wait)))
        self.refused: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """What a reader of its output has raised."""

    def read(self, pipe: FileIO, reader: _Reader) -> None:
        async def read_all() -> None:
            while data := await _read(pipe):
                if not self.refused.done():
                    try:
                        reader(data)
                    except Exception as error:
                        self.refused.set_result(error)

        self._readers.append(asyncio.create_task(read_all()))

    def write(self, pipe: FileIO, data: bytes) -> None:
        self._writers.append(asyncio.create_task(_write_and_close(pipe, data)))

    async def end(self) -> None:
        if sys.platform == "win32":  # untested
            kill = ["taskkill", "/F", "/T", "/PID", str(self._pid)]
            if not self.exited.done():
                await asyncio.to_thread(subprocess.run, kill, capture_output=True)
        else:
            # `ps` is too slow to run after every command.
            is_running = not self.exited.done()
            try:
                if is_running:
                    signal_sessions([self._pid], signal.SIGTERM, process_ids(use_ps=True))
                    await asyncio.wait([self.exited], timeout=TERM_SECONDS)
            finally:
                signal_sessions([self._pid], signal.SIGKILL, process_ids(use_ps=is_running))
        tasks = [self.exited, *self._readers]
        await asyncio.wait(tasks, timeout=_DRAIN_SECONDS)
        if unfinished := [task for task in (*tasks, *self._writers) if task.cancel()]:
            await asyncio.wait(unfinished)  # so that the loop lets go of the pipes


async def _read(pipe: FileIO) -> bytes:
    if sys.platform == "win32":  # whose event loop cannot wait for such a pipe
        data: bytes = await call_off_loop(pipe.read, _READ_BYTES)
        return data
    loop = asyncio.get_running_loop()
    os.set_blocking(pipe.fileno(), False)
    while True:
        await _ready(pipe, loop.add_reader, loop.remove_reader)
        with suppress(BlockingIOError):
            return os.read(pipe.fileno(), _READ_BYTES)


async def _write_and_close(pipe: FileIO, data: bytes) -> None:
    with suppress(OSError), pipe:  # A program need not read all of its input.
        if sys.platform == "win32":
            await call_off_loop(pipe.write, data)
            return
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        os.set_blocking(pipe.fileno(), False)
        while rest := rest[pipe.write(rest) or 0 :]:
            await _ready(pipe, loop.add_writer, loop.remove_writer)


async def _ready(pipe: FileIO, add: Callable[..., None], remove: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    add(descriptor := pipe.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
