"""What the direct transports have in common. Each of them adds only a translation."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, ClassVar, Self

import attrs

from qi_core._messages import Price, Request
from qi_core._util import MB
from qi_core._util.json import Json, as_object, as_objects, loads
from qi_core.errors import ModelError
from qi_core.models._catalog import COMPATIBLE_SUFFIX, ModelFacts, model_facts
from qi_core.models._failures import explain, status_in
from qi_core.models._http import ApiKey, Credentials, Server, Verify, drain, events
from qi_core.models._services import Service

_WINDOW_FIELDS = (
    "max_input_tokens",
    "inputTokenLimit",
    "context_length",
    "context_window",
    "max_model_len",
)


class StreamReader(ABC):
    """Translates the events of one reply into chunks in the shape of OpenAI's chat API."""

    finished = False
    """Whether the protocol's last event has come."""

    @abstractmethod
    def read(self, event: Json) -> Json | None:
        """Return the chunk for an event, or None if the event is no sign of progress."""

    def end(self) -> Json | None:
        """Return a last chunk, if there is one, now that the stream has ended."""
        return None

    def error_in(self, event: Json) -> object:
        """Return the error that an event reports, if it reports one."""
        return event.get("error")


class Transport(ABC):
    """A model that is reached over HTTP, without litellm."""

    _service: ClassVar[Service]
    _key_header: ClassVar[tuple[str, str]] = ("authorization", "Bearer ")
    _usual_headers: ClassVar[Mapping[str, str]] = {}
    _limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    """The names under which `options` may give an output limit."""
    _models_path: ClassVar[str] = "/models"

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
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        proxy: str | None = None,
        verify: Verify = True,
        max_event_bytes: int = 16 * MB,
    ) -> None:
        service, headers = self._service, dict(headers or {})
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
        self._options = dict(options or {})
        limits = [self._options.pop(field, None) for field in self._limit_fields]
        self.max_tokens: int | None = next(filter(None, limits), None)
        self._max_event_bytes = max_event_bytes
        self._server = Server(
            f"{self.provider}/{name}",
            service.api_root(base_url),
            credentials=Credentials(api_key, self.provider),
            key_header=self._key_header,
            headers={**self._usual_headers, **headers},
            proxy=proxy,
            verify=verify,
        )
        self.host = self._server.host
        self._facts: ModelFacts | None = None
        self._needs_workaround = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._server.label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close idle connections now. Without this, they close with the event loop."""
        await self._server.aclose()

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Send the request, and yield chunks in OpenAI's shape. Raises `ModelError`.

        It has no retries and no deadline for the reply: a `Runtime` adds those.
        """
        self._facts = self._facts or await look_up(self.provider, self.name, self.reasoning)
        request, workaround = with_limit(request, self.max_tokens), self._needs_workaround
        while True:
            path, body = self._translate(request, self._facts, workaround)
            reader, has_answered = self._reader(body), False
            try:
                async with (
                    self._server.request(path, body) as response,
                    aclosing(events(response, self._max_event_bytes)) as batches,
                ):
                    async for batch in batches:
                        for data in batch:
                            chunk = self._read(data, reader, has_answered)
                            if chunk is not None:
                                has_answered = True
                                yield chunk
                        if reader.finished:
                            await drain(response)
                            break
            except _Reported as reported:
                # It counts even after a finish reason, which a broken connection does not.
                yield {"choices": [{"finish_reason": "error"}]}
                raise reported.error from None
            except ModelError as error:
                if has_answered or workaround or not self._calls_for_workaround(error, body):
                    raise
                workaround = True
            else:
                self._needs_workaround |= workaround  # only now is it known to help
                if last := reader.end():
                    yield last
                return

    def _read(self, data: bytes, reader: StreamReader, has_answered: bool) -> Json | None:
        if reader.finished or data == b"[DONE]":
            reader.finished = True
            return None
        try:
            event = loads(data)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            raise self._server.failure(None, f"its stream holds {data[:2000]!r}, which is no event")
        if reported := reader.error_in(event):
            error = self._server.failure(status_in(reported), explain(reported))
            raise _Reported(error) if has_answered else error
        return reader.read(event)

    @abstractmethod
    def _translate(self, request: Request, facts: ModelFacts, workaround: bool) -> tuple[str, Json]:
        """Return the path to post to, and the body.

        With `workaround`, the body does without the one thing that some of the protocol's servers
        are known to refuse.
        """

    @abstractmethod
    def _reader(self, body: Json) -> StreamReader:
        """Return the reader for the reply to a body."""

    def _calls_for_workaround(self, error: ModelError, body: Json) -> bool:
        """Return whether a body was refused for the thing that the workaround does without."""
        return False

    @property
    def secrets(self) -> list[str]:
        """The keys that the model sends, for recordings and `masking()` to hide."""
        return self._server.secrets


class _Reported(Exception):
    """Carries an error that the provider sent after its reply had begun."""

    def __init__(self, error: ModelError) -> None:
        self.error = error


async def look_up(provider: str, name: str, reasoning: bool | None) -> ModelFacts:
    """Return a model's facts, with the host's word on whether it thinks."""
    facts = await asyncio.to_thread(model_facts, provider, name)
    return facts if reasoning is None else attrs.evolve(facts, reasons=reasoning)


def with_limit(request: Request, limit: int | None) -> Request:
    """Return the request with an output limit that is at most the model's own."""
    if limit and not (request.max_tokens and request.max_tokens <= limit):
        return attrs.evolve(request, max_tokens=limit)
    return request


def with_options(body: Json, options: Mapping[str, Any]) -> Json:
    """Add the host's options to a body. They win, but objects merge and tools add up."""
    body = dict(body)
    for name, value in options.items():
        if name == "tools":
            value = [*body.get(name, ()), *value]
        elif isinstance(value, dict) and name != "thinking":
            value = {**as_object(body.get(name)), **value}
        body[name] = value
    if not body.get("tools"):
        body.pop("tools", None)
        body.pop("tool_choice", None)
    return body


async def list_models(transport: Transport) -> dict[str, int | None]:
    """Ask a transport's server for the id of each model, with its window if the server says."""
    body = await transport._server.get(transport._models_path)
    if isinstance(body, dict):
        body = body.get("data", body.get("models"))
    if not isinstance(body, list):
        raise ModelError("The server's answer is not a list of models. Check the base URL.")
    windows: dict[str, int | None] = {}
    for row in as_objects(body):
        if isinstance(name := row.get("id", row.get("name")), str) and name.isprintable():
            sizes = [*map(row.get, _WINDOW_FIELDS), as_object(row.get("meta")).get("n_ctx")]
            valid = (size for size in sizes if type(size) is int and size > 0)
            windows[name.removeprefix("models/")] = next(valid, None)
    return windows
