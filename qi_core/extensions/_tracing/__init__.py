"""The plugin that records what a runtime does as OpenTelemetry spans.

`destinations` says where the spans go, and is light. `spans` imports OpenTelemetry's API, so it is
imported only when it is needed.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING

from qi_core import Context, hookimpl
from qi_core._shared_features.trace_export import (
    TraceExporter,
    check_extra,
    langfuse_labels,
    open_collector_exporter,
    open_langfuse_exporter,
)
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.events import Event
from qi_core.extensions._shared.background import FirstError, SharedLifespan
from qi_core.extensions._tracing.destinations import Langfuse, Settings, check_url

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["Langfuse", "tracing"]

_CLOSE_WAIT_SECONDS = 1


class _Tracing:
    """The plugin that records spans with a tracer provider that the host owns."""

    __name__ = "tracing"

    def __init__(
        self,
        *,
        text: bool,
        mask: Callable[[str], str] | None,
        langfuse_attributes: Mapping[str, str] | None = None,
    ) -> None:
        from qi_core.extensions._tracing.spans import SpanRecorder

        self.recorder = SpanRecorder(text=text, mask=mask, langfuse_attributes=langfuse_attributes)

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        self.recorder.record(event, ctx)


class _ExportingTracing(_Tracing):
    """The plugin with an exporter of its own, which is open while any of its runtimes is open."""

    def __init__(
        self,
        open_exporter: Callable[[Callable[[str], None]], TraceExporter],
        *,
        text: bool,
        mask: Callable[[str], str] | None,
        langfuse_attributes: Mapping[str, str] | None = None,
    ) -> None:
        check_extra()
        super().__init__(text=text, mask=mask, langfuse_attributes=langfuse_attributes)
        self._open_exporter = open_exporter
        self._first_error = FirstError()
        self._lifespan = SharedLifespan(begin=self._start_exporting, end=self._stop_exporting)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._first_error.notices()

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._lifespan.lifespan()

    def _start_exporting(self) -> None:
        self._exporter = self._open_exporter(self._first_error.record)
        self.recorder.set_provider(self._exporter.provider)

    async def _stop_exporting(self) -> None:
        # A host may close a runtime after every job, so this waits only briefly. The thread is not
        # a daemon, so a slow collector delays the exit of the process instead.
        thread = threading.Thread(target=self._close, args=[self._exporter], daemon=False)
        thread.start()
        await asyncio.to_thread(thread.join, _CLOSE_WAIT_SECONDS)

    def _close(self, exporter: TraceExporter) -> None:
        exporter.close()
        self._first_error.close()


def tracing(
    to: "TracerProvider | Langfuse | None" = None,
    *,
    text: bool = False,
    mask: Callable[[str], str] | None = None,
) -> object:
    """Return the plugin that makes OpenTelemetry spans of turns, model calls, tools and subagents.

    A turn's span is a child of the span that was current when the turn was started. Raises
    `ConfigError` if the extra `otel` is not installed.

    Args:
        to: Where the spans go; by default, to the global tracer provider. If you pass a provider,
            flushing it and shutting it down stay your job. If you pass a `Langfuse`, the remaining
            spans are sent when the last runtime that uses the plugin closes.
        text: Whether spans include prompts, answers, arguments and results, or only their sizes.
        mask: A function that removes your keys from that text, and from the data of events.
    """
    if isinstance(to, Langfuse):
        return _ExportingTracing(
            partial(open_langfuse_exporter, to),
            text=text,
            mask=mask,
            langfuse_attributes=langfuse_labels(to),
        )
    if to is not None and not hasattr(to, "get_tracer"):
        raise ConfigError("tracing() takes a TracerProvider or a Langfuse, or nothing.")
    check_extra("opentelemetry.trace")
    plugin = _Tracing(text=text, mask=mask)
    plugin.recorder.set_provider(to)
    return plugin


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings)
    otel = settings.otel
    plugins: list[object] = []
    if otel.enabled:
        if otel.endpoint:
            check_url(otel.endpoint, "otel.endpoint")
        open_exporter = partial(open_collector_exporter, otel.endpoint, otel.headers)
        plugins.append(_ExportingTracing(open_exporter, text=otel.record_io, mask=config.mask))
    if settings.langfuse.enabled:
        langfuse = Langfuse.from_config(config)
        plugins.append(tracing(langfuse, text=settings.langfuse.record_io, mask=config.mask))
    return plugins
