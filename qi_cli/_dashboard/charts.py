"""The numbers behind the bar charts, which the template `parts.html` draws as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date, timedelta

import attrs

from qi_cli._dashboard.renderer import dollars, percent
from qi_cli._output import compact_number
from qi_core import SessionInfo
from qi_core.evals import Summary

_DAYS = 30
_GRID_LINES = 4
_AXIS_LABELS = 4


@attrs.frozen
class Bar:
    """One bar of a chart."""

    name: str
    """The bar's name in its tooltip and in the table."""
    label: str
    """The bar's short name on the axis."""
    value: float | None
    """None if the value is unknown."""


@attrs.frozen
class Chart:
    """A bar chart, with the function that formats its values."""

    title: str
    bars: Sequence[Bar]
    format: Callable[[float], str]
    ceiling: float | None = None
    """A fixed top for the axis. By default, the highest bar decides."""

    @property
    def ticks(self) -> list[float]:
        """Round values, from zero up to the top of the axis."""
        top = self.ceiling or max(bar.value or 0 for bar in self.bars)
        if not 1e-12 < top < 1e18:  # There is no data, or a damaged file has absurd numbers.
            return [0, 1]
        power = 10 ** math.floor(math.log10(top / _GRID_LINES))
        round_steps = [factor * power for factor in (1, 2, 2.5, 5, 10)]
        step = next(step for step in round_steps if step * _GRID_LINES >= top)
        return [step * line for line in range(math.ceil(top / step) + 1)]

    @property
    def labelled(self) -> range:
        """The indexes of the bars that get a label on the axis, always including the newest."""
        return range(len(self.bars) - 1, -1, -math.ceil(len(self.bars) / _AXIS_LABELS))


def by_day(infos: Sequence[SessionInfo]) -> list[Chart]:
    """Return the charts of tokens and cost for each recent day.

    A `SessionInfo` has only totals, so a whole session counts on the day of its last entry.
    """
    infos_by_day = defaultdict[date | None, list[SessionInfo]](list)
    for info in infos:
        infos_by_day[info.updated.date() if info.updated else None].append(info)
    token_bars = []
    cost_bars = []
    for days_ago in reversed(range(_DAYS)):
        day = date.today() - timedelta(days=days_ago)
        tokens = sum(info.total_tokens for info in infos_by_day[day])
        token_bars.append(Bar(day.isoformat(), _day_label(day), tokens))
        cost_bars.append(Bar(day.isoformat(), _day_label(day), known_cost(infos_by_day[day])))
    return [
        Chart("Tokens by day", token_bars, compact_number),
        Chart("Cost by day", cost_bars, dollars),
    ]


def known_cost(infos: Sequence[SessionInfo]) -> float | None:
    """Sum the known costs. Return None if that sum is zero while some cost is unknown."""
    total = sum(info.cost for info in infos if info.cost)
    if not total and any(info.cost is None for info in infos):
        return None
    return total


def by_run(runs: Sequence[Summary]) -> list[Chart]:
    """Return the charts of eval runs: two of their quality, and then two of their usage."""
    if not runs:
        return []

    def bars(field: str, *, is_rate: bool = False) -> list[Bar]:
        series = []
        for run in runs:
            # The rate of a run that stopped early would be mistaken for that of all its cases.
            value = None if is_rate and run.stopped else getattr(run, field)
            series.append(Bar(run.label, _day_label(run.started.astimezone()), value))
        return series

    return [
        Chart("Pass rate by run", bars("pass_rate", is_rate=True), percent, ceiling=1),
        Chart("Score by run", bars("score", is_rate=True), percent, ceiling=1),
        Chart("Tokens by run", bars("total_tokens"), compact_number),
        Chart("Cost by run", bars("estimated_cost_usd"), dollars),
    ]


def _day_label(day: date) -> str:
    return f"{day:%b} {day.day}"
