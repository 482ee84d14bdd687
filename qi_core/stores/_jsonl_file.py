"""One session file in qi's format: reading it as people leave it, and changing it safely.

Everything here blocks, and the writers expect the caller to hold the session's write lock.
"""

import codecs
import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, filterfalse
from pathlib import Path
from typing import BinaryIO, NamedTuple

import attrs
import orjson

from qi_core._session.tree import Tree, linked_data
from qi_core._store import SESSION_ID
from qi_core._util import files
from qi_core._util.json import Json, dump_line, loads
from qi_core.errors import StoreError

_BLOCK_BYTES = 65_536
_NAMED_DAMAGE = 1000
"""Damaged lines past this many are only counted, since a message is larger than a short line."""
_NAME = re.compile(rf"\d{{8}}T\d{{6}}_({SESSION_ID.pattern})\.jsonl")
_ID_AT = len("20260101T000000_")


class Stamp(NamedTuple):
    """What changes whenever anyone changes the file."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    """A rewrite keeps the mtime, may keep the size, and can be given an earlier inode again."""


def file_name(id: str) -> str:
    return f"{datetime.now():%Y%m%dT%H%M%S}_{id}.jsonl"


def id_in_name(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return match[1] if match else None


def sort_names(names: Sequence[str], prefix: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the names that hold an id with this prefix, each with it; and those that hold none."""
    named = [(it, id) for it in names if it.startswith(prefix, _ID_AT) and (id := id_in_name(it))]
    others = [it for it in filterfalse(_NAME.fullmatch, names) if it.endswith(".jsonl")]
    return sorted(named), sorted(others)


def stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@attrs.define
class State:
    """What is known of a file for as long as its stamp holds: enough to append without reading."""

    path: Path
    stamp: Stamp
    header: bytes
    revision: int
    damage: tuple[str, ...] = ()
    ends_line: bool = True
    hollow: bool = False
    """The file has neither a header nor a message. It opens, but a list passes over it."""
    outdated: bool = False
    """The file is version 1 or has lost its header, so the first write must rewrite it."""

    def holds(self) -> bool:
        try:
            return stamp(os.stat(self.path)) == self.stamp
        except FileNotFoundError:
            return False


def _blocks(file: BinaryIO, size: int, limit: int, hint: int) -> Iterator[bytes]:
    """Yield the first `size` bytes, cut between lines: what came since is not ours to count.

    Of a line that is past the limit, only enough is kept to show that it is.
    """
    while (left := size - file.tell()) > 0 and (block := file.read(min(hint, left))):
        if not block.endswith(b"\n"):
            block += file.readline(min(limit + 1, left - len(block)))
        if not block.endswith(b"\n"):
            for part in _rest_of_line(file, size):
                if part.endswith(b"\n"):
                    block += b"\n"
        yield block


def _rest_of_line(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield in small parts what is left of the current line, within the first `size` bytes."""
    while part := file.readline(min(_BLOCK_BYTES, size - file.tell())):
        yield part
        if part.endswith(b"\n"):
            return


def parse_line(line: bytes, limit: int) -> Json | str | None:
    """Return a line's object, the reason why it has none, or None if it is blank."""
    if len(line) > limit:
        return f"is longer than the limit of {limit:,} bytes (max_line_bytes)"
    line = line.removeprefix(codecs.BOM_UTF8)
    if not line or line.isspace():
        return None
    try:
        value = loads(line)
    except ValueError:
        return "is not JSON"
    return value if isinstance(value, dict) else "is not a JSON object"


def _objects(block: bytes, limit: int) -> list[Json] | None:
    """Parse lines in one call, as the items of an array, unless one of them needs `parse`.

    A number that no file can foresee follows each line. If every other item is that number, no
    line held two values, and no two torn lines made up one.
    """
    if len(block) > limit or not block.endswith(b"\n"):
        return None
    mark = int.from_bytes(os.urandom(7))
    joint = b"\n,%d," % mark
    items = block.replace(b"\n", joint)
    count = (len(items) - len(block)) // (len(joint) - 1)
    with suppress(orjson.JSONDecodeError):
        values = orjson.loads(b"[%b{}]" % items)
        objects: list[Json] = values[:-1:2]
        if values[1::2] == [mark] * count and {*map(type, objects)} == {dict}:
            return objects
    return None


def scan(
    path: Path, limit: int, *, after: int = 0, header_only: bool = False
) -> tuple[State, list[Json]]:
    """Read a file, and keep the entries past the first `after`.

    Lines that cannot be read are reported, and never stop the rest.
    """
    with open(path, "rb") as file:
        return _scan(path, file, limit, after, header_only)


def _scan(
    path: Path, file: BinaryIO, limit: int, after: int, header_only: bool
) -> tuple[State, list[Json]]:
    status = os.fstat(file.fileno())  # not of the path, which a rewrite may have replaced by now
    entries: list[Json] = []
    damage: list[str] = []
    unnamed = 0
    header: Json | None = None
    block, count, revision, spoken = b"\n", 0, 0, False
    for block in _blocks(file, status.st_size, limit, 1 if header_only else _BLOCK_BYTES):
        records: Sequence[Json | str | None]
        if objects := _objects(block, limit):
            records = objects
        else:
            records = [parse_line(line, limit) for line in io.BytesIO(block)]
            objects = [record for record in records if isinstance(record, dict)]
            damage += (
                f"Line {number} of {path.name} {record}; it is kept, and skipped."
                for number, record in enumerate(records, count + 1)
                if isinstance(record, str)
            )
            unnamed += len(damage[_NAMED_DAMAGE:])
            del damage[_NAMED_DAMAGE:]
        count += len(records)
        if header is None and not revision and objects and objects[0].get("type") == "session":
            header = objects.pop(0)
        entries += objects[max(after - revision, 0) :]
        revision += len(objects)
        spoken = spoken or any(entry.get("type") == "message" for entry in objects)
        if header_only and (header or revision):
            break
    if unnamed:
        damage.append(f"{unnamed:,} more lines of {path.name} are kept, and skipped.")
    outdated = header is None or header.get("version", 1) == 1
    if header is None:
        damage.insert(0, f"{path.name} has lost its header, and with it the title.")
    state = State(
        path,
        stamp(status),
        dump_line(_identify(path, header)),
        revision,
        tuple(damage),
        ends_line=block.endswith(b"\n"),
        hollow=header is None and not spoken,
        outdated=outdated,
    )
    return state, entries


def is_from_pi(header: Json) -> bool:
    """pi's files open with the same kind of line as qi's."""
    return "timestamp" in header and "created_at" not in header


def _identify(path: Path, header: Json | None) -> Json:
    """Return the header to use. The id in a file's name wins, so that a copy is its own session."""
    id = id_in_name(path.name) or (header or {}).get("id")
    foreign = header is not None and is_from_pi(header)  # which an append would spoil
    if foreign or not isinstance(id, str) or not SESSION_ID.fullmatch(id):
        raise StoreError(
            f"{path} is not a qi session: it does not start with qi's header. "
            "If it is an export, or from pi or q-code, import it."
        )
    return {"type": "session", "title": "", **(header or {}), "version": 2, "id": id}


def rewrite(state: State, header: Json, limit: int) -> None:
    """Replace the header. Every other line stays as it is, but version 1 entries gain ids."""
    real = Path(os.path.realpath(state.path))
    with open(state.path, "rb") as file:
        lines = chain([dump_line(header)], _after_header(file, state, limit))
        files.replace(real, lines, mtime_ns=state.stamp.mtime_ns)


def _after_header(file: BinaryIO, state: State, limit: int) -> Iterator[bytes]:
    """Yield all of a file but its header, holding no more than one line's limit at a time."""
    entries = iter(Tree(scan(state.path, limit)[1] if state.outdated else ()))
    size, is_first = state.stamp.size, True
    while line := file.readline(min(limit + 1, size - file.tell())):
        record = parse_line(line, limit) if is_first or state.outdated else None
        if isinstance(record, dict):
            is_header, is_first = is_first and record.get("type") == "session", False
            if is_header:
                continue
            if state.outdated:
                entry = next(entries)
                if "id" not in entry or "parentId" not in entry:
                    line = dump_line(linked_data(entry))
        yield line.removeprefix(codecs.BOM_UTF8)
        if not line.endswith(b"\n"):
            yield from _rest_of_line(file, size)


def append(state: State, lines: bytes, count: int) -> None:
    """Add whole lines, or on failure nothing. A torn last line is closed first, and kept."""
    descriptor = os.open(state.path, os.O_WRONLY | os.O_APPEND)
    try:
        rest = lines if state.ends_line else b"\n" + lines
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            os.ftruncate(descriptor, state.stamp.size)
            raise
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    # qi takes no lock. If it wrote at the same moment, the old stamp forces a new scan.
    if status.st_size == state.stamp.size + len(lines) + (not state.ends_line):
        state.stamp, state.revision, state.ends_line = stamp(status), state.revision + count, True


def touch(state: State) -> None:
    """Set the file's time from the precise clock: the kernel's own is too coarse to sort by."""
    now = time.time_ns()
    os.utime(state.path, ns=(now, now))
    state.stamp = stamp(os.stat(state.path))._replace(size=state.stamp.size)
