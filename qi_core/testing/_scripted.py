"""A model that says what a test tells it to."""

import asyncio
import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from qi_core._messages import Price, Request
from qi_core._util.json import Json, as_text
from qi_core.errors import ModelError


@attrs.frozen
class Call:
    """A call to a tool. Arguments given as a string are sent as they are, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = attrs.Factory(dict)


@attrs.frozen
class Reply:
    """A reply in full. `usage` has OpenAI's keys, such as `prompt_tokens`."""

    text: str = ""
    calls: Sequence[Call] = attrs.field(default=(), kw_only=True)
    thinking: str = attrs.field(default="", kw_only=True)
    usage: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    finish_reason: str | None = attrs.field(default=None, kw_only=True)
    """By default "tool_calls" if there are calls, else "stop"."""


Step = str | Call | Reply | Exception


class ScriptedModel:
    """A `Model` that answers each request with the next step of a script.

    A step is text, a `Call`, a `Reply`, an exception to raise, or a function (plain or async)
    from the `Request` to one of those. Text is streamed a word at a time. A request past the
    end of the script raises `ModelError`. `requests` holds what the model was asked.
    """

    def __init__(
        self,
        *script: Step | Callable[[Request], Step | Awaitable[Step]],
        name: str = "scripted",
        provider: str = "test",
        context_window: int | None = None,
        price: Price | None = None,
        vision: bool = False,
    ) -> None:
        self.name = name
        self.provider = provider
        self.context_window = context_window
        self.price = price
        self.vision = vision
        self.requests: list[Request] = []
        self._script = script

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        """Add the request to `requests`, and yield the next step as chunks, or raise it."""
        self.requests.append(request)
        if len(self.requests) > len(self._script):
            raise ModelError(
                f"The script ran out: it has {len(self._script)} steps, and this is request "
                f"{len(self.requests)}. Add a step."
            )
        given = self._script[len(self.requests) - 1]
        step = given(request) if callable(given) else given
        for chunk in _chunks(_as_reply(await step if inspect.isawaitable(step) else step)):
            await asyncio.sleep(0)  # as on a network, others get to run between two chunks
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
    """Cut the delta of a whole reply into chunks: its texts by word, and its lists by item."""
    for field, value in delta.items():
        is_text = isinstance(value, str)
        pieces = re.findall(r"\S+\s*|\s+", value) if is_text else [[it] for it in value]
        yield from ({"choices": [{"delta": {field: piece}}]} for piece in pieces)


def _chunks(reply: Reply) -> Iterator[Json]:
    calls = []
    for index, call in enumerate(reply.calls):
        given = call.arguments
        arguments = given if isinstance(given, str) else as_text(dict(given))
        calls.append({"index": index, "function": {"name": call.name, "arguments": arguments}})
    delta = {"reasoning_content": reply.thinking, "content": reply.text, "tool_calls": calls}
    yield from word_chunks(delta)
    reason = reply.finish_reason or ("tool_calls" if reply.calls else "stop")
    yield {"choices": [{"finish_reason": reason}], "usage": dict(reply.usage or {})}
