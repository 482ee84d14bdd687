"""The list of the workspace's files, for completing an `@path`."""

import asyncio
import heapq
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from qi_core import Workspace
from qi_core._util.files import overwrite
from qi_core._util.text_and_json import as_text, dumps, loads, valid_unicode
from qi_core.chat._input_history import project_key
from qi_core.chat._view import fuzzy_scorer
from qi_core.config import Config
from qi_core.errors import QiError
from qi_core.extensions import list_files

_MAX_FILES = 20_000
_MAX_MATCHES = 50
_MIN_FRESH_SECONDS = 1
_WAIT_FOR_LISTING_SECONDS = 0.3
_LISTING_TIMEOUT_SECONDS = 30
_FOLDER_MATCH_PENALTY = 100


class FileIndex:
    """Finds the files whose paths match a few letters.

    The files are listed again when the index is used, so it follows changes without the cost of a
    watcher. If listing is slow, the previous list answers meanwhile. That list is also saved, for
    the next process.
    """

    def __init__(
        self,
        config: Config,
        workspace: Workspace,
        ignored_folders: Iterable[str],
        warn: Callable[[str], None],
    ) -> None:
        self._workspace = workspace
        self._ignored_folders = {".git", *ignored_folders}
        self._warn = warn
        self._warnings: set[str] = set()
        self._cache_file = config.user_folder / "cache" / f"files-{project_key(config)}.json"
        self._paths: list[str] | None = None
        self._listing: asyncio.Task[None] | None = None
        self._fresh_until = 0.0

    async def matching(self, word: str) -> list[str]:
        """Return the paths that best match a word, with the best first."""
        if not self._listing or (self._listing.done() and time.monotonic() > self._fresh_until):
            self._listing = asyncio.create_task(self._refresh())
            await asyncio.wait([self._listing], timeout=_WAIT_FOR_LISTING_SECONDS)
        if self._paths is None and (cached := await asyncio.to_thread(self._read_cache)):
            self._paths = self._paths or cached  # The listing may have finished meanwhile.
        if self._paths is None:
            await asyncio.wait([self._listing])
        return await asyncio.to_thread(_best_matches, word.lower(), self._paths or [])

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])

    async def _refresh(self) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_LISTING_TIMEOUT_SECONDS):
                paths = await list_files(self._workspace)
        except (QiError, TimeoutError) as error:
            reason = str(error) or "it takes too long."
            self._warn_once(f"The files cannot be listed for @: {reason}")
        else:
            await asyncio.to_thread(self._set_paths, paths)
            if len(self._paths or ()) == _MAX_FILES:
                self._warn_once(
                    f"@ completes only {_MAX_FILES:,} files. Narrow it: fileIndex.ignore."
                )
        # A large tree is listed less often.
        duration = time.monotonic() - began
        self._fresh_until = time.monotonic() + max(_MIN_FRESH_SECONDS, 5 * duration)

    def _set_paths(self, all_paths: list[str]) -> None:
        """Keep the shallowest of the paths that are not ignored, and save them if they changed."""
        ignored = self._ignored_folders
        wanted = (
            valid_unicode(path) for path in all_paths if ignored.isdisjoint(path.split("/")[:-1])
        )
        paths = heapq.nsmallest(_MAX_FILES, wanted, key=lambda path: (path.count("/"), path))
        if paths != self._paths:
            self._paths = paths
            with suppress(OSError):
                overwrite(str(self._cache_file), dumps(paths))

    def _read_cache(self) -> list[str]:
        try:
            return [as_text(path) for path in loads(self._cache_file.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._warn(text)


def _best_matches(word: str, paths: list[str]) -> list[str]:
    """Return the best paths for a word. A match in a file's name beats one in its folders."""
    if not word:
        return paths[:_MAX_MATCHES]
    scorer = fuzzy_scorer(word)
    scored = []
    for path in paths:
        lower_path = path.lower()
        score = scorer(lower_path)
        if score is None:
            continue
        score += _FOLDER_MATCH_PENALTY
        name_score = scorer(lower_path.rpartition("/")[2])
        if name_score is not None:
            score = min(score, name_score)
        scored.append((score, len(path), path))
    return [path for _, _, path in heapq.nsmallest(_MAX_MATCHES, scored)]
