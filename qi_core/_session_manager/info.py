"""The description of a session that lists and searches return."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from qi_core._messages import SessionStatus
from qi_core._session.metadata import ReadOnlyMetadata, read_metadata
from qi_core._session.views import Header, ListSummary
from qi_core._util.schemas import pydantic_schema


@attrs.frozen(kw_only=True)
class SessionInfo:
    """A description of a session, without its entries.

    The counts cover the branch on which the session opens, which ends at its newest entry.
    """

    id: str
    """The id to pass to `Sessions.open`."""
    title: str
    """The session's title, or an empty string if it has none."""
    label: str
    """The text to show in a list: the title, or else the start of the first prompt."""
    cwd: str | None
    """The folder of the project that the session belongs to, if it has one."""
    tags: Sequence[str]
    """The tags that were set with `Sessions.tag`."""
    model: str | None
    """The session's latest model, as `provider/name`."""
    messages: int
    """The number of prompts and answers. A reply that calls tools is not counted."""
    turns: int
    """The number of prompts from the user, as in `Usage.turns`."""
    tools: int
    """The number of tool calls, as in `Usage.tools`."""
    total_tokens: int
    """The input and output tokens of all requests, as in `Usage.total_tokens`."""
    cost: float | None
    """The cost in US dollars. None if the cost is not known, or if the session's summary was
    stored by an earlier release that recorded no cost."""
    created: datetime | None
    """When the session was created, or None if that was not recorded. For a list of messages that
    have times, it is the earliest of those."""
    updated: datetime | None
    """When the last entry was added. Copying or importing the session does not change this time."""
    trashed_at: datetime | None
    """When the session was moved to the trash, or None if it is not in the trash."""
    forked_from: str | None
    """The id of the session that this one was forked or cloned from, if any."""
    status: SessionStatus = "empty"
    """Where the session's last turn stands, such as `paused` while a call waits for approval."""
    metadata: Mapping[str, Any] = attrs.field(factory=ReadOnlyMetadata, hash=False)
    """The host's own keys and values, which are read-only."""

    __get_pydantic_core_schema__ = classmethod(pydantic_schema)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with times in ISO 8601."""
        fields = {**attrs.asdict(self), "tags": list(self.tags)}
        return {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in fields.items()
        }


def session_info(
    stored_header: Mapping[str, Any], stored_summary: Mapping[str, Any]
) -> SessionInfo:
    """Describe a session from its header and the summary that its store keeps for lists."""
    header = Header(stored_header)
    summary = ListSummary(stored_summary)
    title = header.given_title
    created = header.created
    trashed_at = None
    if header.is_trashed:
        # A time that cannot be read counts as now, so that it is never old enough to purge.
        trashed_at = header.trashed_at or datetime.now().astimezone()
    return SessionInfo(
        id=header.id,
        title=title,
        label=title or summary.first_prompt,
        cwd=header.cwd or None,
        tags=tuple(header.tags),
        model=summary.model or None,
        messages=summary.messages,
        turns=summary.turns,
        tools=summary.tools,
        total_tokens=summary.total_tokens,
        cost=summary.cost,
        created=created,
        updated=summary.updated or created,
        trashed_at=trashed_at,
        forked_from=header.forked_from or None,
        status=summary.status or "empty",
        metadata=read_metadata(stored_header),
    )
