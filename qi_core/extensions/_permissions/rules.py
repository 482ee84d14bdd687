"""One rule of a policy: a tool, and perhaps a pattern for one of its arguments."""

import fnmatch
import json
import posixpath
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from qi_core import Tool, ToolCall, Workspace
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared.git import WORKTREES_FOLDER
from qi_core.extensions._shared.paths import compile_globs, glob_variants
from qi_core.extensions._shared.shell_words import CommandPrefix, plain_commands
from qi_core.extensions._shared.tool_names import matches_name_or_alias, similar_name

_FORM = re.compile(r"([\w*?-]+)(?:(?:\.(\w+))?\((.+)\))?", re.DOTALL)
_ON_FOLDERS = ("ls", "find", "grep", "code_search", "start_preview")
_SHAPING = {"stdin": "", "env": {}, "cwd": "."}
"""Arguments of `bash` with which a command can do more than its words say, and their defaults."""

_CHANGED_PATHS: Mapping[str, Callable[[Mapping[str, Any]], Sequence[object]]] = {
    "write": lambda arguments: [arguments.get("path")],
    "edit": lambda arguments: [arguments.get("path")],
}
"""The tools that change files, each with a function from a call's arguments to those files.

A rule on a path for one of these tools binds them all.
"""
_USUAL_NAMES = {"cmd": "command"}
"""Or the nearest name would be `cwd`, and a user who took that advice would guard nothing."""
_IGNORES_CASE = sys.platform in ("darwin", "win32")
"""Whether `.ENV` usually opens `.env`."""


class Rule:
    """`tool`, `tool(pattern)` or `tool.argument(pattern)`."""

    def __init__(self, text: object) -> None:
        if not (isinstance(text, str) and (parts := _FORM.fullmatch(text.strip()))):
            raise _bad(text, "it must be tool, tool(pattern) or tool.argument(pattern)")
        self.text = text.strip()
        self.tool = parts[1].lower()
        self.argument: str | None = parts[2]
        self.pattern: str | None = None if parts[3] == "*" and not parts[2] else parts[3]
        if self.pattern and self.argument in (None, "command") and self._is_for_shell():
            self._prefix()
        on_path = parts[3] is not None and self.argument in (None, "path")
        self.on_changes = on_path and any(map(self.names, _CHANGED_PATHS))
        """Whether it is about changing a path, whichever tool does that."""

    def _is_for_shell(self) -> bool:
        return self.names("bash") and not {"*", "?"} & {*self.tool}

    def names(self, tool: str) -> bool:
        return matches_name_or_alias(tool, self.tool)

    def wrong_argument(self, tools: Sequence[Tool]) -> str | None:
        """Say why the rule can match no call of the tools that it names, if that is so."""
        named = [tool for tool in tools if self.names(tool.name)]
        known = [*dict.fromkeys(name for tool in named for name in _arguments_of(tool))]
        if not (self.argument and known) or self.argument in known:
            return None
        if meant := similar_name(_USUAL_NAMES.get(self.argument, self.argument), known):
            return f"The permission rule {self.text} matches nothing. Did you mean {meant}?"
        if {"*", "?"} & {*self.tool} or any(map(_takes_any_argument, named)):
            return None
        return (
            f"The permission rule {self.text} matches nothing, because {named[0].name} has no "
            f"argument {self.argument}. Use one of: {', '.join(known)}."
        )

    def subjects(self, call: ToolCall) -> Sequence[str]:
        """Return the names of the arguments that the pattern is for."""
        if self.argument:
            return [self.argument]
        usual = [name for name in ("command", "path", "url") if name in call.arguments]
        return usual[:1] or (["path"] if call.name in _ON_FOLDERS else [*call.arguments])

    async def may_cover(self, call: ToolCall, workspace: Workspace) -> bool:
        """Match broadly, as a rule that denies or asks must."""
        if self.pattern is None:
            return True
        for name in self.subjects(call):
            value = call.arguments.get(name)
            if name == "command" and isinstance(value, str):
                if any(map(self._prefix().may_occur_in, [value, *_fed(call)])):
                    return True
            elif name == "path" and isinstance(value := value or ".", str):
                whole = posixpath.join(workspace.root, posixpath.expanduser(value))
                forms = [posixpath.relpath(whole, workspace.root), await _real(workspace, value)]
                copied = [it for form in forms if form for it in _originals(form, workspace.root)]
                if self.pattern.startswith(("/", "~")):
                    home = _home(workspace.root)
                    forms.append(posixpath.normpath(whole))
                    forms += [_below(home, it) for it in (*forms[:2], *copied) if it]
                forms += copied
                if any(self._fits_path(path, call, workspace, _IGNORES_CASE) for path in forms):
                    return True
            elif any(map(self._fits, _items(value))):
                return True
        return False

    async def covers(self, call: ToolCall, workspace: Workspace) -> bool:
        """Match narrowly, as a rule that allows must. For a shell command, see `starts`."""
        if self.pattern is None:
            return True
        for name in (subjects := self.subjects(call)):
            value = call.arguments.get(name)
            if name == "path" and isinstance(value := value or ".", str):
                if not self._fits_path(await self._narrowly(value, workspace), call, workspace):
                    return False
            elif name == "command" or not (_items(value) and all(map(self._fits, _items(value)))):
                return False
        return bool(subjects)

    async def _narrowly(self, path: str, workspace: Workspace) -> str | None:
        """Only a pattern that leads out of the root is for a further folder of the workspace."""
        real, pattern = await _real(workspace, path), self.pattern or ""
        if real is None or real.partition("/")[0] != ".." or pattern.startswith("../"):
            return real
        return _below(workspace.root, real) if pattern.startswith(("/", "~")) else None

    def starts(self, call: ToolCall, words: list[str]) -> bool:
        """Whether this is a rule for the call's command, and one part of that starts so."""
        return self.subjects(call) == ["command"] and self._prefix().matches(words)

    def _prefix(self) -> CommandPrefix:
        try:
            return CommandPrefix(self.pattern or "*")
        except ValueError as error:
            raise _bad(self.text, str(error)) from None

    def _fits(self, value: object) -> bool:
        text = value if isinstance(value, str) else json.dumps(value)
        return fnmatch.fnmatchcase(text, self.pattern or "*")

    def _fits_path(
        self, path: str | None, call: ToolCall, workspace: Workspace, any_case: bool = False
    ) -> bool:
        pattern = posixpath.expanduser(self.pattern or "*")
        roots = "|".join(map(re.escape, (workspace.root, _home(workspace.root))))
        pattern = re.sub(rf"^(\.|{roots})/", "/", pattern)
        if path is None:
            return False
        if any_case:
            path, pattern = path.lower(), pattern.lower()
        # To look into a folder is to look at anything in it.
        paths = [path, f"{path}/\0"] if call.name in _ON_FOLDERS else [path]
        return any(map(compile_globs(glob_variants(pattern)).match_file, paths))


def changes(call: ToolCall) -> list[ToolCall]:
    """Return one call for each file that this call changes, with only that `path`."""
    paths = _CHANGED_PATHS[call.name](call.arguments) if call.name in _CHANGED_PATHS else ()
    return [
        ToolCall(id=call.id, name=call.name, arguments={"path": path})
        for path in paths
        if isinstance(path, str)
    ]


async def all_allowed(rules: Sequence[Rule], call: ToolCall, workspace: Workspace) -> bool:
    """Whether one rule covers the call, or each part of its shell command has a rule."""
    for rule in rules:
        if await rule.covers(call, workspace):
            return True
    line = call.arguments.get("command")
    shaped = any((call.arguments.get(name) or it) != it for name, it in _SHAPING.items())
    parts = plain_commands(line) if isinstance(line, str) and not shaped else None
    return bool(parts) and all(any(it.starts(call, part) for it in rules) for part in parts or ())


def _arguments_of(tool: Tool) -> Sequence[str]:
    return [*tool.parameters.get("properties", ())]


def _takes_any_argument(tool: Tool) -> bool:
    return any(map(tool.parameters.get, ("patternProperties", "additionalProperties")))


def _below(root: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(root, path))


def _home(root: str) -> str:
    """Return the workspace that a worktree was made for. The same rules hold in both."""
    return root.partition(f"/{WORKTREES_FOLDER}/")[0]


def _originals(path: str, root: str) -> list[str]:
    """Return what a path in a worktree may be the copy of, wherever the repository starts."""
    if not (found := re.match(rf"{re.escape(WORKTREES_FOLDER)}/[^/]+/(.+)", path)):
        return []
    parts = root.split("/")
    prefixes = ("".join(f"{it}/" for it in parts[start:]) for start in range(1, len(parts) + 1))
    return [found[1].removeprefix(it) for it in prefixes if found[1].startswith(it)]


def _fed(call: ToolCall) -> list[str]:
    """Return the other text that a shell may come to run."""
    env = call.arguments.get("env")
    texts = [call.arguments.get("stdin"), *(env.values() if isinstance(env, Mapping) else ())]
    return [it for it in texts if isinstance(it, str)]


async def _real(workspace: Workspace, path: str) -> str | None:
    with suppress(WorkspaceError):
        return await workspace.resolve(path)
    return None


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _bad(text: object, why: str) -> ConfigError:
    return ConfigError(f"{text!r:.80} is not a permission rule: {why}, as in bash(git status).")
