"""From what the user sent to the entry that stores it, by way of the plugins."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from qi_core._hooks.specs import Stop
from qi_core._limits import Limits
from qi_core._messages import Attachment, Prompt, ToolResult
from qi_core._runtime.request import Window
from qi_core._session import entry_format
from qi_core._session.log import Log
from qi_core._session.pending import PendingCall
from qi_core._util.images import prepare
from qi_core._util.json import Json, as_objects, as_text, clean
from qi_core.errors import InvalidInput
from qi_core.events import Event, Prompted, Steered


class Screened(NamedTuple):
    """A message whose content the plugins have passed, so that it may be stored."""

    text: str
    attachments: Sequence[entry_format.Attached] | None
    """None if the host gave none. The plugins then add theirs only when the message is sent."""


class Accepted(NamedTuple):
    """A message that is ready to join the conversation."""

    text: str
    attachments: Sequence[entry_format.Attached]

    def entry(self, **extra: Any) -> Json:
        return entry_format.with_attachments(
            entry_format.user_message(self.text, **extra), self.attachments
        )

    def event(self, kind: type[Prompted | Steered], session_id: str) -> Event:
        listed = [{**it.listed(), "bytes": len(it.data)} for it in self.attachments]
        return kind(session_id=session_id, text=self.text, attachments=listed)


async def screen(window: Window, prompt: Prompt) -> Screened | Stop:
    """Show a message to the plugins, which may rewrite or refuse it."""
    hooks, given = window.agent.hooks, prompt.attachments
    text = await hooks.transform("qi_input", "prompt", prompt=prompt.text, ctx=window.ctx)
    if isinstance(text, Stop):
        return text
    return Screened(text, await _attach(window, text, given) if given else None)


def may_be_redacted(window: Window, prompt: Prompt) -> bool:
    """Whether a plugin might take something out of a message, beyond what `ctx.mask` would."""
    hooks = window.agent.hooks
    readers = [*hooks["qi_input"], *(hooks["qi_attach"] if prompt.attachments else ())]
    return any(
        prompt.attachments or getattr(hook.owner.hooks, "redacts_input", True) for hook in readers
    )


async def accept(window: Window, screened: Screened) -> Accepted:
    """Finish what `screen` has left for the moment at which the message is sent."""
    if (attachments := screened.attachments) is None:
        attachments = await _attach(window, screened.text, ())
    return Accepted(screened.text, attachments)


async def _attach(
    window: Window, text: str, given: Sequence[Attachment]
) -> list[entry_format.Attached]:
    """Return what goes with a prompt, as the plugins leave it.

    Raises InvalidInput for an image of the host's that cannot be sent. Of a plugin's, the user
    and the model are told.
    """
    ctx = window.ctx
    attachments = await window.agent.hooks.transform(
        "qi_attach", "attachments", attachments=tuple(given), prompt=text, ctx=ctx
    )
    stored, images = list[entry_format.Attached](), list[bytes]()
    for it in attachments:
        kind, content = entry_format.TEXT, it.content
        if isinstance(content, bytes):
            try:
                _check_room([*images, content], ctx.limits)
                kind, data = await asyncio.to_thread(prepare, content)
            except ValueError as why:
                if it in given:
                    raise InvalidInput(f"The image {it.name} cannot be sent: {why}.") from None
                ctx.notify(content := f"The image {it.name} is left out: {why}.")
            else:
                images.append(content)
        data = clean(content).encode() if isinstance(content, str) else data
        stored.append(entry_format.Attached(clean(it.name), kind, data))
    if images and not window.profile.vision:
        ctx.notify(
            f"{window.history.model} cannot see images, as far as is known. They are kept for a "
            'model that can. If this one can, set its "input" in models.json, or pass vision=True.'
        )
    return stored


def queued_entry(prompt: Prompt, screened: Screened | None) -> Json:
    """Return the entry that keeps a message while it waits, as the plugins have left it so far."""
    attached = screened.attachments if screened else None
    fields: Json = {
        "type": entry_format.QUEUED,
        "text": screened.text if screened else prompt.text,
        "screened": screened is not None,
        "model": prompt.model,
        "tools": None if prompt.tools is None else [*prompt.tools],
        "attachments": None if attached is None else [item.listed() for item in attached],
    }
    entry = {key: value for key, value in fields.items() if value is not None}
    return entry_format.with_blobs(entry, [item.data for item in attached or ()])


async def read_queued(log: Log, entry: Json) -> tuple[Prompt, Screened | None]:
    """Return what `queued_entry` was given."""
    text, tools = as_text(entry.get("text")), entry.get("tools")
    prompt = Prompt(
        text,
        model=as_text(entry.get("model")) or None,
        tools=[*map(as_text, tools)] if isinstance(tools, list) else None,
    )
    if entry.get("screened") is not True:
        return prompt, None
    attachments = []
    for listed in as_objects(entry.get("attachments")):
        name, kind = as_text(listed.get("name")), as_text(listed.get("media_type"))
        if (data := await log.blob(as_text(listed.get("blob")))) is None:
            kind, data = entry_format.TEXT, b"[This attachment is missing from the store.]"
        attachments.append(entry_format.Attached(name, kind, data))
    return prompt, Screened(text, attachments if "attachments" in entry else None)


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
