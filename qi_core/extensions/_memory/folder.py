"""Stores memories as Markdown files, which several processes and a person may change at once.

Everything here blocks on the file system, so async code should call it in a thread.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from qi_core import ToolError
from qi_core.config import Root
from qi_core.errors import ConfigError
from qi_core.extensions._shared.resources import Document
from qi_core.extensions._shared.text import overwrites_key, with_line_endings_of
from qi_core.masking import Masker
from qi_core.workspaces import replace_file

_INDEX_FILE = "MEMORY.md"
_INDEX_HEADING = "# Project Memory"
_MAX_INDEX_LINES = 200
_MAX_INDEX_BYTES = 25_000
_GENERATED_LINE = re.compile(
    rf"{_INDEX_HEADING}|- \[.*\]\([^/]*\.md\) —.*|\(\d+ older memories .*|\s*"
)
"""Matches the lines of the index that this module writes. A person added any other line."""
_LOCK_SECONDS = 30


class Memory(NamedTuple):
    """One saved note. Keys are masked in its name, its description and its body."""

    document: Document
    name: str
    description: str
    body: str
    kind: str
    updated: datetime

    @property
    def file_name(self) -> str:
        return self.document.file.name


def format_index(memories: Sequence[Memory]) -> str:
    """Return one line for each memory that fits the index's limits, and a count of the rest."""
    lines = []
    size = 0
    # Three lines and 100 bytes are reserved for the heading and for the count.
    for memory in memories[: _MAX_INDEX_LINES - 3]:
        line = f"- [{memory.name:.100}]({memory.file_name}) — {memory.description:.300}"
        size += len(line.encode(errors="replace")) + 1
        if size >= _MAX_INDEX_BYTES - 100:
            break
        lines.append(line)
    if omitted := len(memories) - len(lines):
        lines.append(f"({omitted} older memories are not listed.)")
    return "\n".join(lines)


class MemoryFolder:
    """A folder with one Markdown file for each memory, and an index of them in MEMORY.md."""

    def __init__(self, path: Path, mask: Callable[[str], str] = str) -> None:
        """`mask` removes keys from the text that is read."""
        self.path = path
        self._mask = mask
        self.problems: list[str] = []
        """A notice for each file that was skipped when the folder was last read."""

    def with_mask(self, mask: Callable[[str], str]) -> "MemoryFolder":
        """Return a copy that reads through a run's mask. The copy shares `problems`."""
        masked = MemoryFolder(self.path, mask)
        masked.problems = self.problems
        return masked

    def read_all(self) -> list[Memory]:
        """Return every memory, newest first. A file that cannot be read is noted in `problems`."""
        memories, problems = [], []
        for file in sorted(self.path.glob("[!.]*.md")):
            if file.name == _INDEX_FILE:
                continue
            try:
                memories.append(self._read(file))
            except (ConfigError, OSError) as error:
                if os.path.lexists(file):  # Otherwise another process has just removed it.
                    problems.append(f"A memory is skipped. {error}")
        self.problems[:] = problems  # in place, since copies share the list
        return sorted(memories, key=lambda memory: memory.updated, reverse=True)

    def find(self, name: str) -> Memory:
        """Return the memory with this name or file name, ignoring case, or raise `ToolError`."""
        for memory in self.read_all():
            if name.casefold() in (memory.name.casefold(), memory.file_name.casefold()):
                return memory
        raise ToolError(f"There is no memory {name!r:.100}.")

    def write(self, name: str, description: str, kind: str, body: str) -> tuple[str, bool]:
        """Add a memory, or replace the one of that name.

        Return the memory's file name, and whether the memory is new.
        """
        import yaml

        name = " ".join(name.split())
        description = " ".join(description.split())
        with self._locked():
            existing = self._document_named(name)
            file = existing.file if existing else self._unused_path(name)
            old_fields = existing.fields if existing else {}
            fields = {
                **old_fields,
                "name": name,
                "description": description,
                "type": kind,
                "createdAt": old_fields.get("createdAt") or _timestamp(),
                "updatedAt": _timestamp(),
            }
            front_matter = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False, width=10_000)
            text = f"---\n{front_matter}---\n\n{body.strip()}\n"
            before = _read_bytes(file)
            if overwrites_key(before, text.encode(errors="replace"), text, self._mask):
                raise ToolError(
                    f"This would put {Masker.MARK} over a key in {file.name}. Use another name."
                )
            _replace(file, before, text)
            self._write_index()
        return file.name, existing is None

    def forget(self, name: str) -> Memory:
        """Delete a memory, and return it."""
        with self._locked():
            memory = self.find(name)
            memory.document.file.unlink()
            self._write_index()
        return memory

    def mark_accessed(self, file_names: Iterable[str]) -> None:
        """Set `lastAccessedAt` in these files, and keep their modification times.

        This gives up silently if the folder is locked for long, or cannot be changed.
        """
        with suppress(ToolError, ConfigError), self._locked(timeout=0.5):
            for file_name in file_names:
                file = self.path / file_name
                before = _read_bytes(file)
                stat = file.stat()
                text = Root(self.path).read_text(file)
                if match := re.match(r"(---\n.*?\n)(---\n.*)", text, re.S):
                    fields = re.sub(r"(?m)^lastAccessedAt:.*\n", "", match[1])
                    _replace(file, before, f"{fields}lastAccessedAt: '{_timestamp()}'\n{match[2]}")
                    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def _read(self, file: Path) -> Memory:
        document = Document.read(Root(self.path), file)
        updated = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        with suppress(ValueError, OverflowError):
            updated = datetime.fromisoformat(document.text("updatedAt")).astimezone(UTC)
        # Mask the body first, since a missing description is cut from the body.
        document = document._replace(body=self._mask(document.body))
        return Memory(
            document=document,
            name=self._mask(document.text("name") or file.stem),
            description=self._mask(document.description),
            body=document.body,
            kind=document.text("type"),
            updated=updated,
        )

    def _document_named(self, name: str) -> Document | None:
        """Return the document of the memory with this name. Unlike `find`, ignore file names."""
        for memory in self.read_all():
            if memory.name.casefold() == name.casefold():
                return memory.document
        return None

    def _unused_path(self, name: str) -> Path:
        """Return a path for a new memory, with a number added if its file name is taken."""
        slug = re.sub(r"[\W_]+", "-", name.lower())[:60].strip("-") or "note"
        taken = {file_name.lower() for file_name in (*os.listdir(self.path), _INDEX_FILE)}
        candidate = f"{slug}.md"
        number = 1
        while candidate in taken:
            number += 1
            candidate = f"{slug}-{number}.md"
        return self.path / candidate

    def _write_index(self) -> None:
        """Rewrite the index, and keep any lines that a person added to it."""
        file = self.path / _INDEX_FILE
        before = _read_bytes(file)
        text = Root(self.path).read_text(file) if file.exists() else ""
        added_by_hand = [line for line in text.split("\n") if not _GENERATED_LINE.fullmatch(line)]
        lines = [_INDEX_HEADING, "", format_index(self.read_all()), *added_by_hand, ""]
        _replace(file, before, "\n".join(lines))

    @contextmanager
    def _locked(self, timeout: float = _LOCK_SECONDS) -> Iterator[None]:
        """Create the folder and lock it against other writers. `OSError` becomes `ToolError`."""
        from filelock import FileLock

        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path / ".lock", timeout=timeout):
                yield
        except OSError as error:
            reason = error.strerror or "another process holds its lock"
            raise ToolError(f"The memory in {self.path} cannot be changed: {reason}.") from None


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _read_bytes(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _replace(file: Path, before: bytes, text: str) -> None:
    """Write text with the file's BOM and line endings. Fail if the file no longer has `before`."""
    replace_file(file, with_line_endings_of(before, text.encode(errors="replace")), expected=before)
