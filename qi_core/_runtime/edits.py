"""A call whose arguments the user has changed while allowing it.

The user edits the arguments as they were shown, which is after the hooks and the validators. Those
run again on an edit, and must not be applied twice to one value. So the changes are carried back to
what the model wrote, and the outcome is compared with what the user asked for.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import attrs

from qi_core._messages import Ask, parse_arguments
from qi_core._session.views import ApprovalRequest
from qi_core._util.text_and_json import Json, as_text

_ABSENT: Any = ...
_HIDDEN_SECRET = "**********"
"""How pydantic shows a `SecretStr`."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Edit:
    """The three versions of an edited call's arguments."""

    request: ApprovalRequest
    written: Json
    """As the model wrote them."""
    shown: Json
    """As the user was shown them."""
    wanted: Json
    """As the user gave them back."""

    @classmethod
    def read(cls, request: ApprovalRequest, written: Mapping[str, Any], wanted: str) -> "Edit":
        shown = parse_arguments(request.arguments)
        return cls(
            request=request, written={**written}, shown=shown, wanted=parse_arguments(wanted)
        )

    def in_models_terms(self, outcome: Mapping[str, Any]) -> Json:
        """Return the model's arguments, with each value that the user changed as in `outcome`.

        This leaves out what a hook has added, which may not be for the model to see.
        """
        arguments: Json = _carry_back(self.written, self.shown, self.wanted, outcome)
        return arguments

    def objection(self, final: Mapping[str, Any], asks: Sequence[tuple[str, Ask]]) -> str | None:
        """Return why the user's approval does not cover the call as it would now run."""
        if name := next(_surprises(self.written, self.shown, self.wanted, final, ""), None):
            return (
                f"Not run: a hook or a validator would give {name} another value than the user "
                "allowed. Make the call again, with the arguments that the user meant."
            )
        for guard, ask in asks:
            if not self._was_asked(guard, ask):
                reason = f" ({ask.reason})" if ask.reason else ""
                return (
                    f"Not run: the new arguments need an approval of their own{reason}. "
                    "To ask for it, make the call again with them."
                )
        return None

    def _was_asked(self, guard: str, ask: Ask) -> bool:
        """Return whether the user has answered this, and not just some other guard's question."""
        request = self.request
        if request.guards is not None and guard not in request.guards:
            return False
        if ask.question is not None and request.question is None:
            return False
        return self._wording(as_text(ask.reason)) in self._wording(request.reason)

    def _wording(self, reason: str) -> str:
        """Return the words of a reason, without the arguments and the numbers that it quotes."""
        for value in sorted(_strings([self.shown, self.wanted]), key=len, reverse=True):
            reason = reason.replace(value, "")
        return " ".join(re.findall(r"[^\W\d]+", reason))


def _carry_back(written: Any, shown: Any, wanted: Any, outcome: Any) -> Any:
    if not _are_objects(written, shown, wanted, outcome):
        return written if wanted == shown else outcome
    merged = {name: value for name, value in written.items() if name in wanted or name not in shown}
    for name, value in wanted.items():
        if value != shown.get(name, _ABSENT):
            versions = written.get(name, _ABSENT), shown.get(name, _ABSENT), value
            merged[name] = _carry_back(*versions, outcome.get(name, value))
    return merged


def _surprises(written: Any, shown: Any, wanted: Any, final: Any, path: str) -> Iterator[str]:
    """Yield the name of each argument that would run with a value that the user did not mean."""
    if _are_objects(written, shown, wanted, final):
        for name, value in wanted.items():
            before = written.get(name, _ABSENT), shown.get(name, _ABSENT)
            if name in written or value != before[1]:  # or else a hook or a default supplies it
                inner_path = f"{path}.{name}" if path else name
                yield from _surprises(*before, value, final.get(name), inner_path)
        return
    is_changed, is_converted = wanted != shown, _plain(written) != _plain(shown)
    if is_changed and is_converted and _HIDDEN_SECRET in as_text(wanted):
        yield path
    # A new value may be tidied up, unless it may be converted a second time, or the edit is undone.
    may_differ = is_changed and not is_converted and _plain(final) != _plain(shown)
    if _plain(final) != _plain(wanted) and not may_differ:
        yield path


def _are_objects(*values: Any) -> bool:
    return all(isinstance(value, Mapping) for value in values)


def _plain(value: Any) -> Any:
    """Return a value without what validation alone can change: the order of a set, and types."""
    if isinstance(value, Mapping):
        return sorted((name, _plain(item)) for name, item in value.items())
    if isinstance(value, list):
        return sorted(map(_plain, value), key=repr)
    try:
        return str(Decimal(str(value)).normalize())
    except ArithmeticError:
        return str(value).lower() if isinstance(value, bool) else str(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
