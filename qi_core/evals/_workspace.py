"""The temporary workspace of an attempt: filling it, taking snapshots, and running programs."""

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
from qi_core.evals._fields import IGNORED_FOLDERS
from qi_core.evals._record import Failure, ProgramResult, Snapshot
from qi_core.evals._schema import Program, Setup, Verifier
from qi_core.workspaces import LocalWorkspace

_MAX_TEXT_FILE_BYTES = 5 * MB
_MAX_OUTPUT_BYTES = 5 * MB


class _TooMuchOutput(Exception):
    """A program has printed more than can be checked."""


@asynccontextmanager
async def temporary_root() -> AsyncIterator[Path]:
    """Yield a path for a workspace, and afterwards delete everything that was put there.

    The path is outside the project, so that git commands do not reach the project's repository.
    """
    folder = tempfile.TemporaryDirectory(prefix="qi-eval-", ignore_cleanup_errors=True)
    try:
        yield Path(folder.name, "workspace").resolve()
    finally:
        await uninterrupted(asyncio.to_thread(folder.cleanup))


def local_workspace(root: Path) -> Workspace:
    """Return the default workspace for an attempt.

    Its commands get an empty home folder, so that they do not find the user's keys or sessions.
    """
    home = root.with_name("home")
    home.mkdir()
    # This finds our environment's programs, such as qi, even if the environment is not activated.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return LocalWorkspace(root, env={"HOME": str(home), "PATH": path})


def populate(root: Path, setup: Setup) -> None:
    """Create the workspace's folder, with the case's fixture and files in it. This blocks."""
    root.mkdir()
    if setup.fixture:
        # Links are followed, so that nothing in the copy leads back to the original.
        shutil.copytree(setup.fixture, root, dirs_exist_ok=True)
    for path, text in setup.files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())


def take_snapshot(root: Path) -> Snapshot:
    """Return the current contents of the workspace. This blocks."""
    paths = _list_tree(root)
    files = _only_files(paths)
    return Snapshot(
        files={name: _read_content(path) for name, path in files.items()},
        executable={name for name, path in files.items() if path.lstat().st_mode & stat.S_IXUSR},
        folders=paths.keys() - files.keys(),
    )


def _list_tree(root: Path) -> dict[str, Path]:
    """Return the files and folders under `root` by relative path, without the ignored folders."""
    paths = {}
    for folder, subfolders, file_names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in IGNORED_FOLDERS]
        for name in (*file_names, *subfolders):
            path = Path(folder, name)
            paths[path.relative_to(root).as_posix()] = path
    return paths


def _only_files(paths: Mapping[str, Path]) -> dict[str, Path]:
    """Return the paths that are not folders. A link to a folder counts as a file."""
    return {name: path for name, path in paths.items() if path.is_symlink() or not path.is_dir()}


def _read_content(path: Path) -> str | bytes:
    """Return a file's text, or else bytes: a link's target, or a large or binary file's digest."""
    if path.is_symlink():
        return os.fsencode(os.readlink(path))
    if path.is_file():  # Opening a pipe could block for ever.
        with suppress(OSError), open(path, "rb") as file:
            if path.stat().st_size <= _MAX_TEXT_FILE_BYTES:
                with suppress(UnicodeDecodeError):
                    return file.read().decode()
            file.seek(0)
            return hashlib.file_digest(file, "sha256").digest()
    return b""


async def run_program(workspace: Workspace, program: Program, seconds_left: float) -> ProgramResult:
    """Run a program until it exits, runs out of time or prints too much."""
    stdout, stderr = bytearray(), bytearray()

    def collect(stream: bytearray, data: bytes) -> None:
        stream += data
        if len(stream) > _MAX_OUTPUT_BYTES:
            # The last line may end in half a key, which could not be masked.
            del stream[stream.rfind(b"\n") + 1 :]
            raise _TooMuchOutput

    seconds = min(program.timeout_ms / 1000, seconds_left)
    exit_code = None
    failure = None
    try:
        async with asyncio.timeout(seconds):
            exit_code = await workspace.run(
                [program.command, *program.args],
                env=program.env,
                output=partial(collect, stdout),
                errors=partial(collect, stderr),
            )
    except TimeoutError:
        failure = Failure("limit", f"{program.command} was stopped after {seconds:.3g} s.")
    except _TooMuchOutput:
        message = f"{program.command} printed more than {_MAX_OUTPUT_BYTES:,} bytes."
        failure = Failure("limit", message)
    return ProgramResult(
        exit_code=exit_code,
        stdout=stdout.decode(errors="replace"),
        stderr=stderr.decode(errors="replace"),
        failure=failure,
    )


async def run_verifier(
    workspace: Workspace, verifier: Verifier, seconds_left: float
) -> ProgramResult:
    """Copy the verifier's files into the workspace, and run its program."""
    files = _only_files(_list_tree(verifier.files)) if verifier.files else {}
    for name, path in files.items():
        try:
            # The workspace refuses to follow a link to the outside, which the agent may have left.
            await workspace.write(name, await asyncio.to_thread(path.read_bytes))
        except WorkspaceError as error:
            failure = Failure("verify", f"verify.files cannot be copied in: {error}")
            return ProgramResult(exit_code=None, stdout="", stderr="", failure=failure)
        with suppress(OSError):
            shutil.copymode(path, Path(workspace.root, name))
    return await run_program(workspace, verifier, seconds_left)
