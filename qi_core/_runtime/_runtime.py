"""The front door: a model, tools and plugins, put together to run turns on any session."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import attrs

from qi_core import _entries
from qi_core._context import Context
from qi_core._conversation._history import History
from qi_core._conversation._pruning import RECALL
from qi_core._hooks import Hooks
from qi_core._json import clean
from qi_core._limits import Compaction, Limits, Retry
from qi_core._messages import CacheMode, ThinkingLevel, check_cache, check_thinking
from qi_core._model import Model, full_name
from qi_core._runtime import _commands, _side
from qi_core._runtime._agent import Agent
from qi_core._runtime._arguments import check_options, check_prompt, check_session, check_types
from qi_core._runtime._compactor import Compactor
from qi_core._runtime._feed import Feed
from qi_core._runtime._keepalive import Keepalive
from qi_core._runtime._lifespans import Lifespans
from qi_core._runtime._models import ModelChooser, NoModel, changes
from qi_core._runtime._run import Result, Run
from qi_core._runtime._summarizer import summarize_branch
from qi_core._runtime._turn import Turn
from qi_core._runtime._window import Preview, Window
from qi_core._session import Session
from qi_core._sessions import Sessions
from qi_core._store import SessionStore
from qi_core._tasks import uninterrupted
from qi_core._tools import Tool, index_tools
from qi_core._workspace import Workspace
from qi_core.commands import Command, Invocation, Outcome
from qi_core.errors import ConfigError
from qi_core.events import Compacted, TurnStart
from qi_core.models._litellm import model_from_name
from qi_core.stores import MemoryStore
from qi_core.workspaces import LocalWorkspace


class _Place(TypedDict, total=False):
    workspace: Workspace | None
    context: Any


class _TurnOptions(_Place, total=False):
    model: Model | str | None
    thinking: ThinkingLevel | None


class _RunOptions(_TurnOptions, total=False):
    session: Session | None


class Runtime:
    """Runs turns, on many sessions at once, using nothing but what it is given.

    Args:
        model: The default: a `Model`, or `provider/name`. A session goes on with the model that
            it last used, unless this is an object or `restore_model` is false.
        thinking: The default level, for sessions that have none. None leaves it to the provider.
        model_thinking: The default level of some models, by `provider/name` or by name.
        thinking_budgets: Tokens by level, for models that take a number.
        instructions: The end of the system prompt, after the plugins' parts.
        tools: Tools beside those of the plugins.
        only_tools, exclude_tools: Keep or drop tools by name, the plugins' too. A name that no
            tool has is an error.
        extensions: Plugins: objects or modules with `@hookimpl` functions.
        store: Where `sessions` keeps them; by default, in memory.
        cwd, env: The folder and the extra variables of a `LocalWorkspace`.
        workspace: Where tools act, in place of `cwd` and `env`.
        compaction: When and how a conversation is made to fit the model's window.
        cache: For sessions that have no mode: whether requests get cache marks.
        keepalive: Seconds between requests that keep the latest session in the provider's cache
            while it is idle. They are paid for. By default there are none.
        tool_history: Whether the model sees the tool calls of earlier turns.
        resolve_model: Makes a `Model` of a name, or raises `ConfigError` if it has no
            credentials. It runs in a thread, once for each name. By default, `LiteLLM`.
    """

    def __init__(
        self,
        *,
        model: Model | str | None = None,
        thinking: ThinkingLevel | None = None,
        model_thinking: Mapping[str, ThinkingLevel] | None = None,
        thinking_budgets: Mapping[ThinkingLevel, int] | None = None,
        instructions: str | None = None,
        tools: Iterable[Tool] = (),
        only_tools: Iterable[str] | None = None,
        exclude_tools: Iterable[str] = (),
        extensions: Iterable[object] = (),
        store: SessionStore | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace: Workspace | None = None,
        retry: Retry | None = None,
        limits: Limits | None = None,
        compaction: Compaction | None = None,
        cache: CacheMode = "auto",
        keepalive: float | None = None,
        tool_history: bool = True,
        restore_model: bool = True,
        resolve_model: Callable[[str], Model] | None = None,
    ) -> None:
        check_types(
            model=model,
            instructions=instructions,
            tools=tools,
            only_tools=only_tools,
            exclude_tools=exclude_tools,
            extensions=extensions,
            store=store,
            workspace=workspace,
            retry=retry,
            limits=limits,
            compaction=compaction,
            keepalive=keepalive,
            thinking_budgets=thinking_budgets,
            model_thinking=model_thinking,
        )
        check_types(model=compaction and compaction.model)
        if workspace is not None and (cwd is not None or env is not None):
            raise ConfigError("A workspace has its own cwd and env. Give one or the other.")
        self._workspace = workspace or LocalWorkspace("." if cwd is None else cwd, env=env)
        self._sessions = Sessions(
            MemoryStore() if store is None else store, cwd=self._workspace.root
        )
        self._models = ModelChooser(
            model,
            resolve_model or model_from_name,
            restore=restore_model,
            thinking=thinking,
            model_thinking=model_thinking or {},
        )
        self._limits = limits or Limits()
        only, excluded = None if only_tools is None else set(only_tools), set(exclude_tools)
        self._named_tools = excluded.union(only or ())
        self._own_tools = index_tools(tools)
        self._agent = Agent(
            tools={},
            allows=lambda name: name not in excluded and (only is None or name in only),
            hooks=Hooks(extensions, seconds=self._limits.hook_seconds),
            models=self._models,
            thinking_budgets={check_thinking(k): v for k, v in (thinking_budgets or {}).items()},
            instructions=instructions,
            tool_history=tool_history,
            retry=retry or Retry(),
            compaction=compaction or Compaction(),
            cache=check_cache(cache),
            keepalive=keepalive,
        )
        self._keepalive = Keepalive()
        self._histories: weakref.WeakKeyDictionary[Session, History] = weakref.WeakKeyDictionary()
        self._runs: set[Run] = set()
        self._starting = asyncio.Lock()
        self._lifespans = Lifespans(self._agent.hooks["qi_lifespan"])
        self._started = self._closed = False
        self._owned = AsyncExitStack()
        """What was built for this runtime, and closes with it."""

    @property
    def sessions(self) -> Sessions:
        """The sessions of this runtime's store. A run also takes a session of any other."""
        return self._sessions

    async def run(self, prompt: str, **options: Unpack[_RunOptions]) -> Result:
        """Run a turn to its end. The options are those of `stream`.

        Cancelling the call aborts the turn, and waits until its partial work is stored.
        """
        check_prompt(prompt, self._limits)
        async with self._running(prompt, options, read=False) as run:
            return await run.result()

    def stream(
        self, prompt: str, **options: Unpack[_RunOptions]
    ) -> AbstractAsyncContextManager[Run]:
        """Start a turn, for use with `async with`. Leaving the block aborts what is left of it.

        Entering returns once the prompt is in the session. It raises what prevents that, such
        as `SessionBusy`, before any request is paid for.

        Args:
            session: Where to add the turn; by default, a newly reserved session.
            model, thinking: For this turn. The session records them, and keeps them.
            workspace: Where this turn's tools act, in place of the runtime's.
            context: Anything; tools and hooks get it as `ctx.context`.
        """
        check_prompt(prompt, self._limits)
        return self._running(prompt, options, read=True)

    async def resume(self, session: Session, **options: Unpack[_TurnOptions]) -> Result:
        """Go on with a turn that a crash, a failure or an abort left without an answer.

        No tool runs again by itself. For a turn that has its answer, this returns that, and asks
        no model. The options are those of `stream`.
        """
        check_session(session)
        async with self._running(None, {**options, "session": session}, read=False) as run:
            return await run.result()

    async def compact(
        self, session: Session, *, focus: str | None = None, **options: Unpack[_Place]
    ) -> Compacted:
        """Summarise all but the newest history now, with most room for `focus`.

        Raises `InvalidInput` if there is nothing to summarise or a plugin cancels, and
        `ModelError` if no fit summary comes.
        """
        async with self._visit(session, options) as window:
            return await Compactor(window).by_request(focus and clean(focus))

    async def move_to(
        self,
        session: Session,
        entry_id: str | None,
        *,
        summarize: bool = False,
        focus: str | None = None,
        **options: Unpack[_Place],
    ) -> str | None:
        """Move as `Session.move_to` does. `summarize` stores there a summary of what is left.

        Returns the summary, or None if nothing was said in that part or a plugin cancelled it.
        On an error the session stays where it was.
        """
        log = check_session(session)._log
        if summarize:
            async with self._visit(session, options) as window:
                if entry_id is not None:
                    log.check_entry(entry_id)
                left = str(session.current)
                if summary := await summarize_branch(window, entry_id, focus and clean(focus)):
                    entry = summary.on(_entries.branch_summary(summary.text, left))
                    await log.branch_off(entry_id, entry)
                    return summary.text
        session.move_to(entry_id)
        return None

    async def configure(
        self,
        session: Session,
        *,
        model: str | None = None,
        thinking: ThinkingLevel | None = None,
        cache: CacheMode | None = None,
    ) -> None:
        """Store what a session's next turns use. The model "default" is the runtime's.

        Raises `ConfigError` for a model that cannot be used, and `SessionBusy` during a turn.
        """
        check_session(session)
        drafts = [] if cache is None else [_entries.cache_mode(check_cache(cache))]
        level = check_thinking(thinking)
        await self._start()
        made = None if model is None else await self._models.switch(model)
        await self._keepalive.stop()
        async with session._log.hold():
            chosen = level is not None
            if made:
                level = self._models.thinking(level, session, made)
            if drafts := [*changes(session, made, level, chosen=chosen), *drafts]:
                await session._log.append(*drafts)
        if made:
            self._models.switched(session)

    async def preview(self, session: Session | None = None, **options: Unpack[_Place]) -> Preview:
        """Describe a session's next request, or a new session's. This sends and stores nothing."""
        check_options(options, _Place)
        session = check_session(session or self._sessions.reserve())
        await self._start()
        model: Model
        try:
            model = await self.model_for(session)
        except ConfigError as error:
            model = NoModel(error)
        # A history of its own, since a turn may be reading the session's.
        history = History(full_name(model), tool_history=self._agent.tool_history)
        window = await self._window(session, model, feed := Feed(()), options, history)
        await window.instruct()
        await window.refresh()
        return window.preview(feed.notices)

    async def commands(self) -> Sequence[Command]:
        """Return the plugins' slash commands."""
        await self._start()
        return tuple((await _commands.collect(self._agent.hooks)).values())

    async def is_command(self, line: str) -> bool:
        """Tell a line for `command`, misspelt or not, from a prompt that starts with a slash."""
        await self._start()
        return _commands.is_meant(await _commands.collect(self._agent.hooks), line)

    async def command(
        self,
        line: str,
        *,
        session: Session | None = None,
        workspace: Workspace | None = None,
        context: Any = None,
        progress: Callable[[int, int | None], None] | None = None,
    ) -> Outcome:
        """Run a slash command, such as `/sessions list --all`, and return what there is to show.

        `session` is the one that the user is in. `progress` hears how much of long work is done,
        and of how much if that is known. Raises `InvalidInput` for a line that is no command.
        """
        await self._start()
        command, arguments = _commands.find(await _commands.collect(self._agent.hooks), line)
        workspace, sessions = workspace or self._workspace, self._sessions
        if session and not session._log.by_path:  # which may be in a tenant's own store
            sessions = Sessions(session.store, cwd=workspace.root)
        invocation = Invocation(
            arguments=arguments,
            runtime=self,
            session=session,
            sessions=sessions,
            workspace=workspace,
            context=context,
            progress=progress or (lambda done, total: None),
        )
        return await _commands.run(command, invocation)

    async def model_for(self, session: Session | None = None) -> Model:
        """Return the model that a session's next turn would use, or raise `ConfigError`."""
        model, _ = await self._models.choose(None, session)
        return model

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Abort the runs that are left, end the plugins, and close what was made from a name."""
        self._closed = True
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._owned.aclose)
            stack.push_async_callback(self._models.aclose)
            stack.push_async_callback(self._lifespans.leave)
            stack.push_async_callback(self._keepalive.stop)
            if self._runs:
                await uninterrupted(asyncio.gather(*(run._close() for run in self._runs)))

    @property
    def _must_start(self) -> bool:
        return not self._closed and (not self._started or self._lifespans.lapsed)

    async def _start(self) -> None:
        if self._must_start:
            async with self._starting:
                if self._must_start:
                    await self._start_plugins()
        if self._closed:
            raise ConfigError("This Runtime is closed. Make a new one.")

    async def _start_plugins(self) -> None:
        self._started = False
        await self._lifespans.enter()
        try:
            self._agent = attrs.evolve(self._agent, tools=await self._collect_tools())
        except BaseException:
            await self._lifespans.leave()
            raise
        self._started = True

    async def _collect_tools(self) -> dict[str, Tool]:
        provided = [tool for tools in await self._agent.hooks.collect("qi_tools") for tool in tools]
        tools = index_tools([*provided, *self._own_tools.values()])
        if unknown := self._named_tools - tools.keys() - {RECALL}:
            choices = ", ".join(tools) or "none"
            raise ConfigError(f"There is no tool {min(unknown)!r}. The tools are: {choices}.")
        return {name: tool for name, tool in tools.items() if self._agent.allows(name)}

    @asynccontextmanager
    async def _running(
        self, prompt: str | None, options: _RunOptions, *, read: bool
    ) -> AsyncIterator[Run]:
        check_options(options, _RunOptions)
        await self._start()
        await self._keepalive.stop()
        session = options.get("session") or self._sessions.reserve(
            cwd=(options.get("workspace") or self._workspace).root
        )
        feed = Feed(self._agent.hooks["qi_event"])
        if not read:
            feed.reader.close()
        run = Run(prompt, session, feed, self._limits, partial(self._turn, session, feed, options))
        self._runs.add(run)
        try:
            await run._wait_until_begun()
            yield run
        finally:
            try:
                await run._close()
            finally:
                self._runs.discard(run)
        run._raise_failure()
        if self._agent.keepalive and run._turn and run._turn.answered and not self._closed:
            self._keepalive.start(run._turn.window, self._agent.keepalive)

    async def _turn(
        self, session: Session, feed: Feed, options: _RunOptions, check_abort: Callable[[], None]
    ) -> Turn:
        """Settle what the turn runs with. This comes after the session has caught up."""
        model, notice = await self._models.choose(options.get("model"), session)
        history, level = self._history(session, model), options.get("thinking")
        window = await self._window(session, model, feed, options, history, level)
        ctx = window.ctx
        feed.observe(ctx)
        feed.emit(TurnStart(session_id=session.id, model=full_name(model), thinking=ctx.thinking))
        for text in filter(None, [notice, *session.damage[:10]]):
            ctx.notify(text)
        return Turn(window, feed, check_abort, level_chosen=bool(level))

    @asynccontextmanager
    async def _visit(self, session: Session, options: _Place) -> AsyncIterator[Window]:
        """Hold a session outside a turn. Only the plugins hear the events."""
        check_options(options, _Place)
        check_session(session)
        await self._start()
        await self._keepalive.stop()
        feed = Feed(self._agent.hooks["qi_event"])
        feed.reader.close()
        async with session._log.hold():
            model = await self.model_for(session)
            history = self._history(session, model)
            window = await self._window(session, model, feed, options, history)
            feed.observe(window.ctx)
            try:
                await window.instruct()
                await window.refresh()
                yield window
            finally:
                await feed.close(session.id, None, self._limits.hook_seconds)

    def _history(self, session: Session, model: Model) -> History:
        history = self._histories.get(session)
        if history is None or history.model != full_name(model):
            history = History(full_name(model), tool_history=self._agent.tool_history)
            self._histories[session] = history
        return history

    async def _window(
        self,
        session: Session,
        model: Model,
        feed: Feed,
        options: _Place,
        history: History,
        thinking: ThinkingLevel | None = None,
    ) -> Window:
        ctx = Context(
            session=session,
            workspace=options.get("workspace") or self._workspace,
            context=options.get("context"),
            model=model,
            thinking=self._models.thinking(thinking, session, model),
            limits=self._limits,
            emit=feed.emit,
            ask=partial(_side.ask, self._agent),
        )
        return Window(self._agent, ctx, history, await self._models.profile(model))
