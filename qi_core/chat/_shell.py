"""`!command`: the user's own shell commands, which the model hears of with the next prompt."""

import codecs
from collections.abc import Sequence
from itertools import takewhile

import attrs

from qi_core._context import Context
from qi_core._entries import SHELL, new_id
from qi_core._json import Json
from qi_core._limits import Limits
from qi_core._load._start import Start
from qi_core._messages import Attachment
from qi_core._transcript import shell_block
from qi_core.chat._desk import Desk
from qi_core.errors import InvalidInput
from qi_core.extensions._coding._shell import UNATTENDED, command_line

_KEY_CHARS = 10_000
_LIVE_CHARS = 4000


async def run(desk: Desk, text: str) -> None:
    """Run `!command`, or `!!command`, which the model never sees."""
    if not (command := text.removeprefix("!").removeprefix("!").strip()):
        raise InvalidInput("Put a command after the !, as in: !git status")
    mask, most = desk.config.mask, Limits().result_chars
    ran: Json = {"command": mask(command), "shared": not text.startswith("!!"), "exit_code": None}
    key, output, decoder = new_id(), "", codecs.getincrementaldecoder("utf-8")("replace")

    def add(data: bytes) -> None:
        nonlocal output
        output = (output + decoder.decode(data))[-most - _KEY_CHARS :]
        whole_lines = output[-_LIVE_CHARS:].rpartition("\n")[0]  # the rest may be half a key
        card = shell_block({**ran, "output": mask(whole_lines), "exit_code": 0})
        desk.view.show(attrs.evolve(card, key=key, running=True))

    words = command_line(Start(desk.config).shell_program(), command)
    async with desk.session.hold() as append:
        await desk.runtime.emit("user.shell", session=desk.session, text=ran["command"])
        add(b"")
        try:
            ran["exit_code"] = await desk.runtime.workspace.run(words, output=add, env=UNATTENDED)
        finally:
            # Masked before the cut, since half of a key is no longer known for one.
            cut = "[The start is left out.]\n" if len(output) > most else ""
            ran |= {"output": cut + mask(output)[-most:], "turn": desk.session.usage().turns}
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
