"""The program that ends a host's commands when the host dies.

It runs as a script in an interpreter of its own, so it imports only the standard library. Every
command leads a session (see `setsid`), whose id is the command's process id.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

TERM_SECONDS = 1
"""How long a program has to clean up before it is killed."""

_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 5
_GATHER_SECONDS = 0.02
"""A pause after each read, so that a quick command does not wake the watchdog three times."""
_PS_SECONDS = 5


def process_ids(*, use_ps: bool) -> list[int]:
    """Return the ids of all processes.

    Where there is no /proc, as on macOS, this runs `ps` if `use_ps` is true, or else returns [].
    """
    with suppress(FileNotFoundError):
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    if use_ps:
        with suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.check_output(["/bin/ps", "-A", "-o", "pid="], timeout=_PS_SECONDS)
            return [int(word) for word in listing.split()]
    return []


def signal_sessions(sessions: Collection[int], signum: int, pids: Iterable[int]) -> bool:
    """Signal every process group of these sessions, and return whether any was still there."""
    groups = set(sessions)
    any_signalled = False
    # `timeout` and job control put a command in a group of its own.
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) in sessions:
                groups.add(os.getpgid(pid))
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)
            any_signalled = True
    return any_signalled


def _end_sessions(sessions: Collection[int]) -> None:
    """Send SIGTERM to these sessions, and SIGKILL to whatever is left after `TERM_SECONDS`."""
    deadline = time.monotonic() + TERM_SECONDS
    signum = int(signal.SIGTERM)
    while sessions and signal_sessions(sessions, signum, process_ids(use_ps=True)):
        if signum == signal.SIGKILL:
            return
        time.sleep(_POLL_SECONDS)
        signum = 0 if time.monotonic() < deadline else signal.SIGKILL  # signal 0 only probes


def _writers_to(pipes: Collection[str]) -> set[int]:
    """Return the processes whose output goes to one of these pipes. Only Linux can tell."""
    if not pipes:
        return set()
    writers = set()
    for pid in process_ids(use_ps=False):
        for descriptor in (1, 2):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in pipes:
                    writers.add(pid)
    return writers


def watch(host: int) -> None:
    """Keep a list of the host's commands, and end them once the host is gone.

    Each line of input is `+` or `-` and then a session's id. While a command is being started
    and has no id yet, the name of its output pipe stands for it.
    """
    commands: set[str] = set()
    unfinished = ""
    while True:
        # Waiting for the end of input is not enough: a fork of the host may keep the input open.
        host_is_gone = os.getppid() != host
        timeout = _POLL_SECONDS if commands else _IDLE_POLL_SECONDS
        has_input, _, _ = select.select([0], [], [], 0 if host_is_gone else timeout)
        if has_input:
            data = os.read(0, 65536)
            if not data:
                break
            *lines, unfinished = (unfinished + data.decode()).split("\n")
            for line in lines:
                if line[0] == "+":
                    commands.add(line[1:])
                else:
                    commands.discard(line[1:])
            time.sleep(_GATHER_SECONDS)
        elif host_is_gone:
            break
    pipes = {name for name in commands if not name.isdigit()}
    _end_sessions({*map(int, commands - pipes), *_writers_to(pipes)})


def supervise(host: int, command: list[str]) -> int:
    """Run a program until it exits, the host dies or a signal arrives. Then end its session."""
    stop = threading.Event()
    signals: list[int] = []
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda signum, frame: signals.append(signum))
    try:
        process = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        sys.stderr.write(f"{command[0]}: {error.strerror}\n")
        return 127
    # The host must see the end of these pipes as soon as the program closes them.
    os.close(0)
    os.close(1)

    def wait() -> None:
        process.wait()
        stop.set()

    threading.Thread(target=wait, daemon=True).start()
    while not stop.wait(_POLL_SECONDS) and not signals and os.getppid() == host:
        pass
    _end_sessions([process.pid])
    code = process.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    if sys.argv[2:]:
        os._exit(supervise(int(sys.argv[1]), sys.argv[2:]))
    # A signal that is meant for the host's whole service must not take the watchdog first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    watch(int(sys.argv[1]))
