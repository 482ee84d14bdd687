"""Finding the files of an audit log, reading their records, and checking that none is missing."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypedDict

from qi_core._util.text_and_json import Json

_FILE_NAME = re.compile(r"audit-(\d{4}-\d\d-\d\d)(?:\.([1-9]\d{0,8}))?\.ndjson")
_POLL_SECONDS = 0.2
_MAX_PROBLEMS = 1000
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "ts": (str,),
    "seq": (int,),
    "pid": (int,),
    "writer": (str,),
    "sessionId": (str, type(None)),
    "agent": (str,),
    "event": (str,),
    "payload": (dict,),
}


class LogFile(NamedTuple):
    """One file of the log. Files sort in the order in which they were written."""

    day: str
    """The date in ISO format."""
    part: int
    """0 for the first file of the day. A full file is followed by the next part."""

    @property
    def name(self) -> str:
        suffix = f".{self.part}" if self.part else ""
        return f"audit-{self.day}{suffix}.ndjson"

    def next_part(self) -> "LogFile":
        return LogFile(self.day, self.part + 1)


def list_files(folder: Path, since: date = date.min, until: date = date.max) -> list[LogFile]:
    """Return the log's files for the days from `since` to `until`, oldest first."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    # A datetime is a date too, and the slice drops its time.
    first_day, last_day = since.isoformat()[:10], until.isoformat()[:10]
    files = []
    for name in names:
        match = _FILE_NAME.fullmatch(name)
        if match and first_day <= match[1] <= last_day:
            files.append(LogFile(match[1], int(match[2] or 0)))
    return sorted(files)


def _parse_record(line: bytes) -> Json:
    """Return the record on a line, or raise ValueError with what is wrong with the line."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    for field, types in _FIELD_TYPES.items():
        if field not in record or type(record[field]) not in types:
            raise ValueError(f"its {field} is missing or of the wrong type")
    try:
        datetime.fromisoformat(record["ts"])
    except ValueError:
        raise ValueError("its ts is not a valid time") from None
    return record


class RecordFilter(NamedTuple):
    """Selects records by session id and by a pattern for the event's name. None matches all."""

    session: str | None
    event: str | None

    def select(self, lines: Iterable[bytes]) -> Iterator[Json]:
        """Yield the records that match. Lines that are not valid records are skipped."""
        required = self._required_substrings()
        for line in lines:
            if not all(substring in line for substring in required):
                continue
            try:
                record = _parse_record(line)
            except ValueError:
                continue
            if self._matches(record):
                yield record

    def _required_substrings(self) -> list[bytes]:
        """Return text that every matching line contains, so that most lines need no parsing."""
        event_prefix = (self.event or "").partition("*")[0]
        return [
            text.encode()
            for text in (self.session, event_prefix)
            # Wildcards, and characters that JSON escapes, would not be in the line as they are.
            if text and text.isascii() and set(text).isdisjoint('?["\\')
        ]

    def _matches(self, record: Json) -> bool:
        if self.session not in (None, record["sessionId"], record.get("subagentId")):
            return False
        return self.event is None or fnmatchcase(record["event"], self.event)


class LogReader:
    """Reads backwards or forwards from a position, which starts at the current end of the log.

    Only the files of the days from `since` to `until` are read.
    """

    def __init__(self, folder: Path, since: date = date.min, until: date = date.max) -> None:
        self._folder = folder
        self._since = since
        self._until = until
        self._offsets = dict(self._file_sizes())
        """The position, as an offset in each file."""

    def last(self, count: int, record_filter: RecordFilter) -> list[Json]:
        """Return the last matching records before the position, oldest first."""
        records: list[Json] = []
        for file in reversed(self._offsets):
            if len(records) >= count:
                break
            data = self._read_whole_lines(file, 0, self._offsets[file])
            newest_first = reversed(data.split(b"\n"))
            records += islice(record_filter.select(newest_first), count - len(records))
        return records[::-1]

    def follow(self, record_filter: RecordFilter) -> Iterator[Json]:
        """Yield the matching records after the position as they are written, forever."""
        while True:
            for file, size in self._file_sizes():
                start = self._offsets.get(file, 0)
                if size == start:
                    continue
                if size < start:  # The file was emptied or replaced.
                    start = 0
                data = self._read_whole_lines(file, start, size)
                yield from record_filter.select(data.split(b"\n"))
            time.sleep(_POLL_SECONDS)

    def _file_sizes(self) -> Iterator[tuple[LogFile, int]]:
        for file in list_files(self._folder, self._since, self._until):
            with suppress(FileNotFoundError):  # Another process has just deleted it as too old.
                yield file, (self._folder / file.name).stat().st_size

    def _read_whole_lines(self, file: LogFile, start: int, end: int) -> bytes:
        """Return the complete lines in a range of a file, and move the position past them.

        An unfinished last line is left for a later read, since it may still be being written.
        """
        data = b""
        with suppress(FileNotFoundError), open(self._folder / file.name, "rb") as stream:
            stream.seek(start)
            data = stream.read(end - start)
        length = data.rfind(b"\n") + 1
        self._offsets[file] = start + length
        return data[:length]


class AuditVerification(TypedDict):
    """The result of `AuditLog.verify`. The log is intact if `dropped` and `faults` are both 0."""

    files: int
    """The number of files that were checked."""
    events: int
    """The number of valid records in those files."""
    dropped: int
    """The number of events that were never written, by the log's own count."""
    faults: int
    """The number of lines that are damaged, or whose `seq` is not the next one."""
    problems: list[str]
    """A message for each of the first 1,000 faults."""


def verify_files(folder: Path, files: Iterable[LogFile]) -> AuditVerification:
    """Check every line of these files, which must be in order."""
    result = AuditVerification(files=0, events=0, dropped=0, faults=0, problems=[])
    next_seq: dict[str, int] = {}
    for file in files:
        result["files"] += 1
        with open(folder / file.name, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    record = _parse_record(line)
                    result["events"] += 1
                    result["dropped"] += _dropped_count(record)
                    _check_seq(record, next_seq)
                except ValueError as error:
                    result["faults"] += 1
                    if result["faults"] <= _MAX_PROBLEMS:
                        result["problems"].append(f"{file.name}, line {number}: {error}")
    return result


def _check_seq(record: Json, next_seq: dict[str, int]) -> None:
    """Raise ValueError unless a record has its writer's next `seq`, and update `next_seq`.

    A writer may start at any `seq`, since its first lines may be in an earlier file.
    """
    writer: str = record["writer"]
    seq: int = record["seq"]
    expected = next_seq.get(writer, seq)
    next_seq[writer] = max(expected, seq + 1)
    if seq != expected:
        raise ValueError(f"process {record['pid']} has seq {seq} where {expected} was expected")


def _dropped_count(record: Json) -> int:
    count = record["payload"].get("count") if record["event"] == "audit.dropped" else 0
    return count if type(count) is int else 0
