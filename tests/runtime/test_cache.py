"""Cache marks, and the keepalive."""

import asyncio
import json

import pytest
from support import said, until
from support.provider import anthropic, anthropic_text, gemini, says

from qi_core import Runtime, Sessions, tool
from qi_core.errors import ConfigError, InvalidInput, ModelError
from qi_core.models import ChatCompletions, LiteLLM
from qi_core.testing import Call, Reply, ScriptedModel

pytestmark = pytest.mark.usefixtures("closes_litellm")

MARK = {"type": "ephemeral"}
NOP = tool(lambda: "nothing", name="nop")


def marks(received):
    return json.dumps(received.body).count("cache_control")


async def test_anthropic_gets_three_marks_that_move_with_the_conversation(provider):
    steps = ScriptedModel("a0", Call("nop"), Call("nop"), ModelError("Down."))
    runtime = Runtime(model=steps, tools=[NOP], instructions="Hi.")
    session = (await runtime.run("q0")).session
    with pytest.raises(ModelError):
        await runtime.run("q1", session=session)
    provider.will(anthropic(anthropic_text("a1")))
    model = LiteLLM("anthropic/claude-sonnet-4-5", api_base=provider.url, api_key="k")
    await runtime.resume(session, model=model)
    body = provider.last.body
    assert body["system"][-1]["cache_control"] == MARK
    marked = [message["content"][-1].get("cache_control") for message in body["messages"]]
    assert (marked, marks(provider.last)) == ([None] * 4 + [MARK, None, MARK], 3)
    assert "cache_control" not in str([dict(entry) for entry in session.entries])


@pytest.mark.parametrize(
    ("name", "marked_in"),
    [
        ("anthropic/claude-sonnet-4-5", {"auto", "on"}),
        ("openrouter/anthropic/claude-sonnet-4.5", {"auto", "on"}),
        ("openai/claude-sonnet-4-5", {"on"}),
        ("openai/gpt-4o", set()),
        ("deepseek/deepseek-chat", set()),
        ("gemini/gemini-2.5-flash", set()),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "on", "off"])
async def test_marks_go_only_where_they_are_needed_through_litellm(provider, name, marked_in, mode):
    replies = {"anthropic": anthropic(anthropic_text("a")), "gemini": gemini({"text": "a"})}
    provider.will(replies.get(name.partition("/")[0], says("a")))
    model = LiteLLM(name, api_base=provider.url, api_key="k")
    await Runtime(model=model, instructions="Hi.", cache=mode).run("q")
    assert marks(provider.last) == (2 if mode in marked_in else 0)


@pytest.mark.parametrize(
    ("name", "served_by", "marked_in"),
    [
        ("anthropic/claude-x", "openrouter", {"auto", "on"}),
        ("claude-x", "relay", {"on"}),
        ("qwen", "openrouter", set()),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "on", "off"])
async def test_marks_go_only_where_they_are_needed_on_the_direct_transport(
    provider, name, served_by, marked_in, mode
):
    provider.will(says("a"), says("NOTES"))
    runtime = Runtime(model=ChatCompletions(name, base_url=provider.url, provider=served_by))
    session = await runtime.sessions.new()
    await runtime.configure(session, cache=mode)
    await runtime.run("q", session=await runtime.sessions.open(session.id))
    content = [{"type": "text", "text": "q", "cache_control": MARK}] if mode in marked_in else "q"
    assert provider.last.body["messages"] == [{"role": "user", "content": content}]
    await runtime.compact(session)
    assert marks(provider.last) == 0  # A cache write costs extra, and would never be read.


def test_invalid_cache_and_keepalive_options_are_refused():
    with pytest.raises(InvalidInput, match="auto, on, off"):
        Runtime(cache="yes")
    with pytest.raises(ConfigError, match=r"keepalive= takes a positive number of seconds, not 0"):
        Runtime(keepalive=0)


async def test_keepalive_extends_the_conversation_is_counted_and_ends_with_the_runtime(store):
    model = ScriptedModel(*[Reply("OK", usage={"prompt_tokens": 5})] * 9999)
    tasks = asyncio.all_tasks()
    async with Runtime(model=model, tools=[NOP], store=store, keepalive=0.01) as runtime:
        session = (await runtime.run("q")).session
        await until(lambda: session.usage().llm_calls >= 3)
        first, ping = model.requests[:2]
        assert (ping.messages[:1], ping.tools, ping.max_tokens) == (first.messages, first.tools, 16)
        for turn in range(10):  # Each turn meets the keepalive at a different moment.
            await asyncio.sleep(turn / 500)
            await runtime.run("q", session=session)
    assert not [task for task in asyncio.all_tasks() - tasks if "keepalive" in task.get_name()]
    stored = await Sessions(store).open(session.id)
    assert (said(stored), stored.branch_points, stored.usage().steps) == (["q", "OK"] * 11, 0, 11)


@pytest.mark.parametrize("change", ["off", "moved", "elsewhere", "deleted", "failure"])
async def test_keepalive_stops_by_itself(change):
    model = ScriptedModel("a", ModelError("Down.") if change == "failure" else "OK", *["OK"] * 99)
    runtime = Runtime(model=model, keepalive=0.3, cache="off" if change == "off" else "auto")
    session = (await runtime.run("q")).session
    [task] = [running for running in asyncio.all_tasks() if "keepalive" in running.get_name()]
    if change == "moved":
        session.move_to(None)
    elif change == "elsewhere":
        other = await runtime.sessions.open(session.id)
        await Runtime(model=ScriptedModel("b")).run("q2", session=other)
    elif change == "deleted":
        await runtime.sessions.delete(session)
    await task
    assert len(model.requests) == 1 + (change == "failure")


async def test_there_is_no_keepalive_unless_asked():
    tasks = asyncio.all_tasks()
    await Runtime(model=ScriptedModel("a")).run("q")
    assert asyncio.all_tasks() == tasks
