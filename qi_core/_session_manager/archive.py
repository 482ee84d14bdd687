"""The two exports that lose nothing, JSON and JSON Lines: writing them, and reading them back.

The JSON Lines form is a session file that qi opens. So the blobs ride on the entries that name
them and the owned sessions on the header, since a line of their own would count as an entry.
"""

import base64
from collections.abc import Sequence

from qi_core._session.entry_format import CARRIED, OWNED, blobs_of, check_id, decode_blob
from qi_core._session.tree import Tree
from qi_core._session_manager.bundle import Bundle, portable
from qi_core._util.text_and_json import Json, as_object, dump_line
from qi_core.errors import StoreTooNew

FORMAT = "qi_core.session"
_VERSION = 1


def to_json(bundle: Bundle, info: Json) -> str:
    document = {"format": FORMAT, "version": _VERSION, "info": info, **_as_object(bundle)}
    return dump_line(document).decode()


def to_lines(bundle: Bundle) -> str:
    header, waiting = bundle.header, dict(bundle.blobs)
    lines = [{**header, OWNED: [*map(_as_object, bundle.owned)]} if bundle.owned else header]
    for entry in bundle.entries:
        blobs = {digest: waiting.pop(digest) for digest in blobs_of(entry) if digest in waiting}
        lines.append({**entry, CARRIED: _encode(blobs)} if blobs else entry)
    return b"".join(map(dump_line, lines)).decode()


def from_json(document: Json) -> Bundle:
    """Raises ValueError, with what is wrong, for a document that is damaged."""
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
    """Read an export, or any session file of qi's. The first record is the header."""
    header, *entries = records
    blobs: Json = {}
    for entry in entries:
        blobs.update(as_object(entry.pop(CARRIED, None)))
    owned = header.pop(OWNED, [])
    if header.get("version", 1) == 1:
        header["version"] = 2
        entries = [*map(portable, Tree(entries))]
    return _from_object({"header": header, "entries": entries, "blobs": blobs, "owned": owned})


def _as_object(bundle: Bundle) -> Json:
    return {
        "header": bundle.header,
        "entries": bundle.entries,
        "blobs": _encode(bundle.blobs),
        "owned": [*map(_as_object, bundle.owned)],
    }


def _from_object(value: Json, owner: str | None = None) -> Bundle:
    match value:
        case {
            "header": {"id": id} as header,
            "entries": list(entries),
            "blobs": dict(blobs),
            "owned": list(owned),
        } if all(isinstance(entry, dict) for entry in entries):
            check_id(id)
        case _:
            raise ValueError("a session in it lacks its id, entries or blobs")
    # Or a file could slip a session in under some other session of the store.
    if owner is not None and header.get("owner") != owner:
        raise ValueError(f"session {id} in it does not belong to {owner}")
    return Bundle(
        header=header,
        entries=entries,
        blobs={digest: decode_blob(digest, text) for digest, text in blobs.items()},
        owned=[_from_object(it, id) for it in owned],
    )


def _encode(blobs: dict[str, bytes]) -> Json:
    return {digest: base64.b64encode(blob).decode() for digest, blob in blobs.items()}
