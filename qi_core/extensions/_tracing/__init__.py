"""The plugin that makes OpenTelemetry spans of what a runtime does."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from qi_core import Context, hookimpl
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.events import Event
from qi_core.extensions._observing import Mask, Trouble
from qi_core.extensions._tracing._langfuse import Langfuse, check_extra, check_url
from qi_core.extensions._tracing._settings import Settings, langfuse_in

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from qi_core.extensions._tracing._export import Exporter

__all__ = ["Langfuse", "tracing"]


class _Tracing:
    __name__ = "tracing"

    def __init__(
        self, provider: "TracerProvider | None", mask: Mask | None, labels: Mapping[str, str] | None
    ) -> None:
        from qi_core.extensions._tracing._spans import Spans

        self._spans = Spans(provider, mask, labels)

    @hookimpl
    def qi_event(self, event: Event, ctx: Context) -> None:
        self._spans.hear(event, ctx)


class _Exporting(_Tracing):
    """It has a provider of its own, for as long as any runtime that uses it is open."""

    def __init__(
        self,
        connect: Callable[[Trouble], "Exporter"],
        mask: Mask | None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(None, mask, labels)
        self._connect = connect
        self._trouble = Trouble()
        self._users = 0

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._trouble.notices()

    @hookimpl
    @asynccontextmanager
    async def qi_lifespan(self) -> AsyncIterator[None]:
        if not self._users:
            self._exporter = self._connect(self._trouble)
            self._spans.use(self._exporter.provider)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                await asyncio.to_thread(self._exporter.close)
                self._trouble.close()


def tracing(to: "TracerProvider | Langfuse | None" = None, *, text: bool = False) -> object:
    """Return the plugin that makes spans of turns, model calls, tools and subagents.

    A turn's span goes under the one that was current when it was started.

    Args:
        to: By default, the global provider. A provider stays the host's to flush and shut down.
        text: Whether spans have prompts, answers, arguments and results, or only their sizes.
    """
    mask = str if text else None
    if isinstance(to, Langfuse):
        return _to_langfuse(to, mask)
    if not (to is None or hasattr(to, "get_tracer")):
        raise ConfigError("tracing() takes a TracerProvider or a Langfuse, or nothing.")
    check_extra("opentelemetry.trace")
    return _Tracing(to, mask, None)


def _to_langfuse(project: Langfuse, mask: Mask | None) -> object:
    check_extra()
    return _Exporting(project._exporter, mask, project._labels)


def _to_collector(url: str | None, headers: Mapping[str, str], trouble: Trouble) -> "Exporter":
    from qi_core.extensions._tracing._export import Exporter

    endpoint = url and f"{url.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    return Exporter(endpoint, headers=headers, trouble=trouble)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given, plugins = config.read(Settings), list[object]()
    if (otel := given.otel).enabled:
        check_extra()
        if otel.endpoint:
            check_url(otel.endpoint, "otel.endpoint")
        connect = partial(_to_collector, otel.endpoint, otel.headers)
        plugins.append(_Exporting(connect, config.mask if otel.record_io else None))
    if given.langfuse.enabled:
        mask = config.mask if given.langfuse.record_io else None
        plugins.append(_to_langfuse(langfuse_in(config), mask))
    return plugins
