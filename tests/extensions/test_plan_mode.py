"""Nothing changes until the user approves a plan."""

import json
from functools import partial

import pytest
from support import never, offered, results, told
from support.provider import calls, says
from support.restarting_host import FailingStore, Host

from qi_core import hookimpl
from qi_core.errors import ConfigError, InvalidInput, StoreError
from qi_core.extensions import coding, plan_mode, tasks
from qi_core.testing import Call, Reply

PLAN = "1. Write a.txt."
WRITE = Call("write", {"path": "a.txt", "content": "a"})
SUBMIT = Call("exit_plan_mode", {"plan": PLAN})


@pytest.fixture
def host(project):
    return Host(project, coding, tasks, plan_mode)


async def submit(host):
    await host.command("/mode plan")
    assert (await host.run("Add a file.", SUBMIT)).result.status == "paused"
    return host


async def test_tools_that_change_things_are_neither_offered_nor_run(host, project):
    assert {"write", "enter_plan_mode"} < {*offered((await host.run("hi")).requests[0])}
    assert (await host.command("/mode toggle")).data == "plan"
    turn = await host.run("go", WRITE, Call("bash", {"command": "touch b"}), "ok")
    names = {*offered(turn.requests[0])}
    assert {"read", "grep", "bash", "task_create", "plan_write", "exit_plan_mode"} < names
    assert names.isdisjoint({"write", "edit", "job_kill", "enter_plan_mode"})
    assert all("plan mode is on" in result for result in results(turn.result.session))
    assert ("Plan mode" in told(turn.requests[0]), [*project.iterdir()]) == (True, [])


async def test_write_in_the_reply_that_enters_the_mode_is_refused(host, project):
    turn = await host.run("go", Reply(calls=[Call("enter_plan_mode"), WRITE]), "ok")
    assert "no plan is approved" in results(turn.result.session)[1]
    assert [*project.iterdir()] == []


async def test_write_in_the_reply_that_submits_waits_and_a_revision_denies_it(host, project):
    await host.command("/mode plan")
    await host.run("go", Reply(calls=[SUBMIT, WRITE]))
    await host.run("Use b.txt instead.")
    assert [*project.iterdir()] == []


async def test_tool_that_a_later_plugin_offers_is_refused(project):
    class Generous:
        @hookimpl(trylast=True)
        def qi_offer_tools(self):
            return coding().qi_tools()

    host = Host(project, coding, plan_mode, Generous)
    await host.command("/mode plan")
    await host.run("go", WRITE, "ok")
    assert [*project.iterdir()] == []


async def test_pause_survives_a_restart_and_a_fork(project, store):
    host = Host(project, coding, plan_mode, store=store)
    await host.command("/mode plan")
    await host.run("go", Call("plan_write", {"content": PLAN}), Call("exit_plan_mode"))
    host = await host.fork()
    assert [call.arguments for call in (await host.session()).pending] == [{"plan": PLAN}]
    assert (await host.command("/plan")).data == {"plan": PLAN, "waiting": True}
    assert (await host.run(None)).result.status == "paused"
    assert (await host.command("/approve-plan")).resume
    assert (await host.run(None, WRITE, "Done.")).result.status == "completed"
    assert ((project / "a.txt").exists(), (await host.command("/mode")).data) == (True, "normal")


async def test_no_plan_cannot_be_submitted_or_approved(host):
    await host.command("/mode plan")
    assert "there is no plan" in await host.call("exit_plan_mode")
    with pytest.raises(InvalidInput, match="No plan is open"):
        await host.command("/approve-plan")


async def test_plan_that_is_over_cannot_be_approved_again(host):
    await (await submit(host)).run("cancel")
    await host.command("/mode plan")
    with pytest.raises(InvalidInput, match="No plan is open"):
        await host.command("/approve-plan")


async def test_saved_plan_can_be_approved_before_it_is_submitted(host, project):
    await host.command("/mode plan")
    await host.call("plan_write", content=PLAN)
    turn = await host.run((await host.command("/approve-plan")).prompt, WRITE, "ok")
    assert (project / "a.txt").exists()
    assert "approved the plan" in told(turn.requests[0])


@pytest.mark.parametrize(
    "reply",
    [
        *("yes", "OK, go ahead!", "Looks good to me, thanks.", "LGTM", "confirm"),
        *(
            "Go ahead, no changes needed",
            "可以，开始吧",
            "按这个方案执行",
            "不错，开始吧",
            "好了，开始吧",
        ),
    ],
)
async def test_plain_yes_carries_the_plan_out(host, project, reply):
    turn = await (await submit(host)).run(reply, WRITE, "ok")
    assert ((project / "a.txt").exists(), turn.notices) == (True, [])


@pytest.mark.parametrize(
    "reply",
    [
        "Yes, but skip the tests",
        "ok but don't touch a.txt",
        "go ahead without step 1",
        "可以，不过先补充测试",
        "yes " * 100,
    ],
)
async def test_yes_with_a_condition_is_a_revision(host, project, reply):
    turn = await (await submit(host)).run(reply, WRITE, SUBMIT)
    assert ([*project.iterdir()], turn.result.status) == ([], "paused")
    assert "revise the plan" in told(turn.requests[0])


@pytest.mark.parametrize(
    "reply",
    ["no", "Don't go ahead", "not yet", "OK, wait", "do not approve", "不要执行", "先别开始"],
)
async def test_negation_keeps_the_plan_waiting(host, reply):
    turn = await (await submit(host)).run(reply)
    assert (turn.requests, turn.result.status) == ([], "paused")
    assert "still waits" in turn.notices[0]


@pytest.mark.parametrize(
    "reply",
    [
        "Cancel the plan.",
        "no, never mind",
        "cancel, don't do it",
        "算了",
        "取消，不要执行",
        "不用了，取消吧",
    ],
)
async def test_cancelling_ends_the_mode_and_changes_nothing_in_that_turn(host, project, reply):
    await (await submit(host)).run(reply, WRITE, "ok")
    assert ([*project.iterdir()], (await host.command("/mode")).data) == ([], "normal")
    await host.run("Now write it after all.", WRITE, "ok")
    assert (project / "a.txt").exists()


@pytest.mark.parametrize(
    "judged",
    [
        '{"intent": "approve", "confidence": 1}',
        '{"intent": "revise", "confidence": 0.3}',
        "I cannot say.",
        never,
    ],
)
async def test_unclear_reply_never_carries_the_plan_out(project, judged):
    host = Host(project, coding, partial(plan_mode, judge_timeout=0.2))
    turn = await (await submit(host)).run("I suppose so?", judged, WRITE)
    assert (turn.result.status, [request.tools for request in turn.requests]) == ("paused", [()])


@pytest.mark.parametrize(
    "reply",
    [
        "No. Problem.",
        "OK, no changes please",
        "ok, just",
        "yes and",
        "请确认",
        "行了行了",
        "don't cancel",
        "不要取消",
    ],
)
async def test_words_that_only_look_like_a_decision_decide_nothing(project, reply):
    host = await submit(Host(project, coding, partial(plan_mode, judge_timeout=0)))
    await host.run(reply, WRITE, "ok")
    assert ([*project.iterdir()], (await host.command("/mode")).data) == ([], "plan")


@pytest.mark.parametrize("lost", ["tool", "message"])
async def test_interrupted_approval_does_not_apply_to_the_next_prompt(project, lost):
    host = await submit(Host(project, coding, plan_mode, store=(store := FailingStore())))
    store.fails_at = lost
    with pytest.raises(StoreError):
        await host.run("ok")
    assert (await host.command("/mode")).data == "plan"
    await host.run("Wait, use b.txt instead.", WRITE, "ok")
    assert ([*project.iterdir()], (await host.command("/mode")).data) == ([], "plan")


@pytest.mark.parametrize("by_command", [False, True])
async def test_second_plan_of_one_step_can_be_turned_down(host, project, by_command):
    await host.command("/mode plan")
    await host.run("go", Reply(calls=[SUBMIT, Call("exit_plan_mode", {"plan": "Another."})]))
    assert (await host.command("/plan")).data["plan"] == PLAN
    await host.command("/approve-plan")
    assert (await host.run(None)).result.status == "paused"
    reply = "No, use c.txt instead."
    reply = (await host.command(f"/revise-plan {reply}")).prompt if by_command else reply
    await host.run(reply, WRITE, "ok")
    assert [*project.iterdir()] == []


async def test_yes_to_two_plans_approves_the_one_that_is_shown(host):
    await host.command("/mode plan")
    await host.run("go", Reply(calls=[SUBMIT, Call("exit_plan_mode", {"plan": "Another."})]))
    await host.run("ok")
    assert (await host.command("/plan")).data == {"plan": PLAN, "waiting": False}


async def test_approval_of_a_saved_plan_applies_only_to_its_own_prompt(host, project):
    await host.command("/mode plan")
    await host.call("plan_write", content=PLAN)
    await host.command("/approve-plan")
    await host.run("Wait, not yet.", WRITE, "ok")
    assert ([*project.iterdir()], (await host.command("/mode")).data) == ([], "plan")


async def test_approved_plan_is_the_one_that_was_shown(host):
    await host.command("/mode plan")
    await host.run("go", Reply(calls=[SUBMIT, Call("plan_write", {"content": "Another."})]))
    await host.command("/approve-plan")
    await host.run(None, "word " * 500)
    assert (await host.command("/plan")).data["plan"] == PLAN
    with pytest.raises(InvalidInput, match="approved; if its turn was cut short, use /continue"):
        await host.command("/approve-plan")


async def test_mode_and_tasks_outlast_a_summary(host):
    await host.call("task_create", subject="Measure it")
    await host.command("/mode plan")
    await host.run("one", "word " * 500)
    await host.run("two")
    await host.compact()
    [request] = (await host.run("three")).requests
    assert ("Plan mode" in told(request), "Measure it" in told(request)) == (True, True)
    assert "write" not in offered(request)


async def test_model_check_can_read_a_revision(host):
    judged = '```json\n{"intent": "revise", "confidence": 0.9}\n```'
    turn = await (await submit(host)).run("What about Windows?", judged, "It is covered.")
    assert (turn.result.text, (await host.command("/mode")).data) == ("It is covered.", "plan")


async def test_reply_crafted_to_slow_the_patterns_is_still_classified(project):
    host = await submit(Host(project, partial(plan_mode, judge_timeout=0)))
    for reply in ("的" * 199 + "?", "那就" * 99 + "?", "ok " * 66 + "?", "不" * 199 + "?"):
        assert (await host.run(reply)).result.status == "paused"


async def test_revise_and_leave_commands(host):
    outcome = await (await submit(host)).command("/revise-plan yes")
    assert (await host.run(outcome.prompt, SUBMIT)).result.status == "paused"
    await host.command("/mode normal")
    assert (await host.session()).pending == ()
    assert "write" in offered((await host.run("go")).requests[0])


@pytest.mark.parametrize(
    ("intent", "prompt", "mode", "notices"),
    [
        ("auto", "Plan first, then add a cache.", "plan", 1),
        ("auto", "先给我一个方案", "plan", 1),
        ("auto", "Don't plan first, just do it.", "normal", 0),
        ("auto", "Add a cache, but give me a plan first.", "plan", 1),
        ("auto", "只分析不要修改", "plan", 1),
        ("auto", "登录模块只分析不要修改", "plan", 1),
        ("auto", "升级 React 之前先评估风险", "plan", 1),
        ("auto", "不用先评估风险", "normal", 0),
        ("auto", "只分析这个问题，不要改代码", "plan", 1),
        ("auto", "重构之前先给我一个方案", "plan", 1),
        ("auto", "Add a cache and give me a plan first", "plan", 1),
        ("auto", "I want you to plan first", "plan", 1),
        ("auto", "Just analyze the auth module, don't change anything", "plan", 1),
        ("auto", "Don't give me a plan first", "normal", 0),
        ("auto", "Run static analysis only on changed files", "normal", 0),
        ("auto", "In loans.py, evaluate the risk before saving", "normal", 0),
        ("auto", "Make the export button available on the Pro plan only", "normal", 0),
        ("auto", "Show the free plan first on the pricing page", "normal", 0),
        ("auto", "Plan first-class support for Go", "normal", 0),
        ("auto", "no need to plan first, just do it", "normal", 0),
        ("auto", "让它只分析 Python 文件", "normal", 0),
        ("auto", 'Fix the label "plan first".', "normal", 0),
        ("auto", "Refactor the whole storage layer.", "normal", 1),
        ("suggest", "Plan first.", "normal", 1),
        ("off", "Plan first.", "normal", 0),
    ],
)
async def test_intent_decides_whether_a_prompt_enters_or_suggests_plan_mode(
    project, intent, prompt, mode, notices
):
    turn = await (host := Host(project, partial(plan_mode, intent=intent))).run(prompt)
    assert ((await host.command("/mode")).data, len(turn.notices)) == (mode, notices)


async def test_bad_intent_and_bad_command_arguments_are_refused(host):
    with pytest.raises(ConfigError, match="auto, suggest or off"):
        plan_mode(intent="always")
    for line in ("/mode fast", "/plan a cache", "/revise-plan", "/approve-plan but"):
        with pytest.raises(InvalidInput, match="/"):
            await host.command(line)


def test_qi_pauses_on_a_plan_and_carries_it_out_after_a_yes(qi, endpoint, project):
    endpoint.will(calls("exit_plan_mode", plan=PLAN), calls("write", **WRITE.arguments), says("ok"))
    paused = qi("-p", "--plan", "Add a file.")
    assert (paused.returncode, paused.stdout.decode()) == (3, f"{PLAN}\n")
    assert b"/approve-plan" in paused.stderr
    assert b"This session is new" in qi("-p", "/plan").stderr
    assert qi("-c", "-p", "not yet").returncode == 3
    assert json.loads(qi("-c", "--mode", "json", "/plan").stdout)["data"]["waiting"]
    assert (qi("-c", "-p", "go ahead").stdout, (project / "a.txt").read_text()) == (b"ok\n", "a")


def test_flag_with_no_plugin_runs_nothing(qi, endpoint, configure):
    configure(settings={"disabledPlugins": ["plan_mode"]})
    done = qi("-p", "--plan", "go")
    assert (done.returncode, b"disabledPlugins" in done.stderr, endpoint.requests) == (2, True, [])
