"""Recording a model's replies to a file, and replaying them offline."""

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
from qi_core._util.aio import describe_error, uninterrupted
from qi_core._util.text_and_json import Json, as_object, dump_line, loads
from qi_core.errors import ConfigError, ModelError
from qi_core.models._assembler import Assembler
from qi_core.models._fallback import FallbackModel
from qi_core.testing import _recording_format
from qi_core.testing._scripted import word_chunks

_TRAITS = (
    "provider",
    "name",
    "context_window",
    "max_tokens",
    "reasoning",
    "vision",
    "pdf",
    "price",
)


class _ModelTraits:
    """The attributes that a runtime reads from a model, copied from a real one or a recording."""

    provider: str
    name: str
    context_window: int | None

    def _set_traits(self, traits: Json) -> None:
        vars(self).update({name: traits.get(name) for name in _TRAITS})


class RecordingModel(_ModelTraits):
    """A `Model` that forwards requests to another, and writes each request and reply to a file.

    The first request replaces the file. The model's `secrets`, and the keys in variables named like
    `*_KEY`, `*_TOKEN` or `*_SECRET`, are masked wherever they occur. `placeholders` names text that
    will have another value in a replay, such as `{"cwd": tmp_path}`.
    """

    def __init__(
        self,
        model: Model,
        file: str | os.PathLike[str],
        *,
        placeholders: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        if not hasattr(model, "stream"):
            raise ConfigError("Give RecordingModel a Model, such as AnthropicMessages(name).")
        if isinstance(model, FallbackModel):
            raise ConfigError(
                "A recording holds one model's replies, so RecordingModel cannot take a "
                "FallbackModel. Record each member to a file of its own: "
                "FallbackModel(RecordingModel(a, 'a.jsonl'), RecordingModel(b, 'b.jsonl'))."
            )
        self._set_traits({name: getattr(model, name, None) for name in _TRAITS})
        self._model = model
        self._file = Path(file)
        self._placeholders = _recording_format.Placeholders(placeholders)
        self._previous_request: Json = {}
        self._write_lock = threading.Lock()

    @property
    def secrets(self) -> list[str]:
        """The keys of the model that is being recorded."""
        return [*getattr(self._model, "secrets", ())]

    async def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Yield the other model's chunks, and record the exchange however it ends."""
        request_json = _recording_format.request_as_json(request)
        assembler = Assembler(splits_tags=False)
        usage = None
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
            # Record the assembled reply, since a key or a path can be split across two chunks.
            exchange = {
                "request": request_json,
                **_reply_as_json(assembler),
                "usage": usage,
                **outcome,
            }
            await uninterrupted(asyncio.to_thread(self._write, exchange))

    async def aclose(self) -> None:
        """Close the model that is being recorded."""
        if aclose := getattr(self._model, "aclose", None):
            await aclose()

    def _write(self, exchange: Json) -> None:
        exchange = self._placeholders.hide(exchange, self.secrets)
        with self._write_lock:
            compressed = _recording_format.compress(exchange["request"], self._previous_request)
            lines = [{**exchange, "request": compressed}]
            if not self._previous_request:
                traits = {name: getattr(self, name) for name in _TRAITS}
                price = traits["price"] and attrs.asdict(traits["price"])
                lines.insert(0, {**_recording_format.FORMAT, **traits, "price": price})
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with open(self._file, "ab" if self._previous_request else "wb") as file:
                    file.writelines(map(dump_line, lines))
            except OSError as error:
                problem = f"Cannot record to {self._file}: {error.strerror}. Check the path."
                raise ConfigError(problem) from None
            self._previous_request = exchange["request"]


def _reply_as_json(assembler: Assembler) -> Json:
    """Return a reply's finish reason, and a single delta that assembles to the same reply."""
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
    """One recorded request, with the chunks and any error that it was answered with."""

    number: int
    request: Json
    chunks: list[Json]
    error: ModelError | None


class ReplayModel(_ModelTraits):
    """A `Model` that answers from the file of a `RecordingModel`, with no key and no network.

    A request gets the first unused reply that was recorded for the same messages, tools, thinking
    level and `model_options`. If there is none, the model raises `ModelError` with a diff.
    `ignore` lists regular expressions for text that may differ. The date and the ids of calls may
    always differ.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        *,
        placeholders: Mapping[str, str | os.PathLike[str]] | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self._file = file
        self._placeholders = _recording_format.Placeholders(placeholders)
        patterns = [ignore] if isinstance(ignore, str) else ignore
        try:
            self._ignore = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ConfigError(f"ignore= has a bad regular expression: {error}. Fix it.") from None
        try:
            self._unused = list(self._parse(Path(file).read_bytes()))
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}. Record it first.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{file} is not a recording ({describe_error(error)}). Record it."
            ) from None

    @property
    def unused(self) -> int:
        """The number of recorded replies not yet requested. It is 0 after a complete replay."""
        return len(self._unused)

    async def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Yield the reply that was recorded for this request, then raise any recorded error."""
        exchange = self._take_match(request)
        for chunk in exchange.chunks:
            await asyncio.sleep(0)
            yield chunk
        if exchange.error:
            raise exchange.error

    def _take_match(self, request: Request) -> _Exchange:
        """Remove and return the first unused exchange that matches, or raise `ModelError`."""
        current = self._placeholders.hide(_recording_format.request_as_json(request))
        current_lines = _recording_format.request_as_lines(current, self._ignore)
        mismatches = []
        # The match need not be the next exchange, since a side request, such as one for a title,
        # races with the turn's steps.
        for exchange in self._unused:
            recorded = exchange.request
            # In recordings of the first release, a title or a summary may have no thinking level.
            is_side_request = current["thinking"] == "off" and current["tools"] == []
            if is_side_request and recorded["thinking"] is None:
                recorded = {**recorded, "thinking": "off"}
            recorded_lines = _recording_format.request_as_lines(recorded, self._ignore)
            if len(recorded_lines) == len(current_lines) and all(
                map(_recording_format.lines_match, recorded_lines, current_lines)
            ):
                self._unused.remove(exchange)
                return exchange
            distance = len(set(recorded_lines) ^ set(current_lines))
            mismatches.append((distance, exchange.number, recorded_lines))
        if not mismatches:
            raise ModelError(f"Every reply in {self._file} has been used. Record the run again.")
        _, number, nearest = min(mismatches)
        diff = _recording_format.format_diff(nearest, current_lines)
        raise ModelError(
            f"The request differs from number {number} in {self._file}, which is the nearest. "
            f"If the change is intended, record the run again.\n{diff}"
        )

    def _parse(self, data: bytes) -> Iterator[_Exchange]:
        lines = data.decode("utf-8-sig").encode().splitlines()
        header, *exchanges = (loads(line) for line in lines if line.strip())
        if not _recording_format.FORMAT.items() <= header.items():
            raise ValueError("its first line names another format")
        self._set_traits({**header, "price": header["price"] and Price(**header["price"])})
        request: Json = {}
        for number, stored in enumerate(exchanges, 1):
            request = _recording_format.expand(stored["request"], request)
            delta = self._placeholders.fill(stored["reply"])
            end = {
                "choices": [{"finish_reason": stored["finish_reason"]}],
                "usage": stored["usage"],
            }
            error = _restore_error(as_object(stored.get("error")))
            yield _Exchange(number, request, [*word_chunks(delta), end], error)


def _restore_error(stored: Json) -> ModelError | None:
    """Return the error that was recorded for an exchange, if there was one."""
    if not stored:
        return None
    kind = getattr(errors, stored["type"], ModelError)
    error: ModelError = kind(stored["message"], retry_after=0)  # a test need not wait
    kept = stored.keys() & {"status", "retryable", "window", "refused"}
    vars(error).update({name: stored[name] for name in kept})
    return error
