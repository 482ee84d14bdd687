"""Reading the sessions of q-code, which are a line of messages with no ids."""

from collections.abc import Sequence

from qi_core._messages import Reply
from qi_core._session import entry_format
from qi_core._session.entry_format import QI_KEY
from qi_core._session_manager.bundle import Bundle
from qi_core._session_manager.foreign import Builder, image_in, kept, text_of, tokens
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text

_PROVIDER = "openai-compatible"
"""q-code records no provider: it sends everything to OPENAI_BASE_URL."""
_COUNTS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
_RECORDS = ("session_meta", "cache_mode", "usage", "usage_v2", "tool_event", "compaction")
_FIELDS = ("role", "content", "id", "timestamp", "providerOptions")
_PARTS = {
    "system": ("text",),
    "user": ("text", "image"),
    "assistant": ("text", "reasoning", "tool-call"),
    "tool": ("tool-result",),
}
"""The types of the parts of a message that `convert` reads, for each role."""


def message_in(record: Json) -> Json | None:
    """Return the message that a record holds or, in the oldest files, is."""
    message = as_object(record.get("message")) if record.get("type") == "message" else record
    is_message = message.get("role") in ("system", "user", "assistant", "tool")
    return message if is_message and "content" in message and "type" not in message else None


def find_foreign(records: Sequence[Json]) -> str | None:
    """Describe the first thing that `convert` would leave out of the conversation, if any.

    The files of other programs start as q-code's do: Codex's with a `session_meta`, and lists of
    OpenAI's or Anthropic's messages with a bare message.
    """
    # q-code itself skips the records that it does not know, so its own files may have some.
    is_q_code = any(
        record.get("type") == "session_meta" and "sessionId" in record for record in records
    )
    for record in records:
        kind = record.get("type")
        if kind == "session_meta" and "payload" in record:
            return "the records of a Codex transcript"
        if message := message_in(record):
            if foreign := _foreign_in(message):
                return foreign
        elif kind == "message" or "role" in record:
            role = as_object(record.get("message", record)).get("role")
            return f"a message with the role {role!r:.40} in an unknown form"
        elif kind not in _RECORDS and not is_q_code:
            return f"a record of the unknown type {kind!r:.40}"
    return None


def _foreign_in(message: Json) -> str | None:
    role, content = message["role"], message["content"]
    for field, value in message.items():
        if value and field not in _FIELDS:
            return f"a message with the unknown field {field!r:.40}"
    if not isinstance(content, list):
        return "a tool's result that names no call" if role == "tool" else None
    for part in content:
        if (kind := as_object(part).get("type")) not in _PARTS[role]:
            return f"a message with a part of the unknown type {kind!r:.40}"
        if kind == "image" and not image_in(part):
            return "an image that is a link, or is in an unknown form"
    return None


def convert(records: Sequence[Json], meta: Json, file_stem: str) -> Bundle:
    """`meta` is the content of the file beside the session's, which alone has the title."""
    opening = next((it for it in records if it.get("type") == "session_meta"), {})
    about = {"createdAt": records[0].get("timestamp"), **opening, **meta}
    reader = _Reader(records, as_text(meta.get("model")))
    return reader.read().bundle(
        "q-code",
        id=about.get("sessionId", file_stem),
        title=about.get("displayName"),
        cwd=about.get("cwd"),
        created_at=about["createdAt"],
        tags=about.get("tags"),
    )


class _Reader:
    def __init__(self, records: Sequence[Json], model: str) -> None:
        self._waiting = list(reversed(records))
        self._builder = Builder()
        self._model = f"{_PROVIDER}/{model or 'unknown'}"
        # A file may report the same tokens in both forms.
        self._usage = "usage_v2" if any(it.get("type") == "usage_v2" for it in records) else "usage"
        self._live: list[tuple[Json, str]] = []
        """The messages that q-code would send by now, each with the id of its first entry."""
        if model:
            self._add([entry_format.model_change(self._model)], records[0])

    def read(self) -> Builder:
        while self._waiting:
            record = self._waiting.pop()
            kind = record.get("type")
            if message_in(record):
                self._add_message(record)
            elif kind == "compaction":
                self._add_compaction(record)
            elif kind == self._usage:
                usage = record.get("turn") or as_object(record.get("record")).get("usage")
                counted = {**kept("q-code", record), QI_KEY: {"usage": tokens(usage, *_COUNTS)}}
                self._add([counted], record)
            elif kind not in ("session_meta", "tool_event", "usage"):
                self._add([kept("q-code", record)], record)
        return self._builder

    def _next_id(self) -> str:
        return f"{len(self._builder.entries) + 1:012x}"

    def _add(self, drafts: Sequence[Json], record: Json) -> str:
        parent, time = self._builder.leaf, record.get("timestamp")
        return self._builder.add(drafts, id=self._next_id(), parent=parent, time=time)

    def _add_message(self, record: Json) -> None:
        message = message_in(record) or {}
        drafts = self._drafts(message["role"], message["content"]) or [kept("q-code", record)]
        self._live.append((message, self._add(drafts, record)))

    def _drafts(self, role: str, content: object) -> list[Json]:
        builder, parts = self._builder, as_objects(content)
        if role == "tool":
            return [self._result(part) for part in parts if part.get("type") == "tool-result"]
        if role != "assistant":
            return [{**builder.user(content), "role": role}]
        calls = [
            builder.call(part.get("toolCallId"), part.get("toolName"), part.get("input"))
            for part in parts
            if part.get("type") == "tool-call"
        ]
        thinking = "\n".join(
            as_text(it.get("text")) for it in parts if it.get("type") == "reasoning"
        )
        finish = "tool_calls" if calls else "stop"
        reply = Reply(text=text_of(content), thinking=thinking, calls=calls, finish_reason=finish)
        return builder.reply(reply, self._model)

    def _result(self, part: Json) -> Json:
        output = part.get("output")
        failed = as_text(as_object(output).get("type")).startswith("error")
        text = as_text(as_object(output).get("value", output))
        return self._builder.result(
            part.get("toolCallId"), part.get("toolName"), text, failed=failed
        )

    def _add_compaction(self, record: Json) -> None:
        """The messages after it restate the context: any summary, and then what is kept."""
        restated: list[Json] = []
        count = record.get("messageCount")
        while isinstance(count, int) and len(restated) < count and self._waiting:
            if not message_in(self._waiting[-1]):
                break
            restated.append(self._waiting.pop())
        messages = [message_in(it) or {} for it in restated]
        live, self._live = self._live, []
        summary = "(Earlier messages were shortened.)"
        if messages and messages[0]["role"] == "user" and all(messages[0] != it for it, _ in live):
            summary, restated = text_of(messages.pop(0)["content"]), restated[1:]
        # Kept messages that were not changed are there already, and need only be pointed to.
        if messages and [message for message, _ in live[-len(messages) :]] == messages:
            self._live, restated = live[-len(messages) :], []
        compaction = {
            "type": "compaction",
            "summary": summary,
            "firstKeptEntryId": self._live[0][1] if self._live else self._next_id(),
            "tokensBefore": record.get("beforeTokens"),
        }
        self._add([compaction], record)
        for changed in restated:
            self._add_message(changed)
