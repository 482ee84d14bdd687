"""What the user has sent, and a chat has not yet acted on."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from qi_core._messages import Prompt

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

    def put(self, sent: Sent) -> None:
        self.new.append(sent)
        self.idle.clear()
        self.stirred.set()


def joined(prompts: Iterable[Prompt]) -> Prompt:
    every = [*prompts]
    attachments = [it for prompt in every for it in prompt.attachments]
    return Prompt("\n\n".join(it.text for it in every), attachments=attachments)
