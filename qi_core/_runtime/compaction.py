"""Keeping a session's requests inside the window, by three steps of rising cost.

Each decision is made from the log alone and stored as an entry, so a restart changes nothing.
Since every step empties the provider's cache, it frees a good part of the window at once.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import attrs

from qi_core._conversation import pruning
from qi_core._conversation import summary as _summary
from qi_core._conversation.history import Item
from qi_core._conversation.thresholds import Thresholds
from qi_core._hooks.specs import Deny
from qi_core._messages import CompactionReason
from qi_core._runtime.request import Window
from qi_core._runtime.summarizer import UNKNOWN_WINDOW, Brief, summarize
from qi_core._session import entry_format
from qi_core._util.json import Json
from qi_core.errors import ConfigError, ContextOverflow, InvalidInput, ModelError
from qi_core.events import Compacted

_Method = Literal["offload", "clear", "summary"]

_BREAKER = 3
_GOAL = 0.6
"""How much of the room may still be taken for the cheap steps to have been enough."""
_WORTHWHILE = 0.1
"""How much of the room a step must free, unless the request cannot be sent without it."""
_LEAST_WINDOW = 4000
_SHORT_SUMMARY = 256
"""A summary may always have this many tokens, however little it stands for."""


@attrs.frozen(kw_only=True)
class _Job:
    reason: CompactionReason
    room: int
    """The estimated tokens that history may take, beside the fixed cost and the open prompt."""
    focus: str | None = None
    window: int | None = None
    """All that the model has turned out to take."""


class Compactor:
    """Acts on one window, whose session's lease the caller holds.

    Thresholds and sizes are in the provider's tokens. Plans are made in estimated ones, since
    only those are known for each message; `_scale` converts.
    """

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
        thresholds = self._window.thresholds
        if thresholds is None:
            return
        size = self._window.size()
        # After a restart between two steps, the rest of them are still to be taken.
        if self._settings.enabled and (size >= thresholds.compact_at or self._history.pruning):
            scale = self._scale()
            if self._window.fixed * scale >= thresholds.compact_at:
                raise self._no_room_beside_fixed(thresholds)
            if self._floor() * scale < thresholds.block_at:
                await self._make_room(thresholds, "full")
            size = self._window.size()
        if size >= thresholds.block_at:
            raise self.no_room(None)
        if size >= thresholds.warn_at and not self._warned:
            self._warned = True
            plan = (
                "Older parts will be compacted." if self._settings.enabled else "Compact it soon."
            )
            self._ctx.notify(f"The context is {size / thresholds.window:.0%} full. {plan}")

    async def after_turn(self) -> None:
        """Make room for the next turn, which then need not wait."""
        thresholds = self._window.thresholds
        # With no tool history, the next prompt drops this turn's calls anyway.
        if thresholds and self._settings.enabled and self._window.agent.tool_history:
            await self._window.read()
            if self._window.size() >= thresholds.compact_at > self._window.fixed * self._scale():
                await self._make_room(thresholds, "turn_end")

    async def after_overflow(self, overflow: ContextOverflow) -> None:
        """Make room that the provider says is lacking, or raise if nothing can be done."""
        size = self._window.size()
        window = overflow.window or self._window.profile.window
        # Our own count has just been proved wrong, so at least half of the history goes.
        room = _tokens(self._movable(self._history.items)) // 2
        if window:
            room = min(room, self._room(Thresholds.of(window, self._settings)))
        elif self._history.accepted:
            room = min(room, max(self._history.accepted - self._floor(), _LEAST_WINDOW))
        job = _Job(
            reason="overflow", room=room, window=min(window or size, max(size, _LEAST_WINDOW))
        )
        changed = False
        for step in self._steps() if self._settings.enabled else ():
            if not (changed and self._is_met(job)):
                changed |= await step(job)
        if not changed:
            raise self.no_room(overflow) from None

    async def by_request(self, focus: str | None) -> Compacted:
        """Compact now, whatever the size and the breaker say."""
        before, thresholds = self._window.size(), self._window.thresholds
        room = self._room(thresholds) if thresholds else UNKNOWN_WINDOW
        job = _Job(reason="manual", room=room, focus=focus)
        # The summary first, so that nothing has changed if it fails or is cancelled.
        summarized = await self._summarize(job)
        if self._obstacle:
            raise InvalidInput(self._obstacle)
        if not await self._offload(job) and not summarized:
            raise InvalidInput("There is nothing to compact yet.")
        return self._event("summary" if summarized else "offload", before)

    def _steps(self) -> list[Callable[[_Job], Awaitable[bool]]]:
        """Each says whether it was taken."""
        return [self._offload, self._clear, self._try_summary]

    async def _make_room(self, thresholds: Thresholds, reason: CompactionReason) -> None:
        taken = (None, entry_format.OFFLOAD, entry_format.CLEAR).index(self._history.pruning)
        for step in self._steps()[taken:]:
            job = _Job(reason=reason, room=self._room(thresholds))
            if self._history.pruning and self._is_met(job):
                return
            await step(job)

    def _is_met(self, job: _Job) -> bool:
        return self._window.fixed + self._history.tokens - self._floor() <= job.room * _GOAL

    def _is_urgent(self, job: _Job) -> bool:
        """Whether the job must do what it can, worthwhile or not."""
        thresholds = self._window.thresholds
        if job.reason in ("overflow", "manual") or thresholds is None:
            return True
        return job.reason == "full" and self._window.size() >= thresholds.block_at

    async def _offload(self, job: _Job) -> bool:
        if worth := self._is_worth(plan := pruning.to_offload(self._history.items, job.room), job):
            await self._apply("offload", entry_format.offload(plan, self._window.recall))
        return worth

    async def _clear(self, job: _Job) -> bool:
        plan = pruning.to_clear(self._history.items, self._keep(job))
        if worth := self._is_worth(plan, job):
            await self._apply("clear", entry_format.clear(plan, self._window.recall))
        return worth

    async def _try_summary(self, job: _Job) -> bool:
        """Summarise behind the circuit breaker, with a notice in place of an error."""
        failures, thresholds, made = self._history.failures, self._window.thresholds, False
        if failures >= _BREAKER and not self._is_urgent(job):
            return False
        try:
            made = await self._summarize(job)
            if not made or not thresholds or self._window.size() < thresholds.compact_at:
                return made
            self._obstacle = "The summary made too little room."
        except (ModelError, ConfigError) as error:
            self._obstacle = f"No summary could be made. {error}"
        await self._window.record(entry_format.compaction_failed(failures + 1))
        last = " No more are tried while requests fit. To try one, use /compact."
        self._ctx.notify(self._obstacle + last * (failures + 1 == _BREAKER))
        return made

    def _is_worth(self, plan: dict[str, int], job: _Job) -> bool:
        least = 1 if self._is_urgent(job) else job.room * _WORTHWHILE
        return pruning.saving(self._history.items, plan) >= least

    async def _summarize(self, job: _Job) -> bool:
        """Replace the older history with a summary, and say whether that was done."""
        items, prompt = self._history.items, self._history.open_prompt
        place = _summary.cut(items, self._keep(job), int(job.room * _GOAL))
        # A prompt on which nothing has been done yet stays where it is, whatever its size.
        if items and items[-1] is prompt and prompt.entry:
            place = min(place, len(items) - 1)
        dropped = self._movable(items[:place])
        # The last summary alone is worth another only if there is no other way to go on.
        news = _tokens(it for it in dropped if it.kind != "summary" or it.entry)
        if self._is_urgent(job):
            if not (news if job.reason == "manual" else dropped):
                return False
        elif news < max(min(job.room * _WORTHWHILE, self._keep(job)), 1):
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
        entry = entry_format.compaction(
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
        await self._window.refresh()  # there may be a tool more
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

    def _room(self, thresholds: Thresholds) -> int:
        scale, floor = self._scale(), self._floor()
        # Beside a prompt that is itself near the threshold, the history may go on to the last one.
        return int(
            max(thresholds.compact_at / scale - floor, (thresholds.block_at / scale - floor) / 2, 1)
        )

    def _keep(self, job: _Job) -> int:
        movable = self._movable(self._history.items)
        return min(self._settings.keep_recent_tokens, job.room // 4, _tokens(movable) // 2)

    def _movable(self, items: Iterable[Item]) -> list[Item]:
        """Return those that a summary can take the place of."""
        return [it for it in items if it is not self._history.open_prompt and it.kind != "facts"]

    def _no_room_beside_fixed(self, thresholds: Thresholds) -> ContextOverflow:
        parts = self._window.parts()
        system, tools = parts.get("system_prompt", 0), parts.get("tool_schemas", 0)
        sizes = self._window.instruction_sizes()
        most = (
            f"; the largest part is {max(sizes, key=sizes.__getitem__)}" if len(sizes) > 1 else ""
        )
        return ContextOverflow(
            f"The system prompt (about {system:,} tokens{most}) and"
            f" the tool schemas ({tools:,}) leave "
            f"no room: {self._history.model} has a window of {thresholds.window:,}, and is "
            f"compacted at {thresholds.compact_at:,}. Shorten the instructions, offer fewer tools, "
            "or use a model with a larger window."
        )

    def no_room(self, refusal: ContextOverflow | None) -> ContextOverflow:
        """Return the error for a request that cannot fit, by our count or by the provider's."""
        parts, thresholds = self._window.parts(), self._window.thresholds
        largest = sorted(parts, key=parts.__getitem__, reverse=True)
        shares = ", ".join(f"{name.replace('_', ' ')} {parts[name]:,}" for name in largest)
        cause, size = str(refusal), self._window.size()
        if thresholds and not refusal:
            cause = (
                f"The request is past the {thresholds.block_at:,} tokens that "
                f"{self._history.model} can take, with room for a reply, in its window of "
                f"{thresholds.window:,}."
            )
        remedy = (
            "Use /compact and go on" if thresholds else "Set the model's contextWindow and go on"
        )
        if not self._settings.enabled:
            remedy = "Compaction is off: use /compact"
        elif self._obstacle:
            remedy = f"{self._obstacle.rstrip('.')}. Try again or set another summary model"
        elif largest[:1] == ["user_messages"] and 2 * self._floor() * self._scale() > size:
            remedy = "Send a shorter prompt, and name long files without an @"
        elif largest[:1] in (["system_prompt"], ["tool_schemas"]):
            remedy = "Shorten the instructions, offer fewer tools"
        error = ContextOverflow(
            f"{cause} It has about {size:,} tokens: {shares}. {remedy}, or use a "
            "model with a larger window.",
            status=refusal.status if refusal else None,
        )
        error.window = (refusal and refusal.window) or self._window.profile.window
        return error


def _tokens(items: Iterable[Item]) -> int:
    return sum(item.tokens for item in items)
