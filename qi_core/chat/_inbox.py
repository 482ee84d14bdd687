"""What the user has sent, and a chat has not yet acted on."""

import asyncio
from collections import deque
from typing import Literal, NamedTuple

from qi_core._messages import Prompt
from qi_core.chat._view import Status

STARTING = "Starting. What you send now waits until that is done"


class Sent(NamedTuple):
    prompt: Prompt
    by: Literal["typing", "key", "command"] = "key"
    """What a command has made is a prompt, whatever it starts with."""
    follow_up: bool = False


class Inbox:
    def __init__(self) -> None:
        self.new: deque[Sent] = deque()
        self.held: deque[Sent] = deque()
        """What has been looked at, and waits for the end of the turn."""
        self.stirred = asyncio.Event()
        """Set when there may be something to do."""
        self.idle = asyncio.Event()
        self._closed = False

    def starting(self) -> Status:
        """The keys that would have to be masked are not known yet, so it quotes nothing."""
        count = sum(it.by == "typing" for it in self.new)
        return Status(activity=STARTING, queued=["Your message"] * count)

    def put(self, sent: Sent) -> None:
        if not self._closed:
            self.new.append(sent)
            self.idle.clear()
            self.stirred.set()

    def close(self) -> None:
        """Nothing more will be done, so nobody must wait for that."""
        self._closed = True
        self.idle.set()


def join_prompts(*prompts: Prompt) -> Prompt:
    """Return one draft with the texts of several, a blank line apart, and all their attachments.

    Their other fields are dropped. If a command comes first and other text follows, a space goes
    before it, so that it does not run with that text as its arguments.
    """
    texts = [it.text for it in prompts if it.text]
    space = " " if texts[1:] and texts[0].startswith(("!", "/")) else ""
    attachments = [it for prompt in prompts for it in prompt.attachments]
    return Prompt(space + "\n\n".join(texts), attachments=attachments)
