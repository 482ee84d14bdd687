"""Checks a run's `model_options`, and puts options into a request's body."""

import math
import re
from collections.abc import Mapping
from typing import Any

import attrs

from qi_core._messages import Request
from qi_core._util.secrets import KEY_SHAPES, is_secret_name
from qi_core._util.text_and_json import MAX_DEPTH, Json, as_object
from qi_core.errors import ConfigError

LIMIT_OPTIONS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
"""The names under which a run's options may give an output limit, on any protocol."""

_RESERVED = {
    "the conversation": (
        "messages input contents prompt system systeminstruction instructions conversation "
        "previousresponseid cachedcontent"
    ),
    "the tools": "tools functions mcpservers",
    "the model": "model models modelid fallbacks deploymentid customllmprovider",
    "the way in which the reply streams": "stream streamoptions background n candidatecount",
}
"""The fields that `model_options` may not set, in lower case and without underscores."""
_CONNECTION_NAME = (
    r"(?i:(^|[-_])(ur[il]|endpoint|host|proxy|api_?base)|headers?)$|[a-z](Ur[il]|Endpoint)$"
)


def check_model_options(options: Mapping[str, Any]) -> Json:
    """Return a copy of a run's `model_options`, or raise ConfigError if they cannot be taken.

    The session stores them, so they must be JSON, and may not have a key, a header or an address.
    """
    if not isinstance(options, Mapping):
        raise ConfigError('Give model_options= a dict, such as {"temperature": 0.2}.')
    checked: Json = _checked_copy(options, ())
    generation_config = checked.get("generationConfig", checked.get("generation_config"))
    for name in [*checked, *as_object(generation_config)]:
        plain_name = name.lower().replace("_", "")
        if plain_name in ("extrabody", "extraquery"):
            raise ConfigError(
                f"model_options= cannot have {name}. Give the body's fields directly."
            )
        for subject, names in _RESERVED.items():
            if plain_name in names.split():
                raise ConfigError(
                    f"model_options= cannot have {name}, which would replace {subject}. Remove it."
                )
    for name in checked.keys() & LIMIT_OPTIONS:
        if checked[name] is not None and not (type(checked[name]) is int and checked[name] > 0):
            raise ConfigError(f"{name} in model_options= must be a whole number, 1 or more.")
    return checked


def _checked_copy(value: object, path: tuple[str, ...]) -> Any:
    """Return a copy of the value at a path in `model_options`. No error shows a value."""
    where = f"{'.'.join(path):.100} in model_options=" if path else "model_options="
    if len(path) > MAX_DEPTH // 2:
        raise ConfigError(f"{where} is nested too deeply, or contains itself. Give plain JSON.")
    if path and _is_for_connection(value, path):
        raise ConfigError(
            f"{where} is a key, a header or an address, and the session would store it. "
            "Give it to the model object instead."
        )
    if isinstance(value, Mapping):
        # The token ids of `logit_bias` are usually written as numbers.
        if not all(type(name) is int or isinstance(name, str) for name in value):
            raise ConfigError(f"{where} has a name that is not text. Give plain JSON.")
        return {str(key): _checked_copy(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_checked_copy(item, (*path, str(index))) for index, item in enumerate(value)]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (value is None or is_number or isinstance(value, str)):
        raise ConfigError(f"{where} is not JSON. Give text, a finite number, a list or a dict.")
    return value


def _is_for_connection(value: object, path: tuple[str, ...]) -> bool:
    """Return whether an option holds a key, a header or an address."""
    name = path[-1]
    if isinstance(value, str) and (KEY_SHAPES.search(value) or re.search(r"://[^/@\s]+@", value)):
        return True
    # A schema may describe a field of any name, and these two keys only route a request.
    if path[-2:-1] == ("properties",) or name in ("prompt_cache_key", "routing_key"):
        return False
    has_text = isinstance(value, str | Mapping | list | tuple)
    return has_text and bool(is_secret_name(name) or re.search(_CONNECTION_NAME, name))


def output_limit_in(options: Mapping[str, Any], own_limit: int | None = None) -> int | None:
    """Return the output limit in a run's options, or the model's own if they do not name one."""
    limits = [options[name] for name in LIMIT_OPTIONS if name in options]
    return next(filter(None, limits), None) if limits else own_limit


def with_limit(request: Request, own_limit: int | None, max_output: int | None = None) -> Request:
    """Return the request with its output limit capped at the host's, or else at `max_output`."""
    limit = output_limit_in(request.options, own_limit) or max_output
    if limit and not (request.max_tokens and request.max_tokens <= limit):
        return attrs.evolve(request, max_tokens=limit)
    return request


def with_options(body: Json, options: Mapping[str, Any]) -> Json:
    """Return a request body with options added.

    An option replaces the body's field, except that tools are appended and objects are merged,
    unless their `type` decides their other fields. A body with no tools loses `tools` and
    `tool_choice`.
    """
    body = dict(body)
    for name, value in options.items():
        if name == "tools":
            value = [*body.get(name, ()), *value]
        elif isinstance(value, dict) and name not in ("thinking", "tool_choice", "response_format"):
            value = {**as_object(body.get(name)), **value}
        body[name] = value
    if not body.get("tools"):
        body.pop("tools", None)
        body.pop("tool_choice", None)
    return body


def with_all_options(
    body: Json, own: Mapping[str, Any], request: Request, places: Mapping[str, str]
) -> Json:
    """Return a request body with the model's own options, and then the run's.

    `places` has the protocol's field for each common option that it names differently, such as
    `generationConfig.topP` for `top_p`. A run's option of None takes its field out of the body.
    """
    body = with_options(body, _in_their_places(own, places))
    if not request.options:
        return body
    # The output limit is already in the body, through `with_limit`.
    given = {name: value for name, value in request.options.items() if name not in LIMIT_OPTIONS}
    given = _in_their_places(given, places)
    body = with_options(body, given)
    for name in given.keys() & body.keys():
        if body[name] is None:
            del body[name]
        elif isinstance(body[name], dict):
            body[name] = {key: item for key, item in body[name].items() if item is not None}
    return body


def _in_their_places(options: Mapping[str, Any], places: Mapping[str, str]) -> Json:
    placed = {name: value for name, value in options.items() if name not in places}
    for name, value in options.items():
        if name not in places:
            continue
        if name in ("stop", "stop_sequences") and isinstance(value, str):
            value = [value]
        field, _, inner_field = places[name].partition(".")
        if inner_field:
            value = {inner_field: value, **as_object(placed.get(field))}
        placed[field] = value
    return placed
