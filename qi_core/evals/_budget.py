"""Tracking what a whole run has used, against the run's limits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from qi_core import Budget, Session, Sessions, Usage
from qi_core.evals._record import Failure, is_uncounted_reply
from qi_core.events import Event
from qi_core.stores import MemoryStore


@attrs.define
class RunBudget:
    """Opens the sessions of a run and adds up their usage, including that of running ones."""

    limits: Budget
    _started: float = attrs.field(factory=time.monotonic, init=False)
    _open_sessions: list[Session] = attrs.field(factory=list, init=False)
    _closed_usage: Usage = attrs.field(factory=Usage, init=False)
    _has_uncounted_tokens: bool = attrs.field(default=False, init=False)

    @contextmanager
    def open_session(self, cwd: str | None = None) -> Iterator[Session]:
        """Yield a new session whose usage counts. It is in memory, and in no runtime's store."""
        session = Sessions(MemoryStore(), cwd=cwd).reserve()
        self._open_sessions.append(session)
        try:
            yield session
        finally:
            self._open_sessions.remove(session)
            self._closed_usage = _add_up([self._closed_usage, session.usage()])

    def add_event(self, event: Event) -> None:
        """Check an event of an open session for a reply whose tokens were not counted."""
        self._has_uncounted_tokens |= is_uncounted_reply(event)

    @property
    def usage(self) -> Usage:
        """The run's usage so far. Only `steps`, `total_tokens` and `cost` are filled in."""
        return _add_up([self._closed_usage, *(session.usage() for session in self._open_sessions)])

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        """The time until the run's deadline. It is always above zero, as a `Budget` requires."""
        return max((self.limits.seconds or math.inf) - self.elapsed_seconds, 0.001)

    def exceeded_limit(self) -> Failure | None:
        """Return a failure if the run is past a limit, or if a limited amount is not known."""
        limits, usage = self.limits, self.usage
        if limits.cost and usage.cost is None:
            return Failure(
                "maxCostUsd",
                "The run has a limit on cost, but the cost of a call is not known. Give the model "
                "a price, or limit tokens.",
            )
        if limits.tokens and self._has_uncounted_tokens:
            return Failure(
                "maxTotalTokens",
                "The run has a limit on tokens, but the provider did not count the tokens of a "
                "call. Make the provider report usage, or limit time.",
            )
        for kind, limit, used, template in (
            ("maxSteps", limits.steps, usage.steps, "{:,} steps"),
            ("maxTotalTokens", limits.tokens, usage.total_tokens, "{:,} tokens"),
            ("maxCostUsd", limits.cost, usage.cost or 0, "${:g}"),
            ("maxDurationMs", limits.seconds, self.elapsed_seconds, "{:g} s"),
        ):
            if limit and used > limit:
                return Failure(kind, f"The run went past its limit of {template.format(limit)}.")
        return None


def _add_up(usages: list[Usage]) -> Usage:
    """Return the total steps, tokens and cost. The total cost is None if any cost is."""
    costs = [usage.cost for usage in usages if usage.cost is not None]
    return Usage(
        steps=sum(usage.steps for usage in usages),
        total_tokens=sum(usage.total_tokens for usage in usages),
        cost=round(math.fsum(costs), 10) if len(costs) == len(usages) else None,
        estimated=any(usage.estimated for usage in usages),
    )
