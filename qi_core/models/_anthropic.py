"""The transport for Anthropic's Messages API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from qi_core._messages import Request, parse_arguments
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text, valid_unicode
from qi_core.errors import ModelError
from qi_core.models._catalog import CatalogInfo
from qi_core.models._chat_format import (
    CACHE_MARK,
    Message,
    arguments_of,
    call_piece,
    chat_usage,
    delta_chunk,
    fill_layout,
    inline_file,
    inline_image,
    parts_of,
    text_of,
)
from qi_core.models._constraints import claude_schema
from qi_core.models._options import with_all_options
from qi_core.models._services import ANTHROPIC
from qi_core.models._thinking import claude_thinking
from qi_core.models._transport import StreamReader, Transport

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_EAGER_STREAMING = "eager_input_streaming"
_OPTION_PLACES = {"stop": "stop_sequences", "stop_sequences": "stop_sequences"}


class AnthropicMessages(Transport):
    """A model behind Anthropic's Messages API, such as `claude-sonnet-5-6`.

    The arguments are those of `ChatCompletions`. With no `base_url`, the address and any missing
    key come from `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.
    """

    _service = ANTHROPIC
    _key_header = ("x-api-key", "")
    _default_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    _models_path = "/models?limit=1000"

    def _build_request(
        self, request: Request, catalog: CatalogInfo, workaround: bool
    ) -> tuple[str, Json]:
        # This API requires an output limit.
        limit = request.max_tokens or min(catalog.max_output or 8192, 32_000)
        system, messages = _translate_messages(request)
        if request.cache != "off":
            _mark_for_cache(system, messages)
        body: Json = {"model": self.name, "max_tokens": limit, "stream": True, "messages": messages}
        if system:
            body["system"] = system
        # Without eager streaming, the server holds a call back until it is complete, which can take
        # minutes.
        eager = {} if workaround else {_EAGER_STREAMING: True}
        body["tools"] = [_tool_definition(tool["function"]) | eager for tool in request.tools]
        if catalog.reasons:
            body |= claude_thinking(request, catalog, limit)
        return "/messages", with_all_options(body, self._options, request, _OPTION_PLACES)

    def _output_fields(self, schema: Mapping[str, Any], body: Json, catalog: CatalogInfo) -> Json:
        if "format" in as_object(body.get("output_config")) or "output_format" in body:
            return {}
        fitted = claude_schema(schema, catalog)
        output_format = {"type": "json_schema", "schema": fitted}
        return {"output_config": {"format": output_format}} if fitted else {}

    def _make_reader(self, body: Json) -> StreamReader:
        return _Reader()

    def _workaround_applies(self, error: ModelError, body: Json) -> bool:
        # Some relays do not know the field for eager streaming.
        return error.status in (400, 422) and _EAGER_STREAMING in str(error)


def _tool_definition(function: Json) -> Json:
    schema = function["parameters"]
    if any(keyword in schema for keyword in _COMBINATORS):
        # The API refuses these keywords at the top of a schema, so their properties are merged. The
        # gate still checks each call against the original schema.
        properties: Json = {}
        for keyword in _COMBINATORS:
            for subschema in as_objects(schema.get(keyword)):
                properties |= as_object(subschema.get("properties"))
        properties |= as_object(schema.get("properties"))
        schema = {key: schema[key] for key in schema if key not in _COMBINATORS}
        schema["properties"] = properties
    tool = {"name": function["name"], "input_schema": schema}
    if description := function.get("description"):
        tool["description"] = description
    return tool


def _translate_messages(request: Request) -> tuple[list[Json], list[Json]]:
    """Return the system prompt's blocks, and messages whose roles alternate."""
    system: list[Json] = []
    messages: list[Json] = []
    for message in request.messages:
        role = message["role"]
        if role == "tool":
            role = "user"
            blocks = [_result_block(message, request)]
        elif role == "assistant":
            blocks = _reply_blocks(message)
        elif role == "user":
            blocks = _content_blocks(message)
        else:
            system += _content_blocks(message)
            continue
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return system, messages


def _content_blocks(message: Message) -> list[Json]:
    blocks = []
    for part in parts_of(message):
        if part["type"] == "image_url":
            source = {"type": "url", "url": part["image_url"]["url"]}
            if image := inline_image(part):
                media_type, data = image
                source = {"type": "base64", "media_type": media_type, "data": data}
            blocks.append({"type": "image", "source": source})
        elif file := inline_file(part):
            media_type, data = file
            source = {"type": "base64", "media_type": media_type, "data": data}
            blocks.append({"type": "document", "source": source})
        elif part["type"] != "text" or part["text"].strip():  # The API refuses blank text.
            blocks.append(part)
    return blocks


def _result_block(message: Message, request: Request) -> Json:
    call_id = message["tool_call_id"]
    content = message["content"]
    if not isinstance(content, str):
        content = _content_blocks(message)
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    if call_id in request.failed_calls:
        block["is_error"] = True
    return block


def _reply_blocks(message: Message) -> list[Json]:
    """Return the blocks of an earlier reply, in their original order if its layout still fits."""
    filled = fill_layout(message.get("anthropic_content"), message)
    if not filled:
        # A reply that came through LiteLLM has its signed thinking in a field of its own.
        filled = [
            ({key: block[key] for key in block if key not in ("index", "text_offset")}, None)
            for block in message.get("thinking_blocks") or ()
        ]
        filled.append(({}, text_of(message)))
        filled += [({}, call) for call in message.get("tool_calls") or ()]
    blocks = []
    for block, content in filled:
        if content is None:
            blocks.append(block)
        elif not isinstance(content, str):
            call = {"id": content["id"], "name": content["function"]["name"]}
            blocks.append({"type": "tool_use", **call, "input": arguments_of(content)})
        elif content.strip():
            blocks.append({**block, "type": "text", "text": content})
    return blocks


def _mark_for_cache(system: list[Json], messages: list[Json]) -> None:
    """Put cache marks on the system prompt and on the ends of this request and the previous one."""
    from_user = [message["content"] for message in messages[-3:] if message["role"] == "user"]
    for blocks in (system, *from_user):
        if blocks:
            blocks[-1] = {**blocks[-1], **CACHE_MARK}


class _Reader(StreamReader):
    """Turns the events of the Messages API into chunks, and records the reply's layout."""

    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = {}
        """The text, thinking or arguments of each block so far."""
        self._counts: Json = {}

    def read(self, event: Json) -> Json | None:
        match event.get("type"):
            case "content_block_delta":
                return self._extend_block(event["index"], event["delta"])
            case "content_block_start":
                return self._start_block(event["index"], event["content_block"])
            case "content_block_stop":
                return self._stop_block(event["index"])
            case "message_start":
                return {"usage": self._update_usage(as_object(event.get("message")))}
            case "message_delta":
                return self._finish(event)
            case "message_stop":
                self.finished = True
        return None

    def _start_block(self, index: int, block: Json) -> Json:
        has_thought = any(other["type"] == "thinking" for other in self._blocks.values())
        self._blocks[index] = block
        text = as_text(block.get("text") or block.get("thinking"))
        self._pieces[index] = [text]
        match block["type"]:
            case "text":
                return delta_chunk(content=text)
            case "thinking":
                separator = "\n\n" if has_thought else ""
                return delta_chunk(reasoning_content=separator + text)
            case "tool_use":
                return delta_chunk(tool_calls=[call_piece(index, "", block["name"], block["id"])])
        return {}

    def _extend_block(self, index: int, delta: Json) -> Json:
        match delta.get("type"):
            case "text_delta":
                text = delta["text"]
                self._pieces[index].append(text)
                return {"choices": [{"delta": {"content": text}}]}
            case "thinking_delta":
                self._pieces[index].append(delta["thinking"])
                return delta_chunk(reasoning_content=delta["thinking"])
            case "input_json_delta":
                self._pieces[index].append(delta["partial_json"])
                if self._blocks[index]["type"] == "tool_use":
                    return delta_chunk(tool_calls=[call_piece(index, delta["partial_json"])])
            case "signature_delta":
                block = self._blocks[index]
                block["signature"] = as_text(block.get("signature")) + delta["signature"]
            case "citations_delta":
                block = self._blocks[index]
                block["citations"] = [*as_objects(block.get("citations")), delta["citation"]]
        return {}

    def _stop_block(self, index: int) -> Json:
        block = self._blocks.get(index, {})
        # Some relays send a call whole in its opening event.
        if block.get("type") == "tool_use" and block.get("input") and not any(self._pieces[index]):
            return delta_chunk(tool_calls=[call_piece(index, as_text(block["input"]))])
        return {}

    def _finish(self, event: Json) -> Json:
        ending = as_object(event.get("delta"))
        reason = ending.get("stop_reason")
        details = as_object(ending.get("stop_details"))
        choice: Json = {"finish_reason": reason}
        if reason == "refusal":
            choice["finish_detail"] = details.get("explanation") or details.get("category")
        elif reason in ("end_turn", "stop_sequence", "tool_use"):
            choice["delta"] = {"anthropic_content": self._layout()}
            self._blocks = {}
        return {"choices": [choice], "usage": self._update_usage(event)}

    def _layout(self) -> list[Json]:
        """Return the reply's layout, or an empty one if the reply is only a text and then calls."""
        layout: list[Json] = []
        for index, block in self._blocks.items():
            text = valid_unicode("".join(self._pieces[index]))
            if block["type"] == "text":
                cited = {"citations": block["citations"]} if block.get("citations") else {}
                layout.append({"length": len(text), **cited})
            elif block["type"] == "tool_use":
                layout.append({"call": True})
            elif block["type"] == "thinking":
                layout.append(
                    {**block, "thinking": text, "signature": block.get("signature") or ""}
                )
            else:  # This is redacted thinking, or the work of the provider's own tools.
                if text:
                    with suppress(ValueError):
                        block["input"] = parse_arguments(text)
                layout.append(block)
        has_other_blocks = any("type" in part for part in layout)
        has_later_text = any("call" not in part for part in layout[1:])
        return layout if has_other_blocks or has_later_text else []

    def _update_usage(self, event: Json) -> Json | None:
        """Merge an event's token counts into the earlier ones, and return all in the chat shape."""
        reported: dict[str, Any] = as_object(event.get("usage"))
        self._counts |= {name: count for name, count in reported.items() if count is not None}
        counts = self._counts
        if not counts:
            return None
        cached = counts.get("cache_read_input_tokens", 0)
        written = counts.get("cache_creation_input_tokens", 0)
        usage = chat_usage(
            prompt=counts.get("input_tokens", 0) + cached + written,
            output=counts.get("output_tokens", 0),
            cached=cached,
            written=written,
            reasoning=as_object(counts.get("output_tokens_details")).get("thinking_tokens"),
        )
        return {**counts, **usage}  # The original fields stay, since a relay may add its cost.
