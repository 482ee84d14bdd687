"""What is remembered of a project's syncs. `/infra` shows it."""

from datetime import UTC, datetime
from typing import Any, Self

from qi_core.config import Section


class State(Section):
    domain: str = ""
    match_reason: str = ""
    package_id: str | None = None
    """Of the last package that was applied. The fields down to `notes` are about that one."""
    version: str = ""
    checksum: str = ""
    expires_at: datetime | None = None
    synced_at: datetime | None = None
    mcp_servers: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What of it is not in force."""
    unmatched: str = ""
    """Why the last try found no package."""
    error: str = ""
    """Why the last try failed."""

    @property
    def status(self) -> str:
        if self.package_id is None:
            return "failed" if self.error else "never_synced"
        ends = self.expires_at
        expired = ends and ends.replace(tzinfo=ends.tzinfo or UTC) < datetime.now(UTC)
        return "stale" if expired or self.error or self.unmatched else "applied"

    def after(self, *, unmatched: str = "", error: str = "") -> Self:
        """Return the state after a try that has brought no package."""
        return self.model_copy(update={"unmatched": unmatched, "error": error})

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
