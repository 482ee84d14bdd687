"""What a turn has used, against its budget."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from qi_core._conversation.tokens import estimate
from qi_core._limits import Budget
from qi_core._runtime.request import Window
from qi_core._session.entry_format import qi_fields
from qi_core._session.usage import BranchTotals, seconds_at_work, unbilled
from qi_core._util.json import Json, as_objects, as_text
from qi_core.errors import ConfigError
from qi_core.models._profile import full_name


async def check_priced(window: Window, budget: Budget) -> None:
    """Raise ConfigError for a cost budget that could not be kept."""
    if budget.cost is None:
        return
    agent, models = window.agent, [window.ctx.model]
    if agent.compaction.enabled and agent.compaction.model:
        models.append((await agent.models.choose(agent.compaction.model, None))[0])
    for model in models:
        profile = await agent.models.profile(model)
        if not (profile.prices or profile.reports_cost):
            raise ConfigError(
                f"The turn has a cost budget, but the price of {full_name(model)} is not known. "
                "Give the model price=Price(...), or a cost in models.json; or budget tokens."
            )


class Meter:
    """Counts from the turn's entries, `before` and those that follow `start` in `entries`.

    A subagent's meter is also bound by the one that `above` returns.
    """

    def __init__(
        self,
        budget: Budget | None,
        before: Sequence[Json],
        entries: Sequence[Json],
        start: int,
        above: Callable[[], "Meter"] | None = None,
    ) -> None:
        self.budget = budget
        self._above = above
        self._sources = {"": (entries, start)}
        """Growing lists of entries, each with how much of it is counted."""
        self._tally, self._uncounted = BranchTotals(), 0
        self._origin = time.monotonic() - seconds_at_work(before)
        self._stops, self._stopped_at = 0, 0.0
        self._deadline: asyncio.Timeout | None = None
        if budget:
            self._count(before)

    @property
    def elapsed(self) -> float:
        """The turn's seconds at work. Each step and each result records them."""
        return round((self._stopped_at if self._stops else time.monotonic()) - self._origin, 3)

    @property
    def expired(self) -> bool:
        return self._deadline is not None and self._deadline.expired()

    def follow(self, subagent: str, entries: Sequence[Json], start: int) -> None:
        """Count a subagent's entries too, as they come. Its bills would be too late."""
        self._sources[subagent] = entries, self._sources.get(subagent, (entries, start))[1]

    def spent(self) -> str | None:
        """Say which budget allows no further request, if one does."""
        if self._above and (reason := self._above().spent()):
            return reason
        if not (budget := self.budget):
            return None
        for name, (entries, read) in self._sources.items():
            self._count(unbilled(entries[read:]))
            self._sources[name] = entries, max(len(entries), read)
        used = self._tally.usage()
        if budget.steps and used.steps >= budget.steps:
            return _used_up(f"{budget.steps:,} step{'s' * (budget.steps != 1)}")
        if budget.tokens and used.total_tokens + self._uncounted >= budget.tokens:
            return _used_up(f"{budget.tokens:,} tokens")
        if budget.cost and used.cost is None:
            return "The turn was stopped: it has a cost budget, and a call's cost is not known."
        if budget.cost and used.cost and used.cost >= budget.cost:
            return _used_up(f"${budget.cost:g}")
        return self.out_of_time()

    def out_of_time(self) -> str | None:
        if self._seconds and (self.expired or self._left() <= 0):
            return _used_up(f"{self._seconds:g} s")
        return None

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Cancel the block when the time is up, and go on after it."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                self.wind()
                yield
        except TimeoutError:
            if not self.expired:
                raise
        finally:
            self._deadline = self._deadline if self.expired else None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Do not count the block's time. Such blocks may overlap."""
        if not self._stops:
            self._stopped_at = time.monotonic()
        self._stops += 1
        self.wind()
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops:
                self._origin += time.monotonic() - self._stopped_at
            self.wind()

    @property
    def _seconds(self) -> float | None:
        if self._above:
            return self._above()._seconds
        return self.budget.seconds if self.budget else None

    def _left(self) -> float:
        if self._above:
            return self._above()._left()
        return self._seconds - self.elapsed if self._seconds else math.inf

    def wind(self) -> None:
        """Set the deadline by the time that is left now."""
        if self._deadline and not self.expired:
            when = asyncio.get_running_loop().time() + self._left()
            self._deadline.reschedule(None if self._stops or math.isinf(when) else when)

    def _count(self, entries: Sequence[Json]) -> None:
        self._tally.extend(entries)
        for data in entries:
            # A provider that counts nothing must not make the budget endless.
            if (step := qi_fields(data)).get("usage") == {} and type(step.get("estimate")) is int:
                calls = (as_text(it.get("arguments")) for it in as_objects(step.get("calls")))
                said = as_text(data.get("content")) + "".join(calls)
                self._uncounted += step["estimate"] + estimate(said)


def _used_up(amount: str) -> str:
    return f"The turn has used up its budget of {amount}. Raise that to go on."
