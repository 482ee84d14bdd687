"""A folder of session files: where each one is, and the index that spares a list from reading it.

    <time>_<id>.jsonl     a session
    .trash/, .owned/      sessions that qi should not list
    .blobs/<id>/<digest>  large bodies
    .index/<id>.json      a cache of what `list` shows; safe to delete
    .locks/               one lease and one write lock for each session

Everything here blocks. Paths that come by the thousand are strings, which cost far less to make.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qi_core._store import Query, check_id
from qi_core._util import MB
from qi_core._util import files as _disk
from qi_core._util.json import Json, dumps, loads
from qi_core.errors import StoreError
from qi_core.stores import _jsonl_file
from qi_core.stores._jsonl_file import Stamp, State

TRASH, OWNED = ".trash", ".owned"
LINE_BYTES = 32 * MB


class SessionFolder:
    def __init__(self, path: Path, line_limit: int = LINE_BYTES) -> None:
        self.path = path
        self._line_limit = line_limit
        self._index = str(path / ".index")
        self._locks = str(path / ".locks")
        self._seen: dict[str, str] = {}
        """The paths in the last list, so that opening each of them does not walk the folder."""

    @classmethod
    def of(cls, file: Path) -> "SessionFolder":
        """Return the folder to which a session's file belongs."""
        return cls(file.parent.parent if file.parent.name in (TRASH, OWNED) else file.parent)

    def lock(self, id: str, purpose: str) -> _disk.Lock:
        return _disk.Lock(f"{self._locks}/{check_id(id)}.{purpose}")

    def blobs(self, id: str) -> Path:
        return self.path / ".blobs" / check_id(id)

    def blob(self, id: str, digest: str) -> bytes | None:
        # The digest comes from a file that anyone may have written, and becomes a path.
        if re.fullmatch("[0-9a-f]{64}", digest):
            with suppress(FileNotFoundError):
                data = (self.blobs(id) / digest).read_bytes()
                if hashlib.sha256(data).hexdigest() == digest:
                    return data
        return None

    def shelf(self, header: Mapping[str, Any]) -> Path:
        """Return the folder in which a session with this header belongs."""
        if header.get("owner"):
            return self.path / OWNED
        return self.path / TRASH if header.get("trashed_at") else self.path

    def find(self, id: str) -> Path | None:
        if (seen := self._seen.get(id)) and os.path.exists(seen):
            return Path(seen)
        files = self._files(("", OWNED, TRASH), id, [])
        return next((Path(path) for found, path in files if found == id), None)

    def newest_first(
        self, query: Query, skipped: list[str]
    ) -> list[tuple[tuple[int, str], str, Stamp]]:
        """Return the place in a list, the path and the stamp of each file that may be wanted."""
        found = {}
        # The header says what is in the trash: a crash or a person can leave a file on either side.
        shelves = (OWNED,) if query.owner else ("", TRASH)
        for id, path in self._files(shelves, query.prefix, skipped):
            if id in found:
                skipped.append(f"{path} is skipped: another file holds session {id}.")
                continue
            try:
                stamp = _jsonl_file.stamp(os.stat(path))
            except OSError as error:
                skipped.append(unreadable(path, error))
            else:
                found[id] = (stamp.mtime_ns // 1000, id), path, stamp
        if not query.owner:
            self._seen = {id: path for id, (_, path, _) in found.items()}
        return sorted(found.values(), reverse=True)

    def _files(
        self, shelves: Sequence[str], prefix: str, skipped: list[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield the id and path of sessions: first those that have their id in their name."""
        renamed: list[str] = []
        for shelf in shelves:
            folder = os.path.join(self.path, shelf, "")
            with suppress(FileNotFoundError):
                named, others = _jsonl_file.sort_names(os.listdir(folder), prefix)
                yield from ((id, folder + name) for name, id in named)
                renamed += (folder + name for name in others)
        for path in renamed:
            try:
                state, _ = _jsonl_file.scan(Path(path), self._line_limit, header_only=True)
            except (OSError, StoreError) as error:
                skipped.append(unreadable(path, error))
            else:
                if (id := loads(state.header)["id"]).startswith(prefix):
                    yield id, path

    def index(self, id: str, state: State, summary: Mapping[str, Any]) -> None:
        record = dumps([[*state.stamp], loads(state.header), summary])
        with suppress(OSError):  # only a cache, and the folder may be read-only
            _disk.overwrite(f"{self._index}/{id}.json", record)

    def indexed(self, id: str, stamp: Stamp) -> tuple[Json, Json] | None:
        """Return a session's header and summary, unless its file has changed since."""
        try:
            with open(f"{self._index}/{id}.json", "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size > self._line_limit:
                    return None
                then, header, summary = loads(file.read())
            return (header, summary) if tuple(then) == stamp else None
        except (OSError, ValueError, TypeError):
            return None

    def forget(self, id: str) -> None:
        Path(f"{self._index}/{id}.json").unlink(missing_ok=True)


def unreadable(path: str, error: OSError | StoreError) -> str:
    return f"{path} is skipped: {error.strerror}." if isinstance(error, OSError) else str(error)
