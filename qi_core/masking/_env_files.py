"""Finds a project's env files, and reads them again when they change."""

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

_MAX_FOLDERS = 1000
_MAX_FILE_CHARS = 1_000_000
_MAX_KEY_CHARS = 200_000
"""The limit for the keys of all files together, so that an untrusted project cannot fill memory."""
_SETTLED_NS = 2 * 10**9
"""File timestamps are coarse, so a second change this soon after the first may not alter them."""
_SKIPPED_FOLDER = re.compile(
    r"node_modules|__pycache__|site-packages|vendor|target"
    r"|\.?venv|\.(git|hg|svn|[nt]ox|next|gradle|terraform|.*cache)"
)
_PEM_BLOCK = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w+/=\s]+-----END [A-Z ]+-----")
_ENV_FILE = re.compile(r"\.env(rc|[-._].*)?|.*\.env|\.dev\.vars")
_SAMPLE_FILE = re.compile(r"(?i)example|sample|template|\.dist$")
_ENV_FILE_PATH = re.compile(r"(?<![\w./~@+-])[\w./~@+-]{0,300}\.env[\w.-]{0,50}")
_ASSIGNMENT = re.compile(r"^[# \t]*(?:export +)?(\w+) *=(.*)", re.MULTILINE)

_Stamp = tuple[int, int, int]
"""The inode, change time and modification time of a file or folder."""


class _Listing(NamedTuple):
    """The subfolders and env files of one folder, valid while the folder has the same stamp."""

    stamp: _Stamp | None
    folders: list[str]
    env_files: list[str]


class EnvFiles:
    """Watches folders for env files. The methods block, and are safe to call from any thread.

    Args:
        learn: Called with each new variable that may hold a key. The second argument says whether
            the file, with links resolved, is under a root that is searched with its subfolders.
    """

    def __init__(self, learn: Callable[[dict[str, str], bool], None]) -> None:
        self.roots: dict[str, bool] = {}
        """The folders to search, each with whether its subfolders are searched too."""
        self._learn = learn
        self._listings: dict[str, _Listing] = {}
        self._stamps: dict[str, _Stamp | None] = {}
        self._seen: set[tuple[str, str, str]] = set()
        self._key_chars_left = _MAX_KEY_CHARS

    def scan(self, *, subfolders: bool = True) -> None:
        """Read the files that are new or have changed, in the nearest folders first."""
        files = [*self._stamps]
        for root, is_recursive in self.roots.copy().items():
            folders = [root]
            for folder in folders:  # The list grows as we go, which makes the search breadth-first.
                listing = self._list_folder(folder)
                files += listing.env_files
                if is_recursive and subfolders:
                    folders += listing.folders[: _MAX_FOLDERS - len(folders)]
        for file in dict.fromkeys(files):
            self._read_if_changed(file)

    def read_mentioned(self, text: str) -> None:
        """Read the env files that a text names, since they may be where `scan` does not look."""
        if ".env" not in text:
            return
        for path in set(_ENV_FILE_PATH.findall(text)):
            if is_env_file(os.path.basename(path)):
                for root in [*self.roots]:
                    self._read_if_changed(
                        os.path.normpath(os.path.join(root, os.path.expanduser(path)))
                    )

    def _list_folder(self, folder: str) -> _Listing:
        try:
            stamp = _stamp(os.stat(folder))
            listing = self._listings.get(folder)
            if listing and stamp and listing.stamp == stamp:
                return listing
            listing = _Listing(stamp, [], [])
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        if not _SKIPPED_FOLDER.fullmatch(entry.name):
                            listing.folders.append(entry.path)
                    elif is_env_file(entry.name):
                        listing.env_files.append(entry.path)
        except OSError:
            return _Listing(None, [], [])
        self._listings[folder] = listing
        return listing

    def _read_if_changed(self, path: str) -> None:
        try:
            status = os.stat(path)
            stamp = _stamp(status)
            # Opening a pipe could block for ever.
            if not stat.S_ISREG(status.st_mode) or (stamp and stamp == self._stamps.get(path)):
                return
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(_MAX_FILE_CHARS)
        except OSError:  # No tool can read the file either, so it has nothing to leak.
            return
        self.read_text(path, text)
        # This comes last, or another thread could skip the file before its keys are known.
        self._stamps[path] = stamp

    def read_text(self, path: str, text: str) -> None:
        """Learn the new variables in a file's text."""
        for name, value in _parse_variables(text[:_MAX_FILE_CHARS]):
            may_have_key = secrets_in({name: value}) or "://" in value or ";" in value
            if may_have_key and (name, value, path) not in self._seen:
                self._learn_variable(name, value, path)

    def _learn_variable(self, name: str, value: str, path: str) -> None:
        if len(value) <= self._key_chars_left:
            self._key_chars_left -= len(value)
            real_path = Path(os.path.realpath(path))
            in_workspace = any(
                is_recursive and real_path.is_relative_to(root)
                for root, is_recursive in self.roots.copy().items()
            )
            self._learn({name: value}, in_workspace)
        else:
            logging.getLogger("qi_core").warning(
                "Some keys in %s are not masked, since the env files have over %s characters of "
                "keys. Move the file out of the project.",
                path,
                f"{_MAX_KEY_CHARS:,}",
            )
        self._seen.add((name, value, path))


def is_env_file(name: str) -> bool:
    """Return True for a name such as `.env.local`, but not for that of a sample."""
    return bool(_ENV_FILE.fullmatch(name)) and not _SAMPLE_FILE.search(name)


def _stamp(status: os.stat_result) -> _Stamp | None:
    """Return a stamp that any later change will alter, or None if the last change is too recent."""
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return (status.st_ino, status.st_ctime_ns, status.st_mtime_ns) if is_settled else None


def _parse_variables(text: str) -> Iterator[tuple[str, str]]:
    """Yield each name and value, including those set twice, commented out or badly quoted."""
    from dotenv.parser import parse_stream

    # The parser would read only the first line of a PEM block that has no quotes around it.
    for block in _PEM_BLOCK.findall(text):
        yield "PRIVATE_KEY", block
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value:
            yield binding.key, binding.value
        else:
            for name, rest in _ASSIGNMENT.findall(binding.original.string):
                yield name, rest.partition(" #")[0].strip().strip("\"'")
