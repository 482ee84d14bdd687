"""A run's `model_options` on the wire of each protocol."""

import pytest
from support.provider import says
from support.strict_providers import CHAT, CLAUDE, GEMINI, GPT, KEY
from support.transports import agent

from qi_core.errors import ConfigError, ModelError
from qi_core.models import LiteLLM
from qi_core.testing import RecordingModel, ReplayModel, ScriptedModel

pytestmark = pytest.mark.usefixtures("closes_litellm")

HAIKU = "claude-haiku-4-5"
SAMPLING = {"temperature": 0, "top_p": 0.5}
PENALTIES = {"presence_penalty": 0.1, "frequency_penalty": 0.2}


async def body_for(makers, model, options, **arguments):
    async with agent(model) as runtime:
        await runtime.run("Hi", model_options=options, **arguments)
    assert not makers.refused
    return makers.provider.last.body


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            HAIKU,
            {**SAMPLING, "top_k": 5, "stop": "END", "service_tier": "auto"},
            {**SAMPLING, "top_k": 5, "stop_sequences": ["END"], "service_tier": "auto"},
        ),
        (
            GPT,
            {"verbosity": "low", "reasoning_effort": "high", "user": "u"},
            {"text": {"verbosity": "low"}, "reasoning": {"effort": "high", "summary": "auto"}},
        ),
        ("gpt-4.1", SAMPLING, SAMPLING),
        (
            CHAT,
            {**SAMPLING, **PENALTIES, "seed": 1, "stop_sequences": ["a"], "logit_bias": {7: -1}},
            {**SAMPLING, **PENALTIES, "seed": 1, "stop": ["a"], "logit_bias": {"7": -1}},
        ),
    ],
)
async def test_common_options_go_under_the_protocols_own_names(makers, name, options, expected):
    body = await body_for(makers, makers.model(name), options)
    assert {key: body[key] for key in expected} == expected


async def test_gemini_gets_common_options_in_its_generation_config(makers):
    options = {**SAMPLING, **PENALTIES, "top_k": 5, "seed": 1, "stop": "END", "max_tokens": 70}
    model = makers.model(GEMINI, options={"generationConfig": {"temperature": 1, "topK": 9}})
    config = (await body_for(makers, model, options))["generationConfig"]
    assert config == {
        "temperature": 0,
        "topP": 0.5,
        "topK": 5,
        "seed": 1,
        "presencePenalty": 0.1,
        "frequencyPenalty": 0.2,
        "stopSequences": ["END"],
        "maxOutputTokens": 70,
        "thinkingConfig": {"includeThoughts": True},
    }


@pytest.mark.parametrize("limit", [50, 20_000])
@pytest.mark.parametrize(
    ("name", "field"), [(CLAUDE, "max_tokens"), (GPT, "max_output_tokens"), (CHAT, "max_tokens")]
)
async def test_a_runs_output_limit_replaces_the_models_own(makers, name, field, limit):
    model = makers.model(name, options={"max_tokens": 1000})
    body = await body_for(makers, model, {"max_completion_tokens": limit})
    assert body[field] == limit


@pytest.mark.parametrize("name", [CLAUDE, GPT, GEMINI, CHAT])
async def test_none_removes_the_models_own_output_limit(makers, name):
    limited = makers.model(name, options={"max_tokens": 100})
    body = await body_for(makers, limited, {"max_tokens": None})
    unlimited = await body_for(makers, makers.model(name), {})
    assert body | {"prompt_cache_key": ""} == unlimited | {"prompt_cache_key": ""}


async def test_geminis_fields_are_sent_once_however_they_are_spelt(makers):
    own = {"generation_config": {"max_output_tokens": 9, "top_k": 3, "top_p": 1}}
    options = {"generation_config": {"temperature": 0.5, "top_k": None}, "top_p": 0.5}
    model = makers.model(GEMINI, options=own, reasoning=False)
    body = await body_for(makers, model, {**options, "max_tokens": 70})
    assert "generation_config" not in body
    assert body["generationConfig"] == {"maxOutputTokens": 70, "temperature": 0.5, "topP": 0.5}
    body = await body_for(makers, model, {})
    assert body["generationConfig"] == {"maxOutputTokens": 9, "topK": 3, "topP": 1}


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize(("level", "wanted"), [("high", "disabled"), ("off", "enabled")])
async def test_deepseeks_thinking_option_wins_over_the_level(makers, is_direct, level, wanted):
    makers.lenient = True
    name, url = "deepseek-reasoner", makers.provider.url
    model = (
        makers.model(name) if is_direct else LiteLLM(f"deepseek/{name}", api_base=url, api_key=KEY)
    )
    body = await body_for(makers, model, {"thinking": {"type": wanted}}, thinking=level)
    assert (body["thinking"], "reasoning_effort" in body) == ({"type": wanted}, wanted == "enabled")


async def test_a_thinking_budget_in_the_options_wins(makers):
    makers.lenient = True
    model = makers.model(CHAT, reasoning=True, thinking_budget_field="budget")
    async with agent(model, thinking_budgets={"high": 5000}) as runtime:
        await runtime.run("Hi", thinking="high", model_options={"budget": 7})
    assert makers.provider.last.body["budget"] == 7


async def test_a_reply_that_a_runs_limit_cuts_off_is_not_paid_for_twice(makers):
    makers.provider.will(says("Once upon", finish="length"))
    async with agent(makers.model(CHAT, context_window=200_000)) as runtime:
        result = await runtime.run("Hi", model_options={"max_tokens": 2})
    assert (result.status, len(makers.provider.requests)) == ("limit", 1)


async def test_a_runs_options_win_for_that_run_alone_and_none_removes_one(makers):
    model = makers.model(CHAT, options={"temperature": 1, "top_p": 0.9, "seed": 3})
    body = await body_for(makers, model, {"temperature": 0, "top_p": None})
    assert (body["temperature"], "top_p" in body, body["seed"]) == (0, False, 3)
    body = await body_for(makers, model, {})
    assert (body["temperature"], body["top_p"]) == (1, 0.9)


async def test_an_option_that_the_provider_refuses_fails_the_run_and_not_the_session(makers):
    async with agent(makers.model(CLAUDE)) as runtime:
        session = await runtime.sessions.new()
        with pytest.raises(ModelError, match="temperature"):
            await runtime.run("Hi", session=session, model_options={"temperature": 0})
        makers.refused.clear()
        assert (await runtime.run("Hi", session=session)).text == "ok"


@pytest.mark.parametrize(
    "options",
    [
        "hot",
        {"temperature": float("nan")},
        {"seed": object()},
        {"max_tokens": "9"},
        {"messages": []},
        {"system_instruction": "x"},
        {"tools": []},
        {"model": "other"},
        {"stream": False},
        {"generationConfig": {"candidateCount": 2}},
        {"extra_body": {"model": "other"}},
        {"api_key": "hunter2-hunter2"},
        {"extra_headers": {"x": "hunter2-hunter2"}},
        {"api_base": "hunter2-hunter2"},
        {"data_sources": [{"parameters": {"endpoint": "hunter2-hunter2"}}]},
        {"user": "sk-hunter2hunter2hunter2hunter2"},
    ],
)
async def test_options_that_cannot_be_taken_are_refused_without_their_values(options):
    model = ScriptedModel("ok")
    async with agent(model) as runtime:
        with pytest.raises(ConfigError, match="model_options=") as raised:
            await runtime.run("Hi", model_options=options)
    assert "hunter2" not in str(raised.value)
    assert not model.requests


async def test_litellm_sends_a_runs_options_and_refuses_its_own_arguments(makers):
    url = makers.provider.url
    model = LiteLLM(f"openai/{CHAT}", api_base=url, api_key=KEY, temperature=1, max_tokens=10)
    body = await body_for(makers, model, {"temperature": 0, "stop": ["a"], "max_tokens": 99})
    assert (body["temperature"], body["stop"], body["max_tokens"]) == (0, ["a"], 99)
    for name in ("mock_response", "aws_profile_name", "num_retries", "metadata"):
        with pytest.raises(ConfigError, match=f"{name} in model_options= is an argument"):
            await body_for(makers, model, {name: "1"})


async def test_a_replay_compares_the_options(tmp_path):
    async def run(model, options):
        async with agent(model) as runtime:
            return [(await runtime.run("Hi", model_options=one)).text for one in options]

    file = tmp_path / "recording.jsonl"
    await run(RecordingModel(ScriptedModel("cold", "plain"), file), [{"temperature": 0}, {}])
    assert await run(ReplayModel(file), [{}, {"temperature": 0}]) == ["plain", "cold"]
    with pytest.raises(ModelError, match="temperature"):
        await run(ReplayModel(file), [{"temperature": 1}])
