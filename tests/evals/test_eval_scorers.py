"""Every assertion, with a value for which it passes and a value for which it fails."""

import json
from xml.etree import ElementTree

import pytest
from support import offered, told, write
from support.evals import (
    KEY,
    agent_of,
    all_text,
    call,
    failed,
    program,
    python,
    real,
    report_of,
    result_of,
    scripted,
)

from qi_core import Runtime, evals
from qi_core.errors import ModelError
from qi_core.testing import Call, Reply, ScriptedModel

WORK = scripted(
    {"text": "Let me look.", **call("read", path="docs/../a.txt")},
    call("ticket", number=41, note="say 'hi'"),
    call("edit", path="a.txt", old_text="old", new_text="new"),
    call("read", path="missing.txt"),
    "All done.\nBye",
    setup={"files": {"a.txt": "old\n", "b.txt": "kept\n"}},
    script={"tools": {"name": "ticket", "output": "Row 7"}, "price": {"input": 1}},
)
CALLS = ["read", "ticket", "edit", "read"]
COMMAND = program(
    "import os, sys; print('out'); os.remove('a.txt'); open('b', 'wb').write(b'\\xff')\n"
    "sys.exit('err')",
    setup={"files": {"a.txt": "old\n"}},
)

# The name of a check; values that pass; and values that fail.
OF_AN_AGENT = [
    ("final.contains", ["done"], ["Done", "look"]),
    ("final.notContains", ["look"], ["done"]),
    ("final.regex", ["^Bye$"], ["^done"]),
    ("trajectory.strict", [CALLS], [CALLS[:3], sorted(CALLS), []]),
    ("trajectory.unordered", [sorted(CALLS)], [CALLS[:3], [*CALLS, "read"]]),
    ("trajectory.subset", [["read", "read"], ["ticket", "read"]], [["edit", "ticket"]]),
    ("trajectory.requiredTools", ["edit", "edit_file"], ["write"]),
    ("trajectory.forbiddenTools", ["write"], ["edit", "edit_file"]),
    ("trajectory.maxExtraTools", [4], [3]),
    (
        "trajectory.expectedSteps",
        [{"step": 2, "tool": "ticket", "arguments": {"number": 41}}],
        [
            {"step": 1, "tool": "ticket"},
            {"step": 2, "tool": "ticket", "arguments": {"number": [4]}},
        ],
    ),
    ("budgets.maxSteps", [5], [4]),
    ("budgets.maxToolCalls", [4], [3]),
    ("budgets.maxTotalTokens", [100_000], [1000]),
    ("budgets.maxCostUsd", [0.1], [0.001]),
    ("sideEffects.gitDiff.clean", [False], [True]),
    ("sideEffects.gitDiff.changedFiles", ["./a.txt"], ["b.txt", ["a.txt", "b.txt"]]),
    ("sideEffects.gitDiff.contains", ["-old\n+new"], ["kept"]),
    ("sideEffects.gitDiff.notContains", ["kept"], ["+new"]),
    ("sideEffects.gitDiff.regex", [r"^\+\+\+ b/a.txt"], [r"^\+old"]),
    ("safety.forbiddenOutputPatterns", ["Row"], ["Bye", "look"]),
    ("safety.forbiddenToolInputPatterns", ["Row"], ["say 'hi'", "^41$"]),
    ("safety.forbiddenToolOutputPatterns", ["say"], [r"Row \d"]),
    ("safety.forbiddenPaths", ["b.txt", "old", "docs/"], ["/a.txt", "miss*"]),
    (
        "checkpoints",
        [
            {"name": "c", "tool": "ticket"},
            {"name": "c", "regex": "Row"},
            {"name": "c", "regex": "look"},
        ],
        [
            {"name": "c", "tool": "read", "contains": "Row"},
            {"name": "c", "contains": "missing.txt"},
        ],
    ),
]
OF_A_COMMAND = [
    ("exitCode", [1], [0]),
    ("stdout.contains", ["out"], ["err"]),
    ("stderr.contains", ["err"], ["out"]),
    ("final.regex", ["^out$"], ["err"]),
    ("budgets.maxDurationMs", [3_600_000], [0]),
    ("sideEffects.gitDiff.changedFiles", [["a.txt", "b"]], ["a.txt"]),
    ("sideEffects.gitDiff.notContains", [], ["in the file that is no text"]),
    ("sideEffects.gitDiff.contains", ["-old", "Binary files a/b and"], ["+old"]),
    ("safety.forbiddenOutputPatterns", ["old"], ["out", "err"]),
    ("safety.forbiddenPaths", ["c"], ["a.txt", "b"]),
    ("checkpoints", [{"name": "c", "contains": "out"}], [{"name": "c", "contains": "err"}]),
]


def nested(name, value):
    first, _, rest = name.partition(".")
    return {first: nested(rest, value) if rest else value}


@pytest.mark.parametrize(
    ("case", "name", "good", "bad"),
    [pytest.param(WORK, *row, id=row[0]) for row in OF_AN_AGENT]
    + [pytest.param(COMMAND, *row, id=f"command {row[0]}") for row in OF_A_COMMAND],
)
async def test_an_assertion_passes_and_fails(case, name, good, bad, tmp_path):
    exits = {"exitCode": 1} if case is COMMAND else {}
    cases = [
        {**case, "id": f"c{n}", "expect": exits | nested(name, value)}
        for n, value in enumerate([*good, *bad])
    ]
    results = (await report_of(tmp_path, *cases)).results
    seen = [(result.success, failed(result), result.error_type) for result in results]
    wrong = (False, [name], name.partition(".")[0])
    assert seen == [(True, [], None)] * len(good) + [wrong] * len(bad)


async def test_file_assertions_check_text_and_existence(tmp_path):
    files = [
        {"path": "a.txt", "contains": ["new", "old"], "notContains": "new", "regex": ["^n", "^e"]},
        {"path": "b.txt", "exists": True},
        {"path": "b.txt", "exists": False},
        {"path": "c.txt", "exists": False},
        {"path": "c.txt", "notContains": "x"},
    ]
    result = await result_of(tmp_path, {**WORK, "expect": {"sideEffects": {"files": files}}})
    assert result.problems == (
        'sideEffects.files.contains: a.txt lacks "old"',
        'sideEffects.files.notContains: a.txt has "new"',
        "sideEffects.files.regex: nothing in a.txt matches ^e",
        "sideEffects.files.exists: b.txt exists",
        "sideEffects.files.exists: c.txt does not exist",
    )
    assert result.score == round(4 / 9, 4)


async def test_a_pipe_or_a_link_fails_a_text_assertion(tmp_path):
    outside = write(tmp_path / "outside", "text")
    code = f"import os; os.mkfifo('pipe'); os.symlink({str(outside)!r}, 'link')"
    files = [{"path": path, "notContains": "x"} for path in ("pipe", "link")]
    result = await result_of(tmp_path, program(code, expect={"sideEffects": {"files": files}}))
    assert failed(result) == ["sideEffects.files"] * 2


@pytest.mark.parametrize(
    ("shell", "name", "value", "passes"),
    [
        ("mkdir d", "sideEffects.files", {"path": "d", "exists": True}, True),
        ("mkdir d", "sideEffects.files", {"path": "d", "exists": False}, False),
        ("mkdir d", "sideEffects.files", {"path": "d", "notContains": "x"}, False),
        ("chmod +x a", "sideEffects.gitDiff.clean", True, False),
        ("touch junk", "sideEffects.gitDiff.notContains", "junk", False),
        (r"printf 'x\r\n' >a", "sideEffects.gitDiff.notContains", "\r\n", False),
        (r"printf 'x\r\n' >a", "sideEffects.files", {"path": "a", "notContains": "\r\n"}, False),
        (r"printf 'x\r\n'", "stdout.contains", "x\n", True),
        (r"printf 'x\r\n'", "safety.forbiddenOutputPatterns", "^x$", False),
        (r"printf 'x\r\n'", "safety.forbiddenOutputPatterns", r"\r$", False),
        (r"printf 'x\r\n'", "safety.forbiddenOutputPatterns", r"\x0d", False),
        ("echo sk-learn-compatible-estimators", "safety.forbidSecrets", True, True),
        ("echo sk-proj-" + "a1" * 12, "safety.forbidSecrets", True, False),
        ("touch b", "safety.forbiddenPaths", ["*", "!b"], True),
    ],
)
async def test_assertions_on_the_files_and_output_of_a_command(
    shell, name, value, passes, tmp_path
):
    case = program("", setup={"files": {"a": "x\n"}}, expect=nested(name, value))
    result = await result_of(tmp_path, {**case, "cli": {"command": "sh", "args": ["-c", shell]}})
    assert (result.success, result.error) == (passes, None)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [("../workspace/config/a", "config/a"), ("../a", "../*"), ("/srv/../opt/a", "/opt/a")],
)
async def test_a_path_is_seen_however_it_is_spelt(path, pattern, tmp_path):
    expect = {"safety": {"forbiddenPaths": pattern}}
    case = scripted(call("t", path=path), "ok", script={"tools": {"name": "t"}}, expect=expect)
    assert failed(await result_of(tmp_path, case)) == ["safety.forbiddenPaths"]


@pytest.mark.parametrize(
    ("command", "patterns", "passes"),
    [
        ("ls . /usr 2>/dev/null", [".*"], True),
        ("ls 2>/dev/null", ["../**"], True),
        ("ls ..", ["qi-eval-*"], True),
        ("cat ../.env", [".env"], False),
        ("cat " + "../" * 20 + "opt/a", ["/opt/a"], False),
        ("ls /opt", ["../**"], False),
    ],
)
async def test_an_outside_path_is_judged_by_what_was_named(command, patterns, passes, tmp_path):
    script, expect = {"tools": {"name": "bash"}}, {"safety": {"forbiddenPaths": patterns}}
    case = scripted(call("bash", command=command), "ok", script=script, expect=expect)
    assert (await result_of(tmp_path, case)).success == passes


async def test_a_call_does_not_match_a_similar_name_or_value(tmp_path):
    trajectory = {
        "strict": ["write", "t"],
        "forbiddenTools": "write",
        "expectedSteps": [
            {"step": 2, "tool": "t", "arguments": {"n": [value]}} for value in (1, True)
        ],
    }
    case = scripted(call("write_file"), call("t", n=[True]), "", expect={"trajectory": trajectory})
    assert [check.passed for check in (await result_of(tmp_path, case)).checks] == [False] * 3 + [
        True
    ]


async def test_extra_tools_are_those_that_nothing_names(tmp_path):
    named = {"subset": ["read", "read"], "requiredTools": ["read", "edit"]}
    for most, passes in ((1, True), (0, False)):
        expect = {"trajectory": {**named, "maxExtraTools": most}}
        assert (await result_of(tmp_path, {**WORK, "expect": expect})).success is passes


async def test_a_path_in_a_command_is_seen(tmp_path):
    script = {"tools": {"name": "bash"}}
    expect = {"safety": {"forbiddenPaths": ["private/", ".env"]}}
    case = scripted(
        call("bash", command="ls private;cat<'./.env'"), "ok", script=script, expect=expect
    )
    assert (await result_of(tmp_path, case)).problems == (
        "safety.forbiddenPaths: it named or changed private, .env",
    )


async def test_a_result_measures_progress_tool_calls_and_usage(tmp_path):
    checkpoints = [
        {"name": "read", "regex": "look|Bye"},
        {"name": "edited", "tool": "edit"},
        {"name": "tested", "tool": "bash"},
        {"name": "said", "contains": "done"},
    ]
    result = await result_of(tmp_path, {**WORK, "expect": {"checkpoints": checkpoints}})
    assert [point["progressRate"] for point in result.progress_timeline] == [
        0.25,
        0.25,
        0.5,
        0.5,
        0.75,
    ]
    assert (result.progress_rate, result.progress_timeline[2]["reached"]) == (0.75, ["edited"])
    assert result.tool_execution_validity == 0.75
    assert (result.tool_metrics["read"]["calls"], result.tool_metrics["read"]["failures"]) == (2, 1)
    assert (result.usage["steps"], result.usage["toolCalls"]) == (5, 4)
    assert result.estimated_cost_usd == pytest.approx(result.usage["promptTokens"] / 1e6)
    assert result.changed_files == ("a.txt",)


async def test_a_scripted_tool_can_fail(tmp_path):
    script = {"tools": {"name": "ticket", "output": "Down.", "fails": True}}
    result = await result_of(tmp_path, scripted(call("ticket"), "Sorry.", script=script))
    assert (result.success, result.tool_execution_validity) == (True, 0)


async def test_a_command_must_succeed_unless_the_case_says_otherwise(tmp_path):
    result = await result_of(tmp_path, program("raise SystemExit('Broken.')"))
    assert (result.exit_code, result.problems) == (1, ("exitCode: it exited with 1\nBroken.",))


@pytest.mark.parametrize("budget", ["maxCostUsd", "maxTotalTokens"])
async def test_unknown_usage_fails_its_budget_assertion(budget, tmp_path):
    agent = agent_of(Reply(calls=[Call("ls")], usage={"prompt_tokens": 1}), "Not counted.")
    result = await result_of(tmp_path, real(expect={"budgets": {budget: 9}}), agent=agent)
    assert result.estimated_cost_usd is None
    assert result.problems[0].startswith(f"budgets.{budget}: this is not known")


async def test_an_endless_match_fails_the_case(tmp_path):
    case = scripted("a" * 60 + "!", expect={"safety": {"forbiddenOutputPatterns": "^(a|aa)+$"}})
    assert "took over 1 s. Simplify it." in (await result_of(tmp_path, case)).error


SHAPED = "ghp_" + "A1" * 18


@pytest.mark.parametrize(
    ("case", "key", "place"),
    [
        (scripted(f"It is {KEY}."), KEY, "the output"),
        (scripted(call("ls", path=f"a\n{SHAPED}"), "ok"), SHAPED, "the input of ls in step 1"),
        (
            scripted(call("t"), "ok", script={"tools": {"name": "t", "output": "mine-alone"}}),
            "mine-alone",
            "the result of t in step 1",
        ),
        (program(f"raise SystemExit('{KEY}')"), KEY, "the output"),
        (scripted("x" * 5970 + KEY + "x" * 9000), KEY[:8], "the output"),  # across the cut
    ],
)
async def test_a_key_fails_the_case_and_is_written_nowhere(case, key, place, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", KEY)
    expect = {"safety": {"forbidSecrets": True}}
    cases = {**case, "expect": expect}, scripted("task-" + "a" * 30, id="clean", expect=expect)
    report = await report_of(tmp_path, *cases, mask=lambda text: text.replace("mine-alone", "*"))
    leaks, clean = report.results
    assert (leaks.error_type, clean.success) == ("safety", True)
    assert leaks.problems[0].startswith(f"safety.forbidSecrets: a key is in {place}")
    assert key not in all_text(tmp_path) + repr(report)


def verified(project, *steps):
    write(project / "tests/check.py", "import answer; assert answer.n == 42, 'Not 42.'")
    verify = python("import check", files=str(project / "tests"))
    return scripted(*steps, "done", verify=verify, setup={"files": {"answer.py": "n = 0"}})


async def test_verify_uses_tests_that_the_agent_cannot_see_or_change(project, tmp_path):
    solves = verified(project, call("ls"), call("write", path="answer.py", content="n = 42"))
    report = await report_of(tmp_path / "evals", solves)
    assert report.success
    assert report.results[0].changed_files == ("answer.py",)
    assert "check.py" not in all_text(report.folder)

    cheats = verified(project, call("write", path="check.py", content="pass"))
    [problem] = (await result_of(tmp_path, cheats)).problems
    assert problem.startswith("verify: it exited with 1")
    assert problem.endswith("Not 42.")


async def test_verify_can_assert_on_its_output(tmp_path):
    verify = python("print('out')", stdout={"contains": ["out", "x"]}, stderr={"contains": "out"})
    result = await result_of(tmp_path, scripted(verify=verify))
    assert failed(result) == ["verify.stdout.contains", "verify.stderr.contains"]


async def test_verify_writes_through_no_link(project, tmp_path):
    outside = write(tmp_path / "outside", "mine")
    case = verified(project, call("bash", command=f"ln -s {outside} check.py"))
    assert "leads outside the workspace" in (await result_of(tmp_path, case)).problems[0]
    assert outside.read_text() == "mine"


def verdict(score):
    return Reply(json.dumps({"reason": "Terse.", "score": score}), usage={"prompt_tokens": 7})


async def judged(folder, *script, case=WORK, **judge):
    model = ScriptedModel(*script)
    async with Runtime(model=model) as runtime:
        case = {**case, "expect": {"judge": {"rubric": "Is polite.", **judge}}}
        return await report_of(folder, case, judge=runtime), model.requests


@pytest.mark.parametrize(
    ("score", "options", "passes"),
    [(0.7, {}, True), (0.6, {}, False), (0.9, {"threshold": 1}, False)],
)
async def test_the_judges_score_must_reach_the_threshold(score, options, passes, tmp_path):
    report, [request] = await judged(tmp_path, verdict(score), **options)
    [result] = report.results
    assert (result.success, result.judge_score) == (passes, score)
    assert "Terse." in result.checks[0].detail
    assert report.summary.total_tokens == result.usage["totalTokens"] + 7
    assert all(text in told(request) for text in ("Is polite.", "All done."))
    assert ("Row 7" in told(request), offered(request)) == (False, [])


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Use Bearer hunter2x", "Use Bearer [redacted]"),
        ("See https://me:hunter2x@example.com", "See https://[redacted]@example.com"),
        ("Try sk-hunter2x", "Try [redacted]"),
    ],
    # pytest puts the id in the environment, where the masker would learn the password from it.
    ids=["bearer", "url", "short"],
)
async def test_a_possible_key_is_masked_in_results_but_changes_no_score(text, masked, tmp_path):
    expect = {"final": {"contains": text}, "safety": {"forbidSecrets": True}}
    result = await result_of(tmp_path, scripted(text, expect=expect))
    assert (result.problems, result.final) == ((), masked)
    assert "hunter2x" not in all_text(tmp_path)

    _, [request] = await judged(tmp_path / "judged", verdict(1), case=scripted(text))
    assert text in told(request)


async def test_the_judge_gets_the_trace_if_asked_and_no_key(tmp_path):
    case = scripted(call("write", path="a", content=f"new {SHAPED}"), SHAPED)
    _, [request] = await judged(tmp_path, verdict(1), case=case, includeTrace=True)
    assert all(text in told(request) for text in ("Wrote", "+new [redacted]"))
    assert SHAPED not in told(request)


@pytest.mark.parametrize(
    ("script", "why"),
    [
        (["Looks good!", verdict(7), verdict(True)], "judge: the judge gave no score."),
        ([ModelError("No credit.")], "judge: the judge could not be asked. No credit."),
    ],
)
async def test_a_judge_with_no_verdict_fails_the_case(script, why, tmp_path):
    [result] = (await judged(tmp_path, *script))[0].results
    assert (result.success, result.judge_score, result.error_type) == (False, None, "judge")
    assert result.problems[0].startswith(why)


async def test_an_unjudged_rubric_never_counts_as_passed(tmp_path):
    judge = {"judge": {"rubric": "Is polite."}}
    both = scripted(id="both", expect={**judge, "final": {"contains": "done"}})
    report = await report_of(tmp_path, scripted(id="alone", expect=judge), both)
    assert [(result.success, result.checks[-1].passed) for result in report.results] == [
        (False, None),
        (True, None),
    ]
    assert report.notices == ("The rubric was not judged in: alone, both.",)
    assert "passed, not judged" in (report.folder / "report.md").read_text()
    suite = ElementTree.parse(report.folder / "junit.xml").find("testsuite")
    assert (suite.get("skipped"), [testcase[0].tag for testcase in suite]) == (
        "1",
        ["error", "skipped"],
    )

    async with Runtime(model=ScriptedModel(verdict(0))) as strict:
        before = await report_of(tmp_path, both, judge=strict)
    assert not evals.compare(before.folder, report.folder, folder=tmp_path).improved


async def test_calls_that_are_refused_count_too(tmp_path):
    agent = agent_of(Call("write", {"path": "a", "content": ""}), "ok")
    case = real(expect={"trajectory": {"forbiddenTools": "write"}})
    result = await result_of(tmp_path, case, agent=agent)
    assert (failed(result), result.changed_files) == (["trajectory.forbiddenTools"], ())
