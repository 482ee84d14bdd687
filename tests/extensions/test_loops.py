"""The loop detectors."""

from itertools import count

import pytest

from qi_core import Runtime, tool
from qi_core.errors import ModelError
from qi_core.extensions import loop_guard
from qi_core.testing import Call, ScriptedModel


def look(what):
    return Call("look", {"what": what})


def runtime(*script):
    ticks = count()
    tools = [
        tool(lambda what: "the same", name="look"),
        tool(lambda start="": f"{start}line {next(ticks)}", name="poll"),
    ]
    model = ScriptedModel(*script, "done")
    return Runtime(model=model, tools=tools, extensions=[loop_guard()]), model


def warned(model):
    return [
        n
        for n, request in enumerate(model.requests)
        if "will end the turn" in request.messages[-1]["content"]
    ]


@pytest.mark.parametrize(
    ("calls", "ran", "warnings", "says"),
    [
        ([look(1)] * 50, 8, [5], "The same look call"),
        ([look(1), look(2)] * 50, 8, [5], "taken turns"),
        ([look(1), look(2), look(3)] * 50, 30, [], "nothing new"),
        ([Call("nothing", {"try": n}) for n in range(50)], 10, [], "nothing new"),
    ],
)
async def test_a_loop_is_warned_of_and_then_stopped(calls, ran, warnings, says):
    agent, model = runtime(*calls)
    result = await agent.run("go")
    assert (result.status, result.usage.tools, warned(model)) == ("blocked", ran, warnings)
    assert says in result.notices[-1]


@pytest.mark.parametrize(
    "calls",
    [
        [Call("poll")] * 40,
        [Call("poll", {"start": "x" * 9000})] * 12,
        [look("sleep"), Call("poll")] * 40,
        [call for n in range(40) for call in (look(f"edit {n}"), look("test"))],
    ],
    ids=["polling", "long output", "polling with sleeps", "edit and test"],
)
async def test_progress_is_no_loop(calls):
    agent, model = runtime(*calls)
    result = await agent.run("go")
    assert (result.status, result.notices, warned(model)) == ("completed", (), [])


async def test_counts_survive_a_resume_and_reset_at_a_new_prompt():
    agent, _ = runtime(*[look(1)] * 6, ModelError("Down."), *[look(1)] * 9)
    session = await agent.sessions.new()
    with pytest.raises(ModelError):
        await agent.run("go", session=session)
    assert (await agent.resume(session)).usage.tools == 8
    result = await agent.run("again", session=session)
    assert (result.status, result.usage.tools) == ("completed", 7)
