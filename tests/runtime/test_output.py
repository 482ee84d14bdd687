"""`output=` gives a validated value, or an error. mypy checks its type in the examples."""

import dataclasses
import datetime
import threading
from typing import Literal

import pydantic
import pytest
from support import contents, next_messages

from qi_core import Budget, Limits, Runtime, tool
from qi_core.errors import ConfigError, NoOutput
from qi_core.testing import Call, ScriptedModel


class Review(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1, le=5)


@dataclasses.dataclass
class Trip:
    day: datetime.date


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Review, '{"stars": 4}', Review(stars=4)),
        (Review, 'Here:\r\n```json\r\n{"stars": 4}\r\n```\r\nDone.', Review(stars=4)),
        (Review, '<think>{"stars": 1}?</think>\n{"stars": 4}', Review(stars=4)),
        (Review | None, "null", None),
        (Trip, '{"day": "2026-01-02"}', Trip(datetime.date(2026, 1, 2))),
        (list[str], '["```", "</think>"]', ["```", "</think>"]),
        (Literal["yes", "no"], '"no"', "no"),
        (Literal["yes", "no"], "no", "no"),
        (str, 'He said "1".', 'He said "1".'),
    ],
)
async def test_an_answer_is_parsed_as_each_kind_of_output_type(kind, answer, value):
    assert (await Runtime(model=ScriptedModel(answer)).run("go", output=kind)).output == value


async def test_output_schema_validates_the_answer_in_place_of_a_type():
    runtime = Runtime(model=ScriptedModel("[0, 1]", "[0]"))
    assert (await runtime.run("go", output_schema={"type": "array", "maxItems": 1})).output == [0]
    for bad in ({"type": "what"}, {"score": "int"}, Review):
        with pytest.raises(ConfigError, match="output_schema="):
            await runtime.run("go", output_schema=bad)


async def test_an_interrupted_answer_is_asked_for_whole():
    runtime = Runtime(model=(model := ScriptedModel("[1, " * 99, "[1]")))
    async with runtime.stream("go", output=list[int]) as run:
        while (await anext(run)).kind != "text_delta":
            continue
    assert (await runtime.resume(run.session)).output == [1]
    assert "again, whole" in model.requests[1].messages[-1]["content"]


async def test_an_invalid_answer_is_explained_to_the_model_which_may_use_tools():
    model = ScriptedModel('{"stars": 9}', Call("look"), '{"stars": 5}')
    runtime = Runtime(model=model, tools=[tool(lambda: "", name="look")])
    result = await runtime.run("go", output=Review)
    assert (result.output.stars, result.usage.turns, result.usage.tools) == (5, 1, 1)
    assert '"maximum":5' in str(contents(model.requests[0].messages))
    assert "less than or equal to 5" in model.requests[1].messages[-1]["content"]


@pytest.mark.parametrize("answer", ["Sure!", "", "NaN", "```\n1\n```\n```\n2\n```", "[" * 100_000])
async def test_tries_for_a_valid_answer_are_bounded(answer):
    model = ScriptedModel(answer, answer, "1")
    runtime = Runtime(model=model, limits=Limits(output_tries=2))
    session = await runtime.sessions.new()
    with pytest.raises(NoOutput, match="in 2 tries"):
        await runtime.run("go", session=session, output=float)
    with pytest.raises(NoOutput):
        await runtime.resume(session)
    assert len(model.requests) == 2
    await next_messages(session)


async def test_the_schema_outlives_a_pause_and_the_type_is_given_again():
    waits = tool(lambda: "", name="waits", approval=True)
    result = await Runtime(model=ScriptedModel(Call("waits")), tools=[waits]).run(
        "go", output=Review
    )
    with pytest.raises(NoOutput, match="ended as paused"):
        _ = result.output
    await (session := result.session).decide(session.pending[0].id, allow=True)
    later = Runtime(model=ScriptedModel('{"stars": 0}', '{"stars": 2}'), tools=[waits])
    assert (await later.resume(session)).output == {"stars": 2}
    assert (await later.resume(session, output=Review)).output == Review(stars=2)


async def test_a_retry_keeps_to_the_budget():
    runtime = Runtime(model=ScriptedModel("no"), budget=Budget(steps=1))
    assert (await runtime.run("go", output=int)).status == "limit"


async def test_the_next_turn_is_free_of_the_format_and_keeps_the_prefix():
    runtime = Runtime(model=(model := ScriptedModel("1", "Prose.")))
    session = (await runtime.run("go", output=int)).session
    result = await runtime.run("Explain.", session=session)
    assert (result.text, result.output) == ("Prose.", None)
    first, second = (request.messages for request in model.requests)
    assert [*second[: len(first)]] == [*first]
    assert "output format" in second[-2]["content"]


@pytest.mark.parametrize(
    "kind", [threading.Thread, Review(stars=1), "Review", 3, {"type": "array"}]
)
async def test_an_output_type_with_no_schema_is_refused_before_any_request(kind):
    with pytest.raises(ConfigError, match="output="):
        await Runtime(model=(model := ScriptedModel())).run("go", output=kind)
    assert model.requests == []
