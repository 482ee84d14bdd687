"""From the settings to the values that a `Runtime` takes. A key that is unset keeps its default."""

from typing import Any

import attrs

from qi_core._limits import Budget, Compaction, Limits, Retry
from qi_core._load.settings import RetrySettings, Settings
from qi_core._runtime.terms import overlay

_LEAST_KEEPALIVE_SECONDS = 60


def without_none(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def runtime_options(
    settings: Settings,
    summary_model: str | None,
    *,
    budget: Budget | None = None,
    limits: Limits | None = None,
) -> dict[str, Any]:
    """Return the arguments of `Runtime` that say how a turn runs. The host's own values win."""
    return {
        "thinking": settings.default_thinking_level,
        "model_thinking": settings.model_thinking_levels,
        "thinking_budgets": settings.thinking_budgets,
        "budget": overlay(_budget(settings), budget),
        "retry": retry_policy(settings.retry),
        "limits": _limits(settings, limits),
        "compaction": _compaction(settings, summary_model),
        "cache": settings.cache.mode,
        "keepalive": _keepalive(settings),
        "tool_history": settings.context.tool_history,
    }


def _seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def retry_policy(settings: RetrySettings) -> Retry:
    provider, notices = settings.provider, settings.wait_notices_ms
    steps = settings.max_retries if settings.enabled else 0
    steps = Retry().max_retries if steps is None else steps
    return Retry(
        max_retries=steps if provider.max_retries is None else provider.max_retries,
        stream_retries=steps,
        **without_none(
            base_delay=_seconds(settings.base_delay_ms),
            max_delay=_seconds(provider.max_retry_delay_ms or settings.max_retry_delay_ms),
            idle_timeout=_seconds(provider.timeout_ms),
            total_timeout=_seconds(provider.total_timeout_ms),
            wait_notices=notices and [milliseconds / 1000 for milliseconds in notices],
        ),
    )


def _compaction(settings: Settings, model: str | None) -> Compaction:
    section = settings.compaction
    return Compaction(
        enabled=section.enabled,
        model=model,
        # qi reads 0 as unset too.
        **without_none(
            reserve_tokens=section.reserve_tokens or None,
            keep_recent_tokens=section.keep_recent_tokens or None,
            summary_tokens=section.summary_tokens,
            branch_reserve_tokens=settings.branch_summary.reserve_tokens or None,
            warn_ratio=section.warn_ratio,
            compact_ratio=section.compact_ratio,
            block_ratio=section.block_ratio,
        ),
    )


def _limits(settings: Settings, base: Limits | None) -> Limits:
    """What the host changed wins over the settings."""
    base, usual = base or Limits(), Limits()
    wanted = without_none(**settings.limits.model_dump())
    unchanged = (name for name in wanted if getattr(base, name) == getattr(usual, name))
    return attrs.evolve(base, **{name: wanted[name] for name in unchanged})


def _budget(settings: Settings) -> Budget | None:
    return Budget(**settings.budget.model_dump()) if settings.budget else None


def _keepalive(settings: Settings) -> float | None:
    seconds = _seconds(settings.cache.keepalive_ms)
    return max(seconds, _LEAST_KEEPALIVE_SECONDS) if seconds else None
