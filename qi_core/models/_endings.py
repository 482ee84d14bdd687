"""What the providers' finish reasons mean, for every transport."""

from qi_core.errors import ContextOverflow, ModelError

_CUT = "length max_tokens max_output_tokens max_messages model_length continuation"
_FILTERED = (
    "content_filter content_filtered refusal sensitive guardrail_intervened error_toxic safety "
    "recitation language blocklist prohibited_content spii escalation model_armor "
    "pup_limited_disabled image_safety image_prohibited_content image_recitation"
)
_USUAL_NAMES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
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
    return _USUAL_NAMES.get(reason.lower(), reason)


def is_failure(reason: str | None) -> bool:
    """Return whether a reply with this finish reason, or with none, cannot be used."""
    return reason is None or reason.lower() in _BROKEN or reason in (_WINDOW_FULL, _PAUSED)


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
