"""The direct transport, and the assembly and retries above both transports."""

import asyncio
import json
import socket
import traceback

import pytest
from support import DATA, assert_valid, contents, events_of, next_messages, said
from support.provider import DROP, HANG, Response, calls, chunk, openai, piece, refusal, says, sse
from support.transports import A, each_cut

from qi_core import Limits, Retry, Runtime, TextDelta, tool
from qi_core.errors import (
    AuthenticationFailed,
    ConfigError,
    ContextOverflow,
    ModelError,
    RateLimited,
)
from qi_core.events import Retrying
from qi_core.models import ChatCompletions

KEY = "sk-not-a-real-key"


@tool(read_only=True)
async def read(path: str):
    return f"text of {path}"


@pytest.fixture
def runtime(provider):
    def make(name="small", retry=None, limits=None, **options):
        options = {"context_window": 100_000, **options}
        model = ChatCompletions(name, base_url=f"{provider.url}/v1/", api_key=KEY, **options)
        return Runtime(model=model, tools=[read], retry=retry or Retry(base_delay=0), limits=limits)

    return make


def recorded(name, size=7):
    """A real server's stream, in pieces that ignore its lines."""
    data = (DATA / "llama-server" / f"{name}.sse").read_bytes()
    return Response([data[at : at + size] for at in range(0, len(data), size)])


async def test_recorded_tool_call_and_answer(provider, runtime):
    provider.will(recorded("b1-tool-call"), recorded("b2-tool-result"))
    result = await runtime(options={"temperature": 0}).run("What is in notes.txt?")
    assert result.text == "The secret word is pineapple."
    usage = result.usage
    assert (usage.total_tokens, usage.cache_read_tokens, usage.context_tokens) == (1134, 1049, 578)
    first, second = provider.requests
    assert (first.path, first.headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (first.body["model"], first.body["temperature"]) == ("small", 0)
    assert first.port == second.port  # one connection
    assert_valid(second.body["messages"])
    assert second.body["messages"][-1]["content"] == "text of notes.txt"


@pytest.mark.parametrize(
    ("name", "text", "tokens", "cut"),
    [
        ("a-text", "The capital of France is Paris.", 36, False),
        ("a2-no-usage-wrong-model", "The capital of", 0, True),
        ("d4-context-fills-while-generating", "\n", 256, True),
        ("g2-cache-warm", "Bye.", 171, True),
    ],
)
async def test_recorded_answers_give_their_text_usage_and_status(
    provider, runtime, name, text, tokens, cut
):
    provider.will(recorded(name))
    result = await runtime(context_window=None).run("go")
    assert (result.text, result.usage.total_tokens) == (text, tokens)
    assert any("cut off" in notice for notice in result.notices) == cut


async def test_recorded_reasoning_is_kept_apart_from_the_text(provider, runtime):
    provider.will(recorded("c-reasoning-forced"))
    events = await events_of(runtime(limits=Limits(long_reply_tokens=1)))
    thinking = "".join(event.text for event in events if event.kind == "thinking_delta")
    assert thinking == "The sky is blue because of a"
    assert events[-1].text.startswith("\nThe Earth's atmosphere")


async def test_recorded_call_cut_by_the_output_limit_does_not_run(provider, runtime):
    provider.will(*[recorded("b3-tool-call-cut-by-max-tokens")] * 2, says("Sorry."))
    result = await runtime().run("go")
    assert (result.status, result.usage.tools, len(provider.requests)) == ("limit", 0, 2)


async def test_crlf_comments_and_split_characters_in_the_stream(provider, runtime):
    text = json.dumps(chunk(content="汉\u2028字"), ensure_ascii=False)
    data = f": hello\r\n\r\ndata:{text}\r\n\r\n".encode() + sse(chunk("stop")).rstrip()
    provider.will(Response([bytes([byte]) for byte in data]))
    assert (await runtime().run("go")).text == "汉\u2028字"


@each_cut
async def test_two_calls_are_assembled_however_they_are_split(provider, runtime, pieces):
    provider.will(openai(*pieces), says("done"))
    await runtime().run("go")
    assert_valid(provider.last.body["messages"])
    assert contents(provider.last.body["messages"]) == ["go", None, "text of a", "text of b"]


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [b"data: [DONE]\n\n"],
        [DROP],
        [HANG],
        [{"error": {"message": "busy"}}],
        [b"data: {\n\n"],
        [chunk("abort")],
    ],
    ids=["clean", "done", "socket-drops", "only-comments", "error-event", "not-json", "gave-up"],
)
async def test_a_stream_with_no_finish_reason_is_retried(provider, runtime, ending):
    broken = Response([chunk(content="Half"), piece("read", A, index=0, id="x"), *ending])
    provider.will(broken, says("Whole"))
    events = await events_of(runtime(retry=Retry(base_delay=0, idle_timeout=1)))
    kinds = " ".join(event.kind for event in events)
    assert (
        kinds == "turn_start prompted step_start text_delta tool_call_delta side_call retrying "
        "text_delta step_end turn_end"
    )
    assert events[-1].text == "Whole"
    assert provider.requests[0].body == provider.requests[1].body


async def test_stream_that_always_breaks_fails_and_keeps_its_text_as_interrupted(provider, runtime):
    provider.will(*[Response([chunk(content="Half")])] * 4)
    agent = runtime()
    with pytest.raises(ModelError, match="broke off"):
        await agent.run("go")
    session = await agent.sessions.latest()
    assert (said(session), session.entries[-2]["qi_core"]["interrupted"]) == (["go", "Half"], True)


OVERFLOW = json.loads((DATA / "llama-server" / "d1-overflow.response.json").read_text())


@pytest.mark.parametrize(
    ("response", "error", "requests"),
    [
        (refusal(500, "Oops"), ModelError, 4),
        (refusal(503, "Too many tokens in flight"), ModelError, 4),
        (refusal(429, "Slow down"), RateLimited, 4),
        (refusal(429, "You exceeded your current quota"), RateLimited, 1),
        (refusal(429, "Slow down", retry_after="86400"), RateLimited, 1),
        (refusal(401, f"Incorrect key {KEY}"), AuthenticationFailed, 1),
        (refusal(400, OVERFLOW["error"]["message"]), ContextOverflow, 1),
        (refusal(404, "No such model"), ModelError, 1),
        (refusal(307, "Moved", location="/elsewhere"), ModelError, 1),
        (Response([b"<h1>Welcome</h1>"], 200, {"Content-Type": "text/html"}), ModelError, 1),
    ],
)
async def test_one_retry_layer_that_skips_permanent_errors(
    provider, runtime, response, error, requests
):
    provider.will(*[response] * 9)
    with pytest.raises(ModelError) as raised:
        await runtime().run("go")
    assert (type(raised.value), len(provider.requests)) == (error, requests)
    assert KEY not in "".join(traceback.format_exception(raised.value))


async def test_retry_after_is_obeyed_and_the_wait_can_be_cancelled(provider, runtime):
    provider.will(refusal(429, "Wait", retry_after="0.01"), refusal(503, "Wait", retry_after="100"))
    delays = []
    async with runtime().stream("go") as run:
        async for event in run:
            if isinstance(event, Retrying):
                delays.append(event.delay)
                if len(delays) == 2:
                    run.abort()
    assert (delays, event.status, len(provider.requests)) == ([0.01, 100], "aborted", 2)


async def test_abort_closes_the_connection(provider, runtime):
    provider.will(Response([chunk(content="Half"), HANG]))
    async with runtime().stream("go") as run:
        async for event in run:
            if isinstance(event, TextDelta):
                break
    assert await asyncio.to_thread(provider.hung_up.wait, 60)


async def test_an_oversized_event_fails_and_names_the_limit(provider, runtime):
    provider.will(Response([b"data: " + b"x" * 2000, HANG]))
    with pytest.raises(ModelError, match="max_event_bytes"):
        await runtime(max_event_bytes=1000).run("go")


async def test_a_refused_connection_names_the_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        model = ChatCompletions("small", base_url=f"http://{address}/v1")
        with pytest.raises(ModelError, match=f"{address}.*Check the endpoint"):
            await Runtime(model=model, retry=Retry(max_retries=0)).run("go")


@pytest.mark.parametrize(
    "options", [{"base_url": "localhost:8080"}, {"base_url": "http://h", "api_key": f"{KEY}\n"}]
)
def test_a_bad_url_or_key_is_refused_without_showing_the_key(options):
    with pytest.raises(ConfigError) as raised:
        ChatCompletions("small", **options)
    assert KEY not in str(raised.value)


def test_model_that_is_left_open_works_on_one_loop_after_another(provider, runtime):
    provider.will(says("one"), says("two"))
    agent = runtime()
    assert [asyncio.run(agent.run("go")).text for _ in range(2)] == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "reasoning", "level", "effort"),
    [
        ("small", None, "high", None),
        ("gpt-4o", None, "high", None),
        ("gpt-5", False, "high", None),
        ("gpt-5", None, "low", "low"),
        ("gpt-5", None, "max", "high"),
        ("gpt-5", None, "off", "minimal"),
        ("gpt-5.4", None, "xhigh", "xhigh"),
        ("gpt-5.4", None, "off", "none"),
        ("small", True, "medium", "medium"),
        ("small", True, "off", None),
        ("small", True, None, None),
    ],
)
async def test_thinking_level_goes_only_to_models_that_reason(
    provider, runtime, name, reasoning, level, effort
):
    provider.will(says("ok"))
    await runtime(name, reasoning=reasoning).run("go", thinking=level)
    assert provider.last.body.get("reasoning_effort") == effort


@pytest.mark.parametrize(
    ("level", "switch", "effort"),
    [(None, "enabled", "high"), ("xhigh", "enabled", "max"), ("off", "disabled", None)],
)
async def test_deepseek_gets_its_thinking_fields_and_its_reasoning_back(
    provider, runtime, level, switch, effort
):
    provider.will(openai(chunk(reasoning_content="Think."), piece("read", A, id="x")), says("ok"))
    agent = runtime("deepseek-v4-pro", provider="deepseek", options={"tool_choice": "auto"})
    await agent.run("go", thinking=level)
    body = provider.last.body
    assert (body["thinking"], body.get("reasoning_effort")) == ({"type": switch}, effort)
    assert ("tool_choice" in body) == (level == "off")
    assert body["messages"][1]["reasoning_content"] == "Think."


async def test_deepseek_cannot_be_forced_to_call_a_tool_while_it_thinks(runtime):
    agent = runtime(dialect="deepseek", reasoning=True, options={"tool_choice": "required"})
    with pytest.raises(ConfigError, match="tool_choice"):
        await agent.run("go", thinking="high")


async def test_provider_changes_mid_session(provider, runtime):
    details = [{"type": "reasoning.encrypted", "data": "SIGNED", "index": 0}]
    signed = piece("read", A, id="call_1", extra_content={"google": {"thought_signature": "SIG"}})
    provider.will(openai(chunk(reasoning_details=details), signed), calls("read", path="b"))
    provider.will(says("done"))
    session = (await runtime().run("go")).session
    own = provider.last.body["messages"]
    assert_valid(own)  # although the server used one id twice
    assert own[1]["reasoning_details"] == details
    assert own[1]["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "SIG"}}
    foreign = json.dumps(await next_messages(session))
    assert (
        "SIGNED" in foreign or "thought_signature" in foreign,
        "call_1" in foreign,
        "text of b" in foreign,
    ) == (False, False, True)


async def test_key_in_a_custom_header_stays_out_of_errors(provider, runtime):
    provider.will(refusal(401, "Bad token SECRET-01"))
    with pytest.raises(AuthenticationFailed, match=r"Bad token \[redacted\]"):
        await runtime(headers={"Authorization": "Bearer SECRET-01"}).run("go")
