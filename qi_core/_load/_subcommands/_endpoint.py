"""Asking a provider which models it has, which also shows that its address and key work."""

import asyncio
import json
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from qi_core._json import as_object, as_objects
from qi_core._load._providers import Endpoint
from qi_core._secrets import redact, secrets_in
from qi_core.errors import ConfigError, ModelError
from qi_core.models._failures import explain, failure
from qi_core.models._pool import proxy_for

_SECONDS = 20
_MOST_BYTES = 16_000_000
_WINDOW_FIELDS = ("context_length", "context_window", "max_model_len", "inputTokenLimit")


def check_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url, re.I):
        raise ConfigError("The base URL should start with http:// or https://.")
    return url


def list_models(endpoint: Endpoint) -> dict[str, int | None]:
    """Return each model's id, and its window if the server says. Blocks, and raises ModelError."""
    url, key = check_url(endpoint.url).rstrip("/"), endpoint.key
    if endpoint.route == "anthropic":
        url = url.removesuffix("/v1") + "/v1/models?limit=1000"
        own = {"x-api-key": key, "anthropic-version": "2023-06-01"}
    elif endpoint.route == "gemini":
        url, own = f"{url}/models?pageSize=1000", {"x-goog-api-key": key}
    else:
        url, own = f"{url}/models", {"Authorization": key and f"Bearer {key}"}
    headers = {**{name: value for name, value in own.items() if value}, **endpoint.headers}
    body = asyncio.run(_get(url, headers))
    listed = body if isinstance(body, list) else body.get("data", body.get("models"))
    if not isinstance(listed, list):
        raise ModelError("The server's answer is not a list of models. Check the base URL.")
    found: dict[str, int | None] = {}
    for row in as_objects(listed):
        if isinstance(id := row.get("id", row.get("name")), str) and id.isprintable():
            sizes = [*map(row.get, _WINDOW_FIELDS), as_object(row.get("meta")).get("n_ctx")]
            found[id.removeprefix("models/")] = next(
                (n for n in sizes if type(n) is int and n > 0), None
            )
    return found


async def _get(url: str, headers: Mapping[str, str]) -> list[object] | dict[str, object]:
    import aiohttp

    secrets, shown = (
        secrets_in(headers),
        re.sub(r"//[^/]*@|\?.*", lambda m: "//" * ("@" in m[0]), url),
    )
    data = bytearray()
    try:
        async with (
            asyncio.timeout(_SECONDS),
            aiohttp.ClientSession() as session,
            session.get(
                url, headers=headers, proxy=proxy_for(urlsplit(url)), allow_redirects=False
            ) as response,
        ):
            async for chunk in response.content.iter_any():
                if len(data := data + chunk) > _MOST_BYTES:
                    raise ModelError(f"{shown} answered past the limit of {_MOST_BYTES:,} bytes.")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        why = "no answer in time" if isinstance(error, TimeoutError) else type(error).__name__
        remedy = "Check the base URL, and that the server is running."
        raise ModelError(f"Cannot reach {shown} ({why}). {remedy}") from None
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        body = None
    if response.status == 404:
        remedy = "Check the base URL, which most often ends in /v1."
        raise ModelError(f"{shown} answered 404. {remedy}", status=404)
    if response.status != 200:
        said = redact(explain(body), secrets) if body else response.reason or ""
        raise failure(shown, response.status, said, secrets=secrets)
    return body if isinstance(body, list) else as_object(body)
