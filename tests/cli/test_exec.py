"""`qi exec`, as a program that was written for Codex uses it."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import ROOT, after_facts, is_gone, last_prompt, need, png, wait_until, write
from support.cli_samples import NOISY_PLUGIN
from support.provider import HANG, Response, calls, chunk, openai, refusal, says

pytestmark = pytest.mark.slow

USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "prompt_tokens_details": {"cached_tokens": 60},
    "completion_tokens_details": {"reasoning_tokens": 5},
}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def run(qi, endpoint):
    """Return the events of a run, having checked its exit code."""

    def run(*arguments, code=0, **options):
        done = qi("exec", "--json", *arguments, **options)
        assert done.returncode == code, done.stderr
        run.errors = done.stderr.decode()
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def items(events, kind=None):
    done = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item for item in done if kind in (None, item["type"])]


def tools_offered(endpoint):
    return {tool["function"]["name"] for tool in endpoint.last.body["tools"]}


def test_events_of_a_turn(run, endpoint, project, configure):
    server = {
        "command": sys.executable,
        "args": [str(ROOT / "tests/support/mcp_servers.py"), "raw"],
    }
    configure(settings={"mcpServers": {"srv": server}})
    endpoint.will(
        calls("bash", command="echo out; exit 3"),
        calls("write", path="a.txt", content="one"),
        calls("write", path="a.txt", content="two"),
        calls("edit", path="a.txt", old_text="absent", new_text="x"),
        calls("task_create", subject="Dig", description="."),
        calls("task_update", id="1", status="completed"),
        calls("tool_search", query="pid"),
        calls("mcp__srv__pid"),
        openai(chunk(reasoning_content="Hm."), chunk(content="Done\u2028好"), usage=USAGE),
    )
    events = run("--full-auto", "--skip-git-repo-check", "--color", "always", "Go")
    assert [event["type"] for event in events[:3]] == [
        "thread.started",
        "turn.started",
        "item.started",
    ]
    command = {"id": "item_0", "type": "command_execution", "command": "echo out; exit 3"}
    assert events[2]["item"] == {**command, "aggregated_output": "", "status": "in_progress"}
    ending = {"aggregated_output": "out\n", "exit_code": 3, "status": "failed"}
    assert events[3]["item"] == {**command, **ending}
    changes = [(item["changes"], item["status"]) for item in items(events, "file_change")]
    assert changes == [
        ([{"path": str(project / "a.txt"), "kind": kind}], status)
        for kind, status in [("add", "completed"), ("update", "completed"), ("update", "failed")]
    ]
    todos = [
        (event["type"], event["item"]["items"])
        for event in events
        if "items" in event.get("item", {})
    ]
    assert todos == [
        (f"item.{stage}", [{"text": "Dig", "completed": stage != "started"}])
        for stage in ("started", "updated", "completed")
    ]
    own, theirs = items(events, "mcp_tool_call")
    assert [(call["server"], call["tool"]) for call in (own, theirs)] == [
        ("qi", "tool_search"),
        ("srv", "pid"),
    ]
    assert is_gone(theirs["result"]["content"][0]["text"])
    assert [item["text"] for item in items(events) if "text" in item] == ["Hm.", "Done\u2028好"]
    assert events[-1] == {
        "type": "turn.completed",
        "usage": {
            "input_tokens": 100,
            "cached_input_tokens": 60,
            "cache_write_input_tokens": 0,
            "output_tokens": 20,
            "reasoning_output_tokens": 5,
        },
    }


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        ([], b"in", "in"),
        (["-"], b"in", "in"),
        (["a"], b"in", "a\n\nin"),
        (["--", "resume", "-x"], b"", "resume -x"),
    ],
)
def test_prompt_from_an_argument_or_standard_input(run, endpoint, arguments, piped, prompt):
    endpoint.will(says("ok"))
    run(*arguments, input=piped)
    assert last_prompt(endpoint) == prompt


def test_without_json_only_the_answer_is_printed(qi, endpoint, project):
    endpoint.will(calls("ls"), says("Answer."))
    write(project / "last.txt", "old").chmod(0o600)
    done = qi("exec", "-o", "last.txt", "Go")
    assert (project / "last.txt").stat().st_mode & 0o777 == 0o600
    assert (done.stdout, (project / "last.txt").read_text()) == (b"Answer.\n", "Answer.")
    assert b"qi: ls" in done.stderr


def test_resume_by_id_and_last(run, endpoint, project, home):
    endpoint.will(*map(says, ("One.", "Two.", "Three.", "Four.")))
    id = run("first")[0]["thread_id"]
    assert run("-m", "other", "resume", id, "second")[0]["thread_id"] == id
    assert endpoint.last.body["model"] == "other"
    run("resume", "--last", "--ephemeral", "unkept")
    assert run("-C", project, "resume", "--last", "third", cwd=home)[0]["thread_id"] == id
    said = [after_facts(message["content"]) for message in endpoint.last.body["messages"][1:]]
    assert said == ["first", "One.", "second", "Two.", "third"]


def test_ephemeral_stores_nothing(run, endpoint, home):
    endpoint.will(says("ok"))
    run("--ephemeral", "Go")
    assert not [*home.rglob("*.jsonl")]
    assert "no session to resume" in run("resume", "--last", "Go", code=1)[0]["message"]


def test_output_schema_gives_plain_json_last(run, endpoint, project):
    (project / "schema.json").write_bytes(json.dumps(SCHEMA).encode("utf-8-sig"))
    endpoint.will(says("Seven"), says('```json\n{"n": 7}\n```'))
    events = run("--output-schema", "schema.json", "Count")
    assert items(events, "agent_message")[-1]["text"] == '{"n": 7}'


def test_image_base_url_key_and_effort(run, provider, project, configure, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", key := "sk-0123456789abcdefghij")
    models = [{"id": "thinks", "reasoning": True, "input": ["text", "image"]}, {"id": "plain"}]
    configure(models={"providers": {"openai": {"models": models}}})
    (project / "a.png").write_bytes(png(4))
    provider.will(calls("bash", command="echo $CODEX_API_KEY"), says("ok"), says("ok"))
    config = ["-c", f'openai_base_url="{provider.url}/other"', "-c", "model_reasoning_effort=high"]
    assert key not in str(run(*config, "-m", "thinks", "-i", "a.png", "Look"))
    sent = provider.requests[0]
    assert (sent.path, sent.headers["Authorization"]) == (
        "/other/chat/completions",
        f"Bearer {key}",
    )
    assert sent.body["reasoning_effort"] == "high"
    assert sent.body["messages"][-1]["content"][-1]["type"] == "image_url"
    run(*config, "-m", "plain", "Look")
    assert "reasoning_effort" not in provider.last.body


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--dangerously-bypass-approvals-and-sandbox", "--dangerously-bypass"),
        ("--cyber-access-program standard", "--cyber-access-program"),
        ("--profile=work", "--profile"),
        ("-c features.x=true", "features.x"),
        ('-c web_search="cached"', "web_search"),
        ("-c model_reasoning_effort=huge", "model_reasoning_effort"),
        ("-c sandbox_workspace_write.network_access=3", "network_access"),
        ("-s open", "--sandbox"),
        ("--last", "--last"),
        ("fork abc", "fork"),
        ("-i absent.png", "absent.png"),
        ("--add-dir absent", "absent"),
        ("--output-schema absent.json", "absent.json"),
        ("-C absent", "absent"),
        ("-o /dev/stdout", "/dev/stdout"),
    ],
)
def test_unsupported_option_exits_2_and_is_named(run, endpoint, home, arguments, named):
    run(*arguments.split(), "Go", code=2)
    assert named in run.errors
    assert (endpoint.requests, [*home.rglob("*.jsonl")]) == ([], [])


@pytest.mark.parametrize(
    ("mode", "made"),
    [
        ("read-only", []),
        ("workspace-write", ["in", "extra"]),
        ("danger-full-access", ["in", "extra", "out"]),
    ],
)
def test_sandbox_and_added_folder(run, endpoint, project, tmp_path, mode, made):
    need("bwrap")
    (extra := tmp_path / "extra").mkdir()
    places = {"in": project / "a", "extra": extra / "a", "out": tmp_path / "a"}
    command = "; ".join(f"touch {path}" for path in places.values())
    endpoint.will(
        calls("bash", command=command),
        calls("write", path=str(extra / "b"), content="x"),
        says("ok"),
    )
    run("-s", mode, "--add-dir", extra, "Go")
    assert [name for name, path in places.items() if path.exists()] == made
    assert (extra / "b").exists() == bool(made)


@pytest.mark.parametrize("network", ["true", "false"])
def test_network_access_setting_controls_the_sandbox(run, endpoint, network):
    need("bwrap")
    endpoint.will(
        calls("bash", command=f": </dev/tcp/127.0.0.1/{endpoint.url.split(':')[2]}"), says("ok")
    )
    events = run(
        "-s", "workspace-write", "-c", f"sandbox_workspace_write.network_access={network}", "Go"
    )
    assert (items(events, "command_execution")[0]["exit_code"] == 0) == (network == "true")


def test_without_an_os_sandbox_exec_names_its_limits(run, qi, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    endpoint.will(says("ok"), calls("write", path="../out", content="x"), says("ok"))
    run("-s", "read-only", "Go")
    assert "only the tools that change nothing" in run.errors
    assert tools_offered(endpoint) & {"read", "write", "bash"} == {"read"}
    events = run("-s", "workspace-write", "Go")
    assert "commands are not confined" in run.errors
    assert items(events, "file_change")[0]["status"] == "failed"
    assert qi("-p", "--sandbox", "read-only", "Go").returncode == 2
    monkeypatch.setenv("QI_SANDBOX_REQUIRED", "true")
    run("-s", "read-only", "Go", code=2)


@pytest.mark.parametrize("opts_in", [False, True])
def test_without_an_os_sandbox_commands_run_only_if_the_user_says_so(
    run, endpoint, tmp_path, monkeypatch, opts_in
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bash").symlink_to(need("bash"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    if opts_in:
        monkeypatch.setenv("QI_SANDBOX_REQUIRED", "false")
    endpoint.will(calls("bash", command=f"echo x > {tmp_path}/outside"), says("ok"))
    run("-s", "workspace-write", "Go")
    assert (tmp_path / "outside").exists() == opts_in
    assert ("Commands are denied" in run.errors) != opts_in


@pytest.mark.parametrize("has_ripgrep", [True, False])
def test_added_folder_is_searched_edited_and_rewound(
    qi, run, endpoint, tmp_path, monkeypatch, has_ripgrep
):
    need("rg") if has_ripgrep else monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    file = write(tmp_path / "project-extra/src/a.txt", "needle\n")
    monkeypatch.setenv("QI_ADDITIONAL_DIRECTORIES", json.dumps([folder := str(file.parent.parent)]))
    edit = calls("edit", path=str(file), old_text="needle", new_text="pin")
    endpoint.will(
        calls("grep", pattern="needle", path=folder),
        calls("find", pattern="*.txt", path=folder),
        edit,
        says("ok"),
    )
    found = [call["result"]["content"][0]["text"] for call in items(run("Go"), "mcp_tool_call")]
    assert found == ["../project-extra/src/a.txt\n1:needle", "../project-extra/src/a.txt"]
    assert file.read_text() == "pin\n"
    qi("-c", "-p", "/rewind")
    assert file.read_text() == "needle\n"


def test_approval_policies_and_web_search(run, endpoint, project, configure, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", "k")
    configure(settings={"permissions": {"ask": ["bash"]}})
    endpoint.will(calls("bash", command="touch made"), says("ok"), says("ok"))
    events = run("-c", 'approval_policy="never"', "-c", 'web_search="live"', "Go")
    assert "Denied" in items(events, "command_execution")[0]["aggregated_output"]
    assert (not (project / "made").exists(), "web_search" in tools_offered(endpoint)) == (
        True,
        True,
    )
    run("-c", 'approval_policy="untrusted"', "-c", 'web_search="disabled"', "Go")
    assert tools_offered(endpoint) & {"read", "bash", "write", "web_search"} == {"read"}


def test_plan_is_the_answer_and_a_resume_approves_it(run, endpoint, project):
    endpoint.will(
        calls("exit_plan_mode", plan="Touch it."), calls("bash", command="touch a"), says("ok")
    )
    assert items(run("Plan first."), "agent_message")[-1]["text"] == "Touch it."
    run("resume", "--last", "go ahead")
    assert (project / "a").exists()


def test_provider_failure_is_a_failed_turn_that_can_be_resumed(run, endpoint, project):
    endpoint.will(refusal(400, "No such model."), says("ok"))
    started, _, ended = run("-o", "last.txt", "Go", code=1)
    assert (ended["type"], "No such model." in ended["error"]["message"]) == ("turn.failed", True)
    assert not (project / "last.txt").exists()
    run("resume", started["thread_id"], "Again")


def test_budget_is_a_failed_turn(run, endpoint, configure):
    configure(settings={"budget": {"steps": 1}})
    endpoint.will(calls("ls"))
    assert "budget" in run("Go", code=1)[-1]["error"]["message"]


def test_standard_output_has_only_the_protocol(run, endpoint, home):
    write(home / "extensions/noisy.py", NOISY_PLUGIN)
    endpoint.will(says("ok"))
    assert run("Go")[-1]["type"] == "turn.completed"
    assert all(text in run.errors for text in ("at import", "in a hook", "from a child"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGPIPE])
def test_caller_exit_keeps_the_turn_and_leaves_no_child_process(endpoint, project, home, how):
    endpoint.will(
        calls("bash", command="echo $$ > job; sleep 600", background=True),
        calls("bash", command="echo $$ > command; sleep 600"),
        Response([chunk(content="Half of it"), HANG]),
    )

    def cut_short(is_under_way, *arguments):
        command = [sys.executable, "-m", "qi_cli", "exec", "--json", *arguments]
        with subprocess.Popen(
            command, cwd=project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as process:
            wait_until(is_under_way)
            process.stdout.close() if how == signal.SIGPIPE else os.kill(process.pid, how)
            assert process.wait(60) == 128 + how

    files = [project / "job", project / "command"]
    cut_short(lambda: all(file.exists() and file.read_text() for file in files), "Go")
    wait_until(lambda: all(is_gone(file.read_text()) for file in files))
    write(home / "extensions/mark.py", MARK)
    cut_short((project / "streaming").exists, "resume", "--last", "On")
    assert "Half of it" in next(home.glob("sessions/*.jsonl")).read_text()


MARK = """from qi_core import hookimpl
@hookimpl
def qi_event(event):
    if event.kind == "text_delta":
        open("streaming", "w").close()
"""


def test_callers_key_and_server_are_the_agents_alone(run, provider, configure, monkeypatch):
    theirs, ours = "sk-codex-0123456789abcdef", "sk-users-0123456789abcdef"
    monkeypatch.delenv("OPENAI_MODEL")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("CODEX_API_KEY", theirs)
    monkeypatch.setenv("OPENAI_API_KEY", ours)
    provider.will(
        calls("bash", command="echo $OPENAI_API_KEY ${OPENAI_API_KEY:3:5}-$OPENAI_BASE_URL."),
        says("a"),
        says("b"),
    )
    server = [
        "-c",
        f"openai_base_url={provider.url}",
        "-c",
        "sandbox_workspace_write.network_access=false",
    ]
    events = run(*server, "-m", "mine", "Go")
    assert items(events, "command_execution")[0]["aggregated_output"] == "-.\n"
    assert "needs the sandbox" in items(events, "error")[0]["message"]
    run(*server, "resume", "--last", "On")
    assert (provider.last.body["model"], provider.last.headers["Authorization"]) == (
        "mine",
        f"Bearer {theirs}",
    )


def test_rules_hold_in_added_folders(run, endpoint, project, tmp_path, configure):
    extra, kept = tmp_path / "extra", tmp_path / "kept"
    (project / "link").symlink_to(write(extra / "secret/key", "private").parent)
    kept.mkdir()
    rules = {"deny": [f"read({extra}/secret/**)"], "allow": ["write(*.md)", f"write({kept}/**)"]}
    configure(settings={"permissions": rules, "additionalDirectories": [str(kept)]})
    writes = [
        calls("write", path=str(folder / "a.md"), content="") for folder in (extra, kept, project)
    ]
    endpoint.will(calls("read", path="link/key"), *writes, says("ok"))
    events = run("--add-dir", extra, "Go")
    assert [item["status"] for item in items(events) if "status" in item] == ["failed"] * 2 + [
        "completed"
    ] * 2


def test_signal_as_the_thread_starts_keeps_the_prompt(endpoint, project, home):
    endpoint.will(Response([HANG]))
    command = [sys.executable, "-m", "qi_cli", "exec", "--json", "precious"]
    with subprocess.Popen(
        command, cwd=project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.terminate()
        assert (b"turn.failed" in process.stdout.read(), process.wait(60)) == (True, 143)
    assert "precious" in next(home.glob("sessions/*.jsonl")).read_text()


def test_server_that_a_resumed_model_would_not_use_is_refused(run, provider, configure):
    configure(models={"providers": {"acme": {"baseUrl": provider.url, "models": [{"id": "m"}]}}})
    provider.will(says("ok"))
    run("-m", "acme/m", "Go")
    run("-c", f"openai_base_url={provider.url}/other", "resume", "--last", "On", code=2)
    assert ("openai_base_url" in run.errors, len(provider.requests)) == (True, 1)


def test_read_only_in_the_settings_keeps_the_network_shut(run, endpoint, configure):
    need("bwrap")
    configure(settings={"sandbox": {"mode": "read-only"}})
    endpoint.will(
        calls("bash", command=f": </dev/tcp/127.0.0.1/{endpoint.url.split(':')[2]}"), says("ok")
    )
    events = run("-c", "sandbox_workspace_write.network_access=true", "Go")
    assert items(events, "command_execution")[0]["exit_code"] == 1


@pytest.mark.parametrize(
    ("rest", "logged"),
    [
        ("--json -o /dev/fd/3 3>&1 >/dev/null | cat >>log", "Answer."),
        ("-o /dev/fd/3 3>>log", "Answer."),
        ("-o /dev/stderr 2>>log", "Answer."),
        ("-o /dev/stdout >>log 2>&1", "Answer.\n"),
    ],
)
def test_answer_is_appended_to_an_open_file(endpoint, project, rest, logged):
    endpoint.will(says("Answer."))
    log = write(project / "log", "earlier\n")
    command = ["sh", "-c", f'"$0" -m qi_cli exec Go {rest}', sys.executable]
    subprocess.run(command, cwd=project, stdin=subprocess.DEVNULL, check=True)
    but_progress = [
        line for line in log.read_text().splitlines(True) if not line.startswith("qi: ")
    ]
    assert but_progress == ["earlier\n", logged]


def test_malformed_key_is_traced_to_the_caller(run, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", "sk-with a-space")
    assert "from the calling program" in run("Go", code=2)[0]["message"]


def test_a_patch_is_one_file_change_with_each_file_and_its_kind(
    run, endpoint, project, monkeypatch
):
    monkeypatch.setenv("OPENAI_MODEL", "gpt-4.1")
    for name in ("kept", "gone"):
        (project / name).write_text("old\n")
    files = "*** Update File: kept\n-old\n+new\n*** Add File: made\n+new\n*** Delete File: gone"
    patch = f"*** Begin Patch\n{files}\n*** End Patch"
    endpoint.will(calls("apply_patch", input=patch), says("ok"))
    [item] = items(run("--full-auto", "Go"), "file_change")
    kinds = {"kept": "update", "made": "add", "gone": "delete"}
    expected = [{"path": str(project / name), "kind": kind} for name, kind in kinds.items()]
    assert (item["changes"], item["status"]) == (expected, "completed")
