"""Recognises the format of a session file, and reads the file as a bundle.

Our own exports and qi-coding-agent's files go to `archive`. The modules `pi` and `q_code` convert
those programs' formats, and `message_list` converts a list of messages. Everything here blocks, so
call it in a thread.
"""

import codecs
import io
import json
import re
from contextlib import suppress
from pathlib import Path

from qi_core._session import entry_format
from qi_core._session.views import Header, is_header
from qi_core._session_manager import archive
from qi_core._session_manager.bundle import Bundle, blob_digests
from qi_core._session_manager.importers import message_list, pi, q_code
from qi_core._store import SESSION_ID
from qi_core._util import MB
from qi_core._util.text_and_json import Json, as_object, loads
from qi_core.errors import InvalidInput, LimitExceeded
from qi_core.stores._jsonl_file import id_in_name, is_from_pi, parse_line
from qi_core.stores._jsonl_folder import SessionFolder

_MAX_LEADING_BAD_LINES = 10
"""A file that starts with more unreadable lines than this is not a session."""


def read_file(path: Path, max_bytes: int, cwd: str | None) -> tuple[Bundle, list[str]]:
    """Return the session in a file, and a message for each line that could not be read.

    `cwd` is the project for a list of messages, which names none.
    """
    content = _read_bytes(path, max_bytes)
    try:
        document = _parse_as_one_value(content)
        if isinstance(document, dict) and document.get("format") == archive.FORMAT:
            return archive.from_json(document), []
        if isinstance(document, list) or _has_messages(document):
            return _convert_document(path, content, document, cwd), []
        if document is None:
            _refuse_other_lists(path, content)
        # Some lines of an indented JSON document could be mistaken for JSONL records.
        if document is not None and b"\n" in content.strip():
            raise _not_a_session_error(path)
        records, damage = _parse_lines(path, content)
        if _is_message_list(path, records):
            return _convert_lines(path, content, records, damage, cwd), damage
        return _convert(path, records), damage
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is damaged: {error}. Export the session again.") from None


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} is not a file. Name the file of one session.")
        if path.stat().st_size > max_bytes:
            raise LimitExceeded(
                f"{path} is past the limit of {max_bytes:,} bytes for an import (max_bytes)."
            )
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        entry_format.refuse_address(str(path))
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _parse_as_one_value(content: bytes) -> object:
    """Return the file's content if all of it is one JSON value, and otherwise None."""
    with suppress(ValueError):
        return loads(content)
    if archive.FORMAT.encode() in content[:100]:
        raise ValueError("it is cut off, or is not JSON")
    return None


def _parse_lines(path: Path, content: bytes) -> tuple[list[Json], list[str]]:
    """Return the records of a JSONL file, and a message for each unreadable line."""
    records, damage = [], []
    for number, line in enumerate(io.BytesIO(content), 1):
        record_or_problem = parse_line(line, len(line))
        if isinstance(record_or_problem, dict):
            records.append(record_or_problem)
        elif record_or_problem:
            damage.append(f"Line {number} of {path.name} {record_or_problem}; it was not imported.")
            if not records and len(damage) > _MAX_LEADING_BAD_LINES:
                break
    return records, damage


def _has_messages(document: object) -> bool:
    """Return whether a JSON value wraps a list of messages, as the body of a request does."""
    return isinstance(as_object(document).get("messages"), list)


def _convert_document(path: Path, content: bytes, document: object, cwd: str | None) -> Bundle:
    """Read a JSON array of messages, or an object that has one."""
    wrapper = as_object(document)
    for key in ("system", "instructions"):
        if wrapper.get(key):
            raise InvalidInput(
                f'{path} has "{key}" beside its messages, which would be lost. Put that text first '
                'in the list, as a message with the role "system".'
            )
    messages = wrapper.get("messages", document)
    if not messages:
        raise InvalidInput(
            f"{path} has an empty list of messages. Check that it is the right file."
        )
    title = wrapper.get("title")
    header = entry_format.header(
        entry_format.new_id(), title if isinstance(title, str) else "", cwd
    )
    return _convert_messages(path, content, messages, header)


def _refuse_other_lists(path: Path, content: bytes) -> None:
    """Say what is wrong with a file that starts as a list of messages, and does not parse."""
    if not re.match(rb'\s*(\[\s*\{|\{\s*"messages"\s*:)', content):
        return
    try:
        json.loads(content.decode(errors="replace"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.doc[error.pos] in "[{":
            raise _several_conversations_error(path) from None
        raise InvalidInput(
            f"{path} is not JSON at line {error.lineno}, column {error.colno}: {error.msg}. Fix it."
        ) from None


def _is_message_list(path: Path, records: list[Json]) -> bool:
    """Return whether a JSONL file has a message on each line, and is not one of q-code's.

    q-code's oldest files look the same, except for a few fields and types of parts.
    """
    if not (records and all("role" in record and not is_header(record) for record in records)):
        return False
    may_be_q_code = path.with_suffix(".meta.json").exists() or any(
        map(q_code.has_own_marks, records)
    )
    return not (may_be_q_code and q_code.find_unsupported(records) is None)


def _convert_lines(
    path: Path, content: bytes, records: list[Json], damage: list[str], cwd: str | None
) -> Bundle:
    # A file of plain text may be q-code's, in which a crash can have torn a line.
    if damage and q_code.find_unsupported(records):
        raise InvalidInput(f"{damage[0].rpartition(';')[0]}. Fix the line, or remove it.")
    # The name is the id, as for q-code's files, from which a file of plain text cannot be told.
    id = path.stem if SESSION_ID.fullmatch(path.stem) else entry_format.new_id()
    return _convert_messages(path, content, records, entry_format.header(id, cwd=cwd))


def _convert_messages(path: Path, content: bytes, messages: list[Json], header: Json) -> Bundle:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    try:
        return message_list.convert(messages, header)
    except InvalidInput as error:
        raise InvalidInput(f"In {path}, {error}") from None


def _several_conversations_error(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} has several conversations, and an import makes one session. Give each a file of "
        "its own, or pass each to sessions.new(messages=...)."
    )


def _convert(path: Path, records: list[Json]) -> Bundle:
    """Choose a converter by the first record."""
    first = records[0] if records else {}
    if is_header(first):
        return pi.convert(records) if is_from_pi(first) else _convert_qi_file(path, records)
    if len(records) > 1 and _has_messages(first):
        raise _several_conversations_error(path)
    if not q_code.can_start_file(first):
        raise _not_a_session_error(path)
    if unsupported := q_code.find_unsupported(records):
        raise InvalidInput(
            f"{path} cannot be imported whole, since it has {unsupported}. Nothing was imported. "
            "Give a session of qi, pi or q-code, a JSON or JSONL export, or a list of OpenAI's "
            "chat messages."
        )
    return q_code.convert(records, _read_q_code_metadata(path), path.stem)


def _convert_qi_file(path: Path, records: list[Json]) -> Bundle:
    """Read a session file of ours or of qi-coding-agent's, or a JSONL export."""
    header, *entries = records
    # The id in the file's name wins over the header's, as it does in a store's folder.
    id = id_in_name(path.name)
    # Carried sessions are checked against the header's own id, so that id must change afterwards.
    if id and not Header(header).is_export_with_subagents:
        header = entry_format.header_with_id(header, id)
    bundle = archive.from_lines([header, *entries])
    if id:
        bundle = bundle.with_id(id)
    # A file that is still in its store's folder has its blobs there.
    folder = SessionFolder.of(path)
    for digest in blob_digests(bundle.entries):
        blob = folder.blob(bundle.id, digest)
        if blob is not None:
            bundle.blobs[digest] = blob
    return bundle


def _not_a_session_error(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} is not a session of qi, pi or q-code, nor an export or a list of messages, as "
        "JSON or JSONL in UTF-8. Markdown and HTML exports are for reading only."
    )


def _read_q_code_metadata(session_path: Path) -> Json:
    """Read the `.meta.json` file that q-code keeps beside a session, if there is one."""
    path = session_path.with_suffix(".meta.json")
    if not path.exists():
        return {}
    try:
        return as_object(loads(_read_bytes(path, MB)))
    except ValueError:
        raise InvalidInput(f"{path} is not JSON. Fix it, or move it away.") from None
