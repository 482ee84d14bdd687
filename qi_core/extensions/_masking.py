"""The plugin that keeps keys out of prompts and tool results, and so out of sessions."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import attrs

from qi_core import Attachment, Context, ToolCall, ToolResult, hookimpl
from qi_core._util import LONG_TEXT_CHARS
from qi_core.errors import ConfigError
from qi_core.extensions._shared.redaction import PrivateValue
from qi_core.masking import Masker
from qi_core.workspaces import SandboxWorkspace

_ARGUMENT_CHARS = 10_000


class _Masking:
    """The plugin that `masking` returns."""

    __name__ = "masking"
    redacts_input = False
    """Tells the runtime that this plugin's `qi_input` removes no more than its `qi_mask` does."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker

    @hookimpl
    def qi_mask(self, text: str) -> str:
        return self._masker.mask(text)

    @hookimpl(trylast=True)
    async def qi_input(self, prompt: str, ctx: Context) -> str:
        await self._learn_keys(prompt, ctx)
        masked = await self._mask(prompt)
        if masked != prompt:
            ctx.notify(
                f"A key in your prompt was replaced by {Masker.MARK}. Name its variable instead."
            )
        return masked

    @hookimpl(trylast=True)
    async def qi_attach(self, attachments: Sequence[Attachment]) -> list[Attachment]:
        return [
            attrs.evolve(attachment, content=await self._mask(attachment.content))
            if isinstance(attachment.content, str)
            else attachment
            for attachment in attachments
        ]

    @hookimpl(trylast=True)
    async def qi_tool_result(self, result: ToolResult) -> ToolResult:
        """Mask a result's details. The runtime masks the result's text itself, with `qi_mask`."""
        return attrs.evolve(result, details=await self._mask_details(result.details))

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        """Learn the keys in any env files that a call may be about to print."""
        texts = (value for value in call.arguments.values() if isinstance(value, str))
        await self._learn_keys("\n".join(text[:_ARGUMENT_CHARS] for text in texts), ctx)

    async def _mask(self, text: str) -> str:
        if len(text) > LONG_TEXT_CHARS:
            return await asyncio.to_thread(self.qi_mask, text)
        return self.qi_mask(text)

    async def _mask_details(self, details: object) -> object:
        """Return details without their keys. The model never sees details, but they are stored."""
        # Details that are not JSON are not stored, so they need no masking.
        with suppress(TypeError, ValueError, RecursionError):
            if details:
                value = PrivateValue(details)
                text = value.text
                if await self._mask(text) != text:
                    return value.masked(self._masker.mask)
        return details

    async def _learn_keys(self, text: str, ctx: Context) -> None:
        """Give the masker the model's keys, and those of any env files that the text names."""
        self._masker.confined |= isinstance(ctx.workspace, SandboxWorkspace)
        self._masker.learn([{"key": key} for key in getattr(ctx.model, "secrets", ())])
        await asyncio.to_thread(self._masker.refresh, text)


def masking(masker: Masker | None = None) -> object:
    """Return the plugin that masks keys in prompts, attachments and the output of tools.

    It masks the keys that `masker` knows, and adds the model's own keys to `masker`. List this
    plugin last, so that it also sees what other plugins add.
    """
    if not isinstance(masker, Masker | None):
        raise ConfigError("masking() takes a Masker, as in masking(Masker([key])).")
    return _Masking(masker or Masker())
