"""`Chat` as another front end than ours uses it."""

import asyncio
from unittest.mock import create_autospec

from qi_core.chat import Chat, View
from qi_core.testing import ScriptedModel


async def test_nothing_waits_for_a_chat_that_has_ended(project):
    model = ScriptedModel()
    chat = Chat(create_autospec(View, instance=True), options={"cwd": project, "model": model})
    chat.submit("/quit")
    await chat.run()
    chat.submit("Too late.")
    await asyncio.wait_for(chat.idle(), 5)
    assert not model.requests


async def test_a_session_that_is_left_is_not_kept_warm(project):
    def is_warm():
        return any("keepalive" in it.get_name() for it in asyncio.all_tasks())

    settings = {"cache": {"keepaliveMs": 600_000}, "autoTitle": False}
    options = {"cwd": project, "model": ScriptedModel("a"), "settings": settings}
    chat = Chat(create_autospec(View, instance=True), options=options)
    running, seen = asyncio.create_task(chat.run()), []
    for text in ("hello", "/new second"):
        chat.submit(text)
        await chat.idle()
        seen.append(is_warm())
    chat.submit("/quit")
    await running
    assert seen == [True, False]
