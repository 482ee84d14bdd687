"""The workspace that is a folder on this machine, with its commands confined by bubblewrap."""

import functools
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from qi_core._util.aio import describe_error
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces._local import LocalWorkspace

_SYSTEM_FOLDERS = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix",
)
"""Mounted one by one, since a read-only mount of / would leave its sockets connectable."""
_SYSTEM_SECRETS = ("/etc/ssl/private", "/etc/shadow", "/etc/shadow-", "/etc/environment")
_TEMP = Path("/tmp")
_ISOLATION_ARGUMENTS = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session")
_PROBE_SECONDS = 20


class NoSandbox(ConfigError):
    """This machine cannot run a sandbox: bubblewrap is missing, or is not allowed to start."""


class SandboxWorkspace(LocalWorkspace):
    """A `LocalWorkspace` whose commands can write only to `root` and to a private /tmp.

    Apart from those two folders, commands see only the system's programs, read-only. They see no
    home folder, no other process, and no network. They get PATH, LANG and `env`, and HOME is /tmp.
    The sandbox needs Linux and `bwrap`, and raises `ConfigError` if `bwrap` is missing or is not
    allowed to run.

    Args:
        read_only: Neither commands nor the file tools may change `root`.
        network: Commands can reach every address that this process can, including loopback.
        readable: More files and folders to show, read-only, such as a toolchain in the home folder.
        writable: More folders to treat like `root`.
        hidden: Folders to hide, as the home folder is hidden, even if they are in /etc or /opt.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        network: bool = False,
        env: Mapping[str, str] | None = None,
        readable: Iterable[str | os.PathLike[str]] = (),
        writable: Iterable[str | os.PathLike[str]] = (),
        hidden: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        env = {"HOME": str(_TEMP), **(env or {})}
        super().__init__(root, env=env, readable=readable, writable=writable)
        if isinstance(hidden, str):
            raise ConfigError("hidden= takes a list of paths, not one string.")
        if not (isinstance(read_only, bool) and isinstance(network, bool)):
            raise ConfigError("read_only= and network= each take True or False.")
        self._read_only = read_only
        self._network = network
        roots = [Path(path) for path in (self.root, *self._writable)]
        readable_paths = [Path(path) for path in self._readable]
        hidden_paths = {Path(path).expanduser().resolve() for path in ("~", *hidden)} - {Path("/")}
        _check_hidden_not_exposed([*roots, *readable_paths], hidden_paths)
        program = _find_bwrap(roots)
        isolation = (*_ISOLATION_ARGUMENTS, "--share-net") if network else _ISOLATION_ARGUMENTS
        _probe(program, isolation)
        temp = tempfile.TemporaryDirectory(prefix="qi-sandbox-", ignore_cleanup_errors=True)
        weakref.finalize(self, temp.cleanup)
        mounts = _mounts(roots, read_only, readable_paths, hidden_paths, temp.name)
        self._bwrap = [program, *isolation, *mounts]

    def __repr__(self) -> str:
        return f"SandboxWorkspace({self.root!r})"

    @property
    def confinement(self) -> Sequence[str]:
        """The restrictions in force: `sandbox`, plus `read-only` and `offline` where they apply.

        A turn resumes only in a workspace that has all the restrictions that it started with.
        """
        restrictions = ["sandbox"]
        if self._read_only:
            restrictions.append("read-only")
        if not self._network:
            restrictions.append("offline")
        return restrictions

    async def write(self, path: str, data: bytes) -> None:
        """Write a file as `LocalWorkspace.write` does. Raises `WorkspaceError` if `read_only`."""
        self._check_writable(path)
        await super().write(path, data)

    async def remove(self, path: str) -> None:
        """Remove a path as `LocalWorkspace.remove` does. Raises `WorkspaceError` if `read_only`."""
        self._check_writable(path)
        await super().remove(path)

    def _check_writable(self, path: str) -> None:
        if self._read_only:
            raise WorkspaceError(f"{path} cannot be written: the workspace is read-only.")

    async def run(
        self,
        command: Sequence[str],
        *,
        output: Callable[[bytes], None],
        cwd: str = ".",
        env: Mapping[str, str | None] | None = None,
        input: bytes = b"",
        errors: Callable[[bytes], None] | None = None,
    ) -> int:
        """Run a program in the sandbox, as `Workspace.run` describes, and return its exit code."""
        # Run through a shell, since bwrap exits with 1 and not 127 if the program is missing.
        folder = os.path.join(self.root, cwd)
        inside = ["--chdir", folder, "--", "/bin/sh", "-c", 'exec "$@"', "sh", *command]
        confined = [*self._bwrap, *inside]
        return await super().run(confined, output=output, env=env, input=input, errors=errors)


def _check_hidden_not_exposed(visible: Sequence[Path], hidden: Iterable[Path]) -> None:
    """Raise ConfigError if a folder that must be hidden is inside a visible one.

    Mounting something over the hidden folder would not be enough. A command could rename one of
    its parents, and the next command could then read it.
    """
    for folder in (*hidden, _TEMP):
        for path in visible:
            if folder.is_relative_to(path):
                raise ConfigError(
                    f"The sandbox must hide {folder}, so it cannot show {path}. "
                    "Use a narrower folder, or move what is hidden."
                )


def _is_under(path: Path, roots: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, roots))


def _find_bwrap(roots: Sequence[Path]) -> str:
    """Return the path of bwrap, but never one in the workspace, which a command could plant."""
    folders = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder) and not _is_under(Path(folder).resolve(), roots)
    ]
    if program := shutil.which("bwrap", path=os.pathsep.join(folders)):
        return program
    raise NoSandbox(
        "The sandbox needs Linux and bubblewrap, and there is no bwrap on the PATH. Install it "
        "(apt install bubblewrap), or do without the sandbox."
    )


@functools.cache
def _probe(program: str, isolation: Sequence[str]) -> None:
    """Start a trial sandbox, once per process, so that a failure is reported before any turn."""
    command = [program, *isolation, *_system_mounts(), "/bin/sh", "-c", ":"]
    try:
        result = subprocess.run(
            command, env={}, input="", capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = describe_error(error)
    else:
        if result.returncode == 0:
            return
        problem = result.stderr.strip() or f"it exited with {result.returncode}"
    raise NoSandbox(
        f"The sandbox cannot start: {problem.rstrip('.')}. It needs user namespaces, which some "
        "containers and AppArmor profiles forbid. Allow them, or do without the sandbox."
    )


def _system_mounts() -> list[str]:
    """Return the bwrap arguments that show the system's programs and settings, read-only."""
    arguments = []
    # /etc/resolv.conf, which lists the name servers, is often a link into /run.
    for path in (*_SYSTEM_FOLDERS, os.path.realpath("/etc/resolv.conf")):
        arguments += ["--ro-bind-try", path, path]
    return [*arguments, "--dev", "/dev", "--proc", "/proc"]


def _mounts(
    roots: Sequence[Path],
    read_only: bool,
    readable: Sequence[Path],
    hidden: Iterable[Path],
    temp: str,
) -> list[str]:
    """Return bwrap's arguments for all the mounts. A later mount covers an earlier one."""
    outside_roots = [path for path in readable if not _is_under(path, roots)]
    # Only secrets in the system's folders need covering, since the others are not mounted at all.
    system_folders = [Path(folder) for folder in _SYSTEM_FOLDERS]
    secrets = {*map(Path, _SYSTEM_SECRETS), *hidden}
    covered = {path for path in secrets if path.exists() and _is_under(path, system_folders)}
    empty_folders = {path for path in covered if path.is_dir()}
    # The folders that lead to a mount in /tmp are created afresh for each command. Otherwise one
    # command could replace them with a link, which would redirect the mount for the next.
    for path in (*roots, *outside_roots):
        if _TEMP in path.parents[1:]:
            empty_folders.add(Path(*path.parts[:3]))
    # A root inside another root gets no mount, since a command could redirect it in the same way.
    outermost_roots = {root for root in roots if not _is_under(root.parent, roots)}

    arguments = [*_system_mounts(), "--bind", temp, str(_TEMP)]
    for file in covered - empty_folders:
        arguments += ["--ro-bind", os.devnull, str(file)]
    for folder in sorted(empty_folders):
        arguments += ["--tmpfs", str(folder)]
    for path in sorted(outside_roots):
        arguments += ["--ro-bind-try", str(path), str(path)]
    for root in sorted(outermost_roots):
        arguments += ["--ro-bind" if read_only else "--bind", str(root), str(root)]
    for folder in (*sorted(empty_folders), Path("/")):
        arguments += ["--remount-ro", str(folder)]
    return arguments
