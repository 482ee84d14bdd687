"""The `Subagents` that a tool, a hook or a host gets."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from qi_core._runtime.options import SubagentOptions
from qi_core._runtime.subagents.supervisor import Family, Patron
from qi_core._runtime.subagents.task import Job
from qi_core._runtime.turn_start import check_context, last_turn
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._session_manager.children import Child, roster
from qi_core._util.aio import uninterrupted
from qi_core._util.json import clean
from qi_core.agents import Assignment, Subagent
from qi_core.errors import InvalidInput, LimitExceeded

if TYPE_CHECKING:
    from qi_core._runtime.subagents.registry import Owner

_PARENT = "parent"


class Handle:
    """`in_turn`: the caller is part of the session's turn. `job`: it is that subagent."""

    def __init__(
        self,
        owner: "Owner",
        session: Session,
        options: SubagentOptions,
        *,
        in_turn: bool = False,
        job: Job | None = None,
    ) -> None:
        self._owner = owner
        self._session = session
        self._options = options
        self._in_turn = in_turn
        self._job = job
        self._patron: Patron | None = None

    @property
    def session(self) -> Session:
        return Session(self._job.family.parent) if self._job else self._session

    async def start(self, assignment: Assignment) -> Subagent:
        if not isinstance(assignment, Assignment):
            raise InvalidInput('start() takes an Assignment, such as Assignment("Find the bug").')
        async with self._holding("start") as family:
            if len(family.jobs) >= (most := self._owner.engine.limits.subagents):
                raise LimitExceeded(
                    f"{most} subagents are running, which is the limit (Limits.subagents). "
                    "Start this one when another has reported."
                )
            child = await uninterrupted(self._begin(family, assignment))
        return await family.describe(child)

    async def _begin(self, family: Family, assignment: Assignment) -> Child:
        child = await family.assign(assignment)
        await family.launch(child).begun.wait()
        return child

    async def list(self) -> Sequence[Subagent]:
        await (parent := self.session._log).catch_up()
        return [it for it in await roster(parent) if not it.dismissed]

    async def send(self, to: str, text: str, *, sender: str | None = None) -> None:
        if not (isinstance(text, str) and text.strip()):
            raise InvalidInput("The message is empty. Give it some text.")
        if len(text) > (most := self._owner.engine.limits.message_chars):
            raise LimitExceeded(
                f"The message has {len(text):,} characters, past the limit of {most:,} "
                "(Limits.message_chars). Shorten it, or put the text in a file and name that."
            )
        own = self._job and self._job.child
        if to == (own.id if own else _PARENT):
            raise InvalidInput("A message cannot go to its own sender. Name another recipient.")
        name = sender or (own.assignment.name or own.id if own else _PARENT)
        text = self._owner.engine.agent.hooks.mask(clean(text))
        letter = {"type": entry_format.AGENT_MAIL, "sender": clean(name), "text": text}
        family = await self._family()
        if own and to == _PARENT:
            await own.log.append(letter)
            family.stirred.set()
        else:
            await uninterrupted(self._post(family, await family.child(to), letter))

    async def wait(self, id: str) -> Subagent:
        self._refuse_subagent("wait for")
        while True:
            family = await self._family()
            found = await family.describe(await family.child(id))
            if found.status != "running" and id not in family.jobs:
                return found
            await family.change()

    async def resume(self, id: str) -> None:
        self._refuse_subagent("resume")
        family = await self._family()
        if (child := await family.child(id)).report:
            raise InvalidInput(f"The subagent {id} has reported, so there is nothing to resume.")
        if id in family.parent.open_step().delegated.values():
            raise InvalidInput(f"The subagent {id} is in the foreground. Resume its parent.")
        if child.has_begun and not family.is_taken and "context" not in self._options:
            check_context(last_turn(child.log))
        await self._launch(family, child)

    async def stop(self, id: str) -> Subagent:
        self._refuse_subagent("stop")
        family = await self._family()
        await family.conclude(child := await family.child(id), "stopped")
        return await family.describe(child)

    async def dismiss(self, id: str) -> None:
        async with self._holding("dismiss") as family:
            if not (child := await family.child(id)).report or id in family.jobs:
                await family.conclude(child, "stopped")
            await family.bill()
            closed = bool(child.report) and not family.news(child)
            marks = {"closed": True} if closed else {}
            await family.parent.append(entry_format.link(id, dismissed=True, **marks))

    def _refuse_subagent(self, verb: str) -> None:
        if self._job:
            raise InvalidInput(f"A subagent cannot {verb} subagents. Leave that to its parent.")

    @asynccontextmanager
    async def _holding(self, verb: str) -> AsyncIterator[Family]:
        self._refuse_subagent(verb)
        if self._in_turn:
            yield await self._family()
        else:
            async with self._session._log.hold():
                yield await self._family(holds=True)

    async def _family(self, *, holds: bool = False) -> Family:
        """Return it up to date. If no turn has it, this handle's options take a turn's place."""
        if self._job:
            await self._job.family.parent.catch_up()
            return self._job.family
        family, log = self._owner.family(self._session), self._session._log
        await log.catch_up()
        log.check_not_trashed()
        if holds or not family.is_taken:
            self._patron = self._patron or await self._owner.patron(self._session, self._options)
        # Only after the last wait, in which a turn may have begun.
        keeps_budget = bool(family.jobs) and not self._options.get("budget")
        if self._patron and (holds or not (family.is_taken or keeps_budget)):
            meter = family.patron.meter if keeps_budget else self._patron.meter
            family.enter(self._patron._replace(meter=meter))
        else:
            await family.parent.catch_up()
        return family

    async def _launch(self, family: Family, child: Child) -> None:
        """It gets the workspace, context and callback of whoever sets it to work."""
        own = self._job.patron if self._job else None if family.is_taken else self._patron
        await family.launch(child, patron=own).begun.wait()

    async def _post(self, family: Family, child: Child, letter: dict[str, str]) -> None:
        if not family.may_wake(child):
            why = "has ended for good" if child.assignment.standby else "takes no messages"
            name = child.assignment.name or child.id
            raise InvalidInput(f"The subagent {name} {why}. Start another.")
        await child.inbox.post(letter)
        await child.log.catch_up()
        if job := family.jobs.get(child.id):
            job.poked = True
        elif child.report or await child.status() == "interrupted":
            await self._launch(family, child)
