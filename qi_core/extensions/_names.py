"""Other agents' names for the coding tools, which their users' files go on using."""

Q_CODE_TOOLS = {
    "read_file": "read",
    "write_file": "write",
    "edit_file": "edit",
    "list_directory": "ls",
    "glob": "find",
    "f": "bash",
}


def is_called(tool: str, given: str) -> bool:
    """Whether a name in a user's file means that tool, as `Bash` and `f` mean `bash`."""
    return tool.lower() in (given.lower(), Q_CODE_TOOLS.get(given.lower()))
