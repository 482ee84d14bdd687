"""Calling the plugins' hooks: in order, plain or async, in time, and with their answers checked."""

import asyncio
import inspect
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, cast

import attrs
import pluggy

from qi_core._hooks.specs import GUARDS, PROVIDERS, RETURNS, RULES, SET_UP, Specs, Stop
from qi_core._session.session import SOURCE
from qi_core._util.aio import call_off_loop, describe, is_own_cancellation
from qi_core.errors import ConfigError, HookError, QiError, StoreError


@attrs.define(eq=False)
class Plugin:
    """A plugin's object, with the name that the user knows it by."""

    hooks: object
    name: str
    discovered: bool = False
    """Whether it was only found, and nobody asked for it by name."""
    problem: str | None = None
    """Why it is left out."""
    remedy: str = ""
    """How to do without it, if it was loaded from the settings or found."""
    withheld: Container[str] = ()
    """The names of those of its tools that are not wanted."""

    @classmethod
    def of(cls, given: object) -> "Plugin":
        if isinstance(given, cls):
            return given
        return cls(given, str(getattr(given, "__name__", type(given).__name__)))

    @property
    def dispensable(self) -> bool:
        return self.discovered and not any(hasattr(self.hooks, name) for name in GUARDS)

    def fail(self, error: QiError) -> None:
        """Leave the plugin out if a run can do without it, and otherwise raise the error."""
        if not self.dispensable:
            raise self.with_remedy(error)
        self.problem = f"The plugin {self.name} is left out. {error}"

    def with_remedy(self, error: QiError) -> QiError:
        """Add how to turn the plugin off, since the user may not even know that it is there."""
        if not self.remedy:
            return error
        kind = HookError if isinstance(error, HookError) else ConfigError
        explained = kind(f"{str(error).rstrip('.')}. {self.remedy}")
        explained.__cause__ = error.__cause__
        return explained


def usable(given: object) -> Plugin:
    """Refuse a plugin that would do nothing in a `Runtime`, since it may be meant as a guard."""
    plugin = Plugin.of(given)
    was_set_up = plugin is given
    if not was_set_up and [it for it in RETURNS if hasattr(given, it)] == ["qi_setup"]:
        raise ConfigError(
            f"The plugin {plugin.name} has only qi_setup, which a Runtime does not call. Pass "
            "what that returns, as in extensions=plugin.qi_setup(Config()), or use load_runtime."
        )
    return plugin


class Hook:
    """One plugin's implementation of one hook."""

    def __init__(self, hook: str, owner: Plugin, found: pluggy.HookImpl, seconds: float) -> None:
        self.owner = owner
        self.plugin = owner.name
        self.name = f"{self.plugin}.{hook}"
        self._function = found.function
        self.argnames = found.argnames
        self._returns = RETURNS[hook]
        self._rule = RULES.get(hook)
        self._provides = hook in PROVIDERS
        self._sets_up = hook in SET_UP
        self._may_refuse_start = hook == "qi_notices"
        self._withheld = owner.withheld if hook == "qi_tools" else ()
        self._lists = self._returns == (Iterable,)
        seconds = max(seconds, getattr(owner.hooks, "hook_timeout", 0))
        self._seconds = math.inf if hook in ("qi_during_turn", "qi_compact") else seconds
        # Nothing can interrupt a plain function on the loop, and these must give way in time.
        self._off_loop = hook in ("qi_check_tool", "qi_during_turn")

    async def __call__(self, **available: Any) -> Any:
        """Return the hook's answer, or raise HookError if it fails or answers the wrong thing."""
        if self.owner.problem:
            return None
        args = [available[name] for name in self.argnames]
        source = SOURCE.set(self.plugin)
        try:
            answer = (
                call_off_loop(self._function, *args) if self._off_loop else self._function(*args)
            )
            if inspect.isawaitable(answer):
                answer = await self._in_time(answer)
            return self._checked(answer)
        except (Exception, asyncio.CancelledError) as error:
            if is_own_cancellation(error) or isinstance(error, StoreError):
                raise
            if self._may_refuse_start and isinstance(error, ConfigError):
                raise
            return self._failed(error, HookError)
        finally:
            SOURCE.reset(source)

    def now(self, **available: Any) -> Any:
        """Do the same with no event loop. The hook may raise `ConfigError`."""
        if self.owner.problem:
            return None
        try:
            if inspect.iscoroutinefunction(self._function):
                raise ConfigError(f"{self.name} is async. Make it a plain function.")
            return self._checked(self._function(*[available[name] for name in self.argnames]))
        except Exception as error:
            return self._failed(error, HookError, ConfigError)

    def _checked(self, answer: Any) -> Any:
        if answer is None:
            return None
        if not isinstance(answer, self._returns):
            expected = ", ".join(kind.__name__ for kind in self._returns)
            raise HookError(
                f"The hook {self.name} returned {type(answer).__name__}. Return {expected} or None."
            )
        if self._lists and not isinstance(answer, str):
            # Here, where a generator's failure is the hook's.
            answer = list(cast(Iterable[Any], answer))
        if self._rule and not self._rule[0](answer):
            raise HookError(f"The hook {self.name} must return {self._rule[1]}.")
        return [it for it in answer if it.name not in self._withheld] if self._withheld else answer

    def _failed(self, error: BaseException, *fit_to_show: type[QiError]) -> Any:
        if not isinstance(error, fit_to_show):
            cause, error = error, HookError(f"The hook {self.name} failed: {describe(error)}")
            error.__cause__ = cause
        if self._sets_up:
            raise self.owner.with_remedy(error)
        if not self._provides:
            raise error
        self.owner.fail(error)

    async def _in_time(self, answer: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                return await answer
        except TimeoutError:
            if not deadline.expired():
                raise
        raise HookError(
            f"The hook {self.name} took over {self._seconds:g} s. "
            "Make it quicker, or raise Limits.hook_timeout."
        )


class Hooks:
    """The hooks of some plugins. pluggy registers and validates them; the calls are ours."""

    def __init__(self, plugins: Iterable[object], *, seconds: float = math.inf) -> None:
        self._plugins = [*map(Plugin.of, plugins)]
        self._told: set[str] = set()
        self._tools: Sequence[Any] = ()
        self.tool_sources: dict[str, str] = {}
        """The plugin that provided each tool."""
        manager = pluggy.PluginManager("qi_core")
        manager.add_hookspecs(Specs)
        owners = {id(it.hooks): it for it in self._plugins}
        try:
            for plugin in reversed(self._plugins):  # pluggy calls the last one first
                if not plugin.problem:
                    _check_plugin(manager, plugin)
                    manager.register(plugin.hooks, name=f"{plugin.name} at {id(plugin.hooks):#x}")
            manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"{cause}. The hooks are {', '.join(RETURNS)}.") from None
        self._hooks = {
            name: [
                _hook(name, owners[id(found.plugin)], found, seconds)
                for found in reversed(getattr(manager.hook, name).get_hookimpls())
            ]
            for name in RETURNS
        }

    def __getitem__(self, name: str) -> Sequence[Hook]:
        return self._hooks[name]

    async def collect(self, name: str, **arguments: Any) -> list[Any]:
        """Return every plugin's answer but None."""
        answers = [await hook(**arguments) for hook in self._hooks[name]]
        return [answer for answer in answers if answer is not None]

    async def gather(
        self,
        name: str,
        check: Callable[[list[Any]], object],
        beside: Iterable[Any] = (),
        **arguments: Any,
    ) -> list[tuple[str, Any]]:
        """Return the things that the plugins provide, each after its plugin's name.

        `check` raises if some cannot stand together. The fault is then a discovered plugin's.
        """
        answers = {hook: await hook(**arguments) or [] for hook in self._hooks[name]}
        accepted = [*beside]
        for hook in sorted(
            answers, key=lambda hook: (hook.owner.discovered, hook.owner.dispensable)
        ):
            try:
                check([*accepted, *answers[hook]])
            except ConfigError as error:
                if name in SET_UP:
                    raise hook.owner.with_remedy(error) from None
                hook.owner.fail(error)
                answers[hook] = []
            accepted += answers[hook]
        return [(hook.plugin, item) for hook, items in answers.items() for item in items]

    async def review_tools(self, tools: Sequence[Any]) -> None:
        """Let the plugins check their settings against the tools, before any is excluded."""
        self._tools = tuple(tools)
        for hook in self._hooks["qi_notices"]:
            if "tools" in hook.argnames:
                await hook(tools=self._tools)

    def by_name(self, name: str) -> dict[str, Any]:
        """Join the mappings that a plain hook returns. The first plugin wins."""
        answers = [hook.now() or {} for hook in self._hooks[name]]
        return {key: value for answer in reversed(answers) for key, value in answer.items()}

    def mask(self, text: str) -> str:
        """Pass text through every `qi_mask` hook."""
        for hook in self._hooks["qi_mask"]:
            if (masked := hook.now(text=text)) is not None:
                text = masked
        return text

    async def transform(self, name: str, key: str, **arguments: Any) -> Any:
        """Pass the argument `key` through each plugin in turn. A `Stop` ends the chain."""
        for hook in self._hooks[name]:
            answer = await hook(**arguments)
            if isinstance(answer, Stop):
                return answer
            if answer is not None:
                arguments[key] = answer
        return arguments[key]

    async def notices(self) -> list[str]:
        """Return what is wrong at present."""
        answers = await self.collect("qi_notices", tools=self._tools)
        texts = [text for texts in answers for text in texts]
        return [*dict.fromkeys([*texts, *(it.problem for it in self._plugins if it.problem)])]

    async def news(self) -> list[str]:
        """Return those of the notices that were not there the last time."""
        if not self._hooks["qi_notices"] and not any(it.problem for it in self._plugins):
            return []
        notices = await self.notices()
        told, self._told = self._told, set(notices)
        return [text for text in notices if text not in told]


def _hook(name: str, owner: Plugin, found: pluggy.HookImpl, seconds: float) -> Hook:
    if found.wrapper or found.hookwrapper:
        raise ConfigError(f"{owner.name}.{name} is a wrapper. Use tryfirst or trylast instead.")
    if found.kwargnames:
        raise ConfigError(
            f"The arguments of {owner.name}.{name} would not be passed. Remove the defaults."
        )
    return Hook(name, owner, found, seconds)


def _check_plugin(manager: pluggy.PluginManager, plugin: Plugin) -> None:
    """Refuse the slips that would leave a hook, perhaps a guard, silently uncalled."""
    name, hooks = plugin.name, plugin.hooks
    if inspect.isclass(hooks) or inspect.isfunction(hooks):
        raise ConfigError(f"{name} is not a plugin. Pass an object or a module, such as {name}().")
    for hook in RETURNS:
        if hasattr(hooks, hook) and manager.parse_hookimpl_opts(hooks, hook) is None:
            raise ConfigError(f"{name}.{hook} would never be called. Decorate it with @hookimpl.")
