"""Naming the slips that a type checker would catch, for programs that run none."""

from collections.abc import Callable, Iterable, Mapping

from qi_core._limits import Limits, Retry
from qi_core.errors import ConfigError


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


_EXPECTED: Mapping[str, tuple[Callable[[object], bool], str]] = {
    "model": (lambda it: isinstance(it, str) or hasattr(it, "stream"), "a Model or provider/name"),
    "instructions": (lambda it: isinstance(it, str), "a string"),
    "tools": (_is_list, "a list of tools"),
    "only_tools": (_is_list, "a list of names"),
    "exclude_tools": (_is_list, "a list of names"),
    "extensions": (_is_list, "a list of plugins"),
    "store": (lambda it: hasattr(it, "lease"), "a store, such as JsonlStore(folder)"),
    "workspace": (lambda it: hasattr(it, "run"), "a Workspace, such as LocalWorkspace(folder)"),
    "retry": (lambda it: isinstance(it, Retry), "a Retry, such as Retry(max_retries=3)"),
    "limits": (lambda it: isinstance(it, Limits), "a Limits"),
}


def check_types(**arguments: object) -> None:
    """Raise ConfigError for the first argument of the wrong kind. None passes."""
    for name, value in arguments.items():
        accepts, expected = _EXPECTED[name]
        if value is not None and not accepts(value):
            raise ConfigError(f"{name}= takes {expected}, not {type(value).__name__}.")
