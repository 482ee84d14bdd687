"""Fake models with a context window, which count tokens their own way and refuse long requests."""

import json
import math
from itertools import takewhile

from qi_core.errors import ContextOverflow
from qi_core.testing import Reply, ScriptedModel
from support import assert_valid
from support.provider import chunk, openai, piece, refusal, says


def tokens(messages, tools=()):
    """Count four ASCII characters as a token, and any other character as one and a half."""
    text = json.dumps([tools, messages], ensure_ascii=False)
    plain = len(text.encode("ascii", "ignore"))
    return math.ceil(plain / 4 + (len(text) - plain) * 1.5)


def is_summary(messages):
    return messages[-1]["content"].startswith("<transcript>")


def methods(session):
    """Return the steps of compaction that a session's branch records."""
    names = {"qi_core.offload": "offload", "qi_core.clear": "clear", "compaction": "summary"}
    return [names[entry.type] for entry in session.branch() if entry.type in names]


class Windowed(ScriptedModel):
    """A model that follows its script for a conversation's steps, and also answers for summaries.

    `summary` is a step, or a function of the request. With `told=False`, the runtime is not given
    the size of the window. With `counts=False`, the model reports no usage.
    """

    def __init__(self, *script, window=8000, told=True, counts=True, summary="NOTES", **options):
        def step(request):
            size = tokens(request.messages, request.tools)
            assert_valid(request.messages)
            if size + (request.max_tokens or 0) > window:
                self.refused += 1
                return ContextOverflow("Too long.", status=400)
            summarising = is_summary(request.messages)
            (self.summaries if summarising else self.steps).append(request)
            given = summary if summarising else script[len(self.steps) - 1]
            given = given(request) if callable(given) else given
            if not counts or isinstance(given, Exception | Reply):
                return given
            usage = {"prompt_tokens": size, "completion_tokens": 10}
            return (
                Reply(given, usage=usage)
                if isinstance(given, str)
                else Reply(calls=[given], usage=usage)
            )

        self.steps, self.summaries, self.refused = [], [], 0
        super().__init__(*[step] * 5000, context_window=window if told else None, **options)


class Worker:
    """A `Provider.answer` that fetches numbered parts, choosing the next from the request alone."""

    def __init__(self, steps, window):
        self.steps, self.window, self.refused, self.last = steps, window, [], []

    def __call__(self, body):
        messages, tools = body["messages"], body.get("tools", ())
        size = tokens(messages, tools)
        try:
            assert_valid(messages)
            assert size + body.get("max_tokens", 0) <= self.window
        except AssertionError as error:
            self.refused.append(error)
            return refusal(400, f"The maximum context length is {self.window} tokens.")
        pairs = zip([tools, *messages], self.last, strict=False)
        same = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
        details = {"cached_tokens": tokens(messages[: same - 1], tools) if same else 0}
        self.last = [tools, *messages]
        usage = {"prompt_tokens": size, "completion_tokens": 20, "prompt_tokens_details": details}
        if is_summary(messages):
            return says("Parts are being fetched in order. " * 20, usage=usage)
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        number = json.loads(calls[-1]["function"]["arguments"])["number"] + 1 if calls else 1
        if number > self.steps:
            return says("All fetched.", usage=usage)
        call = piece("fetch", json.dumps({"number": number}), index=0, id=f"call_{number}")
        return openai(chunk(content="Next."), call, finish="tool_calls", usage=usage)
