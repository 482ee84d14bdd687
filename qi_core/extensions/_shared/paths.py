"""Asking about one path of a `Workspace`, which can only list whole folders."""

import functools
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from qi_core import Workspace


async def kind_at(workspace: Workspace, path: str) -> str | None:
    """Return the `FileInfo.kind` of a resolved path, or None if its folder has no such item.

    Raises WorkspaceError if that folder cannot be listed.
    """
    folder, name = posixpath.split(path)
    items = await workspace.list(f"./{folder}")  # or a folder named ~ would be the home folder
    return next((item.kind for item in items if item.name == name), None)


if TYPE_CHECKING:
    import pathspec

_MATCH_SECONDS = 0.25
_MAX_ALTERNATIVES = 256


def compile_globs(lines: Iterable[str]) -> "pathspec.GitIgnoreSpec":
    """Pass over bad lines, as git does. A match that backtracks too long raises TimeoutError."""
    import pathspec
    import regex

    patterns = []
    for line in lines:
        with suppress(ValueError, re.error, regex.error):
            for pattern in pathspec.GitIgnoreSpec.from_lines([line], backend="simple").patterns:
                if pattern.regex is not None:
                    # pathspec's own `re` takes no deadline, and *a*a*a*... can run for hours.
                    search = regex.compile(pattern.regex.pattern).search
                    timed = functools.partial(search, timeout=_MATCH_SECONDS)
                    pattern.regex = cast(Any, SimpleNamespace(search=timed))
                    patterns.append(pattern)
    return pathspec.GitIgnoreSpec(patterns, backend="simple")


def glob_variants(pattern: str) -> list[str]:
    """Return what a model may mean: each choice in braces, and brackets as part of a name."""
    done, todo = list[str](), [pattern]
    while todo and len(done) < _MAX_ALTERNATIVES:
        glob = todo.pop()
        if braces := re.search(r"\{([^{},]*,[^{}]*)\}", glob):
            head, tail = glob[: braces.start()], glob[braces.end() :]
            todo += [head + choice + tail for choice in braces[1].split(",")]
        else:
            done.append(glob)
    return done + [glob.replace("[", r"\[") for glob in done if "[" in glob]
