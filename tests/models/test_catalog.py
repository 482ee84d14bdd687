"""What is known about a model from its name, and which transport a name leads to."""

import json
from contextlib import nullcontext

import pytest
from support import png
from support.provider import Response, refusal, says
from support.strict_providers import CLAUDE, GEMINI, GPT, KEY

from qi_core import Attachment, Budget, Prompt, Runtime, load_runtime, run_subcommand
from qi_core.errors import ConfigError, ModelError
from qi_core.models import (
    AnthropicMessages,
    ChatCompletions,
    Gemini,
    LiteLLM,
    OpenAIResponses,
    Price,
)
from qi_core.models._catalog import RECENT_MODELS
from qi_core.models._tables import from_genai_prices

USAGE = {"prompt_tokens": 1000, "completion_tokens": 10}


def listing(body):
    return Response([json.dumps(body).encode()], headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    "name",
    [
        "openrouter/anthropic/claude-sonnet-4.6",
        "openrouter/z-ai/glm-5.4",
        "fireworks/accounts/fireworks/models/kimi-k3",
        "together/deepseek-ai/DeepSeek-V4.1-Flash-1214",
        "zhipu/glm-5.3",
        "relay/claude-opus-5-6",
        "bedrock/us.anthropic.claude-sonnet-5-6-v1:0",
    ],
)
async def test_hosted_models_have_a_window_a_price_and_thinking(provider, name):
    host, _, model = name.partition("/")
    provider.will(says("ok", usage=USAGE))
    runtime = Runtime(model=ChatCompletions(model, base_url=provider.url, provider=host))
    result, preview = await runtime.run("go"), await runtime.preview()
    assert (preview.window >= 200_000, preview.thinks) == (True, True)
    assert (result.usage.cost > 0, result.notices) == (True, ())


@pytest.mark.parametrize("name", RECENT_MODELS)
def test_our_own_rows_agree_with_genai_prices(name):
    window, price = RECENT_MODELS[name]
    assert from_genai_prices("anthropic", name) == (window, ((0, price),))


@pytest.mark.parametrize(
    "name", ["claude-sonnet-7", "claude-saga-9-1", "gpt-9.5-sol", "gemini-9-zinc"]
)
async def test_a_newer_model_gets_thinking_images_and_one_notice_of_what_is_unknown(
    provider, makers, name
):
    provider.answer = lambda body: refusal(401, "Stop here.")
    runtime = Runtime(model=makers.model(name), thinking="medium")
    notices = []
    for _ in range(2):
        with pytest.raises(ModelError, match="Stop here"):
            await collect(runtime, Prompt("See.", attachments=[Attachment("a", png(4))]), notices)
    sent = json.dumps(provider.last.body).lower()
    assert ('"medium"' in sent, "ivbor" in sent) == (True, True)
    [notice] = notices
    assert "its context window, its price. Set contextWindow, cost for" in notice


async def collect(runtime, prompt, notices):
    async with runtime.stream(prompt) as run:
        async for event in run:
            notices += [event.text] if event.kind == "notice" else []


async def test_a_later_runtime_does_not_repeat_the_notice(makers):
    first = await Runtime(model=makers.model("small")).run("go")
    second = await Runtime(model=makers.model("small")).run("more", session=first.session)
    sized = await Runtime(model=makers.model("small", context_window=8000)).run("go")
    assert [len(result.notices) for result in (first, second, sized)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "host", "body"),
    [
        ("claude-sonnet-7", None, {"data": [{"id": "claude-sonnet-7", "max_input_tokens": 12345}]}),
        ("gemini-9", None, {"models": [{"name": "models/gemini-9", "inputTokenLimit": 12345}]}),
        ("small", "llamacpp", {"data": [{"id": "small", "meta": {"n_ctx": 12345}}]}),
    ],
)
async def test_a_window_that_the_tables_lack_comes_from_the_list(
    makers, provider, name, host, body
):
    provider.will(listing(body))
    runtime = Runtime(model=makers.model(name, provider=host))
    results = [await runtime.run("go") for _ in range(2)]
    assert ((await runtime.preview()).window, len(provider.requests)) == (12345, 3)
    assert "window" not in str(results[0].notices)


async def test_ollama_never_gets_the_tables_window_and_the_user_is_told(provider):
    provider.will(says("ok"))
    runtime = Runtime(model=ChatCompletions("llama3.1", base_url=provider.url, provider="ollama"))
    [notice] = (await runtime.run("go")).notices
    assert ("OLLAMA_CONTEXT_LENGTH" in notice, (await runtime.preview()).window) == (True, None)


@pytest.mark.parametrize(
    ("price", "reported", "cost"),
    [
        (None, {"cost": 0.25}, 0.25),
        (Price(input=1, output=1), {"cost": 0.25}, 0.25),
        (None, {"cost": 0, "prompt_tokens_details": {"cached_tokens": 9}}, 0),
        (None, {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 4}}, 5),
    ],
)
async def test_the_providers_own_cost_wins(provider, price, reported, cost):
    provider.will(says("ok", usage=USAGE | reported))
    model = ChatCompletions("a/b", base_url=provider.url, provider="openrouter", price=price)
    result = await Runtime(model=model, budget=Budget(cost=10)).run("go")
    assert (result.usage.cost, result.session.usage().cost) == (cost, cost)


@pytest.mark.usefixtures("closes_litellm")
@pytest.mark.parametrize(("name", "cost"), [("openrouter/a/b", 0.25), ("openai/gpt-4o", 0.00101)])
async def test_through_litellm_only_the_providers_cost_wins(provider, name, cost):
    provider.will(says("ok", usage=USAGE | ({"cost": 0.25} if "router" in name else {})))
    model = LiteLLM(name, api_base=provider.url, api_key=KEY, price=Price(input=1, output=1))
    assert (await Runtime(model=model).run("go")).usage.cost == cost


@pytest.mark.parametrize("make", [Runtime, load_runtime])
@pytest.mark.parametrize(
    ("name", "variable", "kind", "host"),
    [
        (f"anthropic/{CLAUDE}", "ANTHROPIC_API_KEY", AnthropicMessages, "api.anthropic.com"),
        (f"anthropic/{CLAUDE}", "ANTHROPIC_AUTH_TOKEN", AnthropicMessages, "api.anthropic.com"),
        ("openai/gpt-4o", "OPENAI_API_KEY", OpenAIResponses, "api.openai.com"),
        (f"gemini/{GEMINI}", "GEMINI_API_KEY", Gemini, "generativelanguage.googleapis.com"),
        (f"google/{GEMINI}", "GOOGLE_API_KEY", Gemini, "generativelanguage.googleapis.com"),
        ("mistral/mistral-large-latest", "MISTRAL_API_KEY", LiteLLM, None),
    ],
)
async def test_a_name_and_a_key_choose_the_transport(monkeypatch, make, name, variable, kind, host):
    with pytest.raises(ConfigError, match=r"needs a key\. Set \w+_API_KEY"):
        await make(model=name).model_for()
    monkeypatch.setenv(variable, KEY)
    model = await make(model=name).model_for()
    assert (type(model), f"{model.provider}/{model.name}") == (kind, name)
    assert getattr(model, "host", None) == host


@pytest.mark.parametrize(
    ("name", "has_route", "paths"),
    [
        ("gpt-4o", True, ["chat/completions"] * 2),
        (GPT, True, ["responses"] * 2),
        (GPT, False, ["responses", "chat/completions", "chat/completions"]),
    ],
)
async def test_a_compatible_server_gets_responses_only_where_needed(
    makers, endpoint, monkeypatch, name, has_route, paths
):
    monkeypatch.setenv("OPENAI_MODEL", name)
    endpoint.will(*[] if has_route else [refusal(404, "Not Found")])
    async with load_runtime(auto_title=False) as runtime:
        results = [await runtime.run("go") for _ in range(2)]
    assert [request.path.removeprefix("/v1/") for request in endpoint.requests] == paths
    assert (results[0].text, results[0].session.model) == ("ok", f"openai-compatible/{name}")


async def test_models_json_can_choose_the_responses_api(makers, provider, configure):
    relay = {"baseUrl": f"{provider.url}/v1", "api": "openai-responses"}
    configure(models={"providers": {"relay": relay}})
    async with load_runtime(model="relay/gpt-4o", auto_title=False) as runtime:
        assert (await runtime.run("go")).text == "ok"
    assert provider.last.path == "/v1/responses"


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1/models?limit=1000"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "/v1beta/models?pageSize=1000"),
        ("openai", "OPENAI_BASE_URL", "/models"),
    ],
)
def test_init_and_doctor_send_a_key_only_where_turns_do(
    provider, project, monkeypatch, name, variable, path
):
    monkeypatch.setenv(variable, provider.url)
    monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
    monkeypatch.setenv("HTTPS_PROXY", provider.url)  # so that a wrong address stays on loopback
    provider.answer = lambda body: listing({"data": [{"id": "m"}]})
    for words in (["init", "-y", "--provider", name], ["doctor"], ["init", "--refresh", name]):
        assert not run_subcommand(words, None, cwd=project).failed
    assert [(request.path, KEY in str(request.headers)) for request in provider.requests] == [
        (path, True)
    ] * 3


@pytest.mark.parametrize(
    ("in_file", "beside", "sent"),
    [
        (False, True, "relays-key"),
        (False, False, KEY),
        (True, True, "relays-key"),
        (True, False, None),
    ],
)
async def test_a_relays_own_key_wins_over_a_stored_key(
    makers, provider, project, configure, monkeypatch, in_file, beside, sent
):
    configure(auth={"anthropic": {"type": "api_key", "key": KEY}})
    variables = {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": "relays-key" * beside}
    for name, value in variables.items():
        if in_file:
            with open(project / ".env", "a") as file:
                print(f"{name}={value}", file=file)
        else:
            monkeypatch.setenv(name, value)
    loaded = load_runtime(cwd=project, trust=True, model=f"anthropic/{CLAUDE}", auto_title=False)
    async with loaded as runtime:
        with nullcontext() if sent else pytest.raises(ConfigError, match="needs a key"):
            await runtime.run("go")
    assert [request.headers["x-api-key"] for request in provider.requests] == [sent] * bool(sent)


@pytest.mark.parametrize("name", ["groq/openai/gpt-oss-120b", "xai/grok-4.7", "openai/o3"])
async def test_off_is_the_lowest_effort_for_a_model_that_thinks_by_default(provider, name):
    host, _, model = name.partition("/")
    provider.will(says("ok"))
    runtime = Runtime(model=ChatCompletions(model, base_url=provider.url, provider=host))
    await runtime.run("go", thinking="off")
    assert provider.last.body["reasoning_effort"] == "low"


async def test_an_older_session_does_not_use_up_the_notice(makers):
    older = (await Runtime(model=makers.model("small")).run("go")).session
    runtime = Runtime(model=makers.model("small"))
    results = [await runtime.run("go", session=session) for session in (older, None, None)]
    assert [len(result.notices) for result in results] == [0, 1, 0]
