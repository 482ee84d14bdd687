"""A message that the host sends during a run is stored or handed back, and never lost."""

import asyncio
import random

import pytest
from support import assert_valid, contents, said

from qi_core import Budget, Limits, Runtime, Stop, events, hookimpl, tool
from qi_core.errors import InvalidInput, LimitExceeded, ModelError
from qi_core.testing import Call, Reply, ScriptedModel

work = tool(lambda: "worked", name="work")


async def play(script, act, **options):
    """Call `act` with the run while the model's first reply is streaming."""
    acted, model = [], ScriptedModel(*script)
    async with Runtime(model=model, tools=[work], **options).stream("go") as run:
        async for event in run:
            if isinstance(event, events.TextDelta) and not acted:
                acted.append(act(run))
        return await run.result(), model.requests


LONG = "word " * 50


async def test_a_steer_lands_after_the_results_of_the_step():
    script = [Reply(LONG, calls=[Call("work"), Call("work")]), "ok"]
    result, requests = await play(script, lambda run: (run.steer("left"), run.steer("right")))
    assert_valid(requests[1].messages)
    assert contents(requests[1].messages)[2:] == ["worked", "worked", "left", "right"]
    assert (result.usage.turns, result.unsent) == (1, ())


async def test_a_steer_during_the_answer_makes_the_turn_continue():
    result, _ = await play([LONG, "second"], lambda run: run.steer("more"))
    assert said(result.session) == ["go", LONG, "more", "second"]
    assert (result.text, result.usage.steps) == ("second", 2)


async def test_a_withdrawn_message_is_never_sent():
    seen = []

    def steer_and_withdraw(run):
        run.steer("left")
        run.follow_up("later")
        seen.extend([run.queued, [prompt.text for prompt in run.withdraw()], run.queued])
        seen.append(run)

    result, _ = await play([LONG], steer_and_withdraw)
    *queues, run = seen
    assert queues == [("left", "later"), ["left", "later"], ()]
    assert (said(result.session), result.unsent, run.accepts_input) == (["go", LONG], (), False)


async def test_follow_ups_are_turns_with_budgets_of_their_own():
    model = ScriptedModel(Call("work"), "a1", Call("work"), "a2", "a3")
    async with Runtime(model=model, tools=[work]).stream("q1", budget=Budget(steps=2)) as run:
        run.follow_up("q2")
        run.follow_up("q3")
        ends = [event.text async for event in run if isinstance(event, events.TurnEnd)]
        result = await run.result()
    assert ends == ["a1", "a2", "a3"]
    assert said(run.session) == ["q1", "a1", "q2", "a2", "q3", "a3"]
    assert (result.text, result.usage.turns, result.usage.steps) == ("a3", 3, 5)


async def test_an_abort_hands_back_the_queue():
    def act(run):
        run.follow_up("later")
        run.steer("now")
        assert run.abort() == ("later", "now")
        with pytest.raises(InvalidInput, match="run is over"):
            run.steer("too late")

    result, _ = await play([LONG], act)
    assert (result.status, result.unsent) == ("aborted", ("later", "now"))
    assert len(said(result.session)) == 2


async def test_a_pause_and_a_failure_hand_back_the_queue():
    async def fail(request):
        await queued.wait()
        return ModelError("down")

    waits, queued = tool(lambda: "", name="waits", approval=True), asyncio.Event()
    runtime = Runtime(model=ScriptedModel(Call("waits"), fail), tools=[waits])
    async with runtime.stream("go") as run:
        run.follow_up("later")
        assert (await run.result()).unsent == ("later",)
    async with runtime.stream("go") as run:
        run.follow_up("later")
        queued.set()
        with pytest.raises(ModelError):
            await run.result()
    assert run.abort() == ("later",)


async def test_a_steer_is_checked_as_a_prompt_is():
    class Filter:
        @hookimpl
        def qi_input(self, prompt):
            return Stop("No secrets.") if "secret" in prompt else prompt.upper()

    def act(run):
        with pytest.raises(InvalidInput):
            run.steer(" ")
        with pytest.raises(LimitExceeded):
            run.follow_up("x" * 101)
        run.steer("a secret")
        run.steer("fine")

    options = {"extensions": [Filter()], "limits": Limits(prompt_bytes=100)}
    result, _ = await play([LONG, "ok"], act, **options)
    assert (said(result.session), result.notices) == (["GO", LONG, "FINE", "ok"], ("No secrets.",))


@pytest.mark.parametrize("seed", range(40))
async def test_each_message_is_stored_or_unsent_whenever_it_comes(seed):
    rng, sent = random.Random(seed), []
    model = ScriptedModel(*(rng.choice([Call("work"), "a b c"]) for _ in range(30)), *["a"] * 9)
    async with Runtime(model=model, tools=[work]).stream("go") as run:
        for number in range(8):
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            try:
                rng.choice([run.steer, run.follow_up])(f"m{number}")
            except InvalidInput:
                break
            sent.append(f"m{number}")
        if seed % 2:
            run.abort()
        result = await run.result()
    stored = [text for text in said(run.session) if text.startswith("m")]
    assert sorted([*stored, *result.unsent]) == sent
    assert seed % 2 or not result.unsent
    for request in model.requests:
        assert_valid(request.messages)
