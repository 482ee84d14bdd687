"""The real clients of `qi exec` and `qi acp`. `nox -s npm` installs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from acp import RequestError, schema
from support import ROOT, need, png
from support.acp_client import editor, run_busy_turn
from support.provider import HANG, Response, calls, chunk, refusal, says

pytestmark = pytest.mark.npm

QI = str(Path(sys.executable).with_name("qi"))


@pytest.fixture
def modules():
    return Path(os.environ["NPM_BIN"]).parent


@pytest.fixture
def node(modules, tmp_path):
    """Run a script of tests/peers, and return the JSON that it prints."""
    (tmp_path / "node_modules").symlink_to(modules)

    def run(name, *arguments):
        script = shutil.copy(ROOT / "tests/peers" / name, tmp_path)
        return json.loads(subprocess.check_output([need("node"), script, QI, *arguments]))

    return run


def test_codex_sdk_streams_resumes_and_gets_structured_output(node, provider, project):
    (project / "a.png").write_bytes(png(4))
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    provider.will(calls("bash", command="echo hi | tee made"), says("Made\u2028it.", usage=usage))
    provider.will(says('```json\n{"n": 1}\n```'), refusal(400, "Out of order."))
    seen = node("codex.mjs", provider.url, project, project / "a.png")
    kinds = [(event["type"], event.get("item", {}).get("type")) for event in seen["streamed"]]
    assert [kind for kind in kinds if kind[1] != "error"] == [
        ("thread.started", None),
        ("turn.started", None),
        ("item.started", "command_execution"),
        ("item.completed", "command_execution"),
        ("item.completed", "agent_message"),
        ("turn.completed", None),
    ]
    assert (seen["streamed"][-1]["usage"]["input_tokens"], (project / "made").exists()) == (9, True)
    assert len({*seen["ids"]}) == 1
    assert "Made\u2028it." in [
        message["content"] for message in provider.requests[2].body["messages"]
    ]
    assert json.loads(seen["typed"]["finalResponse"]) == {"n": 1}
    assert "Out of order." in seen["failure"]
    assert provider.last.headers["Authorization"] == "Bearer sk-test-0123456789"


@pytest.mark.parametrize(("flag", "code"), [("--approve-all", 0), ("--deny-all", 5)])
def test_acpx_prompts_approves_and_denies(modules, acme, project, flag, code):
    acme.will(calls("bash", command="touch made"), says("Finished."))
    command = [modules / ".bin/acpx", "--agent", f"{QI} acp", flag, "exec", "Make it"]
    done = subprocess.run(
        command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (done.returncode, "Finished." in done.stdout) == (code, True), done.stderr
    assert (project / "made").exists() == (code == 0)


def test_acp_sdk_cancels_and_loads(node, endpoint, project):
    endpoint.will(Response([chunk(content="Half"), HANG]), says("Whole."))
    assert node("acp.mjs", project) == {
        "stops": ["cancelled", "end_turn"],
        "chunks": [
            ["user_message_chunk", "Go"],
            ["agent_message_chunk", "Half"],
            ["agent_message_chunk", "Whole."],
        ],
    }


async def test_messages_fit_the_schema_of_the_sdk(modules, acme, project):
    notices = schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
    async with editor(project, session=notices) as client:
        id = await run_busy_turn(client, acme)
        acme.will(says("ok"))
        await client.say(id, "See @absent.txt")
        await client.agent.set_session_mode(session_id=id, mode_id="plan")
        await client.say(id, "/mode normal")
        await client.agent.list_sessions()
        await client.load(id)
        await client.until(lambda: client.updates("available_commands_update"))
        await client.agent.close_session(session_id=id)
        with pytest.raises(RequestError):
            await client.load("absent")

    whole = json.loads((modules / "@agentclientprotocol/sdk/schema/v1/schema.json").read_text())

    def check(value, name):
        jsonschema.validate(value, {"$defs": whole["$defs"], "$ref": f"#/$defs/{name}"})

    def type_of(method, is_response):
        [name] = (
            name
            for name, definition in whole["$defs"].items()
            if definition.get("x-method") == method and name.endswith("Response") == is_response
        )
        return name

    asked = {
        request["id"]: request["method"]
        for theirs, request in client.traffic
        if not theirs and {"id", "method"} <= {*request}
    }
    for message in (received for theirs, received in client.traffic if theirs):
        if "method" in message:
            check(message["params"], type_of(message["method"], False))
        elif "error" in message:
            check(message["error"], "Error")
        else:
            check(message["result"], type_of(asked[message["id"]], True))
    assert len({update["sessionUpdate"] for update in client.updates()}) == 11
    with pytest.raises(jsonschema.ValidationError):
        check({"sessionId": id, "update": {"sessionUpdate": "tool_call"}}, "SessionNotification")
