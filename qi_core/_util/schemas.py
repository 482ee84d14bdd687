"""Checks what a model wrote against a JSON schema or a type, with errors that it can act on."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from qi_core.errors import ConfigError

if TYPE_CHECKING:
    import pydantic_core

_MAX_PROBLEMS = 20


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


def validation_error(error: "pydantic_core.ValidationError") -> ValueError:
    """Return a ValueError that lists pydantic's problems briefly, for the model to read."""
    return _error_listing((problem["loc"], problem["msg"]) for problem in error.errors())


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
