"""What `qi exec` and `qi acp` share: the runtime's options, and details of tool calls."""

import posixpath
from argparse import Namespace
from contextlib import suppress
from typing import Any, NamedTuple

from qi_core import Context, Runtime, Session, ToolCall, hookimpl
from qi_core.config import Config
from qi_core.errors import InvalidInput, WorkspaceError

FILE_TOOLS = ("write", "edit")
TASK_TOOLS = ("task_create", "task_update", "todo_write")
ATTACHMENTS_ONLY = "(attached)"
"""The text of a prompt that has only attachments."""


def common_runtime_options(arguments: Namespace, **settings: Any) -> dict[str, Any]:
    """Return the arguments of `load_runtime` that both protocols use."""
    # Once the calling program has exited, nobody is left to stop a background job.
    settings["shell"] = {"killBackgroundOnExit": True}
    flags = {name: getattr(arguments, name) for name in ("model", "sandbox", "store", "trust")}
    return {**flags, "settings": settings, "model_fallback": True}


def absolute_path(root: str, path: object) -> str:
    return posixpath.normpath(posixpath.join(root, posixpath.expanduser(str(path))))


class Target(NamedTuple):
    """The file that a `write` or `edit` call changes."""

    path: str
    old_text: str | None = None
    """The text that a `write` would replace, with keys masked. None for a new file."""


class Targets:
    """The plugin that records the `Target` of each file change before the call runs.

    The file is read through the call's own workspace, which may be a subagent's.
    """

    def __init__(self) -> None:
        self.by_call_id: dict[str, Target] = {}

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self._mask = config.mask

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        if call.name not in FILE_TOOLS:
            return
        path = str(call.arguments.get("path"))
        old_text = None
        if call.name == "write":
            with suppress(WorkspaceError):
                data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
                old_text = self._mask(data.decode(errors="replace"))
        self.by_call_id[call.id] = Target(absolute_path(ctx.workspace.root, path), old_text)


async def list_tasks(runtime: Runtime, session: Session) -> list[tuple[str, str]]:
    """Return the text and the status of each task or to-do."""
    try:
        outcome = await runtime.command("/tasks", session=session)
    except InvalidInput:  # Another plugin provides a tool of the same name, but no /tasks.
        return []
    return [(task.get("subject") or task["content"], task["status"]) for task in outcome.data]
