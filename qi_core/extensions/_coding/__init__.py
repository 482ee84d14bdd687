"""The plugin that makes a model a coding agent: a system prompt and eight tools."""

from collections.abc import Iterable, Sequence

from qi_core import Context, Tool, hookimpl
from qi_core.errors import ConfigError
from qi_core.extensions._coding._clarify import clarify
from qi_core.extensions._coding._files import edit, ls, read, write
from qi_core.extensions._coding._prompt import default_parts
from qi_core.extensions._coding._search import find, grep
from qi_core.extensions._coding._shell import shell_tool

_TOOLS = {it.name: it for it in (read, ls, find, grep, write, edit, shell_tool("bash"), clarify)}


class _Coding:
    def __init__(self, prompt: str | None, tools: Sequence[Tool]) -> None:
        self._prompt = prompt
        self._tools = tools

    @hookimpl
    def qi_tools(self) -> Sequence[Tool]:
        return self._tools

    @hookimpl
    def qi_instructions(self, tools: Sequence[Tool], ctx: Context) -> dict[str, str] | None:
        if self._prompt == "":
            return None
        parts = default_parts(tools) if self._prompt is None else {"rules": self._prompt}
        return {**parts, "workspace": f"Working directory: {ctx.workspace.root}"}


def coding(
    *, prompt: str | None = None, tools: Iterable[str] | None = None, shell: str | None = None
) -> object:
    """Return the plugin with `read`, `ls`, `find`, `grep`, `write`, `edit`, `bash` and `clarify`.

    `prompt` replaces the system prompt, which the working directory follows; "" leaves out
    both. `tools` names the tools to keep. `shell` is the program that `bash` runs.
    """
    names = list(_TOOLS if tools is None else tools)
    if unknown := [name for name in names if name not in _TOOLS]:
        raise ConfigError(f"{unknown[0]!r} is not a coding tool. Choose from {', '.join(_TOOLS)}.")
    every = {**_TOOLS, "bash": shell_tool(shell)} if shell else _TOOLS
    kept = [tool for name, tool in every.items() if name in names]
    return _Coding(prompt, kept)
