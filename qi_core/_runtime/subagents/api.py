"""The `Subagents` that a host gets, and that the tools and hooks of a parent get."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import attrs

from qi_core._runtime.budget import BudgetTracker
from qi_core._runtime.options import overlay_budget
from qi_core._runtime.state import RuntimeState, TurnState
from qi_core._runtime.subagents.messages import PARENT, build_mail
from qi_core._runtime.subagents.supervisor import SubagentRegistry, SubagentSupervisor
from qi_core._runtime.subagents.task import list_undismissed
from qi_core._runtime.turn_start import check_needs_no_context, last_turn
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._session_manager.children import Child
from qi_core._util.aio import uninterrupted
from qi_core.agents import Assignment, Subagent
from qi_core.errors import InvalidInput, LimitExceeded


@attrs.define(eq=False, repr=False)
class SessionSubagents:
    """Implements `Subagents` for one session. That protocol describes the methods."""

    session: Session
    _runtime: RuntimeState
    _registry: SubagentRegistry
    _options: Mapping[str, Any]
    """The caller's `SubagentOptions`."""
    _in_turn: bool = False
    """Whether the caller is part of the session's turn, which already holds the lease."""
    _stand_in: TurnState | None = attrs.field(init=False, default=None)
    """What stands for a turn, when subagents are started outside one."""

    async def start(self, assignment: Assignment) -> Subagent:
        if not isinstance(assignment, Assignment):
            raise InvalidInput('start() takes an Assignment, such as Assignment("Find the bug").')
        async with self._with_lease() as supervisor:
            limit = self._runtime.limits.subagents
            if len(supervisor.tasks) >= limit:
                raise LimitExceeded(
                    f"{limit} subagents are running, which is the limit (Limits.subagents). "
                    "Start this one when another has reported."
                )
            child = await uninterrupted(_create_and_launch(supervisor, assignment))
        return await supervisor.describe(child)

    async def list(self) -> Sequence[Subagent]:
        return await list_undismissed(self.session._log)

    async def send(self, to: str, text: str, *, sender: str | None = None) -> None:
        mail = build_mail(self._runtime, text, sender=sender or PARENT, is_to_self=to == PARENT)
        supervisor = await self._supervisor()
        child = await supervisor.child(to)
        await uninterrupted(supervisor.post(child, mail, lambda: self._origin(supervisor)))

    async def wait(self, id: str) -> Subagent:
        while True:
            supervisor = await self._supervisor()
            subagent = await supervisor.describe(await supervisor.child(id))
            if subagent.status != "running" and id not in supervisor.tasks:
                return subagent
            await supervisor.wait_for_change()

    async def resume(self, id: str) -> None:
        supervisor = await self._supervisor()
        child = await supervisor.child(id)
        if child.report:
            raise InvalidInput(f"The subagent {id} has reported, so there is nothing to resume.")
        if id in supervisor.parent.open_step().delegated.values():
            raise InvalidInput(f"The subagent {id} is in the foreground. Resume its parent.")
        if child.has_started and not supervisor.is_in_turn and "context" not in self._options:
            check_needs_no_context(last_turn(child.log))
        await supervisor.launch(child, origin=self._origin(supervisor)).begun.wait()

    async def stop(self, id: str) -> Subagent:
        supervisor = await self._supervisor()
        child = await supervisor.child(id)
        await supervisor.end(child, "stopped")
        return await supervisor.describe(child)

    async def dismiss(self, id: str) -> None:
        async with self._with_lease() as supervisor:
            child = await supervisor.child(id)
            if not child.report or id in supervisor.tasks:
                await supervisor.end(child, "stopped")
            await supervisor.record_usage()
            marks = {"dismissed": True}
            if child.report and not supervisor.unread_messages(child):
                marks["closed"] = True
            await supervisor.parent.append(entry_format.subagent_link(id, **marks))

    @asynccontextmanager
    async def _with_lease(self) -> AsyncIterator[SubagentSupervisor]:
        if self._in_turn:
            yield await self._supervisor()
        else:
            async with self.session._log.hold():
                yield await self._supervisor(has_lease=True)

    async def _supervisor(self, *, has_lease: bool = False) -> SubagentSupervisor:
        """Return the supervisor, up to date. Outside a turn, it gets this object's options."""
        log = self.session._log
        supervisor = self._registry.supervisor(log)
        await log.catch_up()
        log.check_not_trashed()
        if not self._stand_in and (has_lease or not supervisor.is_in_turn):
            self._stand_in = await self._make_stand_in()
        # Checked only now, because a turn may have begun during any of the waits above.
        keeps_budget = bool(supervisor.tasks) and not self._options.get("budget")
        if self._stand_in and (has_lease or not (supervisor.is_in_turn or keeps_budget)):
            budget = supervisor.turn.budget if keeps_budget else self._stand_in.budget
            supervisor.attach(attrs.evolve(self._stand_in, budget=budget))
        else:
            await supervisor.parent.catch_up()
        return supervisor

    async def _make_stand_in(self) -> TurnState:
        runtime, session, options = self._runtime, self.session, self._options
        subagents = SessionSubagents(session, runtime, self._registry, options)
        turn = await runtime.state_without_lease(session, options, subagents)
        turn.events.observe(turn.ctx)
        model_given = runtime.models.describe_given(options.get("model"), session)
        turn.settings = attrs.evolve(turn.settings, model_given=model_given)
        turn.budget = BudgetTracker(overlay_budget(runtime.budget, turn.settings.budget))
        return turn

    def _origin(self, supervisor: SubagentSupervisor) -> TurnState | None:
        """Return whose workspace, context and callback a subagent gets. None means the turn's."""
        return None if supervisor.is_in_turn else self._stand_in


async def _create_and_launch(supervisor: SubagentSupervisor, assignment: Assignment) -> Child:
    child = await supervisor.create(assignment)
    await supervisor.launch(child).begun.wait()
    return child
