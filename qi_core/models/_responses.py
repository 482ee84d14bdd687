"""The transport for OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any

from qi_core._messages import Request
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text, valid_unicode
from qi_core.errors import ModelError
from qi_core.models._catalog import CatalogInfo
from qi_core.models._chat_format import (
    Message,
    call_piece,
    chat_usage,
    delta_chunk,
    fill_layout,
    parts_of,
    text_of,
)
from qi_core.models._constraints import openai_format
from qi_core.models._options import LIMIT_OPTIONS, with_all_options
from qi_core.models._services import OPENAI
from qi_core.models._thinking import effort_for
from qi_core.models._transport import StreamReader, Transport

_MIN_OUTPUT_TOKENS = 16
_OPTION_PLACES = {"reasoning_effort": "reasoning.effort", "verbosity": "text.verbosity"}


class OpenAIResponses(Transport):
    """A model behind OpenAI's Responses API, such as `gpt-6.2-sol`. Nothing is stored at OpenAI.

    The arguments are those of `ChatCompletions`. With no `base_url`, the address and any missing
    key come from `OPENAI_BASE_URL` and `OPENAI_API_KEY`.
    """

    _service = OPENAI
    _limit_fields = LIMIT_OPTIONS

    def _build_request(
        self, request: Request, catalog: CatalogInfo, workaround: bool
    ) -> tuple[str, Json]:
        has_phases = catalog.name.is_recent_gpt
        # The system prompt is sent as an item, because newer models never cache `instructions`.
        items = [item for message in request.messages for item in _input_items(message, has_phases)]
        model = self.name.removeprefix("responses/")  # This is litellm's way to name the API.
        body: Json = {"model": model, "input": items, "stream": True, "store": False}
        # Unless `strict` is false, the server may make every optional argument required.
        body["tools"] = [
            {"type": "function", "strict": False, **tool["function"]} for tool in request.tools
        ]
        if request.max_tokens:
            body["max_output_tokens"] = max(request.max_tokens, _MIN_OUTPUT_TOKENS)
        if request.cache_key:
            body["prompt_cache_key"] = request.cache_key
        if catalog.reasons:
            effort = effort_for(request.thinking, catalog) if request.thinking else None
            body["reasoning"] = {"effort": effort} if effort else {}
            if not workaround and request.thinking != "off":
                body["reasoning"]["summary"] = "auto"
            body["include"] = ["reasoning.encrypted_content"]
        return "/responses", with_all_options(body, self._options, request, _OPTION_PLACES)

    def _output_fields(self, schema: Mapping[str, Any], body: Json, catalog: CatalogInfo) -> Json:
        if "format" in as_object(body.get("text")):
            return {}
        named = openai_format(schema, catalog, "tools" in body)
        return {"text": {"format": {"type": "json_schema", **named}}} if named else {}

    def _make_reader(self, body: Json) -> StreamReader:
        return _Reader()

    def _workaround_applies(self, error: ModelError, body: Json) -> bool:
        # Only verified organisations get summaries of the reasoning.
        return error.status == 400 and "reasoning summar" in str(error).lower().replace(".", " ")


def _input_items(message: Message, has_phases: bool) -> list[Json]:
    role = message["role"]
    if role == "assistant":
        return _reply_items(message, has_phases)
    content = message["content"]
    if not isinstance(content, str):
        content = [_input_part(part) for part in parts_of(message)]
    if role == "tool":
        call_id = message["tool_call_id"]
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]
    return [{"role": role, "content": content}]


def _input_part(part: Json) -> Json:
    if part["type"] == "image_url":
        image = part["image_url"]
        detail = image.get("detail", "auto")
        return {"type": "input_image", "image_url": image["url"], "detail": detail}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part


def _reply_items(message: Message, has_phases: bool) -> list[Json]:
    """Return the items of an earlier reply, in their original order if its layout still fits."""
    filled = fill_layout(message.get("responses_output"), message)
    if not filled:
        # Without a phase, the model can mistake its text before a call for a final answer.
        phase = "commentary" if message.get("tool_calls") else "final_answer"
        filled = [({"phase": phase} if has_phases else {}, text_of(message))]
        filled += [({}, call) for call in message.get("tool_calls") or ()]
    items = []
    for item, content in filled:
        if content is None:
            items.append(item)
        elif not isinstance(content, str):
            # Without its status, a call counts as altered, and later reasoning is discarded.
            call = {"call_id": content["id"], **content["function"], "status": "completed"}
            items.append({"type": "function_call", **item, **call})
        elif "id" in item:
            parts = [{"type": "output_text", "text": content, "annotations": []}]
            fields = {"role": "assistant", "status": "completed", "content": parts}
            items.append({"type": "message", **item, **fields})
        elif content:
            items.append({"type": "message", **item, "role": "assistant", "content": content})
    return items


class _Reader(StreamReader):
    """Turns the events of the Responses API into chunks, and records the reply's layout."""

    def __init__(self) -> None:
        self._items: dict[object, Json] = {}
        """The output items in order, each in the latest version that the server sent."""
        self._unfinished: set[object] = set()
        self._texts: dict[object, list[str]] = {}
        """The streamed text of each item. A reasoning item that streamed has an empty list."""
        self._thinking_section: object = None

    def error_in(self, event: Json) -> object:
        match event.get("type"):
            case "error":
                return event.get("error") or event
            case "response.failed":
                return as_object(event.get("response")).get("error") or "the response failed"
        return event.get("error")

    def read(self, event: Json) -> Json | None:
        match event.get("type"):
            case "response.output_text.delta":
                text = event["delta"]
                self._texts.setdefault(_item_key(event), []).append(text)
                return {"choices": [{"delta": {"content": text}}]}
            case "response.refusal.delta":
                self._texts.setdefault(_item_key(event), []).append(event["delta"])
                return delta_chunk(refusal=event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                section = (_item_key(event), event.get("summary_index"))
                separator = "" if self._thinking_section in (None, section) else "\n\n"
                self._thinking_section = section
                self._texts.setdefault(_item_key(event), [])
                return delta_chunk(reasoning_content=separator + event["delta"])
            case "response.output_item.added":
                return delta_chunk(**self._start_item(_item_key(event), event["item"]))
            case "response.output_item.done":
                return delta_chunk(**self._finish_item(_item_key(event), event["item"]))
            case "response.completed" | "response.incomplete":
                self.finished = True
                return self._finish(as_object(event.get("response")), event["type"])
            case "keepalive" | "ping":
                return None
        return {}

    def _start_item(self, key: object, item: Json) -> Json:
        self._items[key] = item
        self._unfinished.add(key)
        return self._call_delta(key, "") if item.get("type") == "function_call" else {}

    def _finish_item(self, key: object, item: Json) -> Json:
        """Record a finished item, and return a delta with whatever of it was not streamed."""
        self._items[key] = item
        self._unfinished.discard(key)
        if item.get("type") == "function_call":
            return self._call_delta(key, as_text(item.get("arguments")))
        if item.get("type") == "message" and key not in self._texts:
            parts = as_objects(item.get("content"))
            text = "".join(as_text(part.get("text")) for part in parts)
            refusal = "".join(as_text(part.get("refusal")) for part in parts)
            self._texts[key] = [text]
            return {"content": text, "refusal": refusal}
        if item.get("type") == "reasoning" and key not in self._texts:
            parts = [*as_objects(item.get("summary")), *as_objects(item.get("content"))]
            return {"reasoning_content": "\n\n".join(as_text(part.get("text")) for part in parts)}
        return {}

    def _call_delta(self, key: object, arguments: str) -> Json:
        item = self._items[key]
        index = list(self._items).index(key)
        return {"tool_calls": [call_piece(index, arguments, item["name"], item.get("call_id", ""))]}

    def _finish(self, response: Json, kind: str) -> Json:
        calls = {key: item for key, item in self._items.items() if item["type"] == "function_call"}
        has_unfinished_call = any(
            key in self._unfinished or call.get("status") == "incomplete"
            for key, call in calls.items()
        )
        choice: Json
        if kind == "response.incomplete" or response.get("status") == "incomplete":
            reason = as_object(response.get("incomplete_details")).get("reason")
            if reason not in ("content_filter", "steered"):
                reason = "length"
            choice = {"finish_reason": reason}
        elif has_unfinished_call:
            choice = {"finish_reason": "error"}
        else:
            layout = self._layout(as_objects(response.get("output")))
            reason = "tool_calls" if calls else "stop"
            choice = {"finish_reason": reason, "delta": {"responses_output": layout}}
        return {"choices": [choice], "usage": _translate_usage(as_object(response.get("usage")))}

    def _layout(self, final_items: list[Json]) -> list[Json]:
        """Return the reply's layout. `final_items` is the output in the last event."""
        # Azure may give the encrypted reasoning only in the final response.
        encrypted = {item.get("id"): item.get("encrypted_content") for item in final_items}
        layout: list[Json] = []
        keeps_ids = True
        for key, item in self._items.items():
            names = ("id", "phase", "namespace") if keeps_ids else ("phase", "namespace")
            kept: Json = {name: item[name] for name in names if item.get(name)}
            if item["type"] == "message":
                text = valid_unicode("".join(self._texts.get(key, ())))
                layout.append({**kept, "length": len(text)})
            elif item["type"] == "function_call":
                layout.append({**kept, "call": True})
            elif item["type"] != "reasoning":
                layout.append(item)  # This is the work of the provider's own tools.
            elif reasoning := self._replayable_reasoning(key, encrypted.get(item.get("id"))):
                layout.append(reasoning)
            else:  # The server refuses an item's id without the reasoning that led to the item.
                keeps_ids = False
        # The server also refuses reasoning that no other item follows.
        while layout and layout[-1].get("type") == "reasoning":
            layout.pop()
        return layout

    def _replayable_reasoning(self, key: object, final_content: str | None) -> Json | None:
        """Return a reasoning item in the form to send back, or None if it has no content."""
        item = {name: value for name, value in self._items[key].items() if value is not None}
        if key in self._unfinished:  # The copy in the opening event may be partial.
            item.pop("encrypted_content", None)
        if final_content and not item.get("encrypted_content"):
            item["encrypted_content"] = final_content
        if not (item.get("encrypted_content") or item.get("content")):
            return None
        return {"summary": [], **item}


def _item_key(event: Json) -> object:
    """Return a key that identifies an event's item, even from llama.cpp, which sends no index."""
    if "output_index" in event:
        return event["output_index"]
    item = as_object(event.get("item"))
    return event.get("item_id") or item.get("call_id") or item.get("id")


def _translate_usage(counts: dict[str, Any]) -> Json | None:
    if not counts:
        return None
    details = as_object(counts.get("input_tokens_details"))
    usage = chat_usage(
        prompt=counts.get("input_tokens") or 0,
        output=counts.get("output_tokens") or 0,
        cached=details.get("cached_tokens"),
        written=details.get("cache_write_tokens"),
        reasoning=as_object(counts.get("output_tokens_details")).get("reasoning_tokens"),
    )
    return {**counts, **usage}  # The original fields stay, since a relay may add its cost.
