"""The translation to and from Anthropic's Messages API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from qi_core._messages import Request, parse_arguments
from qi_core._util.json import Json, as_object, as_objects, as_text, clean
from qi_core.errors import ModelError
from qi_core.models._catalog import ModelFacts
from qi_core.models._chat_format import (
    Message,
    arguments_of,
    call_piece,
    chat_usage,
    delta_chunk,
    fill_layout,
    inline_image,
    parts_of,
    text_of,
)
from qi_core.models._services import ANTHROPIC
from qi_core.models._thinking import claude_thinking
from qi_core.models._transport import StreamReader, Transport, with_options

_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_EAGER = "eager_input_streaming"


class AnthropicMessages(Transport):
    """A model behind Anthropic's Messages API, such as `claude-sonnet-5-6`.

    The arguments are those of `ChatCompletions`. With no `base_url`, the address and any missing
    key come from `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.
    """

    _service = ANTHROPIC
    _key_header = ("x-api-key", "")
    _usual_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    _models_path = "/models?limit=1000"

    def _translate(self, request: Request, facts: ModelFacts, workaround: bool) -> tuple[str, Json]:
        limit = request.max_tokens or min(facts.max_output or 8192, 32_000)  # the API needs one
        system, messages = _conversation(request)
        if request.cache != "off":
            _mark_for_cache(system, messages)
        body: Json = {"model": self.name, "max_tokens": limit, "stream": True, "messages": messages}
        if system:
            body["system"] = system
        # Otherwise the server holds a call back until it is whole, which can take minutes.
        eager = {} if workaround else {_EAGER: True}
        body["tools"] = [_tool(tool["function"]) | eager for tool in request.tools]
        if facts.reasons:
            body |= claude_thinking(request, facts, limit)
        return "/messages", with_options(body, self._options)

    def _reader(self, body: Json) -> StreamReader:
        return _Reader()

    def _calls_for_workaround(self, error: ModelError, body: Json) -> bool:
        return error.status in (400, 422) and _EAGER in str(error)  # some relays do not know it


def _tool(function: Json) -> Json:
    schema = function["parameters"]
    if any(keyword in schema for keyword in _COMBINATORS):
        # The API refuses these at the top. The gate still checks a call against the whole schema.
        options = [option for keyword in _COMBINATORS for option in as_objects(schema.get(keyword))]
        properties: Json = {}
        for option in (*options, schema):
            properties |= as_object(option.get("properties"))
        schema = {key: schema[key] for key in schema if key not in _COMBINATORS}
        schema["properties"] = properties
    tool = {"name": function["name"], "input_schema": schema}
    if description := function.get("description"):
        tool["description"] = description
    return tool


def _conversation(request: Request) -> tuple[list[Json], list[Json]]:
    """Return the system prompt's blocks, and messages whose roles alternate."""
    system: list[Json] = []
    messages: list[Json] = []
    for message in request.messages:
        role = message["role"]
        if role == "tool":
            role, blocks = "user", [_result(message, request)]
        elif role == "assistant":
            blocks = _reply(message)
        elif role == "user":
            blocks = _blocks(message)
        else:
            system += _blocks(message)
            continue
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return system, messages


def _blocks(message: Message) -> list[Json]:
    blocks = []
    for part in parts_of(message):
        if part["type"] == "image_url":
            source = {"type": "url", "url": part["image_url"]["url"]}
            if image := inline_image(part):
                source = {"type": "base64", "media_type": image[0], "data": image[1]}
            blocks.append({"type": "image", "source": source})
        elif part["type"] != "text" or part["text"].strip():  # blank text is refused
            blocks.append(part)
    return blocks


def _result(message: Message, request: Request) -> Json:
    call_id, content = message["tool_call_id"], message["content"]
    content = content if isinstance(content, str) else _blocks(message)
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    if call_id in request.failed_calls:
        block["is_error"] = True
    return block


def _reply(message: Message) -> list[Json]:
    layout = message.get("anthropic_content")
    filled = layout and fill_layout(layout, message)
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
    """Mark the system prompt, the end of the last request, and the end of this one."""
    from_user = [message["content"] for message in messages[-3:] if message["role"] == "user"]
    for blocks in filter(None, [system, *from_user]):
        blocks[-1] = {**blocks[-1], **_CACHE_MARK}


class _Reader(StreamReader):
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = {}
        """The text, thinking or arguments of each block so far."""
        self._counts: Json = {}

    def read(self, event: Json) -> Json | None:
        match event.get("type"):
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "content_block_start":
                return self._open(event["index"], event["content_block"])
            case "content_block_stop":
                return self._close(event["index"])
            case "message_start":
                return {"usage": self._usage(as_object(event.get("message")))}
            case "message_delta":
                return self._finish(event)
            case "message_stop":
                self.finished = True
        return None

    def _open(self, index: int, block: Json) -> Json:
        has_thought = any(other["type"] == "thinking" for other in self._blocks.values())
        self._blocks[index] = block
        self._pieces[index] = [text := as_text(block.get("text") or block.get("thinking"))]
        match block["type"]:
            case "text":
                return delta_chunk(content=text)
            case "thinking":
                return delta_chunk(reasoning_content="\n\n" * has_thought + text)
            case "tool_use":
                return delta_chunk(tool_calls=[call_piece(index, "", block["name"], block["id"])])
        return {}

    def _extend(self, index: int, delta: Json) -> Json:
        match delta.get("type"):
            case "text_delta":
                self._pieces[index].append(text := delta["text"])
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

    def _close(self, index: int) -> Json:
        block = self._blocks.get(index, {})
        # Some relays send a call whole in its opening event.
        if block.get("type") == "tool_use" and block.get("input") and not any(self._pieces[index]):
            return delta_chunk(tool_calls=[call_piece(index, as_text(block["input"]))])
        return {}

    def _finish(self, event: Json) -> Json:
        ending = as_object(event.get("delta"))
        reason, details = ending.get("stop_reason"), as_object(ending.get("stop_details"))
        choice: Json = {"finish_reason": reason}
        if reason == "refusal":
            choice["finish_detail"] = details.get("explanation") or details.get("category")
        elif reason in ("end_turn", "stop_sequence", "tool_use"):
            choice["delta"], self._blocks = {"anthropic_content": self._layout()}, {}
        return {"choices": [choice], "usage": self._usage(event)}

    def _layout(self) -> list[Json]:
        """Return the reply's blocks, or nothing if they are only a text and then calls."""
        layout: list[Json] = []
        for index, block in self._blocks.items():
            text = clean("".join(self._pieces[index]))
            if block["type"] == "text":
                cited = {"citations": block["citations"]} if block.get("citations") else {}
                layout.append({"length": len(text), **cited})
            elif block["type"] == "tool_use":
                layout.append({"call": True})
            elif block["type"] == "thinking":
                layout.append(
                    {**block, "thinking": text, "signature": block.get("signature") or ""}
                )
            else:  # redacted thinking, and the work of the provider's own tools
                with suppress(ValueError):
                    block |= {"input": parse_arguments(text)} if text else {}
                layout.append(block)
        usual = all("call" in part for part in layout[1:]) and not any("type" in p for p in layout)
        return [] if usual else layout

    def _usage(self, holder: Json) -> Json | None:
        given: dict[str, Any] = as_object(holder.get("usage"))
        self._counts |= {name: count for name, count in given.items() if count is not None}
        if not (counts := self._counts):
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
        return {**counts, **usage}  # a relay may add its cost
