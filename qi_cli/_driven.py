"""What `qi exec` and `qi acp` share: the options of a runtime, and what a tool's call is about."""

import posixpath
from argparse import Namespace
from contextlib import suppress
from typing import Any, NamedTuple

from qi_core import Context, Runtime, Session, ToolCall, hookimpl
from qi_core.config import Config
from qi_core.errors import InvalidInput, WorkspaceError

FILE_TOOLS = ("write", "edit")
ATTACHED = "(attached)"
"""The words of a prompt that has only attachments."""
TASK_TOOLS = ("task_create", "task_update", "todo_write")


def load_options(arguments: Namespace, **settings: Any) -> dict[str, Any]:
    """Return those for `load_runtime`."""
    # Nobody would be left to end a job once the caller has gone.
    settings["shell"] = {"killBackgroundOnExit": True}
    given = {name: getattr(arguments, name) for name in ("model", "sandbox", "store", "trust")}
    return {**given, "settings": settings, "model_fallback": True}


def absolute(root: str, path: object) -> str:
    return posixpath.normpath(posixpath.join(root, posixpath.expanduser(str(path))))


class Target(NamedTuple):
    path: str
    old: str | None = None
    """What a `write` would replace, with its keys masked. None for a new file."""


class Targets:
    """A plugin that notes the file of each change before it runs, in the call's own workspace."""

    def __init__(self) -> None:
        self.by_call: dict[str, Target] = {}

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self._mask = config.mask

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        if call.name in FILE_TOOLS:
            path, old = str(call.arguments.get("path")), None
            with suppress(WorkspaceError):
                if call.name == "write":
                    data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
                    old = self._mask(data.decode(errors="replace"))
            self.by_call[call.id] = Target(absolute(ctx.workspace.root, path), old)


async def tasks(runtime: Runtime, session: Session) -> list[tuple[str, str]]:
    """Return each task or to-do with its status."""
    try:
        found = (await runtime.command("/tasks", session=session)).data
    except InvalidInput:  # the tool was a plugin's, under the same name
        return []
    return [(it.get("subject") or it["content"], it["status"]) for it in found]
