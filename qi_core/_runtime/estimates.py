"""Estimates what a request has used, when its provider has not counted that."""

from qi_core._conversation.attachments import estimate_file
from qi_core._conversation.history import estimate_tokens
from qi_core._messages import Reply, Request
from qi_core._util.text_and_json import as_objects, as_text
from qi_core.models._profile import Profile


def estimate_usage(reply: Reply, profile: Profile, request_tokens: int, written: str) -> None:
    """Give a reply the counts that its provider has not given, and a cost, marked as estimates."""
    prompt = reply.tokens.get("prompt_tokens") or max(request_tokens, 1)
    completion = max(reply.tokens.get("completion_tokens", 0), estimate_tokens(written))
    reply.tokens = {
        **reply.tokens,
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if reply.finish_reason is None:
        reply.cost = None  # the provider's figure is for only the start of the reply
    reply.notes["estimated"] = True
    profile.record_cost(reply)


def estimate_request(request: Request) -> int:
    """Return the tokens of a request that has been built."""
    tokens = sum(estimate_tokens(as_text(tool)) for tool in request.tools)
    for message in request.messages:
        content = message.get("content")
        blocks = [{"text": content}] if isinstance(content, str) else as_objects(content)
        for block in blocks:
            tokens += (
                estimate_tokens(as_text(block["text"])) if "text" in block else estimate_file(block)
            )
        tokens += estimate_tokens(as_text(message.get("tool_calls")))
    return tokens
