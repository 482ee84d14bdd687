"""`ScriptedModel`, which gives the replies that a test has written for it."""

import asyncio
import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from qi_core._messages import Price, Request
from qi_core._util.text_and_json import Json, as_text
from qi_core.errors import ModelError

_PIECES = 4
"""The most pieces in which a call's arguments are streamed."""
_MIN_PIECE_CHARS = 16


@attrs.frozen
class Call:
    """A scripted call to a tool. Arguments given as a string are sent unchanged, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = attrs.Factory(dict)


@attrs.frozen
class Reply:
    """A scripted reply, part by part. `usage` has OpenAI's keys, such as `prompt_tokens`."""

    text: str = ""
    calls: Sequence[Call] = attrs.field(default=(), kw_only=True)
    thinking: str = attrs.field(default="", kw_only=True)
    usage: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    finish_reason: str | None = attrs.field(default=None, kw_only=True)
    """By default "tool_calls" if there are calls, else "stop"."""


ScriptStep = str | Call | Reply | Exception
"""One step of a `ScriptedModel`'s script: text, a tool call, a reply, or an error to raise."""


class ScriptedModel:
    """A `Model` that answers each request with the next step of a script.

    A step is text, a `Call`, a `Reply`, an exception to raise, or a function (plain or async)
    from the `Request` to one of those. Text is streamed a word at a time, and a call's arguments in
    a few pieces. A request past the end of the script raises `ModelError`. `requests` lists the
    requests received so far.
    """

    def __init__(
        self,
        *script: ScriptStep | Callable[[Request], ScriptStep | Awaitable[ScriptStep]],
        name: str = "scripted",
        provider: str = "test",
        context_window: int | None = None,
        price: Price | None = None,
        vision: bool = False,
        pdf: bool = False,
    ) -> None:
        self.name = name
        self.provider = provider
        self.context_window = context_window
        self.price = price
        self.vision = vision
        self.pdf = pdf
        self.requests: list[Request] = []
        self._script = script

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Add the request to `requests`, and yield the next step as chunks or raise its error."""
        self.requests.append(request)
        if len(self.requests) > len(self._script):
            raise ModelError(
                f"The script ran out: it has {len(self._script)} steps, and this is request "
                f"{len(self.requests)}. Add a step."
            )
        scripted = self._script[len(self.requests) - 1]
        step = scripted(request) if callable(scripted) else scripted
        if inspect.isawaitable(step):
            step = await step
        for chunk in _chunks(_as_reply(step)):
            await asyncio.sleep(0)  # as on a network, other tasks get to run between two chunks
            yield chunk


def _as_reply(step: object) -> Reply:
    match step:
        case Reply():
            return step
        case str():
            return Reply(step)
        case Call():
            return Reply(calls=[step])
        case Exception():
            raise step
    raise ModelError(f"{step!r} is not a step. Give each str, Call or Reply as its own argument.")


def word_chunks(delta: Json) -> Iterator[Json]:
    """Split the delta of a whole reply into chunks: its texts by word, and its lists by item."""
    for field, value in delta.items():
        if isinstance(value, str):
            pieces = re.findall(r"\S+\s*|\s+", value)
        else:
            pieces = [[item] for item in value]
        for piece in pieces:
            yield {"choices": [{"delta": {field: piece}}]}


def _chunks(reply: Reply) -> Iterator[Json]:
    calls = []
    for index, call in enumerate(reply.calls):
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = as_text(dict(arguments))
        size = max(_MIN_PIECE_CHARS, len(arguments) // _PIECES + 1)
        calls.append(
            {"index": index, "function": {"name": call.name, "arguments": arguments[:size]}}
        )
        for start in range(size, len(arguments), size):
            calls.append(
                {"index": index, "function": {"arguments": arguments[start : start + size]}}
            )
    delta = {"reasoning_content": reply.thinking, "content": reply.text, "tool_calls": calls}
    yield from word_chunks(delta)
    reason = reply.finish_reason or ("tool_calls" if reply.calls else "stop")
    yield {"choices": [{"finish_reason": reason}], "usage": dict(reply.usage or {})}
