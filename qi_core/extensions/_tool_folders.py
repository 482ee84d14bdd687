"""The plugin that makes a tool of each folder with a schema.json and a command."""

import json
import math
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from qi_core import Context, Tool, ToolResult, hookimpl
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared.programs import run_with_json
from qi_core.extensions._shared.resources import as_roots, find_resources


class _Schema(Section):
    name: str
    description: str
    parameters: dict[str, Any]
    execute: str = Field(min_length=1)
    is_read_only: bool = False
    is_concurrency_safe: bool = False
    should_defer: bool = False
    timeout_ms: PositiveInt = 120_000
    max_result_chars: PositiveInt | None = None
    context_cost: Literal["low", "medium", "high"] | None = None
    jit_hint: str = ""


def _tool(root: Root, file: Path) -> Tool:
    schema = root.read_json(file, _Schema)
    if schema.name != file.parent.name:
        raise ConfigError(f"{file} is wrong at name: it should be that of its folder.")
    seconds = schema.timeout_ms / 1000

    async def run(arguments: dict[str, Any], ctx: Context) -> ToolResult:
        context = {"cwd": ctx.workspace.root, "sessionId": ctx.session.id}
        payload = {"version": 1, "input": arguments, "context": context}
        try:
            done = await run_with_json(ctx.workspace, schema.execute, file.parent, payload, seconds)
        except TimeoutError:
            return ToolResult(f"Timed out after {seconds:g} s.", error="timeout")
        except WorkspaceError as error:
            return ToolResult(str(error), error="tool_error")
        if done.code:
            text = "\n".join(filter(None, [f"exit={done.code}", done.output, done.errors]))
            return ToolResult(text, error="tool_error", exit_code=done.code)
        return _result(done.output)

    try:
        return Tool(
            name=schema.name,
            description=f"{schema.description}\n{schema.jit_hint}".strip(),
            parameters=schema.parameters,
            function=run,
            read_only=schema.is_read_only,
            concurrent=schema.is_concurrency_safe,
            deferred=schema.should_defer,
            timeout=math.inf,
            max_result_chars=schema.max_result_chars,
            cost=schema.context_cost,
            replaces=True,
        )
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _result(output: str) -> ToolResult:
    """An object with `ok` is a verdict, with the text in `content` or `error`."""
    try:
        value = json.loads(output)
    except (ValueError, RecursionError):
        return ToolResult(output)
    if not (isinstance(value, dict) and isinstance(value.get("ok"), bool)):
        return ToolResult(value if isinstance(value, str) else output)
    said = value.get("content" if value["ok"] else "error", value)
    text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
    return ToolResult(text, error=None if value["ok"] else "tool_error")


class _ToolFolders:
    __name__ = "tool_folders"

    def __init__(self, roots: Iterable[Root]) -> None:
        self.tools: dict[Path, Tool] = {}
        self._problems: list[str] = []
        self._broken: set[str] = set()
        for root in roots:
            for file in find_resources(root, marker="schema.json"):
                try:
                    self.tools[file.parent] = _tool(root, file)
                    self._broken.discard(file.parent.name)
                except ConfigError as error:
                    self._broken.add(file.parent.name)
                    self._problems.append(f"A tool is skipped. {error}")

    @hookimpl
    def qi_tools(self) -> Iterable[Tool]:
        return {it.name: it for it in self.tools.values()}.values()

    @hookimpl
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        """Withhold the tool that a broken folder was to replace, perhaps with a safer one."""
        return [tool for tool in tools if tool.name not in self._broken]

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._problems


def tool_folders(*folders: str | PathLike[str]) -> object:
    """Return the plugin with a tool for each NAME/schema.json in the folders.

    Such a tool replaces any other of its name, and a later folder's wins. Its command runs through
    the workspace. The files are read now, and one that is wrong is skipped with a notice, along
    with any tool that it was to replace.
    """
    return _ToolFolders(as_roots(folders))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    plugin = _ToolFolders(config.roots("tools", code=True))
    for folder in plugin.tools:
        config.allow_reading(folder)
    return [plugin]
