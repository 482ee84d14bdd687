"""The tool names of the agent q-code, which settings, hooks and eval cases may use."""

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
"""Our name for each tool, by q-code's name for it."""
