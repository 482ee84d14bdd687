"""The watchdog, which ends this process's programs even if this process is killed.

A killed process cannot clean up, so a second process does. The watchdog starts with the first
command and is notified of each command, which costs three short writes to a pipe.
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
"""Some builds of Python need these to start. The watchdog gets no other variable, so no keys."""


def supervised(command: Sequence[str]) -> list[str]:
    """Return a command line that runs `command`, and ends it when this process dies.

    Use it for a long-lived program that this process starts directly, such as a server. The
    program keeps its standard streams and its exit code, and the processes that it started end
    with it. `Workspace.run` does all this by itself. On Windows the command is returned unchanged.
    """
    return [*command] if sys.platform == "win32" else [*_command_line(), *command]


def _command_line() -> list[str]:
    # -I and -S keep the project's and the environment's modules from running in the watchdog.
    return [_find_python(), "-I", "-S", inspect.getfile(_watchdog_program), str(os.getpid())]


@functools.cache
def _find_python() -> str:
    """Return a Python interpreter. Under a server such as uWSGI, `sys.executable` is the server."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    candidates = [os.path.join(sys.base_exec_prefix, "bin", name), name, "python3"]
    if os.path.basename(sys.executable).startswith("python"):
        candidates.insert(0, sys.executable)
    for candidate in candidates:
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise WorkspaceError(
        "No program can be started, because there is no Python interpreter to end it if this "
        "process is killed. Put python3 on the PATH."
    )


class _WatchdogProcess(subprocess.Popen[bytes]):
    """The watchdog's process, which has to outlive this one."""

    def __del__(self) -> None:
        """Skip Popen's warning that the process is still running."""


class Watchdog:
    """This process's connection to its watchdog. It is safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: set[str] = set()
        self._process: _WatchdogProcess | None = None
        self._pipe: int | None = None

    def update(self, *, add: str | None = None, remove: str | None = None) -> None:
        """Add or remove a watched command. Raises OSError if the watchdog cannot start."""
        with self._lock:
            lines = ""
            if add:
                self._commands.add(add)
                lines += f"+{add}\n"
            if remove:
                self._commands.discard(remove)
                lines += f"-{remove}\n"
            if self._pipe is not None:
                with suppress(
                    BrokenPipeError, BlockingIOError
                ):  # it is dead or stopped, so replace it
                    os.write(self._pipe, lines.encode())
                    return
            self._stop()
            if self._commands:
                self._start()

    def _stop(self) -> None:
        if self._process:
            # Kill the watchdog before closing its pipe, or it would think that we have died.
            self._process.kill()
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
    pid = os.getpid()
    if pid not in _by_process:
        _by_process.setdefault(pid, Watchdog())  # another thread may have just added one
    return _by_process[pid]
