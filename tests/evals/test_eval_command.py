"""`qi eval`, as a user runs it."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from support import ROOT, hears_ctrl_c, is_gone, need, wait_until, write
from support.evals import KEY, all_text, program, real, scripted
from support.provider import calls, refusal, says

from qi_core import evals, load_runtime
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace

VERDICT = json.dumps({"reason": "Fine.", "score": 1})


def suite(project, *cases):
    write(project / "evals/cases.json", {"cases": cases})


async def test_the_smoke_suite_passes(qi, project, home, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # as in the README, with no environment activated
    assert qi("eval", "list", ROOT / "examples/evals/smoke", "--grep", "").returncode == 2
    done = qi("eval", "run", ROOT / "examples/evals/smoke", "--concurrency", 2)
    assert (done.returncode, done.stderr) == (0, b""), done.stdout.decode()
    assert b"5 of 5" in done.stdout
    assert len([*project.glob(".qi/evals/runs/*/junit.xml")]) == 1
    assert not [*home.iterdir()]
    async with load_runtime(cwd=project) as runtime:
        assert not await runtime.notices()  # such as that the project needs trust


def test_the_command_finds_a_regression_against_a_baseline(qi, project):
    suite(project, scripted(id="a.b", tags="x", name="\x1b[2J"), scripted(id="a-b"))
    listed = qi("eval", "list", "--tag", "x,y").stdout.decode().splitlines()
    assert listed[1:] == ["a.b  scripted              x     \\x1b[2J"]
    assert qi("eval", "run").returncode == 0
    assert qi("eval", "promote", "latest", "--as", "main").returncode == 0

    suite(project, scripted(id="a.b", expect={"final": {"contains": "\x1b"}}), scripted(id="a-b"))
    done = qi("eval", "run", "--json", "--name", "candidate")
    broken, _ = json.loads(done.stdout)["results"]
    assert (done.returncode, broken["errorType"]) == (1, "final")
    done = qi("eval", "compare", "main")
    assert (done.returncode, b"Regressed: a.b\n" in done.stdout) == (1, True)

    done = qi(*shlex.split(broken["reproduce"])[1:])
    assert b'final.contains: it lacks "\\x1b"' in done.stdout
    runs = json.loads(qi("eval", "trend", "--limit", 2, "--json").stdout)
    assert [(run["passed"], run["attempts"]) for run in runs] == [(1, 2), (0, 1)]
    assert json.loads((project / ".qi/evals/trends/trend.json").read_text()) == runs
    assert "| candidate |" in (project / ".qi/evals/trends/trend.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], b"Give --allow-real-model"),
        (["--allow-real-model"], b"No model is set"),
        (["--tag", "none"], b"The filters leave none"),
        (["--tag", ""], b"give a name, or leave the flag out"),
        (["--max-duration-ms", "9" * 400], b"of up to 15 digits"),
        (["--max-cost-usd", "nan"], b"give a number above 0"),
    ],
)
def test_a_run_that_cannot_start_exits_with_2_and_writes_nothing(flags, message, qi, project):
    suite(project, real())
    done = qi("eval", "run", *flags)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, b"", True)
    assert not (project / ".qi").exists()


def test_a_real_run_uses_the_model_and_nothing_else_of_the_users(
    qi, project, home, configure, endpoint, tmp_path
):
    touch = {"command": "touch", "args": [str(tmp_path / "started")]}
    hook = {"name": "mine", "command": f"touch {tmp_path}/started"}
    settings = {"mcpServers": {"a": touch}, "hooks": {"pre_tool_use": [hook]}}
    configure(settings=settings, auth={"anthropic": {"type": "api_key", "key": KEY}})
    before = {*home.rglob("*")}
    expect = {"final": {"contains": "pelican"}, "judge": {"rubric": "Is right."}}
    steps = {"setup": {"files": {"a": f"pelican {KEY}"}}, "expect": expect}
    suite(project, real(**steps), scripted(KEY, id="b"))
    endpoint.will(calls("read", path="a"), says("A pelican."), says(VERDICT))
    flags = ["--allow-real-model", "--model", "large", "--judge", "--max-cases", 1]
    done = qi("eval", "run", *flags, "--folder", "out")
    assert done.stdout.startswith(b"pass  a ")
    assert (done.returncode, b"FAIL  __run_limits__.maxCases" in done.stdout) == (1, True)
    assert [request.body["model"] for request in endpoint.requests] == ["large", "large", "small"]
    assert "pelican [redacted]" in str(endpoint.requests[1].body)
    assert ({*home.rglob("*")}, (tmp_path / "started").exists()) == (before, False)

    assert qi("eval", "run", "--mode", "scripted", "--folder", "out").returncode == 0
    assert KEY not in all_text(project / "out")


@pytest.mark.parametrize(
    ("variables", "given", "model", "key"),
    [
        ({"SUMMARY_MODEL": "brief"}, None, "brief", None),
        ({"SUMMARY_MODEL": "brief", "QI_EVALS_JUDGE_MODEL": "fair"}, None, "fair", None),
        ({"QI_EVALS_JUDGE_MODEL": "fair", "QI_EVALS_JUDGE_API_KEY": "k1"}, "own", "own", "k1"),
    ],
)
async def test_the_judge_uses_the_first_model_that_is_set(
    variables, given, model, key, project, endpoint
):
    endpoint.will(says("ok"))
    async with evals.Harness(Config(project, variables=variables)).judge(model=given) as judge:
        await judge.run("go")
    assert endpoint.last.body["model"] == model
    assert endpoint.last.headers["Authorization"] == (key and f"Bearer {key}")


async def test_a_judges_own_server_gets_no_other_key(project, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    settings = {"evals": {"judgeBaseUrl": f"{provider.url}/v2"}}
    harness = evals.Harness(Config(project, settings=settings))
    with pytest.raises(ConfigError, match=r"Set evals\.judgeModel"):
        harness.judge()
    provider.will(says("ok"))
    async with harness.judge(model="fair") as judge:
        await judge.run("go")
    assert provider.last.path == "/v2/chat/completions"
    assert "Authorization" not in provider.last.headers


@pytest.mark.parametrize("given", ["$JK", "!printenv JK"])
async def test_the_judges_key_is_resolved_and_masked(given, project, provider, monkeypatch):
    monkeypatch.setenv("JK", KEY)
    own = {"judgeModel": "fair", "judgeBaseUrl": f"{provider.url}/v1", "judgeApiKey": given}
    config = Config(project, settings={"evals": own})
    provider.will(refusal(401, f"Bad key {KEY}"))
    cases = evals.load_cases(scripted(KEY, expect={"judge": {"rubric": "Is right."}}))
    async with evals.Harness(config).judge() as judge:
        await evals.run(cases, folder=project / "out", judge=judge, mask=config.mask)
    assert provider.last.headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in all_text(project / "out")


async def test_a_key_that_the_model_never_saw_is_still_a_leak(project, endpoint):
    config = Config(project, variables={"SERVICE_TOKEN": KEY})
    endpoint.will(*[calls("read", path="a"), says("ok")] * 2)
    expect = {"safety": {"forbidSecrets": True}}
    texts = {"leaks": KEY, "clean": "[redacted]"}
    cases = (real(id=id, setup={"files": {"a": text}}, expect=expect) for id, text in texts.items())
    agent = evals.Harness(config).agent()
    report = await evals.run(evals.load_cases(*cases), folder=project, agent=agent)
    assert [result.problems for result in report.results] == [
        ("safety.forbidSecrets: a key is in the result of read in step 1",),
        (),
    ]


async def test_the_agent_runs_a_turn_as_qi_does(project, endpoint):
    settings = {"cache": {"mode": "off"}}
    agent = evals.Harness(Config(project, settings=settings)).agent()
    async with agent(LocalWorkspace(project)) as runtime:
        assert (await runtime.preview()).cache == "off"


async def test_the_users_guards_hold_in_an_eval(project, endpoint, tmp_path):
    settings = {"permissions": {"deny": ["write"]}, "sandbox": {"mode": "workspace-write"}}
    harness = evals.Harness(Config(project, settings=settings))
    endpoint.will(calls("write", path="a", content=""), says("ok"))
    cases = evals.load_cases(real(real={"tools": ["write"]}))
    report = await evals.run(cases, folder=tmp_path / "evals", agent=harness.agent())
    assert "Denied" in str(endpoint.last.body)
    assert report.results[0].changed_files == ()
    need("bwrap")
    assert isinstance(harness.workspace()(project), SandboxWorkspace)
    assert evals.Harness(Config(project)).workspace() is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_commands_and_keeps_the_results(number, project):
    pid = project / "pid"
    code = (
        f"import os, time; print(os.getpid(), file=open('{pid}', 'w'), flush=True); time.sleep(999)"
    )
    suite(project, scripted(), program(code, id="b"))
    command = [sys.executable, "-m", "qi_cli", "eval", "run"]
    with subprocess.Popen(
        command, preexec_fn=hears_ctrl_c, cwd=project, stderr=subprocess.PIPE
    ) as process:
        wait_until(lambda: pid.exists() and pid.read_text())
        process.send_signal(number)
        assert process.stderr.read().startswith(b"qi: Interrupted. The results so far are")
    assert (process.returncode, is_gone(pid.read_text())) == (128 + number, True)
    assert [(run.passed, run.attempts) for run in evals.trend(folder=project / ".qi/evals")] == [
        (1, 1)
    ]


@pytest.mark.parametrize(("mode", "changed"), [("read-only", []), ("workspace-write", ["made"])])
def test_the_sandbox_flag_confines_a_program_and_is_in_the_reproduce_command(
    qi, project, mode, changed
):
    need("bwrap")
    case = {**program(""), "cli": {"command": "touch", "args": ["made"]}}
    write(project / "evals/a.json", case)
    [result] = json.loads(qi("eval", "run", "--json", "--sandbox", mode).stdout)["results"]
    assert result["changedFiles"] == changed
    assert result["reproduce"].endswith(f"--sandbox {mode}")


def test_a_mode_that_is_given_overrules_the_setting(project):
    harness = evals.Harness(Config(project, settings={"sandbox": {"mode": "read-only"}}))
    assert harness.workspace(sandbox="danger-full-access") is None
    with pytest.raises(ConfigError, match="True is not a sandbox mode"):
        harness.workspace(sandbox=True)
