"""What the two database stores share: their columns, their list query and their version check.

JSON is stored as text, since PostgreSQL's jsonb refuses NUL, which a command's output can contain.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qi_core._store import (
    METADATA_KEY,
    Listing,
    Metadata,
    Page,
    Query,
    cut_page,
    from_microseconds,
    metadata_of,
    read_cursor,
    sort_key,
)
from qi_core._util.text_and_json import Json, as_object, dumps, loads, valid_unicode
from qi_core.errors import ConfigError, StoreTooNew

_NAMESPACE_CHARS = 200
_ID_PREFIX = re.compile(r"[A-Za-z0-9._-]*")

UNINDEXED_HEADERS = f"""SELECT key, namespace, header FROM qi_sessions
    WHERE header LIKE '%"{METADATA_KEY}"%'
        AND NOT EXISTS (SELECT 1 FROM qi_metadata WHERE session = qi_sessions.key)"""
"""Finds the sessions to index after a migration. A release that has no `qi_metadata` still keeps
the metadata of a session that it imports or copies."""

ADD_PAIR = "INSERT INTO qi_metadata (session, pair) VALUES (:session, :pair)"

IS_AS_LISTED = "namespace = :namespace AND id = :id AND updated = :updated AND summary = :listed"


def check_namespace(namespace: str) -> str:
    """Return the namespace if it is valid, or raise ConfigError."""
    if not (
        isinstance(namespace, str)
        and 0 < len(namespace) <= _NAMESPACE_CHARS
        and namespace.isprintable()
    ):
        raise ConfigError(
            f"{namespace!r:.60} is not a namespace. "
            f"Use 1 to {_NAMESPACE_CHARS} printable characters."
        )
    return namespace


def pending_migrations(version: int, migrations: Sequence[str], database: str) -> Sequence[str]:
    """Return the migrations that a schema still needs, or raise StoreTooNew.

    A schema's version is the number of migrations that have been applied to it.
    """
    if version > len(migrations):
        raise StoreTooNew(
            f"{database} has schema version {version}, and this qi_core knows up to "
            f"{len(migrations)}. Upgrade qi_core to use it."
        )
    return migrations[version:]


def json_text(value: Any) -> str:
    return dumps(value).decode()


def header_columns(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the column values for a header: its JSON, and the fields that a list filters by."""
    return {
        "header": json_text(header),
        "project": _filter_hash(header.get("cwd")),
        "owner": _filter_hash(header.get("owner")),
        "trashed": bool(header.get("trashed_at")),
    }


def summary_text(summary: Mapping[str, Any]) -> str:
    """Return a summary's JSON with `status` first, where PostgreSQL's `status` column finds it."""
    return json_text({"status": None, **summary} if "status" in summary else summary)


def listed_values(listing: Listing) -> dict[str, Any]:
    """Return the values of the parameters in `IS_AS_LISTED`, apart from the namespace."""
    updated, id = sort_key(listing)
    return {"id": id, "updated": updated, "listed": summary_text(listing.summary)}


def metadata_pairs(namespace: str, metadata: Metadata) -> list[str]:
    """Return the `pair` column of `qi_metadata` for each key and value."""
    return [_filter_hash([namespace, key, value]) for key, value in metadata.items()]


def missing_pairs(rows: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    """Return the parameters of each `ADD_PAIR` that the rows of `UNINDEXED_HEADERS` need."""
    return [
        {"session": key, "pair": pair}
        for key, namespace, header in rows
        for pair in metadata_pairs(namespace, metadata_of(parse_object(header)))
    ]


def _filter_hash(value: object) -> str:
    """Hash a value for a filter column, since an index limits both characters and length."""
    return "" if value is None else hashlib.sha256(dumps(value)).hexdigest()[:32]


def search_bytes(content: object) -> bytes:
    """Return text in the form that is indexed and searched for: casefolded, and in UTF-8.

    Both stores index trigrams of bytes. A Chinese character takes three bytes, so even a single
    one can be looked up, whereas trigrams of characters would miss most Chinese words.
    """
    if not isinstance(content, str):
        return b""
    return valid_unicode(content).casefold().replace("\0", " ").encode()


def list_statement(
    namespace: str, query: Query, *conditions: str, index_hint: str = ""
) -> tuple[str, dict[str, Any]]:
    """Return the SELECT statement for a page, and the values of its `:name` parameters."""
    values: dict[str, Any] = {
        "namespace": namespace,
        "owner": _filter_hash(query.owner),
        "limit": min(query.limit + 1, 2**62),
    }
    where = ["namespace = :namespace", "owner = :owner", *conditions]
    if query.cwd is not None:
        where.append("project = :project")
        values["project"] = _filter_hash(query.cwd)
    if query.trashed is not None:
        where.append("trashed" if query.trashed else "NOT trashed")
    for number, pair in enumerate(metadata_pairs(namespace, query.metadata or {})):
        where.append(f"key IN (SELECT session FROM qi_metadata WHERE pair = :pair{number})")
        values[f"pair{number}"] = pair
    if query.status is not None:
        where.append("status IN (:status, '')")
        values["status"] = query.status
    if not _ID_PREFIX.fullmatch(query.prefix):
        where.append("FALSE")
    elif query.prefix:
        # LIKE would treat "_" as a wildcard, so use a range. "~" sorts after every id character.
        where.append("id BETWEEN :first AND :last")
        values.update(first=query.prefix, last=query.prefix + "~")
    if start := read_cursor(query.cursor):
        where.append("(updated, id) < (:updated, :id)")
        values.update(updated=start[0], id=start[1])
    statement = f"""
        SELECT id, header, summary, updated FROM qi_sessions {index_hint}
        WHERE {" AND ".join(where)}
        ORDER BY updated DESC, id DESC LIMIT :limit"""
    return statement, values


def page_from_rows(rows: Iterable[Sequence[Any]], query: Query) -> Page[Listing]:
    """Make a page from the rows of `list_statement`. A damaged row is reported in `skipped`."""
    listings = []
    damaged_ids = set()
    for id, header_text, summary_text, updated in rows:
        header = parse_object(header_text)
        if header.get("id") != id:
            damaged_ids.add(id)
            header = {"id": id}  # the row must keep its position until the cursor is computed
        summary = parse_object(summary_text)
        listings.append(Listing(header=header, summary=summary, updated=from_microseconds(updated)))
    page = cut_page(listings, query.limit)
    return Page(
        items=[listing for listing in page.items if listing.id not in damaged_ids],
        cursor=page.cursor,
        skipped=[
            f"Session {listing.id} has a damaged header. "
            "Repair its row in qi_sessions, or delete it."
            for listing in page.items
            if listing.id in damaged_ids
        ],
    )


def parse_object(column: str) -> Json:
    """Return the JSON object in a column, or an empty object if the column is damaged."""
    try:
        return as_object(loads(column.encode()))
    except ValueError:
        return {}
