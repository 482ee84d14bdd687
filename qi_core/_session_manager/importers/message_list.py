"""Converts a list of messages, ours or OpenAI's, into a session. This blocks, so use a thread."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, cast

import attrs

from qi_core._messages import RawCall, Reply, ToolCall, ToolResult, new_call_id
from qi_core._session import entry_format
from qi_core._session.entry_format import Attached
from qi_core._session_manager.bundle import Bundle
from qi_core._session_manager.importers import openai
from qi_core._session_manager.importers.builder import SessionBuilder
from qi_core._session_manager.importers.openai import SystemMessage
from qi_core._store import SESSION_ID
from qi_core._util.images import prepare_image
from qi_core._util.pdfs import PDF, is_pdf, prepare_pdf
from qi_core._util.text_and_json import MAX_DEPTH, Json, as_text, dumps, loads
from qi_core.errors import InvalidInput
from qi_core.messages import AttachmentPart, CallPart, Message, ResultPart, TextPart, ThinkingPart
from qi_core.messages._openai import NO_RESULT, RESULT_FILES, CallPlace, find_calls, result_in

_PARTS = {
    "user": ("text", "attachment"),
    "assistant": ("thinking", "text", "call"),
    "tool": ("result", "attachment"),
}
"""The types of the parts that a message may have, for each role."""

_TIME_FIELDS = ("created_at", "timestamp", "created", "time")


def convert(given: Iterable[object], header: Json, *, keep_unknown_fields: bool = False) -> Bundle:
    """Return the session that has these messages, or raise InvalidInput that names one of them.

    `keep_unknown_fields` keeps a message's bookkeeping in its entry. That is for files, from which
    a caller cannot simply leave a field out.
    """
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"messages= is a {type(given).__name__}. Give a list of messages.")
    items: list[_Item] = []
    for index, value in enumerate(given):
        with _naming(index):
            item = _read_item(index, value, keep_unknown_fields)
            if not _attach_to_results(item, items):
                items.append(item)
    if times := [item.time for item in items if item.time]:
        header = entry_format.with_creation_time(header, min(times).isoformat())
    first_time = times[0].isoformat() if times else entry_format.now()
    return _Converter(items, first_time).convert().bundle_with(header)


@contextmanager
def _naming(index: int) -> Iterator[None]:
    """Make an error say which message it is about."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"messages[{index}] cannot be imported. {error}") from None


@attrs.define(eq=False, repr=False)
class _Item:
    """One message of the list."""

    index: int
    message: Message | SystemMessage
    id: str
    time: datetime | None
    annotations: object
    """OpenAI's citations. They stay in the entry, though no message or request has them."""
    unknown_fields: Json
    """A file's own fields, which stay in the entry in the same way."""


def _read_item(index: int, value: object, keep_unknown_fields: bool) -> _Item:
    fields = _as_json(value)
    id, time = as_text(fields.pop("id", None)), _pop_time(fields)
    unknown = openai.bookkeeping_fields(fields) if keep_unknown_fields else {}
    fields = {key: value for key, value in fields.items() if key not in unknown}
    for key in _TIME_FIELDS:
        if fields.pop(key, None) not in (None, ""):
            raise InvalidInput(
                f"Its {key} is a second time, or cannot be read as one. Give one time: a datetime, "
                "ISO 8601 text, or Unix seconds or milliseconds."
            )
    message = Message.from_dict(fields) if _is_ours(fields) else openai.read_message(fields)
    if isinstance(message, Message):
        for part in message.parts:
            if part.type not in _PARTS[message.role]:
                raise InvalidInput(
                    f"A message with the role {message.role} takes no {part.type} part. Remove "
                    "the part, or move it to a message with another role."
                )
        if message.role == "tool":
            result_in(message)
    return _Item(index, message, id, time, fields.get("annotations"), unknown)


def _pop_time(fields: Json) -> datetime | None:
    """Return a message's time, and remove each field that gives that time."""
    times = {key: time for key in _TIME_FIELDS if (time := _read_time(fields.get(key)))}
    first = next(iter(times.values()), None)
    for key, time in times.items():
        if time == first:
            del fields[key]
    return first


def _read_time(value: object) -> datetime | None:
    """Read ISO 8601 text, which is local time if it has no offset, or a Unix time."""
    text = as_text(value)
    with suppress(ValueError, OverflowError):
        # Seconds have 9 or 10 digits from 1973 to 2286. A smaller number may well be a duration.
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text):
            return datetime.fromtimestamp(float(text), UTC).astimezone()
        if re.fullmatch(r"[0-9]{12,13}(\.[0-9]+)?", text):
            return datetime.fromtimestamp(float(text) / 1000, UTC).astimezone()
        if not text.isdigit():
            return datetime.fromisoformat(text).astimezone()
    return None


def _is_ours(fields: Json) -> bool:
    return "parts" in fields or ("text" in fields and "content" not in fields)


def _as_json(value: object) -> Json:
    """Return a copy of a message as plain JSON."""
    if not isinstance(value, Message | Mapping) and not hasattr(value, "model_dump"):
        raise InvalidInput(f"It has the type {type(value).__name__}. Give a Message or a dict.")
    try:
        fields: Json = loads(dumps(_plain(value, MAX_DEPTH)))
    except TypeError as error:
        raise InvalidInput(f"It is not JSON: {error}. Give that value as a string.") from None
    return fields


def _plain(value: Any, depth_left: int) -> Any:
    """Replace the objects in a value with dicts. Programs keep the SDK's own among their dicts."""
    if isinstance(value, str):
        return value
    if depth_left < 0:
        raise InvalidInput(f"It is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json")
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item, depth_left - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth_left - 1) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def _attach_to_results(item: _Item, earlier: Sequence[_Item]) -> bool:
    """Give results back the attachments that `to_openai` moved into a user's message.

    Returns False, and changes nothing, for any other message.
    """
    if not (isinstance(item.message, Message) and item.message.text.startswith(RESULT_FILES)):
        return False
    by_label: dict[str, _Item] = {}
    for result in reversed(earlier):
        if not (isinstance(result.message, Message) and result.message.role == "tool"):
            break
        by_label[f"{RESULT_FILES}{result_in(result.message).call_id}:"] = result
    parts = item.message.parts
    labels = [part.text for part in parts if isinstance(part, TextPart)]
    if not (
        item.message.role == "user"
        and isinstance(parts[0], TextPart)
        and all(label in by_label for label in labels)
    ):
        return False
    for part in parts:
        if isinstance(part, TextPart):
            owner = by_label[part.text]
        else:
            message = cast(Message, owner.message)
            owner.message = dataclasses.replace(message, parts=[*message.parts, part])
    return True


class _Converter:
    """Turns the messages into one branch of entries, with each result straight after its call."""

    def __init__(self, items: Sequence[_Item], first_time: str) -> None:
        self._items = items
        self._builder = SessionBuilder()
        self._time = first_time
        """The time of the last entry, which a message with no time of its own gets too."""
        self._entry_ids: set[str] = set()
        self._call_ids: set[str] = set()
        self._has_prompt = False
        messages = [item.message if isinstance(item.message, Message) else None for item in items]
        self._call_places = find_calls(messages)
        self._results: dict[int, list[tuple[_Item, CallPlace]]] = {}
        """The results that answer each reply, by the reply's position."""
        for position, place in self._call_places.items():
            self._results.setdefault(place.message, []).append((items[position], place))

    def convert(self) -> SessionBuilder:
        for position, item in enumerate(self._items):
            message = item.message
            calls: Mapping[int, ToolCall] = {}
            with _naming(item.index):
                if isinstance(message, SystemMessage):
                    self._add_system_message(message.text, item)
                elif message.role == "user":
                    self._add_prompt(message, item)
                elif message.role == "assistant":
                    calls = self._add_reply(message, item)
                elif position not in self._call_places:
                    raise _no_call_error(result_in(message))
            for result, place in self._results.get(position, ()):
                with _naming(result.index):
                    self._add_result(result, calls[place.part])
        return self._builder

    def _add(self, draft: Json, item: _Item, *, is_thinking: bool = False) -> None:
        """Append an entry. It gets its message's time, and its id too if that is usable."""
        id = item.id
        if is_thinking or id in self._entry_ids or not SESSION_ID.fullmatch(id):
            id = entry_format.new_id()
        self._entry_ids.add(id)
        if item.time:
            self._time = item.time.isoformat()
        if not is_thinking:
            draft = entry_format.with_imported_fields(draft, item.unknown_fields)
        self._builder.add([draft], id=id, parent=self._builder.leaf, time=self._time)

    def _add_system_message(self, text: str, item: _Item) -> None:
        if text.strip():
            draft = entry_format.imported_system_message(text, follows_prompt=self._has_prompt)
            self._add(draft, item)

    def _add_prompt(self, message: Message, item: _Item) -> None:
        self._has_prompt = True
        draft = entry_format.imported_prompt(message.text, message.name)
        self._add(entry_format.with_attachments(draft, _attachments(message)), item)

    def _add_reply(self, message: Message, item: _Item) -> dict[int, ToolCall]:
        """Append a reply, and return its calls by the positions of their parts."""
        reasoning = [part.text for part in message.parts if isinstance(part, ThinkingPart)]
        reply = Reply(text=message.text, thinking="\n".join(reasoning))
        calls, shown_ids = {}, []
        for position, part in enumerate(message.parts):
            if isinstance(part, CallPart):
                # Only the original provider may accept the original id, so requests use our own.
                id = new_call_id()
                shown_ids.append(part.id if part.id and part.id not in self._call_ids else id)
                self._call_ids.add(part.id)
                arguments = part.invalid_arguments or as_text(part.arguments)
                reply.calls.append(RawCall(id, part.name, arguments))
                calls[position] = ToolCall(id=id, name=part.name, arguments=part.arguments)
        if message.cut_off != "interrupted":
            reply.finish_reason = message.cut_off or ("tool_calls" if calls else "stop")
        for draft in entry_format.thinking(reply, model=""):  # so that no model is sent it
            self._add(draft, item, is_thinking=True)
        draft = entry_format.imported_reply(
            reply, shown_ids, model=message.model, name=message.name, annotations=item.annotations
        )
        self._add(draft, item)
        return calls

    def _add_result(self, item: _Item, call: ToolCall) -> None:
        message = cast(Message, item.message)
        part = result_in(message)
        if part.text == NO_RESULT:
            return
        result = ToolResult(
            part.text, error=part.error, details=part.details, exit_code=part.exit_code
        )
        files = _attachments(message)
        if any(file.media_type == entry_format.TEXT for file in files):
            raise InvalidInput("A result takes no text as an attachment. Add it to the content.")
        draft = entry_format.tool_result(call, result, 0)
        images = [(file.media_type, file.data) for file in files]
        self._add(entry_format.with_images(draft, images), item)


def _no_call_error(result: ResultPart) -> InvalidInput:
    if not (result.call_id or result.name):
        return InvalidInput("It is a result that names no call. Give it the call's tool_call_id.")
    return InvalidInput(
        f"It is a result of the call {result.call_id or result.name!r:.60}, and no earlier message "
        "has such a call without a result. Add the message with the call, or remove this one."
    )


def _attachments(message: Message) -> list[Attached]:
    return [_prepare(part) for part in message.parts if isinstance(part, AttachmentPart)]


def _prepare(part: AttachmentPart) -> Attached:
    """Check an attachment as a prompt's is checked, so that it cannot fail later requests."""
    data = part.data
    try:
        if is_pdf(data) or part.media_type == PDF:
            return Attached(part.name or "document.pdf", PDF, prepare_pdf(data, window=None))
        if part.media_type.startswith("image/"):
            return Attached(part.name or "image", *prepare_image(data))
        if not _is_text(part.media_type, data):
            raise ValueError("it is not an image, a PDF or text in UTF-8")
    except ValueError as why:
        raise InvalidInput(
            f"Its attachment {part.name or part.media_type!r:.60} cannot be sent: {why}. "
            "Convert the attachment, or remove it."
        ) from None
    return Attached(part.name or "file", entry_format.TEXT, data)


def _is_text(media_type: str, data: bytes) -> bool:
    try:
        return "\0" not in data.decode() or media_type == entry_format.TEXT
    except UnicodeDecodeError:
        return False
