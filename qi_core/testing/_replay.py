"""Recording what a model says, and saying it again offline."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from qi_core import errors
from qi_core._messages import Price, Request
from qi_core._protocols import Model
from qi_core._util.aio import describe, uninterrupted
from qi_core._util.json import Json, as_object, dump_line, loads
from qi_core.errors import ConfigError, ModelError
from qi_core.models._assembler import Assembler
from qi_core.testing import _recording
from qi_core.testing._scripted import word_chunks

StrPath = str | os.PathLike[str]

_TRAITS = ("provider", "name", "context_window", "max_tokens", "reasoning", "vision", "price")


class _Described:
    """What a runtime asks a model about itself."""

    provider: str
    name: str
    context_window: int | None

    def _adopt(self, traits: Json) -> None:
        vars(self).update({name: traits.get(name) for name in _TRAITS})


class RecordingModel(_Described):
    """A `Model` that passes requests on to another, and writes each with its reply to a file.

    The first request replaces the file. The model's `secrets`, and the keys in variables named like
    `*_KEY`, `*_TOKEN` or `*_SECRET`, are taken out wherever they occur. `placeholders` names text
    that a replay will have another value for, such as `{"cwd": tmp_path}`.
    """

    def __init__(
        self, model: Model, file: StrPath, *, placeholders: Mapping[str, StrPath] | None = None
    ) -> None:
        if not hasattr(model, "stream"):
            raise ConfigError("Give RecordingModel a Model, such as AnthropicMessages(name).")
        self._adopt({name: getattr(model, name, None) for name in _TRAITS})
        self._model = model
        self._file = Path(file)
        self._placeholders = _recording.Placeholders(placeholders)
        self._last: Json = {}
        self._writing = threading.Lock()

    @property
    def secrets(self) -> list[str]:
        """The keys of the model that is being recorded."""
        return [*getattr(self._model, "secrets", ())]

    async def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Yield the other model's chunks, and record the exchange however it ends."""
        asked, assembler, usage = _recording.as_json(request), Assembler(splits_tags=False), None
        outcome: Json = {}
        try:
            async with aclosing(self._model.stream(request)) as chunks:
                async for chunk in chunks:
                    assembler.add(chunk)
                    usage = chunk.get("usage") or usage
                    yield chunk
        except ModelError as error:
            outcome["error"] = {"type": type(error).__name__, "message": str(error), **vars(error)}
            raise
        finally:
            # The reply whole, since a key or a path can lie across two chunks.
            exchange = {"request": asked, **_said(assembler), "usage": usage, **outcome}
            await uninterrupted(asyncio.to_thread(self._write, exchange))

    async def aclose(self) -> None:
        """Close the model that is being recorded."""
        if aclose := getattr(self._model, "aclose", None):
            await aclose()

    def _write(self, exchange: Json) -> None:
        exchange = self._placeholders.hide(exchange, self.secrets)
        with self._writing:
            lines = [{**exchange, "request": _recording.shrink(exchange["request"], self._last)}]
            if not self._last:
                traits = {name: getattr(self, name) for name in _TRAITS}
                price = traits["price"] and attrs.asdict(traits["price"])
                lines.insert(0, {**_recording.FORMAT, **traits, "price": price})
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with open(self._file, "ab" if self._last else "wb") as file:
                    file.writelines(map(dump_line, lines))
            except OSError as error:
                problem = f"Cannot record to {self._file}: {error.strerror}. Check the path."
                raise ConfigError(problem) from None
            self._last = exchange["request"]


def _said(assembler: Assembler) -> Json:
    """Return a reply as one delta, from which it would be assembled again."""
    reply = assembler.reply()
    calls = [
        {
            "index": index,
            **call.replay,
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for index, call in enumerate(reply.calls)
    ]
    delta = {reply.thinking_field: reply.thinking, **reply.signed, "content": reply.text}
    delta = {key: value for key, value in {**delta, "tool_calls": calls}.items() if value}
    return {"reply": delta, "finish_reason": reply.finish_reason}


class _Exchange(NamedTuple):
    number: int
    request: Json
    chunks: list[Json]
    error: ModelError | None


class ReplayModel(_Described):
    """A `Model` that answers from the file of a `RecordingModel`, with no key and no network.

    A request gets the first unused reply that was recorded for the same messages, tools and
    thinking level. If there is none, it raises `ModelError` with the difference. `ignore` has
    regular expressions for text that may differ; the date and the ids of calls always may.
    """

    def __init__(
        self,
        file: StrPath,
        *,
        placeholders: Mapping[str, StrPath] | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self._file = file
        self._placeholders = _recording.Placeholders(placeholders)
        try:
            self._ignore = [*map(re.compile, [ignore] if isinstance(ignore, str) else ignore)]
        except re.error as error:
            raise ConfigError(f"ignore= has a bad regular expression: {error}. Fix it.") from None
        try:
            self._unused = list(self._read(Path(file).read_bytes()))
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}. Record it first.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"{file} is no recording ({describe(error)}). Record it.") from None

    @property
    def unused(self) -> int:
        """How many recorded replies have not been asked for. A whole replay leaves none."""
        return len(self._unused)

    async def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Yield the reply that was recorded for this request, and then raise any failure of it."""
        exchange = self._take(request)
        for chunk in exchange.chunks:
            await asyncio.sleep(0)
            yield chunk
        if exchange.error:
            raise exchange.error

    def _take(self, request: Request) -> _Exchange:
        asked = self._placeholders.hide(_recording.as_json(request))
        now = _recording.as_lines(asked, self._ignore)
        others = []
        # Not simply the next: a request beside the turn, as for a title, races with its steps.
        for exchange in self._unused:
            recorded = exchange.request
            # In recordings of the first release, a title or a summary may have no level.
            if (recorded["thinking"], asked["thinking"], asked["tools"]) == (None, "off", []):
                recorded = {**recorded, "thinking": "off"}
            then = _recording.as_lines(recorded, self._ignore)
            if len(then) == len(now) and all(map(_recording.same_line, then, now)):
                self._unused.remove(exchange)
                return exchange
            others.append((len({*then} ^ {*now}), exchange.number, then))
        if not others:
            raise ModelError(f"Every reply in {self._file} has been used. Record the run again.")
        _, number, nearest = min(others)
        raise ModelError(
            f"The request differs from number {number} in {self._file}, which is the nearest. "
            f"If that is meant, record the run again.\n{_recording.difference(nearest, now)}"
        )

    def _read(self, data: bytes) -> Iterator[_Exchange]:
        lines = data.decode("utf-8-sig").encode().splitlines()
        header, *exchanges = (loads(line) for line in lines if line.strip())
        if not _recording.FORMAT.items() <= header.items():
            raise ValueError("its first line names another format")
        self._adopt({**header, "price": header["price"] and Price(**header["price"])})
        request: Json = {}
        for number, stored in enumerate(exchanges, 1):
            request = _recording.expand(stored["request"], request)
            delta = self._placeholders.fill(stored["reply"])
            end = {
                "choices": [{"finish_reason": stored["finish_reason"]}],
                "usage": stored["usage"],
            }
            error = _error(as_object(stored.get("error")))
            yield _Exchange(number, request, [*word_chunks(delta), end], error)


def _error(stored: Json) -> ModelError | None:
    if not stored:
        return None
    kind = getattr(errors, stored["type"], ModelError)
    error: ModelError = kind(stored["message"], retry_after=0)  # a test need not wait
    kept = stored.keys() & {"status", "retryable", "window", "refused"}
    vars(error).update({name: stored[name] for name in kept})
    return error
