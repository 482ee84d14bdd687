"""What `qi exec` and `qi acp` share: the options of a runtime, and what a tool's call is about."""

import posixpath
from argparse import Namespace
from contextlib import suppress
from typing import Any

from qi_core import Context, Runtime, Session, ToolCall, hookimpl
from qi_core.errors import InvalidInput, WorkspaceError

FILE_TOOLS = ("write", "edit")
TASK_TOOLS = ("task_create", "task_update", "todo_write")


def load_options(arguments: Namespace, **settings: Any) -> dict[str, Any]:
    """Return those for `load_runtime`."""
    # Nobody would be left to end a job once the caller has gone.
    settings["shell"] = {"killBackgroundOnExit": True}
    given = {name: getattr(arguments, name) for name in ("model", "sandbox", "store", "trust")}
    return {**given, "settings": settings}


def absolute(runtime: Runtime, path: object) -> str:
    return posixpath.normpath(posixpath.join(runtime.workspace.root, str(path)))


class Replaced:
    """A plugin that notes what each `write` would replace. By its event, that may be gone."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        """By the id of the call. One that makes a new file is not among them."""

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        if call.name == "write":
            with suppress(WorkspaceError):
                path, limit = call.arguments.get("path", ""), ctx.limits.file_bytes
                data = await ctx.workspace.read(path, limit=limit)
                self.texts[call.id] = data.decode(errors="replace")


async def tasks(runtime: Runtime, session: Session) -> list[tuple[str, str]]:
    """Return each task or to-do with its status."""
    try:
        found = (await runtime.command("/tasks", session=session)).data
    except InvalidInput:  # the tool was a plugin's, under the same name
        return []
    return [(it.get("subject") or it["content"], it["status"]) for it in found]
