"""Keeps a session's requests inside the window, by three methods of rising cost.

The methods are to offload large results, to clear old results, and to summarise. Each decision is
made from the log alone and stored as an entry, so a restart changes nothing. Every method empties
the provider's cache, so each one frees a good part of the window at once.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import attrs

from qi_core._conversation import pruning
from qi_core._conversation.history import History, Item
from qi_core._conversation.summary import first_kept
from qi_core._hooks.specs import Deny
from qi_core._messages import CompactionReason
from qi_core._runtime.request import RequestBuilder, Thresholds
from qi_core._runtime.summarizer import UNKNOWN_WINDOW, SummaryBrief, summarize
from qi_core._session import entry_format
from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError, ContextOverflow, InvalidInput, ModelError, RequestBlocked
from qi_core.events import Compacted

_Method = Literal["offload", "clear", "summary"]

_MAX_FAILED_SUMMARIES = 3
_TARGET_SHARE = 0.6
"""Once the history takes no more than this share of its room, no further method is used."""
_WORTHWHILE_SHARE = 0.1
"""The share of the room that a method must free, unless the request cannot be sent without it."""
_MIN_WINDOW = 4000
_SHORT_SUMMARY_TOKENS = 256
"""A summary may always have this many tokens, however little it replaces."""


@attrs.frozen(kw_only=True)
class _Goal:
    """Why room is needed, and how much the history may take."""

    reason: CompactionReason
    room: int
    """The estimated tokens for the history, besides the system prompt, tools and open prompt."""
    focus: str | None = None
    window: int | None = None
    """The window that the model has turned out to have."""


class Compactor:
    """Makes one turn's history smaller. The caller holds the session's lease.

    Thresholds and sizes are in the provider's tokens. Plans are made in estimated tokens, because
    only those are known for each message. `_scale` converts between the two.
    """

    def __init__(self, request: RequestBuilder) -> None:
        self._request = request
        self._state = request.state
        self._settings = request.state.runtime.compaction
        self._has_warned = False
        self._obstacle = ""
        """Why the last summary was not made, or did not help."""

    @property
    def _history(self) -> History:
        return self._state.history  # which changes when a turn falls back to another model

    async def before_request(self) -> None:
        """Make room if it is time to, or raise ContextOverflow if the request cannot fit."""
        request, thresholds = self._request, self._request.thresholds
        if thresholds is None:
            return
        # After a restart between two methods, the remaining ones have yet to be used.
        is_due = request.size() >= thresholds.compact_at or self._history.last_pruning
        if self._settings.enabled and is_due:
            scale = self._scale()
            if request.fixed_tokens * scale >= thresholds.compact_at:
                raise self._fixed_too_large_error(thresholds)
            if self._floor() * scale < thresholds.block_at:
                await self._make_room(thresholds, "full")
        size = request.size()
        if size >= thresholds.block_at:
            raise self.no_room_error(None)
        if size >= thresholds.warn_at and not self._has_warned:
            self._has_warned = True
            plan = (
                "Older parts will be compacted." if self._settings.enabled else "Compact it soon."
            )
            self._state.notify(f"The context is {size / thresholds.window:.0%} full. {plan}")

    async def after_turn(self) -> None:
        """Make room if the next request would need it, and if that can help."""
        request, thresholds = self._request, self._request.thresholds
        fixed_size = request.fixed_tokens * self._scale()
        if thresholds and request.size() >= thresholds.compact_at > fixed_size:
            await self._make_room(thresholds, "turn_end")

    async def after_overflow(self, overflow: ContextOverflow) -> None:
        """Make room that the provider says is lacking, or raise if nothing can be done."""
        size = self._request.size()
        window = overflow.window or self._state.profile.window
        # Our own count has just been proved wrong, so at least half of the history goes.
        room = _tokens(self._replaceable(self._history.items)) // 2
        if window:
            room = min(room, self._room(Thresholds.of(window, self._settings)))
        elif self._history.accepted_tokens:
            room = min(room, max(self._history.accepted_tokens - self._floor(), _MIN_WINDOW))
        window = min(window or size, max(size, _MIN_WINDOW))
        goal = _Goal(reason="overflow", room=room, window=window)
        has_changed = False
        for method in self._methods() if self._settings.enabled else ():
            if not (has_changed and self._is_met(goal)):
                has_changed |= await method(goal)
        if not has_changed:
            raise self.no_room_error(overflow) from None

    async def compact_now(self, focus: str | None) -> Compacted:
        """Compact at the user's request, whatever the size and however many summaries failed."""
        size_before, thresholds = self._request.size(), self._request.thresholds
        room = self._room(thresholds) if thresholds else UNKNOWN_WINDOW
        goal = _Goal(reason="manual", room=room, focus=focus)
        # The summary comes first, so that nothing has changed if it fails or is cancelled.
        summarized = await self._summarize(goal)
        if self._obstacle:
            raise InvalidInput(self._obstacle)
        offloaded = await self._offload(goal)
        if not (summarized or offloaded):
            raise InvalidInput("There is nothing to compact yet.")
        return self._event("summary" if summarized else "offload", size_before)

    # The three methods, each of which returns whether it changed the history

    def _methods(self) -> list[Callable[[_Goal], Awaitable[bool]]]:
        return [self._offload, self._clear, self._try_summary]

    async def _make_room(self, thresholds: Thresholds, reason: CompactionReason) -> None:
        already_used = (None, "offload", "clear").index(self._history.last_pruning)
        for method in self._methods()[already_used:]:
            goal = _Goal(reason=reason, room=self._room(thresholds))
            if self._history.last_pruning and self._is_met(goal):
                return
            await method(goal)

    async def _offload(self, goal: _Goal) -> bool:
        plan = pruning.plan_offload(self._history.items, goal.room)
        return await self._prune("offload", entry_format.offload, plan, goal)

    async def _clear(self, goal: _Goal) -> bool:
        plan = pruning.plan_clear(self._history.items, self._keep_tokens(goal))
        return await self._prune("clear", entry_format.clear, plan, goal)

    async def _prune(
        self,
        method: _Method,
        build_entry: Callable[[pruning.Plan, str | None], Json],
        plan: pruning.Plan,
        goal: _Goal,
    ) -> bool:
        min_saving = 1 if self._is_urgent(goal) else goal.room * _WORTHWHILE_SHARE
        if pruning.tokens_saved(self._history.items, plan) < min_saving:
            return False
        await self._apply(method, build_entry(plan, self._state.runtime.toolset.recall_name))
        return True

    async def _try_summary(self, goal: _Goal) -> bool:
        """Summarise, with a notice in place of an error. After a few failures, stop trying."""
        failures, thresholds = self._history.failed_summaries, self._request.thresholds
        if failures >= _MAX_FAILED_SUMMARIES and not self._is_urgent(goal):
            return False
        summarized = False
        try:
            summarized = await self._summarize(goal)
            if not summarized or not thresholds or self._request.size() < thresholds.compact_at:
                return summarized
            self._obstacle = "The summary made too little room."
        except RequestBlocked as blocked:
            if self._is_urgent(goal):
                raise
            self._note_obstacle(f"No summary was made. {blocked}", goal)
            return False
        except (ModelError, ConfigError) as error:
            self._obstacle = f"No summary could be made. {error}"
        await self._state.record(entry_format.compaction_failed(failures + 1))
        notice = self._obstacle
        if failures + 1 == _MAX_FAILED_SUMMARIES:
            notice += " No more are tried while requests fit. To try one, use /compact."
        self._state.notify(notice)
        return summarized

    async def _summarize(self, goal: _Goal) -> bool:
        history = self._history
        items, prompt = history.items, history.open_prompt
        cut = first_kept(items, self._keep_tokens(goal), int(goal.room * _TARGET_SHARE))
        # A prompt on which nothing has been done yet stays where it is, whatever its size.
        if items and items[-1] is prompt and prompt.entry_id:
            cut = min(cut, len(items) - 1)
        replaced = self._replaceable(items[:cut])
        if not self._is_worth_summarizing(replaced, goal):
            return False
        max_useful = max(_tokens(replaced), _SHORT_SUMMARY_TOKENS)
        brief = SummaryBrief(
            reason=goal.reason,
            focus=goal.focus,
            output_limit=max(goal.room // 4, _SHORT_SUMMARY_TOKENS),
            max_useful_tokens=math.inf if goal.reason == "manual" else max_useful,
            window=goal.window,
        )
        summary = await summarize(self._request, items[:cut], brief)
        if isinstance(summary, Deny):
            self._note_obstacle(f"A plugin cancelled the summary: {summary.reason}", goal)
            return False
        is_prompt_before_cut = any(item is prompt for item in items[:cut])
        entry = entry_format.compaction(
            summary.text,
            first_kept=items[cut].entry_id if cut < len(items) else None,
            tokens=self._request.size(),
            prompt=history.prompt_entry_id if is_prompt_before_cut else None,
            facts=history.facts,
        )
        await self._apply("summary", summary.with_usage(entry))
        self._obstacle = ""
        return True

    def _note_obstacle(self, obstacle: str, goal: _Goal) -> None:
        """Tell the user, once, why a summary that did not fail was not made."""
        if goal.reason != "manual" and obstacle != self._obstacle:
            self._state.notify(obstacle)
        self._obstacle = obstacle

    def _is_worth_summarizing(self, replaced: list[Item], goal: _Goal) -> bool:
        # The last summary alone is summarised again only if there is no other way to continue.
        new_tokens = _tokens(item for item in replaced if item.kind != "summary" or item.entry_id)
        if goal.reason == "manual":
            return new_tokens > 0
        if self._is_urgent(goal):
            return bool(replaced)
        return new_tokens >= max(min(goal.room * _WORTHWHILE_SHARE, self._keep_tokens(goal)), 1)

    async def _apply(self, method: _Method, entry: Json) -> None:
        size_before = self._request.size()
        await self._state.record(entry)
        await self._request.refresh()  # the tool that reads results back may now be offered
        self._state.events.emit(self._event(method, size_before))

    def _event(self, method: _Method, size_before: int) -> Compacted:
        return Compacted(
            session_id=self._state.log.id,
            method=method,
            tokens_before=size_before,
            tokens_after=self._request.size(),
        )

    # Sizes

    def _is_met(self, goal: _Goal) -> bool:
        return self._request.estimate() - self._floor() <= goal.room * _TARGET_SHARE

    def _is_urgent(self, goal: _Goal) -> bool:
        """Return whether each method must do what it can, even if that frees little."""
        thresholds = self._request.thresholds
        if goal.reason in ("overflow", "manual") or thresholds is None:
            return True
        return goal.reason == "full" and self._request.size() >= thresholds.block_at

    def _floor(self) -> int:
        """Return the estimate for what no method can take away."""
        prompt = self._history.open_prompt
        return self._request.fixed_tokens + (prompt.tokens if prompt else 0)

    def _scale(self) -> float:
        """Return how many of the provider's tokens one estimated token is."""
        return min(self._request.size() / max(self._request.estimate(), 1), 2)

    def _room(self, thresholds: Thresholds) -> int:
        """Return the estimated tokens that the history may take."""
        scale, floor = self._scale(), self._floor()
        below_compaction = thresholds.compact_at / scale - floor
        # A prompt that is itself near that threshold still leaves the history some room.
        halfway_to_block = (thresholds.block_at / scale - floor) / 2
        return int(max(below_compaction, halfway_to_block, 1))

    def _keep_tokens(self, goal: _Goal) -> int:
        """Return how much of the newest history stays as it is."""
        replaceable_tokens = _tokens(self._replaceable(self._history.items))
        return min(self._settings.keep_recent_tokens, goal.room // 4, replaceable_tokens // 2)

    def _replaceable(self, items: Iterable[Item]) -> list[Item]:
        """Return the items that a summary can replace."""
        prompt = self._history.open_prompt
        return [item for item in items if item is not prompt and item.kind != "facts"]

    # Errors

    def _fixed_too_large_error(self, thresholds: Thresholds) -> ContextOverflow:
        parts, sizes = self._request.part_sizes(), self._request.instruction_sizes()
        system, tools = parts.get("system_prompt", 0), parts.get("tool_schemas", 0)
        largest = ""
        if len(sizes) > 1:
            largest = f"; the largest part is {max(sizes, key=sizes.__getitem__)}"
        return ContextOverflow(
            f"The system prompt (about {system:,} tokens{largest}) and the tool schemas "
            f"({tools:,}) leave no room: {self._history.model} has a window of "
            f"{thresholds.window:,}, and is compacted at {thresholds.compact_at:,}. Shorten the "
            "instructions, offer fewer tools, or use a model with a larger window."
        )

    def no_room_error(self, refusal: ContextOverflow | None) -> ContextOverflow:
        """Return the error for a request that cannot fit, by our count or by the provider's."""
        parts, thresholds = self._request.part_sizes(), self._request.thresholds
        by_size = sorted(parts, key=parts.__getitem__, reverse=True)
        shares = ", ".join(f"{name.replace('_', ' ')} {parts[name]:,}" for name in by_size)
        cause = str(refusal)
        if thresholds and not refusal:
            cause = (
                f"The request is past the {thresholds.block_at:,} tokens that "
                f"{self._history.model} can take, with room for a reply, in its window of "
                f"{thresholds.window:,}."
            )
        remedy = self._remedy(by_size[0] if by_size else None)
        error = ContextOverflow(
            f"{cause} It has about {self._request.size():,} tokens: {shares}. {remedy}, or use a "
            "model with a larger window.",
            status=refusal.status if refusal else None,
        )
        error.window = (refusal and refusal.window) or self._state.profile.window
        return error

    def _remedy(self, largest_part: str | None) -> str:
        if not self._settings.enabled:
            return "Compaction is off: use /compact"
        if self._obstacle:
            return f"{self._obstacle.rstrip('.')}. Try again or set another summary model"
        is_mostly_prompt = 2 * self._floor() * self._scale() > self._request.size()
        if largest_part == "user_messages" and is_mostly_prompt:
            return "Send a shorter prompt, and name long files without an @"
        if largest_part in ("system_prompt", "tool_schemas"):
            return "Shorten the instructions, offer fewer tools"
        if self._request.thresholds:
            return "Use /compact and continue"
        return "Set the model's contextWindow and continue"


def _tokens(items: Iterable[Item]) -> int:
    return sum(item.tokens for item in items)
