"""`qi -p`, as a real process."""

import json
import os
import pty
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import after_facts, contents, write
from support.provider import HANG, Response, calls, chunk, refusal, says

HOSTILE = "  arr[i] [/etc/hosts] [bold]x[/] \x1b[2J\x1b]0;title\x07 汉字\n\n"
COMMAND = [sys.executable, "-m", "qi_cli"]
CONSULTING = """
from qi_core import hookimpl
from qi_core.commands import Command, Outcome

async def consult(call):
    return Outcome(text=(await call.runtime.run("Well?")).text.upper())

@hookimpl
def qi_commands():
    return [Command(name="consult", description="Ask aside", function=consult)]
"""


def sent(endpoint):
    said = contents(endpoint.last.body["messages"])
    return [*map(after_facts, said)]


def files(home):
    return sorted(home.glob("sessions/*.jsonl"))


def header(file):
    return json.loads(file.read_bytes().splitlines()[0])


@pytest.mark.smoke
def test_standard_output_is_the_answer_exactly(qi, endpoint, project):
    endpoint.will(calls("write", path="f", content="new"), says(HOSTILE))
    done = qi("-p", "Write", "f")
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, HOSTILE, b"")
    assert ((project / "f").read_text(), sent(endpoint)[0]) == ("new", "Write f")


def test_terminal_escapes_are_shown_as_text_on_a_terminal(endpoint):
    endpoint.will(says(HOSTILE))
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        subprocess.run([*COMMAND, "-p", "go"], stdin=terminal, stdout=terminal, check=True)
        assert r"[/etc/hosts] [bold]x[/] \x1b[2J\x1b]0;title\x07 汉字" in screen.read(999).decode()


def test_json_mode_and_verbose(qi, endpoint):
    endpoint.will(calls("read", path="a\x1b[2J"), says("done"))
    done = qi("--mode", "json", "--verbose", "go")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    kinds = " ".join(event["kind"] for event in events)
    assert kinds == (
        "turn_start prompted step_start tool_call_delta step_end tool_start tool_end "
        "step_start text_delta "
        "step_end turn_end"
    )
    assert rb"failed: a\x1b[2J: No such file" in done.stderr
    assert events[0]["session_id"].encode() in done.stderr


@pytest.mark.parametrize(("words", "prompt"), [([], "a\nb"), (["Sum", "up"], "Sum up\n\na\nb")])
def test_piped_input_joins_the_prompt(qi, endpoint, words, prompt):
    endpoint.will(says("ok"))
    assert qi("-p", *words, input=b"\xef\xbb\xbfa\r\nb\r\n").stdout == b"ok\n"
    assert sent(endpoint) == [prompt]


def test_continue_takes_the_newest_session_of_this_project(qi, endpoint, tmp_path):
    endpoint.will(says("a1"), says("other"), says("a2"))
    qi("-p", "q1")
    assert b"a new one starts" in qi("-c", "-p", "elsewhere", cwd=tmp_path).stderr
    qi("-c", "-p", "q2")
    assert sent(endpoint) == ["q1", "a1", "q2"]


def test_session_by_id_prefix_and_path_and_fork(qi, endpoint, home):
    endpoint.will(*(says(f"a{n}") for n in range(1, 6)))
    qi("-p", "--session-id", "ticket-41", "q1")
    [file] = files(home)
    qi("-p", "--session-id", "ticket-41", "-n", "A name", "q2")
    qi("-p", "--session", "tick", "q3")
    qi("-p", "--session", file, "q4")
    before = file.read_bytes()
    qi("-p", "--fork", "ticket-41", "q5")
    assert sent(endpoint) == ["q1", "a1", "q2", "a2", "q3", "a3", "q4", "a4", "q5"]
    [fork] = [header(path) for path in files(home) if path != file]
    assert (fork["title"], fork["parentSession"]) == ("A name @fork", str(file))
    assert file.read_bytes() == before


def test_session_dir_and_no_session(qi, endpoint, home, folder):
    endpoint.will(says("ok"), says("ok"))
    assert qi("-p", "--no-session", "go").stdout == b"ok\n"
    qi("-p", "--session-dir", folder, "go")
    assert (list(home.iterdir()), len(list(folder.glob("*.jsonl")))) == ([home / "logs"], 1)


def test_resume_restores_model_and_level_and_flags_win(qi, endpoint):
    def used(*flags):
        endpoint.will(says("ok"))
        qi("-p", *flags, "go")
        return endpoint.last.body["model"], endpoint.last.body["reasoning_effort"]

    assert used("--model", "openai/gpt-5:low") == ("gpt-5", "low")
    assert used("-c") == ("gpt-5", "low")
    flags = ["--provider", "openai", "--model", "o3:low", "--thinking", "high", "--api-key", "k"]
    assert used("-c", *flags) == ("o3", "high")
    assert endpoint.last.headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("flags", "tools"),
    [
        (["-t", "read, bash"], "read bash"),
        (["-t", "read ls bash write edit", "-xt", "bash write", "-xt", "edit"], "read ls"),
        (["-nt"], ""),
        (["-nbt"], ""),
    ],
)
def test_tool_flags_choose_the_offered_tools(qi, endpoint, flags, tools):
    endpoint.will(says("ok"))
    qi("-p", *flags, "go")
    assert [t["function"]["name"] for t in endpoint.last.body.get("tools", ())] == tools.split()


def test_system_prompt_as_text_or_file(qi, endpoint, project):
    (project / "more.md").write_bytes(b"\xef\xbb\xbfFrom\r\na file.\r\n")
    endpoint.will(says("ok"))
    appended = ["--append-system-prompt", "more.md", "--append-system-prompt", "Last."]
    qi("-p", "--system-prompt", "Mine.", *appended, "--", "--go")
    system, user = (message["content"] for message in endpoint.last.body["messages"])
    assert system == f"Mine.\n\nWorking directory: {project}\n\nFrom\na file.\n\nLast."
    assert after_facts(user) == "--go"


def test_a_command_that_runs_a_turn_prints_only_its_outcome(qi, endpoint, home):
    write(home / "extensions/consulting.py", CONSULTING)
    endpoint.will(says("aside"), says("aside"))
    assert qi("-p", "/consult").stdout == b"ASIDE\n"
    assert json.loads(qi("--mode", "json", "/consult").stdout)["text"] == "ASIDE"


def test_version_flag_prints_the_installed_version(qi):
    assert qi("--version").stdout.decode() == f"qi {version('qi-core')}\n"


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_the_library(flag):
    command = [sys.executable, "-X", "importtime", "-m", "qi_cli", flag]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "qi_cli._arguments" in imports
    assert "qi_core" not in imports


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ("go", 2, "give -p"),
        ("-p", 2, "no prompt"),
        ("-p --frobnicate go", 2, "--frobnicate is not an option"),
        ("-p -np go", 2, "-np is not an option"),
        ("-p --mode rpc go", 2, "rpc"),
        ("-p --thinking hard go", 2, "xhigh"),
        ("-p -t read -nt go", 2, "cannot be used together"),
        ("-p -c --no-session go", 2, "cannot be used together"),
        ("-p -n name -xt bsah go", 2, "no tool 'bsah'"),
        ("-p -n name --model anthropic/claude go", 2, "Set ANTHROPIC_API_KEY"),
        ("-p --session-id ../up go", 2, "not a session id"),
        ("-p --session nope go", 1, "No session"),
        ("-p --fork no/such.jsonl go", 1, "Cannot read"),
    ],
)
def test_mistake_gets_a_one_line_error_and_stores_nothing(
    qi, endpoint, home, arguments, code, says
):
    done = qi(*arguments.split())
    [line] = done.stderr.decode().splitlines()
    assert (done.returncode, says in line, done.stdout) == (code, True, b""), line
    assert (files(home), endpoint.requests) == ([], [])


def test_with_nothing_set_the_message_says_what_to_set(qi):
    done = qi("-p", "go")
    assert done.returncode == 2
    assert all(word in done.stderr for word in (b"--model", b"OPENAI_BASE_URL", b"settings.json"))


def test_piped_input_past_the_limit(qi, endpoint):
    done = qi("-p", input=b"x" * 10_000_001)
    assert (done.returncode, b"10,000,000 bytes" in done.stderr) == (2, True)


def test_provider_failure_fails_the_command(qi, endpoint):
    endpoint.will(refusal(401, "Bad key sk-SECRET-1\n\x1b[2J"))
    done = qi("--mode", "json", "--api-key", "sk-SECRET-1", "go")
    [line] = done.stderr.splitlines()
    assert (done.returncode, line.endswith(rb"[redacted] \x1b[2J. Check the API key.")) == (1, True)
    assert json.loads(done.stdout.splitlines()[-1])["error"] == "AuthenticationFailed"
    assert b"SECRET" not in done.stdout


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_signal_stores_the_partial_answer(qi, endpoint, project, number):
    endpoint.will(Response([chunk(content="Half"), HANG]), says("ok"))
    with subprocess.Popen(
        [*COMMAND, "--mode", "json", "q1"],
        cwd=project,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # CI may ignore the signal
    ) as process:
        next(line for line in process.stdout if b"Half" in line)
        process.send_signal(number)
        spent, ending = map(json.loads, process.stdout.read().splitlines())
    assert (spent["purpose"], spent["usage"]["estimated"]) == ("broken_reply", True)
    assert ending["status"] == "aborted"
    assert process.returncode == 128 + number
    qi("-c", "-p", "q2")
    assert sent(endpoint) == ["q1", "Half", "q2"]


@pytest.mark.slow
def test_closed_output_pipe_exits_quietly_and_keeps_the_answer(endpoint, home):
    endpoint.will(says("ok"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [*COMMAND, "--mode", "json", "go"]
        done = subprocess.run(command, input=b"", stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b'"content":"ok"' in files(home)[0].read_bytes()


@pytest.mark.parametrize(
    ("line", "code", "out", "err"),
    [
        ('"$@" 0>/dev/null', 0, b"ok\n", b""),
        ('"$@" <&-', 0, b"ok\n", b""),
        ('"$@" >&-', 0, b"", b""),
        ('"$@" --verbose 2>&-', 0, b"ok\n", b""),
        ('"$@" 1</dev/null', 1, b"", b"Cannot write to standard output"),
        ('rmdir "$PWD"; "$@"', 2, b"", b"no longer exists"),
    ],
)
def test_odd_standard_streams_and_a_folder_that_is_gone(endpoint, project, line, code, out, err):
    endpoint.will(says("ok"))
    command = ["bash", "-c", line, "bash", *COMMAND, "-p", "go"]
    done = subprocess.run(command, cwd=project, input=b"", capture_output=True)
    assert (done.returncode, done.stdout, err in done.stderr) == (code, out, True)
    assert len(done.stderr.splitlines()) == bool(err)


def test_api_key_is_never_guessed_to_be_another_providers(qi, provider, configure):
    providers = {name: {"baseUrl": provider.url} for name in ("usual", "other")}
    configure(models={"providers": providers}, settings={"defaultModel": "usual/m"})
    provider.will(says("ok"))
    qi("-p", "--model", "other/m", "--api-key", "for-other", "one")
    done = qi("-c", "-p", "--api-key", "for-other", "two")
    assert (done.returncode, b"Add --model" in done.stderr, len(provider.requests)) == (2, True, 1)


@pytest.mark.parametrize("words", ["audit tail --sess x", "eval trend --lim 1", "config --ke"])
def test_no_flag_is_taken_abbreviated(qi, words):
    done = qi(*words.split())
    assert (done.returncode, words.split("--")[1].encode() in done.stderr) == (2, True)
    assert b"--help" in done.stderr


def test_plan_flag_is_refused_without_the_plugin(qi, endpoint, configure):
    configure(settings={"disabledPlugins": ["plan_mode"]})
    done = qi("-p", "--plan", "go")
    assert (done.returncode, b"--plan needs plan_mode" in done.stderr) == (2, True)
    assert not endpoint.requests


HELPFUL = """
from qi_core import hookimpl
from qi_core.commands import Outcome, Subcommand

@hookimpl
def qi_subcommands():
    def run(line):
        if "--help" in line.words:
            return Outcome(text="usage: qi tool")
        return Outcome(text="usage: 5 tokens", data=5)

    return [Subcommand(name="tool", description="A tool", function=run)]
"""


def test_json_flag_prints_help_as_text_and_everything_else_as_data(qi, home):
    write(home / "extensions/helpful.py", HELPFUL)
    assert qi("tool", "--help", "--json").stdout == b"usage: qi tool\n"
    assert qi("tool", "--json").stdout == b"5\n"
    assert qi("config", "--help", "--json").stdout.startswith(b"usage: qi config")
    assert qi("sessions", "--help", "--json").stdout.startswith(b"usage: qi sessions")


def test_plan_flag_does_not_swallow_the_notices_of_the_start(qi, endpoint, home):
    plugin = "from qi_core import hookimpl\n@hookimpl\ndef qi_notices():\n    return ['It is off.']"
    write(home / "extensions/notice.py", plugin)
    endpoint.will(says("a"), says("b"))
    assert qi("--classic", "--plan", input=b"go\n").stdout.count(b"It is off.") == 1
    assert qi("-p", "--plan", "go").stderr.count(b"It is off.") == 1
