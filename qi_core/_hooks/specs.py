"""The hooks that a plugin can implement, and what each may return."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import pluggy

from qi_core._context import Context
from qi_core._messages import Ask, Attachment, Request, ToolCall, ToolResult
from qi_core._protocols import Model, Workspace
from qi_core._session.pending import PendingCall
from qi_core._store import SessionStore
from qi_core._tools import Tool
from qi_core.agents import SubagentStatus
from qi_core.commands import Command, Subcommand
from qi_core.events import Event

if TYPE_CHECKING:
    from qi_core.config import Config

hookimpl = pluggy.HookimplMarker("qi_core")
"""Marks a function as a plugin's hook. `tryfirst=True` or `trylast=True` moves it in the order."""
_hookspec = pluggy.HookspecMarker("qi_core")


@attrs.frozen
class Deny:
    """A guard's answer: do not run this call, or do not make this summary. The turn goes on."""

    reason: str


@attrs.frozen
class Stop:
    """The answer of a guard, `qi_input` or `qi_turn_end`: end the turn as `blocked`."""

    reason: str


class Specs(Protocol):
    """Each hook may be plain or async, and takes only the arguments that it names.

    Plugins are called in the order in which they were given. None always means "no change".
    """

    @_hookspec
    def qi_setup(self, config: "Config") -> Iterable[object] | None:
        """Read settings, and perhaps provide further plugins. It must be plain.

        `load_runtime` and `run_subcommand` call it first of all. A `Runtime` made in code does not.
        """

    @_hookspec
    def qi_provision(self) -> bool | None:
        """Bring files such as settings or skills up to date, and return whether any changed.

        `load_runtime` calls it once, and after a change reads everything and sets up every plugin
        anew. It must be plain, and may block.
        """

    @_hookspec
    def qi_tools(self) -> Iterable[Tool] | None:
        """Provide tools. Called once, before the first run."""

    @_hookspec
    def qi_find_tools(self, names: Set[str] | None) -> Iterable[Tool] | None:
        """Provide deferred tools that come and go: those in `names` at least, or with None all.

        Called for each search, and before each request of a session that has turned some on.
        A search first asks for the words of its query, which may name no tool.
        """

    @_hookspec
    def qi_subcommands(self) -> Iterable[Subcommand] | None:
        """Provide subcommands of `qi`. It must be plain."""

    @_hookspec
    def qi_models(self) -> Mapping[str, Callable[[str], Model]] | None:
        """Provide providers, each with a function from a model's id to it. It must be plain."""

    @_hookspec
    def qi_notices(self, tools: Sequence[Tool]) -> Iterable[str] | None:
        """Provide what is wrong at present, such as a skipped file. The user is told each once.

        `tools` are all that the runtime was given, even those that it excludes. A hook that takes
        them is also called when the runtime starts, and can stop that with a `ConfigError`.
        """

    @_hookspec
    def qi_commands(self) -> Iterable[Command] | None:
        """Provide slash commands. Called whenever one is run or listed."""

    @_hookspec
    def qi_stores(self) -> Mapping[str, Callable[[str], SessionStore]] | None:
        """Provide URL schemes, each with a function from a URL to a store. It must be plain."""

    @_hookspec
    def qi_lifespan(self) -> AbstractAsyncContextManager[object] | None:
        """Provide what to enter before the first run, and leave when the runtime closes."""

    @_hookspec
    def qi_instructions(
        self, tools: Sequence[Tool], ctx: Context
    ) -> str | Mapping[str, str] | None:
        """Provide a part of the system prompt, or several by name, once a turn.

        `tools` are the runtime's. A change empties the provider's cache.
        """

    @_hookspec
    def qi_context(
        self, tools: Sequence[Tool], prompt: str | None, ctx: Context
    ) -> Mapping[str, str] | None:
        """Provide changing facts by name, before each request. Only changes reach the model.

        `tools` are those that the request offers. `prompt` is what the user has written in this
        turn since the model last replied, or None.
        """

    @_hookspec
    def qi_input(self, prompt: str, ctx: Context) -> str | Stop | None:
        """Rewrite a prompt or a steering message before it is stored, or refuse it."""

    @_hookspec
    def qi_attach(
        self, attachments: Sequence[Attachment], prompt: str, ctx: Context
    ) -> Sequence[Attachment] | None:
        """Replace what goes with a prompt or a steering message, once every `qi_input` is done."""

    @_hookspec
    def qi_reply(self, prompt: str, call: PendingCall, ctx: Context) -> ToolResult | Stop | None:
        """Read a new prompt as the reply to a waiting call, which it would otherwise deny.

        The first answer is the call's result, and its tool does not run. With `Stop`, the prompt
        is dropped and the turn stays paused.
        """

    @_hookspec
    def qi_check_step(self, ctx: Context) -> Stop | None:
        """Guard the next request: `Stop` ends the turn instead."""

    @_hookspec
    def qi_compact(
        self, transcript: str, reason: str, focus: str | None, ctx: Context
    ) -> str | Deny | None:
        """Supply the summary of a transcript, or cancel it. The first answer wins.

        `reason` is as in `Compacting`. A `ModelError` from here counts as a failed summary.
        """

    @_hookspec
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> Sequence[Tool] | None:
        """Choose the tools of the next request. The gate refuses calls to any other."""

    @_hookspec
    def qi_request(self, request: Request, ctx: Context) -> Request | None:
        """Replace a request as it leaves. The log does not record the change."""

    @_hookspec
    def qi_tool_arguments(self, call: ToolCall, ctx: Context) -> Mapping[str, Any] | Deny | None:
        """Replace a call's arguments before they are validated and guarded, or refuse it."""

    @_hookspec
    def qi_check_tool(self, call: ToolCall, ctx: Context) -> Ask | Deny | Stop | None:
        """Guard a call: None allows it. A failure, a timeout or any other answer denies it.

        Around a pause, a guard is asked about the same call more than once.
        """

    @_hookspec
    def qi_workspace(self, workspace: Workspace, call: ToolCall, ctx: Context) -> Workspace | None:
        """Replace or wrap the workspace of one call that is about to run."""

    @_hookspec
    def qi_tool_result(self, call: ToolCall, result: ToolResult, ctx: Context) -> ToolResult | None:
        """Replace what a tool answered, before it is capped and stored."""

    @_hookspec
    def qi_mask(self, text: str) -> str | None:
        """Take keys out of text, for `Context.mask`. It must be plain, and safe in any thread."""

    @_hookspec
    def qi_turn_end(self, text: str, ctx: Context) -> str | Stop | None:
        """See the model's stored answer, and return a prompt to make it go on, or refuse it."""

    @_hookspec
    def qi_subagent_start(self, workspace: Workspace, ctx: Context) -> Workspace | Stop | None:
        """Replace a subagent's workspace, or refuse to let it work. `ctx` is the subagent's.

        Called whenever one is set to work: at first, after a pause or a crash, and when woken.
        """

    @_hookspec
    def qi_subagent_stop(
        self, report: str, status: SubagentStatus, ctx: Context
    ) -> str | Stop | None:
        """Replace a subagent's report, however it has ended. `Stop` withholds it, as `blocked`.

        `ctx` is the subagent's, but with its parent's workspace. Every plugin is called.
        """

    @_hookspec
    def qi_during_turn(self, ctx: Context) -> None:
        """Work beside a turn, from when its prompt is stored until it ends, which cancels this.

        The turn does not wait for it, and a failure becomes a notice.
        """

    @_hookspec
    def qi_event(self, event: Event, ctx: Context) -> None:
        """Observe each event, in order, beside the run. A failure becomes a notice."""


RETURNS: Mapping[str, tuple[type, ...]] = {
    "qi_setup": (Iterable,),
    "qi_provision": (bool,),
    "qi_tools": (Iterable,),
    "qi_find_tools": (Iterable,),
    "qi_subcommands": (Iterable,),
    "qi_models": (Mapping,),
    "qi_notices": (Iterable,),
    "qi_commands": (Iterable,),
    "qi_stores": (Mapping,),
    "qi_lifespan": (AbstractAsyncContextManager,),
    "qi_instructions": (str, Mapping),
    "qi_context": (Mapping,),
    "qi_input": (str, Stop),
    "qi_attach": (list, tuple),
    "qi_reply": (ToolResult, Stop),
    "qi_check_step": (Stop,),
    "qi_compact": (str, Deny),
    "qi_offer_tools": (list, tuple),
    "qi_request": (Request,),
    "qi_tool_arguments": (Mapping, Deny),
    "qi_check_tool": (Ask, Deny, Stop),
    "qi_workspace": (object,),
    "qi_tool_result": (ToolResult,),
    "qi_mask": (str,),
    "qi_turn_end": (str, Stop),
    "qi_subagent_start": (object,),
    "qi_subagent_stop": (str, Stop),
    "qi_during_turn": (object,),
    "qi_event": (object,),
}


def _named_texts(texts: Mapping[object, object]) -> bool:
    return all(isinstance(text, str) for pair in texts.items() for text in pair)


def _all_of(kind: type) -> Callable[[Any], bool]:
    return lambda items: type(items) is list and all(isinstance(it, kind) for it in items)


RULES: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "qi_input": (lambda answer: bool(str(answer).strip()), "a prompt that is not blank, or Stop"),
    "qi_compact": (
        lambda answer: bool(str(answer).strip()),
        "a summary that is not blank, or Deny",
    ),
    "qi_instructions": (lambda it: isinstance(it, str) or _named_texts(it), "strings, by name"),
    "qi_context": (_named_texts, "strings, by name"),
    "qi_attach": (lambda it: _all_of(Attachment)([*it]), "a list of Attachments"),
    "qi_workspace": (lambda it: hasattr(it, "run"), "a Workspace"),
    "qi_subagent_start": (
        lambda it: hasattr(it, "run") or isinstance(it, Stop),
        "a Workspace, or Stop",
    ),
    "qi_notices": (_all_of(str), "a list of strings"),
    "qi_commands": (_all_of(Command), "a list of Commands"),
    "qi_subcommands": (_all_of(Subcommand), "a list of Subcommands"),
}

SET_UP = {
    *("qi_setup", "qi_provision", "qi_lifespan"),
    *("qi_tools", "qi_models", "qi_stores"),
}
"""If one of these fails, the start stops: it may have been about to provide a guard, or a safer
tool or provider in place of a built-in one."""
PROVIDERS = {
    *("qi_find_tools", "qi_subcommands", "qi_notices"),
    *("qi_commands", "qi_instructions", "qi_context"),
}
"""If one of these fails, a plugin that nobody asked for by name is left out..."""
GUARDS = RETURNS.keys() - SET_UP - PROVIDERS - {"qi_during_turn"}
"""...unless it has one of these. Each can refuse, change or record something, and a new hook
counts as one until it is listed above."""
