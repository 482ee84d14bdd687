"""The base class of the direct transports, which reach a provider over HTTP without litellm.

`Transport` is for a protocol in which a JSON POST is answered by server-sent events. For any other
protocol, and in a plugin, implement `Model` instead, and provide it with the `qi_models` hook.

A transport only translates. A request arrives in the shape of OpenAI's chat API, and the reply
leaves as chunks in that shape. HTTP is in `_http.py`, retries and deadlines are in `sender.py`,
and the chunks are put together in `_assembler.py`.

To add a transport, with `_gemini.py` as an example and the helpers in `_chat_format.py`:

1. In `_services.py`, describe the provider's address and environment variables as a `Service`, and
   add it to `SERVICES`.
2. In a new module, subclass `Transport`. Set `_service`, and implement `_make_reader` and
   `_build_request`, which must pass its body through `with_all_options`. If the protocol has
   constrained output, implement `_output_fields` too.
3. In the same module, subclass `StreamReader` to turn the provider's events into chunks. A reply
   counts as broken off unless a chunk has a finish reason, so end with one such as
   `{"choices": [{"finish_reason": "stop"}], "usage": chat_usage(...)}`. Put each of the provider's
   finish reasons in `_REASON_SYNONYMS` or `_FAILURE_REASONS` in `_assembler.py`. After a reason
   that is in neither, text is accepted as complete, and a reply with tool calls fails.
4. If the provider needs parts of a reply back, such as signatures, store them as a layout (see
   `_chat_format.py`), and add the layout's field to `LAYOUT_FIELDS` in `qi_core/_messages.py`.
5. In `_routing.py`, add the class to `TRANSPORTS`, under the name that `api` has in models.json,
   and add the provider to `DEFAULT_APIS`.
6. Export the class from `__init__.py`, and describe it in docs/models.md.
7. Give tests/support/strict_providers.py a server that enforces the provider's rules, and add a
   model to the parameters in tests/support/transports.py.
"""

import asyncio
import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

from qi_core._messages import Price, Request
from qi_core._util import MB
from qi_core._util.text_and_json import Json, as_object, as_objects, loads
from qi_core.errors import ModelError
from qi_core.models._catalog import COMPATIBLE_SUFFIX, CatalogInfo, catalog_info
from qi_core.models._constraints import FormatFallback, constrains_beside_tools
from qi_core.models._failures import error_message, implied_status
from qi_core.models._http import ApiKey, Credentials, Server, drain, is_unsent, read_events
from qi_core.models._options import with_limit, with_options
from qi_core.models._services import Service

if TYPE_CHECKING:
    import os
    import ssl

_WINDOW_FIELDS = (
    "max_input_tokens",
    "inputTokenLimit",
    "context_length",
    "context_window",
    "max_model_len",
)
"""The fields in which servers give a model's context window, in their lists of models."""


class StreamReader(ABC):
    """Translates the events of one reply into chunks in the shape of OpenAI's chat API."""

    finished = False
    """Whether the protocol's last event has arrived."""

    @abstractmethod
    def read(self, event: Json) -> Json | None:
        """Return the chunk for an event.

        Any chunk, even an empty one, resets the idle timeout. Return None for an event that shows
        no progress, such as a ping.
        """

    def end(self) -> Json | None:
        """Return a last chunk, if there is one, now that the stream has ended."""
        return None

    def error_in(self, event: Json) -> object:
        """Return the error that an event reports, if it reports one."""
        return event.get("error")


class Transport(ABC):
    """A model that is reached directly over HTTP. The module's docstring says how to add one."""

    _service: ClassVar[Service]
    _key_header: ClassVar[tuple[str, str]] = ("authorization", "Bearer ")
    """The name of the header that carries the key, and the text before the key."""
    _default_headers: ClassVar[Mapping[str, str]] = {}
    _limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    """The names under which `options` may give an output limit."""
    _models_path: ClassVar[str] = "/models"
    """The path at which the server lists its models."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        context_window: int | None = None,
        price: Price | None = None,
        provider: str | None = None,
        reasoning: bool | None = None,
        vision: bool | None = None,
        pdf: bool | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        proxy: str | None = None,
        verify: "bool | str | os.PathLike[str] | ssl.SSLContext" = True,
        max_event_bytes: int = 16 * MB,
    ) -> None:
        service = self._service
        headers = dict(headers or {})
        if base_url is None:
            base_url, api_key, headers = service.from_environment(name, api_key, headers)
        elif not service.is_official(base_url):
            provider = provider or service.name + COMPATIBLE_SUFFIX
        self.name = name
        self.provider = provider or service.name
        self.context_window = context_window
        self.price = price
        self.reasoning = reasoning
        self.vision = vision
        self.pdf = pdf
        self._options = dict(options or {})
        limits = [self._options.pop(field, None) for field in self._limit_fields]
        self.max_tokens: int | None = next(filter(None, limits), None)
        self._max_event_bytes = max_event_bytes
        self._server = Server(
            f"{self.provider}/{name}",
            service.api_root(base_url),
            credentials=Credentials(api_key, self.provider),
            key_header=self._key_header,
            headers={**self._default_headers, **headers},
            proxy=proxy,
            verify=verify,
        )
        self.host = self._server.host
        self._catalog: CatalogInfo | None = None
        self._uses_workaround = False
        self._format_fallback = FormatFallback()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._server.label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the model's idle connections now. Otherwise they close with the event loop."""
        await self._server.aclose()

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request, and yield chunks in OpenAI's shape. Raises `ModelError`.

        This method does not retry, and sets no deadline for the reply. A `Runtime` adds both.
        """
        is_unsent.set(True)
        self._catalog = self._catalog or await load_catalog_info(
            self.provider, self.name, self.reasoning
        )
        request = with_limit(request, self.max_tokens)
        fields: Json = {}
        body: Json = {}
        if request.output_schema:
            _, body = self._build_request(request, self._catalog, self._uses_workaround)
            if "tools" not in body or constrains_beside_tools(self.provider, self.host):
                fields = self._output_fields(request.output_schema, body, self._catalog)
        send = functools.partial(self._send, request, self._catalog)
        async with aclosing(self._format_fallback.stream(send, fields, "tools" in body)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _send(
        self, request: Request, catalog: CatalogInfo, output_fields: Json
    ) -> AsyncGenerator[Json, None]:
        """Send the request, and send it again with the protocol's workaround if that applies."""
        workaround = self._uses_workaround
        while True:
            path, body = self._build_request(request, catalog, workaround)
            body = with_options(body, output_fields)
            reader = self._make_reader(body)
            has_answered = False
            try:
                async with (
                    self._server.request(path, body) as response,
                    aclosing(read_events(response, self._max_event_bytes)) as batches,
                ):
                    async for batch in batches:
                        for data in batch:
                            chunk = self._read_event(data, reader, has_answered)
                            if chunk is not None:
                                has_answered = True
                                yield chunk
                        if reader.finished:
                            await drain(response)
                            break
            except _MidStreamError as reported:
                # The sender ignores a broken connection after a good finish reason. An error that
                # the provider reports must count even then, so it replaces the finish reason.
                yield {"choices": [{"finish_reason": "error"}]}
                raise reported.error from None
            except ModelError as error:
                if has_answered or workaround or not self._workaround_applies(error, body):
                    raise
                workaround = True
            else:
                # Later requests keep the workaround only if it has proved to help.
                self._uses_workaround |= workaround
                if last_chunk := reader.end():
                    yield last_chunk
                return

    def _read_event(self, data: bytes, reader: StreamReader, has_answered: bool) -> Json | None:
        """Return the chunk for one event's data, or raise the error that the event reports."""
        if reader.finished or data == b"[DONE]":
            reader.finished = True
            return None
        try:
            event = loads(data)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            raise self._server.make_error(
                None, f"its stream holds {data[:2000]!r}, which is not an event"
            )
        if reported := reader.error_in(event):
            error = self._server.make_error(implied_status(reported), error_message(reported))
            raise _MidStreamError(error) if has_answered else error
        return reader.read(event)

    @abstractmethod
    def _build_request(
        self, request: Request, catalog: CatalogInfo, workaround: bool
    ) -> tuple[str, Json]:
        """Return the path to post to, and the body.

        Each protocol may have one feature that some of its servers refuse. If `workaround` is
        true, build the body without that feature.
        """

    @abstractmethod
    def _make_reader(self, body: Json) -> StreamReader:
        """Return a new reader for the reply to a request with this body."""

    def _output_fields(self, schema: Mapping[str, Any], body: Json, catalog: CatalogInfo) -> Json:
        """Return the fields that make the provider enforce a schema, or none if it cannot.

        A format that the host's options have put in the body must stay as it is.
        """
        return {}

    def _workaround_applies(self, error: ModelError, body: Json) -> bool:
        """Return whether the server refused the body for the feature that the workaround avoids."""
        return False

    @property
    def secrets(self) -> list[str]:
        """The keys that the model sends, so that recordings and `masking()` can hide them."""
        return self._server.secrets


class _MidStreamError(Exception):
    """Carries an error that the provider sent after its reply had begun."""

    def __init__(self, error: ModelError) -> None:
        self.error = error


async def load_catalog_info(provider: str, name: str, reasoning: bool | None) -> CatalogInfo:
    """Look up a model in a thread. `reasoning` overrides the catalog, unless it is None."""
    catalog = await asyncio.to_thread(catalog_info, provider, name)
    return catalog if reasoning is None else attrs.evolve(catalog, reasons=reasoning)


async def list_models(transport: Transport) -> dict[str, int | None]:
    """Return the id of each model on a transport's server, with its context window if listed."""
    body = await transport._server.get(transport._models_path)
    if isinstance(body, dict):
        body = body.get("data", body.get("models"))
    if not isinstance(body, list):
        raise ModelError("The server's answer is not a list of models. Check the base URL.")
    windows: dict[str, int | None] = {}
    for row in as_objects(body):
        name = row.get("id", row.get("name"))
        if isinstance(name, str) and name.isprintable():
            windows[name.removeprefix("models/")] = _listed_window(row)
    return windows


def _listed_window(row: Json) -> int | None:
    sizes = [row.get(field) for field in _WINDOW_FIELDS]
    sizes.append(as_object(row.get("meta")).get("n_ctx"))  # llama.cpp puts it here.
    return next((size for size in sizes if type(size) is int and size > 0), None)
