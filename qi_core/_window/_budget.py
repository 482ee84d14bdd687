"""How one model's window is shared out: the three thresholds, and the limits of a reply."""

import math
from typing import Literal

import attrs

from qi_core._limits import Compaction, Limits
from qi_core.models._catalog import Profile

State = Literal["ok", "warn", "compact", "block"]

_RESERVE_TOKENS = 16_384
_REPLY_TOKENS = 8000


@attrs.frozen(kw_only=True)
class Budget:
    """The sizes of request at which the user is warned, history is compacted, and a turn stops."""

    window: int
    warn_at: int
    compact_at: int
    block_at: int

    @classmethod
    def of(cls, window: int, settings: Compaction) -> "Budget":
        reserve = settings.reserve_tokens
        if reserve is None or reserve >= window:  # the second was set for a larger model
            reserve = min(_RESERVE_TOKENS, window // 4)
        compact_at = min(int(window * settings.compact_ratio), window - reserve)
        block_at = min(int(window * settings.block_ratio), window - _reply_room(window))
        # Where the reserve brings compaction forward, the warning comes forward with it.
        warn_at = round(compact_at * min(settings.warn_ratio / settings.compact_ratio, 1))
        return cls(
            window=window, warn_at=warn_at, compact_at=min(compact_at, block_at), block_at=block_at
        )

    def state(self, tokens: int) -> State:
        if tokens >= self.compact_at:
            return "block" if tokens >= self.block_at else "compact"
        return "warn" if tokens >= self.warn_at else "ok"


def _reply_room(window: int) -> int:
    return min(_REPLY_TOKENS, window // 8)


def reply_limit(profile: Profile, limits: Limits, tokens: int) -> int | None:
    """Return the output limit for a request of this size."""
    wanted = limits.reply_tokens or (profile.max_tokens if profile.fixed_limit else None)
    # A server of unknown size might refuse any number, for itself or beside the prompt.
    wanted = wanted or (profile.window and _reply_room(profile.window))
    return _within(profile, wanted, tokens) if wanted else None


def long_reply_limit(profile: Profile, limits: Limits, tokens: int) -> int:
    """Return the output limit for the retry of a reply that was cut off."""
    return _within(profile, limits.long_reply_tokens, tokens)


def _within(profile: Profile, wanted: int, tokens: int) -> int:
    # Some servers refuse a request whose prompt and limit together pass the window.
    free = (profile.window - tokens) * 0.9 if profile.window else math.inf
    return max(1, int(min(wanted, free, profile.max_tokens or math.inf)))
