"""Tools: what the model is told about one, and how its arguments are checked."""

import asyncio
import copy
import inspect
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import attrs

from qi_core._context import Context
from qi_core._messages import Ask
from qi_core._util.aio import ThreadOutcome, start_thread, thread_result
from qi_core._util.schemas import (
    first_sentence,
    generator_without_titles,
    schema_checker,
    validation_error,
)
from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError, ToolError

ToolFunction = Callable[..., Any]
Cost = Literal["low", "medium", "high"]
Overlap = bool | Callable[[Mapping[str, Any]], bool]
Approval = bool | Callable[[Mapping[str, Any]], bool | Ask]


class Bound(NamedTuple):
    """Arguments that passed validation."""

    arguments: Json
    """As JSON, after any coercion, so that a guard judges what the tool will really get."""
    args: tuple[Any, ...]
    kwargs: Json


class _Abandoned(NamedTuple):
    """A call that timed out or was aborted, and whose thread is still running."""

    key: tuple[object, ...]
    """Its process, session and tool."""
    may_overlap: bool


_abandoned: dict[ThreadOutcome, _Abandoned] = {}
"""Kept for the whole process, since a session's next turn may be on another runtime."""


@attrs.frozen(kw_only=True, eq=False)
class Tool:
    """Something that the model can call. `@tool` makes one from a typed function.

    Built directly, `parameters` is a JSON schema of an object, and `function` gets the validated
    arguments as one dict, then the `Context` if it has an argument named `ctx`.

    The function may be async; a plain one runs in a thread. It returns text, a `ToolResult`, a
    value to be sent as JSON, or an `Assignment`, whose subagent's report is then the result. What
    it raises becomes an error result for the model.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    function: ToolFunction
    read_only: bool = False
    """It changes nothing, so the log need not record that it started."""
    concurrent: Overlap = attrs.Factory(lambda self: self.read_only, takes_self=True)
    """It may overlap with other such calls of the same reply. By default, if it is read-only.
    Or a plain function that tells that from the call's arguments, as the model wrote them."""
    approval: Approval = False
    """Whether a call waits until someone allows it; or a plain function that gets the call's
    arguments as one dict, and returns that or an `Ask`."""
    timeout: float | None = None
    """Seconds; None for `Limits.tool_timeout`."""
    max_result_chars: int | None = None
    """None for `Limits.result_chars`."""
    cost: Cost | None = None
    """How much of the context a result tends to take. `coding()` tells the model."""
    deferred: bool = False
    """It is offered to a session only once the model has found it with `tool_search`."""
    replaces: bool = False
    """It takes the place of another tool of its name, which is otherwise an error."""

    _bind: Callable[[Json], Bound] = attrs.field(init=False, repr=False)
    _context_argument: str | None = attrs.field(init=False, repr=False)
    _wire: Json = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool. Use up to 64 letters, digits, '_' and '-'."
            )
        if self.cost not in (None, *typing.get_args(Cost)):
            raise ConfigError(
                f"Tool {self.name} has the cost {self.cost!r}. Use low, medium or high."
            )
        parameters = self.parameters
        bind = parameters.bind if isinstance(parameters, _Signature) else self._schema_binder()
        wire = {"name": self.name, "description": self.description, "parameters": dict(parameters)}
        object.__setattr__(self, "_bind", bind)
        object.__setattr__(self, "_context_argument", context_argument(self.function))
        object.__setattr__(self, "_wire", {"type": "function", "function": wire})

    def _schema_binder(self) -> Callable[[Json], Bound]:
        if self.parameters.get("type") != "object":
            raise ConfigError(f'The parameters of tool {self.name} need "type": "object".')
        check = schema_checker(self.parameters, f"tool {self.name}")

        def bind(arguments: Json) -> Bound:
            check(arguments)
            # A copy, so that a tool that changes its arguments cannot change the record.
            return Bound(arguments, (copy.deepcopy(arguments),), {})

        return bind

    async def _call(self, bound: Bound, ctx: Callable[[], Context]) -> Any:
        extra = {self._context_argument: ctx()} if self._context_argument else {}
        function = partial(self.function, *bound.args, **bound.kwargs, **extra)
        if inspect.iscoroutinefunction(function):
            return await function()
        if _abandoned:
            await self._wait_for_abandoned(bound, ctx())
        outcome = start_thread(function)
        try:
            return await thread_result(outcome)
        finally:
            # After a timeout or an abort. A thread cannot be stopped, unless it has yet to begin.
            if not (outcome.cancel() or outcome.done()):
                _abandoned[outcome] = _Abandoned(
                    self._key(ctx()), self._may_overlap(bound.arguments)
                )
                outcome.add_done_callback(_abandoned.pop)

    async def _wait_for_abandoned(self, bound: Bound, ctx: Context) -> None:
        """Wait for the session's earlier calls of this tool that this call may not overlap."""
        key, may_overlap = self._key(ctx), self._may_overlap(bound.arguments)
        usual = ctx.limits.tool_timeout
        # The wait counts against the call's timeout, so it leaves half of that for the work.
        seconds = min(usual, usual if self.timeout is None else self.timeout) / 2
        try:
            async with asyncio.timeout(seconds):
                for outcome, earlier in _abandoned.copy().items():
                    if earlier.key == key and not (may_overlap and earlier.may_overlap):
                        await asyncio.wrap_future(outcome)
        except TimeoutError:
            raise ToolError(
                f"Not run: an earlier call of {self.name} timed out or was interrupted, and is "
                "still running. The two may not overlap, so try again later."
            ) from None

    def _key(self, ctx: Context) -> tuple[object, ...]:
        # The nonce tells apart two tenants' sessions of one id. A forked child has no old threads.
        return os.getpid(), ctx.session.id, ctx.session._log.nonce, self.name

    def _may_overlap(self, arguments: Json) -> bool:
        try:
            concurrent = self.concurrent
            return bool(concurrent(arguments) if callable(concurrent) else concurrent)
        except Exception:  # the arguments may be still to be validated
            return False


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    read_only: bool
    concurrent: Overlap
    approval: Approval
    timeout: float | None
    max_result_chars: int | None
    cost: Cost | None
    deferred: bool
    replaces: bool


@overload
def tool(function: ToolFunction, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[ToolFunction], Tool]: ...
def tool(
    function: ToolFunction | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[ToolFunction], Tool]:
    """Make a `Tool` of a function: `@tool`, or `@tool(read_only=True)` with any of its options.

    The signature gives the schema, and the docstring the description. Describe or constrain one
    argument with `Annotated[int, pydantic.Field(...)]`. An argument that is named `ctx`, or
    annotated as `Context`, gets the context and is hidden from the model.
    """
    if function is None:
        return lambda function: tool(function, **options)
    options.setdefault("name", getattr(function, "__name__", ""))
    options.setdefault("description", inspect.getdoc(function) or "")
    return Tool(parameters=_Signature(function), function=function, **options)


class _Signature(dict[str, Any]):
    """The JSON schema of a function's arguments, and the validator that it was made from."""

    def __init__(self, function: ToolFunction) -> None:
        import pydantic

        def collect(**kwargs: Any) -> Json:
            return kwargs

        name = getattr(function, "__name__", repr(function))
        parameters = dict(inspect.signature(function).parameters)
        parameters.pop(context_argument(function) or "", None)
        if any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()
        ):
            raise ConfigError(f"Tool {name} must take named arguments: no *args, **kwargs or '/'.")
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            # pydantic validates by calling, so it gets a twin that only hands the values back.
            collect.__annotations__ = {key: hints.get(key, Any) for key in parameters}
            collect.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
                [p.replace(kind=p.KEYWORD_ONLY) for p in parameters.values()]
            )
            self._adapter = pydantic.TypeAdapter[Json](typing.cast(Any, collect))
            super().__init__(self._adapter.json_schema(schema_generator=generator_without_titles()))
        except (NameError, TypeError, pydantic.PydanticUserError) as error:
            raise ConfigError(
                f"Tool {name} has an argument with no JSON schema: {first_sentence(error)}. "
                "Use types that pydantic knows, defined at the top of the module."
            ) from error

    def bind(self, arguments: Json) -> Bound:
        import pydantic_core

        try:
            values = self._adapter.validate_python(arguments)
        except pydantic_core.ValidationError as error:
            # Models often send null for an optional argument that they mean to leave out.
            refused = {found["loc"][:1] for found in error.errors()}
            nulls = {key for key, value in arguments.items() if value is None and (key,) in refused}
            if nulls := nulls - set(self.get("required", ())):
                return self.bind({key: arguments[key] for key in arguments if key not in nulls})
            raise validation_error(error) from None
        given = {key: values.get(key, value) for key, value in arguments.items()}
        return Bound(pydantic_core.to_jsonable_python(given, fallback=str), (), values)


def context_argument(function: ToolFunction) -> str | None:
    """Return the name of the argument by which a function asks for the `Context`."""
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "ctx" or parameter.annotation in (Context, "Context", "qi_core.Context"):
            return name
    return None


def index_tools(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Return tools by name, or raise ConfigError if one is not a tool or two share a name."""
    indexed: dict[str, Tool] = {}
    for item in tools:
        if not isinstance(item, Tool):
            raise ConfigError(f"{item!r} is not a Tool. Decorate the function with @tool.")
        other = indexed.setdefault(item.name, item)
        if other is not item and item.replaces == other.replaces:
            raise ConfigError(f"Two tools are named {item.name}. Rename one, or leave it out.")
        if item.replaces:
            indexed[item.name] = item
    return indexed
