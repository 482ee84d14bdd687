"""/compact, /context, /usage, /cache, /model, /models and /thinking, and their settings."""

import json
import re
import subprocess
import sys

import pytest
from support import last_prompt
from support.provider import HANG, Provider, Response, calls, says
from support.windowed_provider import is_summary

from qi_core import Runtime, hookimpl, load_runtime, tool
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions import conversation_commands
from qi_core.models import Price
from qi_core.testing import Reply, ScriptedModel

USED = {
    "prompt_tokens": 2000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 1500},
}


@pytest.fixture
def own(provider, configure):
    """Two models on one server, the first with a window and a price."""
    first = {
        "id": "one",
        "contextWindow": 20_000,
        "cost": {"input": 10, "output": 50, "cacheRead": 1},
    }
    models = [first, {"id": "two", "reasoning": True}]

    def settings(**more):
        configure(
            settings={"defaultProvider": "own", "defaultModel": "one", "autoTitle": False, **more}
        )

    configure(models={"providers": {"own": {"baseUrl": provider.url, "models": models}}})
    settings()
    provider.answer = lambda body: says(
        "NOTES" if is_summary(body["messages"]) else "ok", usage=USED
    )
    provider.settings = settings
    return provider


def row(outcome, name):
    return next(list(cells[1:]) for cells in outcome.table.rows if cells[0] == name)


def test_commands_are_prompts_of_qi_p(qi, own):
    def run(*words, **options):
        done = qi("-c", "-p", *words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    run("q0")
    run("q1")
    assert re.search(r"Session +2 +4,000 +3,000 +0 +200 +\$0\.0230 +\$0\.0270", run("/usage"))
    assert re.search(r"Next request +2,0\d\d +10\.0%.*Window +20,000", run("/context"), re.S)
    assert "75% of input" in run("/cache")
    done = qi("-c", "-p", "/compact", "the tests")
    assert (b"Summarising" in done.stderr, b"Compacted from" in done.stdout) == (True, True)
    assert last_prompt(own).endswith("the tests")
    assert re.search(r"- summaries +1 +2,000", run("/cost"))
    assert "own/two" in run("/model two:low")
    run("/thinking high")
    run("q2")
    assert (own.last.body["model"], own.last.body["reasoning_effort"]) == ("two", "high")
    assert re.search(r"Session .* unknown +unknown\n- own/one .*\$0\.0345", run("/usage"))
    assert re.search(r"\* +own/two +unknown.*own/one +20,000 +\$10 +\$50", run("/models"), re.S)
    line = json.loads(run("--mode", "json", "/model default"))
    assert (line["kind"], line["data"]["model"], len(own.requests)) == ("command", "own/one", 4)


def test_what_only_looks_like_a_command_is_a_prompt(qi, own):
    for words, piped in (["/etc/hosts"], b""), (["/login", "gives", "500"], b""), ([], b"/usage"):
        assert qi("-p", *words, input=piped).stdout == b"ok\n"
        assert last_prompt(own) == (" ".join(words) or "/usage")
    for line, why in {
        "/nothing": "The commands are",
        "/compct now": "Did you mean /compact?",
        "/thinking hard": "not a thinking level",
        "/cache maybe": "not a cache mode",
        "/model nobody/knows": "is not known",
        "/model is wrong here": "not the name of a model",
        "/compact": "nothing to compact",
    }.items():
        done = qi("-p", line)
        assert (done.returncode, why in done.stderr.decode()) == (2, True), done.stderr
    assert json.loads(qi("--mode", "json", "/cache maybe").stdout)["failed"]
    assert b"Check its spelling" in qi("-p", "/model tow").stderr
    assert b"not kept" in qi("-p", "/thinking low").stderr
    assert len(own.requests) == 3


async def test_a_switch_wins_over_the_model_that_the_runtime_began_with(own):
    async with load_runtime(model="own/one") as runtime:
        session = runtime.sessions.reserve()
        await runtime.command("/model own/two", session=session)
        assert not session.stored
        await runtime.run("q", session=session)
        await runtime.run("q")
    assert [request.body["model"] for request in own.requests] == ["two", "one"]


async def test_a_model_object_is_never_replaced_and_a_change_needs_a_session():
    runtime = Runtime(model=ScriptedModel(), extensions=[conversation_commands()])
    with pytest.raises(ConfigError, match="fixed the model"):
        await runtime.command("/model openai/gpt-4o", session=await runtime.sessions.new())
    with pytest.raises(InvalidInput, match="acts on a session"):
        await runtime.command("/cache off")
    for line in ("/usage", "/context", "/cache", "/model", "/thinking"):
        assert (await runtime.command(line)).data is not None


async def test_models_lists_those_of_a_provider_with_a_key(monkeypatch):
    async with load_runtime() as runtime:
        assert "Set a key" in (await runtime.command("/models")).text
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-123456789")
    async with load_runtime() as runtime:
        outcome = await runtime.command("/models SONNET")
    assert "/model anthropic/claude-sonnet-4-5" in [choice.command for choice in outcome.choices]
    assert all(re.match("anthropic/.*sonnet", listed["model"]) for listed in outcome.data)


async def test_cache_status_names_the_part_that_changed():
    class Shifting:
        text, tools = "One.", ()

        @hookimpl
        def qi_instructions(self):
            return {"steady": "Same.", "shifting": self.text}

        @hookimpl
        def qi_offer_tools(self):
            return self.tools

    model = ScriptedModel(*[Reply("a", usage=USED)] * 9, price=Price(input=1, output=1))
    runtime = Runtime(model=model, extensions=[plugin := Shifting(), conversation_commands()])
    session = await runtime.sessions.new()

    async def changes():
        outcome = await runtime.command("/cache status", session=session)
        return row(outcome, "Last change") + row(outcome, "Next request")

    for _ in range(2):
        await runtime.run("q", session=session)
    assert await changes() == ["none", "extends the last"]
    plugin.text = "Two."
    assert await changes() == ["none", "system: shifting changed"]
    plugin.tools = [tool(lambda: "", name="new")]
    for _ in range(2):
        await runtime.run("q", session=session)
    await runtime.compact(session)
    assert await changes() == [
        "before step 3: system: shifting changed; tool: new was added",
        "a summary replaced older history",
    ]
    assert (await runtime.command("/cache off", session=session)).data["mode"] == "off"
    await runtime.run("q", session=await runtime.sessions.open(session.id))
    assert model.requests[-1].cache == "off"


async def test_settings_reach_the_runtime(own, project):
    (project / "AGENTS.md").write_text("Background.\n" * 9 + "\nYou must be brief.\n\nNever shout.")
    own.settings(
        defaultModel="two",
        context={"limitTokens": 100_000, "fileChars": 50, "fileRuleChars": 20},
        compaction={
            "reserveTokens": 10,
            "warnRatio": 0.3,
            "compactRatio": 0.6,
            "blockRatio": 0.7,
        },
        limits={"replyTokens": 700, "longReplyTokens": 900},
        cache={"mode": "on", "keepaliveMs": 5},
        loopDetection=False,
    )
    own.will(*[calls("ls")] * 9, says("Half", finish="length"))
    async with load_runtime(cwd=project) as runtime:
        now, result = await runtime.preview(), await runtime.run("go", thinking="off")
    assert (now.warn_at, now.compact_at, now.block_at) == (30_000, 60_000, 70_000)
    assert (now.cache, now.keepalive, result.status) == ("on", 60, "completed")
    assert "You must be brief.\n(1 more in the file)" in now.system_prompt
    assert [request.body["max_tokens"] for request in own.requests[-2:]] == [700, 900]


async def test_summaries_use_the_configured_model_and_sizes(own):
    compaction = {"model": "one", "keepRecentTokens": 1, "summaryTokens": 333}
    own.settings(defaultModel="two", compaction=compaction, branchSummary={"reserveTokens": 14_000})
    async with load_runtime() as runtime:
        session = await runtime.sessions.new()
        for turn in range(6):
            await runtime.run(f"q{turn} " + "word " * 1600, session=session)
        await runtime.compact(session)
        whole = own.last.body
        await runtime.move_to(session, None, summarize=True)
    assert (whole["model"], whole["max_tokens"], "q5 " in str(whole)) == ("one", 333, True)
    assert len(str(own.last.body)) < 24_000 < 48_000 < len(str(whole))


async def test_summaries_on_a_server_of_their_own(own, monkeypatch):
    other = Provider()
    other.will(says("NOTES"))
    for name, value in {
        "BASE_URL": other.url,
        "API_KEY": "key-123456",
        "MODEL": "org/tiny",
    }.items():
        monkeypatch.setenv(f"SUMMARY_{name}", value)
    try:
        async with load_runtime() as runtime:
            await runtime.compact((await runtime.run("q")).session)
    finally:
        other.close()
    sent = other.last.body["model"], other.last.headers["Authorization"]
    assert (sent, len(own.requests)) == (("org/tiny", "Bearer key-123456"), 1)


async def test_a_summary_key_alone_goes_to_that_models_provider(own, monkeypatch):
    monkeypatch.setenv("SUMMARY_MODEL", "own/two")
    monkeypatch.setenv("SUMMARY_API_KEY", "key-123456")
    async with load_runtime() as runtime:
        await runtime.compact((await runtime.run("q")).session)
    sent = [(request.body["model"], request.headers["Authorization"]) for request in own.requests]
    assert sent == [("one", None), ("two", "Bearer key-123456")]


def test_the_answer_is_printed_before_the_summary_that_follows_it(own, project):
    own.will(says("The answer.", usage={"prompt_tokens": 19_000}), Response([HANG]))
    command = [sys.executable, "-m", "qi_cli", "-p", "q"]
    with subprocess.Popen(
        command, cwd=project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as running:
        assert running.stdout.readline() == b"The answer.\n"
        running.terminate()
        assert running.stdout.read() == b""


def test_a_setting_out_of_range_names_its_place(configure):
    configure(settings={"compaction": {"compactRatio": 85}})
    with pytest.raises(ConfigError, match=r"settings\.json is wrong at compaction\.compactRatio"):
        load_runtime()
