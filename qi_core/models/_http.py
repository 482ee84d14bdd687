"""The HTTP layer of the direct transports: keys, connections and server-sent events."""

import asyncio
import errno
import os
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from urllib.parse import parse_qsl, unquote, urlsplit

from qi_core._util import MB
from qi_core._util.aio import call_host, describe_error
from qi_core._util.secrets import secrets_in
from qi_core._util.text_and_json import Json, dumps, loads
from qi_core.errors import ConfigError, ModelError
from qi_core.models._failures import check_key, classify_failure, error_message
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    import ssl

    import aiohttp

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]] | None
"""An API key, a function that returns one, or None.

The function may be async. It is called for each request, so that it can renew a token.
"""

is_unsent = ContextVar("is_unsent", default=False)
"""Whether the transport in this task knows that its request has not left yet, and so is free."""

_MAX_ERROR_BYTES = 64_000
_MAX_DOCUMENT_BYTES = 16 * MB


class Credentials:
    """An API key, or the function that supplies one for each request."""

    def __init__(self, key: ApiKey, provider: str) -> None:
        self._source = f"the settings of {provider}"
        self._key = key if callable(key) else check_key(key, self._source)
        # Earlier tokens must be masked too, since requests that used them may still be running.
        self.recent_keys = deque([key] if isinstance(key, str) else [], maxlen=32)

    async def key(self) -> str | None:
        """Return the key for the next request."""
        if not callable(self._key):
            return self._key
        key = await call_host(self._key)
        if not isinstance(key, str) or not key:
            raise ConfigError(f"The api_key function in {self._source} must return the key.")
        if key not in self.recent_keys:
            self.recent_keys.append(key)
        return check_key(key, self._source)


class Server:
    """An HTTP client for one model's server. The errors that it raises never contain a key.

    Args:
        model: The model's full name, for error messages.
        key_header: The name of the header that carries the key, and the text before the key.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        credentials: Credentials,
        key_header: tuple[str, str],
        headers: Mapping[str, str],
        proxy: str | None,
        verify: "bool | str | os.PathLike[str] | ssl.SSLContext",
    ) -> None:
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
        # The proxy is looked up once, because aiohttp's own lookup uses a thread for every request.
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
        """The keys and passwords in the credentials, the headers, the URL and the proxy's URL."""
        passwords = [self._url.password or "", urlsplit(self._proxy or "").password or ""]
        in_query = secrets_in(dict(parse_qsl(self._url.query)))
        keys = [*self._credentials.recent_keys, *secrets_in(self._headers), *in_query]
        return [secret for secret in (*keys, *passwords, *map(unquote, passwords)) if secret]

    def make_error(
        self, status: int | None, text: str, headers: Mapping[str, str] | None = None
    ) -> ModelError:
        """Return the error for a failure of this server, with its secrets masked."""
        secrets = [*self.secrets, self._url.query]  # The query may hold a key under any name.
        return classify_failure(self.label, status, text, secrets=secrets, headers=headers)

    async def aclose(self) -> None:
        await _release_client(self)

    async def get(self, path: str) -> Any:
        """Return the JSON at a path, or None if the answer is not JSON."""
        async with self.request(path) as response:
            data = await _read_up_to(response, _MAX_DOCUMENT_BYTES + 1)
        if len(data) > _MAX_DOCUMENT_BYTES:
            raise ModelError(
                f"{self.label} answered past the limit of {_MAX_DOCUMENT_BYTES:,} bytes."
            )
        with suppress(ValueError):
            return loads(data)
        return None

    @asynccontextmanager
    async def request(
        self, path: str, body: Json | None = None
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        """POST a body and expect a stream of events, or GET if there is no body."""
        import aiohttp

        is_unsent.set(True)
        headers = self._headers
        if key := await self._credentials.key():
            name, prefix = self._key_header
            headers = {name: prefix + key, **headers}
        client = await _acquire_client(self)
        try:
            async with client.request(
                "GET" if body is None else "POST",
                self._url_for(path),
                data=None if body is None else dumps(body),
                headers=headers,
                proxy=self._proxy,
                ssl=self._tls,
                allow_redirects=False,  # A redirect could carry the key to another host.
            ) as response:
                is_document = response.content_type.endswith(("/json", "/html"))
                if response.status != 200 or (body is not None and is_document):
                    raise await self._error_from_response(response)
                yield response
        # None of these is chained, because aiohttp's errors carry the request's headers.
        except aiohttp.ClientConnectorCertificateError as error:
            cause = self.make_error(None, describe_error(error.certificate_error))
            remedy = "Name your organisation's certificates in REQUESTS_CA_BUNDLE or verify=."
            raise ModelError(f"{cause} {remedy}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise ModelError(
                f"The proxy answered {error.status} when asked for {self.label}. "
                "Check its address and password, or add the host to NO_PROXY.",
                retryable=error.status >= 500,
            ) from None
        except ValueError as error:  # aiohttp refuses to send the URL or a header.
            raise ConfigError(str(self.make_error(None, describe_error(error)))) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise ModelError(
                    f"{self.label} cannot be reached: Too many open files. Raise this process's "
                    "limit (ulimit -n), or run fewer sessions at once."
                ) from None
            raise self.make_error(None, describe_error(error)) from None

    def _url_for(self, path: str) -> str:
        """Add a path to the base URL. Either of them may have a query."""
        url = self._url
        path, _, query = path.partition("?")
        query = "&".join(filter(None, (url.query, query)))
        return url._replace(path=url.path.rstrip("/") + path, query=query).geturl()

    async def _error_from_response(self, response: "aiohttp.ClientResponse") -> ModelError:
        data = await _read_up_to(response, _MAX_ERROR_BYTES)
        try:
            text = error_message(loads(data))
        except ValueError:
            text = data.decode(errors="replace")
        if response.status == 200:
            text = f"not a stream of events, but {text}"
        return self.make_error(response.status, text or response.reason or "", response.headers)


class _Pool(NamedTuple):
    """The HTTP connections of one event loop, shared by the models that run on that loop.

    A host rarely closes a model, and may use one model on several loops. So a pool closes when its
    last user does, or else with its loop: `asyncio.run` closes the generator in `holder`.
    """

    client: "aiohttp.ClientSession"
    holder: AsyncGenerator["aiohttp.ClientSession", None]
    users: weakref.WeakSet[Server]


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def _hold_client(
    loop: asyncio.AbstractEventLoop,
) -> AsyncGenerator["aiohttp.ClientSession", None]:
    """Yield a new client, and close it when this generator is closed."""
    import aiohttp

    async def note_sent(*details: object) -> None:
        is_unsent.set(False)

    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(note_sent)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),  # No cookie may pass from one tenant to the next.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        trace_configs=[trace],
    ) as client:
        try:
            yield client
        finally:
            _pools.pop(loop, None)


async def _acquire_client(user: Server) -> "aiohttp.ClientSession":
    """Return the running loop's client, and count `user` among its users."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        holder = _hold_client(loop)
        _pools[loop] = _Pool(await anext(holder), holder, weakref.WeakSet())
    pool = _pools[loop]
    pool.users.add(user)
    return pool.client


async def _release_client(user: Server) -> None:
    """Close the running loop's client, unless it has other users."""
    if pool := _pools.get(asyncio.get_running_loop()):
        pool.users.discard(user)
        if not pool.users:
            await pool.holder.aclose()


async def _read_up_to(response: "aiohttp.ClientResponse", limit: int) -> bytes:
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as error:
        return error.partial


async def drain(response: "aiohttp.ClientResponse") -> None:
    """Wait briefly for the end of the body, so that the connection can be reused."""
    if not response.content.is_eof():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await response.content.wait_eof()


async def read_events(
    response: "aiohttp.ClientResponse", limit: int
) -> AsyncGenerator[list[bytes], None]:
    """Yield the data of server-sent events, in batches of all that have arrived.

    Raises `ModelError` if an event is longer than `limit` bytes.
    """
    splitter = _EventSplitter(limit)
    async for data in response.content.iter_any():
        yield splitter.feed(data)
    yield splitter.feed(b"\n\n")  # The last event may lack its blank line.


class _EventSplitter:
    """Splits server-sent events out of bytes, and skips comments and other fields."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial_line = bytearray()
        self._data_lines: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Return the data of each event that these bytes complete."""
        *lines, rest = data.split(b"\n")
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += rest
        complete = []
        data_lines = self._data_lines
        for line in lines:
            if line[:5] == b"data:":
                data_lines.append(line[5:].strip())
            elif data_lines and line in (b"", b"\r"):
                complete.append(b"\n".join(data_lines))
                data_lines.clear()
        unfinished_bytes = len(self._partial_line) + sum(map(len, data_lines))
        if max(unfinished_bytes, *map(len, complete), 0) > self._limit:
            raise ModelError(
                f"The model sent an event past the limit of {self._limit:,} bytes. "
                "Check the base URL, or raise max_event_bytes."
            )
        return [event for event in complete if event]
