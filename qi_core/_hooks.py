"""The hooks that a plugin can implement, and the dispatcher that calls them."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import attrs
import pluggy

from qi_core._context import Context
from qi_core._messages import Ask, Request, ToolCall, ToolResult
from qi_core._store import SessionStore
from qi_core._tasks import call_off_loop, describe, is_own_cancellation
from qi_core._tools import Tool
from qi_core.commands import Command
from qi_core.errors import ConfigError, HookError, StoreError
from qi_core.events import Event

hookimpl = pluggy.HookimplMarker("qi_core")
_hookspec = pluggy.HookspecMarker("qi_core")


@attrs.frozen
class Deny:
    """A guard's answer: do not run this call, or do not make this summary. The turn goes on."""

    reason: str


@attrs.frozen
class Stop:
    """A guard's or input hook's answer: end the turn, with the status `blocked`."""

    reason: str


class Specs(Protocol):
    """Each hook may be plain or async, and takes only the arguments that it names.

    Plugins are called in the order in which they were given. None always means "no change".
    """

    @_hookspec
    def qi_tools(self) -> Iterable[Tool] | None:
        """Provide tools. Called once, before the first run."""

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
    def qi_context(self, ctx: Context) -> Mapping[str, str] | None:
        """Provide changing facts by name, before each request. Only changes reach the model."""

    @_hookspec
    def qi_input(self, prompt: str, ctx: Context) -> str | Stop | None:
        """Rewrite a prompt or a steering message before it is stored, or refuse it."""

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
    def qi_tool_arguments(self, call: ToolCall, ctx: Context) -> Mapping[str, Any] | None:
        """Replace a call's arguments, before they are validated and the guards see them."""

    @_hookspec
    def qi_check_tool(self, call: ToolCall, ctx: Context) -> Ask | Deny | Stop | None:
        """Guard a call: None allows it. A failure, a timeout or any other answer denies it.

        Around a pause, a guard is asked about the same call more than once.
        """

    @_hookspec
    def qi_tool_result(self, call: ToolCall, result: ToolResult, ctx: Context) -> ToolResult | None:
        """Replace what a tool answered, before it is capped and stored."""

    @_hookspec
    def qi_turn_end(self, text: str, ctx: Context) -> str | None:
        """See the model's stored answer, and return a prompt to make it go on."""

    @_hookspec
    def qi_during_turn(self, ctx: Context) -> None:
        """Work beside a turn, from when its prompt is stored until it ends, which cancels this.

        The turn does not wait for it, and a failure becomes a notice.
        """

    @_hookspec
    def qi_event(self, event: Event, ctx: Context) -> None:
        """Observe each event, in order, beside the run. A failure becomes a notice."""


_RETURNS: Mapping[str, tuple[type, ...]] = {
    "qi_tools": (Iterable,),
    "qi_commands": (Iterable,),
    "qi_stores": (Mapping,),
    "qi_lifespan": (AbstractAsyncContextManager,),
    "qi_instructions": (str, Mapping),
    "qi_context": (Mapping,),
    "qi_input": (str, Stop),
    "qi_check_step": (Stop,),
    "qi_compact": (str, Deny),
    "qi_offer_tools": (list, tuple),
    "qi_request": (Request,),
    "qi_tool_arguments": (Mapping,),
    "qi_check_tool": (Ask, Deny, Stop),
    "qi_tool_result": (ToolResult,),
    "qi_turn_end": (str,),
    "qi_during_turn": (object,),
    "qi_event": (object,),
}


def _named_texts(texts: Mapping[object, object]) -> bool:
    return all(isinstance(text, str) for pair in texts.items() for text in pair)


_RULES: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "qi_input": (lambda answer: bool(str(answer).strip()), "a prompt that is not blank, or Stop"),
    "qi_compact": (
        lambda answer: bool(str(answer).strip()),
        "a summary that is not blank, or Deny",
    ),
    "qi_instructions": (lambda it: isinstance(it, str) or _named_texts(it), "strings, by name"),
    "qi_context": (_named_texts, "strings, by name"),
}


class Hook:
    """One plugin's implementation of one hook."""

    def __init__(self, hook: str, implementation: pluggy.HookImpl, seconds: float) -> None:
        self.plugin = _plugin_name(implementation.plugin)
        self.name = f"{self.plugin}.{hook}"
        self._function = implementation.function
        self._argnames = implementation.argnames
        self._returns = _RETURNS[hook]
        self._rule = _RULES.get(hook)
        self._seconds = math.inf if hook in ("qi_during_turn", "qi_compact") else seconds
        # Nothing can interrupt a plain function on the loop, and these must give way in time.
        self._off_loop = hook in ("qi_check_tool", "qi_during_turn")

    async def __call__(self, **available: Any) -> Any:
        """Return the hook's answer, or raise HookError if it fails or answers the wrong thing."""
        args = [available[name] for name in self._argnames]
        try:
            answer = (
                call_off_loop(self._function, *args) if self._off_loop else self._function(*args)
            )
            if inspect.isawaitable(answer):
                answer = await self._in_time(answer)
        except (Exception, asyncio.CancelledError) as error:
            if is_own_cancellation(error) or isinstance(error, HookError | StoreError):
                raise
            raise HookError(f"The hook {self.name} failed: {describe(error)}") from error
        if answer is not None and not isinstance(answer, self._returns):
            expected = ", ".join(kind.__name__ for kind in self._returns)
            raise HookError(
                f"The hook {self.name} returned {type(answer).__name__}. Return {expected} or None."
            )
        if answer is not None and self._rule and not self._rule[0](answer):
            raise HookError(f"The hook {self.name} must return {self._rule[1]}.")
        return answer

    async def _in_time(self, answer: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                return await answer
        except TimeoutError:
            if not deadline.expired():
                raise
        raise HookError(
            f"The hook {self.name} took over {self._seconds:g} s. "
            "Make it quicker, or raise Limits.hook_seconds."
        )


class Hooks:
    """The hooks of one runtime. pluggy registers and validates them; the calls are ours."""

    def __init__(self, plugins: Iterable[object], *, seconds: float) -> None:
        manager = pluggy.PluginManager("qi_core")
        manager.add_hookspecs(Specs)
        try:
            for plugin in reversed(list(plugins)):  # pluggy calls the last one first
                _check_plugin(manager, plugin)
                manager.register(plugin, name=f"{_plugin_name(plugin)} at {id(plugin):#x}")
            manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"{cause}. The hooks are {', '.join(_RETURNS)}.") from None
        self._hooks = {
            name: [Hook(name, found, seconds) for found in _implementations(manager, name)]
            for name in _RETURNS
        }

    def __getitem__(self, name: str) -> Sequence[Hook]:
        return self._hooks[name]

    async def collect(self, name: str, **arguments: Any) -> list[Any]:
        """Return every plugin's answer but None."""
        answers = [await hook(**arguments) for hook in self._hooks[name]]
        return [answer for answer in answers if answer is not None]

    async def transform(self, name: str, key: str, **arguments: Any) -> Any:
        """Pass the argument `key` through each plugin in turn. A `Stop` ends the chain."""
        for hook in self._hooks[name]:
            answer = await hook(**arguments)
            if isinstance(answer, Stop):
                return answer
            if answer is not None:
                arguments[key] = answer
        return arguments[key]


def store_schemes(plugins: Iterable[object]) -> dict[str, Callable[[str], SessionStore]]:
    """Ask the plugins for their stores. This needs no event loop, and the first plugin wins."""
    schemes: dict[str, Callable[[str], SessionStore]] = {}
    for hook in Hooks(plugins, seconds=math.inf)["qi_stores"]:
        if inspect.iscoroutinefunction(hook._function):
            raise ConfigError(f"{hook.name} is async. Make it a plain function.")
        try:
            schemes = {**(hook._function() or {}), **schemes}  # type: ignore[dict-item]
        except Exception as error:
            raise HookError(f"The hook {hook.name} failed: {describe(error)}") from error
    return schemes


def _implementations(manager: pluggy.PluginManager, name: str) -> list[pluggy.HookImpl]:
    found: list[pluggy.HookImpl] = getattr(manager.hook, name).get_hookimpls()
    for implementation in found:
        where = f"{_plugin_name(implementation.plugin)}.{name}"
        if implementation.wrapper or implementation.hookwrapper:
            raise ConfigError(f"{where} is a wrapper. Use tryfirst or trylast instead.")
        if implementation.kwargnames:
            raise ConfigError(f"The arguments of {where} would not be passed. Remove the defaults.")
    return found[::-1]


def _check_plugin(manager: pluggy.PluginManager, plugin: object) -> None:
    """Refuse the slips that would leave a hook, perhaps a guard, silently uncalled."""
    name = _plugin_name(plugin)
    if inspect.isclass(plugin) or inspect.isfunction(plugin):
        raise ConfigError(f"{name} is not a plugin. Pass an object or a module, such as {name}().")
    for hook in _RETURNS:
        if hasattr(plugin, hook) and manager.parse_hookimpl_opts(plugin, hook) is None:
            raise ConfigError(f"{name}.{hook} would never be called. Decorate it with @hookimpl.")


def _plugin_name(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))
