"""Running a shell command."""

import asyncio
import codecs
from typing import Annotated

from annotated_types import Gt, Le

from qi_core import Context, Tool, ToolResult, tool

_MAX_SECONDS = 1800
_NOTE_CHARS = 300

_UNATTENDED = {
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
}


class _Flood(Exception):
    """The command has printed more than it may."""


class _Output:
    """Keeps the head and the tail of what a command prints, and reports it as progress."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        room = max(ctx.limits.result_chars - _NOTE_CHARS, 2)
        self._head_room = room * 6 // 10
        self._tail_room = room - self._head_room
        self._head = self._tail = ""
        self._chars = self._bytes = 0

    def add(self, data: bytes) -> None:
        if text := self._decoder.decode(data, final=not data):
            self._ctx.progress(text[-self._tail_room :])
            self._chars += len(text)
            free = self._head_room - len(self._head)
            self._head += text[:free]
            self._tail = (self._tail + text[free:])[-self._tail_room :]
        self._bytes += len(data)
        if data and self._bytes > self._ctx.limits.output_bytes:
            raise _Flood

    def text(self) -> str:
        self.add(b"")
        lost = self._chars - len(self._head) - len(self._tail)
        gap = f"\n[... {lost:,} characters left out ...]\n" if lost else ""
        return self._head + gap + self._tail


def shell_tool(shell: str) -> Tool:
    @tool(timeout=_MAX_SECONDS + 60, cost="high")
    async def bash(
        ctx: Context, command: str, timeout: Annotated[float, Gt(0), Le(_MAX_SECONDS)] = 120
    ) -> ToolResult:
        """Run a command in a new bash in the working directory. timeout is in seconds.

        It gets no input. Whatever it leaves running in the background is ended when it returns.
        """
        return await _run(ctx, shell, command, timeout)

    return bash


async def _run(ctx: Context, shell: str, command: str, timeout: float) -> ToolResult:
    output = _Output(ctx)
    file = ctx.session.file
    env = {
        **_UNATTENDED,
        "QI_SESSION_ID": ctx.session.id,
        "QI_SESSION_FILE": str(file) if file else None,
        "QI_PROVIDER": ctx.model.provider,
        "QI_MODEL": ctx.model.name,
        "QI_REASONING_LEVEL": ctx.thinking,
    }
    try:
        async with asyncio.timeout(timeout):
            code = await ctx.workspace.run([shell, "-c", command], output=output.add, env=env)
    except TimeoutError:
        return ToolResult(f"Timed out after {timeout:g} s.\n{output.text()}", error="timeout")
    except _Flood:
        note = f"Stopped at the limit of {ctx.limits.output_bytes:,} bytes of output."
        return ToolResult(f"{note}\n{output.text()}", error="tool_error")
    if code:
        return ToolResult(f"exit={code}\n{output.text()}", error="tool_error", exit_code=code)
    return ToolResult(output.text(), exit_code=0)
