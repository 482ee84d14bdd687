"""The plugin for a project's memory: what stays true from one session to the next."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from annotated_types import Len

from qi_core import Context, Tool, ToolError, hookimpl, tool
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Section
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._memory import _recall
from qi_core.extensions._memory._folder import Folder, Memory, index
from qi_core.extensions._prompted import Prompted

_RECALLED = "qi_core.memory_recalled"
_EXTRACTED = "qi_core.memory_extracted"
_FILE_BYTES, _TURN_FILES, _SESSION_BYTES = 4000, 5, 60_000

_ABOUT = "Notes from earlier sessions. Where the project or the user says otherwise, they lose."
_IGNORED = "The user wants memory ignored for now. Rely on none that you were shown."


class _MemorySettings(Section):
    auto_extract: bool = False
    flush: bool = False


class Settings(Section):
    memory: _MemorySettings = pydantic.Field(default_factory=_MemorySettings)


def _tools(folder: Folder) -> list[Tool]:
    @tool
    def memory_write(
        name: Annotated[str, Len(1, 100)],
        description: Annotated[str, Len(1, 300)],
        type: Literal["user", "feedback", "project", "reference"],
        content: Annotated[str, Len(1, 100_000)],
    ) -> str:
        """Save a note for later sessions, in place of one with that name or description.

        Only for what lasts and the repository cannot tell: preferences, rules, reasons, places.
        """
        if not (name.strip() and description.strip() and content.strip()):
            raise ToolError("name, description and content must not be blank.")
        file, new = folder.write(name, description, type, content)
        return f"{'Saved' if new else 'Updated'} {file}."

    @tool(read_only=True)
    def memory_read(name: str) -> str:
        """Read a saved note, by its name or file."""
        return _recall.shown(found := folder.find(name), 4 * len(found.document.body))

    return [memory_write, memory_read]


class _Memory(Prompted):
    __name__ = "memory"

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self._folder = folder

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return _tools(self._folder)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._folder.problems

    @hookimpl
    async def qi_context(self, ctx: Context) -> dict[str, str] | None:
        if (prompt := self.new_prompt(ctx)) is None:
            return None
        if not self._folder.path.is_dir():
            return {"memory": ""}
        if _recall.wants_none(prompt):
            if (state := ctx.session.state(_RECALLED)) and state["told"]:
                await ctx.append(_RECALLED, {**state, "told": {}})
            return {"memory": _IGNORED, "recalled memory": ""}
        memories = await asyncio.to_thread(self._folder.memories)
        facts = {"memory": f"{_ABOUT}\n{index(memories)}" if memories else ""}
        chosen = await asyncio.to_thread(_recall.relevant, prompt, memories)
        if text := await self._recall(chosen[:_TURN_FILES], ctx):
            facts["recalled memory"] = text
        return facts

    async def _recall(self, chosen: Sequence[Memory], ctx: Context) -> str:
        """Return those that this branch has not been told as they are, within its budget."""
        state, told = ctx.session.state(_RECALLED) or {"bytes": 0, "told": {}}, {}
        for memory in chosen:
            body = memory.document.body.encode(errors="replace")
            version = hashlib.sha256(body).hexdigest()[:12]
            size = min(len(body), _FILE_BYTES, _SESSION_BYTES - state["bytes"])
            if size > 0 and state["told"].get(memory.file) != version:
                told[memory.file] = _recall.shown(memory, size)
                state["told"][memory.file] = version
                state["bytes"] += size
        if told:
            await ctx.append(_RECALLED, state)
            await asyncio.to_thread(self._folder.touch, told)
        return "\n\n".join(told.values())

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
            notices=self._folder.problems,
            data=[dict(zip(columns, row, strict=True)) for row in rows],
        )

    async def _extract(self, ctx: Context) -> None:
        """Save what the user asked to have remembered, in the turns in which the model did not."""
        turns: list[list[str]] = [[]]
        for entry in ctx.session.branch():
            if entry.get("custom_type") == _EXTRACTED:
                turns = [[]]
            elif entry.get("role") == "user" and not entry.get("injected_by"):
                turns += [[]] * entry.starts_turn
                turns[-1] += _recall.to_remember(str(entry.get("content")))
            elif entry.get("tool") == "memory_write" and entry.get("status") == "ok":
                turns[-1].clear()
        try:
            for text in (texts := [text for turn in turns for text in turn]):
                name = text if len(text) <= 60 else f"{text[:50]} {_mark(text)}"
                file, _ = await asyncio.to_thread(self._folder.write, name, text, "user", text)
                ctx.notify(f"Remembered, in {file}.")
        except (ToolError, ConfigError) as error:
            return ctx.notify(str(error))
        return await ctx.append(_EXTRACTED, len(texts)) if texts else None


def _mark(text: str) -> str:
    """Keep two long notes that start alike from replacing each other."""
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def memory(folder: str | os.PathLike[str], *, extract: bool = False, flush: bool = False) -> object:
    """Return the plugin with `memory_write`, `memory_read` and `/memory`, for one folder.

    Every session of the runtime shares it. With `extract`, a "remember that ..." that the model
    did not save is saved at the turn's end; with `flush`, before the history is summarised.
    """
    plugin = _Memory(Folder(Path(folder).expanduser().absolute()))

    @hookimpl
    async def save(ctx: Context) -> None:
        await plugin._extract(ctx)

    # Only if asked for, since a `qi_turn_end` costs each turn an entry.
    for hook, wanted in (("qi_turn_end", extract), ("qi_compact", flush)):
        if wanted:
            setattr(plugin, hook, save)
    return plugin


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given, project = config.read(Settings).memory, config.project
    name = f"{project.name[:40]}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:12]}"
    folder = config.user_folder / "memory" / name
    return [memory(folder, extract=given.auto_extract, flush=given.flush)]
