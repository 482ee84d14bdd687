"""What the two database stores share: their columns, their list query and their version check.

JSON is kept as text. PostgreSQL's jsonb would refuse NUL, which a command's output can hold.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qi_core._store import Listing, Page, Query, cut_page, moment, read_cursor
from qi_core._util.json import Json, as_object, clean, dumps, loads
from qi_core.errors import ConfigError, StoreTooNew

_NAMESPACE_CHARS = 200
_ID_START = re.compile(r"[A-Za-z0-9._-]*")


def check_namespace(namespace: str) -> str:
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


def steps_due(version: int, migrations: Sequence[str], database: str) -> Sequence[str]:
    """Return the migrations that a schema lacks. Its version is the number that it has had."""
    if version > len(migrations):
        raise StoreTooNew(
            f"{database} has schema version {version}, and this qi_core knows up to "
            f"{len(migrations)}. Upgrade qi_core to use it."
        )
    return migrations[version:]


def text(value: Any) -> str:
    return dumps(value).decode()


def header_columns(header: Mapping[str, Any]) -> dict[str, Any]:
    """The header, and the parts of it that a list filters by."""
    return {
        "header": text(header),
        "project": _key(header.get("cwd")),
        "owner": _key(header.get("owner")),
        "trashed": bool(header.get("trashed_at")),
    }


def _key(value: object) -> str:
    # A hash, since an index can hold neither every character nor every length.
    return "" if value is None else hashlib.sha256(dumps(value)).hexdigest()[:32]


def folded(content: object) -> bytes:
    """Return text as it is indexed and sought.

    Both indexes are of three bytes at a time. A Chinese character is three bytes, so even one
    alone can be looked up, where an index of three characters would miss most Chinese words.
    """
    if not isinstance(content, str):
        return b""
    return clean(content).casefold().replace("\0", " ").encode()


def list_statement(query: Query, *conditions: str) -> tuple[str, dict[str, Any]]:
    """Return the SELECT for a page, which has `:name` parameters, and their values."""
    values: dict[str, Any] = {"owner": _key(query.owner), "limit": min(query.limit + 1, 2**62)}
    where = ["namespace = :namespace", "owner = :owner", *conditions]
    if query.cwd is not None:
        where.append("project = :project")
        values["project"] = _key(query.cwd)
    if query.trashed is not None:
        where.append("trashed" if query.trashed else "NOT trashed")
    if not _ID_START.fullmatch(query.prefix):
        where.append("FALSE")
    elif query.prefix:
        # A range, since LIKE would take "_" for a wildcard. "~" sorts after all that an id holds.
        where.append("id BETWEEN :first AND :last")
        values.update(first=query.prefix, last=query.prefix + "~")
    if start := read_cursor(query.cursor):
        where.append("(updated, id) < (:updated, :id)")
        values.update(updated=start[0], id=start[1])
    statement = f"""
        SELECT id, header, summary, updated FROM qi_sessions WHERE {" AND ".join(where)}
        ORDER BY updated DESC, id DESC LIMIT :limit"""
    return statement, values


def page(rows: Iterable[Sequence[Any]], query: Query) -> Page[Listing]:
    """Make a page of the rows of `list_statement`. A damaged one is named, and left out."""
    found, damaged = [], set()
    for id, header, summary, updated in rows:
        header, summary = _object(header), _object(summary)
        if header.get("id") != id:
            damaged.add(id)
            header = {"id": id}  # it keeps its place until the cursor is made
        found.append(Listing(header=header, summary=summary, updated=moment(updated)))
    cut = cut_page(found, query.limit)
    return Page(
        items=[it for it in cut.items if it.id not in damaged],
        cursor=cut.cursor,
        skipped=[
            f"Session {it.id} has a damaged header. Mend its row in qi_sessions, or delete it."
            for it in cut.items
            if it.id in damaged
        ],
    )


def _object(column: str) -> Json:
    try:
        return as_object(loads(column.encode()))
    except ValueError:
        return {}
