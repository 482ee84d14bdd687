"""The transport for Google's Gemini API."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import attrs

from qi_core._messages import Request
from qi_core._util.text_and_json import Json, as_object, as_objects, as_text, dumps, valid_unicode
from qi_core.models._assembler import is_failure, standard_reason
from qi_core.models._catalog import CatalogInfo
from qi_core.models._chat_format import (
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
from qi_core.models._constraints import gemini_schema
from qi_core.models._options import LIMIT_OPTIONS, with_all_options
from qi_core.models._services import GEMINI
from qi_core.models._thinking import budget_for, effort_for
from qi_core.models._transport import StreamReader, Transport

_SIGNATURE = "thoughtSignature"
_NO_SIGNATURE = "skip_thought_signature_validator"
"""The signature that Google says to use for a call that Gemini did not make."""
_OPTION_PLACES = {
    "temperature": "generationConfig.temperature",
    "top_p": "generationConfig.topP",
    "top_k": "generationConfig.topK",
    "seed": "generationConfig.seed",
    "stop": "generationConfig.stopSequences",
    "stop_sequences": "generationConfig.stopSequences",
    "presence_penalty": "generationConfig.presencePenalty",
    "frequency_penalty": "generationConfig.frequencyPenalty",
}
_SNAKE_CASE_FIELDS = ("generation_config", "safety_settings", "system_instruction", "tool_config")
"""The fields of the body that Google takes in snake case as well as in camel case."""
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
"""The keywords of JSON Schema whose values map names to schemas."""
_SCHEMA_VALUES = ("default", "enum", "examples", "const")
"""The keywords of JSON Schema whose values are data, and not schemas."""


class Gemini(Transport):
    """A model behind Google's Gemini API, such as `gemini-4-neon`.

    The arguments are those of `ChatCompletions`. With no `base_url`, the address and any missing
    key come from `GOOGLE_GEMINI_BASE_URL` and `GEMINI_API_KEY`. The common options, such as
    `temperature`, `top_p` and `stop`, go into `generationConfig`.
    """

    _service = GEMINI
    _key_header = ("x-goog-api-key", "")
    _models_path = "/models?pageSize=1000"

    def _build_request(
        self, request: Request, catalog: CatalogInfo, workaround: bool
    ) -> tuple[str, Json]:
        system, contents = _translate_messages(request, signs_calls=not _takes_budget(catalog))
        config: Json = {}
        if request.max_tokens:
            config["maxOutputTokens"] = request.max_tokens
        if catalog.reasons and (thinking := _thinking_config(request, catalog)):
            config["thinkingConfig"] = thinking
        body: Json = {"contents": contents, "generationConfig": config}
        if system:
            body["systemInstruction"] = {"parts": system}
        if request.tools:
            functions = [_function_declaration(tool["function"]) for tool in request.tools]
            body["tools"] = [{"functionDeclarations": functions}]
        model = quote(self.name.removeprefix("models/"), safe="/")
        own = _in_camel_case(self._options)
        if request.options:
            request = attrs.evolve(request, options=_in_camel_case(request.options))
            if request.options.keys() & LIMIT_OPTIONS:
                as_object(own.get("generationConfig")).pop("maxOutputTokens", None)
        body = with_all_options(body, own, request, _OPTION_PLACES)
        return f"/models/{model}:streamGenerateContent?alt=sse", body

    def _output_fields(self, schema: Mapping[str, Any], body: Json, catalog: CatalogInfo) -> Json:
        if "responseMimeType" in as_object(body.get("generationConfig")):
            return {}
        fitted = gemini_schema(schema, catalog, "tools" in body)
        config = {"responseMimeType": "application/json", "responseJsonSchema": fitted}
        return {"generationConfig": config} if fitted else {}

    def _make_reader(self, body: Json) -> StreamReader:
        return _Reader()


def _in_camel_case(options: Mapping[str, Any]) -> Json:
    """Return the options with Google's fields spelt as in our body, so that none is sent twice."""
    result: Json = {}
    for name, value in options.items():
        field = _camel_case(name) if name in _SNAKE_CASE_FIELDS else name
        if field == "generationConfig" and isinstance(value, dict):
            config = {_camel_case(key): item for key, item in value.items()}
            value = as_object(result.get(field)) | config
        result[field] = value
    return result


def _camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def _takes_budget(catalog: CatalogInfo) -> bool:
    """Return whether the model predates Gemini 3, which added thinking levels and signed calls."""
    return catalog.name.brand == "gemini" and (catalog.name.version or (3, 0)) < (3, 0)


def _thinking_config(request: Request, catalog: CatalogInfo) -> Json:
    level = request.thinking
    config: Json = {"includeThoughts": level != "off"}
    # Gemma has levels of its own, and 2.5 Flash-Lite has no thoughts to include unless asked.
    is_lite = _takes_budget(catalog) and "lite" in catalog.name.variant
    if catalog.name.brand == "gemma" or (is_lite and level is None):
        return {}
    if level is None:
        return config
    if not _takes_budget(catalog):
        effort = effort_for("minimal" if level == "off" else level, catalog) or "low"
        return {**config, "thinkingLevel": effort.upper()}
    min_budget = 128 if "pro" in catalog.name.variant else 0  # Pro cannot stop thinking.
    budget = min_budget if level == "off" else budget_for(request, request.max_tokens)
    return {**config, "thinkingBudget": budget}


def _wire_name(name: str) -> str:
    """Return a tool's name for Gemini, which refuses one that starts with a digit or a hyphen."""
    return name if name[:1].isalpha() or name[:1] == "_" else f"_.{name}"


def _function_declaration(function: Json) -> Json:
    schema = function["parameters"]
    if b'"const"' in dumps(schema):
        schema = _without_const(schema)
    return {
        "name": _wire_name(function["name"]),
        "description": function.get("description", ""),
        "parametersJsonSchema": schema,
    }


def _without_const(schema: Any) -> Any:
    """Return a schema with each `const`, which Gemini ignores, written as an enum of one value."""
    if isinstance(schema, list):
        return [_without_const(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: Json = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            result[keyword] = {name: _without_const(inner) for name, inner in value.items()}
        else:
            result[keyword] = value if keyword in _SCHEMA_VALUES else _without_const(value)
    if "const" in result:
        result["enum"] = [result.pop("const")]
    return result


def _translate_messages(request: Request, *, signs_calls: bool) -> tuple[list[Json], list[Json]]:
    """Return the parts of the system prompt, and the other messages as Gemini's `contents`."""
    system: list[Json] = []
    contents: list[Json] = []
    calls: dict[str, Json] = {}
    last_role = None
    for message in request.messages:
        role = message["role"]
        if role == "assistant":
            parts = _reply_parts(message, calls, signs_calls)
        elif role == "tool":
            call_id = message["tool_call_id"]
            outcome = "error" if call_id in request.failed_calls else "output"
            response = {**calls.get(call_id, {}), "response": {outcome: text_of(message)}}
            parts = [{"functionResponse": response}]
        elif role == "user":
            parts = [_user_part(part) for part in parts_of(message)]
        else:
            system += map(_user_part, parts_of(message))
            continue
        # Gemini needs all of a step's tool results in one message, with nothing else in it.
        if role == last_role:
            contents[-1]["parts"] += parts
        elif parts:
            contents.append({"role": "model" if role == "assistant" else "user", "parts": parts})
            last_role = role
    return system, contents


def _user_part(part: Json) -> Json:
    if part["type"] == "text":
        return {"text": part["text"]}
    is_image = part["type"] == "image_url"
    if inline := inline_image(part) if is_image else inline_file(part):
        media_type, data = inline
        return {"inlineData": {"mimeType": media_type, "data": data}}
    return {"fileData": {"fileUri": part["image_url"]["url"]}} if is_image else part


def _reply_parts(message: Message, calls: dict[str, Json], signs_calls: bool) -> list[Json]:
    """Return the parts of an earlier reply.

    Each call's name and id are added to `calls`, because the call's result must repeat them.
    """
    filled = fill_layout(message.get("gemini_parts"), message)
    if not filled:
        filled = [({}, text_of(message))]
        filled += [(_part_for_foreign_call(call), call) for call in message.get("tool_calls") or ()]
    parts = []
    for part, content in filled:
        if content is None:
            parts.append(part)
        elif not isinstance(content, str):
            name = _wire_name(content["function"]["name"])
            identity = {**as_object(part.get("functionCall")), "name": name}
            calls[content["id"]] = identity
            if signs_calls:
                part = {_SIGNATURE: _NO_SIGNATURE, **part}
                signs_calls = False  # Only the first call of a step needs a signature.
            parts.append({**part, "functionCall": {**identity, "args": arguments_of(content)}})
        elif content or part:
            parts.append({**part, "text": content})
    return parts


def _part_for_foreign_call(call: Json) -> Json:
    """Return the signature and id of a call that came through LiteLLM or Google's chat API."""
    google = as_object(call.get("extra_content")).get("google")
    signature = as_object(call.get("provider_specific_fields") or google).get("thought_signature")
    part: Json = {_SIGNATURE: signature} if signature else {}
    # litellm adds the signature to the id, and makes up an id where Gemini gave none.
    call_id, litellm_marker, _ = call["id"].partition("__thought__")
    if litellm_marker and not call_id.startswith("call_"):
        part["functionCall"] = {"id": call_id}
    return part


class _Reader(StreamReader):
    """Turns the events of the Gemini API into chunks, and records the reply's layout."""

    def __init__(self) -> None:
        self._layout: list[Json] = []
        self._call_count = 0
        self._finish: Json = {}
        """The finish reason and its detail, which are held back until the stream ends."""
        self._counts: Json = {}

    def read(self, event: Json) -> Json | None:
        self._counts = as_object(event.get("usageMetadata")) or self._counts
        if blocked := as_object(event.get("promptFeedback")).get("blockReason"):
            self._finish = {"finish_reason": "content_filter", "finish_detail": blocked}
        candidates = as_objects(event.get("candidates"))
        if not candidates:
            return {}
        if reason := candidates[0].get("finishReason"):
            self._finish = _finish_fields(reason)
        delta: Json = {}
        for part in as_objects(as_object(candidates[0].get("content")).get("parts")):
            self._add_part(part, delta)
        return delta_chunk(**delta)

    def _add_part(self, part: Json, delta: Json) -> None:
        """Add one part of the reply to `delta`, and to the layout."""
        signature = {_SIGNATURE: part[_SIGNATURE]} if part.get(_SIGNATURE) else {}
        if call := as_object(part.get("functionCall")):
            name = as_text(call.get("name")).removeprefix("_.")
            call_id = as_text(call.get("id"))
            piece = call_piece(self._call_count, as_text(call.get("args") or {}), name, call_id)
            delta.setdefault("tool_calls", []).append(piece)
            self._call_count += 1
            id_field = {"functionCall": {"id": call_id}} if call_id else {}
            self._layout.append({"call": True, **id_field, **signature})
        elif "text" not in part:
            self._layout.append(part)  # This is the work of the provider's own tools.
        elif part.get("thought"):
            delta["reasoning_content"] = delta.get("reasoning_content", "") + part["text"]
            self._add_text_to_layout({"thought": True, "text": part["text"], **signature}, "text")
        else:
            delta["content"] = delta.get("content", "") + part["text"]
            self._add_text_to_layout(
                {"length": len(valid_unicode(part["text"])), **signature}, "length"
            )

    def _add_text_to_layout(self, part: Json, field: str) -> None:
        """Add a text or a thought to the layout, joined to the previous part if that is alike.

        A signed part is never joined, because a signature must go back with exactly its own part.
        """
        if _SIGNATURE not in part and self._layout and self._layout[-1].keys() == part.keys():
            self._layout[-1][field] += part[field]
        elif part[field] or _SIGNATURE in part:
            self._layout.append(part)

    def end(self) -> Json | None:
        choice = dict(self._finish)
        if choice.get("finish_reason") == "stop":
            choice["finish_reason"] = "tool_calls" if self._call_count else "stop"
            if any(part.keys() - {"length", "call"} for part in self._layout):
                choice["delta"] = {"gemini_parts": self._layout}
        return {"choices": [choice], "usage": self._usage()}

    def _usage(self) -> Json | None:
        counts = self._counts
        if "promptTokenCount" not in counts:
            return None
        thoughts = counts.get("thoughtsTokenCount", 0)
        return chat_usage(
            prompt=counts["promptTokenCount"] + counts.get("toolUsePromptTokenCount", 0),
            output=counts.get("candidatesTokenCount", 0) + thoughts,
            cached=counts.get("cachedContentTokenCount"),
            written=None,
            reasoning=thoughts,
        )


def _finish_fields(reason: str) -> Json:
    """Return the fields of a choice for one of Gemini's finish reasons."""
    if reason == "STOP":
        return {"finish_reason": "stop"}
    if is_failure(reason) or standard_reason(reason) == "length":
        return {"finish_reason": reason}
    # All of Gemini's other reasons are filters.
    return {"finish_reason": "content_filter", "finish_detail": reason}
