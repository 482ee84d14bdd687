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
