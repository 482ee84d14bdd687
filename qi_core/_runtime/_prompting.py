"""From what the user sent to the entry that stores it, by way of the plugins."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from qi_core import _entries
from qi_core._hookspecs import Stop
from qi_core._images import prepare
from qi_core._json import Json, clean
from qi_core._limits import Limits
from qi_core._messages import Prompt, ToolResult
from qi_core._pending import PendingCall
from qi_core._runtime._window import Window
from qi_core.errors import InvalidInput
from qi_core.events import Event, Prompted, Steered


class Accepted(NamedTuple):
    text: str
    attachments: Sequence[_entries.Attached]

    def entry(self, **extra: Any) -> Json:
        return _entries.with_attachments(
            _entries.user_message(self.text, **extra), self.attachments
        )

    def event(self, kind: type[Prompted | Steered], session_id: str) -> Event:
        listed = [{**it.listed(), "bytes": len(it.data)} for it in self.attachments]
        return kind(session_id=session_id, text=self.text, attachments=listed)


async def accept(window: Window, prompt: Prompt) -> Accepted | None:
    """Return None if a plugin refuses the prompt.

    Raises InvalidInput for an image of the host's that cannot be sent. Of a plugin's, the user
    and the model are told.
    """
    hooks, ctx = window.agent.hooks, window.ctx
    text = await hooks.transform("qi_input", "prompt", prompt=prompt.text, ctx=ctx)
    if isinstance(text, Stop):
        ctx.notify(text.reason)
        return None
    attachments = await hooks.transform(
        "qi_attach", "attachments", attachments=tuple(prompt.attachments), prompt=text, ctx=ctx
    )
    stored, images = list[_entries.Attached](), list[bytes]()
    for it in attachments:
        kind, content = _entries.TEXT, it.content
        if isinstance(content, bytes):
            try:
                _check_room([*images, content], ctx.limits)
                kind, data = await asyncio.to_thread(prepare, content)
            except ValueError as why:
                if it in prompt.attachments:
                    raise InvalidInput(f"The image {it.name} cannot be sent: {why}.") from None
                ctx.notify(content := f"The image {it.name} is left out: {why}.")
            else:
                images.append(content)
        data = clean(content).encode() if isinstance(content, str) else data
        stored.append(_entries.Attached(clean(it.name), kind, data))
    if images and not window.profile.vision:
        ctx.notify(
            f"{window.history.model} cannot see images, as far as is known. They are kept for a "
            'model that can. If this one can, set its "input" in models.json, or pass vision=True.'
        )
    return Accepted(text, stored)


def _check_room(images: Sequence[bytes], limits: Limits) -> None:
    if len(images) > limits.prompt_images:
        raise ValueError(f"a prompt takes at most {limits.prompt_images} images")
    if sum(map(len, images)) > limits.prompt_image_bytes:
        raise ValueError(f"a prompt takes at most {limits.prompt_image_bytes:,} bytes of images")


async def replies(
    window: Window, text: str, pending: Sequence[PendingCall]
) -> dict[str, ToolResult] | None:
    """Return the results that plugins read into a prompt, by call; or None to go on waiting."""
    results = {}
    for call in pending:
        for hook in window.agent.hooks["qi_reply"]:
            if isinstance(answer := await hook(prompt=text, call=call, ctx=window.ctx), Stop):
                window.ctx.notify(answer.reason)
                return None
            if answer is not None:
                results[call.id] = answer
                break
    return results
