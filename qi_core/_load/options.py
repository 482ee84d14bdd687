"""Converts the settings into arguments of `Runtime`. An unset key keeps the library's default."""

from typing import Any

import attrs

from qi_core._limits import Budget, Compaction, Limits, Retry
from qi_core._load.settings import RetrySettings, Settings
from qi_core._runtime.options import overlay_budget

_MIN_KEEPALIVE_SECONDS = 60


def without_none(**values: object) -> dict[str, Any]:
    """Return the keyword arguments that are not None."""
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
        "budget": overlay_budget(_budget(settings), budget),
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
    """Return the `Retry` for the section `retry`, in which the keys under `provider` win."""
    provider = settings.provider
    if not settings.enabled:
        retries = 0
    elif settings.max_retries is None:
        retries = Retry().max_retries
    else:
        retries = settings.max_retries
    wait_notices = None
    if settings.wait_notices_ms is not None:
        wait_notices = [milliseconds / 1000 for milliseconds in settings.wait_notices_ms]
    return Retry(
        max_retries=retries if provider.max_retries is None else provider.max_retries,
        stream_retries=retries,
        **without_none(
            base_delay=_seconds(settings.base_delay_ms),
            max_delay=_seconds(provider.max_retry_delay_ms or settings.max_retry_delay_ms),
            idle_timeout=_seconds(provider.timeout_ms),
            total_timeout=_seconds(provider.total_timeout_ms),
            wait_notices=wait_notices,
        ),
    )


def _compaction(settings: Settings, model: str | None) -> Compaction:
    section = settings.compaction
    return Compaction(
        enabled=section.enabled,
        model=model,
        # Like qi-coding-agent, we read a 0 here as unset.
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


def _limits(settings: Settings, from_host: Limits | None) -> Limits:
    """Return the host's limits, with the settings in each field that the host left at default."""
    defaults = Limits()
    limits = from_host or defaults
    changes = {
        name: value
        for name, value in without_none(**settings.limits.model_dump()).items()
        if getattr(limits, name) == getattr(defaults, name)
    }
    return attrs.evolve(limits, **changes)


def _budget(settings: Settings) -> Budget | None:
    return Budget(**settings.budget.model_dump()) if settings.budget else None


def _keepalive(settings: Settings) -> float | None:
    seconds = _seconds(settings.cache.keepalive_ms)
    return max(seconds, _MIN_KEEPALIVE_SECONDS) if seconds else None
