"""The plugin that makes a tool of each folder whose schema.json names a command to run."""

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
    """The content of a tool's schema.json."""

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


def _load_tool(root: Root, file: Path) -> Tool:
    """Return the tool that a schema.json describes, or raise ConfigError."""
    schema = root.read_json(file, _Schema)
    if schema.name != file.parent.name:
        raise ConfigError(f"{file} is wrong at name: it should be the name of its folder.")
    seconds = schema.timeout_ms / 1000

    async def run(arguments: dict[str, Any], ctx: Context) -> ToolResult:
        context = {"cwd": ctx.workspace.root, "sessionId": ctx.session.id}
        payload = {"version": 1, "input": arguments, "context": context}
        try:
            result = await run_with_json(
                ctx.workspace, schema.execute, file.parent, payload, seconds
            )
        except TimeoutError:
            return ToolResult(f"Timed out after {seconds:g} s.", error="timeout")
        except WorkspaceError as error:
            return ToolResult(str(error), error="tool_error")
        if result.code:
            text = "\n".join(filter(None, [f"exit={result.code}", result.output, result.errors]))
            return ToolResult(text, error="tool_error", exit_code=result.code)
        return _parse_output(result.output)

    try:
        return Tool(
            name=schema.name,
            description=f"{schema.description}\n{schema.jit_hint}".strip(),
            parameters=schema.parameters,
            function=run,
            read_only=schema.is_read_only,
            concurrent=schema.is_concurrency_safe,
            deferred=schema.should_defer,
            timeout=math.inf,  # `run` has a deadline of its own.
            max_result_chars=schema.max_result_chars,
            cost=schema.context_cost,
            replaces=True,
        )
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _parse_output(output: str) -> ToolResult:
    """Return the result that the output of a successful command stands for.

    A JSON object with a boolean `ok` reports success or failure, and has its text in `content` or
    `error`. A JSON string is decoded. Any other output is the result as it is.
    """
    try:
        value = json.loads(output)
    except (ValueError, RecursionError):
        return ToolResult(output)
    if isinstance(value, str):
        return ToolResult(value)
    if not (isinstance(value, dict) and isinstance(value.get("ok"), bool)):
        return ToolResult(output)
    content = value.get("content" if value["ok"] else "error", value)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return ToolResult(text, error=None if value["ok"] else "tool_error")


class _ToolFolders:
    """The plugin, which reads every tool's folder when it is created."""

    __name__ = "tool_folders"

    def __init__(self, roots: Iterable[Root]) -> None:
        self.tools_by_folder: dict[Path, Tool] = {}
        self._notices: list[str] = []
        self._broken_names: set[str] = set()
        """The names whose last folder, the one that should win, could not be loaded."""
        for root in roots:
            for file in find_resources(root, marker="schema.json"):
                folder = file.parent
                try:
                    self.tools_by_folder[folder] = _load_tool(root, file)
                    self._broken_names.discard(folder.name)
                except ConfigError as error:
                    self._broken_names.add(folder.name)
                    self._notices.append(f"A tool is skipped. {error}")

    @hookimpl
    def qi_tools(self) -> Iterable[Tool]:
        return {tool.name: tool for tool in self.tools_by_folder.values()}.values()

    @hookimpl
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        # A broken folder may have been meant to replace a tool with a safer one, so the tool that
        # it would have replaced is withheld too.
        return [tool for tool in tools if tool.name not in self._broken_names]

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._notices


def tool_folders(*folders: str | PathLike[str]) -> object:
    """Return the plugin with a tool for each NAME/schema.json in the folders.

    Such a tool replaces any other tool with the same name. If two folders define a name, the later
    folder wins. A tool's command runs through the workspace.

    The files are read now. An invalid one is skipped with a notice, and any tool that it would have
    replaced is withheld too.
    """
    return _ToolFolders(as_roots(folders))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    plugin = _ToolFolders(config.roots("tools", code=True))
    for folder in plugin.tools_by_folder:
        config.allow_reading(folder)
    return [plugin]
