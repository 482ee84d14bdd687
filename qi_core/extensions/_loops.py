"""The plugin that notices a model going round in circles.

A call counts as a repeat only if its result is the same too, so polling a job whose output
changes is no loop. Anything that the turn has not seen before is progress, and starts over.
"""

import json
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator

from qi_core import Context, Entry, Stop, hookimpl

_WARN_AT = 5
_STOP_AT = 8
_STUCK_AT = 10

_ADVICE = "Going on like this will end the turn. Try another way, or tell the user what blocks you."


class _Watch:
    """The calls of one turn, read from its entries so that a resume goes on counting."""

    def __init__(self) -> None:
        self.warning = ""
        self._read: str | None = None
        self._seen: set[Hashable] = set()
        self._recent: list[tuple[str, int]] = []
        self._since_progress: Counter[Hashable] = Counter()

    def catch_up(self, ctx: Context) -> None:
        for entry in reversed([*self._unread(ctx)]):
            self._add(entry)
        self._read = ctx.session.current

    def _unread(self, ctx: Context) -> Iterator[Entry]:
        wanted = ctx.session.current
        for entry in reversed(ctx.session.entries):
            if wanted == self._read:
                return
            if entry.id == wanted:
                if entry.type == "tool":
                    yield entry
                elif entry.starts_turn:
                    return
                wanted = entry.parent_id

    def _add(self, entry: Entry) -> None:
        # A long result is cut in its entry, but the digest of the whole is there.
        result = [entry.get("result"), entry.get("qi_core", {}).get("whole", {}).get("result")]
        call = str(entry.get("tool")), hash(json.dumps([entry.get("args"), result], sort_keys=True))
        self._recent = [*self._recent[1 - _STOP_AT :], call]
        # A call that was refused is no progress just because its arguments are new.
        refused = entry.get("error") in ("unknown_tool", "invalid_arguments", "denied")
        outcome = (call[0], hash(json.dumps(result))) if refused else call
        if outcome not in self._seen:
            self._seen.add(outcome)
            self._since_progress.clear()
        self._since_progress[outcome] += 1

    def loop(self, length: int) -> str:
        """Describe the loop that the last `length` calls make, if they make one."""
        calls = self._recent[-length:]
        if len(calls) < length or calls[2:] != calls[:-2]:
            return ""
        if calls[0] == calls[1]:
            return f"The same {calls[0][0]} call has given the same result {length} times in a row."
        tools = " and ".join(sorted(name for name, _ in calls[:2]))
        return f"Two calls, to {tools}, have taken turns {length} times with the same results."

    def stuck(self) -> str:
        if max(self._since_progress.values(), default=0) < _STUCK_AT:
            return ""
        return f"A call has had the same result {_STUCK_AT} times, with nothing new in between."


class _LoopGuard:
    __name__ = "loop_guard"

    def __init__(self) -> None:
        self._watches: weakref.WeakKeyDictionary[Context, _Watch] = weakref.WeakKeyDictionary()

    @hookimpl
    def qi_check_step(self, ctx: Context) -> Stop | None:
        watch = self._watches.setdefault(ctx, _Watch())
        watch.catch_up(ctx)
        if loop := watch.loop(_STOP_AT) or watch.stuck():
            return Stop(f"The turn was stopped, since the model is in a loop. {loop}")
        loop = watch.loop(_WARN_AT)
        if loop and not watch.warning:
            ctx.notify(f"The model may be in a loop, and has been told so. {loop}")
        watch.warning = loop and f"{loop} {_ADVICE}"
        return None

    @hookimpl
    def qi_context(self, ctx: Context) -> dict[str, str]:
        return {"loop warning": self._watches[ctx].warning}


def loop_guard() -> object:
    """Return the plugin that warns a model which repeats itself, and then stops its turn.

    A repeat has the same arguments and the same result. The model is warned at 5 in a row, of one
    call or of two that take turns. The turn ends as `blocked` at 8, or when a call has come 10
    times with nothing new in between.
    """
    return _LoopGuard()
