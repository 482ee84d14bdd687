"""Checks what a model wrote against a JSON schema or a type, with errors that it can act on."""

import functools
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs

from qi_core._util.text_and_json import is_too_deep, may_be_container
from qi_core.errors import ConfigError

if TYPE_CHECKING:
    import pydantic
    import pydantic_core

_MAX_PROBLEMS = 20
_PLAIN_PROBLEMS = {
    "missing_keyword_only_argument": "Missing required argument",
    "unexpected_keyword_argument": "Unexpected argument",
}


def pydantic_schema(
    cls: type[Any], source: Any, handler: "pydantic.GetCoreSchemaHandler"
) -> "pydantic_core.CoreSchema":
    """Let pydantic read and write an attrs class as an object, as FastAPI needs for a response.

    Assign this, as a classmethod, to the class's `__get_pydantic_core_schema__`.
    """
    from pydantic_core import core_schema

    types = typing.get_type_hints(cls)
    fields = core_schema.typed_dict_schema(
        {
            field.name: core_schema.typed_dict_field(
                handler.generate_schema(types[field.name]), required=field.default is attrs.NOTHING
            )
            for field in attrs.fields(cls)
        }
    )

    def as_fields(value: Any) -> Any:
        return attrs.asdict(value, recurse=False) if isinstance(value, cls) else value

    return core_schema.no_info_after_validator_function(
        lambda values: cls(**values),
        core_schema.no_info_before_validator_function(as_fields, fields),
        serialization=core_schema.plain_serializer_function_ser_schema(
            as_fields, return_schema=fields
        ),
        ref=f"{cls.__module__}.{cls.__name__}",
    )


def schema_checker(schema: Mapping[str, Any], owner: str) -> Callable[[Any], None]:
    """Return a function that raises ValueError for a value that the schema does not allow."""
    import jsonschema
    import referencing

    schema = dict(schema)
    validator_class = jsonschema.validators.validator_for(schema)
    try:
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(
            f"The schema of {owner} is invalid at {error.json_path}: {error.message}."
        ) from None
    # The registry is empty, because the default one would download a `$ref` to a URL.
    validator = validator_class(schema, registry=referencing.Registry())

    def check(value: Any) -> None:
        if errors := list(validator.iter_errors(value)):
            raise _error_listing((error.absolute_path, error.message) for error in errors)

    return check


def parse_containers(arguments: Any, root: Mapping[str, Any]) -> Any:
    """Return the arguments with each JSON string parsed where the schema wants a list or an object.

    Some models, and some servers' tool parsers, send such a value as a string. A string is left
    alone wherever the schema allows one.
    """

    def parse(value: Any, schemas: list[Any]) -> Any:
        choices = _choices(schemas, root) if may_be_container(value) else []
        if not choices:
            return value
        if isinstance(value, str):
            value = _container_in(value, choices)
        if isinstance(value, dict):
            return {key: parse(item, _schemas_of_key(choices, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [
                parse(item, _schemas_of_item(choices, index)) for index, item in enumerate(value)
            ]
        return value

    return parse(arguments, [root])


def _choices(schemas: list[Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the schemas that a value may have to fit, with references and unions spelt out."""
    choices = []
    pending = list(schemas)
    followed = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping):
            continue
        nested = [inner for key in ("anyOf", "oneOf", "allOf") for inner in schema.get(key, ())]
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            nested.append(_resolve_reference(reference, root))
        if "type" in schema or not (nested or reference):
            choices.append(schema)
        pending += nested
    return choices


def _resolve_reference(reference: str, root: Mapping[str, Any]) -> Any:
    """Return the part of the schema that a reference such as `#/$defs/Item` names, or None."""
    start, *keys = reference.split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _schemas_of_key(choices: list[Mapping[str, Any]], key: str) -> list[Any]:
    return [
        choice.get("properties", {}).get(key, choice.get("additionalProperties"))
        for choice in choices
    ]


def _schemas_of_item(choices: list[Mapping[str, Any]], index: int) -> list[Any]:
    return [
        choice["prefixItems"][index]
        if index < len(choice.get("prefixItems", ()))
        else choice.get("items")
        for choice in choices
    ]


def _container_in(text: str, choices: list[Mapping[str, Any]]) -> Any:
    """Return the list or the object in a text, if the schemas want that and allow no string."""
    types: set[str] = set()
    for choice in choices:
        allowed = choice.get("type", "string")  # A schema with no type allows a string too.
        types.update([allowed] if isinstance(allowed, str) else allowed)
    wanted = "array" if text.lstrip().startswith("[") else "object"
    if wanted in types and "string" not in types:
        with suppress(ValueError, RecursionError):
            container = json.loads(text)
            json.dumps(container, allow_nan=False)  # This refuses NaN, which no store can keep.
            if not is_too_deep(container):
                return container
    return text


def validation_error(error: "pydantic_core.ValidationError") -> ValueError:
    """Return a ValueError that lists pydantic's problems briefly, for the model to read."""
    return _error_listing(
        (problem["loc"], _PLAIN_PROBLEMS.get(problem["type"], problem["msg"]))
        for problem in error.errors()
    )


def not_empty() -> Any:
    """Return the annotation for a text that may not be empty, which the schema need not say."""
    import pydantic

    def omit(schema: dict[str, Any]) -> None:
        schema.pop("minLength", None)

    return pydantic.Field(min_length=1, json_schema_extra=omit)


def first_sentence(error: Exception) -> str:
    """Return why pydantic has no schema for a type, without its advice and its link."""
    return str(error).partition("\n")[0].split(". ")[0].rstrip(".")


def _error_listing(problems: Iterable[tuple[Iterable[object], str]]) -> ValueError:
    lines = [f"{'.'.join(map(str, path)) or 'the whole'}: {why:.300}" for path, why in problems]
    return ValueError("; ".join(lines[:_MAX_PROBLEMS]))


@functools.cache
def generator_without_titles() -> Any:
    """Return a pydantic schema generator that leaves out the titles of fields."""
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        """A generator with no field titles. Titles only repeat the names, and cost tokens."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    return WithoutTitles


def without_null_defaults(schema: Any) -> Any:
    """Return a schema in which `x: int | None = None` is an integer that may be left out."""
    if isinstance(schema, list):
        return [without_null_defaults(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = dict(schema)
    for key in plain.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}:
        plain[key] = without_null_defaults(plain[key])
    for key in plain.keys() & {"properties", "$defs"}:
        plain[key] = {name: without_null_defaults(inner) for name, inner in plain[key].items()}
    if plain.get("default", ...) is not None:
        return plain
    del plain["default"]
    choices = [choice for choice in plain.pop("anyOf", ()) if choice != {"type": "null"}]
    if len(choices) > 1:
        return {"anyOf": choices, **plain}
    return {**choices[0], **plain} if choices else plain
