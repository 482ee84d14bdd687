"""Other agents' names for the coding tools, which their users' files go on using."""

import re
from collections.abc import Iterable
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


def is_called(tool: str, given: str) -> bool:
    """Whether a user's name or pattern means that tool, as `Bash`, `f` and `b*` mean `bash`."""
    return fnmatchcase(tool.lower(), given.lower()) or Q_CODE_TOOLS.get(given.lower()) == tool


def tool_names(written: Iterable[str]) -> list[str]:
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
