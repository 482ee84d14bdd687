"""From events to spans, in OpenTelemetry's semantic conventions for generative AI.

An observer runs beside the turn, so each span takes its times from the events, not from the clock.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from qi_core import Context, Usage, events
from qi_core.extensions._shared.redaction import MAX_NAME_CHARS, Mask, PrivateValue, error_code

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
"""Those that the conventions know by another name."""
_LANGFUSE_TYPES = {"invoke_agent": "agent", "chat": "generation", "execute_tool": "tool"}
_RECENT_SESSIONS = 1000

_Attributes = Mapping[str, Any]


@attrs.define
class _Turn:
    """The spans of a turn that are open."""

    span: Span
    conversation: str
    step: Span | None = None
    tools: dict[str, Span] = attrs.Factory(dict)


class Spans:
    """With `labels`, they have what Langfuse reads too. `use` gives them their provider."""

    def __init__(
        self, *, text: bool, mask: Mask | None, labels: Mapping[str, str] | None = None
    ) -> None:
        self._text = text
        self._mask = mask or str
        self._labels = labels
        self._turns: dict[tuple[int, str | None], _Turn] = {}
        """By store and session, since two tenants may have sessions of one id."""
        self._ended: dict[tuple[int, str | None], Span] = {}
        """The last turn of recent sessions, whose subagents may start later."""

    def use(self, provider: trace.TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("qi_core", tracer_provider=provider)

    def hear(self, event: events.Event, ctx: Context) -> None:
        if type(event) is events.TextDelta:
            return
        key = id(ctx.session.store), event.session_id
        if isinstance(event, events.TurnStart):
            self._turns[key] = self._start_turn(event, ctx)
        elif isinstance(event, events.SideCall):
            self._side_call(event, self._turns.get(key))
        elif isinstance(event, events.TurnEnd | events.TurnFailed):
            if turn := self._turns.pop(key, None):
                self._end_turn(event, turn)
                self._remember(key, turn.span)
        elif turn := self._turns.get(key):
            self._within(event, turn)

    def _remember(self, key: tuple[int, str], span: Span) -> None:
        self._ended.pop(key, None)
        self._ended[key] = trace.NonRecordingSpan(span.get_span_context())  # without its text
        if len(self._ended) > _RECENT_SESSIONS:
            del self._ended[next(iter(self._ended))]

    def _within(self, event: events.Event, turn: _Turn) -> None:
        match event:
            case events.Prompted():
                self._write(turn.span, "input", "gen_ai.input.messages", event.text, role="user")
            case events.StepStart():
                turn.step = self._start_chat(event.model, event.time, turn.conversation, turn.span)
            case events.StepEnd() if turn.step:
                self._end_step(event, turn.step)
                turn.step = None
            case events.ToolStart():
                turn.tools[event.call_id] = self._start_tool(event, turn)
            case events.ToolEnd(result=result) if span := turn.tools.pop(event.call_id, None):
                self._write(span, "output", "gen_ai.tool.call.result", result.text)
                self._end(span, event.time, error_code(result))
            case _ if moment := _moment(event, self._mask):
                (turn.step or turn.span).add_event(*moment, timestamp=_nanoseconds(event.time))

    def _start_turn(self, event: events.TurnStart, ctx: Context) -> _Turn:
        session = ctx.session
        parent = self._ended.get(owner := (id(session.store), session.owner))
        if above := self._turns.get(owner):
            parent = above.tools.get(event.parent_call or "", above.span)
        name = (ctx.assignment.name or "subagent")[:MAX_NAME_CHARS] if ctx.assignment else "qi"
        conversation = session.owner or session.id
        attributes = {"gen_ai.agent.name": name, "gen_ai.agent.id": session.id}
        attributes |= _model(event.model)
        span = self._start("invoke_agent", name, event.time, conversation, parent, attributes)
        return _Turn(span, conversation)

    def _end_turn(self, event: events.TurnEnd | events.TurnFailed, turn: _Turn) -> None:
        error = event.error if isinstance(event, events.TurnFailed) else None
        for span in filter(None, [turn.step, *turn.tools.values()]):
            self._end(span, event.time, error or "aborted")
        if isinstance(event, events.TurnFailed):
            message = self._mask(event.message) if self._text else None  # it may quote the request
            return self._end(turn.span, event.time, error, message)
        # Tokens are left to the model calls, or a backend would count them twice.
        turn.span.set_attribute("qi.status", event.status)
        self._answer(turn.span, event.text, "stop" if event.status == "completed" else event.status)
        return self._end(turn.span, event.time)

    def _start_chat(self, model: str, time: float, conversation: str, parent: Span | None) -> Span:
        attributes = _model(model)
        name = attributes["gen_ai.request.model"]
        return self._start("chat", name, time, conversation, parent, attributes)

    def _end_step(self, event: events.StepEnd, span: Span) -> None:
        self._count(span, event.usage)
        span.set_attribute("gen_ai.response.finish_reasons", [event.finish_reason or ""])
        if (first := event.first_token_ms) is not None:
            span.set_attribute("gen_ai.response.time_to_first_chunk", first / 1000)
            if self._labels is not None:
                at = datetime.fromtimestamp(event.time - (event.duration_ms - first) / 1000, UTC)
                span.set_attribute(
                    "langfuse.observation.completion_start_time", f'"{at.isoformat()}"'
                )
        self._answer(span, event.text, event.finish_reason or "")
        self._end(span, event.time)

    def _side_call(self, event: events.SideCall, turn: _Turn | None) -> None:
        began = event.time - event.duration_ms / 1000
        conversation, parent = (turn.conversation, turn.span) if turn else (event.session_id, None)
        span = self._start_chat(event.model, began, conversation, parent)
        span.set_attribute("qi.purpose", event.purpose)
        self._count(span, event.usage)
        self._end(span, event.time)

    def _start_tool(self, event: events.ToolStart, turn: _Turn) -> Span:
        name = event.name[:MAX_NAME_CHARS]
        about = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
        }
        span = self._start("execute_tool", name, event.time, turn.conversation, turn.span, about)
        self._write(span, "input", "gen_ai.tool.call.arguments", dict(event.arguments))
        return span

    def _start(
        self,
        operation: str,
        name: str,
        time: float,
        conversation: str,
        parent: Span | None,
        attributes: _Attributes,
    ) -> Span:
        """With no parent, it goes under the host's current span, which this task has inherited."""
        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": conversation}
        if self._labels is not None:
            kind = _LANGFUSE_TYPES[operation]
            common |= {"session.id": conversation, "langfuse.observation.type": kind}
            common |= self._labels
        return self._tracer.start_span(
            f"{operation} {name}",
            context=trace.set_span_in_context(parent) if parent else None,
            kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes={**common, **attributes},
            start_time=_nanoseconds(time),
        )

    def _end(
        self, span: Span, time: float, error: str | None = None, message: str | None = None
    ) -> None:
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR, message)
        span.end(_nanoseconds(time))

    def _count(self, span: Span, usage: Usage) -> None:
        counts = {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "qi.cost_usd": usage.cost,
        }
        span.set_attributes({key: count for key, count in counts.items() if count})
        if usage.cost and self._labels is not None:
            span.set_attribute("langfuse.observation.cost_details", f'{{"total":{usage.cost}}}')

    def _answer(self, span: Span, text: str, finish_reason: str) -> None:
        message = {"role": "assistant", "finish_reason": finish_reason}
        self._write(span, "output", "gen_ai.output.messages", text, **message)

    def _write(self, span: Span, side: str, key: str, value: object, **message: str) -> None:
        """Give a span a size and a digest, and if asked the text: as it is, or in a message."""
        if not span.is_recording():
            return
        chars, digest = PrivateValue(value).measure()
        span.set_attributes({f"qi.{side}.chars": chars, f"qi.{side}.sha256": digest})
        if self._text:
            shown = PrivateValue(value).masked(self._mask)
            if self._labels is not None:
                span.set_attribute(f"langfuse.observation.{side}", PrivateValue(shown).text)
            elif message:
                parts = [{"type": "text", "content": shown}]
                span.set_attribute(key, PrivateValue([{**message, "parts": parts}]).text)
            else:
                span.set_attribute(key, PrivateValue(shown).text)


def _model(full_name: str) -> dict[str, str]:
    provider, _, name = full_name.partition("/")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name,
    }


def _moment(event: events.Event, mask: Mask) -> tuple[str, _Attributes] | None:
    """Return the name and attributes of what is worth a mark on a span."""
    match event:
        case events.Retrying():
            return "retry", {"attempt": event.attempt, "delay": event.delay}
        case events.ToolPending():
            return "approval", {"gen_ai.tool.name": event.name[:MAX_NAME_CHARS]}
        case events.Compacted():
            sizes = {"tokens_before": event.tokens_before, "tokens_after": event.tokens_after}
            return "compaction", {"method": event.method, **sizes}
        case events.PluginEvent():
            simple = (bool, int, float, str)
            data = PrivateValue(event.data).masked(mask).items()
            return event.name, {
                k: v if isinstance(v, simple) else PrivateValue(v).text for k, v in data
            }
    return None


def _nanoseconds(time: float) -> int:
    return int(time * 1e9)
