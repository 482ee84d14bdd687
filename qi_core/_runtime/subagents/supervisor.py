"""The parent's side of subagents: starting them, keeping them running, and reading what they send.

A subagent never writes to its parent. The parent reads each subagent's log, and the entry that
copies something in also records how far the parent has read. So every message is received, and
all usage is counted, exactly once.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import cast

import attrs

from qi_core._conversation.history import estimate_tokens
from qi_core._limits import Limits
from qi_core._messages import Prompt, ToolResult
from qi_core._runtime.options import check_prompt
from qi_core._runtime.state import TurnState
from qi_core._runtime.subagents.messages import format_mail, format_report, shorten_report
from qi_core._runtime.subagents.task import POLL_SECONDS, SubagentTask, model_for
from qi_core._session import entry_format
from qi_core._session.log import Log
from qi_core._session.usage import usage_for_parent
from qi_core._session.views import AgentMail, Report, SubagentLink, read_entry
from qi_core._session_manager.children import Child
from qi_core._util.aio import uninterrupted
from qi_core._util.text_and_json import Json, valid_unicode
from qi_core.agents import Assignment, Subagent, SubagentStatus
from qi_core.errors import InvalidInput, QiError
from qi_core.events import AgentMessage

_MIN_PREVIEW_CHARS = 400
_NO_LINK = SubagentLink({})


class SubagentRegistry:
    """Owns a runtime's subagent tasks, which outlast their turns and end with the runtime."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._supervisors = weakref.WeakValueDictionary[tuple[object, ...], SubagentSupervisor]()
        self._tasks: set[SubagentTask] = set()
        self._is_closed = False

    def supervisor(self, log: Log) -> "SubagentSupervisor":
        """Return a session's supervisor, which is the same for all its `Session` objects."""
        key = id(log.store), log.id, log.nonce, asyncio.get_running_loop()
        supervisor = self._supervisors.get(key)
        if supervisor is None:
            supervisor = self._supervisors[key] = SubagentSupervisor(log, self._limits, self._own)
        return supervisor

    def _own(self, task: SubagentTask) -> None:
        self._tasks.add(task)
        task.task.add_done_callback(lambda _: self._tasks.discard(task))
        if self._is_closed:
            task.halt(None)

    async def close(self) -> None:
        """Interrupt every subagent without a report, so that a resume can continue it."""
        self._is_closed = True
        # A forked child also has its parent's tasks, whose loop does not run here.
        loop = asyncio.get_running_loop()
        self._tasks = {task for task in self._tasks if task.task.get_loop() is loop}
        while running := [task for task in self._tasks if not task.task.done()]:
            for task in running:
                task.halt(None)
            await uninterrupted(asyncio.wait([task.task for task in running]))


class ParentPeers:
    """The `Peers` of a turn that is not a subagent's."""

    parent = None

    def __init__(self, supervisor: "SubagentSupervisor", log: Log) -> None:
        self.delegation = self._supervisor = supervisor
        self._log = log

    def join(self, turn: TurnState) -> None:
        self._supervisor.attach(turn)

    async def receive(self) -> bool:
        return bool(self._log.open_subagents()) and await self._supervisor.collect_messages()

    async def wait(self, send_steering: Callable[[], Awaitable[bool]]) -> bool:
        supervisor = self._supervisor
        if not supervisor.turn.settings.wait_for_subagents:
            return False
        while True:
            is_any_running = await supervisor.start_runnable()
            if await supervisor.copy_messages() or await send_steering():
                return True
            if not is_any_running:
                break
            await supervisor.wait_for_change()
        for error in supervisor.failures.values():
            raise error
        return False

    def wake(self) -> None:
        self._supervisor.changed.set()

    async def resume(self) -> bool:
        return await self._supervisor.start_runnable() or self._supervisor.expects_messages()

    async def settle(self) -> None:
        while await self._supervisor.start_runnable():
            await self._supervisor.wait_for_change()

    async def record_usage(self) -> None:
        if self._supervisor.parent is self._log:  # or this run never got as far as `join`
            await self._supervisor.record_usage()


class SubagentSupervisor:
    """Looks after the subagents of one session, in one runtime."""

    def __init__(self, parent: Log, limits: Limits, own: Callable[[SubagentTask], None]) -> None:
        self.parent = parent
        self.tasks: dict[str, SubagentTask] = {}
        """The subagents that are running in this process, by id."""
        self.slots = asyncio.Semaphore(limits.subagents)
        self.failures: dict[str, QiError] = {}
        """The errors that keep subagents from running in this turn."""
        self.changed = asyncio.Event()
        self._limits = limits
        self._own = own
        self._turn: TurnState | None = None
        self._launched_this_turn: set[str] = set()
        self._usage_lock = asyncio.Lock()

    @property
    def turn(self) -> TurnState:
        """The turn that the subagents work for. Outside a turn, a host's call stands in for it."""
        assert self._turn, "attach comes first"
        return self._turn

    @property
    def is_in_turn(self) -> bool:
        """Whether that turn holds the parent's lease, so that no other turn may attach."""
        return self._turn is not None and self.parent.has_lease

    def attach(self, turn: TurnState) -> None:
        """Make the subagents use up this turn's budget, and send their events to its reader."""
        self._turn, self.parent = turn, turn.log
        self.failures, self._launched_this_turn = {}, set()
        for id, task in self.tasks.items():
            self.parent.children[id] = task.child.log
            if task.budget:
                task.budget.reschedule()
            if self._link(id) is _NO_LINK:
                task.halt(None)
                turn.notify(f"Subagent {id} is interrupted, since it is on another branch.")
        for id in self.parent.open_subagents():
            if log := self.parent.children.get(id):
                start = self._link(id).billed if turn.is_resumed else len(log.tree)
                turn.budget.follow(id, log.tree.data, start)

    async def child(self, id: str) -> Child:
        """Return a subagent with its log up to date, or raise InvalidInput."""
        if isinstance(id, str) and (id in self.tasks or self._link(id) is not _NO_LINK):
            await self.parent.read_subagents([id])
            if log := self.parent.children.get(id):
                return Child(log)
        raise InvalidInput(f"Session {self.parent.id} has no subagent {id!r:.60}. Check the id.")

    async def describe(self, child: Child) -> Subagent:
        return await child.describe(self._link(child.id))

    # Starting and stopping

    async def create(self, assignment: Assignment, call_id: str | None = None) -> Child:
        """Store a subagent and the link to it. It gets no more tools than the parent has now."""
        turn, parent, mask = self.turn, self.parent, self.turn.mask
        check_prompt(Prompt(assignment.prompt), self._limits)
        await model_for(assignment, turn)
        known, offered, _ = await turn.offer_tools()
        withheld = [name for name in known if name not in offered]
        assignment = attrs.evolve(
            assignment,
            prompt=mask(assignment.prompt),
            instructions=assignment.instructions and mask(assignment.instructions),
            title=" ".join(mask(valid_unicode(assignment.title or assignment.prompt))[:80].split()),
            exclude_tools=[*assignment.exclude_tools, *withheld],
            read_only=assignment.read_only or all(tool.read_only for tool in offered.values()),
            standby=assignment.standby and call_id is None,
        )
        await parent.save()
        root = turn.ctx.workspace.root
        child = await Child.create(parent, assignment, turn.settings.prompt_tools, root)
        parent.children[child.id] = child.log
        marks = {"call": call_id} if call_id else {}
        await parent.append(entry_format.subagent_link(child.id, **marks))
        return child

    def launch(
        self, child: Child, *, foreground: bool = False, origin: TurnState | None = None
    ) -> SubagentTask:
        """Return a subagent's task, which is started unless it is running."""
        if child.id not in self.tasks:
            self.parent.children[child.id] = log = child.log
            self.turn.budget.follow(child.id, log.tree.data, len(log.tree))
            self._launched_this_turn.add(child.id)
            task = SubagentTask(self, child, origin or self.turn, foreground=foreground)
            self.tasks[child.id] = task
            self._own(task)
        return self.tasks[child.id]

    def task_ended(self, task: SubagentTask) -> None:
        id = task.child.id
        del self.tasks[id]
        if task.error and not task.runs_elsewhere:
            self.failures[id] = task.error
            if not task.foreground:
                self.turn.notify(f"Subagent {id} cannot continue. {task.error}")
        self.changed.set()

    async def end(self, child: Child, ending: SubagentStatus) -> None:
        """Make a subagent report now, unless it has ended for good."""
        if child.id in self.tasks or not child.report or child.can_wake:
            task = self.launch(child)
            task.halt(ending)
            await asyncio.wait([task.task])
            if task.runs_elsewhere and ending == "stopped":
                await child.inbox.request_stop()
            elif task.error and not task.runs_elsewhere:
                raise task.error

    async def interrupt(self, id: str) -> None:
        if task := self.tasks.get(id):
            task.halt(None)
            await asyncio.wait([task.task])

    async def interrupt_all(self) -> None:
        await asyncio.gather(*map(self.interrupt, [*self.tasks]))

    # Foreground subagents, for the gate. `Delegation` describes these methods.

    async def create_for_call(self, assignment: Assignment, call_id: str) -> str:
        return (await self.create(assignment, call_id)).id

    async def result_of(self, id: str, ending: SubagentStatus | None = None) -> ToolResult | None:
        await self.parent.read_subagents([id])
        if not (log := self.parent.children.get(id)):
            return ToolResult("The subagent's session is gone from the store.", error="subagent")
        child = Child(log)
        if ending:
            has_crashed = id not in self.tasks and await child.status() == "interrupted"
            await self.end(child, "interrupted" if has_crashed else ending)
        elif not child.report and (self.turn.settings.approve or not log.waits_for_host()):
            task = self.launch(child, foreground=True)
            await asyncio.wait([task.task])
            if task.error:
                raise task.error
        await self._record_usage_of(id)
        if not (report := child.report):
            return None
        return ToolResult(
            format_report(child, report),
            error=None if report.status == "completed" else "subagent",
            details={"subagent": id, "status": report.status},
        )

    def preview(self, report: str, entry_id: str, among: int = 1) -> str:
        recall_tool, window = self.turn.runtime.toolset.recall_name, self.turn.profile.window
        limit = self._limits.report_chars if recall_tool else self._limits.result_chars
        if recall_tool and window:
            # Reports that arrive together share an eighth of the window, or they force a summary.
            share = len(report) * (window // 8) // (among * max(estimate_tokens(report), 1))
            limit = min(limit, max(share, _MIN_PREVIEW_CHARS))
        return shorten_report(report, limit, recall_tool, entry_id)

    # Background subagents

    async def start_runnable(self) -> bool:
        """Start the background subagents that can run. Return whether any is running anywhere."""
        await self.parent.read_subagents()
        runs_elsewhere = False
        for child in self._in_background():
            if child.id in self.tasks or child.id in self.failures:
                continue
            status = await child.status()
            if await self._is_runnable(child, status):
                await self.launch(child).begun.wait()
            elif status == "interrupted" and not child.report:
                await self.end(child, status)
            elif status == "running":
                runs_elsewhere = True
        return runs_elsewhere or any(child.id in self.tasks for child in self._in_background())

    async def _is_runnable(self, child: Child, status: SubagentStatus) -> bool:
        # A callback or a resume gets one try in a turn, so that a failure cannot loop.
        is_first_try = child.id not in self._launched_this_turn
        if status == "paused":
            may_be_approved = is_first_try and bool(self.turn.settings.approve)
            return may_be_approved or not child.log.waits_for_host()
        is_resumed = is_first_try and self.turn.is_resumed
        if not child.report:
            return status == "interrupted" and is_resumed
        if (status == "completed" or is_resumed) and self._may_wake(child):
            return bool(await child.unread_mail())
        return False

    async def wait_for_change(self) -> None:
        """Wait until something has happened here, or may have happened in another process."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self.changed.wait()
        self.changed.clear()

    def _in_background(self) -> Iterator[Child]:
        """Yield the subagents that may still send something, and that no open call waits for."""
        if ids := self.parent.open_subagents():
            foreground = self.parent.open_step().delegated.values()
            for id in ids:
                if id not in foreground and id in self.parent.children:
                    yield Child(self.parent.children[id])

    # Messages

    async def post(self, child: Child, mail: Json, origin: Callable[[], TurnState | None]) -> None:
        """Put a message in a subagent's inbox, and wake the subagent if it is idle.

        `origin` returns the turn whose workspace, context and callback a woken subagent gets.
        """
        if not self._may_wake(child):
            why = "has ended for good" if child.assignment.standby else "takes no messages"
            name = child.assignment.name or child.id
            raise InvalidInput(f"The subagent {name} {why}. Start another.")
        await child.inbox.post(mail)
        await child.log.catch_up()
        if task := self.tasks.get(child.id):
            task.has_new_mail = True
        elif child.report or await child.status() == "interrupted":
            await self.launch(child, origin=origin()).begun.wait()

    async def collect_messages(self) -> bool:
        """Start the runnable subagents, and then do as `copy_messages` does."""
        await self.start_runnable()
        return await self.copy_messages()

    async def copy_messages(self) -> bool:
        """Append new reports and messages to the parent. Return whether there were any."""
        unread = [
            (child, count, message)
            for child in self._in_background()
            for count, message in self.unread_messages(child)
        ]
        for child, count, message in unread:
            await self._copy_message(child, count, message, among=len(unread))
        for id in self.parent.open_subagents():
            if id not in self.parent.children:
                await self.parent.append(entry_format.subagent_link(id, closed=True))
                self.turn.notify(f"The session of subagent {id} is gone.")
        return bool(unread)

    def unread_messages(self, child: Child) -> list[tuple[int, AgentMail | Report]]:
        """Return what the parent has not read, each with the count of entries up to it."""
        start = self._link(child.id)._received
        entries = enumerate(map(read_entry, child.log.tree.data[start:]), start + 1)
        return [(count, view) for count, view in entries if isinstance(view, AgentMail | Report)]

    def expects_messages(self) -> bool:
        """Return whether a background subagent has yet to report, or has unread messages."""
        children = self._in_background()
        return any(not child.report or self.unread_messages(child) for child in children)

    async def _copy_message(
        self, child: Child, count: int, message: AgentMail | Report, among: int
    ) -> None:
        entry_id = entry_format.new_id()
        sender, status, is_last = child.assignment.name or child.id, None, False
        if isinstance(message, Report):
            full_text = format_report(child, message)
            shown_text = self.preview(full_text, entry_id, among)
            status = cast(SubagentStatus, message.status)
            is_last = child.report_count == count and not self._may_wake(child)
        else:
            full_text = shown_text = format_mail(message)
            sender = message.sender or sender
        await self._record_usage_of(child.id)
        entry = entry_format.mail_for_parent(shown_text, child.id, count, closed=is_last)
        entry = entry_format.with_full_text({**entry, "id": entry_id}, full_text, shown_text)
        await self.parent.append(entry)
        self.turn.events.emit(
            AgentMessage(
                session_id=self.parent.id,
                sender=sender,
                text=message.text,
                subagent=child.id,
                status=status,
            )
        )

    def _may_wake(self, child: Child) -> bool:
        link = self._link(child.id)
        return child.can_wake and not (link.dismissed or link.closed)

    # Usage

    async def record_usage(self) -> None:
        """Add to the parent's log what the subagents have used since the last such record."""
        for id in self.parent.open_subagents():
            await self._record_usage_of(id)

    async def _record_usage_of(self, id: str) -> None:
        async with self._usage_lock:
            if log := self.parent.children.get(id):
                entries = log.tree.data
                if used := usage_for_parent(entries[self._link(id).billed :]):
                    await self.parent.append(entry_format.subagent_usage(id, len(entries), used))

    def _link(self, id: str) -> SubagentLink:
        return self.parent.totals.settings.subagents.get(id, _NO_LINK)
