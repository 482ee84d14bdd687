"""`make_context`, for calling a tool or a hook with no run around it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs

from qi_core._context import Context, Deps
from qi_core._limits import Limits
from qi_core._protocols import Model, Workspace
from qi_core._runtime.model_choice import NoModel
from qi_core._runtime.runtime import Runtime
from qi_core._session.session import Session
from qi_core._store import Metadata
from qi_core._tools import Tool
from qi_core._util.sync import sync
from qi_core.errors import ConfigError, InvalidInput
from qi_core.events import Event, Notice, ToolProgress

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")

_NONE: Any = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class RecordingContext(Context[Deps]):
    """A `Context` that keeps its events, and can call a tool. Get one from `make_context`."""

    events: list[Event]
    """Every event that was sent through this context, in order."""
    _loop: Any = attrs.field(init=False, default=None)

    @property
    def progress_reports(self) -> list[str]:
        """The text of each call of `progress`."""
        return [event.text for event in self.events if isinstance(event, ToolProgress)]

    @property
    def notices(self) -> list[str]:
        """The text of each call of `notify`."""
        return [event.text for event in self.events if isinstance(event, Notice)]

    async def call(self, tool: Tool, /, **arguments: Any) -> Any:
        """Call a plain or an async tool with this context, and return what its function returns.

        The arguments are normalized and validated as a model's are, and invalid ones raise
        `InvalidInput`. Whatever the tool raises is raised here. No approval is asked for.
        """
        if not isinstance(tool, Tool):
            raise InvalidInput(f"{tool!r} is not a Tool. Decorate the function with @tool.")
        try:
            bound = tool._bind(tool._prepare(arguments))
        except ValueError as error:
            raise InvalidInput(f"The arguments of {tool.name} are invalid: {error}") from None
        return await tool._call(bound, lambda: self)

    def call_sync(self, tool: Tool, /, **arguments: Any) -> Any:
        """The blocking form of `call`, for a test that is not async."""
        return sync(self.call(tool, **arguments))

    def _send(self, event: Event) -> None:
        self._emit(event)  # A list is safe in any thread, so this needs no event loop.


def make_context(
    *,
    context: T = _NONE,
    workspace: Workspace | None = None,
    model: Model | None = None,
    metadata: Metadata | None = None,
    state: Mapping[str, Any] | None = None,
    answer: str | None = None,
    limits: Limits | None = None,
) -> RecordingContext[T]:
    """Return a context for calling a tool or a hook alone, from a plain or an async test.

    The context has a new session in memory. It cannot start subagents, which need a run.

    Args:
        context: The value of `ctx.context`.
        workspace: Where the tool acts. By default this is the current folder.
        model: The model that answers `ctx.ask`, such as a `ScriptedModel`.
        metadata: The session's metadata.
        state: What `session.state` returns at first, by type.
        answer: The user's answer to the tool's question.
        limits: The value of `ctx.limits`.
    """
    runtime = Runtime(model=model, workspace=workspace, limits=limits)
    session = runtime.sessions.reserve(metadata=metadata)
    session._log.has_lease = True  # as in a turn. The session is in no store, so none is taken.
    no_model = NoModel(ConfigError('To answer ctx.ask, pass model=ScriptedModel("...").'))

    async def build() -> Context:
        for custom_type, data in (state or {}).items():
            await session._append(custom_type, data)
        chosen = await runtime.model_for() if model else no_model
        subagents = cast(Any, _NoSubagents(session))
        events = runtime._state.new_events()
        return runtime._state.context(session, chosen, events, {"context": context}, subagents)

    plain, events = sync(build()), list[Event]()
    fields = {
        str(field.alias): getattr(plain, field.name)
        for field in attrs.fields(Context)
        if field.init
    }
    fields |= {"call_id": "call_1", "answer": answer, "emit": events.append}
    return RecordingContext(**fields, events=events)


@attrs.frozen(eq=False, repr=False)
class _NoSubagents:
    """The `Subagents` of a context that has no run."""

    session: Session

    async def list(self) -> tuple[()]:
        return ()

    async def _refuse(self, *args: object, **kwargs: object) -> None:
        raise InvalidInput("A context from make_context has no subagents. Use Runtime.run.")

    start = send = wait = resume = stop = dismiss = _refuse
