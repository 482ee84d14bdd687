"""A call whose arguments the user has changed while allowing it.

The user edits the arguments as they were shown, which is after the hooks and the validators. Those
run again on an edit, and must not be applied twice to one value. So the changes are carried back to
what the model wrote, and the call runs only if it then comes out as the user gave it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from qi_core._messages import Ask, parse_arguments
from qi_core._session.views import ApprovalRequest
from qi_core._tools import Tool
from qi_core._util.text_and_json import Json, as_text

_ABSENT: Any = ...
_HIDDEN_SECRET = "**********"
"""How pydantic shows a `SecretStr`."""
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Edit:
    """The versions of an edited call's arguments."""

    request: ApprovalRequest
    shown: Json
    """As the user was shown them."""
    wanted: Json
    """As the user gave them back."""
    merged: Json
    """As the model wrote them, with the user's changes. The model sees these, because they lack
    whatever a hook has added."""

    @classmethod
    def read(cls, request: ApprovalRequest, written: Mapping[str, Any], wanted: str) -> "Edit":
        shown, changed = parse_arguments(request.arguments), parse_arguments(wanted)
        merged = _carry_back(written, shown, changed)
        return cls(request=request, shown=shown, wanted=changed, merged=merged)

    def objection(self, tool: Tool, final: Json, asks: Sequence[tuple[str, Ask]]) -> str | None:
        """Return why the user's approval does not cover the call as it would now run."""
        if name := next(self._unmeant_arguments(tool, final), None):
            return (
                f"Not run: a hook or a validator would give {name} another value than the user "
                "allowed. Make the call again, with the arguments that the user meant."
            )
        for guard, ask in asks:
            if not self._was_asked(guard, ask, final):
                reason = f" ({ask.reason})" if ask.reason else ""
                return (
                    f"Not run: the new arguments need an approval of their own{reason}. "
                    "To ask for it, make the call again with them."
                )
        return None

    def _unmeant_arguments(self, tool: Tool, final: Json) -> Iterator[str]:
        """Yield the name of each argument that would run with a value that the user did not give.

        Validation may tidy a value, as it does a date or an object that has defaults. It has only
        tidied if a second validation changes nothing more.
        """
        tidied, validated_again = _validated(tool, self.wanted), _validated(tool, final)
        for name in {**self.wanted, **final}:
            value = final.get(name)
            is_tidied = all(
                name in version and are_same(tool, value, version[name])
                for version in (tidied, validated_again)
            )
            has_lost_secret = _HIDDEN_SECRET in as_text(self.merged.get(name)) and (
                _HIDDEN_SECRET in as_text(self.shown.get(name))
            )
            if has_lost_secret or not (is_tidied or are_same(tool, value, self.wanted.get(name))):
                yield name

    def _was_asked(self, guard: str, ask: Ask, final: Json) -> bool:
        """Return whether the user has answered this, apart from the arguments that it quotes."""
        request = self.request
        if ask.question is not None and request.question is None:
            return False
        reason = as_text(ask.reason)
        earlier = [request.reason] if request.guards is None else request.guards.get(guard, ())
        wordings = {_without_quotes(text, self.shown) for text in earlier}
        return reason in earlier or _without_quotes(reason, final) in wordings


def are_same(tool: Tool, first: Any, second: Any) -> bool:
    """Return whether two values of a tool's arguments are equal, whatever the order of a set."""
    if first == second:
        return True
    has_sets = '"uniqueItems":true' in as_text(dict(tool.parameters))
    return has_sets and _unordered(first) == _unordered(second)


def _unordered(value: Any) -> Any:
    """Sort every list in a value, because a set becomes a list in another order in each process."""
    if isinstance(value, dict):
        return {key: _unordered(item) for key, item in value.items()}
    return sorted(map(_unordered, value), key=repr) if isinstance(value, list) else value


def _carry_back(written: Any, shown: Any, wanted: Any) -> Any:
    """Return what the model wrote, with the differences between `shown` and `wanted`."""
    if not all(isinstance(version, Mapping) for version in (written, shown, wanted)):
        return wanted
    merged = {name: value for name, value in written.items() if name in wanted or name not in shown}
    for name, value in wanted.items():
        if value != shown.get(name, _ABSENT):
            merged[name] = _carry_back(written.get(name), shown.get(name), value)
    return merged


def _validated(tool: Tool, arguments: Json) -> Json:
    try:
        return tool._bind({**arguments}).arguments
    except Exception:  # a validator need not accept what it has produced
        return {}


def _without_quotes(reason: str, arguments: Json) -> str:
    """Return a reason without the arguments that it quotes. 5000 may be quoted as $50.00."""
    values = [*_scalars(arguments)]
    for text in sorted((value for value in values if isinstance(value, str)), key=len)[::-1]:
        if text and text in reason:
            reason = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "", reason)
    amounts = {_digits(str(value)) for value in values if isinstance(value, int | float)}
    return _NUMBER.sub(lambda number: "" if _digits(number[0]) in amounts else number[0], reason)


def _digits(number: str) -> str:
    return re.sub(r"\D", "", number).strip("0")


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    else:
        yield value
