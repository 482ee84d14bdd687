"""Memories as Markdown files, which several processes and a person may change. All of it blocks."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import accumulate, count
from pathlib import Path
from typing import NamedTuple

from qi_core import ToolError
from qi_core.config import Root
from qi_core.errors import ConfigError
from qi_core.extensions._shared.resources import Document
from qi_core.extensions._shared.text import overwrites_key, with_line_endings_of
from qi_core.masking import Masker
from qi_core.workspaces import replace_file

INDEX = "MEMORY.md"
_HEADING = "# Project Memory"
_INDEX_LINES, _INDEX_BYTES = 200, 25_000
_MORE = "({} older memories are not listed.)"
_GENERATED = re.compile(rf"{_HEADING}|- \[.*\]\([^/]*\.md\) —.*|\(\d+ older memories .*|\s*")
_LOCK_SECONDS = 30


class Memory(NamedTuple):
    document: Document
    name: str
    description: str
    body: str
    kind: str
    updated: datetime

    @property
    def file(self) -> str:
        return self.document.file.name


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _replace(file: Path, before: bytes, text: str) -> None:
    """Store text with the file's BOM and line ends, unless a person has saved the file since."""
    replace_file(file, with_line_endings_of(before, text.encode(errors="replace")), expected=before)


def index(memories: Iterable[Memory]) -> str:
    """Return a line for each, as far as the limits allow."""
    lines = [f"- [{it.name:.100}]({it.file}) — {it.description:.300}" for it in memories]
    sizes = accumulate(len(line.encode(errors="replace")) + 1 for line in lines)
    fitting = min(sum(size < _INDEX_BYTES - 100 for size in sizes), _INDEX_LINES - 3)
    more = [_MORE.format(len(lines) - fitting)] if lines[fitting:] else []
    return "\n".join([*lines[:fitting], *more])


class Folder:
    def __init__(self, path: Path, mask: Callable[[str], str] = str) -> None:
        """`mask` takes keys out of what is read."""
        self.path = path
        self._mask = mask
        self.problems: list[str] = []
        """What was wrong at the last reading."""

    def masked_by(self, mask: Callable[[str], str]) -> "Folder":
        """Return the same folder, read through a run's mask."""
        other = copy.copy(self)
        other._mask = mask
        return other

    def memories(self) -> list[Memory]:
        """Return the newest first."""
        found, problems = [], []
        for file in sorted(self.path.glob("[!.]*.md")):
            try:
                if file.name != INDEX:
                    found.append(self._read(file))
            except (ConfigError, OSError) as error:
                if os.path.lexists(file):
                    problems.append(f"A memory is skipped. {error}")
        self.problems[:] = problems
        return sorted(found, key=lambda it: it.updated, reverse=True)

    def _read(self, file: Path) -> Memory:
        document = Document.read(Root(self.path), file)
        updated = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        with suppress(ValueError, OverflowError):
            updated = datetime.fromisoformat(document.text("updatedAt")).astimezone(UTC)
        # First, since a missing description is cut from the body.
        document = document._replace(body=self._mask(document.body))
        name, description = document.text("name") or file.stem, document.description
        name, description, body = self._mask(name), self._mask(description), document.body
        return Memory(document, name, description, body, document.text("type"), updated)

    def find(self, name: str) -> Memory:
        for memory in self.memories():
            if name.casefold() in (memory.name.casefold(), memory.file.casefold()):
                return memory
        raise ToolError(f"There is no memory {name!r:.100}.")

    def write(self, name: str, description: str, kind: str, body: str) -> tuple[str, bool]:
        """Replace the memory with that name, or add one. Return its file, and if it is new."""
        import yaml

        name, description = " ".join(name.split()), " ".join(description.split())
        with self._changing():
            same = [note for note in self.memories() if note.name.casefold() == name.casefold()]
            old = same[0].document.fields if same else {}
            fields = {**old, "name": name, "description": description, "type": kind}
            fields |= {"createdAt": old.get("createdAt") or _now(), "updatedAt": _now()}
            file = same[0].document.file if same else self._free_name(name)
            front = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False, width=10_000)
            before, text = _content(file), f"---\n{front}---\n\n{body.strip()}\n"
            if overwrites_key(before, text.encode(errors="replace"), text, self._mask):
                raise ToolError(
                    f"This would put {Masker.MARK} over a key in {file.name}. Use another name."
                )
            _replace(file, before, text)
            self._write_index()
        return file.name, not same

    def forget(self, name: str) -> Memory:
        with self._changing():
            (memory := self.find(name)).document.file.unlink()
            self._write_index()
        return memory

    def touch(self, files: Iterable[str]) -> None:
        """Note the time of use, where that can be done at once, and change nothing else."""
        with suppress(ToolError, ConfigError), self._changing(seconds=0.5):
            for file in (self.path / name for name in files):
                before, status = _content(file), file.stat()
                text = Root(self.path).read_text(file)
                if front := re.match(r"(---\n.*?\n)(---\n.*)", text, re.S):
                    fields = re.sub(r"(?m)^lastAccessedAt:.*\n", "", front[1])
                    _replace(file, before, f"{fields}lastAccessedAt: '{_now()}'\n{front[2]}")
                    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _free_name(self, name: str) -> Path:
        slug = re.sub(r"[\W_]+", "-", name.lower())[:60].strip("-") or "note"
        taken = {it.lower() for it in (*os.listdir(self.path), INDEX)}
        names = (f"{slug}-{number}.md" if number > 1 else f"{slug}.md" for number in count(1))
        return self.path / next(it for it in names if it not in taken)

    def _write_index(self) -> None:
        file = self.path / INDEX
        before, text = _content(file), Root(self.path).read_text(file) if file.exists() else ""
        by_hand = [line for line in text.split("\n") if not _GENERATED.fullmatch(line)]
        _replace(file, before, "\n".join([_HEADING, "", index(self.memories()), *by_hand, ""]))

    @contextmanager
    def _changing(self, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
        from filelock import FileLock

        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path / ".lock", timeout=seconds):
                yield
        except OSError as error:
            why = error.strerror or "another process holds its lock"
            raise ToolError(f"The memory in {self.path} cannot be changed: {why}.") from None
