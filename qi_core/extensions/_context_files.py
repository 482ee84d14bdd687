"""The plugin that puts AGENTS.md and its kin into the system prompt."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from qi_core import Context, Workspace, hookimpl
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces import LocalWorkspace

_NAMES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "AGENT.md", "CLAUDE.md", "CLAUDE.MD")
_FILE_BYTES = 1_000_000
_LINE_CHARS = 300

_PREFACE = (
    "The user's standing instructions follow, from the most general file to the nearest. Where "
    "they disagree, the later one wins."
)
_RULE = re.compile(
    r"\b(must|never|always|shall|should|required?|forbidden|do not|don't|avoid|important)\b"
    r"|必须|禁止|不要|不得|不能|务必|严禁|应当|一律",
    re.I,
)
_RULE_HEADING = re.compile(
    r"\b(rules?|conventions?|constraints?|guidelines?)\b|规则|规范|纪律|约定", re.I
)


def project_root(folder: Path) -> Path:
    """Return the nearest folder that holds `.git`, or else the folder itself."""
    return next((it for it in (folder, *folder.parents) if os.path.exists(it / ".git")), folder)


def _first_in(folder: Path) -> list[Path]:
    return [folder / name for name in _NAMES if os.path.isfile(folder / name)][:1]


def local_files(cwd: Path, user_folder: Path | None) -> Iterator[tuple[Path, Path]]:
    """Yield each file, the most general first, with the folder that a link may not lead out of."""
    if user_folder:
        # The user's own file may well be a link into their dotfiles.
        yield from ((file, file.resolve().parent) for file in _first_in(user_folder))
    root = project_root(cwd)
    for folder in reversed([cwd, *cwd.parents]):
        if folder.is_relative_to(root) and folder != user_folder:
            yield from ((file, root) for file in _first_in(folder))


class _ContextFiles:
    def __init__(self, user_folder: Path | None, max_chars: int, rule_chars: int) -> None:
        self._user_folder = user_folder
        self._max_chars = max_chars
        self._rule_chars = rule_chars

    @hookimpl
    async def qi_instructions(self, ctx: Context) -> dict[str, str]:
        parts = {}
        for path, workspace in await self._files(ctx.workspace):
            try:
                data = await workspace.read(path, limit=_FILE_BYTES)
                text = data.decode("utf-8-sig").replace("\r\n", "\n").rstrip()
            except WorkspaceError as error:
                ctx.notify(f"An instruction file is left out: {str(error).split('. Use ')[0]}.")
            except UnicodeDecodeError:
                ctx.notify(f"{path} is left out, since it is not UTF-8. Save it as UTF-8.")
            else:
                if text:
                    body = text if len(text) <= self._max_chars else _digest(text, self._rule_chars)
                    parts[path] = f'<instructions file="{path}">\n{body.lstrip()}\n</instructions>'
        return {"context files": _PREFACE, **parts} if parts else {}

    async def _files(self, workspace: Workspace) -> list[tuple[str, Workspace]]:
        found = [*local_files(Path(workspace.root), self._user_folder)]
        if isinstance(workspace, LocalWorkspace):
            return [(str(file), LocalWorkspace(bound)) for file, bound in found]
        # Its root may be on another machine, where this one's folders say nothing.
        names = {item.name for item in await workspace.list(".") if item.kind != "folder"}
        users = [(str(f), LocalWorkspace(b)) for f, b in found if f.parent == self._user_folder]
        return [*users, *[(name, workspace) for name in _NAMES if name in names][:1]]


def _digest(text: str, room: int) -> str:
    """Cut a long file to the lines that state rules, and its headings with their line numbers."""
    headings: list[tuple[int, str]] = []
    stated: list[str] = []
    listed: list[str] = []
    fenced = in_rules = False
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()[:_LINE_CHARS]
        if line.startswith(("```", "~~~")):
            fenced = not fenced
        elif not fenced and (heading := re.match(r"(#{1,6})\s", line)):
            headings.append((len(heading[1]), f"line {number}: {line}"))
            in_rules = bool(_RULE_HEADING.search(line))
        elif not fenced and line and not line.startswith("|"):
            if in_rules:
                listed.append(line)
            elif _RULE.search(line):
                stated.append(line)
    # Deeper headings go first if there are too many.
    depth = max(
        (d for d in range(1, 7) if sum(len(it) + 1 for of, it in headings if of <= d) <= room),
        default=1,
    )
    rules = _fitting([*dict.fromkeys(listed + stated)], room) or text[:room]
    index = _fitting([line for level, line in headings if level <= depth], room)
    opening = "This file is long, so only its rules are here. Read its sections as you need them."
    return "\n\n".join(filter(None, [opening, rules, index and f"Sections:\n{index}"]))


def _fitting(lines: list[str], room: int) -> str:
    kept: list[str] = []
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            return "\n".join([*kept, f"({len(lines) - len(kept):,} more in the file)"])
        kept.append(line)
    return "\n".join(kept)


def context_files(
    *,
    user_folder: str | os.PathLike[str] | None = None,
    max_chars: int = 16_000,
    rule_chars: int = 1800,
) -> object:
    """Return the plugin that adds AGENTS.md, AGENT.md or CLAUDE.md to the system prompt.

    It takes one from `user_folder`, and one from each folder between the git root and the
    workspace. A file past `max_chars` is cut to `rule_chars` of its rules, and as much of an index.
    """
    if min(max_chars, rule_chars) <= 0:
        raise ConfigError("context_files() takes positive numbers of characters.")
    folder = None if user_folder is None else Path(user_folder).expanduser().resolve()
    return _ContextFiles(folder, max_chars, rule_chars)
