"""The plugin that notices when a model keeps repeating its tool calls.

A call counts as a repeat only if its result is the same too, so polling a job whose output changes
is not a loop. A call or a result that is new in the turn counts as progress, and resets the counts.
"""

import json
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from qi_core import Context, Stop, hookimpl
from qi_core.entries import ToolOutcome

_WARN_AT = 5
_STOP_AT = 8
_STUCK_AT = 10

_REFUSAL_ERRORS = ("unknown_tool", "invalid_arguments", "denied")
_ADVICE = "Going on like this will end the turn. Try another way, or tell the user what blocks you."


class _Fingerprint(NamedTuple):
    """What two calls have in common if one is a repeat of the other."""

    tool: str
    content_hash: int


class _LoopDetector:
    """Counts the repeated calls of one turn.

    It reads the calls from the session's entries, so the counts survive a resume.
    """

    def __init__(self) -> None:
        self.warning = ""
        """What the model is being told about its loop, or "" if there is no loop."""
        self._last_read_id: str | None = None
        self._seen: set[_Fingerprint] = set()
        self._recent: list[_Fingerprint] = []
        self._counts_since_progress: Counter[_Fingerprint] = Counter()

    def read_new_entries(self, ctx: Context) -> None:
        for outcome in reversed(list(self._unread_outcomes(ctx))):
            self._add(outcome)
        self._last_read_id = ctx.session.current

    def _unread_outcomes(self, ctx: Context) -> Iterator[ToolOutcome]:
        """Yield the turn's tool results that have not been counted yet, newest first."""
        next_id = ctx.session.current
        for entry in reversed(ctx.session.entries):
            if next_id == self._last_read_id:
                return
            if entry.id == next_id:
                view = entry.view
                if isinstance(view, ToolOutcome):
                    yield view
                elif view.starts_turn:
                    return
                next_id = entry.parent_id

    def _add(self, outcome: ToolOutcome) -> None:
        # A long result is cut short in its entry, but the entry has the digest of the whole.
        result = [outcome.text, outcome.capped_fields.get("result")]
        content = json.dumps([outcome.arguments, result], sort_keys=True)
        call = _Fingerprint(outcome.name, hash(content))
        self._recent = [*self._recent, call][-_STOP_AT:]
        if outcome.error in _REFUSAL_ERRORS:
            # New arguments are not progress if the call is refused in the same words.
            call = _Fingerprint(outcome.name, hash(json.dumps(result)))
        if call not in self._seen:
            self._seen.add(call)
            self._counts_since_progress.clear()
        self._counts_since_progress[call] += 1

    def describe_loop(self, length: int) -> str:
        """Describe the last `length` calls if one call repeats or two alternate, else return ""."""
        calls = self._recent[-length:]
        if len(calls) < length or calls[2:] != calls[:-2]:
            return ""
        if calls[0] == calls[1]:
            tool = calls[0].tool
            return f"The same {tool} call has given the same result {length} times in a row."
        tools = " and ".join(sorted(call.tool for call in calls[:2]))
        return f"Two calls, to {tools}, have taken turns {length} times with the same results."

    def describe_lack_of_progress(self) -> str:
        """Describe a call that keeps recurring with no progress in between, else return ""."""
        if max(self._counts_since_progress.values(), default=0) < _STUCK_AT:
            return ""
        return f"A call has had the same result {_STUCK_AT} times, with nothing new in between."


class _LoopGuard:
    """The plugin that `loop_guard` returns."""

    __name__ = "loop_guard"

    def __init__(self) -> None:
        self._detectors = weakref.WeakKeyDictionary[Context, _LoopDetector]()

    @hookimpl
    def qi_check_step(self, ctx: Context) -> Stop | None:
        detector = self._detectors.setdefault(ctx, _LoopDetector())
        detector.read_new_entries(ctx)
        if loop := detector.describe_loop(_STOP_AT) or detector.describe_lack_of_progress():
            return Stop(f"The turn was stopped, since the model is in a loop. {loop}")
        loop = detector.describe_loop(_WARN_AT)
        if loop and not detector.warning:
            ctx.notify(f"The model may be in a loop, and has been told so. {loop}")
        detector.warning = f"{loop} {_ADVICE}" if loop else ""
        return None

    @hookimpl
    def qi_context(self, ctx: Context) -> dict[str, str]:
        return {"loop warning": self._detectors[ctx].warning}


def loop_guard() -> object:
    """Return the plugin that warns a model which repeats itself, and then stops its turn.

    A call is a repeat if it has the same arguments and the same result as an earlier call. The
    model is warned after 5 calls in a row that repeat one call or alternate between two. The turn
    ends as `blocked` after 8 such calls, or when one call has occurred 10 times with nothing new in
    between.
    """
    return _LoopGuard()
