"""The direct transport, for any endpoint that speaks OpenAI's chat completions."""

import asyncio
import errno
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from qi_core._json import Json, dumps, loads
from qi_core._limits import MB
from qi_core._messages import Request
from qi_core._price import Price
from qi_core._secrets import secrets_in
from qi_core._tasks import describe
from qi_core.errors import ConfigError, ModelError
from qi_core.models import _pool
from qi_core.models._body import BodyBuilder, Dialect, choose_dialect, with_cache_marks
from qi_core.models._catalog import RELAYED
from qi_core.models._failures import check_key, explain, failure
from qi_core.models._pool import proxy_for

if TYPE_CHECKING:
    import aiohttp

_ERROR_BYTES = 64_000


class ChatCompletions:
    """A model behind an OpenAI-compatible endpoint, reached without litellm.

    `base_url` is what comes before `/chat/completions`, and `provider` the name that sessions
    record. `reasoning` says whether the model takes a thinking level, and `vision` whether it takes
    images; None looks that up by name.
    `dialect` is "deepseek" for DeepSeek's rules, by default if the URL or the name says so.
    `options`, such as `temperature` or `max_tokens`, go into every request's body.
    `max_tokens_field` is the body's name for the output limit, and `thinking_budget_field` for
    a thinking budget, if the server takes one.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str | None = None,
        context_window: int | None = None,
        price: Price | None = None,
        provider: str = "openai" + RELAYED,
        reasoning: bool | None = None,
        vision: bool | None = None,
        dialect: Dialect | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        max_tokens_field: str | None = None,
        thinking_budget_field: str | None = None,
        max_event_bytes: int = 16 * MB,
    ) -> None:
        self.name = name
        self.provider = provider
        self.context_window = context_window
        self.price = price
        self.reasoning = reasoning
        self.vision = vision
        try:
            url = urlsplit(base_url.strip())
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"The base URL of {provider}/{name} is not an http or https URL. "
                "Give one such as http://localhost:8080/v1."
            ) from None
        self._url = url._replace(path=url.path.rstrip("/") + "/chat/completions").geturl()
        self._label = f"{provider}/{name} at {url.netloc.rpartition('@')[2]}"
        # Looked up once: aiohttp's own way costs a thread for every request.
        self._proxy = proxy_for(url)

        key = check_key(api_key, f"the settings of {provider}")
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        if key:
            self._headers.setdefault("Authorization", f"Bearer {key}")
        given = (key, url.password, url.query, self._proxy, *secrets_in(self._headers))
        self._secrets = [secret for secret in given if secret]
        self._max_event_bytes = max_event_bytes
        self._body = BodyBuilder(
            provider=provider.removesuffix(RELAYED),
            name=name,
            reasoning=reasoning,
            dialect=choose_dialect(dialect, base_url, name),
            options={"model": name, **(options or {})},
            limit_field=max_tokens_field or _usual_limit_field(url.hostname, name),
            budget_field=thinking_budget_field,
        )
        self.max_tokens = self._body.given_limit
        # Other relays may refuse a mark, so they get one only if the user says so.
        takes_marks = url.hostname == "openrouter.ai" or provider == "openrouter"
        modes = ("auto", "on") if takes_marks else ("on",)
        self._marked_modes = modes if "claude" in name.lower() else ()

    def __repr__(self) -> str:
        return f"<ChatCompletions {self._label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close idle connections now. Without this, they close with the event loop."""
        await _pool.leave(self)

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request once, and yield the endpoint's chunks. Raises `ModelError`.

        It has no retries and no deadline for the reply: a `Runtime` adds those.
        """
        import aiohttp

        body = await self._body.build(request)
        if request.cache in self._marked_modes:
            body["messages"] = with_cache_marks(body["messages"], in_blocks=True)
        client = await _pool.connect(self)
        try:
            async with client.post(
                self._url,
                data=dumps(body),
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=False,  # a redirect would carry the headers to another host
            ) as response:
                if response.status != 200 or response.content_type.endswith(("/json", "/html")):
                    raise await self._refusal(response)
                events = _EventStream(self._max_event_bytes)
                async for data in response.content.iter_any():
                    for event in events.feed(data):
                        if event == b"[DONE]":
                            await _finish(response)
                            return
                        yield self._chunk(event)
                for event in events.feed(b"\n\n"):  # a last event may lack its blank line
                    if event != b"[DONE]":
                        yield self._chunk(event)
        except ValueError as error:  # a URL or header that aiohttp will not send
            raise ConfigError(str(self._failure(None, describe(error)))) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise ModelError(
                    f"{self._label} cannot be reached: Too many open files. Raise this process's "
                    "limit (ulimit -n), or run fewer sessions at once."
                ) from None
            # Not chained: aiohttp's errors carry the request's headers.
            raise self._failure(None, describe(error)) from None

    def _chunk(self, event: bytes) -> Json:
        try:
            chunk = loads(event)
        except ValueError:
            chunk = None
        if not isinstance(chunk, dict):
            raise self._failure(None, f"its stream holds {event[:2000]!r}, which is not a chunk")
        if error := chunk.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            raise self._failure(code if code in range(400, 600) else None, explain(chunk))
        return chunk

    async def _refusal(self, response: "aiohttp.ClientResponse") -> ModelError:
        try:
            data = await response.content.readexactly(_ERROR_BYTES)
        except asyncio.IncompleteReadError as short:
            data = short.partial
        try:
            text = explain(loads(data))
        except ValueError:
            text = data.decode(errors="replace")
        if response.status == 200:
            text = f"not a stream of events, but {text}"
        return self._failure(response.status, text or response.reason or "", response.headers)

    def _failure(
        self, status: int | None, text: str, headers: Mapping[str, str] | None = None
    ) -> ModelError:
        return failure(self._label, status, text, secrets=self._secrets, headers=headers)


def _usual_limit_field(host: str, model: str) -> str:
    """OpenAI's newer models refuse the old name, also through a relay."""
    renamed = host == "api.openai.com" or re.match(r"gpt-[5-9]|o\d", model)
    return "max_completion_tokens" if renamed else "max_tokens"


async def _finish(response: "aiohttp.ClientResponse") -> None:
    """Wait a moment for the end of the body, without which the connection cannot be used again."""
    if not response.content.is_eof():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await response.content.wait_eof()


class _EventStream:
    """Splits server-sent events out of bytes. Comments and other fields are passed over."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Return the data of each event that these bytes complete."""
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        events, fields = [], self._data
        for line in lines:
            if line[:5] == b"data:":
                fields.append(line[5:].strip())
            elif fields and line in (b"", b"\r"):
                events.append(b"\n".join(fields))
                fields.clear()
        unfinished = len(self._partial) + sum(map(len, fields))
        if max(unfinished, *map(len, events), 0) > self._limit:
            raise ModelError(
                f"The model sent an event past the limit of {self._limit:,} bytes. "
                "Check the base URL, or raise max_event_bytes."
            )
        return [*filter(None, events)]
