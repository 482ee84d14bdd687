"""Other agents' names for the coding tools, which their users' files go on using."""

import os
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

Q_CODE_TOOLS = {
    "read_file": "read",
    "write_file": "write",
    "edit_file": "edit",
    "list_directory": "ls",
    "glob": "find",
    "f": "bash",
    "f_status": "job_status",
    "f_tail": "job_tail",
    "f_kill": "job_kill",
    "f_list": "job_list",
    "fetch_url": "web_fetch",
    "pick_search": "code_search",
    "teamcreate": "team_create",
    "sendmessage": "send_message",
    "teamdelete": "team_delete",
}

TOOL_ALIASES = {
    **Q_CODE_TOOLS,
    **dict.fromkeys(["shell", "sh", "terminal", "exec", "exec_command", "shell_command"], "bash"),
    **dict.fromkeys(["run_command", "run_shell_command", "run_terminal_cmd"], "bash"),
    **dict.fromkeys(["execute_command", "execute_bash", "powershell"], "bash"),
    **dict.fromkeys(["zsh", "cmd", "command", "execute", "run", "run_shell"], "bash"),
    "local_shell": "bash",
    **dict.fromkeys(["apply_patch", "str_replace_editor", "str_replace_based_edit_tool"], "edit"),
    **dict.fromkeys(["view", "view_file"], "read"),
    **dict.fromkeys(["create_file", "write_to_file"], "write"),
    **dict.fromkeys(["multi_edit", "str_replace", "replace", "replace_in_file"], "edit"),
    **dict.fromkeys(["list_dir", "list_files"], "ls"),
    **dict.fromkeys(["grep_search", "search_files", "search_file_content"], "grep"),
    "fetch": "web_fetch",
    "task": "agent",
}
"""The names that a guard also takes. One that it did not know would leave a tool unguarded."""

_BUILT_IN = {
    *TOOL_ALIASES.values(),
    *("clarify", "read_result", "tool_search", "skill", "web_search", "start_preview"),
    *("memory_read", "memory_write", "enter_plan_mode", "exit_plan_mode", "plan_write"),
    *("todo_write", "task_create", "task_get", "task_list", "task_update"),
}
"""A guard may name one of these although this runtime does not have it."""


def _plain(name: str) -> str:
    """Drop what differs between `WebFetch`, `web-fetch` and `web_fetch`."""
    return name.lower().replace("_", "").replace("-", "")


_MEANINGS = {_plain(theirs): ours for theirs, ours in TOOL_ALIASES.items()}


def matches_name(tool: str, given: str) -> bool:
    """Whether a user's name or pattern spells that tool's own name, as `Bash` and `b*` do."""
    return fnmatchcase(tool.lower(), given.lower())


def matches_name_or_alias(tool: str, given: str) -> bool:
    """Whether a user's name or pattern means that tool, by its own name or by another."""
    if matches_name(tool, given):
        return True
    if given.lower().startswith("mcp__") and matches_name(tool, f"{given}__*"):  # a whole server
        return True
    return _plain(given) == _plain(tool) or _MEANINGS.get(_plain(given)) == tool


def is_unknown_tool(given: str, tools: Collection[str]) -> bool:
    """Whether a guard's name means no tool. MCP tools come and go, and a pattern may match none."""
    if given.lower().startswith("mcp__") or "*" in given or "?" in given:
        return False
    return not any(matches_name_or_alias(tool, given) for tool in (*tools, *_BUILT_IN))


def misspelt_tool(given: str, tools: Collection[str]) -> str | None:
    """Return the tool that a guard's name narrowly misses, if the name means no tool at all."""
    if not is_unknown_tool(given, tools):
        return None
    other_names = {theirs: ours for theirs, ours in TOOL_ALIASES.items() if ours in tools}
    meant = similar_name(given, [*tools, *other_names])
    return meant and (meant if meant in tools else other_names[meant])


def suggest_built_in_tool(given: str) -> str | None:
    """Return the built-in tool that a name stands for, or narrowly misses."""
    called = (
        tool
        for tool in sorted(_BUILT_IN)
        if "*" not in given and matches_name_or_alias(tool, given)
    )
    return next(called, None) or misspelt_tool(given, sorted(_BUILT_IN))


def similar_name(given: str, names: Collection[str]) -> str | None:
    """Return the name that is one slip of the finger away, or two if it is long."""
    for slips, shortest in ((1, 3), (2, 8)):
        for name in names:
            if len(_plain(name)) >= shortest and _is_within(slips, _plain(given), _plain(name)):
                return name
    return None


def _is_within(slips: int, typed: str, meant: str) -> bool:
    """Whether so many letters added, dropped, changed or swapped make one name of the other."""
    same = len(os.path.commonprefix([typed, meant]))
    typed, meant = typed[same:], meant[same:]
    if typed == meant or not slips:
        return typed == meant
    rests = [(typed[1:], meant), (typed, meant[1:]), (typed[1:], meant[1:])]
    if typed[:2] == meant[1::-1]:
        rests.append((typed[2:], meant[2:]))
    return any(_is_within(slips - 1, *rest) for rest in rests)


def parse_tool_names(written: Iterable[str]) -> list[str]:
    """Return our names for a list of tools in a user's file, without any `(pattern)`."""
    text = " ".join(written)
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    names = []
    for word in text.split():
        if re.fullmatch(r"[A-Z][A-Za-z_]*", word):
            names += [word] * (not word.istitle())  # which a tool of the user's may be called
            word = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).lower()
        names.append(Q_CODE_TOOLS.get(word.lower(), word))
    return names
