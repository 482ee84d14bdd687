"""One request to a service that speaks JSON."""

import asyncio
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from qi_core import ToolError
from qi_core.errors import ConfigError
from qi_core.extensions._shared.background import preload
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    import aiohttp

_ANSWER_BYTES = 20_000_000


class JsonResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: Any
    """None if it is not JSON."""


def url_origin(url: str) -> tuple[str, str, int] | None:
    """Return the scheme, host and port of a whole http or https URL that has no password."""
    try:
        parts = urlsplit(url)
        usual = {"http": 80, "https": 443}.get(parts.scheme)
        if usual and parts.hostname and "@" not in parts.netloc:
            return parts.scheme, parts.hostname, parts.port or usual
    except ValueError:
        pass
    return None


def is_header_value(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()


async def read_body(response: "aiohttp.ClientResponse", limit: int) -> bytes:
    """Read no more than the limit, counted after decompression."""
    data = bytearray()
    too_large = ToolError(f"The answer is past the limit of {limit:,} bytes.")
    if (response.content_length or 0) > limit:
        raise too_large
    async for chunk in response.content.iter_chunked(65_536):
        data += chunk
        if len(data) > limit:
            raise too_large
    return bytes(data)


async def connection_options(url: str) -> dict[str, Any]:
    """Return aiohttp's `proxy` and `ssl` arguments for a URL. Raises ToolError."""
    try:
        trusted = await asyncio.to_thread(certificates) if url.startswith("https") else None
        return {"proxy": proxy_for(url), "ssl": trusted or True}
    except (ConfigError, ValueError) as error:
        raise ToolError(str(error)) from None


async def request_json(
    method: str, url: str, headers: Mapping[str, str], *, seconds: float, body: object = None
) -> JsonResponse:
    """Raises ToolError if there is no answer. A redirect is an answer, lest a key follow it."""
    await preload("aiohttp")
    import aiohttp

    host = urlsplit(url).netloc.rpartition("@")[2]
    route = await connection_options(url)
    try:
        async with (
            asyncio.timeout(seconds),
            aiohttp.ClientSession() as client,
            client.request(
                method, url, headers=headers, json=body, allow_redirects=False, **route
            ) as response,
        ):
            data = await read_body(response, _ANSWER_BYTES)
    except TimeoutError:
        raise ToolError(f"{host} did not answer in {seconds:g} s.") from None
    except (aiohttp.ClientError, ValueError) as error:
        # Not the error's own words, which may quote the request.
        raise ToolError(f"{host} cannot be reached ({type(error).__name__}).") from None
    try:
        return JsonResponse(response.status, response.headers, json.loads(data))
    except (ValueError, RecursionError):
        return JsonResponse(response.status, response.headers, None)
