"""Drives a `Chat` as a front end would, with a view that records what it is given."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager

from qi_core.chat import Answer, Chat, Status
from qi_core.testing import ScriptedModel

DEADLINE_SECONDS = 30


class HeldStep:
    """A step of a `ScriptedModel` that does not answer until the test releases it."""

    def __init__(self, reply="late"):
        self._reply = reply
        self._released = asyncio.Event()
        self.reached = asyncio.Event()

    async def __call__(self, request):
        self.reached.set()
        await self._released.wait()
        return self._reply

    def release(self):
        self._released.set()


class RecordingView:
    """A `View` that keeps what it is shown, and answers dialogs from a list.

    An answer is an option's label, an `Answer`, None to back out, or a function of the dialog.
    """

    def __init__(self, answers=()):
        self.blocks = []
        self.statuses = [Status()]
        self.dialogs = []
        self.drafts = []
        self.clipboard = None
        self.answers = deque(answers)
        self.unexpected_dialogs = []
        self._changed = asyncio.Event()

    def reset(self, blocks):
        self.blocks = list(blocks)

    def show(self, block):
        keys = [shown.key for shown in self.blocks]
        if block.key and block.key in keys:
            self.blocks[keys.index(block.key)] = block
        else:
            self.blocks.append(block)
        self._changed.set()

    def report(self, status):
        self.statuses.append(status)
        self._changed.set()

    async def ask(self, dialog):
        self.dialogs.append(dialog)
        self._changed.set()
        if not self.answers:
            self.unexpected_dialogs.append(dialog.title)
            return None
        answer = self.answers.popleft()
        if callable(answer):
            answer = answer(dialog)
        if isinstance(answer, str):
            [option] = [option for option in dialog.options if option.label == answer]
            return Answer(value=option.value)
        return answer

    def edit(self, prompt):
        self.drafts.append(prompt.text)

    def copy(self, text):
        self.clipboard = text

    @property
    def status(self):
        return self.statuses[-1]

    def texts(self, *kinds):
        """Return what the blocks of these kinds say. A note has only a title."""
        blocks = [block for block in self.blocks if block.kind in kinds]
        return [block.text or block.title for block in blocks]

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()


class ChatDriver:
    """A running chat, with its view and its model."""

    def __init__(self, chat, view, model):
        self.chat = chat
        self.view = view
        self.model = model

    @property
    def session(self):
        return self.chat.session

    async def send(self, text, *answers):
        """Submit text, give these answers to its dialogs, and wait until the chat is idle."""
        self.view.answers.extend(answers)
        self.chat.submit(text)
        await self.chat.idle()

    async def start_turn(self, text, step):
        """Submit a prompt, and wait until the model is at a `HeldStep`."""
        self.chat.submit(text)
        await step.reached.wait()

    async def queue(self, text, **options):
        """Submit text during a turn, and wait until the chat has decided what to do with it."""
        self.chat.submit(text, **options)
        # The chat takes input in order, so it is done with the text once it has run this command.
        shown = len(self.view.texts("output"))
        self.chat.submit("/status off", typed=False)
        await self.view.until(lambda: "The details are off." in self.view.texts("output")[shown:])
        await self.view.until(lambda: "/status" not in self.view.status.activity)


@asynccontextmanager
async def chatting(project, *script, answers=(), open_session=None, keys=None, **options):
    """Run a chat in a project. Every dialog must have been expected, and every answer used."""
    model = ScriptedModel(*script, context_window=100_000)
    view = RecordingView(answers)
    options = {"cwd": project, "model": model, "auto_title": False, **options}
    chat = Chat(view, options=options, open_session=open_session, keys=keys)
    running = asyncio.create_task(chat.run())
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            await chat.idle()
            if not running.done():
                yield ChatDriver(chat, view, model)
            chat.submit("/quit", typed=False)
            await running
    finally:
        running.cancel()
        await asyncio.wait([running])
    assert view.unexpected_dialogs == []
    assert not view.answers


def labels(dialog):
    return [option.label for option in dialog.options]
