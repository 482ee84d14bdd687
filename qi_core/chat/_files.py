"""The workspace's files, for completing an `@path`."""

import asyncio
import heapq
import time
from collections.abc import Callable
from contextlib import suppress

from qi_core._protocols import Workspace
from qi_core._util import files as _disk
from qi_core._util.json import as_text, clean, dumps, loads
from qi_core.chat._history import project_key
from qi_core.chat._matching import loosely
from qi_core.config import Config
from qi_core.errors import QiError
from qi_core.extensions import _code_search
from qi_core.extensions._coding.search import files_under

_MOST_FILES = 20_000
_MOST_MATCHES = 50
_FRESH_SECONDS = 1
_PATIENCE_SECONDS = 0.3
_LISTING_SECONDS = 30


class FileIndex:
    """It is listed anew whenever it is used, so it follows changes with no watcher to pay for.

    Where listing is slow, the last list answers meanwhile, also that of an earlier process.
    """

    def __init__(self, config: Config, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self._workspace = workspace
        self._warn = warn
        self._ignored = {".git", *config.read(_code_search.Settings).file_index.ignore}
        self._cache = config.user_folder / "cache" / f"files-{project_key(config)}.json"
        self._paths: list[str] | None = None
        self._listing: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._warned: set[str] = set()

    async def matching(self, word: str) -> list[str]:
        if not self._listing or (self._listing.done() and time.monotonic() > self._fresh_until):
            self._listing = asyncio.create_task(self._list())
            await asyncio.wait([self._listing], timeout=_PATIENCE_SECONDS)
        if self._paths is None and (cached := await asyncio.to_thread(self._cached)):
            self._paths = self._paths or cached
        if self._paths is None:
            await asyncio.wait([self._listing])
        return await asyncio.to_thread(_best, word.lower(), self._paths or [])

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])

    async def _list(self) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                _, files = await files_under(self._workspace, ".")
        except (QiError, TimeoutError) as error:
            self._say(f"The files cannot be listed for @: {str(error) or 'it takes too long.'}")
        else:
            await asyncio.to_thread(self._adopt, files)
            if len(self._paths or ()) == _MOST_FILES:
                self._say(f"@ completes only {_MOST_FILES:,} files. Narrow it: fileIndex.ignore.")
        # A large tree is left alone for longer.
        self._fresh_until = time.monotonic() + max(_FRESH_SECONDS, 5 * (time.monotonic() - began))

    def _adopt(self, files: list[str]) -> None:
        kept = (clean(it) for it in files if self._ignored.isdisjoint(it.split("/")[:-1]))
        paths = heapq.nsmallest(_MOST_FILES, kept, key=lambda it: (it.count("/"), it))
        if paths != self._paths:
            self._paths = paths
            with suppress(OSError):
                _disk.overwrite(str(self._cache), dumps(paths))

    def _cached(self) -> list[str]:
        try:
            return [*map(as_text, loads(self._cache.read_bytes()))]
        except (OSError, ValueError, TypeError):
            return []

    def _say(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)


def _best(word: str, paths: list[str]) -> list[str]:
    """A match in a file's own name comes before one in its folders."""
    if not word:
        return paths[:_MOST_MATCHES]
    score, scored = loosely(word), []
    for path in paths:
        if (whole := score(lower := path.lower())) is not None:
            own = score(lower.rpartition("/")[2])
            scored.append((min(whole + 100, whole + 100 if own is None else own), len(path), path))
    return [path for *_, path in heapq.nsmallest(_MOST_MATCHES, scored)]
