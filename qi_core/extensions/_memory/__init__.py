"""The plugin for a project's memory: what stays true from one session to the next."""

import asyncio
import hashlib
import os
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Len

from qi_core import Context, Tool, ToolError, hookimpl, tool
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Section
from qi_core.errors import InvalidInput
from qi_core.extensions._memory import recall
from qi_core.extensions._memory.extraction import save_unsaved
from qi_core.extensions._memory.folder import Folder, index

_ABOUT = "Notes from earlier sessions. Where the project or the user says otherwise, they lose."
_IGNORED = "The user wants memory ignored for now. Rely on none that you were shown."


class Settings(Section):
    auto_extract: bool = False
    flush: bool = False


def _tools(folder: Folder) -> list[Tool]:
    @tool
    def memory_write(
        ctx: Context,
        name: Annotated[str, Len(1, 100)],
        description: Annotated[str, Len(1, 300)],
        type: Literal["user", "feedback", "project", "reference"],
        content: Annotated[str, Len(1, 100_000)],
    ) -> str:
        """Save a note for later sessions, in place of one with that name.

        Only for what lasts and the repository cannot tell: preferences, rules, reasons, places.
        """
        if not (name.strip() and description.strip() and content.strip()):
            raise ToolError("name, description and content must not be blank.")
        file, new = folder.masked_by(ctx.mask).write(name, description, type, content)
        return f"{'Saved' if new else 'Updated'} {file}."

    @tool(read_only=True)
    def memory_read(ctx: Context, name: str) -> str:
        """Read a saved note, by its name or file."""
        found = folder.masked_by(ctx.mask).find(name)
        return recall.shown(found, 4 * len(found.body))

    return [memory_write, memory_read]


class _Memory:
    __name__ = "memory"

    def __init__(self, folder: Folder, extract: bool, flush: bool) -> None:
        self._folder = folder

        @hookimpl
        async def save(ctx: Context) -> None:
            if not ctx.assignment:  # whose prompt is not the user's word
                await save_unsaved(folder, ctx)

        if extract:  # only then, since a `qi_turn_end` costs each turn an entry
            self.qi_turn_end = save
        if flush:
            self.qi_compact = save

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return _tools(self._folder)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._folder.problems

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        if prompt is None:
            return None
        if not self._folder.path.is_dir():
            return {"memory": ""}
        parent = ctx.assignment and ctx.subagents.session
        if recall.wants_none(prompt) or (parent and recall.wanted_none(parent)):
            return {"memory": _IGNORED, recall.FACT: ""}
        memories = await asyncio.to_thread(self._folder.masked_by(ctx.mask).memories)
        facts = {"memory": f"{_ABOUT}\n{index(memories)}" if memories else ""}
        chosen = await asyncio.to_thread(recall.relevant, prompt, memories)
        if chosen and (told := recall.fitting(chosen, ctx.session)):
            facts[recall.FACT] = "\n\n".join(told.values())
            await asyncio.to_thread(self._folder.touch, told)
        return facts

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the project's memories, or remove one: forget NAME"
        return [Command(name="memory", description=description, function=self._command)]

    def _command(self, call: Invocation) -> Outcome:
        verb, _, name = call.arguments.partition(" ")
        if verb == "forget" and name:
            try:
                return Outcome(text=f"Removed {self._folder.forget(name.strip()).file}.")
            except ToolError as error:
                raise InvalidInput(f"{error} See /memory.") from None
        if verb:
            raise InvalidInput("Use /memory, or /memory forget NAME.")
        columns = ("name", "type", "updated", "description")
        rows = [
            (it.name, it.kind, f"{it.updated:%Y-%m-%d}", f"{it.description:.100}")
            for it in self._folder.memories()
        ]
        return Outcome(
            table=Table(columns=[*map(str.title, columns)], rows=rows) if rows else None,
            text=f"{'The' if rows else 'There are no'} memories in {self._folder.path}.",
            data=[dict(zip(columns, row, strict=True)) for row in rows],
        )


def memory(folder: str | os.PathLike[str], *, extract: bool = False, flush: bool = False) -> object:
    """Return the plugin with `memory_write`, `memory_read` and `/memory`, for notes that last.

    With each prompt, the model gets an index of the notes, and those that share words with it.

    Args:
        folder: Has the notes, as Markdown files, on this machine. Every session of the runtime
            shares it, and so may other processes.
        extract: Whether to save, at the turn's end, a "remember that ..." that the model did not.
        flush: Whether to do that before the history is summarised.
    """
    return _Memory(Folder(Path(folder).expanduser().absolute()), extract, flush)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given, project = config.read(Settings, "memory"), config.project
    name = f"{project.name[:40]}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:12]}"
    folder = Folder(config.user_folder / "memory" / name, config.mask)
    return [_Memory(folder, given.auto_extract, given.flush)]
