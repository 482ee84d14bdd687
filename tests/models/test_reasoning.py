"""Reasoning goes back exactly while it is valid, and is dropped when it is not."""

import json
import random
import shutil
from contextlib import suppress

import attrs
import pytest
from support import DATA, png, write
from support.provider import anthropic, anthropic_text, gemini
from support.strict_providers import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    KEY,
    STAND_IN,
    Say,
    Think,
    Use,
    message_item,
    reasoning_item,
    responses_stream,
)
from support.transports import agent, each_maker, read

from qi_core import Attachment, Compaction, Prompt, Runtime, hookimpl, load_runtime, tool
from qi_core.errors import InvalidInput
from qi_core.models import LiteLLM
from qi_core.stores import JsonlStore
from qi_core.testing import RecordingModel, ReplayModel

INTERLEAVED = [
    *(Think("First."), Say("One."), Use("read", {"path": "a"})),
    *(Think("Second."), Say("Two."), Use("read", {"path": "b"})),
]
STEP, ANSWER = [Think("Hm."), Use("read", {})], [Think("So."), Say("Done.")]
DEPLOY = tool(lambda: "Deployed.", name="deploy", deferred=True)


def signatures(request):
    text = json.dumps(request.body).replace(f'"thoughtSignature": "{STAND_IN}"', "")
    return sum(map(text.count, ('"signature"', '"encrypted_content"', '"thoughtSignature"')))


def conversation(request):
    body = request.body
    return body.get("messages") or body.get("input") or body["contents"]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        (CLAUDE, "thinking text tool_use thinking text tool_use"),
        (GPT, "reasoning message function_call reasoning message function_call"),
        (GEMINI, "thought text functionCall thought text functionCall"),
    ],
)
async def test_a_reply_goes_back_in_its_order_after_a_restart(makers, provider, store, name, kinds):
    makers.will(INTERLEAVED, ANSWER)
    first = agent(makers.model(name), store=store)
    session = (await first.run("go")).session
    later = agent(makers.model(name), store=store)
    await later.run("more", session=await later.sessions.open(session.id))
    sent = conversation(provider.last)
    parts = sent[2:8] if name == GPT else sent[1].get("content") or sent[1]["parts"]
    names = ("thought", "functionCall", "text")
    found = [part.get("type") or next(name for name in names if name in part) for part in parts]
    assert " ".join(found) == kinds
    assert signatures(provider.last) == (2 if name == GEMINI else 3)
    if name == GPT:
        assert [item["phase"] for item in sent if "phase" in item] == [
            *["commentary"] * 2,
            "final_answer",
        ]


async def test_a_reply_longer_than_an_entry_goes_back_whole(makers, provider):
    makers.will([Think("hm " * 4000), Say("word " * 4000), Think(""), Use("read", {})])
    await agent(makers.model(CLAUDE)).run("go")
    assert signatures(provider.last) == 2


@pytest.mark.parametrize("change", ["compaction", "deferred tool", "plan mode", "AGENTS.md"])
async def test_stale_thinking_is_dropped_and_new_thinking_kept(makers, provider, project, change):
    def runtime():
        settings = {"compaction": {"keepRecentTokens": 100}}
        model = makers.model(CLAUDE)
        return load_runtime(
            cwd=project, model=model, tools=[DEPLOY], auto_title=False, settings=settings
        )

    step = [Think("Hm."), Use("ls", {})]
    makers.will(ANSWER, step, ANSWER)
    async with runtime() as first:
        session = (await first.run("word " * 2000)).session
        await first.run("again", session=session)
        assert signatures(provider.last) == 2
        if change == "compaction":
            await first.compact(session)
        elif change == "plan mode":
            await first.command("/mode plan", session=session)
        elif change == "AGENTS.md":
            write(project / "AGENTS.md", "Use tabs.")
        else:
            makers.will([Think("Hm."), Use("tool_search", {"query": "deploy"})])
    makers.will(step, ANSWER)
    async with runtime() as second:
        result = await second.run("more", session=await second.sessions.open(session.id))
    assert (result.text, "Done." in str(provider.last.body)) == ("Done.", True)
    assert [*map(signatures, provider.requests[-2:])] == [0, 1]


@pytest.mark.parametrize("name", ["claude-haiku-4-5", GPT, GEMINI])
async def test_reasoning_that_is_not_bound_outlasts_a_change_of_tools(makers, provider, name):
    makers.will([Think("Hm."), Use("tool_search", {"query": "deploy"})])
    await agent(makers.model(name), tools=[DEPLOY]).run("go", thinking="low")
    assert signatures(provider.last) == 1


@each_maker
async def test_reasoning_that_the_provider_refuses_is_left_out_for_good(makers, provider, name):
    makers.will(STEP, ANSWER, STEP, ANSWER)
    runtime = agent(makers.model(name))
    session = (await runtime.run("go")).session
    makers.account = "second"
    assert (await runtime.run("more", session=session)).text == "Done."
    await agent(makers.model(name)).run("again", session=await runtime.sessions.open(session.id))
    assert ([*map(signatures, provider.requests[2:])], len(makers.refused)) == ([2, 0, 1, 2], 1)
    makers.refused.clear()


def redacting(change):
    class Redacts:
        @hookimpl
        def qi_request(self, request):
            return attrs.evolve(request, messages=[*map(change, request.messages)])

    return Redacts()


def in_content(message):
    content = message.get("content")
    return {**message, "content": content and content.replace("SECRET", "XXXXXX")}


def everywhere(message):
    return json.loads(json.dumps(message).replace("SECRET", "XXXXXX"))


def in_reasoning(message):
    return {k: v.replace("SECRET", "") if type(v) is str else v for k, v in message.items()}


@each_maker
@pytest.mark.parametrize(
    ("change", "reply"),
    [
        (in_content, [Think("It is SECRET."), Say("It is SECRET."), Use("read", {})]),
        (in_reasoning, [Think("It is SECRET."), Use("read", {})]),
        (everywhere, [Think("It is SECRET."), Say("SECRET"), Use("read", {"path": "SECRET"})]),
    ],
)
async def test_a_redacting_hook_is_not_bypassed(makers, provider, name, change, reply):
    makers.will(reply, STEP, ANSWER)
    result = await agent(makers.model(name), extensions=[redacting(change)]).run("go")
    assert (result.text, signatures(provider.last)) == ("Done.", 1)  # the next step's signature
    assert "SECRET" not in json.dumps([request.body for request in provider.requests])


@each_maker
async def test_a_recording_with_reasoning_replays(makers, tmp_path, name):
    makers.will(INTERLEAVED, ANSWER)
    await agent(RecordingModel(makers.model(name), tmp_path / "run.jsonl")).run("go")
    assert (await agent(ReplayModel(tmp_path / "run.jsonl")).run("go")).text == "Done."


@pytest.mark.parametrize(
    ("provider_name", "name", "answer", "kept"),
    [
        (
            "anthropic",
            "claude-sonnet-5-5",
            anthropic(anthropic_text("ok")),
            [
                {"type": "thinking", "thinking": "Let me look.", "signature": "CLAUDE-SIGNATURE"},
                {"type": "redacted_thinking", "data": "CLAUDE-REDACTED"},
                {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a"}},
            ],
        ),
        (
            "gemini",
            "gemini-3.5-flash",
            gemini({"text": "ok"}),
            [
                {
                    "functionCall": {"id": "g1", "name": "read", "args": {"path": "a"}},
                    "thoughtSignature": "R0VNSU5J+/8=",
                }
            ],
        ),
    ],
)
async def test_a_session_that_the_first_release_stored_through_litellm_continues(
    provider, folder, monkeypatch, provider_name, name, answer, kept
):
    shutil.copytree(DATA / "format-1" / "litellm", folder)
    monkeypatch.setenv(f"{provider_name.upper()}_API_KEY", KEY)
    monkeypatch.setenv(f"{provider_name.upper()}_API_BASE", provider.url)
    provider.will(answer)
    async with Runtime(store=JsonlStore(folder), tools=[read]) as runtime:
        session = await runtime.sessions.open(provider_name)
        assert (await runtime.run("more", session=session)).text == "ok"
    reply = conversation(provider.last)[1]
    assert (reply.get("content") or reply["parts"], session.model) == (
        kept,
        f"{provider_name}/{name}",
    )


@pytest.mark.usefixtures("closes_litellm")
async def test_litellm_keeps_thinking_in_its_place_and_drops_it_when_stale(makers, provider):
    makers.will([Think("First."), Say("One."), Think("Second."), Use("read", {})], ANSWER)
    model = LiteLLM(f"anthropic/{CLAUDE}", api_base=provider.url, api_key=KEY)
    session = (await agent(model).run("go")).session
    await agent(model, tools=[read, DEPLOY]).run("more", session=session)
    assert [*map(signatures, provider.requests)] == [0, 2, 0]


@pytest.mark.usefixtures("closes_litellm")
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        (f"openai/{GPT}", ['"whole-rs_1"', '"commentary"', '"store": false', '"strict": false']),
        (f"gemini/{GEMINI}", ['"text": "Hi.", "thoughtSignature": "U0lH"']),
    ],
)
async def test_litellm_gets_reasoning_items_and_signed_text_back(provider, name, kept):
    reply = responses_stream(reasoning_item("rs_1", "Hm."), message_item("m", "Hi.", "commentary"))
    if name.startswith("gemini"):
        reply = gemini({"text": "Hi.", "thoughtSignature": "U0lH"})
    provider.will(reply, reply)
    runtime = agent(LiteLLM(name, api_base=provider.url, api_key=KEY), thinking="low")
    await runtime.run("more", session=(await runtime.run("go")).session)
    assert [text for text in kept if text not in json.dumps(provider.last.body)] == []


@pytest.mark.parametrize("seed", range(24))
async def test_no_request_is_refused_whatever_happens(makers, provider, seed):
    rng, store_owner = random.Random(seed), Runtime()
    names = [CLAUDE, CLAUDE, "claude-haiku-4-5", GPT, GEMINI, CHAT]
    models = {name: makers.model(name, vision=True, context_window=16_000) for name in names}
    later = [tool(lambda: "Done.", name=f"deploy{n}", deferred=True) for n in range(3)]

    def reply(body):
        if "tools" not in body:
            return [Say("Notes.")]
        parts = [Think(f"Thought {rng.random()}.")]
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            parts += rng.sample([Say("Next."), Think("")], rng.randrange(3))
            search = Use("tool_search", {"query": f"deploy{rng.randrange(3)}"})
            path = rng.choice(["png", "missing", "a", "long " * 2000])
            parts.append(rng.choice([search, Use("read", {"path": path})]))
        return parts if parts[1:] else [*parts, Say("Done.")]

    def restarted():
        store, compaction = store_owner.sessions.store, Compaction(keep_recent_tokens=300)
        return agent(models[CLAUDE], tools=[read, *later], store=store, compaction=compaction)

    makers.otherwise = reply
    runtime, name = restarted(), rng.choice(names)
    session = await runtime.sessions.new()
    for turn in range(12):
        name = rng.choice([name, name, rng.choice(names)])
        if rng.random() < 0.3:
            runtime = restarted()
            session = await runtime.sessions.open(session.id)
        pictures = [Attachment("a.png", png(4))] * (rng.random() < 0.3)
        prompt = Prompt(
            f"Turn {turn}. " + "word " * (3500 if turn % 2 else 1), attachments=pictures
        )
        moment = rng.choice(["text_delta", "thinking_delta", "step_end", "tool_start", "tool_end"])
        action, level = rng.choice(["abort", "steer", None]), rng.choice(["off", "low", "max"])
        async with runtime.stream(
            prompt, session=session, model=models[name], thinking=level
        ) as run:
            async for event in run:
                if event.kind == moment and action:
                    run.abort() if action == "abort" else steer(run)
                    action = None
        assert event.status in ("completed", "aborted")
        if turn == 7:  # the window may fill too, but not on every seed
            with suppress(InvalidInput):  # the session has just been compacted
                await runtime.compact(session, model=models[name])
    assert (makers.refused, len(provider.requests) >= 12) == ([], True)
    assert "compaction" in [entry.type for entry in session.entries]


def steer(run):
    with suppress(InvalidInput):  # the turn may just have ended
        run.steer("Also this.")
