"""What the providers' finish reasons mean, for every transport."""

from qi_core._messages import CUT_ENDINGS
from qi_core.errors import ContextOverflow, ModelError

_WHOLE = "stop end end_turn stop_sequence eos eos_token complete completed finished normal"
_CALLING = "tool_calls tool_call tool_use function_call"
_CUT = "length max_tokens max_output_tokens max_messages model_length continuation"
_FILTERED = (
    "content_filter content_filtered refusal sensitive guardrail_intervened error_toxic safety "
    "recitation language blocklist prohibited_content spii escalation model_armor "
    "pup_limited_disabled image_safety image_prohibited_content image_recitation"
)
_USUAL_NAMES = {
    **dict.fromkeys(_WHOLE.split(), "stop"),
    **dict.fromkeys(_CALLING.split(), "tool_calls"),
    "reasoning_deadline_exceeded": "length",
    **dict.fromkeys(_CUT.split(), "length"),
    **dict.fromkeys(_FILTERED.split(), "content_filter"),
}
_BROKEN = {
    "abort",
    "error",
    "finish_reason_unspecified",
    "insufficient_system_resource",
    "malformed_function_call",
    "malformed_model_output",
    "malformed_response",
    "malformed_tool_use",
    "missing_thought_signature",
    "network_error",
    "schema_enforcement_failed",
    "steered",
    "too_many_tool_calls",
    "unexpected_tool_call",
}
_WINDOW_FULL = "model_context_window_exceeded"
_PAUSED = "pause_turn"


def usual_name(reason: str) -> str:
    """Return the name that OpenAI's chat API has for a finish reason, or else the reason."""
    # Google's chat API writes "content_filter: SAFETY" and "function_call_filter: MALFORMED_…".
    kind, _, detail = reason.partition(": ")
    return _USUAL_NAMES.get(kind.lower()) or detail or reason


def true_reason(reported: str, *native: str | None) -> str:
    """Return the upstream provider's reason, if a gateway's own would hide a failure or a cut."""
    for reason in map(usual_name, filter(None, native)):
        if is_failure(reason) or reason in CUT_ENDINGS:
            return reason
    return reported


def is_failure(reason: str | None, *, has_calls: bool = False) -> bool:
    """Return whether a reply with this finish reason, or with none, cannot be used.

    Calls run only after a reason that is known to be good.
    """
    if reason is None or (has_calls and reason not in _USUAL_NAMES.values()):
        return True
    return reason.lower() in _BROKEN or reason in (_WINDOW_FULL, _PAUSED)


def error_for(model: str, reason: str | None) -> ModelError:
    """Return the error for a finish reason that is a failure."""
    if reason == _WINDOW_FULL:
        return ContextOverflow(f"The reply of {model} ran into the end of its context window.")
    if reason == _PAUSED:
        return ModelError(
            f"{model} paused its reply while it used the provider's own tools (pause_turn), and "
            "qi_core cannot continue such a reply. Lower max_uses of those tools, or remove them."
        )
    detail = f" ({reason})" if reason else ""
    return ModelError(f"{model} broke off before the end of its reply{detail}.", retryable=True)
