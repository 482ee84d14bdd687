"""What `qi exec` and `qi acp` share: the runtime's options, and details of tool calls."""

import posixpath
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from qi_core import Context, Runtime, Session, ToolCall, hookimpl
from qi_core.config import Config
from qi_core.errors import InvalidInput, WorkspaceError

FILE_TOOLS = ("write", "edit")
PATCH_TOOL = "apply_patch"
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
    """One change that a call makes to a file."""

    path: str
    kind: Literal["add", "update", "delete"]
    old_text: str | None
    """The text that is replaced, with keys masked. None for a new file."""
    new_text: str

    @classmethod
    def of_call(
        cls, root: str, name: str, arguments: Mapping[str, Any], old_content: str | None = None
    ) -> "Target":
        """Return the change of a `write` or an `edit`. A `write` replaces `old_content`."""
        path = absolute_path(root, arguments.get("path", ""))
        if name == "edit":
            return cls(path, "update", arguments.get("old_text"), str(arguments.get("new_text")))
        kind: Literal["add", "update"] = "add" if old_content is None else "update"
        return cls(path, kind, old_content, str(arguments.get("content")))


class Targets:
    """The plugin that records the `Target`s of each call that changes files, before the call runs.

    The files are read through the call's own workspace, which may be a subagent's.
    """

    def __init__(self) -> None:
        self.by_call_id: dict[str, list[Target]] = {}

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self._mask = config.mask

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> None:
        if call.name not in (*FILE_TOOLS, PATCH_TOOL) or call.part_of:
            return
        parts = [part for part in call.parts or [call] if part.name in FILE_TOOLS]
        # A file that a patch adds or removes has a `write`, and an `edit` that replaces nothing.
        written = {part.arguments.get("path") for part in parts if part.name == "write"}
        self.by_call_id[call.id] = [
            await self._target(part, ctx)
            for part in parts
            if part.name == "write"
            or part.arguments.get("old_text")
            or part.arguments.get("path") not in written
        ]

    async def _target(self, call: ToolCall, ctx: Context) -> Target:
        old_content = None
        if call.name == "write":
            with suppress(WorkspaceError):
                path = str(call.arguments.get("path"))
                data = await ctx.workspace.read(path, limit=ctx.limits.file_bytes)
                old_content = self._mask(data.decode(errors="replace"))
        target = Target.of_call(ctx.workspace.root, call.name, call.arguments, old_content)
        is_removal = call.part_of and old_content is not None and not target.new_text
        return target._replace(kind="delete") if is_removal else target


async def list_tasks(runtime: Runtime, session: Session) -> list[tuple[str, str]]:
    """Return the text and the status of each task or to-do."""
    try:
        outcome = await runtime.command("/tasks", session=session)
    except InvalidInput:  # Another plugin provides a tool of the same name, but no /tasks.
        return []
    return [(task.get("subject") or task["content"], task["status"]) for task in outcome.data]
