"""Building a session of ours from another agent's: what the importers for pi and q-code share."""

import base64
from collections.abc import Sequence
from contextlib import suppress

from qi_core._messages import RawCall, Reply, ToolCall, ToolResult, new_call_id
from qi_core._session import entry_format
from qi_core._session.entry_format import QI_KEY
from qi_core._session.usage import with_turn_usage
from qi_core._session_manager.bundle import Bundle
from qi_core._store import SESSION_ID
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text


class Builder:
    """Its methods return drafts of entries, and `add` places them."""

    def __init__(self) -> None:
        self.entries: list[Json] = []
        self._blobs: dict[str, bytes] = {}
        self._arguments: dict[str, Json] = {}

    @property
    def leaf(self) -> str | None:
        return self.entries[-1]["id"] if self.entries else None

    def add(self, drafts: Sequence[Json], *, id: str, parent: str | None, time: object) -> str:
        """Add a chain, whose last entry gets `id`. Returns the id of the first."""
        ids = [*(f"{id}-{n}" for n in range(1, len(drafts))), id]
        for draft, own, above in zip(drafts, ids, [parent, *ids], strict=False):
            entry, blobs = entry_format.cap(draft)
            self._blobs.update(blobs)
            self.entries.append({**entry, "ts": as_text(time), "id": own, "parentId": above})
        return ids[0]

    def user(self, content: object, *, injected_by: str | None = None) -> Json:
        message = entry_format.user_message(text_of(content), injected_by=injected_by)
        return _with_images(message, content)

    def call(self, id: object, name: object, arguments: object) -> RawCall:
        own = new_call_id(as_text(id))  # the original may be one that only its provider accepts
        self._arguments[own] = as_object(arguments)
        return RawCall(own, as_text(name), as_text(arguments))

    def reply(self, reply: Reply, model: str) -> list[Json]:
        # As if every tool were read-only: no start is recorded, so any call may have run.
        names = [call.name for call in reply.calls]
        step = (
            entry_format.narration(reply, model, names)
            if names
            else with_turn_usage(entry_format.answer(reply, model), ())
        )
        return [*entry_format.thinking(reply, model), step]

    def result(
        self, id: object, name: object, content: object, *, failed: bool, details: object = None
    ) -> Json:
        own = new_call_id(as_text(id))
        call = ToolCall(id=own, name=as_text(name), arguments=self._arguments.get(own, {}))
        error = "tool_error" if failed else None
        result = ToolResult(text_of(content), error=error, details=details)
        return _with_images(entry_format.tool_result(call, result, 0), content)

    def bundle(
        self, source: str, *, id: object, title: object, cwd: object, **more: object
    ) -> Bundle:
        """`more` are further keys of the header, which are left out if they are empty."""
        own = id if isinstance(id, str) and SESSION_ID.fullmatch(id) else entry_format.new_id()
        header = entry_format.header(own, as_text(title), as_text(cwd))
        header[QI_KEY]["imported_from"] = source
        header.update({key: value for key, value in more.items() if value})
        return Bundle(header=header, entries=self.entries, blobs=self._blobs)


def _with_images(draft: Json, content: object) -> Json:
    """Keep the images among some content as blobs."""
    images = []
    for block in as_objects(content):
        if block.get("type") == "image" and (data := image_in(block)):
            images.append((as_text(block.get("mimeType") or block.get("mediaType")), data))
    listed = [{"media_type": kind, "blob": entry_format.digest(data)} for kind, data in images]
    return entry_format.with_blobs(draft, [data for _, data in images], attachments=listed)


def image_in(block: Json) -> bytes | None:
    """Return the bytes of an image block, or None if it has a URL instead, or is cut off."""
    encoded = as_text(block.get("data") or block.get("image")).rpartition(",")[2]
    with suppress(ValueError):
        return base64.b64decode(encoded, validate=True) or None
    return None


def text_of(content: object) -> str:
    """Return the text of a string or a list of blocks, with a mark for each image."""
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(
        "[image]" if block["type"] == "image" else as_text(block.get("text"))
        for block in as_objects(content)
        if block.get("type") in ("text", "image")
    )


def tokens(usage: object, fresh: str, output: str, read: str, written: str) -> dict[str, int]:
    """Rename a source's counts. Its input leaves out the cache, where ours includes it."""
    given = {key: value for key, value in as_object(usage).items() if type(value) is int}
    counts = {
        "prompt_tokens": sum(given.get(key, 0) for key in (fresh, read, written)),
        "completion_tokens": given.get(output, 0),
        "cache_read_tokens": given.get(read, 0),
        "cache_write_tokens": given.get(written, 0),
    }
    return {key: count for key, count in counts.items() if count}


def kept(source: str, record: Json) -> Json:
    """A record that has no counterpart, as an entry that the model never sees."""
    return entry_format.custom(f"{source}.{as_text(record.get('type'))}", data=record)
