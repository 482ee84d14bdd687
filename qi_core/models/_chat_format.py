"""Reads messages and writes chunks in the shape of OpenAI's chat API, for the translations.

A transport keeps a reply's layout on its message: the provider's own parts, in order. A layout has
no copy of the text or of the calls, which a hook or a wrapper may rewrite. A text part has only its
length, and the calls fill their places in order.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from qi_core._messages import parse_arguments
from qi_core._util.json import Json, as_objects, as_text

Message: TypeAlias = Mapping[str, Any]


def parts_of(message: Message) -> list[Json]:
    """Return a message's content as a list of parts."""
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)


def text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    return "".join(as_text(part.get("text")) for part in as_objects(content))


def inline_image(part: Json) -> tuple[str, str] | None:
    """Return the media type and the base64 of an image part, or None if it is only a link."""
    header, _, data = part["image_url"]["url"].partition(";base64,")
    return (header.removeprefix("data:"), data) if data else None


def arguments_of(call: Json) -> Json:
    try:
        return parse_arguments(call["function"]["arguments"])
    except ValueError:  # a hook has broken them, and the provider wants an object
        return {}


def fill_layout(layout: Sequence[Json], message: Message) -> list[tuple[Json, Any]] | None:
    """Pair each part of a layout with its text or its call, or with None if it needs neither.

    Returns None if there is no layout, or if the message no longer fits it.
    """
    text, calls = text_of(message), message.get("tool_calls") or ()
    filled: list[tuple[Json, Any]] = []
    place = count = 0
    for part in layout:
        if "length" in part:
            piece, place = text[place : place + part["length"]], place + part["length"]
            filled.append(({key: part[key] for key in part if key != "length"}, piece))
        elif "call" in part:
            call, count = calls[count] if count < len(calls) else None, count + 1
            filled.append(({key: part[key] for key in part if key != "call"}, call))
        else:
            filled.append((part, None))
    # Text that was only whitespace is not kept in the history.
    fits = count == len(calls) and (place == len(text) or not text)
    return filled if filled and fits else None


def delta_chunk(**delta: Any) -> Json:
    return {"choices": [{"delta": delta}]}


def call_piece(index: int, arguments: str, name: str = "", id: str = "") -> Json:
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def chat_usage(*, prompt: int, output: int, cached: Any, written: Any, reasoning: Any) -> Json:
    """Return token counts in the chat API's shape. `prompt` and `output` include the others."""
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
