"""Turns in a `Chat`: streaming, steering, the queue, aborts and failures."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from support import contents, said
from support.chat import HeldStep, chatting

from qi_core import Context, Stop, hookimpl, tool
from qi_core.errors import ModelError
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply


@tool(read_only=True)
async def look(ctx: Context, path: str) -> str:
    """Look at something."""
    ctx.notify("Mind the gap.")
    return "seen"


async def test_a_turn_is_shown_as_it_would_be_replayed(project):
    step = Reply("Looking now.", calls=[Call("look", {"path": "a"})], thinking="Let me see.")
    async with chatting(project, step, "All done.", tools=[look]) as driver:
        await driver.send("go")
        view = driver.view
        shown = [(block.kind, block.text) for block in view.blocks if block.text]
        assert shown == [
            ("user", "go"),
            ("thinking", "Let me see."),
            ("assistant", "Looking now."),
            ("tool", "seen"),
            ("assistant", "All done."),
        ]
        assert view.texts("warning") == ["Mind the gap."]
        assert not any(block.running for block in view.blocks)
        activities = {status.activity for status in view.statuses}
        assert {"Waiting for the model", "Thinking", "Writing", "Running look"} <= activities
        assert (view.status.activity, view.status.session) == ("", "go")


async def test_a_prompt_during_a_turn_steers_it(project):
    step = HeldStep(Call("look", {"path": "a"}))
    async with chatting(project, step, "done", tools=[look]) as driver:
        await driver.start_turn("go", step)
        await driver.queue("and also this")
        await driver.view.until(lambda: list(driver.view.status.queued) == ["and also this"])
        step.release()
        await driver.chat.idle()
        assert contents(driver.model.requests[1].messages)[-1] == "and also this"
        assert (driver.session.usage().turns, list(driver.view.status.queued)) == (1, [])


async def test_a_follow_up_waits_for_the_end_of_the_turn(project):
    async with chatting(project, step := HeldStep("one"), "two") as driver:
        await driver.start_turn("first", step)
        await driver.queue("second", follow_up=True)
        step.release()
        await driver.chat.idle()
        assert said(driver.session) == ["first", "one", "second", "two"]
        assert driver.session.usage().turns == 2


async def test_taking_back_returns_the_queue_and_lets_the_turn_continue(project):
    async with chatting(project, step := HeldStep("one"), "two") as driver:
        await driver.start_turn("first", step)
        await driver.queue("steer")
        await driver.queue("later", follow_up=True)
        await driver.queue("/mode plan")
        driver.chat.take_back()
        assert driver.view.drafts == ["steer\n\nlater\n\n/mode plan"]
        assert list(driver.view.status.queued) == []
        step.release()
        await driver.chat.idle()
        await driver.send("second")
        assert said(driver.session) == ["first", "one", "second", "two"]
        assert driver.view.status.mode == "normal"


async def test_an_interrupt_returns_the_queue_but_keeps_a_change_of_mode(project):
    async with chatting(project, step := HeldStep()) as driver:
        assert driver.chat.interrupt() is False
        await driver.start_turn("go", step)
        await driver.queue("steer")
        await driver.queue("/mode plan")
        assert driver.chat.interrupt() is True
        await driver.chat.idle()
        assert driver.view.drafts == ["steer"]
        assert "The turn was interrupted." in driver.view.texts("note")
        assert (driver.view.status.mode, driver.view.status.activity) == ("plan", "")
        assert len(driver.model.requests) == 1


@pytest.mark.parametrize("command", ["/cache off", "/thinking low", "/output-style default"])
async def test_an_interrupt_keeps_a_change_of_any_setting(project, command):
    async with chatting(project, step := HeldStep()) as driver:
        await driver.start_turn("go", step)
        await driver.queue(command)
        outputs = len(driver.view.texts("output"))
        driver.chat.interrupt()
        await driver.chat.idle()
        assert (driver.view.drafts, driver.view.texts("error")) == ([], [])
        assert len(driver.view.texts("output")) == outputs + 1


async def test_steering_does_not_overtake_a_waiting_command(project):
    async with chatting(project, step := HeldStep("one"), "two") as driver:
        await driver.start_turn("first", step)
        await driver.queue("/mode plan")
        await driver.queue("second")
        step.release()
        await driver.chat.idle()
        assert said(driver.session) == ["first", "one", "second", "two"]
        assert "Plan mode" in str(driver.model.requests[1].messages)


async def test_a_command_that_only_reads_runs_during_a_turn(project):
    async with chatting(project, step := HeldStep()) as driver:
        await driver.start_turn("go", step)
        await driver.queue("/mode")
        assert "Normal mode." in driver.view.texts("output")


async def test_a_command_that_finds_the_session_busy_runs_after_the_turn(project):
    async with chatting(project, step := HeldStep()) as driver:
        await driver.start_turn("go", step)
        await driver.queue("/tasks todo")
        await driver.view.until(lambda: list(driver.view.status.queued) == ["/tasks todo"])
        step.release()
        await driver.chat.idle()
        assert driver.view.texts("output")[-1] == "This session now uses the to-do list."


async def test_each_message_that_is_too_late_to_steer_gets_its_own_turn(project):
    is_ending, may_end = asyncio.Event(), asyncio.Event()

    class SlowToRelease(MemoryStore):
        @asynccontextmanager
        async def lease(self, id):
            async with super().lease(id):
                yield
                is_ending.set()
                await may_end.wait()

    async with chatting(project, "one", "two", "three", store=SlowToRelease()) as driver:
        driver.chat.submit("go")
        await is_ending.wait()
        await driver.queue("A")
        await driver.queue("B")
        may_end.set()
        await driver.chat.idle()
        assert said(driver.session) == ["go", "one", "A", "two", "B", "three"]
        assert driver.session.usage().turns == 3


async def test_steering_that_is_sent_before_the_run_has_begun_is_not_lost(project):
    class SlowStart:
        may_start = asyncio.Event()

        @hookimpl
        async def qi_input(self):
            await self.may_start.wait()

    async with chatting(project, "one", "two", extensions=[plugin := SlowStart()]) as driver:
        driver.chat.submit("first")
        await driver.queue("second")
        plugin.may_start.set()
        await driver.chat.idle()
        assert [text for text in said(driver.session) if text != "two"] in (
            ["first", "second", "one"],
            ["first", "one", "second"],
        )


async def test_a_failed_turn_returns_the_queue_and_can_be_continued(project):
    step = HeldStep(ModelError("The provider is down."))
    async with chatting(project, step, "Back again.") as driver:
        await driver.start_turn("go", step)
        await driver.queue("steer")
        step.release()
        await driver.chat.idle()
        assert driver.view.texts("error") == ["The provider is down. /continue tries again."]
        assert driver.view.drafts == ["steer"]
        await driver.send("/continue")
        assert said(driver.session) == ["go", "Back again."]


async def test_a_prompt_that_never_reaches_the_session_is_given_back(project):
    class Refuse:
        @hookimpl
        def qi_input(self):
            return Stop("Not today.")

    async with chatting(project, extensions=[Refuse()]) as driver:
        await driver.send("go")
        assert driver.view.drafts == ["go"]
        assert "Not today." in driver.view.texts("warning")[0]
