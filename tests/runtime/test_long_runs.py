"""A turn of any length stays inside the window, and its requests depend on the log alone."""

import random
from itertools import pairwise

import pytest
from support import assert_valid, never, said
from support.windowed_provider import Windowed, Worker, is_summary, methods

from qi_core import Runtime, Sessions, hookimpl, tool
from qi_core.errors import InvalidInput, ModelError
from qi_core.extensions import coding, loop_guard
from qi_core.models import ChatCompletions, Price
from qi_core.stores import JsonlStore
from qi_core.testing import Call, Reply, ScriptedModel

pytestmark = pytest.mark.slow

PROMPT = "Fetch every part, and never skip one."


@tool(read_only=True)
async def fetch(number: int, size: int = 4096) -> str:
    return (f"part {number}: the quick brown fox jumps over the lazy dog\n" * size)[:size]


class Halt:
    """Records the turn's first request that is not for a summary, and ends the turn there."""

    @hookimpl
    def qi_request(self, request):
        if not is_summary(request.messages):
            self.request = request
            raise SystemError


class Record(list):
    @hookimpl
    def qi_request(self, request, ctx):
        if not is_summary(request.messages):
            self.append((request, len(ctx.session.entries)))


async def first_request(runtime, session):
    try:
        await runtime.resume(session)
    except Exception as error:
        if not isinstance(error.__cause__, SystemError):
            raise


@pytest.mark.timeout(900)
async def test_a_thousand_steps_fit_a_small_window_and_can_be_rebuilt(provider, folder, project):
    provider.answer = worker = Worker(steps=1000, window=24_000)
    price = Price(input=3, output=15, cache_read=0.3)
    model = ChatCompletions("m", base_url=provider.url, context_window=24_000, price=price)

    def runtime(*plugins, **options):
        plugins = [coding(), *plugins]
        return Runtime(model=model, tools=[fetch], extensions=plugins, cwd=project, **options)

    result = await runtime(sent := Record(), loop_guard(), store=JsonlStore(folder)).run(PROMPT)
    assert (result.status, result.usage.tools, worker.refused) == ("completed", 1000, [])
    assert all({"role": "user", "content": PROMPT} in request.messages for request, _ in sent)
    steps = methods(result.session)
    assert 0 < steps.count("summary") < 20 < steps.count("clear") < 150
    assert result.usage.llm_calls == len(provider.requests) == 1001 + steps.count("summary")
    assert result.usage.cache_read_tokens > 0.8 * result.usage.prompt_tokens
    assert 0 < result.usage.cost < result.usage.cache_saving

    # A new runtime must rebuild each request from the file, starting just after each tool result.
    stored = await Sessions(JsonlStore(folder)).open(result.session.id)
    results = [entry for entry in stored.entries if entry.type == "tool"]
    assert all(len(entry["result"]) == 4096 for entry in results)
    for entry, (expected, _) in zip(results, sent[1:], strict=True):
        stored.move_to(entry.id)
        await first_request(runtime(halt := Halt()), stored)
        assert halt.request == expected
    assert worker.refused == []


def random_script(rng):
    def step():
        sizes = [rng.choice([0, 40, 900, 3000, 9000, 30_000]) for _ in range(rng.randint(1, 3))]
        calls = [Call("fetch", {"number": rng.randrange(99), "size": size}) for size in sizes]
        calls += [Call("nothing"), Call("fetch", "{")][: rng.choice([0, 0, 0, 1, 2])]
        usage = rng.choice([None, {"prompt_tokens": 0}])
        thinking = rng.choice(["", "hm " * 50])
        return rng.choice(
            [calls[0], Reply("想 " * 99, calls=calls, thinking=thinking, usage=usage)]
        )

    turns = [[*(step() for _ in range(rng.randrange(8))), "answer " * 150] for _ in range(8)]
    return [reply for turn in turns for reply in turn]


@pytest.mark.parametrize("seed", range(12))
async def test_each_request_extends_the_last_until_something_is_compacted(seed, folder):
    rng = random.Random(seed)

    class Weather:
        @hookimpl
        def qi_context(self, ctx):
            return {"weather": f"cloud {ctx.session.usage().steps // 4}"}

    model = Windowed(*random_script(rng), window=rng.choice([6000, 12_000, 40_000]))
    sent, sessions = Record(), Sessions(JsonlStore(folder))
    session = await sessions.new()

    def runtime(plugin):
        return Runtime(
            model=model, tools=[fetch], instructions="Hi.", extensions=[Weather(), plugin]
        )

    going = runtime(sent)
    for turn in range(8):
        if rng.random() < 0.5:
            going, session = runtime(sent), await sessions.open(session.id)
        await going.run(f"question {turn} " * rng.randint(1, 60), session=session)
    assert model.refused == 0
    entries, reshaping = session.entries, ("qi_core.offload", "qi_core.clear", "compaction")
    for (before, start), (after, end) in pairwise(sent):
        assert_valid(after.messages)
        if not any(entry.type in reshaping for entry in entries[start:end]):
            assert after.messages[: len(before.messages)] == before.messages
            assert after.tools == before.tools
        assert "cloud" in str(after.messages)
    assert not any("cloud" in str(request.messages) for request in model.summaries)
    for (_, start), (expected, end) in pairwise(sent):
        # A fork must rebuild the same request, even from between two steps of a compaction.
        turn = [stored for stored in entries[start:end] if stored.get("role") == "user"]
        since = entries[
            [stored.id for stored in entries].index(turn[-1].id) if turn else start : end
        ]
        for entry in [stored for stored in since[:-1] if stored.type in reshaping] + [since[-1]]:
            await first_request(runtime(halt := Halt()), await sessions.fork(session, at=entry.id))
            assert halt.request == expected


async def test_resume_finishes_a_failed_turn_and_counts_all_of_it(store):
    used = {"prompt_tokens": 10, "completion_tokens": 1}
    step = Reply(calls=[Call("fetch", {"number": 1})], usage=used)
    model = ScriptedModel(step, ModelError("Down."), Reply("done", usage=used))
    runtime = Runtime(model=model, tools=[fetch], store=store)
    with pytest.raises(ModelError) as failure:
        await runtime.run("go")
    session = await runtime.sessions.open(failure.value.session_id)
    result = await runtime.resume(session)
    assert model.requests[2] == model.requests[1]
    assert (result.text, result.usage.steps, result.usage.tools) == ("done", 2, 1)
    qi_totals = [
        entry["usage"].get("total_tokens") for entry in session.entries if "usage" in entry
    ]
    assert sum(qi_totals) == session.usage().total_tokens == 22

    count, again = len(session.entries), await runtime.resume(session)
    assert (again.status, again.text, len(session.entries)) == ("completed", "done", count)


async def test_resume_after_half_an_answer_does_not_end_on_the_models_words():
    class Stalls(ScriptedModel):
        async def stream(self, request):
            if not self.requests:
                async for chunk in super().stream(request):
                    yield chunk
                return
            yield {"choices": [{"delta": {"content": "Half"}}]}
            await never()

    async with Runtime(model=Stalls(Call("fetch", {"number": 1})), tools=[fetch]).stream(
        "go"
    ) as run:
        async for event in run:
            if event.kind == "text_delta":
                run.abort()
    model = ScriptedModel("and the rest")
    await Runtime(model=model, tool_history=False).resume(run.session)
    assert [message["role"] for message in model.requests[0].messages][2:] == [
        "tool",
        "assistant",
        "user",
    ]
    assert said(run.session)[-1] == "and the rest"


async def test_resume_needs_a_turn():
    runtime = Runtime(model=ScriptedModel())
    with pytest.raises(InvalidInput, match="no turn to resume"):
        await runtime.resume(await runtime.sessions.new())
