"""Searching the web through a service."""

from typing import Annotated, NamedTuple

from annotated_types import Ge, Le, Len

from qi_core import Tool, ToolError, tool
from qi_core.extensions._shared.http import request_json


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
        (header, form), (results, url, excerpt) = service.header, service.found
        headers, asked = {header: form.format(key)}, zip(service.asked, (query, count), strict=True)
        answer = await request_json("POST", service.url, headers, seconds=seconds, body=dict(asked))
        if answer.status != 200:  # its words are not quoted, since they could have the key
            hint = " The user should check its key." * (answer.status in (401, 403))
            raise ToolError(f"{service.name} answered {answer.status}.{hint}")
        try:
            found = answer.body.get(results) or []
            shown = [
                f"{it.get('title')}\n{it[url]}\n{it.get(excerpt) or ''!s:.1000}" for it in found
            ]
        except (KeyError, TypeError, AttributeError):
            raise ToolError(f"{service.name} gave no list of results.") from None
        return "\n\n".join(shown[:count]) or "Nothing was found."

    return web_search
