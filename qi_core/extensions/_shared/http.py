"""HTTP requests to services that answer in JSON."""

import asyncio
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from qi_core import ToolError
from qi_core._util import MB
from qi_core.errors import ConfigError
from qi_core.extensions._shared.background import preload
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    import aiohttp

_MAX_BODY_BYTES = 20 * MB


class JsonResponse(NamedTuple):
    """An HTTP response with its body parsed."""

    status: int
    headers: Mapping[str, str]
    body: Any
    """The parsed JSON, or None if the body is not JSON."""


def url_origin(url: str) -> tuple[str, str, int] | None:
    """Return a URL's scheme, host and port.

    The result is None unless the URL is an absolute http or https URL with no user or password.
    """
    try:
        parts = urlsplit(url)
        default_port = {"http": 80, "https": 443}.get(parts.scheme)
        if default_port and parts.hostname and "@" not in parts.netloc:
            return parts.scheme, parts.hostname, parts.port or default_port
    except ValueError:
        pass
    return None


def is_header_value(text: str) -> bool:
    """Return True if the text is not empty and can be sent as the value of an HTTP header."""
    return bool(text) and text.isascii() and text.isprintable()


async def read_body(response: "aiohttp.ClientResponse", limit: int) -> bytes:
    """Return a response's body, or raise ToolError if it is over `limit` bytes decompressed."""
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
    """Return aiohttp's `proxy` and `ssl` arguments for a URL.

    Raises:
        ToolError: The proxy or certificate settings are invalid.
    """
    try:
        ssl_context = await asyncio.to_thread(certificates) if url.startswith("https") else None
        return {"proxy": proxy_for(url), "ssl": ssl_context or True}
    except (ConfigError, ValueError) as error:
        raise ToolError(str(error)) from None


async def request_json(
    method: str, url: str, headers: Mapping[str, str], *, seconds: float, body: object = None
) -> JsonResponse:
    """Send one request, and return the response, whatever its status.

    A redirect is returned and not followed, so that a key is never sent on to another address.

    Raises:
        ToolError: No response came within `seconds`, or the response was too large.
    """
    await preload("aiohttp")
    import aiohttp

    host = urlsplit(url).netloc.rpartition("@")[2]
    options = await connection_options(url)
    try:
        async with (
            asyncio.timeout(seconds),
            aiohttp.ClientSession() as client,
            client.request(
                method, url, headers=headers, json=body, allow_redirects=False, **options
            ) as response,
        ):
            data = await read_body(response, _MAX_BODY_BYTES)
    except TimeoutError:
        raise ToolError(f"{host} did not answer in {seconds:g} s.") from None
    except (aiohttp.ClientError, ValueError) as error:
        # The error's message is left out, because it may quote the request.
        raise ToolError(f"{host} cannot be reached ({type(error).__name__}).") from None
    try:
        return JsonResponse(response.status, response.headers, json.loads(data))
    except (ValueError, RecursionError):
        return JsonResponse(response.status, response.headers, None)
