"""Typed output: the answer is JSON that fits a schema.

The schema reaches every model as a changing fact. It is also in each step's `Request`, for a
provider that can enforce it. The answer is checked here either way.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from qi_core._util.schemas import (
    first_sentence,
    generator_without_titles,
    schema_checker,
    validation_error,
)
from qi_core._util.text_and_json import Json, as_text, dumps, loads
from qi_core.errors import ConfigError

OUTPUT_FACT = "output format"
OUTPUT_RETRY = "qi_core.output"
"""The `injected_by` of the prompt that asks for another try."""
_SCHEMA_KEYWORDS = {
    "type",
    "properties",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "description",
}


@attrs.frozen(eq=False, repr=False)
class Output:
    """The schema that an answer must fit, and the function that parses such an answer."""

    schema: Json
    _parse: Callable[[str], Any]
    _is_type: bool = False

    @classmethod
    def from_options(cls, kind: object, schema: Mapping[str, Any] | None) -> "Output | None":
        """Return the output for `output=` or `output_schema=`, or None if neither is given."""
        if isinstance(kind, Mapping) or (kind is not None and schema is not None):
            raise ConfigError("Give a type as output=, or else a JSON schema as output_schema=.")
        try:
            if schema is not None:
                return cls(*_parser_for_schema(schema))
            return None if kind is None else cls(*_parser_for_type(kind), is_type=True)
        except (TypeError, NameError, AttributeError, RuntimeError) as error:
            raise ConfigError(
                f"The output has no JSON schema: {first_sentence(error)}. "
                "Give output= a type that pydantic knows."
            ) from None

    @property
    def fact(self) -> str:
        """The text that tells the model how to answer."""
        # A small model copies what it saw last, so that must not be the schema.
        keys = ", ".join(f"{json.dumps(key)}: ..." for key in self.schema.get("properties", ()))
        return (
            "A program reads your final answer, and checks it against this schema:\n"
            f"{as_text(self.schema)}\nUse any tools that you need first. Then reply with nothing "
            f"but your answer as JSON{f', like {{{keys}}}' if keys else '.'}"
        )

    @property
    def constraint(self) -> Json:
        """The schema for a provider to enforce.

        A type drops the keys that it does not know, so ruling them out changes no value. A JSON
        schema allows such keys unless it says otherwise, and the host would get them.
        """
        if not self._is_type:
            return self.schema
        definitions = {name: _closed(inner) for name, inner in self.schema.get("$defs", {}).items()}
        return _closed(self.schema) | ({"$defs": definitions} if definitions else {})

    def retry_prompt(self, problem: ValueError) -> str:
        return f"That answer cannot be used: {problem}. {self.fact}"

    def parse(self, answer: str) -> Any:
        """Return the value in an answer, or raise ValueError with what is wrong."""
        text = answer.strip()
        if self.schema.get("type") == "string" and text:
            is_quoted = text.startswith('"') and _is_json(text)
            return self._parse(text if is_quoted else json.dumps(text))
        if not _is_json(text):
            # Models like to think aloud first, and to put a fence around JSON.
            text = text.rpartition("</think>")[2].strip()
            blocks = re.split(r"^[ \t]*```.*$", text, flags=re.MULTILINE)[1::2]
            text = blocks[0] if len(blocks) == 1 else text
        if not _is_json(text):
            raise ValueError("it is not one JSON value alone")
        return self._parse(text)


def _closed(schema: Json) -> Json:
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _is_json(text: str) -> bool:
    import pydantic_core

    try:
        pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


def _parser_for_schema(schema: Mapping[str, Any]) -> tuple[Json, Callable[[str], Any]]:
    import referencing.exceptions

    if schema and not _SCHEMA_KEYWORDS & schema.keys():  # every answer would fit
        raise ConfigError('output_schema= is not a JSON schema. Start it with "type".')
    check = schema_checker(schema, "output_schema=")

    def parse(text: str) -> Any:
        try:
            check(value := json.loads(text))
        except referencing.exceptions.Unresolvable as error:
            raise ConfigError(f"output_schema= lacks {error.ref}. Put it inside.") from None
        return value

    return loads(dumps(dict(schema))), parse


def _parser_for_type(kind: Any) -> tuple[Json, Callable[[str], Any]]:
    import pydantic

    adapter = pydantic.TypeAdapter[Any](kind)

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:
            raise validation_error(error) from None

    return adapter.json_schema(schema_generator=generator_without_titles()), parse
