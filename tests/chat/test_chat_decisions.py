"""The dialogs in which the user decides on pending calls, questions and plans."""

import pytest
from support import results, said, write
from support.chat import HeldStep, chatting, labels

from qi_core import tool
from qi_core.chat import Answer
from qi_core.testing import Call, Reply

SUBMIT = Call("exit_plan_mode", {"plan": "1. Do it."})
LARGE_CHANGE = "Refactor the entire codebase"


@tool(approval=True)
def deploy(target: str) -> str:
    """Deploy."""
    return f"deployed {target}"


DEPLOY = Call("deploy", {"target": "prod"})


async def test_an_allowed_call_runs(project):
    async with chatting(project, DEPLOY, "done", tools=[deploy]) as driver:
        await driver.send("go", "Allow")
        [dialog] = driver.view.dialogs
        assert (dialog.title, dialog.grants) == ("The model wants to run deploy", True)
        assert dialog.body[0].subject == "prod"
        assert results(driver.session) == ["deployed prod"]
        assert (driver.view.status.pending, driver.view.status.asking) == (0, False)


async def test_each_call_is_decided_and_a_denial_can_have_a_reason(project):
    async with chatting(project, Reply(calls=[DEPLOY] * 2), "done", tools=[deploy]) as driver:
        why = "Deny, and say why"
        await driver.send("go", why, None, why, Answer(text="Not on Friday."), "Deny")
        titles = [dialog.title for dialog in driver.view.dialogs]
        assert titles[0] == "The model wants to run deploy (1 of 2)"
        assert titles[-1] == "The model wants to run deploy"
        first, second = results(driver.session)
        assert "Not on Friday." in first
        assert "deployed" not in first + second


async def test_a_call_that_is_left_waiting_is_asked_about_in_the_next_chat(project):
    async with chatting(project, DEPLOY, tools=[deploy]) as driver:
        await driver.send("go", None)
        assert driver.view.status.pending == 1
        assert "/pending asks again" in driver.view.texts("output")[-1]
        await driver.send("/pending", None)

    def reopen(runtime):
        return runtime.sessions.open(driver.session.id)

    options = {"tools": [deploy], "open_session": reopen, "answers": ["Allow"]}
    async with chatting(project, "done", **options) as later:
        assert results(later.session) == ["deployed prod"]


@pytest.mark.parametrize("choice", ["Allow", None])
async def test_steering_waits_for_a_decision_and_never_denies_the_call(project, choice):
    async with chatting(project, step := HeldStep(DEPLOY), "done", tools=[deploy]) as driver:
        await driver.start_turn("go", step)
        await driver.queue("steer")
        driver.view.answers.append(choice)
        step.release()
        await driver.chat.idle()
        if choice:
            assert said(driver.session) == ["go", "steer", "done"]
            assert results(driver.session) == ["deployed prod"]
        else:
            assert (driver.view.drafts, len(driver.session.pending)) == (["steer"], 1)


async def test_a_write_is_shown_as_a_change_to_the_existing_file(project):
    write(project / "a.txt", "same\nold\n")
    calls = (
        Call("read", {"path": "a.txt"}),
        Call("write", {"path": "a.txt", "content": "same\nnew"}),
    )
    settings = {"permissions": {"ask": ["write"]}}
    async with chatting(project, *calls, settings=settings) as driver:
        await driver.send("go", None)
        assert list(driver.view.dialogs[0].body[0].diff) == [" same", "-old", "+new"]


@pytest.mark.parametrize(("text", "result"), [("Blue.", "Blue."), ("", "the user gave no answer")])
async def test_a_question_takes_text(project, text, result):
    async with chatting(project, Call("clarify", {"question": "Which colour?"}), "ok") as driver:
        await driver.send("go", Answer(text=text))
        [dialog] = driver.view.dialogs
        assert (dialog.title, dialog.body[0].text) == ("The model asks", "Which colour?")
        assert result in results(driver.session)[0]


async def test_an_approved_plan_is_carried_out(project):
    async with chatting(project, SUBMIT, "done") as driver:
        await driver.send("/mode plan")
        assert driver.view.status.mode == "plan"
        await driver.send("go", "Approve, and carry it out")
        [dialog] = driver.view.dialogs
        assert (dialog.title, dialog.grants, dialog.takes_reply) == ("The plan", True, True)
        assert [(block.kind, block.text) for block in dialog.body] == [("assistant", "1. Do it.")]
        assert labels(dialog)[1:] == ["Have it revised", "Drop it, and leave plan mode"]
        assert (driver.view.status.mode, said(driver.session)) == ("normal", ["go", "done"])


async def test_a_plan_can_be_revised_and_then_dropped(project):
    async with chatting(project, SUBMIT, SUBMIT) as driver:
        await driver.send("/mode plan")
        revise, drop = "Have it revised", "Drop it, and leave plan mode"
        await driver.send("go", revise, None, revise, Answer(text="Add tests."), drop)
        feedback = driver.view.dialogs[1]
        assert (feedback.title, feedback.field) == ("What should change?", "For the model")
        assert feedback.body[0].text == "1. Do it."
        assert said(driver.session) == ["go", "Add tests."]
        assert (driver.view.status.mode, driver.view.status.pending) == ("normal", 0)


async def test_a_plan_takes_a_reply_in_words(project):
    async with chatting(project, SUBMIT, "done") as driver:
        await driver.send("/mode plan")
        await driver.send("go", None)
        await driver.send("go ahead")
        assert (driver.view.status.mode, said(driver.session)[-1]) == ("normal", "done")


@pytest.mark.parametrize(
    ("answer", "mode"), [("Plan first", "plan"), ("Go ahead", "normal"), (None, "normal")]
)
async def test_planning_is_suggested_once_for_a_large_change(project, answer, mode):
    async with chatting(project, "ok") as driver:
        await driver.send(LARGE_CHANGE, answer)
        [dialog] = driver.view.dialogs
        assert dialog.title == "This looks like a large change. Plan it first?"
        assert dialog.options[0].detail == "nothing changes until you approve"
        assert (dialog.escape, dialog.keys) == ("go ahead", {"ctrl+c": "do not send"})
        assert (driver.view.status.mode, said(driver.session)) == (mode, [LARGE_CHANGE, "ok"])
        assert driver.view.texts("warning", "output") == []


async def test_the_suggestion_to_plan_can_call_the_prompt_off(project):
    async with chatting(project) as driver:
        await driver.send(LARGE_CHANGE, Answer(key="ctrl+c"))
        assert (driver.view.drafts, driver.model.requests) == ([LARGE_CHANGE], [])


@pytest.mark.parametrize(
    "settings", [{"disabledPlugins": ["plan_mode"]}, {"plan": {"intent": "off"}}]
)
async def test_planning_is_not_suggested_when_it_is_off(project, settings):
    async with chatting(project, "ok", settings=settings) as driver:
        await driver.send(LARGE_CHANGE)
        assert (driver.view.dialogs, driver.view.status.mode) == ([], "normal")
