"""Finding the env files of a project, and reading them again when they change."""

import io
import logging
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from qi_core._util.secrets import secrets_in

_MOST_FOLDERS = 1000
_FILE_CHARS = 1_000_000
_MOST_KEY_CHARS = 200_000
"""In all the files together, since a project that is not trusted must not fill the memory."""
_SETTLED_NS = 2 * 10**9
"""A file's time is coarse, so a second change this soon after the first may not alter it."""
_SKIPPED = re.compile(
    r"node_modules|__pycache__|site-packages|vendor|target"
    r"|\.?venv|\.(git|hg|svn|[nt]ox|next|gradle|terraform|.*cache)"
)
_PEM_BLOCK = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w+/=\s]+-----END [A-Z ]+-----")
_ENV_FILE = re.compile(r"\.env(rc|[-._].*)?|.*\.env|\.dev\.vars")
_SAMPLE_FILE = re.compile(r"(?i)example|sample|template|\.dist$")
_PATH = re.compile(r"(?<![\w./~@+-])[\w./~@+-]{0,300}\.env[\w.-]{0,50}")
_ASSIGNMENT = re.compile(r"^[# \t]*(?:export +)?(\w+) *=(.*)", re.MULTILINE)

_Stamp = tuple[int, int, int]


class _Listing(NamedTuple):
    stamp: _Stamp | None
    folders: list[str]
    env_files: list[str]


class EnvFiles:
    """Passes the variables of env files to `learn`. Its methods block, and suit any thread.

    `learn` is also told whether the file really lies under a folder whose subfolders count.
    """

    def __init__(self, learn: Callable[[dict[str, str], bool], None]) -> None:
        self.roots: dict[str, bool] = {}
        """The folders to look in, each with whether its subfolders count."""
        self._learn = learn
        self._listings: dict[str, _Listing] = {}
        self._stamps: dict[str, _Stamp | None] = {}
        self._learnt: set[tuple[str, str, str]] = set()
        self._room = _MOST_KEY_CHARS

    def scan(self, *, subfolders: bool = True) -> None:
        """Read the files that are new or have changed, in the nearest folders first."""
        files = [*self._stamps]
        for root, is_deep in self.roots.copy().items():
            folders = [root]
            for folder in folders:
                listing = self._list(folder)
                files += listing.env_files
                if is_deep and subfolders:
                    folders += listing.folders[: _MOST_FOLDERS - len(folders)]
        for file in dict.fromkeys(files):
            self._read(file)

    def follow(self, text: str) -> None:
        """Read the env files that text names, which may be where `scan` does not look."""
        for path in {*_PATH.findall(text)} if ".env" in text else ():
            if _is_env_file(os.path.basename(path)):
                for root in [*self.roots]:
                    self._read(os.path.normpath(os.path.join(root, os.path.expanduser(path))))

    def _list(self, folder: str) -> _Listing:
        try:
            stamp, listing = _stamp(os.stat(folder)), self._listings.get(folder)
            if listing and stamp and listing.stamp == stamp:
                return listing
            listing = _Listing(stamp, [], [])
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        listing.env_files.extend([entry.path] * _is_env_file(entry.name))
                    elif not _SKIPPED.fullmatch(entry.name):
                        listing.folders.append(entry.path)
        except OSError:
            return _Listing(None, [], [])
        self._listings[folder] = listing
        return listing

    def _read(self, path: str) -> None:
        try:
            stamp = _stamp(status := os.stat(path))
            # Opening a pipe could block for ever.
            if not stat.S_ISREG(status.st_mode) or (stamp and stamp == self._stamps.get(path)):
                return
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(_FILE_CHARS)
        except OSError:  # then no tool can read it either
            return
        for name, value in _variables(text):
            may_have_key = secrets_in({name: value}) or "://" in value or ";" in value
            if may_have_key and (name, value, path) not in self._learnt:
                self._take(name, value, path)
        self._stamps[path] = stamp  # last, or another thread could go on before the keys are known

    def _take(self, name: str, value: str, path: str) -> None:
        if len(value) <= self._room:
            self._room -= len(value)
            trees = [root for root, is_deep in self.roots.copy().items() if is_deep]
            self._learn({name: value}, any(map(Path(os.path.realpath(path)).is_relative_to, trees)))
        else:
            logging.getLogger("qi_core").warning(
                "Some keys in %s are not masked, since the env files have over %s characters of "
                "keys. Move the file out of the project.",
                path,
                f"{_MOST_KEY_CHARS:,}",
            )
        self._learnt.add((name, value, path))


def _is_env_file(name: str) -> bool:
    return bool(_ENV_FILE.fullmatch(name)) and not _SAMPLE_FILE.search(name)


def _stamp(status: os.stat_result) -> _Stamp | None:
    """Return what shows a later change, or None if it is too early to rely on that."""
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return (status.st_ino, status.st_ctime_ns, status.st_mtime_ns) if is_settled else None


def _variables(text: str) -> Iterator[tuple[str, str]]:
    """Yield every value, with those that are set twice, commented out or badly quoted."""
    from dotenv.parser import parse_stream

    for block in _PEM_BLOCK.findall(text):  # with no quotes around it, a parser takes one line
        yield "PRIVATE_KEY", block
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value:
            yield binding.key, binding.value
        else:
            for name, rest in _ASSIGNMENT.findall(binding.original.string):
                yield name, rest.partition(" #")[0].strip().strip("\"'")
