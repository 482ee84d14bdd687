"""HTTP and server-sent events, for all of the direct transports."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import parse_qsl, unquote, urlsplit

from qi_core._util import MB
from qi_core._util.aio import call_off_loop, describe
from qi_core._util.json import Json, dumps, loads
from qi_core._util.secrets import secrets_in
from qi_core.errors import ConfigError, ModelError
from qi_core.models import _pool
from qi_core.models._failures import check_key, explain, failure
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    import ssl

    import aiohttp

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]] | None
Verify: TypeAlias = "bool | str | os.PathLike[str] | ssl.SSLContext"

_ERROR_BYTES = 64_000
_DOCUMENT_BYTES = 16 * MB


class Credentials:
    """An API key, or the function that supplies one for each request."""

    def __init__(self, key: ApiKey, provider: str) -> None:
        self._source = f"the settings of {provider}"
        self._key = key if callable(key) else check_key(key, self._source)
        # Requests that are still running may have been sent with an earlier token.
        self.recent = deque([key] if isinstance(key, str) else [], maxlen=32)

    async def key(self) -> str | None:
        if not callable(self._key):
            return self._key
        key = await call_off_loop(self._key)
        if not isinstance(key, str) or not key:
            raise ConfigError(f"The api_key function in {self._source} must return the key.")
        if key not in self.recent:
            self.recent.append(key)
        return check_key(key, self._source)


class Server:
    """One provider's address, and how to connect to it. Its errors never contain a key."""

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        credentials: Credentials,
        key_header: tuple[str, str],
        headers: Mapping[str, str],
        proxy: str | None,
        verify: Verify,
    ) -> None:
        """`key_header` is the name of the header for the key, and the text before the key."""
        try:
            self._url = url = urlsplit(base_url.strip())
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"The base URL of {model} is not an http or https URL. "
                "Give one such as http://localhost:8080/v1."
            ) from None
        self.host = url.netloc.rpartition("@")[2]
        self.label = f"{model} at {self.host}"
        self._credentials = credentials
        self._key_header = key_header
        self._headers = {"content-type": "application/json"}
        self._headers.update((name.lower(), value) for name, value in headers.items())
        # Looked up once, because aiohttp's own way costs a thread for every request.
        self._proxy = proxy_for(url.geturl(), proxy)
        self._tls: bool | ssl.SSLContext = True
        if isinstance(verify, str | os.PathLike):
            self._tls = certificates(verify) or True
        elif verify is not True:
            self._tls = verify
        elif url.scheme == "https":
            self._tls = certificates() or True

    @property
    def secrets(self) -> list[str]:
        passwords = [self._url.password or "", urlsplit(self._proxy or "").password or ""]
        in_query = secrets_in(dict(parse_qsl(self._url.query)))
        found = [*self._credentials.recent, *secrets_in(self._headers), *in_query]
        return [secret for secret in (*found, *passwords, *map(unquote, passwords)) if secret]

    def failure(
        self, status: int | None, text: str, headers: Mapping[str, str] | None = None
    ) -> ModelError:
        secrets = [*self.secrets, self._url.query]  # which may hold a key under any name
        return failure(self.label, status, text, secrets=secrets, headers=headers)

    async def aclose(self) -> None:
        await _pool.leave(self)

    async def get(self, path: str) -> Any:
        """Return the JSON at a path, or None if the answer is not JSON."""
        async with self.request(path) as response:
            data = await _read(response, _DOCUMENT_BYTES + 1)
        if len(data) > _DOCUMENT_BYTES:
            raise ModelError(f"{self.label} answered past the limit of {_DOCUMENT_BYTES:,} bytes.")
        with suppress(ValueError):
            return loads(data)
        return None

    @asynccontextmanager
    async def request(
        self, path: str, body: Json | None = None
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        """POST a body and expect a stream of events, or GET if there is no body."""
        import aiohttp

        headers, (name, prefix) = self._headers, self._key_header
        if key := await self._credentials.key():
            headers = {name: prefix + key, **headers}
        client = await _pool.connect(self)
        try:
            async with client.request(
                "GET" if body is None else "POST",
                self._address(path),
                data=None if body is None else dumps(body),
                headers=headers,
                proxy=self._proxy,
                ssl=self._tls,
                allow_redirects=False,  # a redirect would carry the key to another host
            ) as response:
                is_document = response.content_type.endswith(("/json", "/html"))
                if response.status != 200 or (body is not None and is_document):
                    raise await self._refusal(response)
                yield response
        # None of these is chained, because aiohttp's errors carry the request's headers.
        except aiohttp.ClientConnectorCertificateError as error:
            cause = self.failure(None, describe(error.certificate_error))
            remedy = "Name your organisation's certificates in REQUESTS_CA_BUNDLE or verify=."
            raise ModelError(f"{cause} {remedy}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise ModelError(
                f"The proxy answered {error.status} when asked for {self.label}. "
                "Check its address and password, or add the host to NO_PROXY.",
                retryable=error.status >= 500,
            ) from None
        except ValueError as error:  # a URL or header that aiohttp will not send
            raise ConfigError(str(self.failure(None, describe(error)))) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise ModelError(
                    f"{self.label} cannot be reached: Too many open files. Raise this process's "
                    "limit (ulimit -n), or run fewer sessions at once."
                ) from None
            raise self.failure(None, describe(error)) from None

    def _address(self, path: str) -> str:
        """Add a path to the base URL. Either of them may have a query."""
        url, (path, _, query) = self._url, path.partition("?")
        query = "&".join(filter(None, (url.query, query)))
        return url._replace(path=url.path.rstrip("/") + path, query=query).geturl()

    async def _refusal(self, response: "aiohttp.ClientResponse") -> ModelError:
        data = await _read(response, _ERROR_BYTES)
        try:
            text = explain(loads(data))
        except ValueError:
            text = data.decode(errors="replace")
        if response.status == 200:
            text = f"not a stream of events, but {text}"
        return self.failure(response.status, text or response.reason or "", response.headers)


async def _read(response: "aiohttp.ClientResponse", limit: int) -> bytes:
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as short:
        return short.partial


async def drain(response: "aiohttp.ClientResponse") -> None:
    """Wait a moment for the end of the body, without which the connection cannot be reused."""
    if not response.content.is_eof():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await response.content.wait_eof()


async def events(
    response: "aiohttp.ClientResponse", limit: int
) -> AsyncGenerator[list[bytes], None]:
    """Yield the data of server-sent events, as many at a time as have arrived."""
    splitter = _EventSplitter(limit)
    async for data in response.content.iter_any():
        yield splitter.feed(data)
    yield splitter.feed(b"\n\n")  # the last event may lack its blank line


class _EventSplitter:
    """Splits server-sent events out of bytes, and skips comments and other fields."""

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
        complete, fields = [], self._data
        for line in lines:
            if line[:5] == b"data:":
                fields.append(line[5:].strip())
            elif fields and line in (b"", b"\r"):
                complete.append(b"\n".join(fields))
                fields.clear()
        unfinished = len(self._partial) + sum(map(len, fields))
        if max(unfinished, *map(len, complete), 0) > self._limit:
            raise ModelError(
                f"The model sent an event past the limit of {self._limit:,} bytes. "
                "Check the base URL, or raise max_event_bytes."
            )
        return [*filter(None, complete)]
