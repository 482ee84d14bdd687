"""A folder on this machine, whose commands bubblewrap confines."""

import functools
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from qi_core._util.aio import describe
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces._local import LocalWorkspace

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/nix")
"""Named one by one: a read-only mount of all of / would leave its sockets connectable."""
_SYSTEM_SECRETS = ("/etc/ssl/private", "/etc/shadow", "/etc/shadow-", "/etc/environment")
_TEMP = Path("/tmp")
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session")
_PROBE_SECONDS = 20


class NoSandbox(ConfigError):
    """This machine cannot have one."""


class SandboxWorkspace(LocalWorkspace):
    """A `LocalWorkspace` whose commands can write only to `root` and to a private /tmp.

    Beside those they see the system's programs, read-only, and nothing else: no home folder, no
    other process, and no network. They get PATH, LANG and `env`, and HOME is /tmp. It needs Linux
    and `bwrap`, and raises `ConfigError` if that is missing or may not run.

    Args:
        read_only: Neither commands nor the file tools may change `root`.
        network: Commands reach all that this process can, its loopback included.
        readable: More files and folders to show, read-only, such as a toolchain in the home folder.
        writable: More folders to treat as `root` is treated.
        hidden: Folders to keep out of sight like the home folder, even if they are in /etc or /opt.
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
        roots, shown = [*map(Path, (self.root, *self._writable))], [*map(Path, self._readable)]
        secret = {Path(path).expanduser().resolve() for path in ("~", *hidden)} - {Path("/")}
        _check_apart([*roots, *shown], secret)
        program = _find_bwrap(roots)
        isolation = (*_ISOLATION, *["--share-net"] * network)
        _probe(program, isolation)
        temp = tempfile.TemporaryDirectory(prefix="qi-sandbox-", ignore_cleanup_errors=True)
        weakref.finalize(self, temp.cleanup)
        self._bwrap = [program, *isolation, *_mounts(roots, read_only, shown, secret, temp.name)]

    def __repr__(self) -> str:
        return f"SandboxWorkspace({self.root!r})"

    @property
    def confinement(self) -> Sequence[str]:
        """`sandbox`, with `read-only` and `offline` where they hold. A resume needs them again."""
        return ["sandbox", *["read-only"] * self._read_only, *["offline"] * (not self._network)]

    async def write(self, path: str, data: bytes) -> None:
        """Do as `LocalWorkspace.write` does, or with `read_only` raise `WorkspaceError`."""
        self._check_writable(path)
        await super().write(path, data)

    async def remove(self, path: str) -> None:
        """Do as `LocalWorkspace.remove` does, or with `read_only` raise `WorkspaceError`."""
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
        """Run a program in the sandbox, as `Workspace.run` says, and return its exit code."""
        # Through a shell, since bwrap answers 1 and not 127 for a program that is missing.
        folder = os.path.join(self.root, cwd)
        inside = ["--chdir", folder, "--", "/bin/sh", "-c", 'exec "$@"', "sh", *command]
        confined = [*self._bwrap, *inside]
        return await super().run(confined, output=output, env=env, input=input, errors=errors)


def _check_apart(shown: Sequence[Path], secret: Iterable[Path]) -> None:
    """A mask would not do: a command could rename a folder above it, and look next time."""
    for folder in (*secret, _TEMP):
        for place in shown:
            if folder.is_relative_to(place):
                raise ConfigError(
                    f"The sandbox must hide {folder}, so it cannot show {place}. "
                    "Use a narrower folder, or move what is hidden."
                )


def _is_under(path: Path, roots: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, roots))


def _find_bwrap(roots: Sequence[Path]) -> str:
    # Not from the workspace, where a confined command could have left one.
    folders = (it for it in os.get_exec_path() if not _is_under(Path(it).resolve(), roots))
    if program := shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, folders))):
        return program
    raise NoSandbox(
        "The sandbox needs Linux and bubblewrap, and there is no bwrap on the PATH. Install it "
        "(apt install bubblewrap), or do without the sandbox."
    )


@functools.cache
def _probe(program: str, isolation: Sequence[str]) -> None:
    """Start one sandbox in each process, so that a refusal is an error before any turn."""
    command = [program, *isolation, *_system(), "/bin/sh", "-c", ":"]
    try:
        done = subprocess.run(
            command, env={}, input="", capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = describe(error)
    else:
        if done.returncode == 0:
            return
        problem = done.stderr.strip() or f"it exited with {done.returncode}"
    raise NoSandbox(
        f"The sandbox cannot start: {problem.rstrip('.')}. It needs user namespaces, which some "
        "containers and AppArmor profiles forbid. Allow them, or do without the sandbox."
    )


def _system() -> list[str]:
    # The name servers are often a link into /run.
    places = (*_SYSTEM, os.path.realpath("/etc/resolv.conf"))
    binds = [word for place in places for word in ("--ro-bind-try", place, place)]
    return [*binds, "--dev", "/dev", "--proc", "/proc"]


def _mounts(
    roots: Sequence[Path], read_only: bool, shown: Sequence[Path], secret: Iterable[Path], temp: str
) -> list[str]:
    """Return bwrap's arguments, in which a later mount covers an earlier one."""
    outside = [place for place in shown if not _is_under(place, roots)]
    masked = {*map(Path, _SYSTEM_SECRETS), *secret}
    masked = {it for it in masked if it.exists() and any(map(it.is_relative_to, _SYSTEM))}
    empty = {it for it in masked if it.is_dir()}
    # The way to a mount in /tmp is built anew each time, or a command could make a link of it.
    empty |= {Path(*it.parts[:3]) for it in (*roots, *outside) if _TEMP in it.parents[1:]}
    words = [*_system(), "--bind", temp, str(_TEMP)]
    for file in masked - empty:
        words += "--ro-bind", os.devnull, str(file)
    for folder in sorted(empty):
        words += "--tmpfs", str(folder)
    for place in sorted(outside):
        words += "--ro-bind-try", str(place), str(place)
    # One inside another needs no mount, whose way there a command could make a link of.
    for root in sorted({it for it in roots if not _is_under(it.parent, roots)}):
        words += "--ro-bind" if read_only else "--bind", str(root), str(root)
    for folder in (*sorted(empty), Path("/")):
        words += "--remount-ro", str(folder)
    return words
