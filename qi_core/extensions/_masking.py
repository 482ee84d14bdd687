"""The plugin that keeps keys out of prompts and tool results, and so out of sessions."""

from collections.abc import Callable, Sequence

import attrs

from qi_core import Attachment, Context, Deny, ToolCall, ToolResult, hookimpl
from qi_core.errors import WorkspaceError

NOTE = "(Keys are shown as {} here. The original has the real ones.)"
"""Follows a result that had a key, with the mark filled in."""


class Masking:
    """`mask` returns text with each key in it replaced by `mark`."""

    def __init__(self, mask: Callable[[str], str], mark: str) -> None:
        self._mask = mask
        self._mark = mark

    @hookimpl
    def qi_mask(self, text: str) -> str:
        return self._mask(text)

    @hookimpl(trylast=True)
    def qi_input(self, prompt: str, ctx: Context) -> str:
        if (text := self._mask(prompt)) != prompt:
            ctx.notify(
                f"A key of yours in the prompt became {self._mark}. Name its variable instead."
            )
        return text

    @hookimpl(trylast=True)
    def qi_attach(self, attachments: Sequence[Attachment]) -> list[Attachment]:
        return [
            attrs.evolve(it, content=self._mask(it.content)) if isinstance(it.content, str) else it
            for it in attachments
        ]

    @hookimpl(trylast=True)
    def qi_tool_result(self, result: ToolResult) -> ToolResult | None:
        text = self._mask(result.text)
        if text == result.text:
            return None
        note = NOTE.format(self._mark)
        return attrs.evolve(result, text=f"{text}\n{note}")

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        """Keep a model that has read a file with its keys hidden from writing it back so."""
        if call.name != "write" or self._mark not in str(call.arguments.get("content")):
            return None
        try:
            data = await ctx.workspace.read(call.arguments["path"], limit=ctx.limits.file_bytes)
        except WorkspaceError:
            return None
        text = data.decode(errors="replace")
        if self._mask(text) == text:
            return None
        return Deny(f"this would put {self._mark} over a key. Use edit on the lines around it.")
