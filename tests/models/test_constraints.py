"""`output=` and `output_schema=` with the providers' constrained output."""

import asyncio
import datetime
import json
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from support.provider import anthropic, anthropic_text, refusal
from support.strict_providers import CHAT, CLAUDE, GEMINI, GPT, KEY, Say, Use, objects_in
from support.transports import agent, each_maker, read

from qi_core import Runtime
from qi_core.errors import ModelError
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.testing import ScriptedModel

pytestmark = pytest.mark.usefixtures("closes_litellm")

HAIKU = "claude-haiku-4-5"


class City(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=2, description="Its name")
    size: Literal["small", 1, None, True]


class Trip(pydantic.BaseModel):
    stops: list[City] = pydantic.Field(max_length=3)
    home: City = pydantic.Field(description="Where it starts")
    days: int | None = pydantic.Field(ge=1)
    at: datetime.datetime


class Defaults(pydantic.BaseModel):
    title: str
    count: int = 3


class Scores(pydantic.BaseModel):
    scores: dict[str, int]


class Tree(pydantic.BaseModel):
    children: list["Tree"]


class Loose(pydantic.BaseModel):
    value: Any
    pair: tuple[int, str]


Wide = pydantic.create_model("Wide", **{f"f{number}": (int, 0) for number in range(25)})
OSLO = {"name": "Oslo", "size": True}
TRIP = {"stops": [OSLO], "home": OSLO, "days": None, "at": "2026-01-02T03:04:05"}
OPEN = {"type": "object", "properties": {"a": {"type": ["integer", "null"]}}, "required": ["a"]}


def enforced(body):
    """Return the schema that a request of any protocol has the provider enforce, if any."""
    for part in objects_in({key: body[key] for key in body if key != "tools"}):
        for key in ("schema", "responseJsonSchema", "response_json_schema"):
            if key in part and part.get("strict") is not False:
                return part[key]
    return None


def at_its_maker(makers, name, **arguments):
    """Return a model on loopback that takes its server for the maker's own."""
    model = makers.model(name, **arguments)
    hosts = {"claude": "api.anthropic.com", "gpt": "api.openai.com"}
    model.host = hosts.get(name.partition("-")[0], "generativelanguage.googleapis.com")
    return model


def constrained(makers):
    return [bool(enforced(request.body)) for request in makers.provider.requests if request.body]


@each_maker
@pytest.mark.parametrize(
    ("kind", "answer", "enforced_by"),
    [
        (Trip, TRIP, [CLAUDE, GPT, GEMINI]),
        (Defaults, {"title": "x"}, [CLAUDE, GEMINI]),
        (Scores, {"scores": {"a": 1}}, [GEMINI]),
        (Tree, {"children": [{"children": []}]}, [GPT]),
        (Wide, {"f3": 1}, [GEMINI]),
        (list[City], [OSLO], [GEMINI]),
        (Loose, {"value": [1], "pair": [1, "a"]}, []),
        (int, 4, []),
        (OPEN, {"a": 1, "more": 2}, [GEMINI]),
        ({**OPEN, "additionalProperties": False}, {"a": None}, [CLAUDE, GPT, GEMINI]),
    ],
)
async def test_a_grammar_is_used_only_where_it_allows_the_same_answer(
    makers, name, kind, answer, enforced_by
):
    makers.will([Use("read", {})], [Say(json.dumps(answer))])
    is_schema = isinstance(kind, dict)
    async with agent(at_its_maker(makers, name)) as runtime:
        result = await runtime.run("Go", **{"output_schema" if is_schema else "output": kind})
    expected = answer if is_schema else pydantic.TypeAdapter(kind).validate_python(answer)
    assert (result.output, makers.refused) == (expected, [])
    assert constrained(makers) == [name in enforced_by] * 2
    if schema := enforced(makers.provider.last.body):
        jsonschema.validate(answer, schema)


@pytest.mark.parametrize(
    ("name", "tools", "expected"),
    [
        ("gpt-5.4", [read], False),
        ("gpt-5.4", [], True),
        ("gpt-4o", [], True),
        ("gpt-4o", [read], False),
        ("deepseek-chat", [read], False),
        (CHAT, [], False),
    ],
)
async def test_a_compatible_server_gets_no_grammar_that_could_stop_a_call(
    makers, name, tools, expected
):
    makers.will([Say(json.dumps(OSLO))])
    model = ChatCompletions(name, base_url=makers.provider.url)
    async with agent(model, tools) as runtime:
        assert (await runtime.run("Go", output=City)).output == City(**OSLO)
    assert (constrained(makers), makers.refused) == ([expected], [])


@pytest.mark.parametrize("tools", [[], [read]])
async def test_an_older_gemini_is_constrained_only_without_tools(makers, tools):
    makers.will([Say(json.dumps(OSLO))])
    async with agent(at_its_maker(makers, "gemini-2.5-flash"), tools) as runtime:
        await runtime.run("Go", output=City)
    assert constrained(makers) == [not tools]


async def test_bounds_are_still_checked_and_asked_for_again(makers):
    makers.will([Say('{"name": "O", "size": 1}')], [Say(json.dumps(OSLO))])
    async with agent(at_its_maker(makers, CLAUDE)) as runtime:
        result = await runtime.run("Go", output=City, thinking="high")
    assert result.output.name == "Oslo"
    assert makers.provider.last.body["output_config"].keys() == {"effort", "format"}


def through_litellm(makers, name):
    route = {HAIKU: "anthropic", GEMINI: "gemini"}.get(name, "openai")
    return LiteLLM(f"{route}/{name}", api_base=makers.provider.url, api_key=KEY)


@pytest.mark.parametrize("name", [HAIKU, GEMINI, "gpt-5"])
@pytest.mark.parametrize("way", ["direct", "litellm", "variable", "litellm and variable"])
async def test_a_makers_name_at_another_address_keeps_its_tools(makers, monkeypatch, name, way):
    makers.lenient = True
    makers.will([Use("read", {})], [Say(json.dumps(OSLO))])
    route = {HAIKU: "anthropic", GEMINI: "gemini"}.get(name, "openai")
    monkeypatch.setenv(f"{route.upper()}_API_BASE", makers.provider.url)
    monkeypatch.setenv(f"{route.upper()}_API_KEY", KEY)
    model = {
        "direct": makers.model(name),
        "litellm": through_litellm(makers, name),
        "variable": f"{route}/{name}",
        "litellm and variable": LiteLLM(f"{route}/{name}"),
    }[way]
    async with agent(model) as runtime:
        assert (await runtime.run("Go", output=City)).output == City(**OSLO)
    assert constrained(makers) == [False, False]


@pytest.mark.parametrize(
    ("host", "name", "expected"),
    [
        ("shop.openai.azure.com", "gpt-4o", True),
        ("shop.westus.cloudapp.azure.com", "gpt-4o", False),
        ("notopenrouter.ai", "gpt-4o", False),
        ("openrouter.ai", "deepseek-chat", False),
    ],
)
async def test_only_a_known_host_and_maker_are_constrained_with_tools(makers, host, name, expected):
    makers.will([Say(json.dumps(OSLO))])
    model = ChatCompletions(name, base_url=makers.provider.url)
    model.host = host
    async with agent(model) as runtime:
        await runtime.run("Go", output=City)
    assert constrained(makers) == [expected]


async def test_litellm_constrains_with_tools_at_a_known_provider(makers):
    makers.will([Say(json.dumps(OSLO))])
    model = LiteLLM("openai/gpt-4o", provider="azure", api_base=makers.provider.url, api_key=KEY)
    async with agent(model) as runtime:
        await runtime.run("Go", output=City)
    assert constrained(makers) == [True]


@pytest.mark.parametrize("name", [HAIKU, GEMINI, "gpt-5"])
@pytest.mark.parametrize("is_direct", [True, False])
async def test_a_relay_that_refuses_the_field_costs_one_request(makers, name, is_direct):
    answer = makers.provider.answer
    makers.provider.answer = lambda body: refusal(400, "Nope.") if enforced(body) else answer(body)
    makers.lenient = not is_direct
    makers.will([Say("{}")], [Say(json.dumps(OSLO))], [Say(json.dumps(OSLO))])
    options = {"reasoning": False} if name == "gpt-5" else {}
    model = makers.model(name, **options) if is_direct else through_litellm(makers, name)
    async with agent(model, ()) as runtime:
        for _ in range(2):
            assert (await runtime.run("Go", output=City)).output == City(**OSLO)
    assert constrained(makers) == [True, False, False, False]


async def test_a_refusal_for_another_reason_does_not_turn_the_grammar_off(makers):
    makers.provider.will(refusal(400, "Not today."), refusal(400, "Not today."))
    makers.will([Say(json.dumps(OSLO))])
    async with agent(at_its_maker(makers, GPT)) as runtime:
        with pytest.raises(ModelError, match="Not today"):
            await runtime.run("Go", output=City)
        await runtime.run("Go", output=City)
    assert constrained(makers) == [True, False, True]


async def test_a_reply_that_claude_could_not_constrain_is_retried_without_the_grammar(makers):
    makers.provider.will(anthropic(anthropic_text("{"), stop="schema_enforcement_failed"))
    makers.will([Say(json.dumps(OSLO))])
    async with agent(at_its_maker(makers, CLAUDE)) as runtime:
        assert (await runtime.run("Go", output=City)).output == City(**OSLO)
    assert constrained(makers) == [True, False]


async def test_litellm_never_replaces_the_schema_with_a_forced_tool(makers):
    makers.lenient = True
    makers.will([Say(json.dumps(OSLO))])
    name, url = "anthropic/claude-3-haiku-20240307", makers.provider.url
    model = LiteLLM(name, provider="bedrock", api_base=url, api_key=KEY)
    async with agent(model) as runtime:
        await runtime.run("Go", output=City)
    body = makers.provider.last.body
    assert ([tool["name"] for tool in body["tools"]], body.get("tool_choice")) == (["read"], None)


async def test_the_hosts_own_format_stays(makers):
    makers.will([Say(json.dumps(OSLO))])
    text = {"format": {"type": "json_object"}}
    async with agent(at_its_maker(makers, GPT, options={"text": text})) as runtime:
        await runtime.run("Go", output=City)
    assert makers.provider.last.body["text"] == text


async def test_only_the_turns_own_steps_have_the_schema():
    pinged = asyncio.Event()

    def ping(request):
        pinged.set()
        return "OK"

    model = ScriptedModel(json.dumps(OSLO), ping, *["Notes."] * 50)
    async with Runtime(model=model, keepalive=0.01) as runtime:
        result = await runtime.run("Go " * 500, output=City)
        await pinged.wait()
        await runtime.run("More", session=result.session)
        await runtime.compact(result.session)
    step, *others = model.requests
    assert step.output_schema["additionalProperties"] is False
    assert {request.output_schema for request in others} == {None}
