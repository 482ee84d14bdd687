"""The user's and the project's files of instructions."""

from pathlib import Path

from qi_core.config import Config
from qi_core.config._files import read_text
from qi_core.errors import ConfigError
from qi_core.extensions._context_files import local_files, project_root


def system_md(config: Config, sandboxed: bool) -> str | None:
    """Return the project's SYSTEM.md, else the user's. A blank one counts as none."""
    cwd = config.cwd
    if config.project_folder and (file := config.project_folder / "SYSTEM.md").is_file():
        # Or a cloned project could have any file of the user's sent to the provider.
        bound = cwd if sandboxed and cwd in file.parents else project_root(cwd)
        if not file.resolve().is_relative_to(bound):
            raise ConfigError(f"{file} is a link out of the project. Copy its text there instead.")
        if text := (read_text(file) or "").strip():
            return text
    return (read_text(config.user_folder / "SYSTEM.md") or "").strip() or None


def readable(config: Config, sandboxed: bool) -> list[Path]:
    """Return the context files, which the model may need to read if it was given only an index."""
    found = local_files(config.cwd, config.user_folder.resolve(), sandboxed)
    return [it for it, bound in found if it.is_file() and it.resolve().is_relative_to(bound)]
