"""Command hooks, with real programs."""

import json
import shlex

import pytest
from support import events_of, loaded, notices_in, results, said, told, write
from support.provider import calls, says

from qi_core import Runtime
from qi_core.agents import Assignment
from qi_core.errors import ConfigError
from qi_core.extensions import coding, command_hooks, permissions, subagents
from qi_core.testing import Call, ScriptedModel

TOUCH = Call("bash", {"command": "touch made"})


def answers(code=0, **answer):
    return {"command": f"echo {shlex.quote(json.dumps(answer))}; exit {code}"}


async def run(project, hooks, *script, more=()):
    model = ScriptedModel(*script)
    plugins = [coding(), command_hooks(hooks), *more]
    async with Runtime(model=model, cwd=project, extensions=plugins) as runtime:
        session = await runtime.sessions.new()
        return model, session, await events_of(runtime, session=session)


async def test_all_eight_events_and_their_payloads(project):
    events = "session_start user_prompt_submit pre_tool_use post_tool_use stop session_end"
    every = [*events.split(), "subagent_start", "subagent_stop"]
    plugin = command_hooks({event: [{"name": "log", "command": "cat >> log"}] for event in every})
    prompt = "$(touch evil) `touch evil`; '\"\n你好"
    model = ScriptedModel(Call("ls"), "first", "second", "the child's")
    async with Runtime(model=model, cwd=project, extensions=[coding(), plugin]) as runtime:
        session = await runtime.sessions.new(id="main")
        await runtime.run(prompt, session=session)
        await runtime.run("again", session=session)
        helpers = runtime.subagents(session)
        await helpers.wait((await helpers.start(Assignment("help"))).id)
    log = [*map(json.loads, (project / "log").read_text().splitlines())]
    assert [payload["event"] for payload in log] == [
        *every[:5],
        every[1],
        "stop",
        *every[6:],
        "session_end",
    ]
    assert [path.name for path in project.iterdir()] == ["log"]
    assert (log[1]["prompt"], log[4]["text"], log[7]["agent"]) == (
        prompt,
        "first",
        {
            "kind": "subagent",
            "type": None,
            "title": "help",
            "name": None,
            "parentSessionId": "main",
        },
    )
    assert log[2].keys() == {
        "id",
        "event",
        "sessionId",
        "cwd",
        "timestamp",
        "agent",
        "hook",
        "tool",
    }
    assert (log[2]["sessionId"], log[2]["cwd"], log[2]["hook"]["name"]) == (
        "main",
        str(project),
        "log",
    )
    assert log[3]["tool"] == {**log[2]["tool"], "output": "log", "isError": False}


@pytest.mark.parametrize(
    ("hook", "runs", "says"),
    [
        ({"command": "true"}, True, None),
        (answers(action="continue"), True, None),
        (answers(action="warn", message="careful"), True, "careful"),
        ({"command": "echo careful >&2; exit 3"}, True, "careful"),
        ({"command": "exit 1", "blocking": False}, True, "exited with 1"),
        (answers(action="block", reason="never"), False, "never"),
        ({"command": "echo never; exit 2", "blocking": False}, False, "never"),
        ({"command": "exit 1"}, False, "exited with 1"),
        ({"command": "no-such-program"}, False, "not found"),
        ({"command": "exit 4"}, False, "needs"),
        ({"command": "echo hello"}, False, "not JSON"),
        (answers(action="deny"), False, "wrong at action"),
        (answers(decision="block"), False, "wrong at decision"),
        ({"command": "sleep 600", "timeoutMs": 100}, False, "took over 0.1 s"),
        ({"command": "yes"}, False, "past the limit"),
    ],
)
async def test_a_hooks_answer_or_exit_code_allows_warns_or_blocks(project, hook, runs, says):
    _, session, events = await run(project, {"pre_tool_use": [hook]}, TOUCH, "done")
    assert (project / "made").exists() == runs
    heard = notices_in(events) if runs else results(session)
    assert [says in text for text in heard] == [True] * bool(says)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("bash", True), ("f", True), ("*", True), ("edit|bash", True), ("^ba", True), ("ba", False)],
)
async def test_matcher_takes_names_a_star_or_a_regular_expression(project, pattern, matches):
    hook = {"command": "exit 2", "matcher": {"tool": pattern}}
    await run(project, {"pre_tool_use": [hook]}, TOUCH, "done")
    assert (project / "made").exists() != matches


async def test_hooks_modify_a_turn_and_permissions_see_the_modified_call(project):
    hooks = {
        "session_start": [answers(action="modify", appendContext="It is Monday.")],
        "user_prompt_submit": [answers(4, action="modify", prompt="rewritten")],
        "pre_tool_use": [answers(action="modify", input={"command": "touch other"})],
        "post_tool_use": [answers(action="modify", output="tidied")],
    }
    model, session, _ = await run(project, hooks, TOUCH, "done")
    assert (said(session)[0], results(session)) == ("rewritten", ["tidied"])
    assert "It is Monday." in told(model.requests[0])
    assert [path.name for path in project.iterdir()] == ["other"]
    _, session, _ = await run(
        project, hooks, TOUCH, "done", more=[permissions(deny=["bash(touch other)"])]
    )
    assert "forbids" in results(session)[0]


@pytest.mark.parametrize(
    ("event", "requests", "status"),
    [
        ("session_start", 0, "blocked"),
        ("user_prompt_submit", 0, "blocked"),
        ("post_tool_use", 2, "completed"),
        ("stop", 2, "blocked"),
    ],
)
async def test_hooks_block_a_session_a_prompt_a_result_or_an_answer(
    project, event, requests, status
):
    hooks = {event: [{"command": "echo no way; exit 2"}]}
    model, session, events = await run(
        project, hooks, Call("bash", {"command": "echo $((6*7))"}), "a"
    )
    assert (len(model.requests), events[-1].status) == (requests, status)
    assert "no way" in str([notices_in(events), results(session)])
    assert ("42\n" in results(session)) == (event == "stop")


def test_layers_add_up_and_a_key_is_not_shown(qi, endpoint, project, configure, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "token-123456")
    (project / ".git").mkdir()
    (project / "sub").mkdir()
    hooks = {"hooks": {"pre_tool_use": [{"command": "echo $PWD $SOME_TOKEN; exit 3"}]}}
    configure(settings=hooks)
    write(project / ".qi/settings.json", hooks)
    endpoint.will(calls("ls"), says("ok"))
    lines = qi("-p", "-a", "go", cwd=project / "sub").stderr.decode().splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == [
        f"{project}/sub [redacted]",
        f"{project} [redacted]",
    ]


@pytest.mark.parametrize(
    ("hooks", "says"),
    [
        ({"PreToolUse": []}, "PreToolUse.*'pre_tool_use'"),
        ({"stop": [{}]}, "stop.0.command: this key is needed"),
        ({"stop": [{"command": "x", "matcher": {"tool": "("}}]}, "regular expression"),
    ],
)
async def test_mistake_in_a_hook_stops_the_start(project, configure, hooks, says):
    configure(settings={"hooks": hooks})
    with pytest.raises(ConfigError, match=f"settings.json is wrong at hooks.*{says}"):
        await loaded(project)


@pytest.mark.parametrize("tool", ["Bash", "write, bash", "Edit|F", "^BA.h"])
async def test_matcher_takes_names_as_other_agents_write_them(project, tool):
    hook = {"matcher": {"tool": tool}, "command": "exit 2"}
    await run(project, {"pre_tool_use": [hook]}, TOUCH, "done")
    assert not (project / "made").exists()


def test_unknown_key_of_a_hook_is_an_error():
    with pytest.raises(ConfigError, match=r"0.matcher.tools: there is no such key"):
        command_hooks({"pre_tool_use": [{"command": "exit 2", "matcher": {"tools": "bash"}}]})


@pytest.mark.parametrize(("command", "told"), [("./absent", 1), ("exit 2", 0)])
async def test_user_is_notified_of_a_tool_hook_that_is_broken(project, command, told):
    *_, events = await run(project, {"pre_tool_use": [{"command": command}]}, TOUCH, "done")
    assert ["failed, which blocks bash" in notice for notice in notices_in(events)] == [True] * told


async def test_session_end_hooks_run_concurrently(project):
    meet = "echo >> arrived; until [ $(wc -l < arrived) = 3 ]; do sleep 0.01; done; echo >> left"
    plugin = command_hooks({"session_end": [{"command": meet}]})
    async with Runtime(model=ScriptedModel(*"abc"), cwd=project, extensions=[plugin]) as runtime:
        for _ in range(3):
            await runtime.run("go")
    assert (project / "left").read_text() == "\n" * 3


async def test_runtime_that_closes_ends_no_session_of_another(project):
    log = {"command": "cat >> log"}
    plugin = command_hooks({"session_start": [log], "session_end": [log]})
    options = {"cwd": project, "extensions": [plugin]}
    async with Runtime(model=ScriptedModel("a", "b"), **options) as staying:
        session = (await staying.run("one")).session
        async with Runtime(model=ScriptedModel("c"), **options) as leaving:
            await leaving.run("other")
        await staying.run("two", session=session)
    heard = map(json.loads, (project / "log").read_text().splitlines())
    events = [payload["event"] for payload in heard if payload["sessionId"] == session.id]
    assert events == ["session_start", "session_end"]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("TeamCreate", Call("team_create", {"team_name": "crew"})),
        ("SendMessage", Call("send_message", {"to": "*", "message": "hi"})),
        ("TeamDelete", Call("team_delete")),
    ],
)
async def test_q_codes_names_for_the_team_tools_in_matchers_and_rules(project, name, call):
    teams = subagents(teams=True)
    for matcher in (name, f"^{name}$"):
        hooks = {"pre_tool_use": [{"matcher": {"tool": matcher}, "command": "exit 2"}]}
        _, session, _ = await run(project, hooks, call, "done", more=[teams])
        assert "blocked this" in results(session)[0]
    more = [teams, permissions(deny=[name], default="allow")]
    _, session, events = await run(project, {}, call, "done", more=more)
    assert (results(session)[0].startswith("Denied"), notices_in(events)) == (True, [])


@pytest.mark.parametrize(("size", "key"), [(10, "finalText"), (7000, "finalTextPreview")])
async def test_hook_receives_a_subagents_type_and_its_report(project, size, key):
    start = Call("agent", {"prompt": "look", "description": "Look", "subagent_type": "explore"})
    hooks = {"subagent_stop": [{"command": "cat > log"}]}
    await run(project, hooks, start, "x" * size, "done", more=[subagents()])
    heard = json.loads((project / "log").read_text())
    assert (heard["agent"]["type"], heard["resultTruncated"]) == ("Explore", size > 6000)
    assert {field: heard[field] for field in heard if field.startswith("final")} == {
        key: heard["text"]
    }
