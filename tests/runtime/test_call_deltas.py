"""A tool call's arguments stream as events."""

import json
from collections import defaultdict

from support import events_of
from support.provider import DROP, Response, anthropic, calls, openai, piece, says
from support.strict_providers import CHAT, KEY, Say, Use
from support.transports import A, B, agent, each_cut, each_transport

from qi_core import Runtime, hookimpl, tool
from qi_core.entries import ToolStep
from qi_core.events import Retrying, SubagentEvent, ToolCallDelta, ToolPending, ToolStart
from qi_core.extensions import subagents
from qi_core.models import LiteLLM
from qi_core.testing import Call, Reply, ScriptedModel


def joined(events):
    """Return each call's name and arguments by its id, as a front end would assemble them."""
    texts = defaultdict(str)
    for event in events:
        if isinstance(event, Retrying):
            texts.clear()
        elif isinstance(event, ToolCallDelta):
            texts[event.call_id, event.name] += event.text
    return dict(texts)


async def streamed_and_stored(runtime):
    session = await runtime.sessions.new()
    events = await events_of(runtime, session=session)
    steps = [entry.view for entry in session.entries if isinstance(entry.view, ToolStep)]
    stored = {(call.id, call.name): call.arguments for step in steps for call in step.calls}
    started = {(event.call_id, event.name) for event in events if isinstance(event, ToolStart)}
    assert joined(events) == stored
    assert started == stored.keys()
    return events, [*stored.values()]


@each_transport
async def test_the_pieces_join_to_the_stored_arguments(makers, name):
    makers.will([Say("Looking."), Use("read", {"path": "é"}), Use("read", {})])
    async with agent(makers.model(name)) as runtime:
        _, arguments = await streamed_and_stored(runtime)
    assert [json.loads(text or "{}") for text in arguments] == [{"path": "é"}, {}]


async def test_arguments_stream_through_litellm(provider, closes_litellm):
    opening = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": text} for text in (A[:5], A[5:])]
    provider.will(anthropic([opening, *deltas], stop="tool_use"), anthropic())
    model = LiteLLM("anthropic/claude-haiku-4-5", base_url=provider.url, api_key=KEY)
    async with agent(model) as runtime:
        events, arguments = await streamed_and_stored(runtime)
    assert arguments == [A]
    assert sum(isinstance(event, ToolCallDelta) for event in events) > 1


@each_cut
async def test_each_way_to_split_two_calls(makers, provider, pieces):
    provider.will(openai(*pieces, finish="tool_calls"))
    async with agent(makers.model(CHAT)) as runtime:
        _, arguments = await streamed_and_stored(runtime)
    assert arguments == [A, B]


async def test_a_late_name_and_a_split_character_are_waited_for(makers, provider):
    pieces = [piece(None, '{"path"', index=0), piece("read", ': "\ud83d', index=0)]
    provider.will(openai(*pieces, piece(None, '\ude00"}', index=0), finish="tool_calls"))
    async with agent(makers.model(CHAT)) as runtime:
        _, arguments = await streamed_and_stored(runtime)
    assert arguments == ['{"path": "😀"}']


async def test_a_retry_voids_the_pieces(makers, provider):
    broken = Response([piece("read", '{"path": "lost', index=0, id="x"), DROP])
    provider.will(broken, calls("read", path="a"), says("Done."))
    async with agent(makers.model(CHAT)) as runtime:
        events, arguments = await streamed_and_stored(runtime)
    assert arguments == [A]
    assert len({event.call_id for event in events if isinstance(event, ToolCallDelta)}) == 2


async def test_a_scripted_call_that_waits_has_the_same_id_for_an_observer():
    seen = []

    class Observer:
        @hookimpl
        def qi_event(self, event):
            seen.append(event)

    send = tool(lambda text: "sent", name="send", approval=True)
    model = ScriptedModel(Call("send", {"text": "word " * 30}))
    await Runtime(model=model, tools=[send], extensions=[Observer()]).run("go")
    [pending] = [event for event in seen if isinstance(event, ToolPending)]
    deltas = [event for event in seen if isinstance(event, ToolCallDelta)]
    assert len(deltas) > 1
    assert json.loads(joined(deltas)[pending.call_id, "send"]) == pending.arguments
    assert json.loads(deltas[0].to_json())["kind"] == "tool_call_delta"


async def test_a_subagents_pieces_reach_the_parents_reader():
    look = tool(lambda path: "seen", name="look", read_only=True)
    start = Call("agent", {"description": "Look", "prompt": "Look."})
    model = ScriptedModel(start, Call("look", A), "Seen.", "Done.")
    async with Runtime(model=model, tools=[look], extensions=[subagents()]) as runtime:
        events = await events_of(runtime)
    inner = [event.event for event in events if isinstance(event, SubagentEvent)]
    assert [*joined(inner).values()] == [A]


async def test_a_backlog_joins_only_the_pieces_of_one_call():
    look = tool(lambda path: "seen", name="look", read_only=True)
    texts = [json.dumps({"path": letter * 100}) for letter in "ab"]
    step = Reply("word " * 1100, calls=[Call("look", text) for text in texts])
    runtime = Runtime(model=ScriptedModel(step, "Done."), tools=[look])
    async with runtime.stream("go") as run:
        await run.result()
        deltas = [event async for event in run if isinstance(event, ToolCallDelta)]
    assert [delta.text for delta in deltas] == texts
