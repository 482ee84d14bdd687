"""Checks a run's `model_options`, and puts options into a request's body."""

import math
import re
from collections.abc import Mapping
from typing import Any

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
