"""The plugin with the tools that fetch pages, search the web and preview a folder."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager

import pydantic

from qi_core import Tool, hookimpl
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.extensions._shared.background import SharedLifespan
from qi_core.extensions._web.fetch import AllowedAddresses, fetch_tool
from qi_core.extensions._web.preview import PreviewServers
from qi_core.extensions._web.search import SERPER, TAVILY, search_tool

TOOL_NAMES = ("web_fetch", "web_search", "start_preview")


class Settings(Section):
    """The settings under `web`."""

    allow: list[str] = pydantic.Field(default_factory=list)
    search_url: str | None = None
    tavily_api_key: str = pydantic.Field(default="", repr=False)
    serper_api_key: str = pydantic.Field(default="", repr=False)


class _Web:
    """The plugin, which stops its preview servers when its last runtime closes."""

    __name__ = "web"

    def __init__(self, tools: Sequence[Tool]) -> None:
        previews = PreviewServers()
        self._tools = [*tools, previews.tool()]
        self._lifespan = SharedLifespan(end=previews.close, forget=previews.reset_after_fork)

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return self._tools

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._lifespan.lifespan()


def web(
    *,
    allow: Iterable[str] = (),
    page_bytes: int = 5_000_000,
    timeout: float = 30,
    tavily_key: str | None = None,
    serper_key: str | None = None,
    search_url: str | None = None,
) -> object:
    """Return the plugin with `web_fetch`, `start_preview` and, if you give a key, `web_search`.

    The tools use this process's network, not the workspace's. A preview is served on 127.0.0.1
    until the last runtime that uses the plugin closes.

    Args:
        allow: Addresses and networks, such as "10.0.0.0/8", that may be fetched from although
            they are not public.
        page_bytes: The largest page that may be fetched, measured after decompression.
        timeout: The seconds that one fetch or search may take.
        tavily_key: The key for searching with Tavily.
        serper_key: The key for searching with Serper, which is used if there is no `tavily_key`.
        search_url: A URL to use in place of the search service's own.
    """
    if isinstance(allow, str):
        raise ConfigError("allow= takes a list of networks, not one string.")
    if min(page_bytes, timeout) <= 0:
        raise ConfigError("page_bytes= and timeout= take positive numbers.")
    tools = [fetch_tool(AllowedAddresses(allow), page_bytes, timeout)]
    if key := tavily_key or serper_key:
        service = TAVILY if tavily_key else SERPER
        service = service._replace(url=search_url or service.url)
        tools.append(search_tool(service, key.strip(), timeout))
    return _Web(tools)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings, "web")
    try:
        plugin = web(
            allow=settings.allow,
            tavily_key=config.variable("TAVILY_API_KEY", setting=settings.tavily_api_key),
            serper_key=config.variable("SERPER_API_KEY", setting=settings.serper_api_key),
            search_url=settings.search_url,
        )
    except ConfigError as error:
        source = config.layers("web", "allow")[-1].source
        raise ConfigError(f"{source} is wrong at web.allow: {error}") from None
    return [plugin]
