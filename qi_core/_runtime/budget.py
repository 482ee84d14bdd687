"""Tracks what a turn has used, and compares that with its budget."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from qi_core._conversation.history import estimate_tokens
from qi_core._limits import Budget
from qi_core._session.usage import BranchTotals, running_seconds, without_subagent_usage
from qi_core._session.views import ModelReply, read_entry
from qi_core._util.text_and_json import Json


class BudgetTracker:
    """Counts a turn's steps, tokens and cost from its entries, and keeps the turn's clock.

    A subagent is also bound by the budget of its parent's latest turn, which `parent` returns.
    """

    def __init__(
        self,
        budget: Budget | None = None,
        *,
        earlier_entries: Sequence[Json] = (),
        parent: Callable[[], "BudgetTracker"] | None = None,
        blocks_parent: bool = False,
    ) -> None:
        self.budget = budget
        self._parent = parent
        self._blocks_parent = blocks_parent
        self._followed: dict[str, tuple[Sequence[Json], int]] = {}
        """Growing lists of entries, each with how many of them are counted."""
        self._totals = BranchTotals() if budget else None
        self._estimated_tokens = 0
        """Our estimate for the steps that the provider did not count."""
        self._clock_origin = time.monotonic()
        self._open_waits = 0
        self._clock_stopped_at = 0.0
        self._deadline: asyncio.Timeout | None = None
        if earlier_entries:
            self._clock_origin -= running_seconds(earlier_entries)
            self._count(earlier_entries)

    def follow(self, session_id: str, entries: Sequence[Json], start: int) -> None:
        """Count a session's entries from `start` on, as they are added to the list.

        A subagent's own log is followed, because the usage entries in its parent come too late.
        """
        _, counted = self._followed.get(session_id, (entries, start))
        self._followed[session_id] = entries, counted

    def exceeded(self) -> str | None:
        """Return why the budget allows no further request, or None if it allows one."""
        if self._parent and (reason := self._parent().exceeded()):
            return reason
        budget = self.budget
        if not (budget and self._totals):
            return None
        for session_id, (entries, counted) in self._followed.items():
            self._count(without_subagent_usage(entries[counted:]))
            self._followed[session_id] = entries, max(len(entries), counted)
        used = self._totals.usage()
        if budget.steps and used.steps >= budget.steps:
            return _used_up("1 step" if budget.steps == 1 else f"{budget.steps:,} steps")
        if budget.tokens and used.total_tokens + self._estimated_tokens >= budget.tokens:
            return _used_up(f"{budget.tokens:,} tokens")
        if budget.cost and used.cost is None:
            return "The turn was stopped: it has a cost budget, and a call's cost is not known."
        if budget.cost and used.cost and used.cost >= budget.cost:
            return _used_up(f"${budget.cost:g}")
        return self.out_of_time()

    def _count(self, entries: Sequence[Json]) -> None:
        if not self._totals:
            return
        self._totals.extend(entries)
        for view in map(read_entry, entries):
            # A provider that counts nothing must not make the budget endless.
            if isinstance(view, ModelReply) and view.tokens == {} and view._estimated_tokens:
                written = view.content + "".join(call.arguments for call in view.calls)
                self._estimated_tokens += view._estimated_tokens + estimate_tokens(written)

    # The clock

    @property
    def elapsed(self) -> float:
        """The turn's running time in seconds, not counting waits for approval."""
        now = self._clock_stopped_at if self._open_waits else time.monotonic()
        return round(now - self._clock_origin, 3)

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed and cancelled the turn."""
        return self._deadline is not None and self._deadline.expired()

    def out_of_time(self) -> str | None:
        """Return why there is no time left, or None if there is."""
        limit = self._time_limit()
        if limit and (self.is_expired or self._seconds_left() <= 0):
            return _used_up(f"{limit:g} s")
        return None

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Cancel the block when the time is up, and continue after the block."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                self.reschedule()
                yield
        except TimeoutError:
            if not self.is_expired:
                raise
        finally:
            if not self.is_expired:
                self._deadline = None

    @contextmanager
    def waiting_for_user(self) -> Iterator[None]:
        """Stop the clock during the block, and that of a parent which waits for this turn."""
        if not self._open_waits:
            self._clock_stopped_at = time.monotonic()
        self._open_waits += 1  # a parent may wait for several subagents at once
        self.reschedule()
        try:
            with ExitStack() as stack:
                if self._parent and self._blocks_parent:
                    stack.enter_context(self._parent().waiting_for_user())
                yield
        finally:
            self._open_waits -= 1
            if not self._open_waits:
                self._clock_origin += time.monotonic() - self._clock_stopped_at
            self.reschedule()

    def reschedule(self) -> None:
        """Set the deadline by the time that is left now."""
        if self._deadline and not self.is_expired:
            when = asyncio.get_running_loop().time() + self._seconds_left()
            self._deadline.reschedule(None if self._open_waits or math.isinf(when) else when)

    def _time_limit(self) -> float | None:
        if self._parent:
            return self._parent()._time_limit()
        return self.budget.seconds if self.budget else None

    def _seconds_left(self) -> float:
        if self._parent:
            return self._parent()._seconds_left()
        limit = self._time_limit()
        return limit - self.elapsed if limit else math.inf


def _used_up(amount: str) -> str:
    # A parent model reads this too, in the report of a subagent that has reached a limit.
    return f"The turn has used up its budget of {amount}. Raise that to go on."
