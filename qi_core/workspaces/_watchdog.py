"""Making programs end with this process, even if it is killed.

A killed process cannot clean up, so a second one does: the watchdog. It starts with the first
command and is told of each one, which costs a command three short writes to a pipe.
"""

import functools
import inspect
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from qi_core.errors import WorkspaceError
from qi_core.workspaces import _watchdog_program

_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
"""Some builds of Python need these to start. The watchdog gets no others, and so no keys."""


def supervised(command: Sequence[str]) -> list[str]:
    """Return a command line that runs `command`, and ends it when this process dies.

    Use it for a long-lived program that this process starts directly, such as a server. The
    program keeps its standard streams and its exit code, and the processes that it started end
    with it. `Workspace.run` does all this by itself. On Windows the command is returned unchanged.
    """
    return [*command] if sys.platform == "win32" else [*_command_line(), *command]


def _command_line() -> list[str]:
    # With -I and -S, no module of the project or of the environment can run in it.
    return [_python(), "-I", "-S", inspect.getfile(_watchdog_program), str(os.getpid())]


@functools.cache
def _python() -> str:
    """Find an interpreter. Under a server such as uWSGI, `sys.executable` is the server."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    own = [sys.executable] if os.path.basename(sys.executable).startswith("python") else []
    for candidate in (*own, os.path.join(sys.base_exec_prefix, "bin", name), name, "python3"):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise WorkspaceError(
        "No program can be started, because there is no Python interpreter to end it if this "
        "process is killed. Put python3 on the PATH."
    )


class _WatchdogProcess(subprocess.Popen[bytes]):
    def __del__(self) -> None:
        """Do not warn that it is still running. It has to outlive this process."""


class Watchdog:
    """This process's connection to its watchdog. It is safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: set[str] = set()
        self._process: _WatchdogProcess | None = None
        self._pipe: int | None = None

    def update(self, *, add: str | None = None, remove: str | None = None) -> None:
        """Change which commands end with this process. Raises OSError if none can be added."""
        with self._lock:
            lines = ""
            if add:
                self._commands.add(add)
                lines += f"+{add}\n"
            if remove:
                self._commands.discard(remove)
                lines += f"-{remove}\n"
            if self._pipe is not None:
                with suppress(BrokenPipeError, BlockingIOError):  # it was killed or stopped
                    os.write(self._pipe, lines.encode())
                    return
            self._stop()
            if self._commands:
                self._start()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()  # first, or it would take the closed pipe for our death
            self._process.wait()
            self._process = None
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None

    def _start(self) -> None:
        reading, self._pipe = os.pipe()
        try:
            self._process = _WatchdogProcess(
                _command_line(),
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=os.sep,
                env={name: os.environ[name] for name in _LOADER_VARIABLES if name in os.environ},
                start_new_session=True,  # out of reach of a signal to our process group
            )
        finally:
            os.close(reading)
        os.write(self._pipe, "".join(f"+{command}\n" for command in self._commands).encode())
        os.set_blocking(self._pipe, False)


_by_process: dict[int, Watchdog] = {}


def watchdog() -> Watchdog:
    """Return this process's watchdog. A forked child gets one of its own."""
    if (pid := os.getpid()) not in _by_process:
        _by_process.setdefault(pid, Watchdog())
    return _by_process[pid]
