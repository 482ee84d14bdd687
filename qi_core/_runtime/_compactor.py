"""Keeping a session's requests inside the window, by three steps of rising cost.

Each decision is made from the log alone and stored as an entry, so a restart changes nothing.
Since every step empties the provider's cache, it frees a good part of the window at once.
"""

import math
from collections.abc import Iterable
from typing import Literal

import attrs

from qi_core import _entries
from qi_core._hooks import Deny
from qi_core._json import Json
from qi_core._runtime._summarizer import Brief, summarize
from qi_core._runtime._window import Window
from qi_core._window import _pruning, _summary
from qi_core._window._budget import Budget
from qi_core._window._history import Item
from qi_core.errors import ConfigError, ContextOverflow, InvalidInput, ModelError
from qi_core.events import Compacted

_Reason = Literal["full", "overflow", "manual"]
_Method = Literal["offload", "clear", "summary"]

_BREAKER = 3
_GOAL = 0.6
"""How much of the room may still be taken for the cheap steps to have been enough."""
_WORTHWHILE = 0.1
"""How much of the room a step must free, unless the request cannot be sent without it."""
_SHORT_SUMMARY = 256
"""A summary may always have this many tokens, however little it stands for."""


@attrs.frozen(kw_only=True)
class _Job:
    reason: _Reason
    room: int
    """The estimated tokens that history may take, beside the fixed cost and the open prompt."""
    goal: int
    """The size of request that is small enough."""
    urgent: bool
    focus: str | None = None
    window: int | None = None


class Compactor:
    """Acts on one window, whose session's lease the caller holds."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._history = window.history
        self._ctx = window.ctx
        self._settings = window.agent.compaction
        self._warned = False
        self._obstacle = ""
        """Why the last summary was not made."""

    async def before_request(self) -> None:
        """Make room if it is time to, or raise ContextOverflow if the request cannot fit."""
        budget = self._window.budget
        if budget is None or (size := self._window.size()) < budget.warn_at:
            return
        if size >= budget.compact_at and self._settings.enabled:
            scale = self._scale()
            if self._window.fixed * scale >= budget.compact_at:
                raise self._no_room_beside_fixed(budget)
            if self._floor() * scale < budget.block_at:
                await self._make_room(budget)
            size = self._window.size()
        if size >= budget.block_at:
            raise self.no_room(None)
        if size >= budget.warn_at and not self._warned:
            self._warned = True
            plan = (
                "Older parts will be compacted." if self._settings.enabled else "Compact it soon."
            )
            self._ctx.notify(f"The context is {size / budget.window:.0%} full. {plan}")

    async def after_turn(self) -> None:
        """Make room for the next turn, which then need not wait."""
        budget = self._window.budget
        # With no tool history, the next prompt drops this turn's calls anyway.
        if budget and self._settings.enabled and self._window.agent.tool_history:
            await self._window.read()
            if self._window.size() >= budget.compact_at > self._window.fixed * self._scale():
                await self._make_room(budget)

    async def after_overflow(self, overflow: ContextOverflow) -> None:
        """Make room that the provider says is lacking, or raise if nothing can be done."""
        size = self._window.size()
        window = overflow.window or self._window.profile.window
        # Our own count has just been proved wrong, so at least half of the history goes.
        room = (self._window.fixed + self._history.tokens - self._floor()) // 2
        if window:
            room = min(room, self._room(Budget.of(window, self._settings)))
        job = self._job("overflow", room, urgent=True)
        job = attrs.evolve(job, window=min(window or size, max(size, 4000)))
        if not (self._settings.enabled and await self._run(job)):
            raise self.no_room(overflow) from None

    async def by_request(self, focus: str | None) -> Compacted:
        """Take all three steps now, whatever the size and the breaker say."""
        before, budget = self._window.size(), self._window.budget
        room = self._room(budget) if budget else 4 * self._settings.keep_recent_tokens
        job = attrs.evolve(self._job("manual", room, urgent=True), goal=0, focus=focus)
        await self._prune(job)
        if not await self._summarize(job):
            raise InvalidInput(self._obstacle or "There is nothing to compact yet.")
        return self._event("summary", before)

    async def _make_room(self, budget: Budget) -> None:
        urgent = self._window.size() >= budget.block_at
        await self._run(self._job("full", self._room(budget), urgent=urgent))

    def _job(self, reason: _Reason, room: int, urgent: bool) -> _Job:
        goal = round((self._floor() + room * _GOAL) * self._scale())
        return _Job(reason=reason, room=room, goal=goal, urgent=urgent)

    async def _run(self, job: _Job) -> bool:
        """Take steps until the goal is met, and say whether any was taken."""
        pruned, failures = await self._prune(job), self._history.failures
        budget, size = self._window.budget, self._window.size()
        # The breaker holds only while the turn can go on without a summary.
        job = attrs.evolve(
            job, urgent=not budget or job.reason != "full" or size >= budget.block_at
        )
        if (pruned and size <= job.goal) or (failures >= _BREAKER and not job.urgent):
            return pruned
        try:
            if not await self._summarize(job):
                return pruned
            if not budget or self._window.size() < budget.compact_at:
                return True
            self._obstacle, pruned = "The summary made too little room.", True
        except (ModelError, ConfigError) as error:
            self._obstacle = f"No summary could be made. {error}"
        await self._window.record(_entries.compaction_failed(failures + 1))
        last = " No more are tried while requests fit. To try one, use /compact."
        self._ctx.notify(self._obstacle + last * (failures + 1 == _BREAKER))
        return pruned

    async def _prune(self, job: _Job) -> bool:
        """Offload large results, and if that is not enough, clear old ones."""
        plan = _pruning.to_offload(self._history.items, job.room)
        offloaded = self._is_worth(plan, job)
        if offloaded:
            await self._apply("offload", _entries.offload(plan, self._window.recall))
            if self._window.size() <= job.goal:
                return True
        plan = _pruning.to_clear(self._history.items, self._keep(job))
        cleared = self._is_worth(plan, job)
        if cleared:
            await self._apply("clear", _entries.clear(plan, self._window.recall))
        return offloaded or cleared

    def _is_worth(self, plan: dict[str, int], job: _Job) -> bool:
        least = 1 if job.urgent else job.room * _WORTHWHILE
        return _pruning.saving(self._history.items, plan) >= least

    async def _summarize(self, job: _Job) -> bool:
        """Replace the older history with a summary, and say whether that was done."""
        items, prompt = self._history.items, self._history.open_prompt
        place = _summary.cut(items, self._keep(job), int(job.room * _GOAL))
        dropped = [it for it in items[:place] if it is not prompt and it.kind != "facts"]
        freed = _tokens(it for it in dropped if it.kind != "summary" or it.entry)
        if not freed or not (job.urgent or freed >= min(job.room * _WORTHWHILE, self._keep(job))):
            return False
        brief = Brief(
            reason=job.reason,
            focus=job.focus,
            tokens=max(job.room // 4, _SHORT_SUMMARY),
            longest=math.inf if job.reason == "manual" else max(_tokens(dropped), _SHORT_SUMMARY),
            window=job.window,
        )
        summary = await summarize(self._window, items[:place], brief)
        if isinstance(summary, Deny):
            obstacle = f"A plugin cancelled the summary: {summary.reason}"
            if job.reason != "manual" and obstacle != self._obstacle:
                self._ctx.notify(obstacle)
            self._obstacle = obstacle
            return False
        pinned = prompt and any(item is prompt for item in items[:place])
        entry = _entries.compaction(
            summary.text,
            first_kept=items[place].entry if place < len(items) else None,
            tokens=self._window.size(),
            prompt=self._history.prompt_entry if pinned else None,
            facts=self._history.facts,
        )
        await self._apply("summary", summary.on(entry))
        self._obstacle = ""
        return True

    async def _apply(self, method: _Method, entry: Json) -> None:
        before = self._window.size()
        await self._window.record(entry)
        self._ctx._emit(self._event(method, before))

    def _event(self, method: _Method, before: int) -> Compacted:
        id, after = self._ctx.session.id, self._window.size()
        return Compacted(session_id=id, method=method, tokens_before=before, tokens_after=after)

    def _floor(self) -> int:
        """Return the estimate for what no step can take away."""
        prompt = self._history.open_prompt
        return self._window.fixed + (prompt.tokens if prompt else 0)

    def _scale(self) -> float:
        """Return how many of the provider's tokens an estimated one is."""
        return min(self._window.size() / max(self._window.fixed + self._history.tokens, 1), 2)

    def _room(self, budget: Budget) -> int:
        scale, floor = self._scale(), self._floor()
        # Beside a prompt that is itself near the threshold, the history may go on to the last one.
        return int(max(budget.compact_at / scale - floor, (budget.block_at / scale - floor) / 2, 1))

    def _keep(self, job: _Job) -> int:
        movable = self._window.fixed + self._history.tokens - self._floor()
        return min(self._settings.keep_recent_tokens, job.room // 4, movable // 2)

    def _no_room_beside_fixed(self, budget: Budget) -> ContextOverflow:
        parts = self._window.parts()
        system, tools = parts.get("system prompt", 0), parts.get("tool schemas", 0)
        return ContextOverflow(
            f"The system prompt (about {system:,} tokens) and the tool schemas ({tools:,}) leave "
            f"no room: {self._history.model} has a window of {budget.window:,}, and is compacted "
            f"at {budget.compact_at:,}. Shorten the instructions, offer fewer tools, or use a "
            "model with a larger window."
        )

    def no_room(self, refusal: ContextOverflow | None) -> ContextOverflow:
        """Return the error for a request that cannot fit, by our count or by the provider's."""
        parts, budget = self._window.parts(), self._window.budget
        largest = sorted(parts, key=parts.__getitem__, reverse=True)
        shares = ", ".join(f"{name} {parts[name]:,}" for name in largest)
        cause = str(refusal)
        if budget and not refusal:
            cause = (
                f"The request is past the {budget.block_at:,} tokens that {self._history.model} "
                f"can take, with room for a reply, in its window of {budget.window:,}."
            )
        remedy = "Start a new session"
        if not self._settings.enabled:
            remedy = "Compaction is off: use /compact"
        elif self._obstacle:
            remedy = f"{self._obstacle.rstrip('.')}. Try /compact"
        elif largest[:1] == ["user messages"]:
            remedy = "Send a shorter prompt, with long text in a file"
        elif largest[:1] in (["system prompt"], ["tool schemas"]):
            remedy = "Shorten the instructions, offer fewer tools"
        error = ContextOverflow(
            f"{cause} It has about {self._window.size():,} tokens: {shares}. {remedy}, or use a "
            "model with a larger window.",
            status=refusal.status if refusal else None,
        )
        error.window = (refusal and refusal.window) or self._window.profile.window
        return error


def _tokens(items: Iterable[Item]) -> int:
    return sum(item.tokens for item in items)
