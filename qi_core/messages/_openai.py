"""Writes messages in the format of OpenAI's chat API. `importers/openai.py` reads that format."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qi_core._util.text_and_json import Json, as_text
from qi_core.errors import InvalidInput
from qi_core.messages._values import (
    AttachmentPart,
    CallPart,
    Message,
    ResultPart,
    TextPart,
    ThinkingPart,
)

NO_RESULT = "[This call has no result. It may or may not have run.]"
RESULT_FILES = "Attachments of the result of call "
"""The start of the label that ties attachments to a result. A tool's message takes only text."""


class CallPlace(NamedTuple):
    """Where a call is in a list of messages."""

    message: int
    part: int


def to_openai(messages: Iterable[Message], *, thinking: bool = False) -> list[Any]:
    """Return messages as the dicts that OpenAI's chat API takes, and `Sessions.new` too.

    Each call is followed by exactly one result. A late result moves up to its call, a call with no
    result gets a note that says so, and a result whose call is not in the list gets that call.

    With `thinking`, the model's reasoning is included as `reasoning_content`. Many servers take
    that field, but OpenAI's does not.
    """
    messages = list(messages)
    if not all(isinstance(message, Message) for message in messages):
        raise InvalidInput("to_openai() takes Message values. Give it `await session.messages()`.")
    call_places = find_calls(messages)
    results = {place: messages[index] for index, place in call_places.items()}
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message.role == "user":
            converted.append(_user_message(message))
        elif message.role == "assistant":
            calls = [
                (part, results.get(CallPlace(index, position)))
                for position, part in enumerate(message.parts)
                if isinstance(part, CallPart)
            ]
            converted += _step(message, calls, thinking)
        elif index not in call_places:
            result = result_in(message)
            call = CallPart(id=result.call_id, name=result.name, arguments=result.arguments)
            converted += _step(Message(role="assistant"), [(call, message)], thinking)
    return converted


def result_in(message: Message) -> ResultPart:
    """Return the result in a tool's message, or raise InvalidInput unless it has exactly one."""
    results = [part for part in message.parts if isinstance(part, ResultPart)]
    if len(results) != 1:
        raise InvalidInput(
            f"A tool's message has {len(results)} results. Give it exactly one ResultPart."
        )
    return results[0]


def find_calls(messages: Sequence[Message | None]) -> dict[int, CallPlace]:
    """Return the place of the call that each tool's message answers, by that message's index.

    Some servers use the same ids in every reply, so a result belongs to the latest reply that has
    its id. Calls that have no ids are matched by the tool's name.
    """
    unanswered: dict[tuple[str, str], list[CallPlace]] = {}
    places = {}
    for index, message in enumerate(messages):
        new_calls: dict[tuple[str, str], list[CallPlace]] = {}
        for position, part in enumerate(message.parts if message else ()):
            if isinstance(part, CallPart):
                key = _call_key(part.id, part.name)
                new_calls.setdefault(key, []).append(CallPlace(index, position))
            elif isinstance(part, ResultPart):
                waiting = unanswered.get(_call_key(part.call_id, part.name))
                if waiting:
                    places[index] = waiting.pop(0)
        unanswered |= new_calls
    return places


def _call_key(id: str, name: str) -> tuple[str, str]:
    return ("id", id) if id else ("name", name)


def _user_message(message: Message) -> Json:
    content: str | list[Json] = message.text
    if attachments := _attachments(message):
        texts = [part.text for part in message.parts if isinstance(part, TextPart)]
        content = [*map(_text_part, texts), *attachments]
    return _named({"role": "user", "content": content}, message)


def _step(
    message: Message, calls: Sequence[tuple[CallPart, Message | None]], thinking: bool
) -> list[Json]:
    """Return a reply, the result of each of its calls, and then those results' attachments."""
    if not (message.text or calls):
        return []
    reply = _named({"role": "assistant", "content": message.text or None}, message)
    reasoning = [part.text for part in message.parts if isinstance(part, ThinkingPart)]
    if thinking and reasoning:
        reply["reasoning_content"] = "\n".join(reasoning)
    if calls:
        reply["tool_calls"] = [_tool_call(call) for call, _ in calls]
    converted, files = [reply], []
    for call, result in calls:
        text = result.text if result else NO_RESULT
        converted.append({"role": "tool", "tool_call_id": call.id, "content": text})
        if result and (attachments := _attachments(result)):
            files += [_text_part(f"{RESULT_FILES}{call.id}:"), *attachments]
    if files:
        converted.append({"role": "user", "content": files})
    return converted


def _named(converted: Json, message: Message) -> Json:
    return {**converted, "name": message.name} if message.name else converted


def _tool_call(call: CallPart) -> Json:
    arguments = call.invalid_arguments or as_text(dict(call.arguments))
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _attachments(message: Message) -> list[Json]:
    return [_attachment(part) for part in message.parts if isinstance(part, AttachmentPart)]


def _attachment(part: AttachmentPart) -> Json:
    if part.url and part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if part.url and not part.media_type.startswith("text/"):
        file = {"filename": part.name or "document.pdf", "file_data": part.url}
        return {"type": "file", "file": file}
    # The API's `file` part is for PDFs, so a text goes in the frame that our own requests use.
    body = part.data.decode(errors="replace") if part.url else "[Missing from the store]"
    name = json.dumps(part.name, ensure_ascii=False)
    return _text_part(f"<attachment name={name}>\n{body}\n</attachment>")


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
