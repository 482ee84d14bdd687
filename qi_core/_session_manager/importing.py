"""Telling what a file is, and reading it as a bundle. Everything here blocks."""

import codecs
import io
from contextlib import suppress
from pathlib import Path

from qi_core._session.entry_format import OWNED, blobs_of, refuse_address
from qi_core._session_manager import archive, pi, q_code
from qi_core._session_manager.bundle import Bundle, with_id
from qi_core._util import MB
from qi_core._util.text_and_json import Json, as_object, loads
from qi_core.errors import InvalidInput, LimitExceeded
from qi_core.stores._jsonl_file import id_in_name, is_from_pi, parse_line
from qi_core.stores._jsonl_folder import SessionFolder

_Q_CODE_RECORDS = ("session_meta", "cache_mode")


def read(path: Path, limit: int) -> tuple[Bundle, list[str]]:
    """Return the session in a file, and a message for each line that could not be read."""
    data = _content(path, limit)
    try:
        document = _document(data)
        if isinstance(document, dict) and document.get("format") == archive.FORMAT:
            return archive.from_json(document), []
        if document is not None and b"\n" in data.strip():  # some of its lines could pass for JSONL
            raise _not_a_session(path)
        records, damage = _records(path, data)
        return _convert(path, records), damage
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is damaged: {error}. Export the session again.") from None


def _content(path: Path, limit: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} is not a file. Name the file of one session.")
        if path.stat().st_size > limit:
            raise LimitExceeded(
                f"{path} is past the limit of {limit:,} bytes for an import (max_bytes)."
            )
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        refuse_address(str(path))
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _document(data: bytes) -> object:
    """Return the file's content if all of it is one JSON value, and otherwise None."""
    with suppress(ValueError):
        return loads(data)
    if archive.FORMAT.encode() in data[:100]:
        raise ValueError("it is cut off, or is not JSON")
    return None


def _records(path: Path, data: bytes) -> tuple[list[Json], list[str]]:
    records, damage = [], []
    for number, line in enumerate(io.BytesIO(data), 1):
        record = parse_line(line, len(line))
        if isinstance(record, dict):
            records.append(record)
        elif record:
            damage.append(f"Line {number} of {path.name} {record}; it was not imported.")
            if not records and len(damage) > 10:
                break
    return records, damage


def _convert(path: Path, records: list[Json]) -> Bundle:
    first = records[0] if records else {}
    if first.get("type") == "session":
        if is_from_pi(first):
            return pi.convert(records)
        named = id_in_name(path.name)  # which wins, as it does in a store's folder
        first["id"] = first.get("id") if OWNED in first else named or first.get("id")
        bundle = archive.from_lines(records)
        bundle = with_id(bundle, named) if named else bundle
        # A file that is still in its store's folder has its blobs there.
        folder = SessionFolder.of(path)
        for digest in {digest for entry in bundle.entries for digest in blobs_of(entry)}:
            if (blob := folder.blob(bundle.header["id"], digest)) is not None:
                bundle.blobs[digest] = blob
        return bundle
    if first.get("type") in _Q_CODE_RECORDS or q_code.message_in(first):
        if foreign := q_code.find_foreign(records):
            raise InvalidInput(
                f"{path} cannot be imported whole, since it has {foreign}. Nothing was imported. "
                "Give a session of qi, pi or q-code, or a JSON or JSONL export."
            )
        return q_code.convert(records, _meta(path), path.stem)
    raise _not_a_session(path)


def _not_a_session(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} is not a session of qi, pi or q-code, nor a JSON or JSONL export in UTF-8. "
        "Markdown and HTML exports are for reading only."
    )


def _meta(session: Path) -> Json:
    path = session.with_suffix(".meta.json")
    if not path.exists():
        return {}
    try:
        return as_object(loads(_content(path, MB)))
    except ValueError:
        raise InvalidInput(f"{path} is not JSON. Fix it, or move it away.") from None
