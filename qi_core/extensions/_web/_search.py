"""Searching the web through a service."""

import json
from typing import Annotated, NamedTuple

from annotated_types import Ge, Le, Len

from qi_core import Tool, ToolError, tool
from qi_core.extensions._pacing import preload
from qi_core.extensions._web._fetch import body_of

_ANSWER_BYTES = 5_000_000


class Service(NamedTuple):
    name: str
    url: str
    header: tuple[str, str]
    """Its name, and the form of its value."""
    asked: tuple[str, str]
    """The fields for the query and for the number of results."""
    found: tuple[str, str, str]
    """The field with the results, and in each those with the URL and the excerpt."""


TAVILY = Service(
    "Tavily",
    "https://api.tavily.com/search",
    ("Authorization", "Bearer {}"),
    ("query", "max_results"),
    ("results", "url", "content"),
)
SERPER = Service(
    "Serper",
    "https://google.serper.dev/search",
    ("X-API-KEY", "{}"),
    ("q", "num"),
    ("organic", "link", "snippet"),
)


def search_tool(service: Service, key: str, seconds: float) -> Tool:
    @tool(read_only=True, cost="medium", timeout=seconds)
    async def web_search(
        query: Annotated[str, Len(1, 400)], count: Annotated[int, Ge(1), Le(20)] = 5
    ) -> str:
        """Search the web."""
        await preload("aiohttp")
        import aiohttp

        (header, form), (results, url, excerpt) = service.header, service.found
        try:
            # No redirect is followed, and no answer quoted: either could pass the key on.
            async with (
                aiohttp.ClientSession(trust_env=True) as client,
                client.post(
                    service.url,
                    json=dict(zip(service.asked, (query, count), strict=True)),
                    headers={header: form.format(key)},
                    allow_redirects=False,
                ) as response,
            ):
                if response.status != 200:
                    hint = " The user should check its key." * (response.status in (401, 403))
                    raise ToolError(f"{service.name} answered {response.status}.{hint}")
                found = json.loads(await body_of(response, _ANSWER_BYTES)).get(results) or []
            shown = [
                f"{it.get('title')}\n{it[url]}\n{it.get(excerpt) or ''!s:.1000}" for it in found
            ]
        except aiohttp.ClientError as error:
            raise ToolError(f"{service.name} cannot be reached: {type(error).__name__}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ToolError(f"{service.name} gave no list of results.") from None
        return "\n\n".join(shown[:count]) or "Nothing was found."

    return web_search
