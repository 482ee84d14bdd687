"""The `web_search` tool, and the search services that it can use."""

from typing import Annotated, Any, NamedTuple

from annotated_types import Ge, Le, Len

from qi_core import Tool, ToolError, tool
from qi_core.extensions._shared.http import request_json


class SearchService(NamedTuple):
    """How to call a search service, and where its JSON has each value."""

    name: str
    url: str
    key_header: str
    key_prefix: str
    """What comes before the key in that header."""
    query_field: str
    count_field: str
    results_field: str
    url_field: str
    excerpt_field: str


TAVILY = SearchService(
    name="Tavily",
    url="https://api.tavily.com/search",
    key_header="Authorization",
    key_prefix="Bearer ",
    query_field="query",
    count_field="max_results",
    results_field="results",
    url_field="url",
    excerpt_field="content",
)
SERPER = SearchService(
    name="Serper",
    url="https://google.serper.dev/search",
    key_header="X-API-KEY",
    key_prefix="",
    query_field="q",
    count_field="num",
    results_field="organic",
    url_field="link",
    excerpt_field="snippet",
)


def search_tool(service: SearchService, key: str, timeout: float) -> Tool:
    """Return the `web_search` tool for a service."""

    @tool(read_only=True, cost="medium", timeout=timeout)
    async def web_search(
        query: Annotated[str, Len(1, 400)], count: Annotated[int, Ge(1), Le(20)] = 5
    ) -> str:
        """Search the web."""
        headers = {service.key_header: service.key_prefix + key}
        body = {service.query_field: query, service.count_field: count}
        response = await request_json("POST", service.url, headers, seconds=timeout, body=body)
        if response.status != 200:
            # The service's own message is left out, since it could contain the key.
            hint = " The user should check its key." if response.status in (401, 403) else ""
            raise ToolError(f"{service.name} answered {response.status}.{hint}")
        try:
            results = response.body.get(service.results_field) or []
            formatted = [_format_result(result, service) for result in results]
        except (KeyError, TypeError, AttributeError):
            raise ToolError(f"{service.name} gave no list of results.") from None
        return "\n\n".join(formatted[:count]) or "Nothing was found."

    return web_search


def _format_result(result: Any, service: SearchService) -> str:
    excerpt = result.get(service.excerpt_field) or ""
    return f"{result.get('title')}\n{result[service.url_field]}\n{excerpt!s:.1000}"
