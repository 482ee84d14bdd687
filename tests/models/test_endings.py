"""How replies end, how providers fail, and what local servers do differently."""

import json
import struct
import zlib

import pytest
from support import events_of, notices_in, png, said, talk
from support.provider import (
    Response,
    anthropic,
    anthropic_text,
    chunk,
    openai,
    piece,
    refusal,
    says,
)
from support.strict_providers import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    KEY,
    Say,
    Use,
    call_item,
    gemini_stream,
    message_item,
    responses_stream,
)
from support.transports import agent, each_transport, read

from qi_core import Attachment, Prompt, Retry, Runtime, tool
from qi_core.errors import AuthenticationFailed, ContextOverflow, ModelError, RateLimited
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.testing import Call, RecordingModel, ReplayModel, Reply, ScriptedModel

DONE = b"data: [DONE]\n\n"


def ending_in(name, reason):
    """A reply with text and a call that needs no arguments, which ends for that reason."""
    if name == CLAUDE:
        call = [{"type": "tool_use", "id": "toolu_1", "name": "wipe", "input": {}}]
        return anthropic(anthropic_text("Half"), call, stop=reason)
    if name == GPT:
        items = message_item("m", "Half"), call_item("fc", "wipe", {})
        return responses_stream(*items, status="incomplete", incomplete_details={"reason": reason})
    if name == GEMINI:
        return gemini_stream({"text": "Half"}, {"functionCall": {"name": "wipe"}}, finish=reason)
    return openai(chunk(content="Half"), piece("wipe", "{}", index=0, id="x"), finish=reason)


def failing(status, **error):
    body = json.dumps({"error": error}).encode()
    return Response([body], status, {"Content-Type": "application/json"})


@pytest.fixture
def wipe():
    """A tool that must not run."""
    runs = []
    yield tool(lambda: runs.append(1), name="wipe")
    assert runs == []


@pytest.fixture(params=["direct", "litellm"])
def connect(request, makers, provider, closes_litellm):
    def through_litellm(name):
        route = {CLAUDE: "anthropic", GEMINI: "gemini"}.get(name, "openai")
        return LiteLLM(f"{route}/{name}", api_base=provider.url, api_key=KEY)

    return makers.model if request.param == "direct" else through_litellm


@pytest.mark.parametrize(
    ("name", "reason", "status"),
    [
        (CLAUDE, "max_tokens", "limit"),
        (CLAUDE, "refusal", "blocked"),
        (GPT, "max_output_tokens", "limit"),
        (GPT, "content_filter", "blocked"),
        (GEMINI, "MAX_TOKENS", "limit"),
        (GEMINI, "CONTINUATION", "limit"),
        (GEMINI, "SAFETY", "blocked"),
        (GEMINI, "OTHER", "blocked"),
        (CHAT, "length", "limit"),
        (CHAT, "content_filter", "blocked"),
        (CHAT, "sensitive", "blocked"),
        (CHAT, "content_filter: PROHIBITED_CONTENT", "blocked"),
    ],
)
async def test_no_call_of_a_cut_reply_runs(connect, provider, wipe, name, reason, status):
    provider.will(*[ending_in(name, reason)] * 2)
    result = await agent(connect(name), tools=[wipe]).run("go")
    assert (result.status, result.text, said(result.session)) == (status, "Half", ["go", "Half"])
    assert "did not run: wipe" in result.notices[-1]


@pytest.mark.parametrize(
    ("name", "response", "detail"),
    [
        (GEMINI, Response([{"promptFeedback": {"blockReason": "JAILBREAK"}}]), "JAILBREAK"),
        (CHAT, openai(chunk(refusal="I cannot.")), "refused"),
    ],
)
async def test_a_refusal_in_any_form_blocks_the_turn_and_gives_its_detail(
    makers, provider, name, response, detail
):
    provider.will(response)
    result = await agent(makers.model(name)).run("go")
    assert (result.status, detail in result.notices[-1]) == ("blocked", True)


@pytest.mark.parametrize(
    ("native", "used", "status"),
    [("max_output_tokens", 1, "limit"), ("SAFETY", 1, "blocked"), (None, 500, "limit")],
)
async def test_a_cut_reply_is_recognised_when_reported_as_tool_calls(
    makers, provider, wipe, native, used, status
):
    reply = openai(
        piece("wipe", "{}", id="x"), finish="tool_calls", usage={"completion_tokens": used}
    )
    reply.parts[1]["choices"][0]["native_finish_reason"] = native
    provider.will(reply)
    model = makers.model(CHAT, options={"max_tokens": 500})
    assert (await agent(model, tools=[wipe]).run("go")).status == status


@pytest.mark.parametrize("reason", ["brand_new", "function_call_filter: MALFORMED_FUNCTION_CALL"])
@pytest.mark.parametrize("name", [CLAUDE, CHAT])
async def test_calls_run_only_after_a_normal_finish_reason(makers, provider, wipe, name, reason):
    provider.will(ending_in(name, reason))
    assert (await agent(makers.model(name), tools=[wipe]).run("go")).text == "ok"


async def test_resume_continues_after_a_cut_but_not_after_a_filter(wipe):
    cut = Reply("Half", calls=[Call("wipe")], finish_reason="length")
    model = ScriptedModel(cut, cut, "Rest.", Reply("No", finish_reason="content_filter"))
    runtime = Runtime(model=model, tools=[wipe])
    session = (await runtime.run("go")).session
    assert (await runtime.resume(session)).text == "Rest."
    assert "none of its tool calls ran" in model.requests[-1].messages[-1]["content"]
    await runtime.run("more", session=session)
    assert ((await runtime.resume(session)).status, len(model.requests)) == ("blocked", 4)


@pytest.mark.parametrize("reason", ["length", "content_filter"])
@pytest.mark.parametrize("command", ["-p", "exec"])
def test_the_command_fails_on_a_cut_reply_and_prints_its_text(qi, endpoint, command, reason):
    endpoint.answer = lambda body: says("Half", finish=reason)
    done = qi(command, "go")
    assert (done.returncode, done.stdout) == (1, b"Half\n")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (GEMINI, "MALFORMED_RESPONSE"),
        (GEMINI, "UNEXPECTED_TOOL_CALL"),
        (GEMINI, "TOO_MANY_TOOL_CALLS"),
        (GEMINI, "MISSING_THOUGHT_SIGNATURE"),
        (CHAT, "network_error"),
        (CHAT, "malformed_tool_use"),
    ],
)
async def test_a_broken_ending_is_retried_and_then_fails(connect, provider, wipe, name, reason):
    provider.will(*[ending_in(name, reason)] * 4)
    with pytest.raises(ModelError, match=f"broke off.*{reason}"):
        await agent(connect(name), tools=[wipe]).run("go")
    assert len(provider.requests) == 4


def bedrock_event(kind, **fields):
    """Return one message of AWS's binary event stream."""
    names = {b":event-type": kind.encode(), b":message-type": b"event"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in names.items()
    )
    body = json.dumps(fields).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.mark.usefixtures("closes_litellm")
async def test_bedrocks_malformed_tool_use_is_retried(provider, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    text = bedrock_event("contentBlockDelta", contentBlockIndex=0, delta={"text": "ok"})
    for reason in ("malformed_tool_use", "end_turn"):
        provider.will(Response([text, bedrock_event("messageStop", stopReason=reason)]))
    options = {"api_base": provider.url, "api_key": KEY, "aws_region_name": "us-east-1"}
    model = LiteLLM(f"bedrock/converse/us.anthropic.{CLAUDE}", **options)
    result = await agent(model).run("go", thinking="high")
    assert (result.text, len(provider.requests)) == ("ok", 2)
    assert provider.last.body["additionalModelRequestFields"]["thinking"]["type"] == "adaptive"


async def test_pause_turn_is_refused_with_the_reason(connect, provider):
    provider.will(anthropic(anthropic_text("Searching."), stop="pause_turn"))
    with pytest.raises(ModelError, match=r"pause_turn.*max_uses"):
        await agent(connect(CLAUDE)).run("go")
    assert len(provider.requests) == 1


@pytest.mark.usefixtures("closes_litellm")
async def test_litellm_sends_the_providers_tools_beside_ours(provider):
    provider.will(anthropic(anthropic_text("ok")))
    search = {"type": "web_search_20250305", "name": "web_search"}
    model = LiteLLM(f"anthropic/{CLAUDE}", api_base=provider.url, api_key=KEY, tools=[search])
    await agent(model).run("go")
    assert [tool["name"] for tool in provider.last.body["tools"]] == ["read", "web_search"]


WHOLE_CALL = responses_stream(call_item("fc", "wipe", {})).parts
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (CLAUDE, ending_in(CLAUDE, "tool_use").parts[:-2]),
        (CLAUDE, [*ending_in(CLAUDE, "tool_use").parts[:3], OVERLOADED]),
        (CLAUDE, ending_in(CLAUDE, "schema_enforcement_failed").parts),
        (GPT, WHOLE_CALL[:-1]),
        (GPT, [*WHOLE_CALL[:-2], WHOLE_CALL[-1]]),
        (GPT, responses_stream(status="failed", error={"code": "server_error"}).parts),
        (GEMINI, ending_in(GEMINI, "STOP").parts[:1]),
        (CHAT, [*ending_in(CHAT, "tool_calls").parts[:-1], {"error": {"code": 502}}, DONE]),
        (CHAT, [chunk(content="Half"), {"choices": [], "usage": {"prompt_tokens": 1}}]),
    ],
)
async def test_a_stream_that_is_not_whole_is_retried(makers, provider, wipe, name, parts):
    provider.will(Response(parts))
    result = await agent(makers.model(name), tools=[wipe]).run("go")
    assert (result.text, len(provider.requests)) == ("ok", 2)


async def test_usage_and_done_with_no_finish_reason_is_a_whole_reply(makers, provider):
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    provider.will(Response([piece("read", "{}", index=0, id="x"), usage, DONE]))
    provider.will(Response([chunk(content="Whole."), usage, DONE]))
    result = await agent(makers.model(CHAT)).run("go")
    assert (result.status, result.text, result.usage.tools) == ("completed", "Whole.", 1)


UPSTREAM = json.dumps({"error": {"message": "prompt is too long: 9000 tokens > 8192 maximum"}})


@pytest.mark.parametrize(
    ("name", "response"),
    [
        (CLAUDE, ending_in(CLAUDE, "model_context_window_exceeded")),
        (CHAT, ending_in(CHAT, "model_context_window_exceeded")),
        (CHAT, refusal(400, "Prompt too long")),
        (CHAT, Response([], 413)),
        (CHAT, failing(400, message="Provider returned error", metadata={"raw": UPSTREAM})),
    ],
)
async def test_an_overflow_is_compacted_and_tried_once_more(
    connect, provider, wipe, name, response
):
    runtime = agent(connect(name), tools=[wipe])
    session = await talk(await runtime.sessions.new(), *["word " * 2000, "a"] * 3)
    provider.will(response)
    events = await events_of(runtime, session=session)
    assert ("compacted" in [event.kind for event in events], events[-1].text) == (True, "ok")


async def test_an_overflow_inside_a_responses_stream_raises_context_overflow(makers, provider):
    provider.will(responses_stream(status="failed", error={"code": "context_length_exceeded"}))
    with pytest.raises(ContextOverflow):
        await agent(makers.model(GPT)).run("go")


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "33s"}
IN_STREAM = {
    "type": "error",
    "code": "rate_limit_exceeded",
    "message": "Please try again in 750ms.",
}


@pytest.mark.parametrize(
    ("name", "response", "seconds"),
    [
        (GEMINI, failing(429, message="You exceeded your current quota", details=[RETRY_INFO]), 33),
        (CHAT, refusal(429, "Rate limit reached. Please try again in 1m2.5s. Need more?"), 62.5),
        (CHAT, refusal(429, "Please retry after 20 seconds."), 20),
    ],
)
async def test_a_wait_in_the_body_is_obeyed(connect, provider, name, response, seconds):
    provider.will(response)
    async with agent(connect(name)).stream("go") as run:
        async for event in run:
            if event.kind == "retrying":
                break
    assert event.delay == seconds


@pytest.mark.parametrize(
    ("name", "response", "kind", "text"),
    [
        (CLAUDE, refusal(400, "The 'café' is closed"), ModelError, ": The 'café' is closed."),
        (GEMINI, refusal(400, "The 'café' is closed"), ModelError, ": The 'café' is closed."),
        (GEMINI, refusal(400, "API key not valid."), AuthenticationFailed, "Check the API key"),
        (CLAUDE, refusal(400, "Your credit balance is too low"), RateLimited, "billing"),
        (
            CLAUDE,
            failing(429, message="No.", details={"error_code": "enforced_spend_limit_reached"}),
            RateLimited,
            "billing",
        ),
        (GPT, failing(400, message="None.", code="model_not_found"), ModelError, "model's name"),
        (
            CHAT,
            failing(400, message="Provider returned error", metadata={"raw": UPSTREAM}),
            ContextOverflow,
            "Provider returned error: prompt is too long",
        ),
    ],
)
async def test_an_error_has_its_class_and_the_providers_words(
    connect, provider, name, response, kind, text
):
    provider.will(response)
    with pytest.raises(ModelError) as raised:
        await agent(connect(name)).run("go")
    assert (type(raised.value), len(provider.requests)) == (kind, 1)
    assert text in str(raised.value)
    assert "{" not in str(raised.value)


async def test_a_rate_limit_inside_a_stream_keeps_its_retry_delay(makers, provider):
    provider.will(Response([IN_STREAM]))
    with pytest.raises(RateLimited) as raised:
        await Runtime(model=makers.model(GPT), retry=Retry(max_retries=0)).run("go")
    assert raised.value.retry_after == 0.75


@each_transport
async def test_a_refused_image_is_replaced_by_a_note(makers, provider, name):
    def prompt():
        return Prompt("See.", attachments=[Attachment("a.png", png(4))])

    runtime = agent(makers.model(name, vision=True))
    session = (await runtime.run(prompt())).session
    provider.will(refusal(400, "Could not process image"))
    result = await runtime.run(prompt(), session=session)
    assert (result.text, "in place of the image" in result.notices[-1]) == ("ok", True)
    await runtime.run("more", session=await runtime.sessions.open(session.id))
    provider.will(refusal(400, "Too many images"))
    await runtime.run("more", session=session)
    bodies = [json.dumps(request.body) for request in provider.requests]
    assert [body.count("iVBOR") for body in bodies] == [1, 2, 1, 1, 1, 0]
    assert bodies[-1].count("refused this image") == 2
    other = ScriptedModel("ok", vision=True)
    await runtime.run("more", session=session, model=other)
    assert str(other.requests[0].messages).count("iVBOR") == 2


PICTURE = Prompt("See.", attachments=[Attachment("a.png", png(4))])


@pytest.mark.parametrize(
    ("said", "notes"),
    [
        ("messages[1].content must be a string", [False, True]),
        ("Too much media: 2 images > 1", [True, False]),
    ],
)
async def test_the_refusal_decides_which_image_is_dropped(makers, provider, said, notes):
    runtime = agent(makers.model(CHAT, vision=True))
    session = (await runtime.run(PICTURE)).session
    provider.will(refusal(400, said))
    await runtime.run(PICTURE, session=session)
    prompts = [message for message in provider.last.body["messages"] if message["role"] == "user"]
    assert ["refused this image" in str(prompt) for prompt in prompts] == notes


async def test_images_stay_if_leaving_them_out_does_not_help(makers, provider):
    runtime = agent(makers.model(CHAT, vision=True))
    session = (await runtime.run(PICTURE)).session
    provider.will(*[refusal(400, "Invalid schema for function 'resize_image'")] * 3)
    with pytest.raises(ModelError, match="Invalid schema"):
        await runtime.run(PICTURE, session=session)
    await runtime.run("more", session=session)
    assert json.dumps(provider.last.body).count("iVBOR") == 2


@pytest.mark.parametrize(("status", "tries"), [(429, 1), (400, 2)])
async def test_a_workaround_that_does_not_help_is_not_kept(provider, status, tries):
    model = ChatCompletions("alias", base_url=provider.url)
    runtime = Runtime(model=model, tools=[read], retry=Retry(max_retries=0))
    provider.will(openai(piece("read", "{}", id="x")), refusal(401, "Stop."))
    with pytest.raises(ModelError):
        await runtime.run("go", session=(session := await runtime.sessions.new()))
    provider.will(*[refusal(status, "Your role may not use this model.")] * tries, says("ok"))
    with pytest.raises(ModelError, match="Your role"):
        await runtime.run("more", session=session)
    assert (await runtime.run("more", session=session)).text == "ok"
    assert "I have the results" not in str(provider.last.body)


@pytest.mark.parametrize(
    ("name", "text"), [(CLAUDE, "<think>plan</think> 4"), (CHAT, "<think> is a tag of Qwen's.")]
)
async def test_a_think_tag_that_is_part_of_the_answer_stays_in_the_text(makers, name, text):
    makers.will([Say(text)])
    events = await events_of(agent(makers.model(name)))
    streamed = "".join(event.text for event in events if event.kind == "text_delta")
    assert (streamed, events[-1].text) == (text, text)


async def test_an_error_about_images_is_raised_if_the_request_has_no_image(makers, provider):
    provider.will(refusal(400, "Could not process image"))
    with pytest.raises(ModelError, match="Could not process image"):
        await agent(makers.model(CLAUDE)).run("go")


async def test_a_server_that_needs_alternating_roles_is_remembered(makers, provider):
    makers.will(*[[Use("read", {"path": "png"})]] * 2)
    assert (await agent(makers.model("alias", vision=True)).run("go")).text == "ok"
    assert (len(makers.refused), len(provider.requests)) == (1, 4)
    makers.refused.clear()


def test_facts_and_the_prompt_are_one_message(qi, makers, endpoint):
    assert qi("-p", "-n", "Named", "hi").stdout == b"ok\n"
    assert [message["role"] for message in endpoint.last.body["messages"]] == ["system", "user"]


@pytest.mark.parametrize("name", ["deepseek-reasoner", "kimi-k3"])
async def test_a_step_with_no_reasoning_goes_back_with_the_field(provider, name):
    provider.will(openai(piece("read", "{}", id="x")), says("ok"))
    host = "moonshot" if name.startswith("kimi") else "deepseek"
    await agent(ChatCompletions(name, base_url=provider.url, provider=host)).run("go")
    assert provider.last.body["messages"][2]["reasoning_content"] == ""


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("\n<think>a <b> c</think>\n\nYes <think>.", "a <b> c", "Yes <think>."),
        ("<think></think>Yes.", "", "Yes."),
        ("<thinker> is a tag.", "", "<thinker> is a tag."),
        ("<thi", "", "<thi"),
        ("Use <think>a</think>.", "", "Use <think>a</think>."),
    ],
)
async def test_think_tags_at_the_start_are_thinking(
    provider, tmp_path, size, content, thinking, text
):
    pieces = [chunk(content=content[at : at + size]) for at in range(0, len(content), size)]
    provider.will(openai(*pieces), says("ok"))
    recorded = RecordingModel(ChatCompletions("m", base_url=provider.url), tmp_path / "run.jsonl")
    for make in (lambda: recorded, lambda: ReplayModel(tmp_path / "run.jsonl")):
        runtime = Runtime(model=make())
        events = await events_of(runtime, session=(session := await runtime.sessions.new()))
        streamed = [
            "".join(event.text for event in events if event.kind == kind)
            for kind in ("thinking_delta", "text_delta")
        ]
        assert (streamed, events[-1].text) == ([thinking, text], text)
        await runtime.run("more", session=session)
    assert provider.last.body["messages"][1] == {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    ("text", "noticed"),
    [
        ('I will.\n<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>', True),
        ('```json\n{"name": "read", "parameters": {"path": "a"}}\n```', True),
        ("<function=read><parameter=path>a</parameter></function>", True),
        ('[TOOL_CALLS]read[ARGS]{"path": "a"}', True),
        ('{"name": "Ada", "arguments": []}', False),
        ("I did read it.", False),
    ],
)
async def test_a_call_that_is_written_as_text_gets_a_notice(text, noticed):
    events = await events_of(Runtime(model=ScriptedModel(text), tools=[read]))
    assert ["--jinja" in notice for notice in notices_in(events)] == [True] * noticed
