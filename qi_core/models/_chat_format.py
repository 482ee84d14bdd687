"""Helpers for transports, to read messages and write chunks in the shape of OpenAI's chat API.

The chat shape cannot hold all that a provider needs back from an earlier reply. So a transport
stores a *layout* on the reply's message: the provider's own parts, in order. A layout has no copy
of the text or of the calls, because a hook or a wrapper may rewrite those. A text part holds only
its `length`, and a `call` part is a slot for the next of the message's calls.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from qi_core._messages import parse_arguments
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text

Message: TypeAlias = Mapping[str, Any]

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
"""The field that asks Claude to cache the prompt up to a block or a message."""


def parts_of(message: Message) -> list[Json]:
    """Return a message's content as a list of parts."""
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)


def text_of(message: Message) -> str:
    """Return a message's text, without any images or files."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "".join(as_text(part.get("text")) for part in as_objects(content))


def inline_image(part: Json) -> tuple[str, str] | None:
    """Return the media type and base64 data of an image part, or None if it is only a link."""
    header, _, data = part["image_url"]["url"].partition(";base64,")
    return (header.removeprefix("data:"), data) if data else None


def inline_file(part: Json) -> tuple[str, str] | None:
    """Return the media type and base64 data of a file part, or None for any other part."""
    url = as_text(as_object(part.get("file")).get("file_data"))
    header, _, data = url.partition(";base64,")
    return (header.removeprefix("data:"), data) if data else None


def arguments_of(call: Json) -> Json:
    """Return a tool call's arguments as an object."""
    try:
        return parse_arguments(call["function"]["arguments"])
    except ValueError:  # A hook has broken the JSON, and the provider still needs an object.
        return {}


def fill_layout(layout: Sequence[Json] | None, message: Message) -> list[tuple[Json, Any]] | None:
    """Pair each part of a layout with its text or its call, or with None if it needs neither.

    Returns None if there is no layout, or if the message no longer fits the layout.
    """
    if not layout:
        return None
    text = text_of(message)
    calls = message.get("tool_calls") or ()
    filled: list[tuple[Json, Any]] = []
    text_used = calls_used = 0
    for part in layout:
        if "length" in part:
            piece = text[text_used : text_used + part["length"]]
            filled.append(({key: part[key] for key in part if key != "length"}, piece))
            text_used += part["length"]
        elif "call" in part:
            if calls_used == len(calls):
                return None
            filled.append(({key: part[key] for key in part if key != "call"}, calls[calls_used]))
            calls_used += 1
        else:
            filled.append((part, None))
    # Empty text fits any layout, because the history drops text that was only whitespace.
    fits = calls_used == len(calls) and (text_used == len(text) or not text)
    return filled if fits else None


def delta_chunk(**delta: Any) -> Json:
    """Return a chunk whose delta has these fields."""
    return {"choices": [{"delta": delta}]}


def call_piece(index: int, arguments: str, name: str = "", id: str = "") -> Json:
    """Return one item for the `tool_calls` of a delta."""
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def chat_usage(*, prompt: int, output: int, cached: Any, written: Any, reasoning: Any) -> Json:
    """Return token counts in the chat API's shape.

    `prompt` includes the `cached` and `written` tokens, and `output` includes `reasoning`.
    """
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
