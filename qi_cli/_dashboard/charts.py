"""The numbers behind the bar charts, which the template `parts.html` draws as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date, timedelta

import attrs

from qi_cli._dashboard.showing import dollars, percent
from qi_cli._output import compact
from qi_core import SessionInfo
from qi_core.evals import Summary

_DAYS = 30
_LINES = 4
_LABELS = 4


@attrs.frozen
class Bar:
    name: str
    """What it is called in a tooltip and in the table."""
    label: str
    """What it is called on the axis."""
    value: float | None
    """None if that is not known."""


@attrs.frozen
class Chart:
    title: str
    bars: Sequence[Bar]
    format: Callable[[float], str]
    ceiling: float | None = None
    """The top of the axis, if that is not the highest bar."""

    @property
    def ticks(self) -> list[float]:
        """Round values, from zero up to the top of the axis."""
        most = self.ceiling or max(it.value or 0 for it in self.bars)
        if not 1e-12 < most < 1e18:  # nothing, or the nonsense of a damaged file
            return [0, 1]
        power = 10 ** math.floor(math.log10(most / _LINES))
        step = next(it * power for it in (1, 2, 2.5, 5, 10) if it * power * _LINES >= most)
        return [step * line for line in range(math.ceil(most / step) + 1)]

    @property
    def labelled(self) -> range:
        """The places of the bars that there is room to name. The newest is one."""
        return range(len(self.bars) - 1, -1, -math.ceil(len(self.bars) / _LABELS))


def by_day(infos: Sequence[SessionInfo]) -> list[Chart]:
    """A summary has only totals, so all of a session counts on the day of its last entry."""
    ended = defaultdict[date | None, list[SessionInfo]](list)
    for info in infos:
        ended[info.updated.date() if info.updated else None].append(info)
    tokens, costs = list[Bar](), list[Bar]()
    for day in (date.today() - timedelta(days=ago) for ago in reversed(range(_DAYS))):
        names = day.isoformat(), _label(day)
        tokens.append(Bar(*names, sum(it.total_tokens for it in ended[day])))
        costs.append(Bar(*names, known_cost(ended[day])))
    return [Chart("Tokens by day", tokens, compact), Chart("Cost by day", costs, dollars)]


def known_cost(infos: Sequence[SessionInfo]) -> float | None:
    """Sum the costs that are known. None, rather than a false zero, if only free ones are."""
    costs = [it.cost for it in infos]
    return sum(filter(None, costs)) or (None if None in costs else 0)


def by_run(runs: Sequence[Summary]) -> list[Chart]:
    """Return how good the evals' runs were, and then what they used."""

    def bars(field: str, *, is_rate: bool = False) -> list[Bar]:
        # The rate of a run that stopped early would pass for that of all its cases.
        values = [None if is_rate and it.stopped else getattr(it, field) for it in runs]
        return [
            Bar(it.label, _label(it.started.astimezone()), value)
            for it, value in zip(runs, values, strict=True)
        ]

    charts = [
        Chart("Pass rate by run", bars("pass_rate", is_rate=True), percent, ceiling=1),
        Chart("Score by run", bars("score", is_rate=True), percent, ceiling=1),
        Chart("Tokens by run", bars("total_tokens"), compact),
        Chart("Cost by run", bars("estimated_cost_usd"), dollars),
    ]
    return charts if runs else []


def _label(day: date) -> str:
    return f"{day:%b} {day.day}"
