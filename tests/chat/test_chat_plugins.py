"""A plugin that is not built in can do in a `Chat` all that plan mode, tasks and subagents do."""

import json

import pytest
from support import events_of, never, results, said
from support.chat import HeldStep, chatting, labels

from qi_core import Context, Runtime, hookimpl, tool
from qi_core.agents import Assignment
from qi_core.chat import Answer
from qi_core.commands import Choice, Command, CommandUI, Outcome, PluginStatus, Question
from qi_core.testing import Call, ScriptedModel

ADVICE = "Consider /phase design."
PROPOSE = Call("propose", {"design": "# Two layers"})


@tool(approval=True)
async def propose(ctx: Context, design: str) -> str:
    """Propose a design."""
    await ctx.append("studio.phase", "build")
    return "accepted"


@tool
async def check_off(ctx: Context, done: int) -> str:
    """Record how many steps are done."""
    await ctx.append("studio.done", done)
    return "noted"


@tool
async def hire(ctx: Context) -> str:
    """Start an apprentice in the background."""
    return (await ctx.subagents.start(Assignment("Sweep.", title="Apprentice"))).id


class Studio:
    """Has phases instead of modes, designs instead of plans, and its own tasks and subagents."""

    def __init__(self):
        self.tidied = 0

    @hookimpl
    def qi_tools(self):
        return [propose, check_off, hire]

    @hookimpl
    def qi_input(self, prompt, ctx):
        if "cathedral" in prompt:
            ctx.notify(ADVICE)
            ctx.notify("Stone is dear.")

    @hookimpl
    def qi_commands(self):
        return [
            Command(
                name="phase",
                description="Set the phase",
                function=self.set_phase,
                is_setting=True,
                completions=["design", "build"],
                ui=CommandUI(status=self.status, suggest=self.suggest, replaces_notice=ADVICE),
            ),
            Command(
                name="judge",
                description="Judge",
                function=self.judge,
                ui=CommandUI(review=self.review),
            ),
            Command(name="tidy", description="Tidy", function=self.tidy, between_turns=True),
        ]

    async def set_phase(self, call):
        await call.append("studio.phase", call.arguments)
        return Outcome(text="The phase is set.")

    async def judge(self, call):
        verdict, _, reason = call.arguments.partition(" ")
        await call.session.decide(call.session.pending[0].id, allow=verdict == "yes", reason=reason)
        return Outcome(resume=True)

    async def tidy(self, call):
        self.tidied += 1
        return Outcome()

    def status(self, session):
        done = session.state("studio.done") or 0
        tasks = [("Step\x1b one", "completed")] * done
        detail = "in the yard" if session.owner else ""
        return PluginStatus(mode=session.state("studio.phase") or "", tasks=tasks, detail=detail)

    def review(self, call):
        if call.name != "propose":
            return None
        choices = [
            Choice(label="Build it", command="/judge yes"),
            Choice(label="Send it back", command="/judge no", asks="What is wrong?"),
        ]
        return Question(title="The design", text=call.arguments["design"], choices=choices)

    def suggest(self, session, prompt):
        choices = [Choice(label="Design first", command="/phase design")]
        return (
            Question(title="Design it first?", choices=choices) if "cathedral" in prompt else None
        )


def with_studio(project, *script, plugin=None):
    settings = {"disabledPlugins": ["plan_mode", "tasks", "subagents"]}
    return chatting(project, *script, extensions=[plugin or Studio()], settings=settings)


async def test_its_mode_and_tasks_are_in_the_status_after_each_step(project):
    async with with_studio(project, Call("check_off", {"done": 1}), step := HeldStep()) as driver:
        view = driver.view
        assert view.status.mode == "normal"
        await driver.send("/phase design")
        assert view.status.mode == "design"
        await driver.start_turn("go", step)
        await view.until(lambda: view.status.tasks)
        assert list(view.status.tasks) == [("Step\\x1b one", "completed")]


async def test_its_mode_is_shown_beside_the_built_in_plugins_too(project):
    async with chatting(project, extensions=[Studio()]) as driver:
        await driver.send("/phase design")
        assert driver.view.status.mode == "design"


async def test_its_pending_call_gets_its_own_dialog(project):
    async with with_studio(project, PROPOSE, PROPOSE, "done") as driver:
        await driver.send("go", "Send it back", Answer(text="Too tall."), "Build it")
        first, feedback, _ = driver.view.dialogs
        assert (first.title, first.body[0].text) == ("The design", "# Two layers")
        assert labels(first) == ["Build it", "Send it back"]
        assert (first.grants, first.takes_reply, feedback.title) == (True, False, "What is wrong?")
        denied, accepted = results(driver.session)
        assert "Too tall." in denied
        assert (accepted, driver.view.status.mode) == ("accepted", "build")


async def test_its_suggestion_is_a_dialog_and_not_also_a_notice(project):
    async with with_studio(project, "ok") as driver:
        await driver.send("Build a cathedral", "Design first")
        assert labels(driver.view.dialogs[0]) == ["Design first", "Go ahead"]
        assert (driver.view.status.mode, said(driver.session)[-1]) == ("design", "ok")
        assert driver.view.texts("warning") == ["Stone is dear."]


async def test_other_front_ends_get_its_suggestion_as_an_ordinary_notice():
    async with Runtime(model=ScriptedModel("ok"), extensions=[Studio()]) as runtime:
        events = await events_of(runtime, "Build a cathedral")
    notice = next(event for event in events if event.kind == "notice")
    expected = {"kind": "notice", "session_id": notice.session_id, "text": ADVICE}
    assert json.loads(notice.to_json()) == expected


@pytest.mark.parametrize("is_interrupted", [False, True])
async def test_its_commands_wait_for_the_end_of_a_turn(project, is_interrupted):
    async with with_studio(project, step := HeldStep(), plugin=(studio := Studio())) as driver:
        await driver.start_turn("go", step)
        await driver.queue("/tidy")
        await driver.queue("/phase design")
        assert (studio.tidied, driver.view.status.mode) == (0, "normal")
        if is_interrupted:
            driver.chat.interrupt()
        else:
            step.release()
        await driver.chat.idle()
        assert driver.view.status.mode == "design"
        assert (studio.tidied, driver.view.drafts) == (
            (0, ["/tidy"]) if is_interrupted else (1, [])
        )


async def test_its_arguments_are_completed(project):
    async with with_studio(project) as driver:
        start, options = await driver.chat.complete("/phase de")
        assert (start, [option.value for option in options]) == (7, ["design "])


async def test_its_subagent_can_be_watched_and_stopped_in_the_monitor(project):
    async def reply(request):
        is_apprentice = request.messages[-1]["content"].endswith("Sweep.")
        return await never() if is_apprentice else "Hired."

    def stop_it(dialog):
        return Answer(key="x", value=dialog.options[0].value)

    async with with_studio(project, Call("hire"), reply, reply) as driver:
        await driver.send("go")
        assert driver.view.status.subagents == 1
        await driver.send("/agents", stop_it, None)
        before, after = (dialog.options[0] for dialog in driver.view.dialogs)
        assert before.label == "Apprentice"
        assert before.detail.startswith("running · ")
        assert before.detail.endswith(" · in the yard")
        assert not after.detail.startswith("running")
        assert (driver.view.status.subagents, driver.view.texts("error")) == (0, [])


async def test_functions_that_fail_get_one_warning_each_and_the_ordinary_dialog(project):
    class Broken(Studio):
        def status(self, session):
            raise RuntimeError("no status")

        def review(self, call):
            return "allow"

    async with with_studio(project, PROPOSE, "done", plugin=Broken()) as driver:
        await driver.send("go", "Deny")
        status, review = driver.view.texts("warning")
        assert status.startswith("The status function of /phase failed")
        assert "expected a Question or None, not str" in review
        assert said(driver.session) == ["go", "done"]
