"""What a turn has used, against its budget."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from qi_core._conversation._tokens import estimate
from qi_core._entries import ours
from qi_core._json import Json, as_objects, as_text
from qi_core._limits import Budget
from qi_core._model import full_name
from qi_core._runtime._window import Window
from qi_core._tally import Tally
from qi_core.errors import ConfigError


async def check_priced(window: Window, budget: Budget) -> None:
    """Raise ConfigError for a cost budget that could not be kept."""
    if budget.cost is None:
        return
    agent, models = window.agent, [window.ctx.model]
    if agent.compaction.enabled and agent.compaction.model:
        models.append((await agent.models.choose(agent.compaction.model, None))[0])
    for model in models:
        if not (await agent.models.profile(model)).prices:
            raise ConfigError(
                f"The turn has a cost budget, but the price of {full_name(model)} is not known. "
                "Give the model price=Price(...), or a cost in models.json; or budget tokens."
            )


class Meter:
    """Counts from the turn's entries, `before` and those that follow `start` in `entries`."""

    def __init__(
        self, budget: Budget | None, before: Sequence[Json], entries: Sequence[Json], start: int
    ) -> None:
        self._budget = budget
        self._entries, self._read = entries, start
        self._tally, self._uncounted = Tally(), 0
        self._origin = time.monotonic() - _elapsed(before)
        self._deadline: asyncio.Timeout | None = None
        if budget:
            self._count(before)

    @property
    def elapsed(self) -> float:
        """The turn's seconds at work. Each step and each result records them."""
        return round(time.monotonic() - self._origin, 3)

    @property
    def expired(self) -> bool:
        return self._deadline is not None and self._deadline.expired()

    def spent(self) -> str | None:
        """Say which budget allows no further request, if one does."""
        if not (budget := self._budget):
            return None
        self._count(self._entries[self._read :])
        self._read = len(self._entries)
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
        seconds = self._budget and self._budget.seconds
        if seconds and (self.expired or self.elapsed >= seconds):
            return _used_up(f"{seconds:g} s")
        return None

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Cancel the block when the time is up, and go on after it."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._wind()
                yield
        except TimeoutError:
            if not self.expired:
                raise

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Do not count the block's time."""
        began = time.monotonic()
        if self._deadline and not self.expired:
            self._deadline.reschedule(None)
        try:
            yield
        finally:
            self._origin += time.monotonic() - began
            self._wind()

    def _wind(self) -> None:
        if self._budget and self._budget.seconds and self._deadline and not self.expired:
            left = self._budget.seconds - self.elapsed
            self._deadline.reschedule(asyncio.get_running_loop().time() + left)

    def _count(self, entries: Sequence[Json]) -> None:
        self._tally.extend(entries)
        for data in entries:
            # A provider that counts nothing must not make the budget endless.
            if (step := ours(data)).get("usage") == {} and type(step.get("estimate")) is int:
                calls = (as_text(it.get("arguments")) for it in as_objects(step.get("calls")))
                said = as_text(data.get("content")) + "".join(calls)
                self._uncounted += step["estimate"] + estimate(said)


def _used_up(amount: str) -> str:
    return f"The turn has used up its budget of {amount}. Raise that to go on."


def _elapsed(entries: Sequence[Json]) -> float:
    records = (ours(data).get("elapsed") for data in reversed(entries))
    return next((seconds for seconds in records if isinstance(seconds, int | float)), 0.0)
