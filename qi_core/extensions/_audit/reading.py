"""Reading an audit log back: its last lines, its new lines, and whether it is whole."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from qi_core.extensions._audit.folder import File, files_in

Record = dict[str, Any]

_POLL_SECONDS = 0.2
_MOST_PROBLEMS = 1000
_FIELDS: dict[str, tuple[type, ...]] = {
    "ts": (str,),
    "seq": (int,),
    "pid": (int,),
    "writer": (str,),
    "sessionId": (str, type(None)),
    "agent": (str,),
    "event": (str,),
    "payload": (dict,),
}


class Filter(NamedTuple):
    session: str | None
    event: str | None

    def records(self, lines: Iterable[bytes]) -> Iterator[Record]:
        """Pass over what is no record."""
        # Most lines can be ruled out unparsed, by a word that they lack.
        words = [it for it in (self.session, (self.event or "").partition("*")[0]) if it]
        needed = [it.encode() for it in words if it.isascii() and not {*it} & {*'?["\\'}]
        for line in lines:
            if all(it in line for it in needed):
                with suppress(ValueError):
                    if self._takes(record := parse(line)):
                        yield record

    def _takes(self, record: Record) -> bool:
        if self.session not in (None, record["sessionId"], record.get("subagentId")):
            return False
        return self.event is None or fnmatchcase(record["event"], self.event)


def parse(line: bytes) -> Record:
    """Raises ValueError with what is wrong."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    for field, kinds in _FIELDS.items():
        if field not in record or type(record[field]) not in kinds:
            raise ValueError(f"its {field} is missing or of the wrong type")
    try:
        datetime.fromisoformat(record["ts"])
    except ValueError:
        raise ValueError("its ts is no time") from None
    return record


class Tail:
    """A place in the log: at first its end. Only the files of these days count."""

    def __init__(self, folder: Path, since: date = date.min, until: date = date.max) -> None:
        self._folder = folder
        self._days = since, until
        self._ends = dict(self._sizes())

    def last(self, count: int, wanted: Filter) -> list[Record]:
        """Return the last records before this place."""
        found: list[Record] = []
        for file in reversed(self._ends):
            if len(found) >= count:
                break
            data = self._read(file, 0, self._ends[file])
            self._ends[file] = data.rfind(b"\n") + 1  # the rest may still be on its way
            lines = reversed(data[: self._ends[file]].split(b"\n"))
            found += islice(wanted.records(lines), count - len(found))
        return found[::-1]

    def follow(self, wanted: Filter) -> Iterator[Record]:
        """Yield those after it as they are written, for ever."""
        while True:
            for file, size in self._sizes():
                if size != (start := self._ends.get(file, 0)):
                    start = start if size > start else 0  # it was emptied, or replaced
                    whole, newline, _ = self._read(file, start, size).rpartition(b"\n")
                    self._ends[file] = start + len(whole + newline)
                    yield from wanted.records(whole.split(b"\n"))
            time.sleep(_POLL_SECONDS)

    def _sizes(self) -> Iterator[tuple[File, int]]:
        for file in files_in(self._folder, *self._days):
            with suppress(FileNotFoundError):  # another process has just found it too old
                yield file, (self._folder / file.name).stat().st_size

    def _read(self, file: File, start: int, end: int) -> bytes:
        with suppress(FileNotFoundError), open(self._folder / file.name, "rb") as stream:
            stream.seek(start)
            return stream.read(end - start)
        return b""


class AuditVerification(TypedDict):
    """What `AuditLog.verify` has found. The log is whole if `dropped` and `faults` are 0."""

    files: int
    events: int
    dropped: int
    """Events that were never written, as the log itself has counted them."""
    faults: int
    """Lines that are damaged, or whose `seq` is out of place."""
    problems: list[str]
    """A message for each of the first 1,000 faults."""


def verify(folder: Path, files: Iterable[File]) -> AuditVerification:
    found = AuditVerification(files=0, events=0, dropped=0, faults=0, problems=[])
    due: dict[str, int] = {}
    for file in files:
        found["files"] += 1
        with open(folder / file.name, "rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        record = parse(line)
                        found["events"] += 1
                        found["dropped"] += _dropped(record)
                        _check_order(record, due)
                except ValueError as error:
                    found["faults"] += 1
                    if found["faults"] <= _MOST_PROBLEMS:
                        found["problems"].append(f"{file.name}, line {number}: {error}")
    return found


def _check_order(record: Record, due: dict[str, int]) -> None:
    """A writer may start at any `seq`, since its first lines may be in an earlier file."""
    writer, seq = record["writer"], record["seq"]
    expected = due.setdefault(writer, seq)
    due[writer] = max(expected, seq + 1)
    if seq != expected:
        raise ValueError(f"process {record['pid']} has seq {seq} where {expected} is due")


def _dropped(record: Record) -> int:
    count = record["payload"].get("count") if record["event"] == "audit.dropped" else 0
    return count if type(count) is int else 0
