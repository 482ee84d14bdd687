"""Reads a message in the format of OpenAI's chat API. `messages/_openai.py` writes that format.

Whatever would be lost raises InvalidInput. The caller adds the message's place in its list.
"""

import json
import mimetypes
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from qi_core._messages import THINKING_FIELDS, parse_arguments
from qi_core._session.entry_format import TEXT
from qi_core._util.text_and_json import as_object, as_objects, as_text, valid_unicode
from qi_core.errors import InvalidInput
from qi_core.messages import (
    AttachmentPart,
    CallPart,
    Message,
    Part,
    ResultPart,
    TextPart,
    ThinkingPart,
)

_Fields = Mapping[str, Any]

_SIGNED_REASONING = ("thinking_blocks", "reasoning_details")
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
_PROVIDER_FIELDS = ("provider_specific_fields", "extra_content")
_COMMON_FIELDS = ("role", "content", "name", "model", *_CACHE_MARKS)
_FIELDS = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": (
        *("refusal", "tool_calls", "function_call", "annotations"),
        *THINKING_FIELDS,
        *_SIGNED_REASONING,
        # These repeat the content, or mean something only to the original provider.
        *("parsed", "weight", *_PROVIDER_FIELDS),
    ),
    "tool": ("tool_call_id",),
    "function": (),
}
"""The fields that a message may have besides the common ones, for each role."""
_CONVERSATION_FIELDS = frozenset(_COMMON_FIELDS).union(*_FIELDS.values(), ("type", "text", "audio"))
_TEXT_ATTACHMENT = re.compile(
    r'<attachment name=("(?:[^"\\\n]|\\["\\])*")>\n(.*)\n</attachment>', re.S
)


class SystemMessage(NamedTuple):
    """A `system` or `developer` message, for which `Message` has no role."""

    text: str


def read_message(fields: _Fields) -> Message | SystemMessage:
    """Return the message that a dict stands for."""
    role = fields.get("role")
    if not (isinstance(role, str) and role in _FIELDS):
        raise InvalidInput(f"It has the unknown role {role!r:.40}. Use {', '.join(_FIELDS)}.")
    _check_fields(fields, "It", *_COMMON_FIELDS, *_FIELDS[role])
    name = _string(fields, "name")
    parts = _content_parts(fields.get("content"))
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    attachments = [part for part in parts if isinstance(part, AttachmentPart)]
    if role in ("system", "developer"):
        if attachments:
            raise InvalidInput(
                "A system message takes only text. Attach files to a user's message."
            )
        return SystemMessage("\n".join(texts))
    if role in ("tool", "function"):
        call_id = _string(fields, "tool_call_id")
        result = ResultPart(call_id=call_id, name=name, text="\n".join(texts))
        return Message(role="tool", parts=[result, *attachments])
    if role == "user":
        return Message(role="user", parts=parts, name=name or None)
    if refusal := _string(fields, "refusal"):
        parts.append(TextPart(refusal))
    parts = [*_reasoning(fields), *parts, *_calls(fields)]
    model = _string(fields, "model")
    return Message(role="assistant", parts=parts, name=name or None, model=model or None)


def unknown_fields(fields: _Fields, known: Collection[str]) -> dict[str, Any]:
    """Return the fields that are not known, and that are neither null nor empty."""
    return {
        key: value
        for key, value in fields.items()
        if key not in known and value not in (None, "", [], {})
    }


def bookkeeping_fields(fields: _Fields) -> dict[str, Any]:
    """Return a message's unknown fields, except those that may be part of the conversation.

    That could be any field of a message with no `content`, and a list such as Ollama's `images`.
    """
    unknown = unknown_fields(fields, _CONVERSATION_FIELDS) if "content" in fields else {}
    return {key: value for key, value in unknown.items() if not isinstance(value, list)}


def _check_fields(fields: _Fields, subject: str, *known: str) -> None:
    for key in unknown_fields(fields, known):
        raise InvalidInput(
            f"{subject} has the field {key!r:.40}, which would be lost. Remove the field, or put "
            "what it says into the content."
        )


def _string(fields: _Fields, key: str) -> str:
    """Return a field that must be a string, or null."""
    value = fields.get(key)
    if not isinstance(value, str | None):
        raise InvalidInput(f"Its {key} has the type {type(value).__name__}. Give it as a string.")
    return valid_unicode(value or "")


def _content_parts(content: object) -> list[Part]:
    if isinstance(content, str | None):
        return [TextPart(content)] if content else []
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise InvalidInput(
            "Its content is neither a string nor a list of parts. Use json.dumps() to make a "
            "string of other data."
        )
    return [*map(_content_part, content)]


def _content_part(part: _Fields) -> Part:
    match kind := part.get("type"):
        case "text" | "refusal":
            if kind not in part:
                raise InvalidInput(f'It has a {kind} part with no "{kind}". Add that field.')
            _check_fields(part, "A part", "type", kind, *_CACHE_MARKS)
            text = _string(part, kind)
            if framed := _TEXT_ATTACHMENT.fullmatch(text):
                name = json.loads(framed[1], strict=False)
                return AttachmentPart.from_bytes(framed[2].encode(), name=name, media_type=TEXT)
            return TextPart(text)
        case "image_url":
            image = part.get("image_url")
            _check_fields(part, "A part", "type", kind, *_CACHE_MARKS)
            _check_fields(as_object(image), "An image", "url", "detail")
            url = image if isinstance(image, str) else _string(as_object(image), "url")
            return AttachmentPart(media_type="image/*", url=url)
        case "file":
            _check_fields(part, "A part", "type", kind, *_CACHE_MARKS)
            return _file_part(as_object(part.get("file")))
    raise InvalidInput(
        f"It has a part of the unknown type {kind!r:.40}. Remove the part, or replace it with one "
        "of the type text, image_url or file."
    )


def _file_part(file: _Fields) -> AttachmentPart:
    name, url = _string(file, "filename"), _string(file, "file_data")
    if not url:
        raise InvalidInput(
            "It has a file with no file_data, and a file_id is not fetched. Download the file, and "
            "give it as a data URL in file_data."
        )
    _check_fields(file, "A file", "filename", "file_data", "file_id", "detail")
    if ":" not in url[:10]:  # bare base64
        url = f"data:{mimetypes.guess_type(name)[0] or 'application/octet-stream'};base64,{url}"
    media_type = re.split("[;,]", url[:200].removeprefix("data:"))[0]
    return AttachmentPart(name=name, media_type=media_type.lower(), url=url)


def _reasoning(fields: _Fields) -> list[ThinkingPart]:
    """Return the reasoning once, though a server may give it in several fields."""
    texts = [_string(fields, field) for field in THINKING_FIELDS]
    for field in _SIGNED_REASONING:
        pieces = (
            block.get("thinking") or block.get("text") or block.get("summary")
            for block in as_objects(fields.get(field))
        )
        texts.append("\n".join(as_text(piece) for piece in pieces if piece))
    text = next(filter(None, texts), "")
    return [ThinkingPart(text)] if text else []


def _calls(fields: _Fields) -> list[CallPart]:
    calls = fields.get("tool_calls") or []
    if not isinstance(calls, list):
        raise InvalidInput("Its tool_calls is not a list. Give a list of calls.")
    if function := fields.get("function_call"):
        calls = [*calls, {"function": function}]
    return [_call_part(as_object(call)) for call in calls]


def _call_part(call: _Fields) -> CallPart:
    custom = as_object(call.get("custom"))
    function = custom or as_object(call.get("function"))
    id, name = _string(call, "id"), _string(function, "name")
    if not name:
        raise InvalidInput('It has a call with no name. Give it "function": {"name": ...}.')
    kind = "custom" if custom else "function"
    _check_fields(call, "A call", "id", "type", "index", kind, *_PROVIDER_FIELDS, *_CACHE_MARKS)
    argument_fields = ("input",) if custom else ("arguments", "parsed_arguments")
    _check_fields(function, "A call", "name", *argument_fields)
    if custom:
        return CallPart(id=id, name=name, arguments={"input": _string(custom, "input")})
    arguments = as_text(function.get("arguments"))  # some servers give an object
    try:
        return CallPart(id=id, name=name, arguments=parse_arguments(arguments))
    except ValueError:
        return CallPart(id=id, name=name, invalid_arguments=arguments)
