"""The plugin that keeps keys out of prompts and tool results, and so out of sessions."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

import attrs

from qi_core import Attachment, Context, Deny, ToolCall, ToolResult, hookimpl
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._observing import Private
from qi_core.masking import Masker
from qi_core.workspaces import SandboxWorkspace

NOTE = f"(Keys are shown as {Masker.MARK} here. The original has the real ones.)"
"""Follows a result that had a key."""

_ARGUMENT_CHARS = 10_000
_LONG_CHARS = 100_000


class _Masking:
    __name__ = "masking"

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._calls_without_keys: set[str] = set()
        """The calls since whose start nothing was masked. A mark in their result is plain text."""

    @hookimpl
    def qi_mask(self, text: str) -> str:
        if (masked := self._masker.mask(text)) != text:
            self._calls_without_keys.clear()
        return masked

    @hookimpl(trylast=True)
    async def qi_input(self, prompt: str, ctx: Context) -> str:
        await self._refresh(prompt, ctx)
        if (text := await self._mask(prompt)) != prompt:
            ctx.notify(
                f"A key of yours in the prompt became {Masker.MARK}. Name its variable instead."
            )
        return text

    @hookimpl(trylast=True)
    async def qi_attach(self, attachments: Sequence[Attachment]) -> list[Attachment]:
        return [
            attrs.evolve(attachment, content=await self._mask(attachment.content))
            if isinstance(attachment.content, str)
            else attachment
            for attachment in attachments
        ]

    @hookimpl(trylast=True)
    async def qi_tool_result(self, call: ToolCall, result: ToolResult) -> ToolResult:
        text = await self._mask(result.text)
        # The tool may have masked its own output, with `Context.mask`.
        had_key = Masker.MARK in text and call.id not in self._calls_without_keys
        self._calls_without_keys.discard(call.id)
        if had_key and NOTE not in text:
            text = f"{text}\n{NOTE}"
        return attrs.evolve(result, text=text, details=await self._mask_details(result.details))

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        texts = (value for value in call.arguments.values() if isinstance(value, str))
        await self._refresh("\n".join(text[:_ARGUMENT_CHARS] for text in texts), ctx)
        if call.name == "write" and await self._overwrites_key(call.arguments, ctx):
            return Deny(
                f"this would put {Masker.MARK} over a key. Use edit on the lines around it."
            )
        self._calls_without_keys.add(call.id)
        return None

    async def _mask(self, text: str) -> str:
        if len(text) > _LONG_CHARS:
            return await asyncio.to_thread(self.qi_mask, text)
        return self.qi_mask(text)

    async def _mask_details(self, details: object) -> object:
        """The model never sees a result's details, but they are stored."""
        with suppress(TypeError, ValueError, RecursionError):  # what is not JSON is not stored
            if details and await self._mask(text := Private(details).text) != text:
                return Private(details).shown(self._masker.mask)
        return details

    async def _refresh(self, text: str, ctx: Context) -> None:
        self._masker.confined |= isinstance(ctx.workspace, SandboxWorkspace)
        self._masker.learn([{"key": key} for key in getattr(ctx.model, "secrets", ())])
        await asyncio.to_thread(self._masker.refresh, text)

    async def _overwrites_key(self, arguments: Mapping[str, object], ctx: Context) -> bool:
        """Return whether the model is writing a file back as it saw it, with its keys hidden."""
        if Masker.MARK not in str(arguments.get("content")):
            return False
        try:
            data = await ctx.workspace.read(str(arguments.get("path")), limit=ctx.limits.file_bytes)
        except WorkspaceError:
            return False
        text = data.decode(errors="replace")
        return await self._mask(text) != text


def masking(masker: Masker | None = None) -> object:
    """Return the plugin that takes keys out of prompts, attachments and tools' output.

    It masks the keys of `masker`, which also learns those of the model. It tells the model when a
    result had a key, and denies a `write` that would put the mark over one. List it last, so that
    it sees what other plugins add.
    """
    if not isinstance(masker, Masker | None):
        raise ConfigError("masking() takes a Masker, as in masking(Masker([key])).")
    return _Masking(masker or Masker())
