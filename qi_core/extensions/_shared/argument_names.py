"""Accepting the argument names that models have learnt from other coding agents.

Claude Code, Codex, opencode and pi each have their own names for the arguments of the same tools.
The values here are for `Tool.normalize`, so the schemas list only our names, and guards and the log
see only our names. An argument that would change what a call means is never dropped in silence.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

from qi_core.types import Json

_PATH = dict.fromkeys(("file_path", "filePath"), "path")
_TEXTS = {
    **dict.fromkeys(("old_string", "oldString", "oldText"), "old_text"),
    **dict.fromkeys(("new_string", "newString", "newText"), "new_text"),
    "replaceAll": "replace_all",
}
_EXTENSIONS_BY_TYPE = {
    "c": "c,h",
    "cpp": "cpp,cc,cxx,hpp,hh,hxx,h",
    "csharp": "cs",
    "javascript": "js,jsx,mjs,cjs",
    "js": "js,jsx,mjs,cjs,vue",
    "kotlin": "kt,kts",
    "markdown": "md,markdown,mdx",
    "py": "py,pyi",
    "python": "py,pyi",
    "ruby": "rb",
    "rust": "rs",
    "sh": "sh,bash,zsh",
    "ts": "ts,tsx,mts,cts",
    "typescript": "ts,tsx,mts,cts",
    "yaml": "yaml,yml",
}
"""The file types of ripgrep that are more than the one extension of the same name."""
_BLOCK_MILLISECONDS = 30_000
_NO_LIMIT = 1_000_000
_LONG_SECONDS = 4000


class ArgumentNames:
    """Translates the arguments of one tool's calls.

    Args:
        aliases: Our name for each of the other names.
        ignored: Arguments that make no difference to what the tool does here.
        ignored_if_off: Arguments that we lack, and that make no difference if false or 0.
        convert: Changes, in place, the arguments that need more than a new name.
    """

    def __init__(
        self,
        aliases: Mapping[str, str],
        *,
        ignored: Collection[str] = (),
        ignored_if_off: Collection[str] = (),
        convert: Callable[[Json], None] | None = None,
    ) -> None:
        self._aliases = aliases
        self._ignored = ignored
        self._ignored_if_off = ignored_if_off
        self._convert = convert

    def __call__(self, arguments: Json) -> Json:
        ours: Json = {}
        for name, value in arguments.items():
            if name in self._ignored or (name in self._ignored_if_off and not value):
                continue
            if name not in self._aliases:
                _put(ours, name, value)
            elif value is not None:
                _put(ours, self._aliases[name], value)
        if self._convert:
            self._convert(ours)
        return ours


def _put(arguments: Json, name: str, value: Any) -> None:
    """Set an argument, or raise ValueError if another name has already given it another value."""
    earlier = arguments.get(name)
    if earlier is None:
        arguments[name] = value
    elif value is not None and value != earlier:
        raise ValueError(f"{name} is given twice, under two names and with different values")


def _pop_number(arguments: Json, name: str) -> int | None:
    value = arguments.pop(name, None)
    if value is not None and not re.fullmatch(r"\d{1,15}(\.0)?", str(value)):
        raise ValueError(f"{name} must be a whole number, from 0 up")
    return None if value is None else int(float(value))


def _convert_line_range(arguments: Json) -> None:
    offset = _pop_number(arguments, "offset")
    if offset is not None:
        _put(arguments, "start_line", max(offset, 1))  # All four count from 1, but some allow 0.
    if limit := _pop_number(arguments, "limit"):
        start_line = _pop_number(arguments, "start_line")
        if start_line is not None:
            arguments["start_line"] = start_line
        _put(arguments, "end_line", (start_line or 1) + limit - 1)


def _convert_search(arguments: Json) -> None:
    mode = arguments.pop("output_mode", None)
    if mode == "files_with_matches":
        _put(arguments, "files_only", True)
    elif mode not in (None, "content"):
        raise ValueError("grep gives lines, or with files_only paths. To count, use a command")
    head_limit = _pop_number(arguments, "head_limit")
    if head_limit is not None:
        _put(arguments, "max_count", head_limit or _NO_LIMIT)
    if file_type := arguments.pop("type", None):
        if arguments.get("glob"):
            raise ValueError("give one glob that includes the type, such as src/**/*.py")
        extensions = _EXTENSIONS_BY_TYPE.get(str(file_type), str(file_type))
        arguments["glob"] = f"*.{{{extensions}}}" if "," in extensions else f"*.{extensions}"


def _convert_edits(arguments: Json) -> None:
    edits = arguments.pop("edits", None)
    if edits is None:
        return
    if isinstance(edits, str):
        edits = json.loads(edits)
    if not (edits and isinstance(edits, list) and all(isinstance(item, dict) for item in edits)):
        raise ValueError("edits must be a list of objects, each with old_text and new_text")
    first, *others = map(ArgumentNames(_TEXTS), edits)
    for name, value in first.items():
        _put(arguments, name, value)
    if others:
        if arguments.get("replace_all") and "replace_all" not in first:
            others = [{"replace_all": True, **other} for other in others]
        _put(arguments, "more_edits", others)


def _convert_wait(arguments: Json) -> None:
    blocks = arguments.pop("block", None)
    if blocks is not None:
        milliseconds = _pop_number(arguments, "timeout") or _BLOCK_MILLISECONDS
        if blocks:
            _put(arguments, "wait", milliseconds / 1000)


def shell_names(max_timeout: float) -> ArgumentNames:
    """Return the names for `bash`, whose longest timeout in seconds is `max_timeout`."""

    def convert(arguments: Json) -> None:
        words = arguments.get("command")
        if words and isinstance(words, list) and all(isinstance(word, str) for word in words):
            has_script = len(words) == 3 and re.fullmatch(
                r"(.*/)?(ba)?sh -l?c", " ".join(words[:2])
            )
            arguments["command"] = words[2] if has_script else shlex.join(words)
        # Claude Code and opencode count milliseconds under our name. But a job may run for hours.
        timeout = arguments.get("timeout")
        is_too_long = isinstance(timeout, int | float) and timeout > max(max_timeout, _LONG_SECONDS)
        if is_too_long and arguments["timeout"] % 1000 == 0 and not arguments.get("background"):
            arguments["timeout"] /= 1000
        if posixpath.basename(str(arguments.get("shell"))) in ("bash", "sh"):
            del arguments["shell"]
        if milliseconds := _pop_number(arguments, "timeout_ms"):
            _put(arguments, "timeout", milliseconds / 1000)

    return ArgumentNames(
        {"cmd": "command", "workdir": "cwd", "run_in_background": "background"},
        ignored=(
            *("description", "justification", "login", "max_output_tokens", "yield_time_ms"),
            # These ask to leave the sandbox, which no call can.
            *("dangerouslyDisableSandbox", "sandbox_permissions", "with_escalated_permissions"),
            *("allowed_domains", "prefix_rule"),
        ),
        ignored_if_off=("tty",),
        convert=convert,
    )


READ = ArgumentNames(_PATH, ignored=("allow_large",), convert=_convert_line_range)
WRITE = ArgumentNames(_PATH)
EDIT = ArgumentNames({**_PATH, **_TEXTS}, convert=_convert_edits)
APPLY_PATCH = ArgumentNames(dict.fromkeys(("patchText", "patch"), "input"))
LS = ArgumentNames({"dir_path": "path"}, ignored=("limit", "ignore"))
FIND = ArgumentNames({}, ignored=("limit",))
GREP = ArgumentNames(
    {
        "include": "glob",
        "limit": "max_count",
        "ignoreCase": "ignore_case",
        "-i": "ignore_case",
        "-A": "after",
        "-B": "before",
        "-C": "context",
    },
    ignored=("-n",),
    ignored_if_off=("-o", "multiline", "offset"),
    convert=_convert_search,
)
JOB = ArgumentNames(
    dict.fromkeys(("job_id", "task_id", "shell_id", "bash_id"), "id"),
    ignored=("lines",),
    convert=_convert_wait,
)
TASK = ArgumentNames({"taskId": "id"})
SKILL = ArgumentNames({"skill": "name", "args": "arguments"})
AGENT = ArgumentNames({"message": "prompt", "agent_type": "subagent_type"})
WEB_FETCH = ArgumentNames({}, ignored=("prompt", "format", "timeout"))
