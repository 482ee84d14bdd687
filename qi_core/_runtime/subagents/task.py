"""The task that holds one subagent's session, and works on it until it reports or pauses."""

import asyncio
from typing import TYPE_CHECKING, NamedTuple

from qi_core._hooks.specs import Stop
from qi_core._messages import Prompt
from qi_core._protocols import Workspace
from qi_core._runtime.budget import Meter
from qi_core._runtime.event_bus import Feed, Relay
from qi_core._runtime.subagents import messages
from qi_core._runtime.turn_start import CannotResume
from qi_core._session import entry_format
from qi_core._session.pending import stop_in
from qi_core._session_manager.children import Child
from qi_core._util.aio import describe
from qi_core._util.json import as_text
from qi_core.agents import SubagentStatus
from qi_core.errors import ConfigError, HookError, QiError, SessionBusy, StoreError, WorkspaceError
from qi_core.events import AgentMessage

if TYPE_CHECKING:
    from qi_core._runtime.subagents.supervisor import Family, Patron

POLL_SECONDS = 1
"""How soon what another process has done is noticed."""

_LEASE_SECONDS = 1
"""Long enough to outlast one who takes the lease only to see whether it is free."""

_CAUSES = {
    "stopped": "It was stopped before it had finished.",
    "interrupted": "It was interrupted before it had finished, by a crash or a shutdown.",
}


class _Outcome(NamedTuple):
    status: SubagentStatus
    text: str


class Job:
    """It has the lease from start to end, so that any process can tell that it is alive."""

    def __init__(self, family: "Family", child: Child, patron: "Patron", foreground: bool) -> None:
        self.family = family
        self.child = child
        self.foreground = foreground
        self.patron = patron
        """The turn that it takes its workspace, context and model from."""
        self.relay = Relay(child.id, child.assignment.title, lambda: family.patron.feed)
        self.error: QiError | None = None
        """What kept it from going on, and from reporting. With SessionBusy, another has it."""
        self.begun = asyncio.Event()
        self.poked = False
        """Whether a message has come since it last looked."""
        self.meter: Meter | None = None
        """That of its turn."""
        self._halted = False
        self._ending: SubagentStatus | None = None
        self._working: asyncio.Task[_Outcome | None] | None = None
        self.task = asyncio.create_task(self._own(), name=f"qi subagent {child.id}")

    def above(self) -> Meter:
        """Return the meter of the parent's latest turn, whose budget binds it."""
        return self.family.patron.meter

    @property
    def call_id(self) -> str | None:
        """The parent's call that waits for it."""
        waiting = self.family.parent.open_step().delegated.items()
        return next((call for call, child in waiting if child == self.child.id), None)

    def halt(self, ending: SubagentStatus | None) -> None:
        """Abort the work, and report it so. With None, make no report, as in a crash."""
        self._ending = ending if ending == "stopped" else self._ending or ending
        if not self._halted and self._working:
            self._working.cancel()
        self._halted = True

    async def receive(self, feed: Feed | None = None) -> bool:
        """Copy in the messages that have come, and say whether there were any."""
        if not self.child.assignment.standby:
            return False
        log, letters = self.child.log, await self.child.unread()
        for count, letter in letters:
            text, sender = messages.message(letter), as_text(letter.get("sender"))
            await log.append(
                entry_format.user_message(text, injected_by=messages.SOURCE, letter=count)
            )
            event = AgentMessage(session_id=log.id, sender=sender, text=as_text(letter["text"]))
            (feed.emit if feed else self.relay.put)(event)
        return bool(letters)

    async def _own(self) -> None:
        try:
            while True:
                self.poked = False
                async with self.child.log.hold(patience=_LEASE_SECONDS):
                    await self._round()
                # Only now: a sender in another process who found the lease held relies on this.
                if not await self._is_woken():
                    return
        except QiError as error:
            self.error = error
        finally:
            self.begun.set()
            self.family.ended(self)

    async def _is_woken(self) -> bool:
        """Whether a message or a stop has come too late for the last round."""
        child = self.child
        if (report := child.report) and not child.can_wake:
            return False
        # After a failure, a message that it had no time to read must not start it for ever.
        has_mail = report and report["status"] == "completed" and await child.unread()
        await self._look_for_stop()
        if self._halted:
            return self._ending == "stopped" or bool(self._ending and not report)
        return bool(report and (has_mail or self.poked))

    async def _round(self) -> None:
        child = self.child
        await self._look_for_stop()
        if child.report and not await self._has_more_to_do():
            return
        self.begun.set()
        outcome = None
        if not self._halted:
            self._working = working = asyncio.create_task(self._work(), name=self.task.get_name())
            try:
                while not (await asyncio.wait([working], timeout=POLL_SECONDS))[0]:
                    await self._look_for_stop()
            finally:
                if not working.done():
                    self.halt(None)
                    await asyncio.wait([working])
            outcome = None if working.cancelled() else working.result()
        if not outcome and self._ending:
            outcome = self._cut_short(self._ending, _CAUSES[self._ending])
        if outcome:
            await self._report(outcome)

    async def _has_more_to_do(self) -> bool:
        """One that is idle has a message to answer, or a stop to report."""
        if not self.child.can_wake:
            return False
        return self._ending == "stopped" if self._halted else await self.receive()

    async def _look_for_stop(self) -> None:
        if await self.child.is_asked_to_stop():
            self.halt("stopped")

    async def _work(self) -> _Outcome | None:
        """Return None for a pause."""
        child, owner = self.child, self.family.owner
        if (reason := stop_in(child.log.tree.data)) is not None:  # a crash came before its report
            return self._cut_short("blocked", reason)
        prompt = None if child.has_begun else Prompt(child.assignment.prompt, tools=child.within)
        here = self.patron.window.ctx.workspace.root
        moved = child.root not in (None, here) and not self.patron.terms.workspace_chosen
        if moved and child.assignment.isolation:
            raise ConfigError(
                f"The subagent {child.id} has a workspace of its own under {child.root}. Go on "
                f"from that folder, or choose {here} with workspace=."
            )
        try:
            async with self.family.slots:
                if isinstance(workspace := await self._place(), Stop):
                    return _Outcome("blocked", workspace.reason)
                result = await owner.run(self, prompt, workspace)
        except StoreError:
            raise
        except Exception as error:
            is_held = isinstance(error, ConfigError) and child.log.open_step().held()
            if is_held or isinstance(error, CannotResume):
                raise  # the host has forgotten something, and every decision is kept
            cause = error.__cause__ if isinstance(error.__cause__, WorkspaceError) else error
            why = str(cause) if isinstance(cause, QiError) else describe(cause)
            return self._cut_short("failed", f"It failed: {why}")
        match result.status:
            case "completed":
                return _Outcome("completed", result.text.strip() or "(It gave no answer.)")
            case "limit" if result.usage.steps >= (steps := child.assignment.steps):
                return self._cut_short("limit", f"It has used up its {steps:,} steps (maxTurns).")
            case "limit" | "blocked":
                return self._cut_short(result.status, " ".join(result.notices[-1:]))
        return None

    async def _place(self) -> Workspace | Stop:
        """Return the workspace that the plugins give it."""
        workspace: Workspace | None = None
        async with self.family.owner.context(self) as ctx:
            for hook in self.patron.window.agent.hooks["qi_subagent_start"]:
                answer = await hook(workspace=workspace or ctx.workspace, ctx=ctx)
                if isinstance(answer, Stop):
                    return answer
                workspace = answer or workspace
        if (wanted := self.child.assignment.isolation) and workspace is None:
            raise ConfigError(f"No plugin provides the isolation {wanted!r}. Add subagents().")
        return workspace or ctx.workspace

    def _cut_short(self, status: SubagentStatus, why: str) -> _Outcome:
        entries = reversed(self.child.log.tree.data)
        replies = (it for it in entries if "usage" in entry_format.qi_fields(it))
        texts = (
            as_text(it.get("content"))
            for it in replies
            if not entry_format.qi_fields(it).get("empty")
        )
        last = next(filter(str.strip, texts), "")
        return _Outcome(status, f"{why}\n\nIt had last said: {last}" if last else why)

    async def _report(self, outcome: _Outcome) -> None:
        """Every hook is called, whatever the others do, since one may have to clean up."""
        status, text = outcome
        if status in ("stopped", "blocked", "limit") and (unread := await self.child.unread()):
            text += f"\n\nMessages that it never read: {len(unread)}."
        async with self.family.owner.context(self) as ctx:
            for hook in self.patron.window.agent.hooks["qi_subagent_stop"]:
                try:
                    answer = await hook(report=text, status=status, ctx=ctx)
                except HookError as error:
                    answer = Stop(f"Its report is withheld. {error}")
                if isinstance(answer, Stop):
                    status, text = "blocked", answer.reason
                else:
                    text = answer or text
            report = {"type": entry_format.REPORT, "status": status, "text": ctx.mask(text)}
            await self.child.log.append(report)

    @property
    def is_elsewhere(self) -> bool:
        return isinstance(self.error, SessionBusy)
