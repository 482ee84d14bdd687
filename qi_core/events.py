"""What a run reports as it goes.

A turn opens with `TurnStart` and closes with `TurnEnd` or `TurnFailed`. Between them, each step
is a `StepStart`, its deltas, a `StepEnd`, and then its tools. A follow-up is a further turn of the
same run. Later releases may add events and fields, so pass over what you do not know.
"""

import hashlib
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import attrs

from qi_core._messages import (
    CompactionReason,
    SubagentStatus,
    ThinkingLevel,
    ToolResult,
    TurnStatus,
    Usage,
)
from qi_core._util.text_and_json import dump_line, dumps, loads
from qi_core.errors import InvalidInput

__all__ = [
    "AgentMessage",
    "Compacted",
    "Compacting",
    "Event",
    "Notice",
    "PluginEvent",
    "Prompted",
    "Retrying",
    "SideCall",
    "Steered",
    "StepEnd",
    "StepStart",
    "SubagentEvent",
    "TextDelta",
    "ThinkingDelta",
    "TitleSet",
    "ToolEnd",
    "ToolPending",
    "ToolProgress",
    "ToolStart",
    "TurnEnd",
    "TurnFailed",
    "TurnStart",
]


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events."""

    kind: ClassVar[str]
    """The name of its class in JSON, such as `text_delta`."""
    session_id: str
    time: float = attrs.field(factory=time.time, eq=False, repr=False)
    """When it happened, in Unix seconds. An observer may hear of it later."""

    def to_json(self) -> str:
        """Return one line of JSON: an object with `kind` and this event's fields, but `time`."""
        return dump_line(self._fields())[:-1].decode()

    def _fields(self) -> dict[str, Any]:
        fields = attrs.asdict(self, value_serializer=_by_digest)
        del fields["time"]
        return {"kind": self.kind, **fields}


def _by_digest(owner: object, field: object, value: object) -> object:
    """An image is named as the blob in which it is stored."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else value


@attrs.frozen(kw_only=True)
class TurnStart(Event):
    """The turn has begun, with this model and thinking level."""

    kind = "turn_start"
    model: str
    thinking: ThinkingLevel | None
    turns_before: int = 0
    """How many the branch already has. One that is resumed is among them."""
    resumed: bool = False
    """Whether it goes on with the last turn, whose usage so far then counts in `TurnEnd`."""
    parent_call: str | None = None
    """In a subagent, the id of its parent's call, if that waits for it."""


@attrs.frozen(kw_only=True)
class Prompted(Event):
    """The turn's prompt is in the session, as the plugins have left it."""

    kind = "prompted"
    text: str
    attachments: Sequence[Mapping[str, Any]] = ()
    """Each has a `name`, a `media_type`, its size in `bytes`, and the digest of its `blob`."""


@attrs.frozen(kw_only=True)
class StepStart(Event):
    """The model is asked for its next reply. If that never comes whole, no `StepEnd` follows."""

    kind = "step_start"
    model: str


@attrs.frozen(kw_only=True)
class TextDelta(Event):
    """The next piece of what the model says."""

    kind = "text_delta"
    text: str


@attrs.frozen(kw_only=True)
class ThinkingDelta(Event):
    """The next piece of the model's reasoning."""

    kind = "thinking_delta"
    text: str


@attrs.frozen(kw_only=True)
class Retrying(Event):
    """The request failed, or its reply was cut off, and is sent again in `delay` seconds.

    Discard this step's deltas.
    """

    kind = "retrying"
    attempt: int
    """How many tries have failed, from 1."""
    delay: float
    reason: str


@attrs.frozen(kw_only=True)
class StepEnd(Event):
    """The model's reply is whole and stored. `usage` is that of this step alone."""

    kind = "step_end"
    text: str
    finish_reason: str | None
    """As in OpenAI's chat API, such as `stop`, `tool_calls` or `length`."""
    usage: Usage
    duration_ms: int = attrs.field(default=0, eq=False)
    """From `StepStart` to the reply's end, retries included."""
    first_token_ms: int | None = attrs.field(default=None, eq=False)
    """From `StepStart` to the first text, thinking or call of this reply, if it has any."""


@attrs.frozen(kw_only=True)
class SideCall(Event):
    """A model has answered a request that is no step: for a summary, or a plugin's question."""

    kind = "side_call"
    purpose: str
    """`summary`, `plugin`, `keepalive`, or `cut_reply` for a reply that is asked for again."""
    model: str
    usage: Usage
    duration_ms: int = attrs.field(eq=False)


@attrs.frozen(kw_only=True)
class Steered(Event):
    """A message from `Run.steer` is stored, and the next request has it."""

    kind = "steered"
    text: str
    attachments: Sequence[Mapping[str, Any]] = ()
    """As in `Prompted`."""


@attrs.frozen(kw_only=True)
class AgentMessage(Event):
    """Another agent's report or message is stored, and the next request has it."""

    kind = "agent_message"
    sender: str
    """What the model is told the sender is called."""
    text: str
    subagent: str | None = None
    """Its id, if it is one of this session's subagents."""
    status: SubagentStatus | None = None
    """How the subagent has ended, if this is its report."""


@attrs.frozen(kw_only=True)
class SubagentEvent(Event):
    """An event of one of this session's subagents. Its `ToolPending` comes as the session's own."""

    kind = "subagent_event"
    subagent: str
    """Its id."""
    title: str
    event: Event

    def _fields(self) -> dict[str, Any]:
        return {**super()._fields(), "event": self.event._fields()}


@attrs.frozen(kw_only=True)
class ToolPending(Event):
    """A call waits for a decision, and that is stored. The fields are those of `PendingCall`."""

    kind = "tool_pending"
    call_id: str
    name: str
    arguments: Mapping[str, Any]
    reason: str
    question: str | None
    subagent: str | None = None


@attrs.frozen(kw_only=True)
class ToolStart(Event):
    """A call is run or refused, and waits no longer. A `ToolEnd` follows."""

    kind = "tool_start"
    call_id: str
    name: str
    arguments: Mapping[str, Any]
    approved: bool | None = None
    """The decision on it, if it has waited for one."""


@attrs.frozen(kw_only=True)
class ToolProgress(Event):
    """A running tool reports. These are not stored, and are dropped while a reader lags."""

    kind = "tool_progress"
    call_id: str
    text: str


@attrs.frozen(kw_only=True)
class ToolEnd(Event):
    """A call has its result, as the model will see it."""

    kind = "tool_end"
    call_id: str
    name: str
    result: ToolResult
    duration_ms: int


@attrs.frozen(kw_only=True)
class Compacting(Event):
    """A model is asked for a summary. `Compacted` follows, or a `Notice` if that fails."""

    kind = "compacting"
    reason: CompactionReason
    """With "turn_end", the last `StepEnd` had the turn's answer."""
    tokens: int
    """The size of the request before it."""


@attrs.frozen(kw_only=True)
class Compacted(Event):
    """The next request is smaller, by a step that is stored. The sizes are estimates."""

    kind = "compacted"
    method: Literal["offload", "clear", "summary"]
    """Large results were shortened, old ones cleared, or older history summarised."""
    tokens_before: int
    tokens_after: int


@attrs.frozen(kw_only=True)
class Notice(Event):
    """Something that a person should know, and that does not stop the run."""

    kind = "notice"
    text: str
    suggests: str = ""
    """The name of a command whose `Command.suggest` makes the same suggestion in a dialog. A front
    end that shows such dialogs skips the notice. This field is not in the JSON."""

    def _fields(self) -> dict[str, Any]:
        fields = super()._fields()
        del fields["suggests"]
        return fields


@attrs.frozen(kw_only=True)
class PluginEvent(Event):
    """What a plugin or the host has told of with `emit`, such as `mode.change`."""

    kind = "plugin_event"
    name: str
    data: Mapping[str, Any] = attrs.Factory(dict)
    """Names, ids and counts, which the audit log and traces keep as they are."""
    text: str | None = None
    """What a person, a model or a program wrote. Those keep it only if they are asked to."""

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w-]+(\.[\w-]+)*", self.name)):
            raise InvalidInput(f"{self.name!r:.60} cannot name an event. Write as in deploy.start.")
        if not isinstance(self.text, str | None):
            raise InvalidInput("An event's text must be a string. Put other values in its data.")
        try:  # a copy, since observers read it later
            object.__setattr__(self, "data", loads(dumps({**self.data})))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"An event's data must be a JSON object: {error}.") from None
        for key in self.data.keys() & {"text", "input", "output"}:
            raise InvalidInput(f"An event's data cannot have the key {key}. Give that as text=.")


@attrs.frozen(kw_only=True)
class TitleSet(Event):
    """A plugin has named the session, which had no name."""

    kind = "title_set"
    title: str


@attrs.frozen(kw_only=True)
class TurnEnd(Event):
    """The turn is stored, and the session is free unless a follow-up comes next."""

    kind = "turn_end"
    status: TurnStatus
    text: str
    usage: Usage
    """That of the whole turn, from its prompt on."""


@attrs.frozen(kw_only=True)
class TurnFailed(Event):
    """The turn failed. The error, whose class is named in `error`, is raised next."""

    kind = "turn_failed"
    error: str
    message: str
