"""Asking about one path of a `Workspace`, which can only list whole folders."""

import posixpath

from qi_core import Workspace


async def kind_at(workspace: Workspace, path: str) -> str | None:
    """Return the `FileInfo.kind` of a resolved path, or None if its folder has no such item.

    Raises WorkspaceError if that folder cannot be listed.
    """
    folder, name = posixpath.split(path)
    items = await workspace.list(f"./{folder}")  # or a folder named ~ would be the home folder
    return next((item.kind for item in items if item.name == name), None)
