"""A job as a folder, through which any process of this machine can watch it or stop it.

Its runner holds `lock`, fills `output`, looks out for `stop`, and writes `end` last of all.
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
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.redaction import MaskedOutput
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_POLL_SECONDS = 0.1

# With -I and our own path, no module of the project can stand in for one of ours.
_DETACH = f"""\
import json, sys
given = json.load(sys.stdin)
sys.path[:] = given.pop("path")
from {__name__} import detach
detach(**given)"""


class Order(NamedTuple):
    """What to run, and its limits."""

    command: list[str]
    cwd: str
    env: dict[str, str | None]
    stdin: str
    seconds: float | None
    output_bytes: float


class Flood(Exception):
    """The command has printed more than it may."""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.output = path / "output"

    def create(self) -> None:
        self.path.mkdir(mode=0o700)
        self.output.touch()

    def lock(self) -> Any:
        from filelock import FileLock

        return FileLock(self.path / "lock", thread_local=False, timeout=5)

    def finish(self, status: str, **rest: object) -> None:
        with suppress(OSError):  # the job then shows as lost
            draft = self.path / "ending"
            draft.write_text(json.dumps({"status": status, "ended": time.time(), **rest}))
            draft.replace(self.path / "end")

    def exited(self, code: int | None) -> None:
        """Finish with the command's exit code, which is None if it was stopped."""
        self.finish("killed" if code is None else "failed" if code else "completed", exit_code=code)

    def state(self) -> dict[str, Any]:
        """Return `status`, and as far as they are known `exit_code`, `why` and `ended`."""
        if not self.path.is_dir():
            return {
                "status": "lost",
                "why": "its output has been removed, or is on another machine",
            }
        if not (end := self.path / "end").exists():
            try:
                with self.lock().acquire(blocking=False):
                    pass
            except TimeoutError:
                return {"status": "running"}
        with suppress(OSError, ValueError):
            return dict(json.loads(end.read_text()))
        return {"status": "lost", "why": "the process that watched it died"}

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.state()["status"] == "running":
                    await asyncio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        (self.path / "stop").touch()

    async def run(self, workspace: Workspace, order: Order, mask: Callable[[str], str]) -> None:
        """Run the job to its end. The caller holds the lock."""
        try:
            async with asyncio.timeout(order.seconds):
                code = await self._until_stopped(workspace, order, mask)
        except asyncio.CancelledError:
            self.finish("killed", why="the program that started it ended")
            raise
        except TimeoutError:
            self.finish("killed", why=f"it timed out after {order.seconds:g} s")
        except Flood:
            self.finish("killed", why=f"it printed over {order.output_bytes:,} bytes")
        except (WorkspaceError, OSError) as error:
            self.finish("failed", why=str(error))
        else:
            self.exited(code)

    async def _until_stopped(
        self, workspace: Workspace, order: Order, mask: Callable[[str], str]
    ) -> int | None:
        with open(self.output, "ab", buffering=0) as file:
            output, size = MaskedOutput(mask, live=file.write), 0

            def keep(data: bytes) -> None:
                nonlocal size
                output.add(data)
                if (size := size + len(data)) > order.output_bytes:
                    raise Flood

            stdin = order.stdin.encode()
            task = asyncio.ensure_future(
                workspace.run(order.command, output=keep, cwd=order.cwd, env=order.env, input=stdin)
            )
            try:
                while not task.done() and self.path.exists() and not (self.path / "stop").exists():
                    await asyncio.wait([task], timeout=_POLL_SECONDS)
            finally:
                with closing(output):
                    if task.cancel():
                        await asyncio.wait([task])
            return None if task.cancelled() else task.result()

    async def run_detached(self, workspace: LocalWorkspace, order: Order, masker: Masker) -> None:
        """Start a process that runs the job, and outlives this one."""
        path = [os.path.abspath(it) for it in sys.path]
        given, said = {"path": path, "folder": str(self.path), "order": order}, bytearray()
        given["masker"] = pickle.dumps(masker).hex()  # on standard input, so in no file or `ps`
        command = [sys.executable, "-I", "-c", _DETACH]
        if await workspace.run(command, output=said.extend, input=json.dumps(given).encode()):
            raise ToolError(f"The job could not be started: {said[-500:].decode(errors='replace')}")


def detach(folder: str, order: list[Any], masker: str) -> None:
    """Return once a child has left this session and taken the job's lock. It then runs the job."""
    ready, tell = os.pipe()
    if os.fork():
        os.close(tell)
        os._exit(os.read(ready, 1) != b".")
    os.setsid()
    job, workspace = JobFolder(Path(folder)), LocalWorkspace(".", env=os.environ)

    async def run() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, job.stop)
        await job.run(workspace, Order(*order), pickle.loads(bytes.fromhex(masker)).mask)

    with job.lock(), open(os.devnull, "r+b") as nothing:
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)
        os.write(tell, b".")
        asyncio.run(run())
