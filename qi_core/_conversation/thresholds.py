"""How one model's window is shared out: the three thresholds, and the limits of a reply."""

import math
from collections.abc import Mapping
from typing import Literal

import attrs

from qi_core._limits import Compaction, Limits
from qi_core._messages import ThinkingLevel
from qi_core.models._profile import Profile

ContextState = Literal["ok", "warn", "compact", "block"]

_RESERVE_TOKENS = 16_384
_REPLY_TOKENS = 8000
_THINKING_TOKENS: Mapping[str | None, int] = {"high": 16_000, "xhigh": 32_000, "max": 32_000}
"""Thinking counts against the output limit, so it gets room beside the reply's."""


@attrs.frozen(kw_only=True)
class Thresholds:
    """The sizes of request at which the user is warned, history is compacted, and a turn stops."""

    window: int
    warn_at: int
    compact_at: int
    block_at: int

    @classmethod
    def of(cls, window: int, settings: Compaction) -> "Thresholds":
        reserve = settings.reserve_tokens
        # The usual number may be written out, and one past the window was for a larger model.
        if reserve is None or reserve == _RESERVE_TOKENS or reserve >= window:
            reserve = min(_RESERVE_TOKENS, window // 4)
        compact_at = min(int(window * settings.compact_ratio), window - reserve)
        block_at = min(int(window * settings.block_ratio), window - _reply_room(window))
        compact_at = min(compact_at, block_at)
        # Where compaction is brought forward, the warning comes forward with it.
        warn_at = round(compact_at * min(settings.warn_ratio / settings.compact_ratio, 1))
        return cls(window=window, warn_at=warn_at, compact_at=compact_at, block_at=block_at)

    def state(self, tokens: int) -> ContextState:
        if tokens >= self.compact_at:
            return "block" if tokens >= self.block_at else "compact"
        return "warn" if tokens >= self.warn_at else "ok"


def _reply_room(window: int) -> int:
    return min(_REPLY_TOKENS, window // 8)


def reply_limit(
    profile: Profile, limits: Limits, tokens: int, level: ThinkingLevel | None, budget: int | None
) -> int | None:
    """Return the output limit for a request of this size, thinking level and thinking budget."""
    wanted = limits.reply_tokens or (profile.max_tokens if profile.fixed_limit else None)
    # A server of unknown size might refuse any number, for itself or beside the prompt.
    wanted = wanted or (profile.window and _reply_room(profile.window))
    if not wanted:
        return None
    if profile.reasons and level != "off":
        usual = _THINKING_TOKENS.get(level, _REPLY_TOKENS)
        wanted += budget or min(usual, profile.window // 8 if profile.window else usual)
    return _within(profile, wanted, tokens)


def long_reply_limit(profile: Profile, limits: Limits, tokens: int) -> int:
    """Return the output limit for the retry of a reply that was cut off."""
    return _within(profile, limits.long_reply_tokens, tokens)


def _within(profile: Profile, wanted: int, tokens: int) -> int:
    # Some servers refuse a request whose prompt and limit together pass the window.
    free = (profile.window - tokens) * 0.9 if profile.window else math.inf
    return max(1, int(min(wanted, free, profile.max_tokens or math.inf)))
