"""The throw-away folder of an attempt: filling it, looking at it, and running commands in it."""

import asyncio
import hashlib
import os
import shutil
import stat
import sysconfig
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from qi_core import Workspace
from qi_core._util import MB
from qi_core._util.aio import uninterrupted
from qi_core.errors import WorkspaceError
from qi_core.evals._case import Command, Setup, Verify
from qi_core.evals._record import Failure, Finished, Snapshot
from qi_core.evals._schema import UNWATCHED
from qi_core.workspaces import LocalWorkspace

_TEXT_BYTES = _OUTPUT_BYTES = 5 * MB


class _Flood(Exception):
    """A command has printed more than can be checked."""


@asynccontextmanager
async def scratch() -> AsyncIterator[Path]:
    """Give the path for a workspace. It is outside the project, whose git would otherwise apply."""
    folder = tempfile.TemporaryDirectory(prefix="qi-eval-", ignore_cleanup_errors=True)
    try:
        yield Path(folder.name, "workspace").resolve()
    finally:
        await uninterrupted(asyncio.to_thread(folder.cleanup))


def local_workspace(root: Path) -> Workspace:
    """Its commands get an empty home folder, so that none finds the user's keys or sessions."""
    (home := root.with_name("home")).mkdir()
    # What is installed beside us, such as qi itself, is found even if that was not activated.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return LocalWorkspace(root, env={"HOME": str(home), "PATH": path})


def fill(root: Path, setup: Setup) -> None:
    """Links are followed, so that nothing in the copy leads back to the original. It blocks."""
    root.mkdir()
    if setup.fixture:
        shutil.copytree(setup.fixture, root, dirs_exist_ok=True)
    for path, text in setup.files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())


def snapshot(root: Path) -> Snapshot:
    """It blocks."""
    files = _files(entries := _entries(root))
    return Snapshot(
        files={name: _content(path) for name, path in files.items()},
        executable={name for name, path in files.items() if path.lstat().st_mode & stat.S_IXUSR},
        folders=entries.keys() - files.keys(),
    )


def _entries(root: Path) -> dict[str, Path]:
    found: list[Path] = []
    for folder, folders, names in os.walk(root):
        folders[:] = [it for it in folders if it not in UNWATCHED]
        found += (Path(folder, it) for it in (*names, *folders))
    return {it.relative_to(root).as_posix(): it for it in found}


def _files(entries: Mapping[str, Path]) -> dict[str, Path]:
    """A link to a folder counts as a file."""
    return {name: it for name, it in entries.items() if it.is_symlink() or not it.is_dir()}


def _content(path: Path) -> str | bytes:
    if path.is_symlink():
        return os.fsencode(os.readlink(path))
    if path.is_file():  # opening a pipe could block for ever
        with suppress(OSError), open(path, "rb") as file:
            if path.stat().st_size <= _TEXT_BYTES:
                with suppress(UnicodeDecodeError):
                    return file.read().decode()
            file.seek(0)
            return hashlib.file_digest(file, "sha256").digest()
    return b""


async def execute(workspace: Workspace, given: Command, seconds_left: float) -> Finished:
    out, err = bytearray(), bytearray()

    def add(stream: bytearray, data: bytes) -> None:
        stream += data
        if len(stream) > _OUTPUT_BYTES:
            del stream[stream.rfind(b"\n") + 1 :]  # half a key could not be masked
            raise _Flood

    code = failure = None
    try:
        async with asyncio.timeout(seconds := min(given.timeout_ms / 1000, seconds_left)):
            code = await workspace.run(
                [given.command, *given.args],
                env=given.env,
                output=partial(add, out),
                errors=partial(add, err),
            )
    except TimeoutError:
        failure = Failure("limit", f"{given.command} was stopped after {seconds:.3g} s.")
    except _Flood:
        failure = Failure("limit", f"{given.command} printed more than {_OUTPUT_BYTES:,} bytes.")
    stdout, stderr = (it.decode(errors="replace") for it in (out, err))
    return Finished(exit_code=code, stdout=stdout, stderr=stderr, failure=failure)


async def verify(workspace: Workspace, given: Verify, seconds_left: float) -> Finished:
    """Put the case's own files in place, and run its command."""
    # Through the workspace, which follows no link that the agent has left to somewhere outside.
    for name, path in _files(_entries(given.files)).items() if given.files else ():
        try:
            await workspace.write(name, await asyncio.to_thread(path.read_bytes))
        except WorkspaceError as error:
            failure = Failure("verify", f"Its files cannot be put in place: {error}")
            return Finished(exit_code=None, stdout="", stderr="", failure=failure)
        with suppress(OSError):
            shutil.copymode(path, Path(workspace.root, name))
    return await execute(workspace, given, seconds_left)
