"""`qi` with a person at it: choose a front end, and give it a chat."""

import os
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec

from qi_cli import _output
from qi_cli._flags import choose_session, load_options, set_up
from qi_core import Runtime, Session
from qi_core.chat import Block, Chat, ChatSettings, View
from qi_core.config import Config

_NO_EXTRA = "This is the plain interface. For the full one, in a clone: pip install '.[tui]'"


def run(arguments: Namespace) -> int:
    """Talk until the user leaves, and return the exit code."""
    settings = Config(**arguments.loading).read(ChatSettings)
    chats: list[Chat] = []

    def connect(view: View, keys: Mapping[str, str]) -> Chat:
        async def open_session(runtime: Runtime) -> Session:
            session = await choose_session(arguments, runtime, say, needs_model=False)
            await set_up(arguments, runtime, session)
            return session

        def say(text: str) -> None:
            view.show(Block(kind="note", title=text))

        chats.append(
            chat := Chat(
                view, options=load_options(arguments), open_session=open_session, keys=keys
            )
        )
        if arguments.resume:
            chat.submit("/resume", typed=False)
        chat.submit(" ".join(arguments.prompt))
        return chat

    if arguments.no_color:
        os.environ["NO_COLOR"] = "1"
    wanted = settings.tui and not arguments.classic and os.environ.get("TERM") != "dumb"
    if wanted and find_spec("textual"):
        from qi_cli import _tui

        code = _tui.run(connect, settings, arguments.began)
    else:
        from qi_cli import _classic

        if wanted:
            _output.say(_NO_EXTRA)
        code = _classic.run(connect, settings)
    if (session := chats[0].session) and session.stored and not arguments.no_session:
        _output.say(f"To go on: qi --session {session.id}")
    return code
