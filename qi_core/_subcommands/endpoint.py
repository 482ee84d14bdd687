"""Asks a provider which models it has, which also shows that its address and key work."""

import asyncio
import re

from qi_core._load.providers import Endpoint
from qi_core.errors import ConfigError, ModelError
from qi_core.models import ChatCompletions, _transport
from qi_core.models._routing import TRANSPORTS

_SECONDS = 20


def check_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url, re.I):
        raise ConfigError("The base URL should start with http:// or https://.")
    return url


def list_models(provider: str, endpoint: Endpoint) -> dict[str, int | None]:
    """Return each model's id, and its window if the server says. Blocks, and raises ModelError."""
    return asyncio.run(_list_models(provider, endpoint))


async def _list_models(provider: str, endpoint: Endpoint) -> dict[str, int | None]:
    transport = TRANSPORTS.get(endpoint.api or "", ChatCompletions)(
        "models",
        provider=provider,
        base_url=check_url(endpoint.url),
        api_key=endpoint.key,
        headers=endpoint.headers,
    )
    remedy = "Check the base URL, and that the server is running."
    try:
        async with transport, asyncio.timeout(_SECONDS):
            return await _transport.list_models(transport)
    except TimeoutError:
        raise ModelError(f"Cannot reach {transport.host} (no answer in time). {remedy}") from None
    except ModelError as error:
        if error.status == 404:
            remedy = "Check the base URL, which most often ends in /v1."
            raise ModelError(f"{transport.host} answered 404. {remedy}", status=404) from None
        if error.status is None and error.retryable:
            raise ModelError(f"Cannot reach {transport.host}. {error} {remedy}") from None
        raise
