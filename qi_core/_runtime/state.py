"""What is behind a `Runtime`: its started plugins, its runs, and each session's history."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Set
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, cast

import attrs

from qi_core._context import Context
from qi_core._conversation.history import History
from qi_core._conversation.pruning import RECALL
from qi_core._hooks.lifespans import Lifespans
from qi_core._limits import Limits
from qi_core._messages import Prompt, ThinkingLevel
from qi_core._protocols import Model, Workspace
from qi_core._runtime import side_calls
from qi_core._runtime.agent import Agent
from qi_core._runtime.choice import Choice
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.keepalive import Keepalive
from qi_core._runtime.loop import Turn
from qi_core._runtime.model_choice import NoModel
from qi_core._runtime.options import SubagentOptions, SummaryOptions, TurnOptions, WorkspaceOptions
from qi_core._runtime.output import Output
from qi_core._runtime.queue import Controls, Queued, WorkerLink
from qi_core._runtime.request import Preview, Window
from qi_core._runtime.run import Run
from qi_core._runtime.subagents.api import Handle
from qi_core._runtime.subagents.registry import Owner
from qi_core._runtime.subagents.task import Job
from qi_core._runtime.terms import Terms
from qi_core._runtime.toolset import SEARCH
from qi_core._runtime.turn_start import confinement, prompt_terms
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._tools import Tool, index_tools
from qi_core._util.aio import uninterrupted
from qi_core.errors import ConfigError, InvalidInput
from qi_core.events import PluginEvent, TurnStart
from qi_core.masking import Masker
from qi_core.models._profile import full_name


class Engine:
    """`postponed` are the tools that the host has deferred."""

    def __init__(
        self,
        agent: Agent,
        workspace: Workspace,
        limits: Limits,
        own_tools: Mapping[str, Tool],
        choice: Choice,
        postponed: Set[str],
    ) -> None:
        self.agent = agent
        self.workspace = workspace
        self.limits = limits
        self.choice = choice
        self.keepalive = Keepalive()
        self.subagents = Owner(self)
        self.owned = AsyncExitStack()
        """What was built for this runtime, and closes with it."""
        self._own_tools = own_tools
        self._postponed = postponed
        self._histories: weakref.WeakKeyDictionary[Session, History] = weakref.WeakKeyDictionary()
        self._runs: set[Run] = set()
        self._starting = asyncio.Lock()
        self._lifespans = Lifespans(agent.hooks["qi_lifespan"])
        self._started = self._closed = False

    async def start(self) -> None:
        if self._must_start:
            async with self._starting:
                if self._must_start:
                    await self._start_plugins()
        if self._closed:
            raise ConfigError("This Runtime is closed. Make a new one.")

    async def close(self) -> None:
        self._closed = True
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.owned.aclose)
            stack.push_async_callback(self.agent.models.aclose)
            stack.push_async_callback(self._lifespans.leave)
            stack.push_async_callback(self.keepalive.stop)
            stack.push_async_callback(self.subagents.close)
            # A forked child also has its parent's runs, whose loop does not run here.
            loop = asyncio.get_running_loop()
            if runs := [run for run in self._runs if run._task.get_loop() is loop]:
                await uninterrupted(asyncio.gather(*(run._close() for run in runs)))

    @asynccontextmanager
    async def running(
        self,
        prompt: Prompt | None,
        session: Session,
        options: TurnOptions,
        output: object,
        *,
        read: bool,
        errand: WorkerLink | None = None,
    ) -> AsyncIterator[Run[Any]]:
        """Run a prompt, or with None the rest of the last turn. `read`: the events will be."""
        if session._log.owner_key:
            raise InvalidInput(
                f"Session {session.id} is a subagent's, and works only for its parent. Run the "
                f"session {session.owner}, or a fork of this one."
            )
        if entry_format.OWNED in session._log.header and session._log.open_subagents():
            raise InvalidInput(
                "This file is an export with subagents that have not finished, and they cannot "
                "run from it. Import it first."
            )
        terms = self.terms(options, output)
        if errand:
            terms = attrs.evolve(terms, errand=errand.job)
        await self.start()
        await self.keepalive.stop()
        feed = Feed(self.agent.hooks["qi_event"])
        if not read:
            feed.reader.close()
        make_turn = partial(self.turn, session, feed, options, terms, None)
        run = Run(prompt, session, feed, self.limits, make_turn, leased=bool(errand), errand=errand)
        self._runs.add(run)
        try:
            await run._wait_until_begun()
            yield run
        finally:
            try:
                await run._close()
            finally:
                self._runs.discard(run)
                if errand:  # whoever has the session next may be in another process
                    await uninterrupted(self.subagents.family(session).interrupt_all())
        run._raise_failure()
        turn, seconds = run._turn, self.agent.keepalive
        if seconds and turn and turn.answered and not self._closed:
            self.keepalive.start(turn.window, seconds)

    @asynccontextmanager
    async def visit(self, session: Session, options: SummaryOptions) -> AsyncIterator[Window]:
        """Hold a session outside a turn. Only the plugins hear the events."""
        await self.start()
        await self.keepalive.stop()
        feed = Feed(self.agent.hooks["qi_event"])
        feed.reader.close()
        async with session._log.hold():
            model, _ = await self.agent.models.choose(options.get("model"), session)
            history = await self._history(session, model)
            window = await self._window(self._context(session, model, feed, options), history)
            async with feed.observing(window.ctx):
                await window.instruct()
                await window.refresh()
                yield window

    async def emit(self, event: PluginEvent, session: Session) -> None:
        """Have the observers hear of something outside a turn, with no model to be made."""
        await self.start()
        feed = Feed(self.agent.hooks["qi_event"])
        model = NoModel(ConfigError("There is no model to ask outside a turn."))
        async with feed.observing(self._context(session, model, feed, {})):
            feed.emit(event)

    async def preview(self, session: Session, options: WorkspaceOptions) -> Preview:
        window = await self.window_apart(session, feed := Feed(()), options, None)
        await window.instruct()
        await window.refresh()
        return window.preview(feed.notices)

    def terms(self, options: Mapping[str, Any], output: object = None) -> Terms:
        named = isinstance(options.get("model"), str | None)
        return Terms(
            level_chosen=bool(options.get("thinking")),
            workspace_chosen=options.get("workspace") is not None,
            confinement=confinement(options.get("workspace") or self.workspace),
            approve=options.get("approve") or self.agent.approve,
            budget=options.get("budget"),
            output=Output.given(output, options.get("output_schema")),
            model_fixed=not (named and self.agent.models.replaceable),
            has_context=options["context"] is not None if "context" in options else None,
            waits=options.get("wait_for_subagents"),
        )

    @property
    def _must_start(self) -> bool:
        return not self._closed and (not self._started or self._lifespans.lapsed)

    async def _start_plugins(self) -> None:
        self._started = False
        await self._lifespans.enter()
        try:
            self.agent = attrs.evolve(self.agent, tools=await self._collect_tools())
        except BaseException:
            await self._lifespans.leave()
            raise
        self._started = True

    async def _collect_tools(self) -> dict[str, Tool]:
        agent, own = self.agent, self._own_tools.values()
        provided = await agent.hooks.gather("qi_tools", index_tools, own)
        tools = index_tools([*(tool for _, tool in provided), *own])
        await agent.hooks.review_tools([*tools.values()])
        agent.hooks.tool_sources = {it.name: by for by, it in provided if tools[it.name] is it}
        meant: dict[str, str] = {}
        if unknown := self.choice.named - tools.keys() - {RECALL, SEARCH}:
            others = await agent.deferred.provided(unknown)
            meant = self.choice.meanings(unknown, {*tools, *others})
            if unknown := unknown - others.keys() - meant.keys():
                choices = ", ".join([*tools, *others]) or "none"
                problem = f"There is no tool {min(unknown)!r}. The tools are: {choices}."
                raise ConfigError(" ".join([problem, *await agent.hooks.notices()]))
        self.choice.settle(meant)
        for name in self._postponed & tools.keys():
            tools[name] = attrs.evolve(tools[name], deferred=True)
        tools = {name: tool for name, tool in tools.items() if agent.allows(name)}
        agent.deferred.adopt(tools, self.choice.wanted)
        return tools

    async def turn(
        self,
        session: Session,
        feed: Feed,
        options: TurnOptions,
        terms: Terms,
        job: Job | None,
        controls: Controls,
        message: Queued | None,
    ) -> Turn:
        """Settle what the turn runs with. This comes after the session has caught up."""
        models, given = self.agent.models, options.get("model")
        own = message.prompt if message else prompt_terms(session._log)
        if own.model and (given or not models.replaceable or models.is_bound_to_object(session)):
            own = attrs.evolve(own, model=None)
        if not (message or given or own.model):
            given = models.name_to_resume_on(session)
        model, notice = await models.choose(given or own.model, session)
        unknowns = await models.introduce(model, session)
        history = await self._history(session, model)
        handle = Handle(self.subagents, session, options, in_turn=True, job=job)
        ctx = self._context(session, model, feed, options, handle, options.get("thinking"))
        if job:
            ctx = attrs.evolve(ctx, assignment=job.child.assignment)
        window = await self._window(ctx, history)
        window.only = own.tools
        feed.observe(ctx)
        feed.emit(
            TurnStart(
                session_id=session.id,
                model=full_name(model),
                thinking=ctx.thinking,
                turns_before=session.usage().turns,
                resumed=message is None,
                parent_call=job.call_id if job else None,
            )
        )
        for text in filter(None, [notice, unknowns, *session.damage[:10]]):
            ctx.notify(text)
        await window.tell_news()
        terms = attrs.evolve(terms, model=own.model and full_name(model), tools=own.tools)
        if not job:  # a subagent keeps what its parent's turn has recorded
            terms = attrs.evolve(terms, model_given=models.describe_given(given, session))
        return Turn(window, feed, controls, terms, self.subagents.family(session), job)

    async def _history(self, session: Session, model: Model) -> History:
        history = self._histories.get(session)
        if history is None or history.model != full_name(model):
            history = self._histories[session] = await self._new_history(model)
        return history

    async def _new_history(self, model: Model) -> History:
        vision = (await self.agent.models.profile(model)).vision
        return History(full_name(model), tool_history=self.agent.tool_history, vision=vision)

    async def window_apart(
        self, session: Session, feed: Feed, options: WorkspaceOptions, given: Model | str | None
    ) -> Window:
        """Return one that needs no model, with a history that no turn may be reading."""
        await self.start()
        model: Model
        try:
            model, _ = await self.agent.models.choose(given, session)
        except ConfigError as error:
            model = NoModel(error)
        ctx = self._context(session, model, feed, options)
        return await self._window(ctx, await self._new_history(model))

    async def _window(self, ctx: Context, history: History) -> Window:
        return Window(self.agent, ctx, history, await self.agent.models.profile(ctx.model))

    def _mask_for(self, model: Model) -> Callable[[str], str]:
        """Return what masks the plugins' keys, and the model's own even if there is no plugin."""
        hooks = self.agent.hooks
        if not (secrets := [{"key": key} for key in getattr(model, "secrets", ())]):
            return hooks.mask
        masker = Masker()
        masker.learn(secrets)
        masker.confined = True  # whole keys only, which costs a step next to nothing
        return lambda text: masker.mask(hooks.mask(text))

    def _context(
        self,
        session: Session,
        model: Model,
        feed: Feed,
        options: WorkspaceOptions,
        subagents: Handle | None = None,
        thinking: ThinkingLevel | None = None,
    ) -> Context:
        return Context(
            session=session,
            workspace=options.get("workspace") or self.workspace,
            context=options.get("context"),
            model=model,
            thinking=self.agent.models.thinking(thinking, session, model),
            limits=self.limits,
            subagents=subagents or Handle(self.subagents, session, cast(SubagentOptions, options)),
            emit=feed.emit,
            ask=partial(side_calls.ask, self.agent),
            mask=self._mask_for(model),
        )
