"""Other agents' names for the coding tools, which their users' files go on using."""

Q_CODE_TOOLS = {
    "read_file": "read",
    "write_file": "write",
    "edit_file": "edit",
    "list_directory": "ls",
    "glob": "find",
    "f": "bash",
}
