"""The front door: a model, tools and plugins, put together to run turns on any session."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import attrs

from qi_core._context import Context
from qi_core._history import History
from qi_core._hooks import Hooks
from qi_core._limits import Limits, Retry
from qi_core._messages import ThinkingLevel, check_thinking
from qi_core._model import Model, full_name
from qi_core._runtime import _commands, _side
from qi_core._runtime._arguments import check_types
from qi_core._runtime._feed import Feed
from qi_core._runtime._lifespans import Lifespans
from qi_core._runtime._models import ModelChooser
from qi_core._runtime._run import Result, Run
from qi_core._runtime._turn import Agent, Turn
from qi_core._session import Session
from qi_core._sessions import Sessions
from qi_core._store import SessionStore
from qi_core._tasks import uninterrupted
from qi_core._tools import Tool, index_tools
from qi_core._workspace import Workspace
from qi_core.commands import Command, Invocation, Outcome
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded
from qi_core.events import TurnStart
from qi_core.models._litellm import model_from_name
from qi_core.stores import MemoryStore
from qi_core.workspaces import LocalWorkspace


class _RunOptions(TypedDict, total=False):
    session: Session | None
    model: Model | str | None
    thinking: ThinkingLevel | None
    workspace: Workspace | None
    context: Any


class Runtime:
    """Runs turns, on many sessions at once, using nothing but what it is given.

    Args:
        model: The default: a `Model`, or `provider/name`. A session goes on with the model that
            it last used, unless this is an object or `restore_model` is false.
        thinking: The default level, for sessions that have none. None leaves it to the provider.
        instructions: The end of the system prompt, after the plugins' parts.
        tools: Tools beside those of the plugins.
        only_tools, exclude_tools: Keep or drop tools by name, the plugins' too. A name that no
            tool has is an error.
        extensions: Plugins: objects or modules with `@hookimpl` functions.
        store: Where `sessions` keeps them; by default, in memory.
        cwd, env: The folder and the extra variables of a `LocalWorkspace`.
        workspace: Where tools act, in place of `cwd` and `env`.
        tool_history: Whether the model sees the tool calls of earlier turns.
        resolve_model: Makes a `Model` of a name, or raises `ConfigError` if it has no
            credentials. It runs in a thread, once for each name. By default, `LiteLLM`.
    """

    def __init__(
        self,
        *,
        model: Model | str | None = None,
        thinking: ThinkingLevel | None = None,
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
        )
        if workspace is not None and (cwd is not None or env is not None):
            raise ConfigError("A workspace has its own cwd and env. Give one or the other.")
        self._workspace = workspace or LocalWorkspace("." if cwd is None else cwd, env=env)
        self._sessions = Sessions(
            MemoryStore() if store is None else store, cwd=self._workspace.root
        )
        self._models = ModelChooser(model, resolve_model or model_from_name, restore_model)
        self._thinking = check_thinking(thinking)
        self._limits = limits or Limits()
        self._tool_history = tool_history
        only, excluded = None if only_tools is None else set(only_tools), set(exclude_tools)
        self._named_tools = excluded.union(only or ())
        self._own_tools = index_tools(tools)
        self._agent = Agent(
            tools={},
            allows=lambda name: name not in excluded and (only is None or name in only),
            hooks=Hooks(extensions, seconds=self._limits.hook_seconds),
            instructions=instructions,
            retry=retry or Retry(),
        )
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
        return self._running(prompt, options, read=True)

    async def commands(self) -> Sequence[Command]:
        """Return the plugins' slash commands."""
        await self._start()
        return tuple((await _commands.collect(self._agent.hooks)).values())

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
        model, _ = await self._models.choose(None, session.model if session else None)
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
        if unknown := self._named_tools - tools.keys():
            choices = ", ".join(tools) or "none"
            raise ConfigError(f"There is no tool {min(unknown)!r}. The tools are: {choices}.")
        return {name: tool for name, tool in tools.items() if self._agent.allows(name)}

    @asynccontextmanager
    async def _running(
        self, prompt: str, options: _RunOptions, *, read: bool
    ) -> AsyncIterator[Run]:
        self._check(prompt, options)
        await self._start()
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

    def _check(self, prompt: str, options: _RunOptions) -> None:
        if unknown := options.keys() - _RunOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if not isinstance(options.get("session"), Session | None):
            raise InvalidInput("session= takes a Session. Get one with `await sessions.open(id)`.")
        check_types(model=options.get("model"), workspace=options.get("workspace"))
        check_thinking(options.get("thinking"))
        if not isinstance(prompt, str):
            raise InvalidInput(f"The prompt is a {type(prompt).__name__}. Give it as one string.")
        if not prompt.strip():
            raise InvalidInput("The prompt is empty. Give the model some text.")
        limit = self._limits.prompt_bytes
        if len(prompt) > limit or len(prompt.encode(errors="replace")) > limit:
            raise LimitExceeded(
                f"The prompt is past the limit of {limit:,} bytes (Limits.prompt_bytes). "
                "Put the text in a file, and name the file."
            )

    async def _turn(
        self, session: Session, feed: Feed, options: _RunOptions, check_abort: Callable[[], None]
    ) -> Turn:
        """Settle what the turn runs with. This comes after the session has caught up."""
        model, notice = await self._models.choose(options.get("model"), session.model)
        ctx = Context(
            session=session,
            workspace=options.get("workspace") or self._workspace,
            context=options.get("context"),
            model=model,
            thinking=options.get("thinking") or session.thinking or self._thinking,
            limits=self._limits,
            emit=feed.emit,
            ask=partial(_side.ask, self._agent.hooks, self._agent.retry),
        )
        history = self._histories.get(session)
        if history is None or history.model != full_name(model):
            history = History(full_name(model), tool_history=self._tool_history)
            self._histories[session] = history
        feed.observe(ctx)
        feed.emit(TurnStart(session_id=session.id, model=history.model, thinking=ctx.thinking))
        for text in filter(None, [notice, *session.damage[:10]]):
            ctx.notify(text)
        return Turn(self._agent, ctx, history, feed, check_abort)
