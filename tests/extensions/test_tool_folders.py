"""Tools that are folders with a schema and a command, with real programs."""

import json
import re
import shlex
import sys

import pytest
from support import as_on_windows, loaded, need, results, told, write

from qi_core.testing import Call


def tool_folder(folder, name, execute, **more):
    parameters = {"type": "object", "properties": {"value": {"type": "string"}}}
    schema = {"name": name, "description": "A tool", "parameters": parameters, "execute": execute}
    return write(folder / name / "schema.json", json.dumps({**schema, **more}, indent=2))


async def test_tool_gets_its_payload_in_its_folder_and_the_projects_wins(project, home):
    tool_folder(home / "tools", "read", "echo the user")
    file = tool_folder(project / ".qi/tools", "read", f"{shlex.quote(sys.executable)} main.py")
    write(file.with_name("main.py"), "print(input())")
    as_on_windows(file)
    call = Call("read", {"value": "$(touch evil)"})
    session = (await loaded(project, call, "done", trust=True)).result.session
    context = {"cwd": str(project), "sessionId": session.id}
    assert json.loads(results(session)[0]) == {
        "version": 1,
        "input": call.arguments,
        "context": context,
    }
    assert results((await loaded(project, call, "done")).result.session) == ["the user"]
    assert not [*project.rglob("evil")]


@pytest.mark.parametrize(
    ("execute", "text", "error"),
    [
        ("""echo '{"ok": true, "content": "fine"}'; echo noise >&2""", "fine", None),
        ("""echo '{"ok": false, "error": "sorry"}'""", "sorry", "tool_error"),
        ("echo why >&2; exit 7", "exit=7\nwhy", "tool_error"),
        ("sleep 600", "Timed out after 2 s.", "timeout"),
        ("yes", "It printed past the limit of 10,000,000 bytes.", "tool_error"),
    ],
)
async def test_output_and_exit_code_become_the_result(project, home, execute, text, error):
    tool_folder(home / "tools", "mine", execute, timeoutMs=2000)
    session = (await loaded(project, Call("mine"), "done")).result.session
    assert [
        (entry["result"], entry["error"]) for entry in session.entries if entry.type == "tool"
    ] == [(text, error)]


async def test_bad_tools_are_skipped(project, home):
    tool_folder(home / "tools", "good", "echo good")
    (home / "tools/empty").mkdir()
    write(home / "tools/broken/schema.json", "{")
    tool_folder(home / "tools", "renamed", "true").parent.rename(home / "tools/other")
    tool_folder(home / "tools", "typed", "true", isReadOnly=[])
    tool_folder(home / "tools", "untyped", "true", parameters={})
    turn = await loaded(project, Call("good"), "done")
    assert results(turn.result.session) == ["good"]
    causes = ["line 1", "does not exist", "at name", "at isReadOnly", '"type": "object"']
    assert all(cause in notice for cause, notice in zip(causes, turn.notices, strict=True))


async def test_tool_runs_in_the_sandbox(project, home):
    need("bwrap")
    write(home / "auth.json", {})
    file = tool_folder(home / "tools", "peek", f"cat data; ls {home}; touch new")
    write(file.with_name("data"), "own data\n")
    [text] = results(
        (await loaded(project, Call("peek"), "done", sandbox="read-only")).result.session
    )
    assert ("own data" in text, "auth.json" in text, "Read-only" in text) == (True, False, True)


async def test_hints_on_using_a_tool_reach_the_model(project, home):
    schema = {"name": "count", "description": "Count.", "parameters": {"type": "object"}}
    write(home / "tools/count/schema.json", {**schema, "execute": "wc", "jitHint": "Ask once."})
    write(home / "skills/one/SKILL.md", "A skill.")
    [request] = (await loaded(project)).requests
    assert "Count.\nAsk once." in [tool["function"]["description"] for tool in request.tools]
    low, medium = re.search(r"low: (.*); medium: (.*); high", told(request)).groups()
    assert ("task_list" in low, "agent" in medium, "skill" in medium) == (True, True, True)
