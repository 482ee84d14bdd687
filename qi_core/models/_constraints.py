"""Fits an output schema to a provider's constrained output, and remembers the refused ones.

A provider compiles the schema into a grammar, and each one takes a different part of JSON Schema.
A grammar must never rule out an answer that the schema allows. So bounds, patterns and formats are
left out, since the prompt states them and the runtime checks them. A schema whose structure the
provider cannot express is not sent at all.
"""

import hashlib
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import attrs

from qi_core._util.text_and_json import Json, as_object, as_objects, dumps
from qi_core.errors import ContextOverflow, ModelError, RateLimited
from qi_core.models._catalog import CatalogInfo

_STRUCTURE = "type properties required additionalProperties items enum const anyOf oneOf $ref"
_LEFT_OUT = (
    "title description default examples deprecated readOnly writeOnly $comment $schema $defs "
    "definitions discriminator minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minLength maxLength pattern format contentEncoding contentMediaType contentSchema minItems "
    "maxItems uniqueItems minProperties maxProperties propertyNames"
)
_KNOWN_KEYWORDS = frozenset(f"{_STRUCTURE} {_LEFT_OUT}".split())
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_ABOUT_FORMAT = r"schema|grammar|structured|response_?format|output_config"
_MAX_REMEMBERED = 256
_MAKERS_RESELLERS = ("azure", "azure_ai", "bedrock", "openrouter", "vertex_ai")
"""The providers that serve the makers' own models. A maker's name may stand for any address."""
_MAKERS_DOMAINS = (
    ".api.anthropic.com",
    ".api.openai.com",
    ".googleapis.com",
    ".openrouter.ai",
    ".openai.azure.com",
    ".services.ai.azure.com",
    ".cognitiveservices.azure.com",
)


@attrs.frozen(kw_only=True)
class _Subset:
    """The part of JSON Schema that one provider can enforce."""

    roots: tuple[str, ...] = ("object",)
    max_optional: int | None = None
    max_unions: int | None = None
    open_objects: bool = False
    """Whether an object may have keys that the schema does not name."""
    recursion: bool = False


_CLAUDE = _Subset(max_optional=24, max_unions=16)
_GEMINI = _Subset(roots=("object", "array"), open_objects=True)
_OPENAI_STRICT = _Subset(max_optional=0, recursion=True)
_ANY_SERVER = _Subset(max_optional=0)


def claude_schema(schema: Mapping[str, Any], catalog: CatalogInfo) -> Json | None:
    """Return the schema for Anthropic's protocol, or None if the answer cannot be constrained."""
    return _fit(schema, _CLAUDE) if catalog.constrains and catalog.name.brand == "claude" else None


def gemini_schema(schema: Mapping[str, Any], catalog: CatalogInfo, has_tools: bool) -> Json | None:
    """Return the schema for Gemini's protocol, or None if the answer cannot be constrained."""
    refuses_tools = (catalog.name.version or (3, 0)) < (3, 0)
    if not catalog.constrains or catalog.name.brand != "gemini" or (has_tools and refuses_tools):
        return None
    return _fit(schema, _GEMINI)


def openai_format(schema: Mapping[str, Any], catalog: CatalogInfo, has_tools: bool) -> Json | None:
    """Return the `json_schema` for OpenAI's protocols, or None if there is to be none."""
    if not catalog.constrains:
        return None
    if catalog.name.maker == "openai" or catalog.name.family == "o":
        if fitted := _fit(schema, _OPENAI_STRICT):
            return _named(fitted, strict=True)
        # Strict mode would make the model invent a value for each field that has a default.
        return _named(schema, strict=False) if schema.get("type") == "object" else None
    # Even a known host may run any other model on a server whose grammar rules out tool calls.
    fitted = None if has_tools else _fit(schema, _ANY_SERVER)
    return fitted and _named(fitted, strict=True)


def constrains_beside_tools(provider: str, host: str) -> bool:
    """Return whether a Claude, GPT or Gemini here is known to call tools while constrained.

    A model's name proves nothing. A local server answers to any name, and applies the grammar to
    the whole reply, so its model cannot call a tool and invents the answer.
    """
    return provider in _MAKERS_RESELLERS or f".{host}".endswith(_MAKERS_DOMAINS)


def _named(schema: Mapping[str, Any], *, strict: bool) -> Json:
    return {"name": "answer", "strict": strict, "schema": dict(schema)}


def _fit(schema: Mapping[str, Any], subset: _Subset) -> Json | None:
    try:
        return _Fitter(schema, subset).fit_root()
    except (_OutsideSubset, RecursionError):
        return None


class _OutsideSubset(Exception):
    """The schema has a structure that the provider cannot express."""


def _require(condition: object) -> None:
    if not condition:
        raise _OutsideSubset


class _Fitter:
    """Rewrites one schema with only the keywords of a subset."""

    def __init__(self, root: Mapping[str, Any], subset: _Subset) -> None:
        self._root = {keyword: value for keyword, value in root.items() if keyword != "$id"}
        self._subset = subset
        self._definitions: dict[str, Json | None] = {}
        """Each definition that is used. It is None while it is being rewritten."""
        self._optional_count = 0
        self._union_count = 0

    def fit_root(self) -> Json:
        subset = self._subset
        _require(not {"$defs", "definitions"} <= self._root.keys())
        fitted = self._fit(self._root)
        if "$ref" in fitted:  # pydantic writes a recursive type so, and providers want an object.
            fitted = as_object(self._definitions[fitted["$ref"].rpartition("/")[2]])
        _require(fitted.get("type") in subset.roots)
        _require(subset.max_optional is None or self._optional_count <= subset.max_optional)
        _require(subset.max_unions is None or self._union_count <= subset.max_unions)
        return {**fitted, "$defs": self._definitions} if self._definitions else fitted

    def _fit(self, schema: Any) -> Json:
        _require(isinstance(schema, dict) and schema.keys() <= _KNOWN_KEYWORDS)
        structure = schema.keys() & _STRUCTURE.split()
        if structure == {"$ref"}:
            return self._fit_reference(schema["$ref"])
        if structure in ({"anyOf"}, {"oneOf"}):
            return self._union([self._fit(choice) for choice in schema[structure.pop()]])
        _require(structure.isdisjoint({"$ref", "anyOf", "oneOf"}))
        if "const" in schema or "enum" in schema:
            return self._fit_values([schema["const"]] if "const" in schema else schema["enum"])
        types = schema.get("type", [])
        types = [types] if isinstance(types, str) else types
        return self._union([self._fit_type(name, schema) for name in types])

    def _union(self, choices: list[Json]) -> Json:
        _require(choices)
        if len(choices) == 1:
            return choices[0]
        self._union_count += 1
        return {"anyOf": choices}

    def _fit_reference(self, reference: str) -> Json:
        match = re.fullmatch(r"#/(\$defs|definitions)/([\w.-]+)", reference)
        if not match:
            raise _OutsideSubset
        section, name = match.groups()
        if name not in self._definitions:
            self._definitions[name] = None
            self._definitions[name] = self._fit(as_object(self._root.get(section)).get(name))
        _require(self._definitions[name] or self._subset.recursion)
        return {"$ref": f"#/$defs/{name}"}

    def _fit_values(self, values: list[Any]) -> Json:
        """Return an enum for each type among the values. Gemini has none of booleans or null."""
        by_type: dict[str, list[Any]] = {}
        for value in values:
            _require(type(value) in _TYPE_NAMES)
            by_type.setdefault(_TYPE_NAMES[type(value)], []).append(value)
        choices: list[Json] = [
            {"type": name} if name in ("boolean", "null") else {"type": name, "enum": of_type}
            for name, of_type in by_type.items()
        ]
        return self._union(choices)

    def _fit_type(self, name: str, schema: Json) -> Json:
        if name == "array":
            return {"type": "array", "items": self._fit(schema.get("items"))}
        if name != "object":
            _require(name in _TYPE_NAMES.values())
            return {"type": name}
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        _require(others is False or self._subset.open_objects)
        _require(isinstance(required, list) and properties.keys() >= set(required))
        self._optional_count += len(properties.keys() - required)
        return {
            "type": "object",
            "properties": {key: self._fit(inner) for key, inner in properties.items()},
            "required": required,
            "additionalProperties": others if isinstance(others, bool) else self._fit(others),
        }


class FormatFallback:
    """Sends a request again without its output format if the server refuses the format.

    A refused format is remembered, so that it costs one request, and not one for each step.
    """

    def __init__(self) -> None:
        self._refused: set[bytes] = set()

    def stream(
        self, send: Callable[[Json], AsyncGenerator[Json, None]], fields: Json, has_tools: bool
    ) -> AsyncGenerator[Json, None]:
        """Return the chunks of a reply. `send` makes the request, with these fields or none."""
        if fields:
            digest = hashlib.sha256(dumps([fields, has_tools])).digest()
            if digest not in self._refused:
                return self._try_format(send, fields, digest)
        return send({})

    async def _try_format(
        self, send: Callable[[Json], AsyncGenerator[Json, None]], fields: Json, digest: bytes
    ) -> AsyncGenerator[Json, None]:
        has_answered = False
        try:
            async with aclosing(send(fields)) as chunks:
                async for chunk in chunks:
                    has_answered = True
                    if _enforcement_failed(chunk):  # The runtime's retry goes without the format.
                        self._remember(digest)
                    yield chunk
            return
        except ModelError as error:
            if has_answered or not _may_refuse_format(error):
                raise
        async with aclosing(send({})) as chunks:
            async for chunk in chunks:
                yield chunk
        # Only a whole reply proves that the format was the cause.
        self._remember(digest)

    def _remember(self, digest: bytes) -> None:
        if len(self._refused) >= _MAX_REMEMBERED:
            self._refused.clear()
        self._refused.add(digest)


def _may_refuse_format(error: ModelError) -> bool:
    """Return whether a request might succeed without its output format.

    Relays word such a refusal in any way, so every bad request counts.
    """
    if isinstance(error, ContextOverflow | RateLimited):
        return False
    return error.status in (400, 422, 501) or bool(re.search(_ABOUT_FORMAT, str(error), re.I))


def _enforcement_failed(chunk: Json) -> bool:
    """Return whether a chunk says that Claude's server could not hold the reply to the schema."""
    reasons = (choice.get("finish_reason") for choice in as_objects(chunk.get("choices")))
    return "schema_enforcement_failed" in reasons
