"""A layer of settings, how layers are merged, and how the result is validated."""

import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import pydantic
from pydantic.alias_generators import to_camel

from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError

T = TypeVar("T")

Key = tuple[str, ...]
"""The path to a setting, such as `("compaction", "reserveTokens")`."""

Scope = Literal["user", "project", "variable", "flag"]
"""Where a setting comes from: the user's files, the project's, a variable, or the host's flags."""

_CUMULATIVE_LISTS = (
    "hooks.*",
    "permissions.deny",
    "history.excludePatterns",
    "additionalDirectories",
)
"""The lists that a higher layer adds to. It replaces any other list."""

_MAX_SECTION_DEPTH = 6

_EXPLANATIONS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "list_type": 'Input should be a list, such as ["a", "b"]',
    "extra_forbidden": "there is no such key",
    "missing": "this key is needed",
}
"""Our wording for the kinds of pydantic error whose own message speaks of Python, not of JSON."""


class Section(pydantic.BaseModel):
    """The base class for a plugin's settings.

    A field `max_size` is written `maxSize` in settings.json. Keys with no field are ignored.
    """

    model_config = pydantic.ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


def _without_nulls(value: Any) -> Any:
    """Return a copy without the keys whose value is null, which means the same as no key."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(item) for item in value]
    return value


@attrs.frozen(kw_only=True)
class Layer:
    """The settings of one file, of one variable, or of the flags."""

    scope: Scope
    source: str
    """The layer's name in a message, such as the path of its file."""
    folder: Path
    """The folder at which the layer's relative paths start."""
    data: Mapping[str, Any] = attrs.field(repr=False, converter=_without_nulls)

    def read(self, kind: type[T], *at: str) -> T:
        """Return the settings at the key `at` as `Config.read` does, but from this layer alone."""
        return validate_layers(kind, at, [self])


def file_layer(scope: Scope, file: Path, data: Mapping[str, Any]) -> Layer:
    return Layer(scope=scope, source=str(file), folder=file.parent, data=data)


def lookup(data: object, key: Sequence[str]) -> Any:
    """Return the value at a key of nested objects, or None if there is none."""
    for name in key:
        data = data.get(name) if isinstance(data, Mapping) else None
    return data


def nest(key: Key, value: Any) -> Any:
    """Return nested objects that have only `value`, at `key`."""
    for name in reversed(key):
        value = {name: value}
    return value


def leaves(data: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield the key and the value of each setting that has no settings under it."""
    for name, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def key_matches(key: Key, patterns: Sequence[str]) -> bool:
    """Return whether the dotted form of a key matches any of these globs."""
    return any(fnmatchcase(".".join(key), pattern) for pattern in patterns)


def variable_for(key: Key) -> str:
    """Return a key's variable: QI_COMPACTION_RESERVE_TOKENS for `compaction.reserveTokens`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", "_".join(["QI", *key])).upper()


def declared_keys(kind: object, prefix: Key = ()) -> Iterator[Key]:
    """Yield the keys that a type declares under `prefix`. A key comes before those under it."""
    if prefix:
        yield prefix
    if len(prefix) >= _MAX_SECTION_DEPTH:  # a section may contain itself
        return
    type_arguments = typing.get_args(kind)
    alternatives = type_arguments if type(None) in type_arguments else [kind]
    for model in filter(_is_model, alternatives):
        for name, field in model.model_fields.items():
            yield from declared_keys(field.annotation, (*prefix, field.alias or name))


def misspelling_notices(known: Collection[Key], keys: Iterable[Key]) -> Iterator[str]:
    """Yield a notice for each of `keys` that is not known, but is much like a known key."""
    for key in keys:
        for depth, name in enumerate(key):
            prefix = key[: depth + 1]
            if prefix in known:
                continue
            siblings = [other[-1] for other in known if other[:-1] == key[:depth]]
            for suggestion in get_close_matches(name, siblings, n=1, cutoff=0.8):
                yield f"Nothing reads {'.'.join(prefix)}. Did you mean {suggestion}?"
            break


def merge_layers(layers: Sequence[Layer]) -> Json:
    """Return the settings of layers that are given lowest first."""
    merged: Json = {}
    for layer in layers:
        merged = _merge(merged, layer.data, ())
    return merged


def _merge(lower: Any, higher: Any, key: Key) -> Any:
    # An MCP server is replaced whole, since a mix of two definitions would be neither server.
    is_server = len(key) == 2 and key[0] == "mcpServers"
    if isinstance(lower, Mapping) and isinstance(higher, Mapping) and not is_server:
        merged = dict(lower)
        for name, value in higher.items():
            merged[name] = _merge(lower.get(name), value, (*key, name))
        return merged
    if isinstance(lower, list) and isinstance(higher, list) and key_matches(key, _CUMULATIVE_LISTS):
        return [*lower, *higher]
    return higher


def validate_layers(kind: type[T], key: Key, layers: Sequence[Layer]) -> T:
    """Return the merged value at a key as `kind`, or raise a ConfigError that names the layer."""
    adapter = pydantic.TypeAdapter(kind)
    is_object = _is_model(kind) or typing.get_origin(kind) is dict

    def validate(chosen: Sequence[Layer]) -> tuple[Any, list[Any]]:
        data = lookup(merge_layers(chosen), key)
        if data is None and is_object:
            data = {}
        try:
            return adapter.validate_python(data), []
        except pydantic.ValidationError as error:
            return None, error.errors(include_input=False)

    value, errors = validate(layers)
    if not errors:
        return typing.cast(T, value)

    # Blame the highest layer that is wrong by itself. A key that it lacks may be in another layer.
    involved = [layer for layer in reversed(layers) if lookup(layer.data, key) is not None]
    for layer in involved:
        _, layer_errors = validate([layer])
        for error in layer_errors:
            if error["type"] != "missing":
                raise _config_error(layer.source, key, error)
    raise _config_error(involved[0].source if involved else "settings.json", key, errors[0])


def _config_error(source: str, key: Key, error: Mapping[str, Any]) -> ConfigError:
    explanation = _EXPLANATIONS.get(error["type"], error["msg"].removeprefix("Value error, "))
    place = ".".join(map(str, (*key, *error["loc"]))) or "the top"
    return ConfigError(f"{source} is wrong at {place}: {explanation}.")


def _is_model(kind: object) -> typing.TypeGuard[type[pydantic.BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
