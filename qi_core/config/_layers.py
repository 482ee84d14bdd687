"""One source of settings, how several are merged, and how the result is validated."""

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

from qi_core._util.json import Json
from qi_core.errors import ConfigError

T = TypeVar("T")
Key = tuple[str, ...]
Scope = Literal["user", "project", "variable", "flag"]
"""Where a setting comes from: the user's files, the project's, a variable, or the host's flags."""

FLAGS = "settings="
"""What messages call the top layer."""
_ADD_UP = ("hooks.*", "permissions.deny", "history.excludePatterns", "additionalDirectories")


class Section(pydantic.BaseModel):
    """The base of a plugin's settings. `max_size` is written `maxSize`. Other keys are ignored."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


def _without_nulls(value: Any) -> Any:
    """A null means the same as no key."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list | tuple) else value


@attrs.frozen(kw_only=True)
class Layer:
    """The settings of one file, of one variable, or of the flags."""

    scope: Scope
    source: str
    """What to call it in a message."""
    folder: Path
    """Where its relative paths start."""
    data: Mapping[str, Any] = attrs.field(repr=False, converter=_without_nulls)

    def read(self, kind: type[T], *at: str) -> T:
        """Do as `Config.read` does, with this layer alone."""
        return validated(kind, at, [self])


def lookup(data: object, at: Sequence[str]) -> Any:
    for name in at:
        data = data.get(name) if isinstance(data, Mapping) else None
    return data


def nested(at: Key, value: Any) -> Any:
    return {at[0]: nested(at[1:], value)} if at else value


def leaves(data: Mapping[str, Any], at: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*at, name))
        else:
            yield (*at, name), value


def misspelt(known: Collection[Key], given: Iterable[Key]) -> Iterator[str]:
    """Yield a notice for each key that nothing reads, and that is much like one that is read."""
    for key in given:
        depth = next((n for n in range(len(key)) if key[: n + 1] not in known), None)
        if depth is not None:
            beside = [it[-1] for it in known if it[:-1] == key[:depth]]
            for meant in get_close_matches(key[depth], beside, 1, 0.8):
                yield f"Nothing reads {'.'.join(key[: depth + 1])}. Is {meant} meant?"


def merged(layers: Sequence[Layer]) -> Json:
    """Join layers, the lowest first."""
    whole: Json = {}
    for layer in layers:
        whole = _merge(whole, layer.data, ())
    return whole


def _merge(under: Any, over: Any, at: Key) -> Any:
    is_server = len(at) == 2 and at[0] == "mcpServers"  # half of each would be neither
    if isinstance(under, Mapping) and isinstance(over, Mapping) and not is_server:
        return {**under, **{k: _merge(under.get(k), v, (*at, k)) for k, v in over.items()}}
    if isinstance(under, list) and isinstance(over, list) and matches(at, _ADD_UP):
        return [*under, *over]
    return over


def matches(at: Key, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(".".join(at), pattern) for pattern in patterns)


def validated(kind: type[T], at: Key, layers: Sequence[Layer]) -> T:
    """Return what the layers have at a key, or raise ConfigError with the one that is wrong."""
    adapter = pydantic.TypeAdapter(kind)

    def attempt(some: Sequence[Layer]) -> tuple[Any, list[Any]]:
        value = lookup(merged(some), at)
        is_object = _is_model(kind) or typing.get_origin(kind) is dict
        try:
            return adapter.validate_python({} if value is None and is_object else value), []
        except pydantic.ValidationError as error:
            return None, error.errors(include_input=False)

    value, errors = attempt(layers)
    if not errors:
        return typing.cast(T, value)
    involved = [it for it in reversed(layers) if lookup(it.data, at) is not None]
    for layer in involved:
        if own := [it for it in attempt([layer])[1] if it["type"] != "missing"]:
            raise _wrong(layer.source, at, own[0])
    raise _wrong(involved[0].source if involved else "settings.json", at, errors[0])


def _wrong(source: str, at: Key, error: Mapping[str, Any]) -> ConfigError:
    why = {
        "model_type": "Input should be an object",
        "dict_type": "Input should be an object",
        "list_type": 'Input should be a list, such as ["a", "b"]',
        "extra_forbidden": "there is no such key",
        "missing": "this key is needed",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    place = ".".join(map(str, (*at, *error["loc"]))) or "the top"
    return ConfigError(f"{source} is wrong at {place}: {why}.")


def _is_model(kind: object) -> typing.TypeGuard[type[pydantic.BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def declared(kind: object, at: Key = ()) -> Iterator[Key]:
    """Yield the keys of a section, each before those under it."""
    if at:
        yield at
    is_union = type(None) in typing.get_args(kind)
    for model in filter(_is_model, typing.get_args(kind) if is_union else [kind]):
        for name, field in model.model_fields.items() if len(at) < 6 else ():
            yield from declared(field.annotation, (*at, field.alias or name))


def variable_for(at: Key) -> str:
    """`compaction.reserveTokens` gives QI_COMPACTION_RESERVE_TOKENS."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", "_".join(["QI", *at])).upper()
