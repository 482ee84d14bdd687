"""A store of your own, here on a folder with one JSON document for each session.

It rewrites the document at each change, which suits short sessions only. Put `_load` and `_save`
on a bucket or a key-value server, with its locks, and the rest stays as it is.
"""

import asyncio
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qi_core.errors import Conflict, SessionBusy, SessionExists, SessionNotFound
from qi_core.stores import Listing, Page, Query, Snapshot, merge_header
from qi_core.testing import store_checks

Json = Mapping[str, Any]


class DocumentStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    async def create(self, header: Json, entries: Sequence[Json], *, summary: Json) -> None:
        def create(id: str) -> None:
            if (self.folder / f"{id}.json").exists():
                raise SessionExists(f"Session {id} exists already.")
            self._save(id, header=header, entries=entries, summary=summary, updated=now())

        await self._locked(header["id"], create)

    async def append(self, id: str, entries: Sequence[Json], *, expect: int, summary: Json) -> None:
        def append(id: str) -> None:
            old = self._load(id)
            if len(old["entries"]) != expect:
                raise Conflict(f"Someone else has appended to session {id}.")
            every = [*old["entries"], *entries]
            self._save(id, header=old["header"], entries=every, summary=summary, updated=now())

        await self._locked(id, append)

    async def read(self, id: str, *, after: int = 0) -> Snapshot:
        found = await asyncio.to_thread(self._load, id)
        entries = found["entries"]
        return Snapshot(header=found["header"], entries=entries[after:], revision=len(entries))

    async def update(self, id: str, changes: Json, *, only_if: Json | None = None) -> Any:
        def update(id: str) -> Json:
            old = self._load(id)
            header = merge_header(old["header"], changes, only_if=only_if)
            self._save(id, **{**old, "header": header})
            return header

        return await self._locked(id, update)

    async def list(self, query: Query) -> Page[Listing]:
        def listings() -> Iterator[Listing]:
            for file in self.folder.glob("*.json"):
                with suppress(SessionNotFound):  # deleted just now
                    found = self._load(file.stem)
                    updated = datetime.fromisoformat(found["updated"])
                    yield Listing(header=found["header"], summary=found["summary"], updated=updated)

        return await asyncio.to_thread(query.page, listings())

    async def delete(self, id: str) -> None:
        def delete(id: str) -> None:
            shutil.rmtree(self.folder / f"{id}.blobs", ignore_errors=True)
            self._load(id)
            (self.folder / f"{id}.json").unlink()

        await self._locked(id, delete)

    @asynccontextmanager
    async def lease(self, id: str) -> AsyncIterator[None]:
        try:
            held = FileLock(self.folder / f"{id}.lease").acquire(blocking=False)
        except Timeout:
            raise SessionBusy(f"Session {id} is in use.") from None
        with held:  # the system frees the lock if this process dies
            yield

    async def put_blob(self, id: str, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        await self._locked(id, lambda id: replace(self.folder / f"{id}.blobs" / digest, data))
        return digest

    async def get_blob(self, id: str, digest: str) -> bytes | None:
        file = self.folder / f"{id}.blobs" / digest
        there = digest.isalnum() and file.exists()
        return await asyncio.to_thread(file.read_bytes) if there else None

    async def _locked(self, id: str, change: Callable[[str], Any]) -> Any:
        def run() -> Any:
            with FileLock(self.folder / f"{id}.lock", timeout=30):
                return change(id)

        return await asyncio.to_thread(run)

    def _load(self, id: str) -> Any:
        with suppress(FileNotFoundError):
            found = json.loads((self.folder / f"{id}.json").read_bytes())
            if found["header"]["id"] == id:  # some disks ignore case
                return found
        raise SessionNotFound(f"There is no session {id}.")

    def _save(self, id: str, **document: Any) -> None:
        replace(self.folder / f"{id}.json", json.dumps(document).encode())


def replace(file: Path, data: bytes) -> None:
    """Replace a file atomically, so that neither a reader nor a crash sees half of the data."""
    file.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as scratch:
        scratch.write(data)
        scratch.flush()
        os.fsync(scratch.fileno())
    os.replace(scratch.name, file)
    for folder in (file.parent, file.parent.parent):  # the new names must survive a power cut too
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def now() -> str:
    return datetime.now(UTC).isoformat()


if __name__ == "__main__":  # some checks start processes, which import this file
    for check in store_checks():
        with tempfile.TemporaryDirectory() as folder:
            check(partial(DocumentStore, Path(folder)))
    print("DocumentStore keeps the contract.")
