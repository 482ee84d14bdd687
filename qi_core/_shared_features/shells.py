"""How to run a command in a shell, for the `bash` tool and for a chat's `!command`."""

import shutil
import sys
from pathlib import Path, PureWindowsPath

_POWERSHELL_FLAGS = ["-NoProfile", "-NonInteractive", "-Command"]
_FLAGS = {"pwsh": _POWERSHELL_FLAGS, "powershell": _POWERSHELL_FLAGS}
_POSIX_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")

UNATTENDED_ENV = {
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
}
"""Environment variables that keep a command from waiting for an editor, a pager or a password."""


def default_program() -> str:
    if sys.platform != "win32":
        return "bash"
    # This is untested. The `bash` on PATH is often WSL's, which sees a different file system.
    git_folders = Path(shutil.which("git") or "").parents
    candidates = [str(folder / "bin" / "bash.exe") for folder in git_folders]
    for candidate in [*candidates, "pwsh"]:
        if path := shutil.which(candidate):
            return path
    return "powershell"


def shell_name(program: str) -> str:
    return PureWindowsPath(program).stem.lower()


def is_posix_shell(program: str) -> bool:
    return shell_name(program) in _POSIX_SHELLS


def command_line(program: str | None, command: str) -> list[str]:
    """Return the arguments that run a command in a shell. None means the default shell."""
    program = program or default_program()
    return [program, *_FLAGS.get(shell_name(program), ["-c"]), command]
