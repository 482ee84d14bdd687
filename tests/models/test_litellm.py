"""The real litellm, against loopback servers that speak OpenAI, Anthropic and Gemini."""

import json
import time
import traceback

import pytest
from support import DATA, assert_valid, contents, events_of
from support.provider import (
    HANG,
    Response,
    anthropic,
    anthropic_text,
    calls,
    chunk,
    gemini,
    openai,
    piece,
    refusal,
    responses,
    says,
)
from support.transports import each_cut

from qi_core import Retry, Runtime, tool
from qi_core.errors import AuthenticationFailed, ContextOverflow, ModelError, RateLimited
from qi_core.models import LiteLLM

pytestmark = pytest.mark.usefixtures("closes_litellm")

KEY = "sk-not-a-real-key"
CLAUDE, GEMINI, GPT = "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro", "openai/gpt-4o"
ANSWERS = {CLAUDE: anthropic(anthropic_text("ok")), GEMINI: gemini({"text": "ok"}), GPT: says("ok")}
each_protocol = pytest.mark.parametrize("name", ANSWERS)

SIGNED = anthropic(
    [
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": "Let me "},
        {"type": "thinking_delta", "thinking": "look."},
        {"type": "signature_delta", "signature": "CLAUDE-SIGNATURE"},
    ],
    [{"type": "redacted_thinking", "data": "CLAUDE-REDACTED"}],
    [
        {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}},
        {"type": "input_json_delta", "partial_json": '{"path": "a"}'},
    ],
    stop="tool_use",
)
THOUGHT = gemini(
    {"functionCall": {"name": "read", "args": {"path": "a"}}, "thoughtSignature": "R0VNSU5J+/8="}
)


@tool(read_only=True)
async def read(path: str):
    """Read a file."""
    return f"text of {path}"


@pytest.fixture
def runtime(provider):
    def make(name, tools=(read,), idle_timeout=300, **options):
        model = LiteLLM(name, api_base=provider.url, api_key=KEY, **options)
        return Runtime(
            model=model,
            tools=tools,
            instructions="Be brief.",
            retry=Retry(base_delay=0, idle_timeout=idle_timeout),
        )

    return make


async def test_openai_tool_call_and_usage(provider, runtime):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
    provider.will(calls("read", path="a"), says("done", usage=usage))
    result = await runtime(GPT).run("go", thinking="high")
    # The first reply had no usage, and litellm's estimate for it is not counted.
    assert (result.text, result.usage.total_tokens) == ("done", 11)
    assert_valid(provider.last.body["messages"])
    assert provider.last.body["messages"][-1]["content"] == "text of a"
    assert "reasoning_effort" not in provider.last.body


async def test_anthropic_signed_and_redacted_thinking_goes_back_whole(provider, runtime):
    provider.will(SIGNED, ANSWERS[CLAUDE], ANSWERS[CLAUDE])
    agent = runtime(CLAUDE)
    result = await agent.run("go", thinking="high")
    usage = result.usage
    assert (usage.prompt_tokens, usage.cache_read_tokens, usage.cache_write_tokens) == (300, 80, 20)
    await runtime(CLAUDE).run("again", session=await agent.sessions.open(result.session.id))
    for request in provider.requests[1:]:
        assert request.body["messages"][1]["content"] == [
            {"type": "thinking", "thinking": "Let me look.", "signature": "CLAUDE-SIGNATURE"},
            {"type": "redacted_thinking", "data": "CLAUDE-REDACTED"},
            {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a"}},
        ]
        assert (request.body["thinking"]["type"], request.body["max_tokens"]) == (
            "enabled",
            8000 + 16_000,
        )


async def test_anthropic_stream_of_a_real_server(provider, runtime):
    names = ("f1-messages-tool-call", "f2-messages-tool-result")
    provider.will(*(Response([(DATA / "llama-server" / f"{n}.sse").read_bytes()]) for n in names))
    assert (await runtime("anthropic/small").run("go")).text == "The secret word is pineapple."
    assert "text of notes.txt" in json.dumps(provider.last.body)


async def test_gemini_signature_goes_back(provider, runtime):
    provider.will(THOUGHT, ANSWERS[GEMINI])
    result = await runtime(GEMINI).run("go", thinking="low")
    assert (result.text, result.usage.total_tokens) == ("ok", 50)
    [part] = provider.last.body["contents"][1]["parts"]
    assert part["thoughtSignature"] == "R0VNSU5J+/8="
    assert "text of a" in json.dumps(provider.last.body["contents"][2])


async def test_foreign_signatures_are_left_out(provider, runtime):
    provider.will(SIGNED, ANSWERS[CLAUDE], THOUGHT, ANSWERS[GEMINI], ANSWERS[CLAUDE], ANSWERS[GPT])
    session = None
    for name in (CLAUDE, GEMINI, CLAUDE, GPT):
        session = (await runtime(name).run("go", session=session, thinking="low")).session
    sent = [json.dumps(request.body) for request in provider.requests[3:]]
    assert ["CLAUDE-" in body for body in sent] == [False, True, False]
    assert ["R0VNSU5J" in body for body in sent] == [True, False, False]
    assert [body.count("text of a") for body in sent] == [2, 2, 2]
    assert_valid(provider.last.body["messages"])


@each_protocol
async def test_history_with_calls_when_no_tool_is_offered(provider, runtime, name):
    provider.will(calls("read", path="a"), ANSWERS[GPT], ANSWERS[name])
    session = (await runtime(GPT).run("go")).session
    assert (await runtime(name, tools=()).run("again", session=session)).text == "ok"
    assert "text of a" in json.dumps(provider.last.body)


@pytest.mark.parametrize("name", [*ANSWERS, "anthropic/claude-opus-4-6", "openai/gpt-5"])
async def test_every_thinking_level_is_accepted(provider, runtime, name):
    [answer] = [reply for known, reply in ANSWERS.items() if known[:6] == name[:6]]
    agent = runtime(name, tools=())
    for level in ("off", "minimal", "low", "medium", "high", "xhigh", "max"):
        provider.will(answer)
        assert (await agent.run("go", thinking=level)).text == "ok"


async def test_deepseek_gets_its_thinking_fields_and_its_reasoning_back(provider, runtime):
    call = piece("read", '{"path": "a"}', index=0, id="x")
    provider.will(openai(chunk(reasoning_content="Think."), call), says("ok"))
    await runtime("deepseek/deepseek-v4-pro").run("go", thinking="xhigh")
    body = provider.last.body
    assert (body["thinking"], body["reasoning_effort"]) == ({"type": "enabled"}, "max")
    assert body["messages"][2]["reasoning_content"] == "Think."


@each_protocol
@pytest.mark.parametrize(
    ("response", "error", "requests"),
    [
        (refusal(500, "Oops"), ModelError, 4),
        (refusal(429, "Slow down", retry_after="86400"), RateLimited, 1),
        (refusal(429, "You exceeded your current quota"), RateLimited, 1),
        (refusal(401, f"Incorrect key {KEY}"), AuthenticationFailed, 1),
        (refusal(400, "The request exceeds the available context size"), ContextOverflow, 1),
    ],
)
async def test_errors_become_qi_core_errors_and_litellm_never_retries(
    provider, runtime, capfd, name, response, error, requests
):
    provider.will(*[response] * 12)
    with pytest.raises(ModelError) as raised:
        await runtime(name).run("go")
    assert (type(raised.value), len(provider.requests)) == (error, requests)
    assert KEY not in "".join(traceback.format_exception(raised.value))
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        *((name, []) for name in ANSWERS),
        (CLAUDE, [b"<html>Sign in</html>"]),
        (GPT, says("Half", finish="insufficient_system_resource").parts),
        (GEMINI, [{"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}]),
        (GPT, [chunk(content="Half")]),
        (CLAUDE, anthropic(anthropic_text("Half")).parts[:3]),
        (GEMINI, [{"candidates": [{"content": {"role": "model", "parts": [{"text": "Half"}]}}]}]),
    ],
)
async def test_a_stream_with_no_finish_reason_is_retried(provider, runtime, name, broken):
    provider.will(Response(broken), ANSWERS[name])
    events = await events_of(runtime(name))
    assert [event.kind for event in events].count("retrying") == 1
    assert events[-1].text == "ok"


@each_cut
async def test_two_calls_are_assembled_however_they_are_split(provider, runtime, pieces):
    provider.will(openai(*pieces), says("done"))
    await runtime(GPT).run("go")
    assert_valid(provider.last.body["messages"])
    assert contents(provider.last.body["messages"][-2:]) == ["text of a", "text of b"]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        (GPT, calls("read", path="a").parts[:1]),
        (CLAUDE, SIGNED.parts[:-2]),
        (GEMINI, [{"candidates": [{"content": THOUGHT.parts[0]["candidates"][0]["content"]}]}]),
    ],
)
async def test_whole_call_with_no_finish_reason_does_not_run(provider, runtime, name, broken):
    provider.will(Response(broken), ANSWERS[name])
    kinds = [event.kind for event in await events_of(runtime(name))]
    assert (kinds.count("retrying"), "tool_start" in kinds) == (1, False)


def pings():
    yield from anthropic(anthropic_text("Half")).parts[:3]
    while True:
        time.sleep(0.02)
        yield {"type": "ping"}


@pytest.mark.parametrize(
    ("name", "stalled"),
    [
        (GPT, lambda: [chunk(content="Half"), HANG]),
        (CLAUDE, lambda: [*anthropic(anthropic_text("Half")).parts[:3], HANG]),
        (CLAUDE, pings),
        (GEMINI, lambda: [{"candidates": [{"content": {"parts": [{"text": "Half"}]}}]}, HANG]),
    ],
)
async def test_comments_and_pings_do_not_reset_the_idle_timeout(provider, runtime, name, stalled):
    provider.will(ANSWERS[name])
    await runtime(name).run("go")  # so that the short deadline does not fall in an import
    provider.answer = lambda body: Response(stalled())
    async with runtime(name, idle_timeout=0.5).stream("go") as run:
        async for event in run:
            if event.kind == "retrying":
                run.abort()
                assert "sent nothing" in str(event)
    assert event.status == "aborted"


@each_protocol
async def test_short_retry_after_is_obeyed(provider, runtime, name):
    provider.will(refusal(429, "Slow down", retry_after="0.01"), ANSWERS[name])
    events = await events_of(runtime(name))
    assert [event.delay for event in events if event.kind == "retrying"] == [0.01]


@each_protocol
async def test_lone_surrogate_and_nul_on_the_wire(provider, runtime, name):
    provider.will(ANSWERS[name])
    await runtime(name).run("a\ud83d\0b")
    assert json.dumps("a\ufffd\0b") in json.dumps(provider.last.body)


async def test_provider_string_uses_the_usual_key_variable(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_BASE", provider.url)
    provider.will(ANSWERS[CLAUDE])
    async with Runtime(model=CLAUDE) as agent:
        assert (await agent.run("go")).session.model == CLAUDE
    assert (provider.last.path, provider.last.headers["x-api-key"]) == ("/v1/messages", KEY)


async def test_openai_model_thinks_beside_tools_in_the_responses_api(provider):
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": "ls", "arguments": "{}"}
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
    provider.will(
        responses(call, {"type": "response.function_call_arguments.delta", "delta": "{}"}),
        responses(message, {"type": "response.output_text.delta", "delta": "Done."}),
    )
    model = LiteLLM("openai/gpt-5.4", api_key=KEY, api_base=provider.url)
    async with Runtime(model=model, tools=[tool(lambda: "a.py", name="ls")]) as runtime:
        assert (await runtime.run("go", thinking="high")).text == "Done."
    assert (provider.last.path, provider.last.body["reasoning"]["effort"]) == ("/responses", "high")
    assert "a.py" in str(provider.last.body["input"])


async def test_model_named_with_its_api_has_its_thinking_and_its_price(provider, runtime):
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
    provider.will(responses(message, {"type": "response.output_text.delta", "delta": "Done."}))
    result = await runtime("openai/responses/gpt-5.4").run("go", thinking="high")
    assert (provider.last.body["reasoning"]["effort"], result.usage.cost > 0) == ("high", True)
