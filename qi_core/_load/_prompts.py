"""The user's and the project's files of instructions."""

from pathlib import Path

from qi_core.config._files import read_text
from qi_core.errors import ConfigError
from qi_core.extensions._context_files import local_files, project_root


def system_md(cwd: Path, user_folder: Path, confined: bool) -> str | None:
    """Return the project's SYSTEM.md, else the user's. A blank one counts as none."""
    root = project_root(cwd)
    file = (cwd if (cwd / ".qi").is_dir() else root) / ".qi" / "SYSTEM.md"
    if file.is_file():
        # Or a cloned project could have any file of the user's sent to the provider.
        if not file.resolve().is_relative_to(cwd if confined and cwd in file.parents else root):
            raise ConfigError(f"{file} is a link out of the project. Copy its text there instead.")
        if text := (read_text(file) or "").strip():
            return text
    return (read_text(user_folder / "SYSTEM.md") or "").strip() or None


def readable(cwd: Path, user_folder: Path, confined: bool) -> list[Path]:
    """Return the context files, which the model may need to read if it was given only an index."""
    found = local_files(cwd, user_folder.resolve(), confined)
    return [it for it, bound in found if it.is_file() and it.resolve().is_relative_to(bound)]
