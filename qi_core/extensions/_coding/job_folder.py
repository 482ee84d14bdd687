"""Running a background shell command in a folder, through which any local process can watch it.

The process that runs the job holds the lock on the file `lock`, and appends to `output`. It stops
the job when the file `stop` appears. Last of all, it writes the job's final state to `end`.
"""

import asyncio
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from qi_core import ToolError, Workspace
from qi_core._shared_features.masked_output import MaskedOutput
from qi_core.errors import WorkspaceError
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_POLL_SECONDS = 0.1

# The script runs with -I and this process's import path, so that no module of the user's project
# can replace one of ours.
_DETACH_SCRIPT = f"""\
import json, sys
arguments = json.load(sys.stdin)
sys.path[:] = arguments.pop("path")
from {__name__} import detach
detach(**arguments)"""


class CommandSpec(NamedTuple):
    """A shell command to run, with its input and its limits."""

    command: list[str]
    cwd: str
    env: dict[str, str | None]
    stdin: str
    seconds: float | None
    output_bytes: float


class TooMuchOutput(Exception):
    """The command has printed more than its limit."""


class ShellJobFolder:
    """The folder that holds the output and the state of one job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.output = path / "output"

    def create(self) -> None:
        self.path.mkdir(mode=0o700)
        self.output.touch()

    def lock(self) -> Any:
        """Return the lock that is held for as long as the job runs, without acquiring it."""
        from filelock import FileLock

        return FileLock(self.path / "lock", thread_local=False, timeout=5)

    def _record_end(self, status: str, **fields: object) -> None:
        with suppress(OSError):  # The job then shows as lost.
            draft = self.path / "ending"
            draft.write_text(json.dumps({"status": status, "ended": time.time(), **fields}))
            draft.replace(self.path / "end")

    def record_exit(self, code: int | None) -> None:
        """Record the command's exit code, which is None if the command was stopped."""
        if code is None:
            self._record_end("killed", exit_code=None)
        else:
            self._record_end("failed" if code else "completed", exit_code=code)

    def state(self) -> dict[str, Any]:
        """Return the job's `status`, and its `exit_code`, `why` and `ended` if they are known."""
        if not self.path.is_dir():
            return {
                "status": "lost",
                "why": "its output has been removed, or is on another machine",
            }
        end_file = self.path / "end"
        if not end_file.exists():
            try:
                with self.lock().acquire(blocking=False):
                    pass
            except TimeoutError:
                return {"status": "running"}
        with suppress(OSError, ValueError):
            return dict(json.loads(end_file.read_text()))
        return {"status": "lost", "why": "the process that watched it died"}

    def is_running(self) -> bool:
        return bool(self.state()["status"] == "running")

    async def wait(self, seconds: float) -> None:
        """Wait until the job ends, or until `seconds` have passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.is_running():
                    await asyncio.sleep(_POLL_SECONDS)

    def request_stop(self) -> None:
        """Ask the process that runs the job to stop it."""
        (self.path / "stop").touch()

    def _should_stop(self) -> bool:
        return not self.path.exists() or (self.path / "stop").exists()

    async def run(
        self, workspace: Workspace, spec: CommandSpec, mask: Callable[[str], str]
    ) -> None:
        """Run the job, and record how it ended. The caller must hold the lock."""
        try:
            async with asyncio.timeout(spec.seconds):
                code = await self._run_command(workspace, spec, mask)
        except asyncio.CancelledError:
            self._record_end("killed", why="the program that started it ended")
            raise
        except TimeoutError:
            self._record_end("killed", why=f"it timed out after {spec.seconds:g} s")
        except TooMuchOutput:
            self._record_end("killed", why=f"it printed over {spec.output_bytes:,} bytes")
        except (WorkspaceError, OSError) as error:
            self._record_end("failed", why=str(error))
        else:
            self.record_exit(code)

    async def _run_command(
        self, workspace: Workspace, spec: CommandSpec, mask: Callable[[str], str]
    ) -> int | None:
        """Run the command and return its exit code, or None if the job was asked to stop."""
        with open(self.output, "ab", buffering=0) as file:
            output = MaskedOutput(mask, live=file.write)
            size = 0

            def collect(data: bytes) -> None:
                nonlocal size
                output.add(data)
                size += len(data)
                if size > spec.output_bytes:
                    raise TooMuchOutput

            stdin = spec.stdin.encode()
            task = asyncio.ensure_future(
                workspace.run(spec.command, output=collect, cwd=spec.cwd, env=spec.env, input=stdin)
            )
            try:
                while not task.done() and not self._should_stop():
                    await asyncio.wait([task], timeout=_POLL_SECONDS)
            finally:
                with closing(output):
                    if task.cancel():
                        await asyncio.wait([task])
            return None if task.cancelled() else task.result()

    async def run_detached(
        self, workspace: LocalWorkspace, spec: CommandSpec, masker: Masker
    ) -> None:
        """Start a process that runs the job and can outlive this process."""
        # These go to standard input, so that the masker's keys are in no file and not in `ps`.
        arguments = {
            "path": [os.path.abspath(folder) for folder in sys.path],
            "folder": str(self.path),
            "spec": spec,
            "masker": pickle.dumps(masker).hex(),
        }
        command = [sys.executable, "-I", "-c", _DETACH_SCRIPT]
        output = bytearray()
        if await workspace.run(command, output=output.extend, input=json.dumps(arguments).encode()):
            reason = output[-500:].decode(errors="replace")
            raise ToolError(f"The job could not be started: {reason}")


def detach(folder: str, spec: list[Any], masker: str) -> None:
    """Fork a child that runs the job. This is the entry point of `_DETACH_SCRIPT`.

    The parent exits once the child has started its own process session and taken the job's lock.
    """
    ready_reader, ready_writer = os.pipe()
    if os.fork():
        os.close(ready_writer)
        is_ready = os.read(ready_reader, 1) == b"."
        os._exit(0 if is_ready else 1)
    os.setsid()
    job = ShellJobFolder(Path(folder))
    workspace = LocalWorkspace(".", env=os.environ)

    async def run() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, job.request_stop)
        await job.run(workspace, CommandSpec(*spec), pickle.loads(bytes.fromhex(masker)).mask)

    with job.lock(), open(os.devnull, "r+b") as devnull:
        for descriptor in range(3):
            os.dup2(devnull.fileno(), descriptor)
        os.write(ready_writer, b".")
        asyncio.run(run())
