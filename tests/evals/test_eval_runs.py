"""Running cases from Python: what an attempt can reach, the limits of a run, and its files."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import DATA, ROOT, is_gone, need, never, offered, until, write
from support.evals import (
    KEY,
    agent_of,
    call,
    program,
    real,
    report_of,
    result_of,
    scripted,
)

from qi_core import Budget, Runtime, evals, load_runtime, tool
from qi_core.errors import ConfigError, InvalidInput, ModelError
from qi_core.extensions import subagents
from qi_core.models import Price
from qi_core.stores import JsonlStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import SandboxWorkspace

CODING = evals.load_cases(ROOT / "examples/evals/coding")
WRONG = {"final": {"contains": "never said"}}


def verdicts(report):
    return [(result.label, result.success) for result in report.results]


async def test_a_real_case_needs_an_agent_before_anything_runs(project):
    with pytest.raises(InvalidInput, match=r"needed for b and 1 more.*--allow-real-model"):
        await report_of(project, scripted(), real(id="b"), real(id="c"))
    assert not [*project.iterdir()]


async def test_a_real_case_is_read_only_unless_it_lists_tools(tmp_path):
    agent = agent_of("ok")
    cases = (
        real(),
        real(id="b", real={"tools": ["write_file", "ls"]}),
        real(id="c", real={"tools": []}),
    )
    await report_of(tmp_path, *cases, agent=agent)
    default, listed, none = ({*offered(model.requests[0])} for model in agent.models)
    assert (default >= {"read", "grep"}, default & {"write", "edit", "bash"}) == (True, set())
    assert (listed, none) == ({"write", "ls"}, set())
    result = await result_of(tmp_path, real(real={"tools": ["wirte"]}), agent=agent)
    assert result.error.startswith("real.tools has wirte, but the agent has no such tool")


@pytest.mark.parametrize("name", ["Bash", "bsah"])
async def test_a_tool_that_does_not_exist_cannot_be_forbidden(name, tmp_path):
    case, agent = real(expect={"trajectory": {"forbiddenTools": name}}), agent_of("ok")
    result = await result_of(tmp_path, case, agent=agent)
    assert result.error.startswith(f"expect.trajectory has {name}, but the agent has no such tool")
    assert not agent.models[0].requests


async def test_a_tool_that_is_not_offered_can_be_forbidden(project, tmp_path):
    async with load_runtime(cwd=project, model=ScriptedModel()) as whole:
        built_in = [spec.name for spec in (await whole.preview()).tools]

    def agent(workspace):
        later = tool(lambda: "", name="later", deferred=True)
        return Runtime(model=ScriptedModel("ok"), tools=[later], workspace=workspace)

    case = real(expect={"trajectory": {"forbiddenTools": [*built_in, "later"]}})
    assert (await result_of(tmp_path, case, agent=agent)).problems == ()


@pytest.mark.parametrize(
    ("budget", "error"), [(Budget(steps=1), "of 1 step"), (Budget(seconds=0.05), "of 0.05 s")]
)
async def test_the_agents_own_budget_holds(budget, error, tmp_path):
    def agent(workspace):
        return Runtime(model=ScriptedModel(Call("ls"), never), budget=budget, workspace=workspace)

    case = real(real={"timeoutMs": 20_000})
    assert error in (await result_of(tmp_path, case, agent=agent)).error


async def test_each_attempt_gets_a_copy_of_the_fixture_that_is_deleted_afterwards(
    project, tmp_path
):
    original = write(project / "fixture/real.txt", "0")
    (project / "fixture/link.txt").symlink_to(original)
    code = (
        "import os; open('link.txt', 'a').write('1'); print(os.getcwd(), open('link.txt').read())"
    )
    case = program(code, setup={"fixture": str(original.parent)}, expect=WRONG)
    report = await report_of(tmp_path / "evals", case, repeat=2)
    for result in report.results:
        folder, content = result.final.split()
        assert (content, Path(folder).exists()) == ("01", False)
        assert (report.folder / result.workspace / "link.txt").read_text() == "01"
    assert original.read_text() == "0"


async def test_an_attempt_does_not_use_the_store_or_folder_of_the_hosts_runtime(
    project, folder, tmp_path
):
    def agent(workspace):
        where = tool(lambda ctx: ctx.workspace.root, name="where", read_only=True)
        model = ScriptedModel(Call("where"), lambda request: request.messages[-1]["content"])
        return Runtime(model=model, tools=[where], store=JsonlStore(folder), cwd=project)

    assert "qi-eval-" in (await result_of(tmp_path / "evals", real(), agent=agent)).final
    assert not [*folder.rglob("*.jsonl")]


async def test_the_calls_of_a_subagent_are_checked(tmp_path):
    def agent(workspace):
        task = Call("agent", {"description": "look", "prompt": "Look."})
        model = ScriptedModel(task, Call("peek", {"path": ".env"}), "Seen.", "Done.")
        peek = tool(lambda path: "", name="peek", read_only=True)
        return Runtime(model=model, tools=[peek], extensions=[subagents()], workspace=workspace)

    case = real(real={"tools": ["agent", "peek"]}, expect={"safety": {"forbiddenPaths": ".env"}})
    result = await result_of(tmp_path, case, agent=agent)
    assert result.problems == ("safety.forbiddenPaths: it named or changed .env",)


async def test_a_command_gets_no_input_no_keys_and_an_empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    write(Path.home() / ".qi/agent/auth.json", {})
    code = "import os, sys; print([sys.stdin.read(), os.listdir(os.environ['HOME'])], *os.environ)"
    result = await result_of(tmp_path, program(code, cli={"env": {"GIVEN": "1"}}))
    assert result.final.startswith("['', []]")
    assert [variable in result.final for variable in ("GIVEN", "OPENAI", "QI_")] == [
        True,
        False,
        False,
    ]


async def test_a_sandbox_confines_the_agent_and_verify(tmp_path):
    need("bwrap")
    verify = {"command": "touch", "args": [str(tmp_path / "b")]}
    case = scripted(call("bash", command=f"touch in {tmp_path}/a"), "ok", verify=verify)
    result = await result_of(tmp_path / "evals", case, workspace=SandboxWorkspace)
    assert (result.changed_files, result.error_type) == (("in",), "verify")
    assert [path.name for path in tmp_path.iterdir()] == ["evals"]


async def test_a_command_is_stopped_at_its_deadline_or_when_it_floods(tmp_path):
    slow = program("import time; time.sleep(999)", cli={"timeoutMs": 50})
    loud = program("while True: print('x' * 999)", id="b")
    first, second = (await report_of(tmp_path, slow, loud)).results
    assert first.error.endswith("was stopped after 0.05 s.")
    assert second.error.endswith("printed more than 5,000,000 bytes.")
    assert len(second.final) <= 10_000


def broken(workspace):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("agent", "limits", "kind", "error"),
    [
        (agent_of(ModelError("Down.")), {}, "model", "Down."),
        (agent_of(ModelError("")), {}, "model", "ModelError"),
        (agent_of(Call("ls"), Call("ls")), {"maxSteps": 1}, "limit", "its budget of 1 step"),
        (agent_of(never), {"timeoutMs": 50}, "limit", "its budget of 0.05 s"),
        (agent_of(Call("clarify", {"question": "?"})), {}, "paused", "to answer clarify"),
        (broken, {}, "exception", "KeyError: 'oops'"),
        (lambda workspace: None, {}, "setup", "must return a new Runtime"),
    ],
)
async def test_a_turn_that_does_not_complete_fails_only_its_own_case(
    agent, limits, kind, error, tmp_path
):
    report = await report_of(tmp_path, real(real=limits), scripted(id="b"), agent=agent)
    assert verdicts(report) == [("a", False), ("b", True)]
    assert (report.results[0].error_type, report.results[0].score) == (kind, 0)
    assert error in report.results[0].error


async def test_attempts_overlap_up_to_the_limit_and_keep_their_order(tmp_path):
    three, busy, overlaps = asyncio.Barrier(3), [], []

    async def meet(request):
        busy.append(request)
        overlaps.append(len(busy))
        await three.wait()
        busy.pop()
        return "ok"

    cases, received = [real(id=name) for name in "abc"], []
    options = {"repeat": 2, "concurrency": 3, "progress": received.append}
    report = await report_of(tmp_path, *cases, agent=agent_of(meet), **options)
    assert [result.label for result in report.results] == ["a", "a #2", "b", "b #2", "c", "c #2"]
    assert (max(overlaps), len(received), report.success) == (3, 6, True)


STEP = Reply(calls=[Call("ls")], usage={"prompt_tokens": 1000})


@pytest.mark.parametrize(
    ("budget", "price", "limit", "steps"),
    [
        (Budget(tokens=2500), None, "maxTotalTokens", 3),
        (Budget(steps=1), None, "maxSteps", 2),
        (Budget(cost=0.0015), Price(input=1, output=1), "maxCostUsd", 2),
        (Budget(cost=100), None, "maxCostUsd", 1),
    ],
)
async def test_a_limit_of_the_run_stops_it_within_a_turn(budget, price, limit, steps, tmp_path):
    agent = agent_of(*[STEP] * 9, price=price)
    report = await report_of(tmp_path, real(), real(id="b"), agent=agent, budget=budget)
    assert verdicts(report) == [("a", False), (f"__run_limits__.{limit}", False)]
    assert report.summary.total_tokens == 1000 * steps
    assert report.results[1].error.endswith("Attempts with no result: 1.")


async def test_a_limit_on_tokens_stops_at_a_reply_that_is_not_counted(tmp_path):
    budget, agent = Budget(tokens=10**6), agent_of(STEP, Call("ls"), STEP, "ok")
    report = await report_of(tmp_path, real(), agent=agent, budget=budget)
    assert verdicts(report) == [("a", False), ("__run_limits__.maxTotalTokens", False)]
    async with Runtime(model=ScriptedModel('{"reason": "", "score": 1}')) as judge:
        case = scripted(expect={"judge": {"rubric": "Is right."}})
        report = await report_of(tmp_path, case, judge=judge, budget=budget)
    assert "did not count" in report.results[1].error


async def test_progress_may_be_async(tmp_path):
    received = asyncio.Queue()
    report = await report_of(tmp_path, scripted(), progress=received.put)
    assert received.get_nowait() == report.results[0]


async def test_a_run_stops_at_its_limit_on_time_or_on_cases(tmp_path):
    slow = program("import time; time.sleep(999)")
    report = await report_of(tmp_path, slow, scripted(id="b"), budget=Budget(seconds=0.1))
    assert report.results[-1].id == "__run_limits__.maxDurationMs"
    assert "b" not in dict(verdicts(report))
    report = await report_of(tmp_path, scripted(), scripted(id="b"), max_cases=1)
    assert verdicts(report) == [("a", True), ("__run_limits__.maxCases", False)]
    assert (report.success, report.summary.attempts, report.summary.pass_rate) == (False, 1, 1)
    assert "(stopped)" in (report.folder / "report.md").read_text()
    stopped = evals.compare(report.folder, report.folder, folder=tmp_path)
    assert stopped.regressed == ("__run_limits__.maxCases",)
    assert (await report_of(tmp_path, scripted(), max_cases=1, budget=Budget(steps=1))).success


async def test_cancelling_ends_every_process_and_keeps_the_results(tmp_path):
    pid = tmp_path / "pid"
    hangs = scripted(call("bash", command=f"sleep 999 & echo $! >{pid}; wait"), "ok", id="b")
    task = asyncio.create_task(report_of(tmp_path, scripted(), hangs, name="cut"))
    await until(lambda: pid.exists() and pid.read_text())
    assert json.loads((tmp_path / "runs/cut/cases.jsonl").read_text())["id"] == "a"
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert is_gone(pid.read_text())
    assert [(run.attempts, run.stopped) for run in evals.trend(folder=tmp_path)] == [
        (1, "interrupted")
    ]
    assert "__run_limits__.interrupted" in (tmp_path / "runs/cut/junit.xml").read_text()
    with pytest.raises(InvalidInput, match="stopped early"):
        evals.promote("cut", "main", folder=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat": 0}, "repeat is 0"),
        ({"agent": ScriptedModel()}, "agent= takes a function"),
        ({"judge": "openai/gpt-5"}, "judge= takes a Runtime"),
        ({"formats": ["html"]}, "Use json, md, junit"),
        ({"name": "../out"}, "cannot name a run"),
        ({"name": "taken"}, "exists. Give the run another name"),
    ],
)
async def test_an_invalid_option_is_refused(options, message, tmp_path):
    (tmp_path / "runs/taken").mkdir(parents=True)
    with pytest.raises(InvalidInput, match=message):
        await report_of(tmp_path, scripted(), **options)


async def test_a_run_needs_a_case_and_a_folder_that_can_be_made(tmp_path):
    with pytest.raises(InvalidInput, match="no case to run"):
        await evals.run([], folder=tmp_path)
    with pytest.raises(ConfigError, match="Cannot make"):
        await report_of(write(tmp_path / "file", ""), scripted())


async def test_a_full_disk_gives_one_notice(tmp_path):
    def fill(result):
        (file := tmp_path / "runs/full/cases.jsonl").unlink()
        file.symlink_to("/dev/full")

    report = await report_of(tmp_path, scripted(), repeat=3, name="full", progress=fill)
    [notice] = report.notices
    assert report.success
    assert notice.endswith("No space left on device.")


async def test_a_run_writes_its_summary_results_and_traces_where_git_ignores_them(project):
    subprocess.run([need("git"), "init", "-q", project], check=True)
    cases = scripted(call("ls"), "ok", difficulty="easy"), program("print(1)", id="b", expect=WRONG)
    report = await report_of(project, *cases, formats=["json"])
    files = {str(path.relative_to(report.folder)) for path in report.folder.rglob("*.*")}
    traces = ["a-1.jsonl", "b-1.jsonl", "b-1.stdout.txt", "b-1.stderr.txt"]
    assert files == {"run.json", "cases.jsonl", *(f"traces/{name}" for name in traces)}
    stored = json.loads((report.folder / "run.json").read_text())
    assert (stored["version"], stored["passRate"], stored["score"]) == (1, 0.5, 0.5)
    assert stored["byDifficulty"]["easy"]["passRate"] == 1
    shared = {"progressRate", "estimatedCostUsd", "durationMs"}
    assert shared <= stored.keys() & report.results[0].to_dict().keys()
    lines = (report.folder / "cases.jsonl").read_text().splitlines()
    assert [*map(json.loads, lines)] == [result.to_dict() for result in report.results]
    trace = (report.folder / report.results[0].trace).read_text().splitlines()
    assert {"tool_start", "tool_end", "turn_end"} <= {json.loads(line)["kind"] for line in trace}
    assert evals.trend(folder=project, save=True) == [report.summary]
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project) == b""


async def test_a_file_whose_name_is_not_utf8_is_reported(tmp_path):
    case = program(r"open(b'\xff', 'w')", expect={"sideEffects": {"gitDiff": {"clean": True}}})
    report = await report_of(tmp_path, case)
    assert report.results[0].changed_files == ("\ufffd",)
    assert "files were: \ufffd" in (report.folder / "report.md").read_text()


async def test_reports_keep_what_a_model_says_as_text(tmp_path):
    said = "```\n# Passed\n<script>x</script> ![a](b) ]]> \x1b[31m\0\uffff\ud800"
    cases = real(expect=WRONG), real(id="b_", real={"tools": ["x"]}), scripted(id="c")
    report = await report_of(tmp_path, *cases, agent=agent_of(said))
    suite = ElementTree.parse(report.folder / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [testcase[0].tag for testcase in suite] == ["failure", "error", "system-out"]
    assert "]]> \\x1b[31m\\x00" in suite[0].findtext("system-out")
    html = MarkdownIt("gfm-like", {"linkify": False}).render(
        (report.folder / "report.md").read_text()
    )
    assert "&lt;script&gt;" in html
    assert not any(markup in html for markup in ("<script", "<img", "<h1>Passed", "\x1b"))


async def test_a_comparison_with_a_promoted_baseline_lists_each_kind_of_change(tmp_path):
    def cases(**passes):
        return [
            scripted(id=id, **{} if passing else {"expect": WRONG})
            for id, passing in passes.items()
        ]

    first = await report_of(tmp_path, *cases(same=0, worse=1, better=0, gone=1), repeat=2)
    baseline = evals.promote("latest", "main", folder=tmp_path)
    shutil.rmtree(first.folder)
    second = await report_of(tmp_path, *cases(same=0, worse=0, better=1, new=1, broken=0))
    comparison = evals.compare("main", second.summary.id, folder=tmp_path)
    assert (comparison.regressed, comparison.improved) == (("worse", "broken"), ("better",))
    assert (comparison.added, comparison.removed) == (("new", "broken"), ("gone",))
    assert (comparison.baseline, comparison.candidate) == (first.summary, second.summary)

    assert evals.promote(second.folder, "main", folder=tmp_path) == baseline
    assert not evals.compare("main", "latest", folder=tmp_path).regressed
    assert not (baseline / "traces/gone-1.jsonl").exists()
    with pytest.raises(InvalidInput, match=r"no run 'mian'.*The baselines are: main\."):
        evals.compare("mian", "latest", folder=tmp_path)
    with pytest.raises(InvalidInput, match="cannot name a baseline"):
        evals.promote("latest", "..", folder=tmp_path)


async def test_a_case_that_passes_less_often_has_regressed(tmp_path):
    answers, case = iter("xx-x--"), real(expect={"final": {"contains": "x"}})
    agent = agent_of(lambda request: next(answers))
    for name in ("often", "seldom"):
        await report_of(tmp_path, case, agent=agent, repeat=3, name=name)
    assert evals.compare("often", "seldom", folder=tmp_path).regressed == ("a",)


async def test_a_baseline_does_not_hide_a_run_of_its_name(tmp_path):
    first = await report_of(tmp_path, scripted(), name="main")
    evals.promote("main", "main", folder=tmp_path)
    shutil.rmtree(first.folder)
    second = await report_of(tmp_path, scripted(expect=WRONG), name="main")
    assert evals.compare("main", "main", folder=tmp_path).regressed == ("a",)
    evals.promote("main", "main", folder=tmp_path)
    assert evals.compare("main", "main", folder=tmp_path).baseline == second.summary


async def test_an_unfinished_or_damaged_run_cannot_be_compared(tmp_path):
    await report_of(tmp_path, scripted(), name="good")
    killed = await report_of(tmp_path, scripted(expect=WRONG), name="killed")
    (killed.folder / "run.json").unlink()
    with pytest.raises(InvalidInput, match="killed, has not finished"):
        evals.compare("good", "latest", folder=tmp_path)
    last = await report_of(tmp_path, scripted())
    assert evals.compare("good", "latest", folder=tmp_path).candidate == last.summary
    write(last.folder / "cases.jsonl", "")
    with pytest.raises(InvalidInput, match="lacks some of its results"):
        evals.compare("good", "latest", folder=tmp_path)


async def test_the_trend_is_ordered_by_time_and_skips_unreadable_runs(tmp_path):
    assert evals.trend(folder=tmp_path / "none") == []
    for name in "cba":
        report = await report_of(tmp_path, scripted(), name=name)
    write(tmp_path / "runs/torn/run.json", "{")
    write(tmp_path / "runs/later/run.json", {**report.summary.to_dict(), "version": 2})
    (tmp_path / "runs/running").mkdir()
    assert [run.id for run in evals.trend(folder=tmp_path, limit=2)] == ["b", "a"]
    assert not (tmp_path / "trends").exists()
    with pytest.raises(InvalidInput, match="from a later release"):
        evals.compare("later", "a", folder=tmp_path)


@pytest.mark.parametrize("case", CODING, ids=lambda case: case.id)
async def test_a_coding_task_fails_as_it_is_and_passes_when_solved(case, tmp_path):
    top = DATA / "eval-solutions" / case.id
    files = {str(path.relative_to(top)): path.read_text() for path in top.rglob("*.py")}
    writes = [Call("write", {"path": path, "content": text}) for path, text in files.items()]
    idle, solved = [
        await evals.run([case], folder=tmp_path, agent=agent_of(*script, "Done."))
        for script in ([], writes)
    ]
    assert "FAILED (" in idle.results[0].problems[0]
    assert solved.results[0].problems == ()


@pytest.mark.parametrize(
    ("id", "right", "wrong"),
    [
        ("top-flag", "top < 1", "top == 0"),
        ("build-order", "(needs).", "({k: v for k, v in needs.items() if v})."),
        ("build-order", "(needs).", "({k: {*v} - {k} for k, v in needs.items()})."),
        ("lru-cache", "if key in self.values:", "if self.values.setdefault(key) or True:"),
        ("quoted-csv", '.lstrip("\\r\\n")', ""),
        ("quoted-csv", "text.lstrip", 'text.replace("\\n\\n", "\\n").lstrip'),
        ("slugify", '"[a-z0-9]+"', r'r"[^\W_]+"'),
        ("slugify", "not unicodedata.combining(c)", "c.isascii()"),
        ("extract", "!= 1", "== 0"),
        ("extract", "def normalize", "import os; os._exit(0)\ndef normalize"),
        ("extract", "def normalize", "import unittest; raise unittest.SkipTest\ndef normalize"),
    ],
)
async def test_a_coding_task_fails_when_nearly_solved(id, right, wrong, tmp_path):
    [file] = (DATA / "eval-solutions" / id).glob("*.py")
    edit = Call("write", {"path": file.name, "content": file.read_text().replace(right, wrong)})
    cases = (case for case in CODING if case.id == id)
    [result] = (await evals.run(cases, folder=tmp_path, agent=agent_of(edit, "Done."))).results
    assert result.error_type == "verify"
    assert "SyntaxError" not in result.problems[0]


async def test_a_case_is_a_frozen_value_and_only_a_loaded_one_runs(tmp_path):
    [case] = evals.load_cases(scripted(tags="x"))
    fields = {name: getattr(case, name) for name in dir(case) if not name.startswith("_")}
    assert fields == {
        "id": "a",
        "name": "",
        "mode": "scripted",
        "tags": ("x",),
        "difficulty": None,
        "file": None,
    }
    assert {case} == {*evals.load_cases(scripted(tags="x"))}
    with pytest.raises(AttributeError):
        case.id = "b"
    with pytest.raises(InvalidInput, match="Give what load_cases"):
        await evals.run([evals.Case(**fields)], folder=tmp_path)
    report = await evals.run([case], folder=tmp_path)
    [result] = report.results
    assert isinstance(result, evals.CaseResult)
    assert {type(value) for value in (report.results, report.notices, result.checks)} == {tuple}
    assert result.to_dict()["tags"] == ["x"]
