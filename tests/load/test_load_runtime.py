"""settings.json, models.json, auth.json and the environment."""

import json
import shlex
import sys

import pytest
from support.provider import anthropic, anthropic_text, calls, gemini, refusal, says

from qi_core import hookimpl, load_runtime, tool
from qi_core.errors import ConfigError, ModelError
from qi_core.models import ChatCompletions, LiteLLM, OpenAIResponses


@pytest.fixture
def acme(provider, configure):
    """Make `acme/small` the default, with more keys for the provider or for the settings."""

    def write(name="acme", settings=(), **config):
        config = {"baseUrl": f"{provider.url}/v1", "models": [{"id": "small"}], **config}
        defaults = {"defaultProvider": name, "defaultModel": "small", **dict(settings)}
        configure(settings=defaults, models={"providers": {name: config}})

    return write


@pytest.fixture
def ask(provider, project):
    """Run a turn, and return its last request."""

    async def run(*responses, **options):
        provider.will(*responses or [says("ok")])
        async with load_runtime(cwd=project, **options) as runtime:
            await runtime.run("go")
        return provider.last

    return run


def offered(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", ())]


async def test_openai_base_url_and_model_variables_are_enough(endpoint, ask, home):
    request = await ask()
    assert (request.body["model"], request.headers["Authorization"]) == ("small", None)
    assert " ".join(offered(request)) == (
        "read ls find grep write edit bash clarify job_status job_tail job_kill job_list "
        "task_create task_update task_get task_list code_search web_fetch start_preview "
        "memory_write memory_read enter_plan_mode agent"
    )
    assert len(list(home.glob("sessions/*.jsonl"))) == 1


@pytest.mark.parametrize(
    ("name", "variable", "kind"),
    [
        ("deepseek/deepseek-chat", "DEEPSEEK_API_KEY", ChatCompletions),
        ("zhipu/glm-4.6", "ZHIPUAI_API_KEY", ChatCompletions),
        ("openrouter/org/model:free", "OPENROUTER_API_KEY", ChatCompletions),
    ],
)
async def test_standard_key_variable_and_a_model_name_are_enough(monkeypatch, name, variable, kind):
    with pytest.raises(ConfigError, match=f"Set {variable}"):
        await load_runtime(model=name).model_for()
    monkeypatch.setenv(variable, "a-key")
    model = await load_runtime(model=name).model_for()
    assert (type(model), f"{model.provider}/{model.name}") == (kind, name)


async def test_keys_are_taken_from_host_auth_json_variable_and_models_json_in_that_order(
    acme, ask, configure, monkeypatch
):
    async def key(**options):
        return (await ask(**options)).headers["Authorization"].removeprefix("Bearer ")

    acme("groq", apiKey="from-models")
    assert await key() == "from-models"
    monkeypatch.setenv("GROQ_API_KEY", "from-variable")
    assert await key() == "from-variable"
    configure(auth={"groq": {"type": "api_key", "key": "from-auth"}, "other": {"type": "oauth"}})
    assert await key() == "from-auth"
    assert await key(api_key="from-flag") == "from-flag"


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ("$PART", "abc"),
        ("x-${PART}-$PART", "x-abc-abc"),
        ("$$PART", "$PART"),
        ("$!literal", "!literal"),
        (f"!{shlex.quote(sys.executable)} -c 'print(\" printed \")'", "printed"),
    ],
)
async def test_api_key_may_be_text_a_variable_or_a_command(acme, ask, monkeypatch, value, key):
    monkeypatch.setenv("PART", "abc")
    acme(apiKey=value)
    assert (await ask()).headers["Authorization"] == f"Bearer {key}"


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"apiKey": "$NOT_SET"}, "NOT_SET is not set"),
        ({"apiKey": "!false SECRET"}, "exited with 1"),
        ({"apiKey": "!no-such-program SECRET"}, "could not be started"),
        ({"apiKey": "SECRET with spaces"}, "holds a space"),
        ({"apiKey": ["SECRET"]}, "providers.acme.apiKey"),
        ({"api": "telepathy"}, "openai-completions"),
        ({"baseUrl": None}, "give it a baseUrl"),
        ({"baseUrl": "example"}, "not an http or https URL"),
        ({"settings": {"defaultThinkingLevel": "hard"}}, "defaultThinkingLevel.*'xhigh'"),
        ({"settings": {"defaultTools": ["cat"]}}, "'cat', which is not a built-in tool"),
    ],
)
async def test_provider_mistake_is_named_and_shows_no_key(acme, ask, config, says):
    acme(**config)
    with pytest.raises(ConfigError, match=says) as raised:
        await ask()
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b'{\n"a": 1\n"b": 2}', "line 3"),
        (b"[]", "should be an object"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b"[" * 100_000, "too deeply"),
        (b" " * 1_000_001, "limit of 1,000,000 bytes"),
    ],
    ids=["syntax", "array", "utf-16", "deep", "large"],
)
def test_broken_file_is_named(home, data, says):
    (home / "settings.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"settings.json.*{says}"):
        load_runtime()


async def test_files_with_a_bom_crlf_and_unknown_keys(acme, ask, home):
    acme(settings={"theme": "dark", "sessionDir": "elsewhere"}, colour="red")
    for file in home.iterdir():
        text = json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    (home / "auth.json").touch()
    assert (await ask()).body["model"] == "small"
    assert len(list(home.glob("elsewhere/*.jsonl"))) == 1


async def test_settings_of_a_model_and_deepseek_rules_for_a_relay(acme, ask):
    model = {"id": "small", "reasoning": True, "maxTokens": 99, "headers": {"X-Model": "m"}}
    acme(models=[model], headers={"X-Team": "t"}, compat={"thinkingFormat": "deepseek"})
    request = await ask()
    assert (request.headers["X-Team"], request.headers["X-Model"]) == ("t", "m")
    assert (request.body["thinking"], request.body["max_tokens"]) == ({"type": "enabled"}, 99)


@pytest.mark.parametrize(
    ("api", "answer", "path"),
    [
        ("anthropic-messages", anthropic(anthropic_text("ok")), "/v1/messages"),
        ("google-generative-ai", gemini({"text": "ok"}), "/v1/models/small:streamGenerateContent"),
    ],
)
async def test_other_apis_get_no_other_providers_key(acme, ask, monkeypatch, api, answer, path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "SECRET")
    monkeypatch.setenv("GEMINI_API_KEY", "SECRET")
    acme(api=api)
    request = await ask(answer)
    assert request.path.startswith(path)
    assert "SECRET" not in f"{request.path} {request.headers}"


async def test_stored_key_does_not_go_to_a_server_that_a_variable_names(endpoint, ask, configure):
    configure(auth={"openai": {"type": "api_key", "key": "SECRET"}})
    assert "SECRET" not in str((await ask()).headers)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "acme/small"),
        ({"model": "unlisted"}, "acme/unlisted"),
        ({"model": "org/big"}, "zeta/org/big"),
        ({"model": "zeta/other"}, "zeta/other"),
        ({"provider": "zeta"}, "zeta/org/big"),
        ({"provider": "zeta", "model": "org/x"}, "zeta/org/x"),
    ],
)
async def test_ways_to_name_a_model(configure, provider, options, name):
    zeta = {"baseUrl": provider.url, "models": [{"id": "org/big"}]}
    configure(
        settings={"defaultProvider": "acme", "defaultModel": "small"},
        models={"providers": {"acme": {"baseUrl": provider.url}, "zeta": zeta}},
    )
    model = await load_runtime(**options).model_for()
    assert f"{model.provider}/{model.name}" == name


async def test_default_tools_yield_to_an_explicit_list(acme, ask):
    acme(settings={"defaultTools": ["read", "clarify", "powershell"]})
    assert offered(await ask()) == ["read", "clarify"]
    assert offered(await ask(only_tools=["bash"])) == ["bash"]


async def test_names_of_q_code_choose_tools(acme, ask):
    acme()
    assert offered(await ask(only_tools=["read_file", "grep", "f"], exclude_tools=["bash"])) == [
        "read",
        "grep",
    ]
    assert {*offered(await ask(exclude_tools=["write_file", "f"]))} & {"write", "bash", "ls"} == {
        "ls"
    }
    with pytest.raises(ConfigError, match="no tool 'read_file'"):
        await ask(only_tools=["read_file"], builtin_tools=False)


@pytest.mark.parametrize("hook", ["qi_tools", "qi_find_tools"])
async def test_real_tool_wins_over_a_q_code_alias_of_the_same_name(acme, ask, hook):
    acme()
    own = tool(lambda: "", name="glob")
    plugin = type("Own", (), {hook: hookimpl(lambda self: [own])})
    assert offered(await ask(only_tools=["glob"], extensions=[plugin()])) == ["glob"]
    rest = offered(await ask(exclude_tools=["glob"], extensions=[plugin()]))
    assert ("find" in rest, "glob" in rest) == (True, False)


def test_names_of_q_code_in_the_flags(qi, endpoint):
    endpoint.will(says("ok"))
    qi("-p", "-t", "read_file,f", "-xt", "f", "go")
    assert offered(endpoint.last) == ["read"]


@pytest.mark.parametrize(
    ("retry", "requests"), [({"enabled": False}, 1), ({"maxRetries": 2, "baseDelayMs": 0}, 3)]
)
async def test_retry_settings_decide_how_many_requests_are_sent(
    acme, ask, provider, retry, requests
):
    acme(settings={"retry": retry})
    with pytest.raises(ModelError):
        await ask(*[refusal(500, "Oops")] * 9)
    assert len(provider.requests) == requests


async def test_commands_get_the_environment_but_keys_stay_out_of_the_session(
    acme, ask, home, monkeypatch
):
    values = {"COLOUR": "mauve", "ACME": "SECRET-01", "AZURE_API_KEY": "SECRET-02"}
    for name, value in {**values, "LOCAL_API_KEY": "lm-studio"}.items():
        monkeypatch.setenv(name, value)
    acme(apiKey="$ACME", headers={"X-Api-Key": "SECRET-03"})
    command = (
        "echo $COLOUR $LOCAL_API_KEY $ACME $AZURE_API_KEY; grep -o 'SEC[^\"]*' $QI_AGENT_HOME/m*"
    )
    request = await ask(calls("bash", command=command), says("ok"))
    shown = request.body["messages"][-1]["content"]
    assert shown.startswith("mauve lm-studio\n[redacted]\n")
    assert b"SECRET" not in next(home.glob("sessions/*.jsonl")).read_bytes()


async def test_file_read_with_a_masked_key_cannot_be_written_back_with_the_mask(
    endpoint, ask, project, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET-01")
    (project / ".env").write_text("KEY=SECRET-01\n")
    writes = [calls("write", path=path, content="KEY=[redacted]") for path in ("sample", ".env")]
    await ask(*writes, says("ok"))
    assert (project / ".env").read_text() == "KEY=SECRET-01\n"
    assert (project / "sample").read_text() == "KEY=[redacted]"


async def test_session_of_a_private_server_is_not_resumed_at_openai(endpoint, ask, monkeypatch):
    await ask(model="Qwen/Qwen3-8B")
    monkeypatch.setenv("OPENAI_API_KEY", "a-key")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_MODEL")
    runtime = load_runtime()
    session = await runtime.sessions.latest()
    assert session.model == "openai-compatible/Qwen/Qwen3-8B"
    with pytest.raises(ConfigError, match="Set OPENAI_BASE_URL"):
        await runtime.model_for(session)
    assert ChatCompletions("m", base_url=endpoint.url).provider == "openai-compatible"
    assert LiteLLM("anthropic/m", api_base=endpoint.url).provider == "anthropic-compatible"


@pytest.mark.parametrize(
    ("name", "kind"), [("gpt-5", OpenAIResponses), ("gpt-4o", ChatCompletions)]
)
async def test_reasoning_model_at_openais_own_address_gets_responses(monkeypatch, name, kind):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.openai.com/v1/")
    monkeypatch.setenv("OPENAI_MODEL", name)
    async with load_runtime() as runtime:
        assert type(await runtime.model_for()) is kind


@pytest.mark.parametrize(
    ("id", "dialect", "sent"),
    [("alias", "deepseek", {"type": "enabled"}), ("deepseek-reasoner", "openai", None)],
)
async def test_thinking_format_alone_decides_the_rules(acme, ask, id, dialect, sent):
    acme(settings={"defaultModel": id}, compat={"thinkingFormat": dialect})
    assert (await ask()).body.get("thinking") == sent


@pytest.mark.parametrize("variable", ["SUMMARY_API_KEY", "SUMMARY_BASE_URL"])
@pytest.mark.parametrize(("chosen", "sent"), [(None, "small"), ("acme/org/tiny", "org/tiny")])
async def test_summary_variables_fall_back_on_the_settings(
    acme, provider, project, monkeypatch, variable, chosen, sent
):
    acme(settings={"autoTitle": False, "compaction": {"model": chosen, "keepRecentTokens": 1}})
    monkeypatch.setenv(variable, provider.url if "URL" in variable else "key-123456")
    provider.will(says("word " * 2000), says("two"), says("A summary."))
    async with load_runtime(cwd=project) as runtime:
        session = (await runtime.run("one")).session
        await runtime.run("two", session=session)
        await runtime.compact(session)
    assert (len(provider.requests), provider.last.body["model"]) == (3, sent)


@pytest.mark.parametrize(("model", "notices"), [(None, [1, 0]), ("acme/small", [0, 0])])
async def test_model_that_is_not_restored_gives_one_notice(acme, provider, project, model, notices):
    acme(settings={"restoreModel": False, "context": {"limitTokens": 100_000}})
    provider.answer = lambda body: says("ok")
    async with load_runtime(cwd=project, model=model) as runtime:
        session = (await runtime.run("go", model="acme/other")).session
        told = [(await runtime.run("go", session=session)).notices for _ in range(2)]
    assert [*map(len, told)] == notices
    assert all("acme/small" in notice and "acme/other" in notice for notice in told[0])
