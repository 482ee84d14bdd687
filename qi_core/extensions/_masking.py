"""The plugin that keeps keys out of prompts and tool results, and so out of sessions."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import attrs

from qi_core import Attachment, Context, ToolCall, ToolResult, hookimpl
from qi_core.errors import ConfigError
from qi_core.extensions._shared.redaction import PrivateValue
from qi_core.masking import Masker
from qi_core.workspaces import SandboxWorkspace

_ARGUMENT_CHARS = 10_000
_LONG_CHARS = 100_000


class _Masking:
    __name__ = "masking"
    redacts_input = False
    """Its `qi_input` takes out only what its `qi_mask` does."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker

    @hookimpl
    def qi_mask(self, text: str) -> str:
        return self._masker.mask(text)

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
    async def qi_tool_result(self, result: ToolResult) -> ToolResult:
        """The runtime masks a result's text itself, through `qi_mask`."""
        return attrs.evolve(result, details=await self._mask_details(result.details))

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        """Learn the keys of the env files that a call may be about to print."""
        texts = (value for value in call.arguments.values() if isinstance(value, str))
        await self._refresh("\n".join(text[:_ARGUMENT_CHARS] for text in texts), ctx)

    async def _mask(self, text: str) -> str:
        if len(text) > _LONG_CHARS:
            return await asyncio.to_thread(self.qi_mask, text)
        return self.qi_mask(text)

    async def _mask_details(self, details: object) -> object:
        """The model never sees a result's details, but they are stored."""
        with suppress(TypeError, ValueError, RecursionError):  # what is not JSON is not stored
            if details and await self._mask(text := PrivateValue(details).text) != text:
                return PrivateValue(details).masked(self._masker.mask)
        return details

    async def _refresh(self, text: str, ctx: Context) -> None:
        self._masker.confined |= isinstance(ctx.workspace, SandboxWorkspace)
        self._masker.learn([{"key": key} for key in getattr(ctx.model, "secrets", ())])
        await asyncio.to_thread(self._masker.refresh, text)


def masking(masker: Masker | None = None) -> object:
    """Return the plugin that takes keys out of prompts, attachments and tools' output.

    It masks the keys of `masker`, which also learns those of the model. List it last, so that
    it sees what other plugins add.
    """
    if not isinstance(masker, Masker | None):
        raise ConfigError("masking() takes a Masker, as in masking(Masker([key])).")
    return _Masking(masker or Masker())
