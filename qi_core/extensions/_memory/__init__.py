"""The plugin for a project's memory: notes that are kept from one session to the next.

`folder` stores the notes, `recall` chooses the ones to send with a prompt, and `extraction` saves
what the user asked to have remembered.
"""

import asyncio
import hashlib
import os
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import MaxLen

from qi_core import Context, Tool, ToolError, hookimpl, tool
from qi_core._util.schemas import not_empty
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Section
from qi_core.errors import InvalidInput
from qi_core.extensions._memory import recall
from qi_core.extensions._memory.extraction import extract_memories
from qi_core.extensions._memory.folder import MemoryFolder, format_index

TOOL_NAMES = ("memory_write", "memory_read")

_INDEX_INTRO = (
    "Notes from earlier sessions. Where the project or the user says otherwise, they lose."
)
_IGNORED = "The user wants memory ignored for now. Rely on none that you were shown."


class Settings(Section):
    """The settings under `memory`."""

    auto_extract: bool = False
    flush: bool = False


def _make_tools(folder: MemoryFolder) -> list[Tool]:
    @tool
    def memory_write(
        ctx: Context,
        name: Annotated[str, not_empty(), MaxLen(100)],
        description: Annotated[str, not_empty(), MaxLen(300)],
        type: Literal["user", "feedback", "project", "reference"],
        content: Annotated[str, not_empty(), MaxLen(100_000)],
    ) -> str:
        """Save a note for later sessions, in place of one with that name.

        Only for what lasts and the repository cannot tell: preferences, rules, reasons, places.
        """
        if not (name.strip() and description.strip() and content.strip()):
            raise ToolError("name, description and content must not be blank.")
        file_name, is_new = folder.with_mask(ctx.mask).write(name, description, type, content)
        return f"{'Saved' if is_new else 'Updated'} {file_name}."

    @tool(read_only=True)
    def memory_read(ctx: Context, name: str) -> str:
        """Read a saved note, by its name or file."""
        note = folder.with_mask(ctx.mask).find(name)
        # A character takes at most four bytes, so nothing is cut.
        return recall.format_memory(note, max_bytes=4 * len(note.body))

    return [memory_write, memory_read]


class _MemoryPlugin:
    """Provides the memory tools and `/memory`, and sends relevant notes with each prompt."""

    __name__ = "memory"

    def __init__(self, folder: MemoryFolder, extract: bool, flush: bool) -> None:
        self._folder = folder

        @hookimpl
        async def save(ctx: Context) -> None:
            if not ctx.assignment:  # A subagent's prompt does not come from the user.
                await extract_memories(folder, ctx)

        # The hooks exist only if they are wanted, since a `qi_turn_end` costs each turn an entry.
        if extract:
            self.qi_turn_end = save
        if flush:
            self.qi_compact = save

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return _make_tools(self._folder)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._folder.problems

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        """With each prompt, give the model the index and the notes that are relevant."""
        if prompt is None:
            return None
        if not self._folder.path.is_dir():
            return {"memory": ""}
        if _should_ignore_memory(prompt, ctx):
            return {"memory": _IGNORED, recall.RECALL_FACT: ""}
        memories = await asyncio.to_thread(self._folder.with_mask(ctx.mask).read_all)
        facts = {"memory": f"{_INDEX_INTRO}\n{format_index(memories)}" if memories else ""}
        ranked = await asyncio.to_thread(recall.rank_memories, prompt, memories)
        texts_by_file = recall.texts_to_recall(ranked, ctx.session) if ranked else {}
        if texts_by_file:
            facts[recall.RECALL_FACT] = "\n\n".join(texts_by_file.values())
            await asyncio.to_thread(self._folder.mark_accessed, texts_by_file.keys())
        return facts

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the project's memories, or remove one: forget NAME"
        return [Command(name="memory", description=description, function=self._memory_command)]

    def _memory_command(self, call: Invocation) -> Outcome:
        verb, _, name = call.arguments.partition(" ")
        if verb == "forget" and name:
            try:
                return Outcome(text=f"Removed {self._folder.forget(name.strip()).file_name}.")
            except ToolError as error:
                raise InvalidInput(f"{error} See /memory.") from None
        if verb:
            raise InvalidInput("Use /memory, or /memory forget NAME.")
        rows = [
            (note.name, note.kind, f"{note.updated:%Y-%m-%d}", f"{note.description:.100}")
            for note in self._folder.read_all()
        ]
        if not rows:
            return Outcome(text=f"There are no memories in {self._folder.path}.", data=[])
        keys = ("name", "type", "updated", "description")
        return Outcome(
            table=Table(columns=[key.title() for key in keys], rows=rows),
            text=f"The memories in {self._folder.path}.",
            data=[dict(zip(keys, row, strict=True)) for row in rows],
        )


def _should_ignore_memory(prompt: str, ctx: Context) -> bool:
    """Return whether this prompt, or in a subagent its parent's last, says to ignore memory."""
    if recall.asks_to_ignore_memory(prompt):
        return True
    return bool(ctx.assignment) and recall.last_prompt_ignores_memory(ctx.subagents.session)


def memory(folder: str | os.PathLike[str], *, extract: bool = False, flush: bool = False) -> object:
    """Return the plugin that keeps notes across sessions.

    It has the tools `memory_write` and `memory_read`, and the command `/memory`. With each prompt,
    the model gets an index of the notes, and the text of those that share words with the prompt.

    Args:
        folder: The folder on this machine that holds the notes, as Markdown files. Every session
            of the runtime shares it, and so may other processes.
        extract: Whether to save a "remember that ..." from the user at the end of the turn, if the
            model has not saved a note.
        flush: Whether to save such a request before the history is summarised.
    """
    return _MemoryPlugin(MemoryFolder(Path(folder).expanduser().absolute()), extract, flush)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings, "memory")
    # The hash keeps apart two projects whose folders have the same name.
    digest = hashlib.sha256(os.fsencode(config.project)).hexdigest()
    path = config.user_folder / "memory" / f"{config.project.name[:40]}-{digest[:12]}"
    return [_MemoryPlugin(MemoryFolder(path, config.mask), settings.auto_extract, settings.flush)]
