"""A person's conversation with the agent, for any interactive front end: all but the drawing.

    chat = Chat(view)                 # view draws blocks, a status and dialogs
    task = asyncio.create_task(chat.run())
    chat.submit("Why does the build fail?")
    chat.submit("/tree")

`qi` draws one with Textual, and another in plain lines. Later releases may add fields.
"""

from qi_core._load.settings import ChatSettings
from qi_core._session.transcript import Block, transcript
from qi_core.chat._chat import Chat
from qi_core.chat._inbox import join_prompts
from qi_core.chat._view import Answer, Dialog, Option, Status, View

__all__ = [
    "Answer",
    "Block",
    "Chat",
    "ChatSettings",
    "Dialog",
    "Option",
    "Status",
    "View",
    "join_prompts",
    "transcript",
]
