"""Turning events into spans that follow OpenTelemetry's semantic conventions for generative AI.

An observer may lag behind the turn, so a span takes its times from the events, not from the clock.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from qi_core import Context, Usage, events
from qi_core.extensions._shared.redaction import MAX_NAME_CHARS, PrivateValue, error_code

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
"""The model providers that the conventions know by another name."""
_LANGFUSE_TYPES = {"invoke_agent": "agent", "chat": "generation", "execute_tool": "tool"}
_MAX_ENDED_TURNS = 1000

_Attributes = Mapping[str, Any]
_SessionKey = tuple[int, str | None]
"""The `id()` of a store and a session's id, since two tenants may use the same session id."""


@attrs.define
class _TurnSpans:
    """The open spans of one turn."""

    span: Span
    conversation_id: str
    step: Span | None = None
    tools: dict[str, Span] = attrs.Factory(dict)
    """The spans of the running tool calls, by call id."""


class SpanRecorder:
    """Starts and ends spans as events arrive. Call `set_provider` before the first event.

    Args:
        text: Whether spans include text, or only its size and digest.
        mask: Removes keys from the text, and from the data of plugins' events.
        langfuse_attributes: Attributes for every span. Unless this is None, spans also get the
            other attributes that Langfuse reads, and their text goes under Langfuse's names.
    """

    def __init__(
        self,
        *,
        text: bool,
        mask: Callable[[str], str] | None,
        langfuse_attributes: Mapping[str, str] | None = None,
    ) -> None:
        self._include_text = text
        self._mask = mask or str
        self._for_langfuse = langfuse_attributes is not None
        self._langfuse_attributes = langfuse_attributes or {}
        self._open_turns: dict[_SessionKey, _TurnSpans] = {}
        self._ended_turns: dict[_SessionKey, Span] = {}
        """The last turn of each recent session, as the parent for subagents that start later."""

    def set_provider(self, provider: trace.TracerProvider | None) -> None:
        """Make spans with this provider from now on. None means the global provider."""
        self._tracer = trace.get_tracer("qi_core", tracer_provider=provider)

    def record(self, event: events.Event, ctx: Context) -> None:
        """Start, change or end the spans that an event concerns."""
        if type(event) in (events.TextDelta, events.ToolCallDelta):
            return
        key = (id(ctx.session.store), event.session_id)
        if isinstance(event, events.TurnStart):
            self._open_turns[key] = self._start_turn(event, ctx)
        elif isinstance(event, events.SideCall):
            self._record_side_call(event, self._open_turns.get(key))
        elif isinstance(event, events.TurnEnd | events.TurnFailed):
            if turn := self._open_turns.pop(key, None):
                self._end_turn(event, turn)
                self._remember_ended_turn(key, turn.span)
        elif turn := self._open_turns.get(key):
            self._record_in_turn(event, turn)

    def _remember_ended_turn(self, key: _SessionKey, span: Span) -> None:
        self._ended_turns.pop(key, None)  # This makes the session the most recent one.
        # Only the span's identity is kept, so that its text can be freed.
        self._ended_turns[key] = trace.NonRecordingSpan(span.get_span_context())
        if len(self._ended_turns) > _MAX_ENDED_TURNS:
            del self._ended_turns[next(iter(self._ended_turns))]

    def _record_in_turn(self, event: events.Event, turn: _TurnSpans) -> None:
        match event:
            case events.Prompted():
                self._set_text(turn.span, "input", "gen_ai.input.messages", event.text, role="user")
            case events.StepStart():
                turn.step = self._start_chat(
                    event.model, event.time, turn.conversation_id, turn.span
                )
            case events.FallingBack(purpose="step") if turn.step:
                _end_span(turn.step, event.time, "fallback")
                turn.step = self._start_chat(
                    event.to_model, event.time, turn.conversation_id, turn.span
                )
            case events.StepEnd() if turn.step:
                self._end_step(event, turn.step)
                turn.step = None
            case events.ToolStart():
                turn.tools[event.call_id] = self._start_tool(event, turn)
            case events.ToolEnd():
                if span := turn.tools.pop(event.call_id, None):
                    self._set_text(span, "output", "gen_ai.tool.call.result", event.result.text)
                    _end_span(span, event.time, error_code(event.result))
            case _:
                if span_event := _span_event(event, self._mask):
                    span = turn.step or turn.span
                    span.add_event(*span_event, timestamp=_nanoseconds(event.time))

    def _start_turn(self, event: events.TurnStart, ctx: Context) -> _TurnSpans:
        session = ctx.session
        owner_key = (id(session.store), session.owner)
        parent: Span | None
        if owner_turn := self._open_turns.get(owner_key):
            parent = owner_turn.tools.get(event.parent_call or "", owner_turn.span)
        else:
            parent = self._ended_turns.get(owner_key)
        name = (ctx.assignment.name or "subagent")[:MAX_NAME_CHARS] if ctx.assignment else "qi"
        conversation_id = session.owner or session.id
        attributes = {
            "gen_ai.agent.name": name,
            "gen_ai.agent.id": session.id,
            **_model_attributes(event.model),
        }
        span = self._start_span(
            "invoke_agent", name, event.time, conversation_id, parent, attributes
        )
        return _TurnSpans(span, conversation_id)

    def _end_turn(self, event: events.TurnEnd | events.TurnFailed, turn: _TurnSpans) -> None:
        error = event.error if isinstance(event, events.TurnFailed) else None
        for span in [turn.step, *turn.tools.values()]:
            if span:
                _end_span(span, event.time, error or "aborted")
        if isinstance(event, events.TurnFailed):
            # The message counts as text, since it may quote the request.
            message = self._mask(event.message) if self._include_text else None
            _end_span(turn.span, event.time, error, message)
            return
        # Only the model calls carry tokens, or a backend would count them twice.
        turn.span.set_attribute("qi.status", event.status)
        finish_reason = "stop" if event.status == "completed" else event.status
        self._set_answer(turn.span, event.text, finish_reason)
        _end_span(turn.span, event.time)

    def _start_chat(
        self, model: str, time: float, conversation_id: str, parent: Span | None
    ) -> Span:
        attributes = _model_attributes(model)
        name = attributes["gen_ai.request.model"]
        return self._start_span("chat", name, time, conversation_id, parent, attributes)

    def _end_step(self, event: events.StepEnd, span: Span) -> None:
        self._set_usage(span, event.usage)
        span.set_attribute("gen_ai.response.finish_reasons", [event.finish_reason or ""])
        if event.first_token_ms is not None:
            span.set_attribute("gen_ai.response.time_to_first_chunk", event.first_token_ms / 1000)
            if self._for_langfuse:
                streaming_seconds = (event.duration_ms - event.first_token_ms) / 1000
                first_token = datetime.fromtimestamp(event.time - streaming_seconds, UTC)
                span.set_attribute(
                    "langfuse.observation.completion_start_time", f'"{first_token.isoformat()}"'
                )
        self._set_answer(span, event.text, event.finish_reason or "")
        _end_span(span, event.time)

    def _record_side_call(self, event: events.SideCall, turn: _TurnSpans | None) -> None:
        start_time = event.time - event.duration_ms / 1000
        if turn:
            span = self._start_chat(event.model, start_time, turn.conversation_id, turn.span)
        else:
            span = self._start_chat(event.model, start_time, event.session_id, None)
        span.set_attribute("qi.purpose", event.purpose)
        self._set_usage(span, event.usage)
        _end_span(span, event.time)

    def _start_tool(self, event: events.ToolStart, turn: _TurnSpans) -> Span:
        name = event.name[:MAX_NAME_CHARS]
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
        }
        span = self._start_span(
            "execute_tool", name, event.time, turn.conversation_id, turn.span, attributes
        )
        self._set_text(span, "input", "gen_ai.tool.call.arguments", dict(event.arguments))
        return span

    def _start_span(
        self,
        operation: str,
        name: str,
        time: float,
        conversation_id: str,
        parent: Span | None,
        attributes: _Attributes,
    ) -> Span:
        """Start a span. The default parent is the host's current span, which this task inherits."""
        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": conversation_id}
        if self._for_langfuse:
            common["session.id"] = conversation_id
            common["langfuse.observation.type"] = _LANGFUSE_TYPES[operation]
            common |= self._langfuse_attributes
        return self._tracer.start_span(
            f"{operation} {name}",
            context=trace.set_span_in_context(parent) if parent else None,
            kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes={**common, **attributes},
            start_time=_nanoseconds(time),
        )

    def _set_usage(self, span: Span, usage: Usage) -> None:
        counts = {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "qi.cost_usd": usage.cost,
        }
        span.set_attributes({key: count for key, count in counts.items() if count})
        if usage.cost and self._for_langfuse:
            span.set_attribute("langfuse.observation.cost_details", f'{{"total":{usage.cost}}}')

    def _set_answer(self, span: Span, text: str, finish_reason: str) -> None:
        message = {"role": "assistant", "finish_reason": finish_reason}
        self._set_text(span, "output", "gen_ai.output.messages", text, **message)

    def _set_text(self, span: Span, side: str, key: str, value: object, **message: str) -> None:
        """Give a span the size and digest of its input or output, and the text if it is included.

        Args:
            side: "input" or "output".
            key: The attribute that the conventions have for the text.
            message: If there are any such fields, the text is wrapped in a message with them.
        """
        if not span.is_recording():
            return
        chars, digest = PrivateValue(value).measure()
        span.set_attributes({f"qi.{side}.chars": chars, f"qi.{side}.sha256": digest})
        if not self._include_text:
            return
        content = PrivateValue(value).masked(self._mask)
        if self._for_langfuse:
            key = f"langfuse.observation.{side}"
        elif message:
            content = [{**message, "parts": [{"type": "text", "content": content}]}]
        span.set_attribute(key, PrivateValue(content).text)


def _end_span(
    span: Span, time: float, error: str | None = None, message: str | None = None
) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR, message)
    span.end(_nanoseconds(time))


def _model_attributes(full_name: str) -> dict[str, str]:
    provider, _, name = full_name.partition("/")
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": name,
    }


def _span_event(event: events.Event, mask: Callable[[str], str]) -> tuple[str, _Attributes] | None:
    """Return the name and attributes with which to add an event to a span, or None to skip it."""
    match event:
        case events.Retrying():
            return "retry", {"attempt": event.attempt, "delay": event.delay}
        case events.ToolPending():
            return "approval", {"gen_ai.tool.name": event.name[:MAX_NAME_CHARS]}
        case events.Compacted():
            sizes = {"tokens_before": event.tokens_before, "tokens_after": event.tokens_after}
            return "compaction", {"method": event.method, **sizes}
        case events.PluginEvent():
            data = PrivateValue(event.data).masked(mask)
            return event.name, {key: _attribute_value(value) for key, value in data.items()}
    return None


def _attribute_value(value: object) -> bool | int | float | str:
    """Return a scalar as it is, and any other value as JSON, since attributes cannot be nested."""
    return value if isinstance(value, bool | int | float | str) else PrivateValue(value).text


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
