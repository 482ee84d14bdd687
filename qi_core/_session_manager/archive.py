"""Writes and reads the two export formats that lose nothing: JSON and JSON Lines.

The JSON Lines form is a session file that qi-coding-agent can open, in which every line after the
header counts as an entry. So each blob is carried by an entry that names it, and owned sessions by
the header.
"""

import base64
from collections.abc import Sequence

from qi_core._session import entry_format
from qi_core._session.tree import Tree, portable_data
from qi_core._session.views import Header, carried_blobs, read_entry
from qi_core._session_manager.bundle import Bundle
from qi_core._util.text_and_json import Json, dump_line
from qi_core.errors import StoreTooNew

FORMAT = "qi_core.session"
"""The `format` by which a JSON export is recognised."""
_VERSION = 1


def to_json(bundle: Bundle, info: Json) -> str:
    """Return a JSON export. `info` is for other programs, and is ignored on import."""
    document = {"format": FORMAT, "version": _VERSION, "info": info, **_to_object(bundle)}
    return dump_line(document).decode()


def to_lines(bundle: Bundle) -> str:
    """Return a JSON Lines export. Each blob is written once, on the first entry that names it."""
    owned = [*map(_to_object, bundle.owned)]
    records = [entry_format.with_carried_sessions(bundle.header, owned)]
    unwritten = dict(bundle.blobs)
    for entry in bundle.entries:
        digests = read_entry(entry).blobs
        blobs = {digest: unwritten.pop(digest) for digest in digests if digest in unwritten}
        records.append(entry_format.with_carried_blobs(entry, _encode_blobs(blobs)))
    return b"".join(map(dump_line, records)).decode()


def from_json(document: Json) -> Bundle:
    """Read a JSON export. Raises ValueError, saying what is wrong, if the export is damaged."""
    version = document.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("its version is not a whole number from 1 up")
    if version > _VERSION:
        raise StoreTooNew(
            f"The export has version {version}, and this qi_core reads "
            f"{_VERSION}. Upgrade qi_core to import it."
        )
    return _from_object(document)


def from_lines(records: Sequence[Json]) -> Bundle:
    """Read a JSON Lines export, or any session file. The first record is the header."""
    header, *entries = records
    blobs: Json = {}
    for entry in entries:
        blobs.update(carried_blobs(entry))
    owned = Header(header).carried_sessions
    header = entry_format.without_carried_sessions(header)
    entries = [*map(entry_format.without_carried_blobs, entries)]
    if Header(header).is_version_1:
        header = entry_format.version_2_header(header)
        entries = [*map(portable_data, Tree(entries))]
    return _from_object({"header": header, "entries": entries, "blobs": blobs, "owned": owned})


def _to_object(bundle: Bundle) -> Json:
    return {
        "header": bundle.header,
        "entries": bundle.entries,
        "blobs": _encode_blobs(bundle.blobs),
        "owned": [*map(_to_object, bundle.owned)],
    }


def _from_object(value: Json, owner: str | None = None) -> Bundle:
    """Validate what `_to_object` wrote, and return it as a bundle."""
    match value:
        case {
            "header": dict(header),
            "entries": list(entries),
            "blobs": dict(blobs),
            "owned": list(owned),
        } if Header(header).id and all(isinstance(entry, dict) for entry in entries):
            id = entry_format.check_id(Header(header).id)
        case _:
            raise ValueError("a session in it lacks its id, entries or blobs")
    # Without this check, a file could add a session under some other session of the store.
    if owner is not None and not Header(header).is_owned_by(owner):
        raise ValueError(f"session {id} in it does not belong to {owner}")
    return Bundle(
        header=header,
        entries=entries,
        blobs={digest: entry_format.decode_blob(digest, text) for digest, text in blobs.items()},
        owned=[_from_object(session, id) for session in owned],
    )


def _encode_blobs(blobs: dict[str, bytes]) -> Json:
    return {digest: base64.b64encode(blob).decode() for digest, blob in blobs.items()}
