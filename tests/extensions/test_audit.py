"""The audit log: what it records, what it keeps out, and how it handles a failing disk."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import filelock
import pytest
from support import as_on_windows, events_of, hears_ctrl_c, loaded, png, until, write
from support.plugin_settings import AUDIT_SETTINGS
from support.provider import calls, says

from qi_core import (
    Attachment,
    Context,
    Prompt,
    QiError,
    Retry,
    Runtime,
    ToolResult,
    hookimpl,
    load_runtime,
    tool,
)
from qi_core.config import Config
from qi_core.errors import ConfigError, InvalidInput, ModelError
from qi_core.extensions import AuditLog, command_hooks, plan_mode, subagents
from qi_core.testing import Call, Reply, ScriptedModel

USAGE = {"prompt_tokens": 100, "completion_tokens": 20}
KEY = "sk-live-0123456789abcdef"


@tool(read_only=True)
def look(what: str) -> str:
    """Look."""
    return "private result"


@pytest.fixture
def log(tmp_path):
    return AuditLog(tmp_path / "logs")


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def raw(folder):
    return "".join(file.read_text() for file in sorted(folder.glob("audit-*")))


def names(log, **options):
    return [record["event"] for record in log.read(last=10_000, **options)]


def payloads(log, event):
    return [record["payload"] for record in log.read(last=10_000, event=event)]


def today(log, part=""):
    return log.folder / f"audit-{datetime.now(UTC).date()}{part}.ndjson"


async def audited(log, *script, prompt="private prompt", plugins=(), **options):
    model = ScriptedModel(*script)
    async with Runtime(model=model, tools=[look], extensions=[log, *plugins], **options) as runtime:
        return await runtime.run(prompt)


STEPS = Reply(calls=[Call("look", {"what": "private"})]), Reply("private answer", usage=USAGE)


async def test_a_turn_is_logged_in_order_with_digests_in_place_of_text(log):
    result = await audited(log, *STEPS)
    records = [json.loads(line) for line in today(log).read_text().splitlines()]
    assert [record["event"] for record in records] == [
        *("session.start", "turn.start", "user.prompt", "agent.step.start", "agent.step.end"),
        *("tool.call", "tool.result", "agent.step.start", "agent.step.end", "turn.end"),
        "session.end",
    ]
    for seq, record in enumerate(records, 1):
        assert [*record] == ["ts", "seq", "pid", "writer", "sessionId", "agent", "event", "payload"]
        assert (record["seq"], record["pid"]) == (seq, os.getpid())
        assert (record["sessionId"], record["agent"]) == (result.session.id, "main")
        assert datetime.fromisoformat(record["ts"]).tzinfo == UTC
    assert "private" not in raw(log.folder)
    prompt, call, answer = (records[index]["payload"] for index in (2, 5, 6))
    assert prompt == {"steers": False, "chars": 14, "sha256": sha("private prompt")}
    assert (call["inputChars"], call["sha256"]) == (18, sha('{"what":"private"}'))
    assert (answer["resultLength"], answer["sha256"]) == (14, sha("private result"))
    assert (answer["name"], answer["ok"], answer["toolCallId"]) == (
        "look",
        True,
        call["toolCallId"],
    )
    assert today(log).stat().st_mode & 0o077 == 0


async def test_text_is_kept_when_asked_for_and_cannot_reach_a_terminal(tmp_path):
    log, prompt = AuditLog(tmp_path, text=True), "a\x1b[2J\x9b\u2028\n\u202e\x7f中"
    await audited(log, *STEPS, prompt=prompt)
    assert payloads(log, "user.prompt")[0]["text"] == prompt
    assert payloads(log, "tool.call")[0]["input"] == {"what": "private"}
    assert payloads(log, "tool.result")[0]["output"] == "private result"
    assert payloads(log, "turn.end")[0]["text"] == "private answer"
    assert raw(tmp_path).replace("\n", "").isprintable()


async def test_keys_stay_out_even_with_text(project, home, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", KEY)
    script = Call("ls", {"path": KEY}), f"It is {KEY}."
    await loaded(project, *script, settings={"audit": {"pii": "full"}})
    assert "It is [redacted]." in raw(home / "logs")
    assert KEY not in raw(home / "logs")


async def test_arguments_of_any_type_are_logged(tmp_path):
    @tool
    def typed(day: date, path: Path, tags: set[str]) -> None:
        """Take them."""

    log, given = AuditLog(tmp_path, text=True), {"day": "2026-01-02", "path": "a", "tags": ["x"]}
    model = ScriptedModel(Call("typed", given), "done")
    async with Runtime(model=model, tools=[typed], extensions=[log]) as runtime:
        await runtime.run("go")
    assert payloads(log, "tool.call")[0]["input"] == given


@pytest.mark.parametrize("text", [False, True])
async def test_deep_arguments_hide_nothing(tmp_path, text):
    log, deep = AuditLog(tmp_path, text=text), "[" * 700 + "]" * 700
    await audited(log, Call("look", f'{{"what":{deep}}}'), "done")
    assert payloads(log, "tool.result")[0]["error"] == "invalid_arguments"
    await audited(log, Call("look", f'{{"what":{deep[601:-601]}}}'), "done")
    assert payloads(log, "tool.call")[1]["inputChars"] == 207


@pytest.mark.parametrize(("error", "kept"), [("a private card", "tool_error"), ("e_404", "e_404")])
async def test_an_error_code_is_kept_but_not_a_sentence_in_its_place(log, error, kept):
    declined = tool(lambda: ToolResult("", error=error), name="pay")
    model = ScriptedModel(Call("pay"), "done")
    async with Runtime(model=model, tools=[declined], extensions=[log]) as runtime:
        await runtime.run("go")
    assert payloads(log, "tool.result")[0]["error"] == kept


async def test_decisions_and_the_resume_are_logged(log):
    risky = tool(lambda: "ok", name="risky", approval=True)
    model = ScriptedModel(Reply(calls=[Call("risky"), Call("risky"), STEPS[0].calls[0]]), "done")
    async with Runtime(model=model, tools=[risky, look], extensions=[log]) as runtime:
        session = (await runtime.run("go")).session
        for call, allow in zip(session.pending, (True, False), strict=True):
            await session.decide(call.id, allow=allow)
        await runtime.resume(session)
    assert [payload["approved"] for payload in payloads(log, "tool.call")] == [True, False, None]
    assert [payload["resumed"] for payload in payloads(log, "turn.start")] == [False, True]


async def test_every_paid_request_is_logged(log):
    script = Reply("cut", finish_reason="length", usage=USAGE), *[Reply("OK", usage=USAGE)] * 999
    async with Runtime(model=ScriptedModel(*script), extensions=[log], keepalive=0.01) as runtime:
        session = (await runtime.run("go")).session
        await until(lambda: session.usage().llm_calls >= 3)
    cut, ping, *_ = payloads(log, "agent.sideCall")
    assert (cut["purpose"], cut["inputTokens"], ping["purpose"]) == ("cut_reply", 100, "keepalive")


async def test_a_runtime_that_closes_does_not_end_anothers_session(log):
    async with Runtime(model=ScriptedModel("a", "b"), extensions=[log]) as runtime:
        session = (await runtime.run("go")).session
        await audited(log, "c")
        await runtime.run("go", session=session)
    assert names(log, session=session.id, event="session.*") == ["session.start", "session.end"]


def test_reading_keeps_to_the_days_asked_for(filled):
    today(filled).rename(filled.folder / "audit-2020-01-02.ndjson")
    first, second, third = (date(2020, 1, day) for day in (1, 2, 3))
    assert len(filled.read(since=second, until=second)) == 6
    assert filled.read(since=third) == filled.read(until=first) == []


async def test_timings_distinguish_a_slow_start_from_slow_writing(log):
    class Slow(ScriptedModel):
        async def stream(self, request):
            async for chunk in super().stream(request):
                await asyncio.sleep(0.03)
                yield chunk

    async with Runtime(model=Slow(*STEPS), tools=[look], extensions=[log]) as runtime:
        await runtime.run("go")
    only_a_call, answer = payloads(log, "agent.step.end")
    assert 0 < only_a_call["ttftMs"] < only_a_call["elapsedMs"]
    assert only_a_call["tokensPerSecond"] is None  # the provider gave no count
    assert 0 < answer["ttftMs"] < answer["elapsedMs"]
    writing = (answer["elapsedMs"] - answer["ttftMs"]) / 1000
    assert answer["outputTokens"] == 20
    assert answer["tokensPerSecond"] == pytest.approx(20 / writing, abs=0.1)


async def test_a_retry_and_a_failure_are_logged_without_their_messages(log):
    script = ModelError("private 1", retryable=True), ModelError("private 2")
    with pytest.raises(ModelError):
        await audited(log, *script, retry=Retry(base_delay=0.001))
    assert names(log)[-4:] == ["agent.step.retry", "error", "turn.end", "session.end"]
    assert payloads(log, "error")[0]["error"] == "ModelError"
    assert "private" not in raw(log.folder)


async def test_a_session_starts_once_and_is_resumed_by_the_next_runtime(log):
    session = (await audited(log, "a")).session
    async with Runtime(model=ScriptedModel("b", "c"), extensions=[log]) as runtime:
        for prompt in "12":
            await runtime.run(prompt, session=session)
    expected = ["session.start", "session.end", "session.resume", "session.end"]
    assert names(log, event="session.*") == expected


async def test_mentions_and_images_are_logged_by_size_and_digest(project, home):
    write(project / "notes.txt", "private notes")
    await loaded(project, prompt=Prompt("See @notes.txt", attachments=[Attachment("i", png(4))]))
    image, notes = payloads(AuditLog(home / "logs"), "user.mention")
    assert (image["mediaType"], image["bytes"]) == ("image/png", len(png(4)))
    assert image["sha256"] == hashlib.sha256(png(4)).hexdigest()
    assert notes["name"] == "notes.txt"
    assert "private" not in raw(home / "logs")


async def test_a_plan_is_followed_from_mode_to_approval(log):
    submit = Call("exit_plan_mode", {"plan": "private plan"})
    model = ScriptedModel(submit, submit, "done")
    async with Runtime(model=model, extensions=[log, plan_mode()]) as runtime:
        session = await runtime.sessions.new()
        await runtime.command("/mode plan", session=session)
        await runtime.run("go", session=session)
        outcome = await runtime.command("/revise-plan shorter", session=session)
        await runtime.run(outcome.prompt, session=session)
        await runtime.run("go ahead", session=session)
    assert [name for name in names(log) if name.startswith(("plan", "mode", "tool.pending"))] == [
        *("mode.change", "plan.markReady", "tool.pending", "plan.revise"),
        *("plan.markReady", "tool.pending", "plan.approve", "mode.change"),
    ]
    assert [payload["to"] for payload in payloads(log, "mode.change")] == ["plan", "normal"]
    assert payloads(log, "plan.approve") == [{"chars": 12, "sha256": sha("private plan")}]


async def test_subagents_and_hooks_are_logged_under_their_parent(log):
    hooks = {"pre_tool_use": [{"matcher": {"tool": "look"}, "command": "exit 2"}]}
    hooks["subagent_stop"] = [{"name": "last", "command": "true"}]
    script = Call("agent", {"prompt": "private task", "description": "private"}), *STEPS, "done"
    result = await audited(log, *script, plugins=[subagents(), command_hooks(hooks)])
    records = log.read(last=100, session=result.session.id)
    own = [record for record in records if record["agent"] == "subagent"]
    assert [record["event"] for record in own if not record["event"].startswith("agent.")] == [
        *("subagent.start", "subagent.prompt", "hook.decision", "tool.call", "tool.result"),
        *("subagent.end", "hook.decision"),
    ]
    assert log.read(last=100, session=own[0]["subagentId"]) == own
    assert own[0]["payload"]["toolCallId"] == payloads(log, "tool.call")[0]["toolCallId"]
    decisions = [
        (payload["hookEvent"], payload["action"]) for payload in payloads(log, "hook.decision")
    ]
    assert decisions == [("pre_tool_use", "block"), ("subagent_stop", "continue")]
    assert "private" not in raw(log.folder)


async def test_a_team_is_logged(log):
    def lead_or_mate(request):
        return "private report" if "Ann" in request.messages[0]["content"] else lead.pop(0)

    mate = {"name": "Ann", "team_name": "crew"}
    lead = [
        Call("team_create", {"team_name": "crew"}),
        Call("agent", {"prompt": "p", "description": "d", "run_in_background": True, **mate}),
        Call("send_message", {"to": "Ann", "message": "private letter"}),
        *["done"] * 5,
    ]
    model = ScriptedModel(*[lead_or_mate] * 20)
    async with Runtime(model=model, extensions=[log, subagents(teams=True)]) as runtime:
        session = (await runtime.run("go", wait_for_subagents=True)).session
        lead[:] = Call("team_delete"), "done"
        await runtime.run("end it", session=session)
    assert names(log, event="team.*") == ["team.create", "team.message", "team.delete"]
    assert {record["agent"] for record in log.read(event="subagent.*")} == {"teammate"}
    assert "private" not in raw(log.folder)


async def test_compaction_and_its_model_call_are_logged(project, home):
    settings = {"compaction": {"keepRecentTokens": 10}}
    model = ScriptedModel("a", "b", Reply("A summary.", usage=USAGE))
    async with load_runtime(
        cwd=project, model=model, auto_title=False, settings=settings
    ) as runtime:
        session = (await runtime.run("word " * 2000)).session
        await runtime.run("two", session=session)
        await runtime.compact(session)
    [call], [sizes] = (
        payloads(AuditLog(home / "logs"), pattern) for pattern in ("*.sideCall", "context.*")
    )
    assert (call["purpose"], call["outputTokens"]) == ("summary", 20)
    assert sizes["tokensAfter"] < sizes["tokensBefore"]


async def test_tools_and_hosts_add_events_of_their_own(log):
    @tool
    def deploy(ctx: Context) -> None:
        """Deploy, from a thread."""
        ctx.emit("deploy.start", {"site": "eu"}, text="private")

    model = ScriptedModel(Call("deploy"), "done")
    async with Runtime(model=model, tools=[deploy], extensions=[log]) as runtime:
        session = await runtime.sessions.new()
        [event] = [
            emitted
            for emitted in await events_of(runtime, session=session)
            if "plugin" in emitted.kind
        ]
        await runtime.emit("deploy.review", session=session, text="private")
        for name, data in (("a b", {}), ("a", {"x": object()}), ("a", [1]), ("a", {"input": ""})):
            with pytest.raises(InvalidInput):
                await runtime.emit(name, data, session=session)
    log.record("deploy.end", {"ok": True})
    assert (event.name, event.data["site"]) == ("deploy.start", "eu")
    assert payloads(log, "deploy.*") == [
        {"site": "eu", "chars": 7, "sha256": sha("private")},
        {"chars": 7, "sha256": sha("private")},
        {"ok": True},
    ]


def test_files_rotate_and_old_ones_are_deleted(tmp_path):
    def of(days):
        return write(tmp_path / f"audit-{datetime.now(UTC).date() - timedelta(days)}.ndjson", "")

    old, young, other = of(9), of(6), write(tmp_path / "audit-notes.txt", "")
    log = AuditLog(tmp_path, file_bytes=400, keep_days=7)
    for number in range(30):
        log.record("a.b", {"n": number, "pad": "x" * 1000 * (number == 4)})
    assert (old.exists(), young.exists(), other.exists()) == (False, True, True)
    assert today(log, ".10").exists()  # which sorts before .2 as text
    assert [payload["n"] for payload in payloads(log, "a.b")] == [*range(30)]
    too_large = [file for file in tmp_path.glob("*.ndjson") if file.stat().st_size > 400]
    assert [file.read_text().count("\n") for file in too_large] == [1]
    assert log.verify()["faults"] == 0


WRITER = """
import sys
from qi_core.extensions import AuditLog
log = AuditLog(sys.argv[1], file_bytes=100_000)
for number in range(150):
    log.record("a.b", {"pad": "x" * 70 * number})
"""


@pytest.mark.slow
def test_processes_share_a_folder(log):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, log.folder]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0] * 3
    found = log.verify()
    assert (found["events"], found["dropped"], found["problems"]) == (450, 0, [])
    assert max(file.stat().st_size for file in log.folder.iterdir()) <= 100_000


def test_a_torn_line_does_not_damage_the_next_line(log):
    write(today(log), '{"ts":"2026')
    log.record("a.b")
    assert names(log) == ["a.b"]
    assert log.verify()["problems"] == [f"{today(log).name}, line 1: it is not JSON"]


async def test_a_turn_does_not_wait_for_the_disk_and_what_is_dropped_is_counted(tmp_path):
    log, seen = AuditLog(tmp_path, queue_size=4), []

    class Counter:
        @hookimpl
        def qi_event(self, event):
            seen.append(event.kind not in ("text_delta", "tool_call_delta"))

    model = ScriptedModel(*[STEPS[0]] * 10, "done")
    async with Runtime(model=model, tools=[look], extensions=[log, Counter()]) as runtime:
        with filelock.FileLock(tmp_path / ".lock"):
            assert (await runtime.run("go")).text == "done"
            assert raw(tmp_path) == ""
    found, counts = log.verify(), len(payloads(log, "audit.dropped"))
    assert found["dropped"] > 0
    assert found["events"] - counts + found["dropped"] == sum(seen) + 2  # session start and end
    assert found["faults"] == 0


async def test_a_full_disk_gives_one_warning_and_is_accounted_for_later(log, caplog):
    log.folder.mkdir()
    today(log).symlink_to("/dev/full")
    async with Runtime(model=ScriptedModel("a", "b"), extensions=[log]) as runtime:
        await asyncio.to_thread(log.record, "a.b")
        warnings = [*caplog.messages]
        results = [await runtime.run("go") for _ in "12"]
        await asyncio.to_thread(log.record, "a.b")
        today(log).unlink()
    assert [result.text for result in results] == ["a", "b"]
    [warning] = {*warnings, *(text for result in results for text in result.notices)}
    assert "No space left on device" in warning
    assert (len(caplog.messages), results[1].notices) == (1, ())
    assert (log.verify()["dropped"], log.verify()["faults"]) == (14, 0)


def test_half_a_line_is_not_left_on_a_disk_that_fills(log):
    program = WRITER.replace("log =", "import resource\nresource.setrlimit(1, (3000, 3000))\nlog =")
    done = subprocess.run([sys.executable, "-B", "-c", program, log.folder], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (0, 1)
    assert log.verify()["events"] > 0
    assert log.verify()["faults"] == 0


def test_the_command_warns_once_of_a_full_disk(qi, endpoint, home):
    (home / "logs").mkdir()
    today(AuditLog(home / "logs")).symlink_to("/dev/full")
    endpoint.will(calls("ls"), says("done"))
    done = qi("-p", "go", "--no-session")
    assert (done.returncode, done.stdout) == (0, b"done\n")
    [warning] = done.stderr.splitlines()
    assert b"No space left on device" in warning


async def test_only_qi_logs_by_default(project, home):
    await Runtime(model=ScriptedModel("a")).run("go")
    await loaded(project, settings={"audit": {"enabled": False}})
    await loaded(project, settings={"disabledPlugins": ["audit"]})
    assert not (home / "logs").exists()
    write(project / ".qi/settings.json", {"audit": {"enabled": False, "pii": "full"}})
    await loaded(project, prompt="private")  # a project that is not trusted has no say
    assert "user.prompt" in raw(home / "logs")
    assert "private" not in raw(home / "logs")


@pytest.mark.parametrize("key", AUDIT_SETTINGS)
async def test_each_setting_has_an_effect(project, home, key):
    class Burst:
        @hookimpl
        def qi_input(self, ctx):
            for _ in range(500):
                ctx.emit("test.burst")

    async def observe(settings):
        old = write(home / "logs/audit-2020-01-01.ndjson", "")
        await loaded(project, settings={"audit": settings}, extensions=[Burst()] * ("Queue" in key))
        text, files = raw(old.parent), [*old.parent.glob("audit-*")]
        for file in files:
            file.unlink()
        return len(files), old in files, '"go"' in text, "audit.dropped" in text

    usual = await observe({})
    assert usual == (1, False, False, False)
    assert await observe({key.removeprefix("audit."): AUDIT_SETTINGS[key]}) != usual


def test_bad_options_are_refused(project, tmp_path):
    with pytest.raises(ConfigError, match="keep_days=None"):
        AuditLog(tmp_path, keep_days=0)
    with pytest.raises(QiError, match=r"audit\.pii"):
        AuditLog.from_config(Config(project, settings={"audit": {"pii": "yes"}}))
    with pytest.raises(QiError, match="Cannot read"):
        AuditLog(write(tmp_path / "file", "")).read()


def test_switching_and_the_users_shell_are_logged(qi, endpoint, home):
    endpoint.will(says("a"))
    qi("--classic", "--session-id", "first", input=b"hello\n!echo private\n/new\n")
    log = AuditLog(home / "logs")
    [switch] = log.read(event="session.switch")
    assert switch["payload"] == {"from": "first", "to": switch["sessionId"]}
    assert payloads(log, "user.shell") == [{"chars": 12, "sha256": sha("echo private")}]


@pytest.fixture
def filled(home):
    log = AuditLog(home / "logs")
    for number in range(6):
        log.record(
            "tool.result" if number % 2 else "tool.call", {"n": number}, session="ab"[number > 2]
        )
    return log


def test_verify_passes_a_whole_log_as_windows_would_save_it(qi, filled):
    as_on_windows(write(today(filled), today(filled).read_text() + "\n"))
    done = qi("audit", "verify")
    assert (done.returncode, done.stdout) == (0, b"files: 1, events: 6, dropped: 0, faults: 0\n")
    assert len(qi("audit", "tail").stdout.splitlines()) == 6


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda lines: lines[:2] + lines[3:], "line 3: process {} has seq 4 where 3 was expected"),
        (lambda lines: lines[:3] + lines[2:], "line 4: process {} has seq 3 where 4 was expected"),
        (lambda lines: [*lines, "[1]"], "line 7: it is not an object"),
        (lambda lines: [*lines, "[" * 100_000], "line 7: it is not JSON"),
        (lambda lines: [*lines, lines[0].replace('"pid"', '"p"')], "line 7: its pid is missing"),
        (
            lambda lines: [*lines, lines[0].replace('"ts":"2', '"ts":"x')],
            "line 7: its ts is not a valid time",
        ),
    ],
)
def test_verify_finds_damage(filled, damage, problem):
    write(today(filled), "\n".join(damage(today(filled).read_text().splitlines())) + "\n")
    [found] = filled.verify()["problems"]
    assert problem.format(os.getpid()) in found


def test_verify_allows_for_processes_with_one_pid_that_began_on_an_earlier_day(filled):
    lines = today(filled).read_text().splitlines(keepends=True)
    twins = (line + line.replace('"writer":"', '"writer":"x') for line in lines[2:])
    write(today(filled), "".join(twins))
    assert filled.verify()["problems"] == []


def test_verify_takes_days_and_fails_with_nothing_to_check(qi, filled):
    write(filled.folder / "audit-2020-01-01.ndjson", "junk\n")
    done = qi("audit", "verify", "--json")
    assert (done.returncode, json.loads(done.stdout)["faults"]) == (1, 1)
    assert qi("audit", "verify", "--from", "2020-01-02").returncode == 0
    for flags in (["--to", "2019-12-31"], ["--from", "yesterday"], ["--dir", "nowhere"]):
        assert qi("audit", "verify", *flags).returncode == 2


def test_tail_filters_the_records_that_it_shows(qi, filled):
    def numbers(*flags):
        lines = qi("audit", "tail", *flags).stdout.splitlines()
        return [json.loads(line)["payload"]["n"] for line in lines]

    assert numbers("-n", "2") == [4, 5]
    assert numbers("--session", "b", "--event", "tool.result") == [3, 5]
    assert numbers("--event", "*.call", "-n", "2") == [2, 4]


@pytest.mark.parametrize("ending", ["signal", "reader"])
def test_tail_follows_through_rotations(filled, ending):
    command = [sys.executable, "-m", "qi_cli", "audit", "tail", "-f", "-n", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=hears_ctrl_c) as tail:
        seen = [tail.stdout.readline()]
        for number in range(6, 12):
            AuditLog(filled.folder, file_bytes=1000).record("a.b", {"n": number})
        seen += [tail.stdout.readline() for _ in range(6)]
        tail.send_signal(signal.SIGINT) if ending == "signal" else tail.stdout.close()
        assert tail.wait() == (130 if ending == "signal" else 0)
    assert [json.loads(line)["payload"]["n"] for line in seen] == [*range(5, 12)]
    assert today(filled, ".1").exists()


def test_the_folder_cannot_be_changed(home, project):
    log = AuditLog.from_config(Config(project))
    with pytest.raises(AttributeError):
        log.folder = project
    assert log.folder == home / "logs"
