"""What a whole run has used, against its limits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from qi_core import Budget, Session, Sessions, Usage
from qi_core.evals._record import Failure, is_uncounted
from qi_core.events import Event
from qi_core.stores import MemoryStore


@attrs.define
class Ledger:
    """Counts the sessions that it hands out, also while they are at work."""

    budget: Budget
    _began: float = attrs.field(factory=time.monotonic, init=False)
    _open: list[Session] = attrs.field(factory=list, init=False)
    _closed: Usage = attrs.field(factory=Usage, init=False)
    _uncounted: bool = attrs.field(default=False, init=False)

    @contextmanager
    def session(self, cwd: str | None = None) -> Iterator[Session]:
        """Give a session in memory, whatever store the runtime has."""
        self._open.append(session := Sessions(MemoryStore(), cwd=cwd).reserve())
        try:
            yield session
        finally:
            self._open.remove(session)
            self._closed = _sum([self._closed, session.usage()])

    def note(self, event: Event) -> None:
        """Take in an event of one of those sessions."""
        self._uncounted |= is_uncounted(event)

    @property
    def used(self) -> Usage:
        """Only the steps, the total of tokens and the cost are filled in."""
        return _sum([self._closed, *(it.usage() for it in self._open)])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        """It is always enough for a `Budget`."""
        return max((self.budget.seconds or math.inf) - self.seconds, 0.001)

    def exceeded(self) -> Failure | None:
        """Return the limit that the run is past, if there is one."""
        budget, used = self.budget, self.used
        if budget.cost and used.cost is None:
            return Failure(
                "maxCostUsd",
                "The run has a limit on cost, but what a call cost is not known. Give the model "
                "a price, or limit tokens.",
            )
        if budget.tokens and self._uncounted:
            return Failure(
                "maxTotalTokens",
                "The run has a limit on tokens, but the provider did not count those of a call. "
                "Have it report usage, or limit time.",
            )
        for kind, most, amount, wording in (
            ("maxSteps", budget.steps, used.steps, "{:,} steps"),
            ("maxTotalTokens", budget.tokens, used.total_tokens, "{:,} tokens"),
            ("maxCostUsd", budget.cost, used.cost or 0, "${:g}"),
            ("maxDurationMs", budget.seconds, self.seconds, "{:g} s"),
        ):
            if most and amount > most:
                return Failure(kind, f"The run went past its limit of {wording.format(most)}.")
        return None


def _sum(usages: list[Usage]) -> Usage:
    costs = [it.cost for it in usages]
    return Usage(
        steps=sum(it.steps for it in usages),
        total_tokens=sum(it.total_tokens for it in usages),
        cost=None if None in costs else round(math.fsum(filter(None, costs)), 10),
    )
