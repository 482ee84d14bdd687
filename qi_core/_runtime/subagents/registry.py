"""What a runtime keeps of subagents, and how it runs their turns."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from qi_core._context import Context
from qi_core._limits import Budget
from qi_core._messages import Prompt
from qi_core._protocols import Model, Workspace
from qi_core._runtime.budget import Meter
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.model_choice import NoModel
from qi_core._runtime.options import SubagentOptions, TurnOptions
from qi_core._runtime.run import Result, Run
from qi_core._runtime.subagents.api import Handle
from qi_core._runtime.subagents.supervisor import Family, Patron
from qi_core._runtime.subagents.task import Job
from qi_core._runtime.terms import overlay
from qi_core._runtime.turn_start import confinement
from qi_core._session.entry_format import qi_fields
from qi_core._session.session import Session
from qi_core._util.aio import uninterrupted
from qi_core._util.json import as_text
from qi_core.agents import Assignment

if TYPE_CHECKING:
    from qi_core._runtime.state import Engine


class Owner:
    """Owns the jobs, so that they outlast the turns that began them, and end with the runtime."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._families = weakref.WeakValueDictionary[tuple[object, ...], Family]()
        self._jobs: set[Job] = set()
        self._closed = False

    def family(self, session: Session) -> Family:
        nonce = as_text(qi_fields(session._log.header).get("nonce"))
        key = id(session.store), session.id, nonce, asyncio.get_running_loop()
        return self._families.get(key) or self._families.setdefault(key, Family(self, session._log))

    async def patron(self, session: Session, options: SubagentOptions) -> Patron:
        """Return what stands for a turn, for subagents that are set to work outside one."""
        (feed := Feed(())).reader.close()
        window = await self.engine.window_apart(session, feed, options, options.get("model"))
        feed.observe(window.ctx)
        given = window.agent.models.describe_given(options.get("model"), session)
        terms = attrs.evolve(self.engine.terms(options), model_given=given)
        meter = Meter(overlay(window.agent.budget, terms.budget), (), (), 0)
        return Patron(window, feed, meter, terms, resumes=False)

    async def model_of(self, assignment: Assignment, patron: Patron) -> Model:
        """Raises ConfigError if it cannot be used."""
        is_private = self.engine.agent.models.is_bound_to_object(patron.window.ctx.session)
        if assignment.model and not (patron.terms.model_fixed or is_private):
            return await self.engine.agent.models.switch(assignment.model)
        if isinstance(model := patron.window.ctx.model, NoModel):
            raise model.error
        return model

    def adopt(self, job: Job) -> None:
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.discard(job))
        if self._closed:
            job.halt(None)

    @asynccontextmanager
    async def context(self, job: Job) -> AsyncIterator[Context]:
        """Give what the hooks get that are called around a subagent's runs."""
        session, feed = Session(job.child.log), Feed(self.engine.agent.hooks["qi_event"], job.relay)
        ctx = attrs.evolve(
            job.patron.window.ctx,
            session=session,
            assignment=job.child.assignment,
            subagents=Handle(self, session, {}, job=job),
            emit=feed.emit,
        )
        async with feed.observing(ctx):
            yield ctx

    async def run(self, job: Job, prompt: Prompt | None, workspace: Workspace) -> Result[Any]:
        """Run a subagent's turn, or with None the rest of it. Its job holds the session."""
        engine, assignment, patron = self.engine, job.child.assignment, job.patron
        above, model = patron.window.ctx, await self.model_of(assignment, patron)
        options = TurnOptions(model=model, workspace=workspace, context=above.context)
        options["thinking"] = above.thinking if model is above.model else None
        budget = Budget(steps=assignment.steps)
        terms = attrs.evolve(patron.terms, budget=budget, output=None, waits=None, errand=None)
        # A plugin's workspace may wrap the parent's, and say nothing of the sandbox around it.
        confined = dict.fromkeys([*terms.confinement, *confinement(workspace)])
        terms = attrs.evolve(terms, confinement=[*confined])
        session, feed = Session(job.child.log), Feed(engine.agent.hooks["qi_event"], job.relay)
        make_turn = partial(engine.turn, session, feed, options, terms, job)
        run = Run[Any](prompt, session, feed, engine.limits, make_turn, leased=True)
        try:
            return await run.result()
        finally:
            await run._close()

    async def close(self) -> None:
        """Interrupt them all, so that a resume can go on with them."""
        self._closed = True
        # A forked child also has its parent's jobs, whose loop does not run here.
        loop = asyncio.get_running_loop()
        self._jobs = {job for job in self._jobs if job.task.get_loop() is loop}
        while jobs := [job for job in self._jobs if not job.task.done()]:
            for job in jobs:
                job.halt(None)
            await uninterrupted(asyncio.wait([job.task for job in jobs]))
