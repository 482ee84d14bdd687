"""How a `Chat` starts, reloads and ends."""

import asyncio

import pytest
from support import said, write
from support.chat import HeldStep, RecordingView, chatting, labels

from qi_core import hookimpl
from qi_core.chat import Chat
from qi_core.commands import Command, Outcome
from qi_core.errors import ConfigError
from qi_core.testing import ScriptedModel

GREETER = """
from qi_core import hookimpl
from qi_core.commands import Command, Outcome

@hookimpl
def qi_commands():
    return [Command(name="greet", description="Greet", function=lambda call: Outcome(text="Hi."))]
"""


async def test_nothing_waits_for_a_chat_that_has_ended(project):
    model = ScriptedModel()
    chat = Chat(RecordingView(), options={"cwd": project, "model": model})
    chat.submit("/quit")
    await chat.run()
    chat.submit("Too late.")
    await asyncio.wait_for(chat.idle(), 5)
    assert not model.requests


async def test_input_from_before_the_start_waits_and_is_not_quoted(project):
    view = RecordingView()
    options = {"cwd": project, "model": ScriptedModel("Hello."), "auto_title": False}
    chat = Chat(view, options=options)
    chat.submit("early")
    assert list(view.status.queued) == ["Your message"]
    assert (chat.session, chat.recall(), await chat.complete("/")) == (None, [], (0, []))
    running = asyncio.create_task(chat.run())
    await chat.idle()
    chat.submit("exit")
    await running
    assert said(chat.session) == ["early", "Hello."]


async def test_bad_settings_stop_the_start(project, configure):
    configure(settings={"history": {"maxLines": "many"}})
    chat = Chat(RecordingView(), options={"cwd": project, "model": ScriptedModel()})
    with pytest.raises(ConfigError, match="maxLines"):
        await chat.run()
    await asyncio.wait_for(chat.idle(), 5)


async def test_quitting_stores_the_running_turn_as_aborted(project):
    async with chatting(project, step := HeldStep()) as driver:
        await driver.start_turn("go", step)
    assert driver.session.branch()[-1].view.status == "aborted"


async def test_reload_finds_a_new_plugin_and_keeps_the_session(project, home):
    async with chatting(project, "one", "two") as driver:
        await driver.send("first")
        write(home / "extensions/greeter.py", GREETER)
        await driver.send("/reload")
        await driver.send("/greet")
        await driver.send("second")
        assert driver.view.texts("output")[-1] == "Hi."
        assert said(driver.session) == ["first", "one", "second", "two"]


async def test_a_reload_that_fails_leaves_the_old_runtime_working(project, home):
    async with chatting(project, "Still here.") as driver:
        write(home / "settings.json", "{broken")
        await driver.send("/reload")
        await driver.send("go")
        [error] = driver.view.texts("error")
        assert "settings.json" in error
        assert driver.view.texts("assistant") == ["Still here."]


async def test_built_in_commands_work_while_a_plugin_cannot_list_its_own(project):
    class Flaky:
        is_broken = False

        @hookimpl
        def qi_commands(self):
            if self.is_broken:
                raise RuntimeError("no commands today")
            return [Command(name="fine", description="Work", function=lambda call: Outcome())]

    async with chatting(project, extensions=[plugin := Flaky()]) as driver:
        plugin.is_broken = True
        await driver.send("/fine")
        await driver.send("/status on")
        [error] = driver.view.texts("error")
        assert "no commands today" in error
        assert driver.view.texts("output") == ["The details are on."]


@pytest.mark.parametrize(
    ("choice", "is_trusted", "asks_again"),
    [
        ("Trust it", True, False),
        ("Not now", False, True),
        ("No, and do not ask again", False, False),
    ],
)
async def test_the_trust_question(project, choice, is_trusted, asks_again):
    write(project / ".qi/extensions/greeter.py", GREETER)
    async with chatting(project, answers=[choice]) as driver:
        [dialog] = driver.view.dialogs
        assert (dialog.title, dialog.grants) == (f"Do you trust {project}?", True)
        assert labels(dialog)[0] == "Not now"
        assert "extensions" in dialog.body[0].text
        await driver.send("/greet")
        assert driver.view.texts("output") == (["Hi."] if is_trusted else [])
    async with chatting(project, answers=[None] if asks_again else []):
        pass


async def test_a_project_with_nothing_to_trust_gets_no_question(project):
    async with chatting(project) as driver:
        assert driver.view.dialogs == []
        status = driver.view.status
        assert (status.folder, status.model, status.mode) == ("project", "test/scripted", "normal")
        assert (status.activity, status.window) == ("", 100_000)
