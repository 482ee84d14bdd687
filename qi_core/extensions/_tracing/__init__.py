"""The plugin that makes OpenTelemetry spans of what a runtime does."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from qi_core import Context, hookimpl
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.events import Event
from qi_core.extensions._shared.background import FirstError, SharedLifespan
from qi_core.extensions._shared.redaction import Mask
from qi_core.extensions._tracing.langfuse import Langfuse, check_extra, check_url
from qi_core.extensions._tracing.settings import Settings, langfuse_in

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from qi_core.extensions._tracing.export import Exporter

__all__ = ["Langfuse", "tracing"]


_CLOSING_SECONDS = 1


class _Tracing:
    __name__ = "tracing"

    def __init__(
        self, *, text: bool, mask: Mask | None, labels: Mapping[str, str] | None = None
    ) -> None:
        from qi_core.extensions._tracing.spans import Spans

        self.spans = Spans(text=text, mask=mask, labels=labels)

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        self.spans.hear(event, ctx)


class _Exporting(_Tracing):
    """It has a provider of its own, for as long as any runtime that uses it is open."""

    def __init__(self, connect: Callable[[FirstError], "Exporter"], **options: Any) -> None:
        check_extra()
        super().__init__(**options)
        self._connect = connect
        self._trouble = FirstError()
        self._sharing = SharedLifespan(begin=self._begin, end=self._end)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._trouble.notices()

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._sharing.lifespan()

    def _begin(self) -> None:
        self._exporter = self._connect(self._trouble)
        self.spans.use(self._exporter.provider)

    async def _end(self) -> None:
        # A host may close a runtime for each job, so a slow collector holds up the exit of the
        # process rather than this.
        closing = threading.Thread(target=self._close, args=[self._exporter], daemon=False)
        closing.start()
        await asyncio.to_thread(closing.join, _CLOSING_SECONDS)

    def _close(self, exporter: "Exporter") -> None:
        exporter.close()
        self._trouble.close()


def tracing(
    to: "TracerProvider | Langfuse | None" = None, *, text: bool = False, mask: Mask | None = None
) -> object:
    """Return the plugin that makes OpenTelemetry spans of turns, model calls, tools and subagents.

    A turn's span goes under the one that was current when it was started. Raises `ConfigError`
    without the extra `otel`.

    Args:
        to: By default, the global provider. A provider stays the host's to flush and shut down.
            For a `Langfuse`, what is left is sent when the plugin's last runtime closes.
        text: Whether spans have prompts, answers, arguments and results, or only their sizes.
        mask: Takes your keys out of those, and out of the data of events.
    """
    if isinstance(to, Langfuse):
        return _Exporting(to._exporter, text=text, mask=mask, labels=to._labels)
    if not (to is None or hasattr(to, "get_tracer")):
        raise ConfigError("tracing() takes a TracerProvider or a Langfuse, or nothing.")
    check_extra("opentelemetry.trace")
    (plugin := _Tracing(text=text, mask=mask)).spans.use(to)
    return plugin


def _to_collector(url: str | None, headers: Mapping[str, str], trouble: FirstError) -> "Exporter":
    from qi_core.extensions._tracing.export import Exporter

    endpoint = url and f"{url.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    return Exporter(endpoint, headers=headers, trouble=trouble)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given, plugins = config.read(Settings), list[object]()
    if (otel := given.otel).enabled:
        if otel.endpoint:
            check_url(otel.endpoint, "otel.endpoint")
        connect = partial(_to_collector, otel.endpoint, otel.headers)
        plugins.append(_Exporting(connect, text=otel.record_io, mask=config.mask))
    if given.langfuse.enabled:
        text = given.langfuse.record_io
        plugins.append(tracing(langfuse_in(config), text=text, mask=config.mask))
    return plugins
