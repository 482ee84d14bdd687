"""`!command`: the user's own shell commands, which the model hears of with the next prompt."""

import asyncio
from collections.abc import Sequence
from itertools import takewhile

import attrs

from qi_core._context import Context
from qi_core._limits import Limits
from qi_core._load.builder import RuntimeBuilder
from qi_core._messages import Attachment
from qi_core._session.entry_format import SHELL, new_id
from qi_core._session.transcript import shell_block
from qi_core._util.json import Json
from qi_core.chat._desk import Desk
from qi_core.errors import InvalidInput
from qi_core.extensions._coding.shell import UNATTENDED, command_line
from qi_core.extensions._shared.redaction import MaskedOutput

_LIVE_CHARS = 4000


async def run(desk: Desk, text: str) -> None:
    """Run `!command`, or `!!command`, which the model never sees."""
    if not (command := text.removeprefix("!").removeprefix("!").strip()):
        raise InvalidInput("Put a command after the !, as in: !git status")
    await asyncio.to_thread(desk.config.masker.refresh, command)
    mask, most = desk.config.mask, Limits().result_chars
    ran: Json = {"command": mask(command), "shared": not text.startswith("!!"), "exit_code": None}
    key, output, recent = new_id(), "", ""

    def show(data: bytes) -> None:
        nonlocal recent
        recent = (recent + data.decode(errors="replace"))[-_LIVE_CHARS:]
        card = shell_block({**ran, "output": recent.removesuffix("\n"), "exit_code": 0})
        desk.view.show(attrs.evolve(card, key=key, running=True))

    def keep(data: bytes) -> None:
        nonlocal output
        output = (output + data.decode(errors="replace"))[-most - 1 :]

    words = command_line(RuntimeBuilder(desk.config).shell_program(), command)
    masked = MaskedOutput(mask, live=show, final=keep)
    async with desk.session.hold() as append:
        await desk.runtime.emit("user.shell", session=desk.session, text=ran["command"])
        show(b"")
        try:
            workspace = desk.runtime.workspace
            ran["exit_code"] = await workspace.run(words, output=masked.add, env=UNATTENDED)
        finally:
            masked.close()
            cut = "[The start is left out.]\n" if len(output) > most else ""
            ran |= {"output": cut + output[-most:], "turn": desk.session.usage().turns}
            desk.view.show(attrs.evolve(shell_block(ran), key=key))
            await append(SHELL, ran)
            desk.live.skip()


def unheard(ctx: Context) -> Sequence[Attachment]:
    """Return what the user has run since they last wrote."""
    session = ctx.session
    if not (last := session.state(SHELL)) or last["turn"] != session.usage().turns:
        return []
    since = takewhile(lambda it: not it.starts_turn, reversed(session.branch()))
    runs = [it["data"] for it in since if it.get("custom_type") == SHELL][::-1]
    return [Attachment(f"$ {it['command']:.60}", _told(it)) for it in runs if it["shared"]]


def _told(ran: Json) -> str:
    code = ran["exit_code"]
    ending = "was interrupted" if code is None else f"exited with {code}"
    return f"The user ran this, and it {ending}:\n$ {ran['command']}\n{ran['output']}"
