"""A subagent as its log tells it."""

import asyncio
from collections.abc import Sequence
from typing import cast

import attrs

from qi_core._session import entry_format
from qi_core._session.entry_format import qi_fields
from qi_core._session.inbox import Inbox
from qi_core._session.log import Log, call_store, hold_lease, read_header
from qi_core._session.session import Session
from qi_core._session.usage import seconds_at_work
from qi_core._util.json import Json, as_object, as_objects, as_text
from qi_core.agents import Assignment, Subagent, SubagentStatus
from qi_core.errors import SessionBusy

PROBE_SECONDS = 0.2
"""One who takes a lease only to see whether it is free has given it back by then."""

_WAKEABLE = ("completed", "failed", "interrupted")


class Child:
    """Reads the log of one subagent, which is one chain: only its own work appends to it."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.inbox = Inbox(log)
        self.id = as_text(qi_fields(log.header).get("key"))
        first = next(iter(log.tree.data), {})
        given = as_object(first.get("assignment"))
        known = {key: given[key] for key in attrs.fields_dict(Assignment) if key in given}
        self.assignment = Assignment(**{"prompt": "(lost)", **known})
        self.within: Sequence[str] | None = first.get("within")
        """The patterns to which the parent's prompt had narrowed its tools."""
        self.root: str | None = first.get("root")
        """That of the parent's workspace, when it was assigned."""

    @classmethod
    async def create(
        cls, parent: Log, assignment: Assignment, within: Sequence[str] | None, root: str
    ) -> "Child":
        key = entry_format.new_id()[:8]
        header = entry_format.owned_header(parent.header, key, assignment.title)
        log = Log(parent.store, header, stored=False)
        async with log.hold():
            given = {**attrs.asdict(assignment, recurse=False), "data": {**assignment.data}}
            terms = {"assignment": given, "within": within, "root": root}
            await log.append({"type": entry_format.ASSIGNMENT, **terms})
            await log.save()
        # Now, since a file store has to search its folder to learn that a session is not there.
        await Inbox(log).make()
        return cls(log)

    @property
    def report(self) -> Json | None:
        """The entry of its report, unless it is still to make one, or has been woken since."""
        said = (
            it
            for it in reversed(self.log.tree.data)
            if it["type"] in (entry_format.REPORT, "message")
        )
        return last if (last := next(said, {})).get("type") == entry_format.REPORT else None

    @property
    def has_begun(self) -> bool:
        return bool(self.log.totals.counts["turns"])

    @property
    def can_wake(self) -> bool:
        """Whether a message would reach it."""
        report = self.report
        return self.assignment.standby and (not report or report.get("status") in _WAKEABLE)

    async def status(self) -> SubagentStatus:
        if report := self.report:
            return cast(SubagentStatus, report.get("status"))
        if self.log.held:
            return "running"
        try:
            async with hold_lease(self.log.store, self.log.id, PROBE_SECONDS):
                await self.log.catch_up()
        except SessionBusy:
            return "running"
        if self.report:
            return await self.status()
        return "paused" if self.log.open_step().held() else "interrupted"

    async def describe(self, link: Json) -> Subagent:
        """`link` is what the parent has recorded of it."""
        status, entries = await self.status(), self.log.tree.data
        steps = (
            calls for it in reversed(entries) if (calls := as_objects(qi_fields(it).get("calls")))
        )
        return Subagent(
            id=self.id,
            assignment=self.assignment,
            status=status,
            report=as_text(report.get("text")) if (report := self.report) else None,
            background="call" not in link,
            dismissed=bool(link.get("dismissed")),
            last_tool=next(steps, [{}])[-1].get("name"),
            seconds=seconds_at_work(entries),
            session=Session(self.log),
        )

    async def unread(self) -> list[tuple[int, Json]]:
        """Return what is new in its inbox, each after how many are read with it."""
        marks = (qi_fields(it).get("letter") for it in reversed(self.log.tree.data))
        read = next((it for it in marks if type(it) is int), 0)
        return [*enumerate(await self.inbox.read(read), read + 1)]

    async def ask_to_stop(self) -> None:
        """In the inbox's header, where no reading of messages can pass it by."""
        await call_store(self.log.store.update(self.inbox.id, {"stop": True}))

    async def is_asked_to_stop(self) -> bool:
        return "stop" in (await read_header(self.log.store, self.inbox.id)).header


async def roster(parent: Log) -> list[Subagent]:
    """Describe every subagent of a session's current branch that is still in the store."""
    links = parent.totals.settings.subagents
    await parent.read_subagents([key for key in links if key not in parent.children])
    await parent.read_subagents()
    found = [(Child(log), link) for key, link in links.items() if (log := parent.children.get(key))]
    return await asyncio.gather(*(child.describe(link) for child, link in found))
