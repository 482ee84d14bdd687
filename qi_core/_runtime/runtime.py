"""The front door: a model, tools and plugins, put together to run turns on any session."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, Unpack

import attrs

from qi_core._hooks.dispatch import Hooks, usable
from qi_core._limits import Budget, Compaction, Limits, Retry
from qi_core._messages import CacheMode, Prompt, ThinkingLevel, check_cache, check_thinking
from qi_core._protocols import Model, Workspace
from qi_core._runtime import commands as _commands
from qi_core._runtime.agent import Agent
from qi_core._runtime.choice import Choice
from qi_core._runtime.compaction import Compactor
from qi_core._runtime.model_choice import ModelChooser, changes, with_providers
from qi_core._runtime.options import (
    RunOptions,
    SubagentOptions,
    SummaryOptions,
    TurnOptions,
    WorkspaceOptions,
    check_options,
    check_prompt,
    check_session,
    check_types,
)
from qi_core._runtime.request import Preview
from qi_core._runtime.run import Result, Run, T
from qi_core._runtime.state import Engine
from qi_core._runtime.subagents.api import Handle
from qi_core._runtime.summarizer import summarize_branch
from qi_core._runtime.sync_run import SyncRun
from qi_core._runtime.terms import Approve
from qi_core._runtime.toolset import Deferred
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._session_manager.manager import Sessions
from qi_core._store import SessionStore
from qi_core._tools import Tool, index_tools
from qi_core._util.json import clean
from qi_core._util.sync import sync
from qi_core.agents import Subagents
from qi_core.commands import Command, Invocation, Outcome, looks_like_command
from qi_core.errors import ConfigError
from qi_core.events import Compacted, PluginEvent
from qi_core.models._routing import model_from_name
from qi_core.stores import MemoryStore
from qi_core.workspaces import LocalWorkspace

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_TEXT: Any = None
"""No type. It is not in the annotation, since mypy misreads a union with a `TypeForm` in it."""


class Runtime:
    """Runs turns, on many sessions at once, using nothing but what it is given.

    Use it with `async with` or `with`, or call `aclose`. Its plugins start at first use. An option
    that cannot work raises `ConfigError`.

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
        defer_tools: Names of tools to treat as `deferred`, where there are such.
        extensions: Plugins: objects or modules with `@hookimpl` functions.
        store: Where `sessions` keeps them; by default, in memory.
        cwd, env: The folder and the extra variables of a `LocalWorkspace`.
        workspace: Where tools act, in place of `cwd` and `env`.
        retry: How a request that fails is tried again.
        limits: The sizes and deadlines that bound a run.
        budget: What each turn may use, as far as its own budget does not say.
        approve: Decides on calls that need approval, for turns that have no such callback.
        compaction: When and how a conversation is made to fit the model's window.
        cache: For sessions that have no mode: whether requests get cache marks.
        keepalive: Seconds between requests that keep the latest session in the provider's cache
            while it is idle. They are paid for. By default there are none.
        tool_history: Whether the model sees the tool calls of earlier turns.
        restore_model: Whether a session goes on with the model that it last used.
        resolve_model: Makes a `Model` of a name, or raises `ConfigError` if it has no
            credentials. It runs in a thread, once for each name. By default, Anthropic, OpenAI
            and Gemini are reached directly, and others through `LiteLLM`. The providers of
            `qi_models` hooks come first.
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
        defer_tools: Iterable[str] = (),
        extensions: Iterable[object] = (),
        store: SessionStore | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace: Workspace | None = None,
        retry: Retry | None = None,
        limits: Limits | None = None,
        budget: Budget | None = None,
        approve: Approve | None = None,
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
            defer_tools=defer_tools,
            extensions=extensions,
            store=store,
            workspace=workspace,
            retry=retry,
            limits=limits,
            budget=budget,
            approve=approve,
            compaction=compaction,
            keepalive=keepalive,
            thinking_budgets=thinking_budgets,
            model_thinking=model_thinking,
        )
        check_types(model=compaction and compaction.model)
        if workspace is not None and (cwd is not None or env is not None):
            raise ConfigError("A workspace has its own cwd and env. Give one or the other.")
        workspace = workspace or LocalWorkspace("." if cwd is None else cwd, env=env)
        self._sessions = Sessions(MemoryStore() if store is None else store, cwd=workspace.root)
        limits = limits or Limits()
        hooks = Hooks(map(usable, extensions), seconds=limits.hook_timeout)
        self._models = ModelChooser(
            model,
            with_providers(hooks.by_name("qi_models"), resolve_model or model_from_name),
            restore=restore_model,
            thinking=thinking,
            model_thinking=model_thinking or {},
        )
        choice = Choice(only_tools, exclude_tools)
        agent = Agent(
            tools={},
            deferred=Deferred(hooks, choice.allows),
            allows=choice.allows,
            hooks=hooks,
            models=self._models,
            thinking_budgets={check_thinking(k): v for k, v in (thinking_budgets or {}).items()},
            instructions=instructions,
            tool_history=tool_history,
            retry=retry or Retry(),
            budget=budget,
            approve=approve,
            compaction=compaction or Compaction(),
            cache=check_cache(cache),
            keepalive=keepalive,
        )
        self._engine = Engine(
            agent, workspace, limits, index_tools(tools), choice, set(defer_tools)
        )

    @property
    def sessions(self) -> Sessions:
        """The sessions of this runtime's store. A run also takes a session of any other."""
        return self._sessions

    @property
    def workspace(self) -> Workspace:
        """Where tools act, in a run that is given no other."""
        return self._engine.workspace

    async def run(
        self, prompt: str | Prompt, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[RunOptions]
    ) -> Result[T]:
        """Run a turn until it ends or pauses. The options are those of `stream`.

        A failure raises a `QiError`, whose `session_id` says where the work so far is stored.
        Cancelling the call aborts the turn, and waits until its partial work is stored.
        """
        async with self._prompting(prompt, output, options, read=False) as run:
            return await run.result()

    def stream(
        self, prompt: str | Prompt, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[Run[T]]:
        """Start a turn, for use with `async with`. Leaving the block aborts what is left of it.

        Entering returns once the prompt is in the session. It raises what prevents that, such
        as `SessionBusy`, before any request is paid for. Calls that were pending are denied.

        Args:
            output: A type that pydantic knows, for `result.output`.
            output_schema: In place of that, a JSON schema; the output is then plain JSON values.
            session: Where to add the turn; by default, a newly reserved session.
            model, thinking: For this turn. The session records them. If a later run cannot have
                the same model, it raises `ConfigError` until it is given a `model`.
            budget: For this turn. The fields that it leaves out are the runtime's.
            approve: A function, plain or async, of each `PendingCall`, and of `ctx` if it asks.
                It returns True, False, `Deny(reason)`, the answer to a question, or None to pause.
            workspace: Where this turn's tools act, in place of the runtime's.
            context: Anything; tools and hooks get it as `ctx.context`.
            wait_for_subagents: The turn goes on until none in the background is running, and the
                model has answered their reports.
        """
        return self._prompting(prompt, output, options, read=True)

    async def resume(
        self, session: Session, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[TurnOptions]
    ) -> Result[T]:
        """Go on with a turn that paused, met its budget, or was cut short in any way.

        This approves nothing, and runs no call that may have run before. For a turn that has its
        answer, it returns that, and asks no model. The options are those of `stream`. The turn
        keeps its `budget`, its `wait_for_subagents` and the schema of its `output`, unless others
        are given. It raises `ConfigError` rather than go on without the turn's model, context,
        sandbox or folder. Subagents that were interrupted, or whose calls are decided, go on too.
        """
        async with self._resuming(session, output, options, read=False) as run:
            return await run.result()

    def stream_resume(
        self, session: Session, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Run[T]]:
        """Do as `resume` does, with the events and the handle of `stream`."""
        return self._resuming(session, output, options, read=True)

    def run_sync(
        self, prompt: str | Prompt, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[RunOptions]
    ) -> Result[T]:
        """Do as `run` does, and block. `sync` does the same for any other call."""
        return sync(self.run(prompt, output=output, **options))

    def stream_sync(
        self, prompt: str | Prompt, *, output: "TypeForm[T]" = _TEXT, **options: Unpack[RunOptions]
    ) -> AbstractContextManager[SyncRun[T]]:
        """Do as `stream` does, for use with a plain `with` and `for`."""
        return SyncRun(self.stream(prompt, output=output, **options))

    def subagents(self, session: Session, **options: Unpack[SubagentOptions]) -> Subagents:
        """Return a session's subagents. The options are those of `stream`.

        They hold for those that it sets to work outside a turn. While some are running, the budget
        that they have stays, unless another is given. During a turn, that turn's options hold, and
        `start` and `dismiss` raise `SessionBusy`.
        """
        check_options(options, SubagentOptions)
        return Handle(self._engine.subagents, check_session(session), options)

    async def compact(
        self, session: Session, *, focus: str | None = None, **options: Unpack[SummaryOptions]
    ) -> Compacted:
        """Summarise all but the newest history now, with most room for `focus`.

        Raises `InvalidInput` if there is nothing to summarise or a plugin cancels, and
        `ModelError` if no fit summary comes. A session whose last run was given a `model` needs
        that option here too.
        """
        check_options(options, SummaryOptions)
        async with self._engine.visit(check_session(session), options) as window:
            return await Compactor(window).by_request(focus and window.ctx.mask(clean(focus)))

    async def move_to(
        self,
        session: Session,
        entry_id: str | None,
        *,
        summarize: bool = False,
        focus: str | None = None,
        **options: Unpack[SummaryOptions],
    ) -> str | None:
        """Move as `Session.move_to` does. `summarize` stores there a summary of what is left.

        Returns the summary, or None if nothing was said in that part or a plugin cancelled it.
        On an error the session stays where it was.
        """
        check_options(options, SummaryOptions)
        log = check_session(session)._log
        if summarize:
            async with self._engine.visit(session, options) as window:
                if entry_id is not None:
                    log.check_entry(entry_id)
                left = str(session.current)
                focus = focus and window.ctx.mask(clean(focus))
                if summary := await summarize_branch(window, entry_id, focus):
                    entry = summary.on(entry_format.branch_summary(summary.text, left))
                    # The summary tells of the conversation, so the new branch keeps its model.
                    given = log.totals.settings.model_given
                    binding = (
                        [entry_format.model_change(str(session.model), given)] if given else []
                    )
                    await log.branch_off(entry_id, *binding, entry)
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
        drafts = [] if cache is None else [entry_format.cache_mode(check_cache(cache))]
        level = check_thinking(thinking)
        await self._engine.start()
        made = None if model is None else await self._models.switch(model)
        await self._engine.keepalive.stop()
        async with session._log.hold():
            chosen = level is not None
            if made:
                level = self._models.thinking(level, session, made)
            # A session that a run has bound to its model is then bound to this one.
            given = self._models.describe_given(model, session)
            given = given if model != "default" and self._models.is_bound(session) else None
            settings = changes(session, made, level, chosen=chosen, model_given=given)
            if drafts := [*settings, *drafts]:
                await session._log.append(*drafts)
        if made:
            self._models.switched(session)

    async def preview(
        self, session: Session | None = None, **options: Unpack[WorkspaceOptions]
    ) -> Preview:
        """Describe a session's next request, or a new session's. This sends and stores nothing."""
        check_options(options, WorkspaceOptions)
        return await self._engine.preview(
            check_session(session or self._sessions.reserve()), options
        )

    async def commands(self) -> Sequence[Command]:
        """Return the plugins' slash commands."""
        return tuple(it.command for it in (await self._commands()).values())

    async def notices(self) -> Sequence[str]:
        """Return what is ignored, left out or broken at present.

        Each is also told once, with the next turn or command.
        """
        await self._engine.start()
        return await self._engine.agent.hooks.notices()

    async def is_command(self, line: str) -> bool:
        """Tell a line for `command`, misspelt or not, from a prompt that starts with a slash."""
        return looks_like_command(line, await self._commands())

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
        check_options({"session": session, "workspace": workspace}, RunOptions)
        command, arguments = _commands.find(await self._commands(), line)
        workspace, sessions = workspace or self._engine.workspace, self._sessions
        if session and not session._log.opened_by_path:  # which may be in a tenant's own store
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
        outcome = await _commands.run(command, invocation)
        news = await self._engine.agent.hooks.news()
        return attrs.evolve(outcome, notices=[*news, *outcome.notices]) if news else outcome

    async def emit(
        self,
        name: str,
        data: Mapping[str, Any] | None = None,
        *,
        session: Session,
        text: str | None = None,
    ) -> None:
        """Do as `Context.emit` does, outside a turn. Only the `qi_event` hooks hear of it."""
        id = check_session(session).id
        event = PluginEvent(session_id=id, name=name, data=data or {}, text=text)
        await self._engine.emit(event, session)

    async def model_for(self, session: Session | None = None) -> Model:
        """Return the model that a session's next turn would use, or raise `ConfigError`."""
        model, _ = await self._models.choose(None, session and check_session(session))
        return model

    async def __aenter__(self) -> Self:
        await self._engine.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return sync(self.__aenter__())

    def __exit__(self, *error: object) -> None:
        sync(self.aclose())

    async def aclose(self) -> None:
        """End the runs, subagents and plugins, and close what was made from a name.

        A model or a store that was given stays open. A later run raises `ConfigError`.
        """
        await self._engine.close()

    async def _commands(self) -> Mapping[str, _commands.Provided]:
        await self._engine.start()
        return await _commands.collect(self._engine.agent.hooks)

    def _prompting(
        self, prompt: str | Prompt, output: object, options: RunOptions, *, read: bool
    ) -> AbstractAsyncContextManager[Run[Any]]:
        checked = check_prompt(prompt, self._engine.limits)
        check_options(options, RunOptions)
        workspace = options.get("workspace") or self._engine.workspace
        session = options.get("session") or self._sessions.reserve(cwd=workspace.root)
        return self._engine.running(checked, session, options, output, read=read)

    def _resuming(
        self, session: Session, output: object, options: TurnOptions, *, read: bool
    ) -> AbstractAsyncContextManager[Run[Any]]:
        check_options(options, TurnOptions)
        return self._engine.running(None, check_session(session), options, output, read=read)
