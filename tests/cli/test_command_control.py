"""`qi -p` under a policy or a budget: it never waits for a person, and a later call decides."""

import json
import re

import pytest
from support.provider import calls, openai, piece, says

pytestmark = pytest.mark.slow


@pytest.fixture
def asks(configure, endpoint):
    configure(settings={"permissions": {"ask": ["bash", "clarify"], "deny": ["write"]}})
    return endpoint


def commands(*lines):
    pieces = (
        piece("bash", json.dumps({"command": line}), index=n, id=f"c{n}")
        for n, line in enumerate(lines)
    )
    return openai(*pieces, finish="tool_calls")


def told(endpoint):
    return [
        message["content"]
        for message in endpoint.last.body["messages"]
        if message["role"] == "tool"
    ]


def test_a_pause_and_a_decision_on_each_call(asks, qi, project):
    asks.will(commands("touch a # \x1b[2J", "touch b"), says("Done."))
    paused = qi("-p", "go")
    assert (paused.returncode, b"\x1b" in paused.stderr) == (3, False)
    first, second = re.findall(r"qi: (\w+) waits: bash .*touch", paused.stderr.decode())
    [session] = re.findall(r"qi -p --session (\w+) /approve", paused.stderr.decode())
    assert second.encode() in qi("-c", "-p", "/pending").stdout
    for unclear in (["/approve"], ["/approve", "nope"], ["/answer", "yes"]):
        assert qi("-c", "-p", *unclear).returncode == 2
    assert qi("-c", "-p", "/continue").returncode == 3
    assert qi("-p", "--session", session, "/approve", first).returncode == 3
    done = qi("-c", "-p", "/deny", "One", "will do.")
    assert (done.returncode, done.stdout) == (0, b"Done.\n")
    assert ([path.name for path in project.iterdir()], told(asks)[1]) == (
        ["a"],
        "Denied: One will do.",
    )
    assert b"One will do." in qi("sessions", "export", "--out", "-").stdout


def test_approve_all_as_json(asks, qi):
    asks.will(commands("echo a", "echo b"), says("Done."))
    *_, pending, _, end = map(json.loads, qi("--mode", "json", "go").stdout.splitlines())
    assert (pending["kind"], pending["arguments"]) == ("tool_pending", {"command": "echo a"})
    assert end["status"] == "paused"
    lines = qi("-c", "--mode", "json", "/approve", "all").stdout.splitlines()
    assert [json.loads(lines[n])["kind"] for n in (0, -1)] == ["command", "turn_end"]
    assert [text.strip() for text in told(asks)] == ["a", "b"]


def test_a_command_that_is_sent_twice_denies_no_other_call(asks, qi):
    asks.will(commands("echo a", "echo b"))
    first, second = re.findall(r"qi: (\w+) waits", qi("-p", "go").stderr.decode())
    assert [qi("-c", "-p", "/deny", first).returncode for _ in range(2)] == [3, 2]
    assert second.encode() in qi("-c", "-p", "/pending").stdout


@pytest.mark.parametrize(
    ("flags", "call", "text"),
    [
        ([], calls("clarify", question="Which?"), "nobody is here to answer"),
        (["--no-session"], calls("bash", command="touch a"), "nobody is here to allow"),
        ([], calls("write", path="a", content=""), "the rule write forbids"),
    ],
)
def test_call_that_nobody_could_answer_is_denied(asks, qi, project, flags, call, text):
    asks.will(call, says("Done."))
    assert qi("-p", *flags, "go").returncode == 0
    assert (text in told(asks)[0], [*project.iterdir()]) == (True, [])


def test_a_question_behind_a_waiting_call_stays_for_its_answer(asks, qi):
    question = piece("clarify", '{"question": "Which port?"}', index=1, id="c1")
    command = piece("bash", '{"command": "true"}', index=0, id="c0")
    asks.will(openai(command, question, finish="tool_calls"), says("Done."))
    assert [qi("-c", "-p", line).returncode for line in ("go", "/approve")] == [3, 3]
    assert qi("-c", "-p", "/answer", "Port", "8080").stdout == b"Done.\n"
    assert told(asks)[1] == "Port 8080"


def test_a_budget_from_the_settings(configure, endpoint, qi):
    configure(settings={"budget": {"steps": 1}})
    endpoint.will(calls("ls"), says("Done."))
    done = qi("-p", "go")
    assert (done.returncode, b"budget of 1 step." in done.stderr) == (1, True)
    configure(settings={"budget": {"steps": 2}})
    assert qi("-c", "-p", "/continue").stdout == b"Done.\n"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"permissions": {"denny": ["bash"]}}, "permissions.denny: there is no such key"),
        ({"permissions": {"deny": ["bash(rm"]}}, "is not a permission rule"),
        ({"permission": {"deny": ["bash"]}}, "rename permission to permissions"),
        ({"sandbox": {"mode": "readonly"}}, "sandbox.mode"),
        ({"budget": {"cost": 0}}, "budget.cost"),
        ({"budget": {"cost": 1}}, "price of"),
    ],
)
def test_a_mistake_in_a_guard_stops_the_command(configure, endpoint, qi, settings, named):
    configure(settings=settings)
    done = qi("-p", "go")
    assert (done.returncode, endpoint.requests) == (2, [])
    assert named in done.stderr.decode()
