"""A session's side of its subagents: starting them, keeping them going, and hearing from them.

A subagent never writes to its parent. The parent reads each one's log, and the entry that takes
something in also says how far it has read. So nothing is heard or billed twice, or not at all.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import attrs

from qi_core._conversation.tokens import estimate
from qi_core._messages import Prompt, ToolResult
from qi_core._runtime.budget import Meter
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.options import check_prompt
from qi_core._runtime.request import Window
from qi_core._runtime.subagents import messages
from qi_core._runtime.subagents.task import POLL_SECONDS, Job
from qi_core._runtime.terms import Terms
from qi_core._session import entry_format
from qi_core._session.log import Log
from qi_core._session.usage import bill
from qi_core._session_manager.children import Child
from qi_core._util.json import Json, as_text, clean
from qi_core.agents import Assignment, Subagent, SubagentStatus
from qi_core.errors import InvalidInput, QiError
from qi_core.events import AgentMessage

if TYPE_CHECKING:
    from qi_core._runtime.subagents.registry import Owner

_LEAST_CHARS = 400


class Patron(NamedTuple):
    """The turn that subagents work for. Outside one, the host's call stands in for it."""

    window: Window
    feed: Feed
    meter: Meter
    terms: Terms
    resumes: bool
    """Whether those that were interrupted are to go on, and not to report."""


class Family:
    """One for each session in a runtime, however many `Session` objects there are of it."""

    def __init__(self, owner: "Owner", parent: Log) -> None:
        self.owner = owner
        self.limits = owner.engine.limits
        self.parent = parent
        self.jobs: dict[str, Job] = {}
        self.slots = asyncio.Semaphore(self.limits.subagents)
        self.stuck: dict[str, QiError] = {}
        """What keeps some from going on in this turn."""
        self.stirred = asyncio.Event()
        self._patron: Patron | None = None
        self._launched: set[str] = set()
        self._billing = asyncio.Lock()

    @property
    def patron(self) -> Patron:
        assert self._patron, "nothing is done for a family before `enter`"
        return self._patron

    @property
    def is_taken(self) -> bool:
        """Whether its patron holds the parent, so that no other may `enter`."""
        return self._patron is not None and self.parent.held

    def enter(self, patron: Patron) -> None:
        """From now on they use up this turn's budget, and their events go to its reader.

        Nothing else changes the patron or the parent.
        """
        ctx = patron.window.ctx
        self._patron, self.parent, self.stuck, self._launched = patron, ctx.session._log, {}, set()
        for id, job in self.jobs.items():
            self.parent.children[id] = job.child.log
            if job.meter:
                job.meter.wind()
            if not self._link(id):
                job.halt(None)
                ctx.notify(f"Subagent {id} is interrupted, since it is on another branch.")
        for id in self.parent.open_subagents():
            if log := self.parent.children.get(id):
                start = self._link(id).get("billed", 0) if patron.resumes else len(log.tree)
                patron.meter.follow(id, log.tree.data, start)

    async def child(self, id: str) -> Child:
        if isinstance(id, str) and (id in self.jobs or self._link(id)):
            await self.parent.read_subagents([id])
            if log := self.parent.children.get(id):
                return Child(log)
        raise InvalidInput(f"Session {self.parent.id} has no subagent {id!r:.60}. Check the id.")

    async def describe(self, child: Child) -> Subagent:
        return await child.describe(self._link(child.id))

    async def assign(self, given: Assignment, call_id: str | None = None) -> Child:
        """Store a subagent and the link to it, with no more tools than the parent has by now."""
        window, parent = self.patron.window, self.parent
        if window.ctx.assignment:
            raise InvalidInput("A subagent cannot start subagents. Do this work yourself.")
        check_prompt(Prompt(given.prompt), self.limits)
        await self.owner.model_of(given, self.patron)
        known, offered = await window.offer()
        mask = window.ctx.mask
        assignment = attrs.evolve(
            given,
            prompt=mask(given.prompt),
            instructions=given.instructions and mask(given.instructions),
            title=" ".join(mask(clean(given.title or given.prompt))[:80].split()),
            exclude_tools=[*given.exclude_tools, *(it for it in known if it not in offered)],
            read_only=given.read_only or all(it.read_only for it in offered.values()),
            standby=given.standby and call_id is None,
        )
        await parent.save()
        child = await Child.create(parent, assignment, window.only, window.ctx.workspace.root)
        parent.children[child.id] = child.log
        await parent.append(entry_format.link(child.id, **({"call": call_id} if call_id else {})))
        return child

    def launch(
        self, child: Child, *, foreground: bool = False, patron: Patron | None = None
    ) -> Job:
        """Return its job, which is new unless it has one."""
        if not (job := self.jobs.get(child.id)):
            self.parent.children[child.id] = log = child.log
            self.patron.meter.follow(child.id, log.tree.data, len(log.tree))
            self._launched.add(child.id)
            job = self.jobs[child.id] = Job(self, child, patron or self.patron, foreground)
            self.owner.adopt(job)
        return job

    def ended(self, job: Job) -> None:
        del self.jobs[job.child.id]
        if job.error and not job.is_elsewhere:
            self.stuck[job.child.id] = job.error
            if not job.foreground:
                self.patron.window.ctx.notify(f"Subagent {job.child.id} cannot go on. {job.error}")
        self.stirred.set()

    async def conclude(self, child: Child, ending: SubagentStatus) -> None:
        """Have it report now, unless it has ended for good. Another process is asked to."""
        if child.id in self.jobs or not child.report or child.can_wake:
            (job := self.launch(child)).halt(ending)
            await asyncio.wait([job.task])
            if job.is_elsewhere and ending == "stopped":
                await child.ask_to_stop()
            elif job.error and not job.is_elsewhere:
                raise job.error

    async def interrupt(self, id: str) -> None:
        """Abort its work and make no report, so that a resume goes on with it."""
        if job := self.jobs.get(id):
            job.halt(None)
            await asyncio.wait([job.task])

    async def interrupt_all(self) -> None:
        await asyncio.gather(*map(self.interrupt, [*self.jobs]))

    async def attend(self, id: str, ending: SubagentStatus | None = None) -> ToolResult | None:
        """Return a foreground subagent's report, or None while it waits for a decision.

        With an `ending` it does no more work. A cancellation leaves it running: call this again.
        """
        await self.parent.read_subagents([id])
        if not (log := self.parent.children.get(id)):
            return ToolResult("The subagent's session is gone from the store.", error="subagent")
        child = Child(log)
        if ending:
            was_cut = id not in self.jobs and await child.status() == "interrupted"
            await self.conclude(child, "interrupted" if was_cut else ending)
        elif not child.report and (self.patron.terms.approve or not log.waits()):
            job = self.launch(child, foreground=True)
            await asyncio.wait([job.task])
            if job.error:
                raise job.error
        await self._bill(id)
        if not (report := child.report):
            return None
        status = as_text(report.get("status"))
        return ToolResult(
            messages.report(child, report),
            error=None if status == "completed" else "subagent",
            details={"subagent": id, "status": status},
        )

    async def tend(self) -> bool:
        """Start those in the background that can go on, and say whether any is running."""
        await self.parent.read_subagents()
        busy = False
        for child in self._in_background():
            if child.id in self.jobs or child.id in self.stuck:
                continue
            status = await child.status()
            if await self._is_due(child, status):
                await self.launch(child).begun.wait()
            elif status == "interrupted" and not child.report:
                await self.conclude(child, status)
            else:
                busy |= status == "running"
        return busy or any(child.id in self.jobs for child in self._in_background())

    async def _is_due(self, child: Child, status: SubagentStatus) -> bool:
        first = child.id not in self._launched
        if status == "paused":
            return not child.log.waits() or (first and bool(self.patron.terms.approve))
        if not child.report:
            return status == "interrupted" and self.patron.resumes and first
        wakes = status == "completed" or (self.patron.resumes and first)
        return wakes and self.may_wake(child) and bool(await child.unread())

    def may_wake(self, child: Child) -> bool:
        link = self._link(child.id)
        return child.can_wake and not (link.get("dismissed") or link.get("closed"))

    async def receive(self) -> bool:
        """Tend them, copy in their reports and messages, and say whether there were any."""
        if not self.parent.open_subagents():
            return False
        await self.tend()
        return await self._take_in()

    async def listen(self, steered: Callable[[], Awaitable[bool]]) -> bool:
        """Wait for news from them or from the user. Return False once none is running."""
        while True:
            busy = await self.tend()
            if await self._take_in() or await steered():
                return True
            if not busy:
                break
            await self.change()
        for error in self.stuck.values():
            raise error
        return False

    async def settle(self) -> None:
        """Wait until none is running."""
        while await self.tend():
            await self.change()

    async def _take_in(self) -> bool:
        heard = [(child, *it) for child in self._in_background() for it in self.news(child)]
        for child, count, entry in heard:
            await self._hear(child, count, entry, len(heard))
        for id in self.parent.open_subagents():
            if id not in self.parent.children:
                await self.parent.append(entry_format.link(id, closed=True))
                self.patron.window.ctx.notify(f"The session of subagent {id} is gone.")
        return bool(heard)

    def news(self, child: Child) -> list[tuple[int, Json]]:
        """Return what it has said that the parent has not heard, each after how much is then."""
        start = self._link(child.id).get("heard", 0)
        entries = enumerate(child.log.tree.data[start:], start + 1)
        return [
            it
            for it in entries
            if it[1].get("type") in (entry_format.AGENT_MAIL, entry_format.REPORT)
        ]

    @property
    def unsettled(self) -> bool:
        """Whether one in the background has still to report, or to be heard."""
        return any(not it.report or self.news(it) for it in self._in_background())

    async def _hear(self, child: Child, count: int, entry: Json, among: int) -> None:
        is_report = entry["type"] == entry_format.REPORT
        whole = messages.report(child, entry) if is_report else messages.message(entry)
        id = entry_format.new_id()
        shown = self.preview(whole, id, among) if is_report else whole
        is_last = entry is child.report and not self.may_wake(child)
        await self._bill(child.id)
        link = {"id": child.id, "heard": count, **({"closed": True} if is_last else {})}
        message = entry_format.user_message(shown, injected_by=messages.SOURCE, subagent=link)
        await self.parent.append(entry_format.with_full_text({**message, "id": id}, whole, shown))
        event = AgentMessage(
            session_id=self.parent.id,
            sender=as_text(entry.get("sender")) or child.assignment.name or child.id,
            text=as_text(entry.get("text")),
            subagent=child.id,
            status=entry.get("status"),
        )
        self.patron.feed.emit(event)

    def preview(self, report: str, entry_id: str, among: int = 1) -> str:
        """Those that come together share part of the window, or a summary would come first."""
        tool, window = self.patron.window.recall, self.patron.window.profile.window
        room = self.limits.report_chars if tool else self.limits.result_chars
        if tool and window:
            share = len(report) * (window // 8) // (among * max(estimate(report), 1))
            room = min(room, max(share, _LEAST_CHARS))
        return messages.previewed(report, room, tool, entry_id)

    async def bill(self) -> None:
        """Add to the parent's log what they have used since it last did."""
        for id in self.parent.open_subagents():
            await self._bill(id)

    async def _bill(self, id: str) -> None:
        async with self._billing:
            if log := self.parent.children.get(id):
                start, entries = self._link(id).get("billed", 0), log.tree.data
                if used := bill(entries[start:]):
                    await self.parent.append(entry_format.bill(id, len(entries), used))

    async def change(self) -> None:
        """Wait until something has happened here, or may have in another process."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self.stirred.wait()
        self.stirred.clear()

    def _link(self, id: str) -> Json:
        return self.parent.totals.settings.subagents.get(id, {})

    def _in_background(self) -> Iterator[Child]:
        """Yield those that have more to say, and no open call to say it through."""
        if ids := self.parent.open_subagents():
            attended = self.parent.open_step().delegated.values()
            logs = (self.parent.children.get(id) for id in ids if id not in attended)
            yield from map(Child, filter(None, logs))
