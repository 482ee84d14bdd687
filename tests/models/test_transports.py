"""The direct transports, against servers that keep the providers' rules."""

import itertools
import json
import subprocess
import sys
import traceback

import pytest
from support import DATA, events_of, png, sdk_types
from support.provider import Response, anthropic, anthropic_text, refusal
from support.strict_providers import (
    CLAUDE,
    GEMINI,
    GPT,
    KEY,
    Say,
    Think,
    Use,
    call_item,
    gemini_stream,
    message_item,
    reasoning_item,
    responses_stream,
)
from support.transports import agent, each_maker, each_transport

from qi_core import Attachment, Prompt, Tool
from qi_core.errors import AuthenticationFailed, ConfigError
from qi_core.models import AnthropicMessages

LEVELS = (None, "off", "minimal", "low", "medium", "high", "xhigh", "max")


@each_maker
async def test_a_turn_with_thinking_calls_and_usage(makers, provider, name):
    calls = [Use("read", {"path": "b"}), Use("read", {})]
    makers.will([Think("Let me look."), Say("Looking."), *calls], [Say("Done.")])
    events = await events_of(agent(makers.model(name)), thinking="high")
    streamed = {
        kind: "".join(event.text for event in events if event.kind == f"{kind}_delta")
        for kind in ("thinking", "text")
    }
    assert streamed == {"thinking": "Let me look.", "text": "Looking.Done."}
    results = [event.result.text for event in events if event.kind == "tool_end"]
    assert (results, events[-1].status) == (["text of b", "text of a"], "completed")
    usage = events[-1].usage
    assert (usage.prompt_tokens, usage.cache_read_tokens, usage.completion_tokens) == (300, 80, 14)
    assert usage.cost > 0
    assert [event for event in events if event.kind == "notice"] == []
    first, second = provider.requests
    assert first.port == second.port  # one connection


@pytest.mark.parametrize(
    ("name", "path", "headers"),
    [
        (CLAUDE, "/v1/messages?a=b", {"x-api-key": KEY, "anthropic-version": "2023-06-01"}),
        (GPT, "/v1/responses?a=b", {"Authorization": f"Bearer {KEY}"}),
        (GEMINI, f"/v1/models/{GEMINI}:streamGenerateContent?a=b&alt=sse", {"x-goog-api-key": KEY}),
    ],
)
async def test_a_request_has_the_providers_path_and_headers(makers, provider, name, path, headers):
    provider.will(refusal(401, "No."))
    model = makers.model(name, base_url=f"{provider.url}/v1/?a=b", headers={"X-Team": "a"})
    with pytest.raises(AuthenticationFailed):
        await agent(model).run("go")
    assert provider.last.path == path
    assert {name: provider.last.headers[name] for name in headers} == headers
    assert (provider.last.headers["x-team"], model.provider[-11:]) == ("a", "-compatible")


@pytest.mark.parametrize(
    "name",
    [
        *(CLAUDE, "claude-sonnet-5-5", "claude-sonnet-5", "claude-sonnet-4-6", "claude-haiku-4-5"),
        *("claude-sonnet-7", GPT, "gpt-5.4", "gpt-4o", "gpt-7"),
        *(GEMINI, "gemini-3.8-flash", "gemini-3.5-flash", "gemini-2.5-pro"),
    ],
)
async def test_every_thinking_level_is_accepted(makers, name):
    runtime = agent(makers.model(name))
    assert [(await runtime.run("go", thinking=level)).text for level in LEVELS] == ["ok"] * 8


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("name", "level", "sent"),
    [
        (CLAUDE, "xhigh", [ADAPTIVE, {"effort": "xhigh"}]),
        (CLAUDE, None, [ADAPTIVE]),
        (CLAUDE, "off", [ADAPTIVE, {"effort": "low"}]),
        ("claude-sonnet-5-5", "off", [{"type": "between_tools"}]),
        ("claude-sonnet-5", "off", [{"type": "disabled"}]),
        ("claude-sonnet-4-6", "off", []),
        ("claude-haiku-4-5", "high", [{"type": "enabled", "budget_tokens": 4096}]),
        (GPT, "max", [{"effort": "max", "summary": "auto"}]),
        (GPT, "off", [{"effort": "low"}]),
        ("gpt-5.4", "off", [{"effort": "none"}]),
        (GEMINI, "max", [{"includeThoughts": True, "thinkingLevel": "XHIGH"}]),
        (GEMINI, "off", [{"includeThoughts": False, "thinkingLevel": "LOW"}]),
        ("gemini-2.5-flash", "off", [{"includeThoughts": False, "thinkingBudget": 0}]),
    ],
)
async def test_a_thinking_level_is_sent_in_the_providers_own_fields(
    makers, provider, name, level, sent
):
    await agent(makers.model(name)).run("go", thinking=level)
    body = {**provider.last.body, **provider.last.body.get("generationConfig", {})}
    fields = ("thinking", "output_config", "reasoning", "thinkingConfig")
    assert [body[field] for field in fields if field in body] == sent


async def test_a_summary_thinks_as_little_as_it_can_when_no_level_is_set(makers, provider):
    runtime = agent(makers.model(CLAUDE))
    session = (await runtime.run("word " * 3000)).session
    await runtime.run("more", session=session)
    await runtime.compact(session)
    assert provider.last.body["output_config"] == {"effort": "low"}


@each_transport
async def test_images_in_a_prompt_and_in_a_result(makers, provider, name):
    makers.will([Use("read", {"path": "png"}), Use("read", {"path": "b"})])
    prompt = Prompt("See.", attachments=[Attachment("a.png", png(4))])
    assert (await agent(makers.model(name, vision=True)).run(prompt)).text == "ok"
    assert json.dumps(provider.last.body).count("iVBOR") == 2


@pytest.mark.parametrize(
    ("name", "marked"), [(CLAUDE, '"is_error": true'), (GEMINI, '{"error": "No such file."}')]
)
async def test_only_a_failed_call_is_marked_as_one(makers, provider, name, marked):
    makers.will([Use("read", {"path": "missing"}), Use("read", {})])
    await agent(makers.model(name)).run("go")
    assert json.dumps(provider.last.body).count(marked) == 1


async def test_claude_gets_cache_marks_and_streams_its_arguments(makers, provider):
    makers.will([Use("read", {})], [Use("read", {})])
    await agent(makers.model(CLAUDE)).run("go")
    body = provider.last.body
    marked = ["cache_control" in message["content"][-1] for message in body["messages"]]
    assert (marked, "cache_control" in body["system"][-1]) == (
        [False, False, True, False, True],
        True,
    )
    assert body["tools"][0]["eager_input_streaming"] is True
    await agent(makers.model(CLAUDE), cache="off").run("go")
    assert "cache_control" not in json.dumps(provider.last.body)


async def test_gpt_has_one_cache_key_for_each_session(makers, provider):
    runtime = agent(makers.model(GPT))
    session = (await runtime.run("go")).session
    await agent(makers.model(GPT)).run("more", session=await runtime.sessions.open(session.id))
    await runtime.run("go")
    first, second, other = (request.body["prompt_cache_key"] for request in provider.requests)
    assert first == second != other
    assert provider.last.body["input"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("name", "said", "field"),
    [
        (CLAUDE, "tools.0.eager_input_streaming: Extra inputs are not permitted", "eager_input"),
        (GPT, "Your organization must be verified to generate reasoning summaries.", "summary"),
    ],
)
async def test_an_optional_field_that_the_server_refuses_is_left_out(
    makers, provider, name, said, field
):
    provider.will(refusal(400, said))
    runtime = agent(makers.model(name))
    assert [(await runtime.run("go")).text for _ in range(2)] == ["ok", "ok"]
    assert [field in str(request.body) for request in provider.requests] == [True, False, False]


async def test_gemini_takes_odd_names_and_constants(makers, provider):
    schema = {"type": "object", "properties": {"const": {"anyOf": [{"const": "x"}]}}}
    odd = Tool(name="3d", description="Draw.", parameters=schema, function=lambda *_: "drawn")
    runtime = agent(makers.model(GEMINI), tools=[odd])
    await runtime.run("go")
    [declared] = provider.last.body["tools"][0]["functionDeclarations"]
    assert declared["parametersJsonSchema"]["properties"] == {"const": {"anyOf": [{"enum": ["x"]}]}}
    makers.will([Use(declared["name"], {})])
    await runtime.run("go")
    assert "drawn" in str(provider.last.body)


async def test_claude_gets_no_union_at_the_top_of_a_schema(makers, provider):
    options = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    schema = {"type": "object", "oneOf": options}
    either = Tool(name="either", description="Go.", parameters=schema, function=lambda *_: "")
    await agent(makers.model(CLAUDE), tools=[either]).run("go")
    sent = provider.last.body["tools"][0]["input_schema"]
    assert ([*sent], [*sent["properties"]]) == (["type", "properties"], ["a", "b"])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (CLAUDE, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        (GPT, {"tools": [{"type": "web_search"}], "reasoning": {"context": "all_turns"}}, "all_"),
        (GEMINI, {"tools": [{"googleSearch": {}}], "temperature": 0.5}, "'temperature': 0.5"),
    ],
)
async def test_options_add_to_the_body(provider, makers, name, options, expected):
    provider.will(refusal(401, "No."))
    with pytest.raises(AuthenticationFailed):
        await agent(makers.model(name, options={**options, "max_tokens": 5000})).run("go")
    body = provider.last.body
    checks = {CLAUDE: "check_anthropic", GPT: "check_responses", GEMINI: "check_gemini"}
    getattr(sdk_types, checks[name])(body)
    assert (len(body["tools"]), expected in str(body), "5000" in str(body)) == (2, True, True)


async def test_the_work_of_claudes_own_tools_goes_back(provider, makers):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    query = {"type": "input_json_delta", "partial_json": '{"query": "qi"}'}
    provider.will(anthropic([search, query], [found], anthropic_text("Nothing.")))
    runtime = agent(makers.model(CLAUDE))
    result = await runtime.run("go")
    await runtime.run("more", session=result.session)
    assert (result.text, result.usage.tools) == ("Nothing.", 0)
    assert provider.last.body["messages"][1]["content"][:2] == [
        {**search, "input": {"query": "qi"}},
        found,
    ]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (CLAUDE, ["f1-messages-tool-call", "f2-messages-tool-result"]),
        (GPT, ["f3-responses-tool-call", "f4-responses-tool-result"]),
    ],
)
async def test_recorded_llama_cpp_streams_complete_a_turn(provider, makers, name, files):
    provider.will(*(Response([(DATA / "llama-server" / f"{f}.sse").read_bytes()]) for f in files))
    assert (await agent(makers.model(name)).run("go")).text == "The secret word is pineapple."
    assert "text of notes.txt" in json.dumps(provider.last.body)


async def test_encrypted_reasoning_that_comes_only_in_the_final_response(provider, makers):
    stream = responses_stream(reasoning_item("rs_1", "Hm."), message_item("msg_1", "Hi."))
    for event in stream.parts[1:-1]:
        event["item"] = {k: v for k, v in event.get("item", {}).items() if k != "encrypted_content"}
    provider.will(stream, responses_stream(message_item("msg_2", "ok")))
    runtime = agent(makers.model(GPT))
    await runtime.run("more", session=(await runtime.run("go")).session)
    assert provider.last.body["input"][2] == reasoning_item("rs_1", "Hm.")


async def test_reasoning_with_no_content_is_left_out_with_the_ids_that_need_it(provider, makers):
    bare = {**reasoning_item("rs_1", "Hm."), "encrypted_content": None}
    provider.will(responses_stream(bare, message_item("m", "Hi.", "commentary"), CALL))
    await agent(makers.model(GPT)).run("go")
    said, call, _ = provider.last.body["input"][2:]
    assert (said["phase"], "id" in said, "id" in call) == ("commentary", False, False)


CALL = call_item("fc_1", "read", {})


async def test_a_gemini_call_with_no_id_gets_none_back(provider, makers):
    provider.will(gemini_stream({"functionCall": {"name": "read"}}))
    await agent(makers.model("gemini-2.5-flash")).run("go")
    call, result = (content["parts"] for content in provider.last.body["contents"][1:])
    assert call == [{"functionCall": {"name": "read", "args": {}}}]
    assert result == [{"functionResponse": {"name": "read", "response": {"output": "text of a"}}}]


@each_transport
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_renews_the_key_and_no_error_shows_it(makers, provider, name, is_async):
    tokens = (f"expiring-token-{number}" for number in itertools.count())

    async def later():
        return next(tokens)

    runtime = agent(makers.model(name, api_key=later if is_async else lambda: next(tokens)))
    await runtime.run("go")
    provider.will(refusal(401, "expiring-token-0 and expiring-token-1 have expired"))
    with pytest.raises(AuthenticationFailed) as raised:
        await runtime.run("go")
    sent = [f"token-{n}" in str(request.headers) for n, request in enumerate(provider.requests)]
    assert sent == [True, True]
    assert "expiring-token" not in "".join(traceback.format_exception(raised.value))


async def test_a_key_function_that_returns_no_key_is_a_config_error(makers):
    with pytest.raises(ConfigError, match="must return the key"):
        await agent(makers.model(CLAUDE, api_key=lambda: None)).run("go")


def test_a_key_from_the_environment_never_goes_to_a_given_address(makers, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with agent(AnthropicMessages(CLAUDE, base_url=provider.url)) as runtime:
        runtime.run_sync("go")
    assert KEY not in str(provider.last.headers)


def test_a_turn_on_the_three_providers_imports_no_litellm(makers, provider, monkeypatch):
    for variable in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.setenv(variable, provider.url)
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, KEY)
    program = f"""
import sys, qi_core
for name in ("anthropic/{CLAUDE}", "openai/{GPT}", "gemini/{GEMINI}"):
    loaded = qi_core.load_runtime(model=name, auto_title=False)
    with qi_core.Runtime(model=name) as bare, loaded:
        print(bare.run_sync("go").text, loaded.run_sync("go").text)
print("litellm" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "ok ok\n" * 3 + "False\n"
    paths = ["/v1/messages", "/responses", f"/v1beta/models/{GEMINI}:streamGenerateContent?alt=sse"]
    assert [request.path for request in provider.requests[::2]] == paths


@pytest.mark.parametrize(
    ("check", "body"),
    [
        ("anthropic", {"messages": [{"role": "user", "content": [{"type": "text", "txt": ""}]}]}),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "a", "out": ""}]}),
        ("chat", {"messages": [{"role": "assistant", "anthropic_content": []}]}),
        ("gemini", {"contents": [{"parts": [{"txt": "a"}]}]}),
    ],
)
def test_the_check_against_the_sdks_finds_an_unknown_key(check, body):
    usual = {"anthropic": {"max_tokens": 1}}.get(check, {}) | {"model": "m", "stream": True}
    with pytest.raises(sdk_types.Invalid, match=r"txt|out|anthropic_content"):
        getattr(sdk_types, f"check_{check}")(body if check == "gemini" else usual | body)
