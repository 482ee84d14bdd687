"""A front end of your own: `Chat` does the commands, queues and dialogs, and a view draws them."""

import asyncio
import tempfile
from collections.abc import Sequence

from qi_core import Prompt
from qi_core.chat import Answer, Block, Chat, Dialog, Status
from qi_core.stores import MemoryStore
from qi_core.testing import Call, ScriptedModel


class Printer:
    def reset(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self.show(block)

    def show(self, block: Block) -> None:
        if block.kind in ("user", "assistant", "tool") and not block.running:
            print(f"{block.title}: {block.text}")

    async def ask(self, dialog: Dialog) -> Answer | None:
        print(f"{dialog.title}: {dialog.body[0].text}")
        return Answer(text="Blue.")

    def report(self, status: Status) -> None:
        """This view has no footer..."""

    def edit(self, prompt: Prompt) -> None:
        """...no editor..."""

    def copy(self, text: str) -> None:
        """...and no clipboard."""


async def main(folder: str) -> None:
    model = ScriptedModel(Call("clarify", {"question": "Which colour?"}), "Blue it is.")
    options = {"cwd": folder, "model": model, "store": MemoryStore(), "auto_title": False}
    chat = Chat(Printer(), options=options)
    serving = asyncio.create_task(chat.run())
    chat.submit("Paint the shed.", typed=False)
    await chat.idle()
    chat.submit("/quit", typed=False)
    await serving


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
