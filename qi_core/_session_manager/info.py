"""What a list says about a session."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from qi_core._session.entry_format import given_title, qi_fields, read_time
from qi_core._util.text_and_json import as_text


@attrs.frozen(kw_only=True)
class SessionInfo:
    """A session without its entries. The counts are those of the branch on which it opens."""

    id: str
    title: str
    """Empty if it has none."""
    label: str
    """The title, else the start of the first prompt."""
    cwd: str | None
    """The project that it belongs to."""
    tags: Sequence[str]
    model: str | None
    """The latest one, as `provider/name`."""
    messages: int
    """The number of prompts and answers. A reply that calls tools is not one."""
    turns: int
    """The number of the user's prompts, as in `Usage`."""
    tools: int
    """The number of tool calls, as in `Usage`."""
    total_tokens: int
    cost: float | None
    """In US dollars, as in `Usage`. None too if the store's summary is from an earlier release."""
    created: datetime | None
    """None if that is not recorded."""
    updated: datetime | None
    """The time of the last entry, which a copy or an import keeps."""
    trashed_at: datetime | None
    """None unless it is in the trash."""
    forked_from: str | None
    """The id of the session that it was forked or cloned from."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with times in ISO 8601."""
        fields = {**attrs.asdict(self), "tags": list(self.tags)}
        return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in fields.items()}


def describe(header: Mapping[str, Any], summary: Mapping[str, Any]) -> SessionInfo:
    # Any release may have stored the summary, so each of its keys may be missing.
    title, tags, trashed = given_title(header), header.get("tags"), header.get("trashed_at")
    created = read_time(header.get("created_at"))
    return SessionInfo(
        id=header["id"],
        title=title,
        label=title or summary.get("first_prompt", ""),
        cwd=as_text(header.get("cwd")) or None,
        tags=tuple(map(as_text, tags)) if isinstance(tags, list) else (),
        model=summary.get("model"),
        messages=summary.get("messages", 0),
        turns=summary.get("turns", 0),
        tools=summary.get("tools", 0),
        total_tokens=summary.get("total_tokens", 0),
        cost=summary.get("cost"),
        created=created,
        updated=read_time(summary.get("time")) or created,
        # A time that cannot be read counts as now, so that it is never old enough to purge.
        trashed_at=(read_time(trashed) or datetime.now().astimezone()) if trashed else None,
        forked_from=as_text(qi_fields(header).get("forked_from")) or _source_in_qi(header),
    )


def _source_in_qi(header: Mapping[str, Any]) -> str | None:
    """A fork that qi made has only the path of its source, whose name holds the id."""
    path = as_text(header.get("parentSession"))
    found = re.search(r"\d{8}T\d{6}_([^/\\]+)\.jsonl$", path) if path else None
    return found[1] if found else None
