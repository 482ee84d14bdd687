"""The plugin that puts AGENTS.md and its kin into the system prompt."""

import asyncio
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from qi_core import Context, Workspace, hookimpl
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace

FILE_NAMES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "AGENT.md", "CLAUDE.md", "CLAUDE.MD")
MANAGED = ("<!-- qi-infra:start -->", "<!-- qi-infra:end -->")
"""The lines around an organisation's rules, which a cut keeps, as far as they have room."""
_MANAGED_CHARS = 16_000
_FILE_BYTES = 1_000_000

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
    return [folder / name for name in FILE_NAMES if os.path.lexists(folder / name)][:1]


def local_files(cwd: Path, user_folder: Path | None, confined: bool) -> Iterator[tuple[Path, Path]]:
    """Yield each file, the most general first, with the folder that a link may not lead out of.

    A `confined` command could make such a link in `cwd`, to be shown what it cannot reach.
    """
    if user_folder:
        # The user's own file may well be a link into their dotfiles.
        yield from ((file, Path(file.anchor)) for file in _first_in(user_folder))
    root = project_root(cwd)
    for folder in reversed([cwd, *cwd.parents]):
        if folder.is_relative_to(root) and folder != user_folder:
            bound = cwd if confined and folder == cwd else root
            yield from ((file, bound) for file in _first_in(folder))


class _ContextFiles:
    __name__ = "context_files"

    def __init__(self, user_folder: Path | None, file_chars: int, rule_chars: int) -> None:
        self._user_folder = user_folder
        self._file_chars = file_chars
        self._rule_chars = rule_chars

    @hookimpl
    async def qi_instructions(self, ctx: Context) -> dict[str, str]:
        parts = {}
        for path, workspace in await self._files(ctx.workspace):
            try:
                data = await workspace.read(path, limit=_FILE_BYTES)
            except WorkspaceError as error:
                cause = str(error).partition(". Use ")[0].rstrip(".")
                ctx.notify(f"An instruction file is left out: {cause}.")
                continue
            text = re.sub("\r\n?", "\n", data.decode("utf-8-sig", "replace")).rstrip()
            if "\0" in text or text.count("\ufffd") > data.count("\ufffd".encode()):
                ctx.notify(f"{path} is left out, since it is not UTF-8. Save it as UTF-8.")
            elif text := ctx.mask(text):
                # A byte for each token of the window is a quarter to a half of it.
                window = ctx.model.context_window or math.inf
                if len(text) > self._file_chars or len(text.encode()) > window:
                    text = await asyncio.to_thread(_digest, text, self._rule_chars)
                parts[path] = f'<instructions file="{path}">\n{text.lstrip()}\n</instructions>'
        return {"context files": _PREFACE, **parts} if parts else {}

    async def _files(self, workspace: Workspace) -> list[tuple[str, Workspace]]:
        confined = isinstance(workspace, SandboxWorkspace)
        found = [*local_files(Path(workspace.root), self._user_folder, confined)]
        if isinstance(workspace, LocalWorkspace):
            return [(str(file), LocalWorkspace(bound)) for file, bound in found]
        # Its root may be on another machine, where this one's folders say nothing.
        names = {item.name for item in await workspace.list(".") if item.kind != "folder"}
        users = [(str(f), LocalWorkspace(b)) for f, b in found if f.parent == self._user_folder]
        return [*users, *[(name, workspace) for name in FILE_NAMES if name in names][:1]]


@functools.lru_cache(maxsize=16)
def _digest(text: str, room: int) -> str:
    """Cut a long file to the paragraphs that state rules, and its headings with their lines."""
    from markdown_it import MarkdownIt

    lines = text.split("\n")
    headings: list[tuple[int, str]] = []
    listed: list[str] = []
    stated: list[str] = []
    in_rules, introduced, done = False, list[str](), 0
    for token in MarkdownIt("commonmark").disable("inline").enable("table").parse(text):
        is_item = token.type == "list_item_open" and token.level == 1
        if not token.map or (token.level and not is_item) or token.map[0] < done:
            continue
        block = "\n".join(lines[slice(*token.map)]).strip()
        if token.type == "heading_open":
            title = f"line {token.map[0] + 1}: {lines[token.map[0]].strip():.100}"
            headings.append((int(token.tag[1]), title))
            in_rules, introduced = bool(_RULE_HEADING.search(block)), []
        elif introduced and introduced[-1].endswith((":", "\uff1a")):
            introduced[-1] += f"\n{block}"  # the list or the command that the rule is about
            introduced, done = [], token.map[1]
        elif (is_item or token.type == "paragraph_open") and (in_rules or _RULE.search(block)):
            introduced = listed if in_rules else stated
            introduced.append(block)
    # Deeper headings go first if there are too many.
    depth = max(
        (d for d in range(1, 7) if sum(len(it) + 1 for of, it in headings if of <= d) <= room),
        default=1,
    )
    rules = _fitting([*dict.fromkeys(listed + stated)], room) or text[:room]
    index = _fitting([line for level, line in headings if level <= depth], room)
    opening = "This file is long, so these are only extracts. Read the sections that you need."
    managed = text.partition(MANAGED[0])[2].rpartition(MANAGED[1])[0].strip()[:_MANAGED_CHARS]
    return "\n\n".join(filter(None, [opening, managed, rules, index and f"Sections:\n{index}"]))


def _fitting(blocks: list[str], room: int) -> str:
    """Keep blocks whole or not at all, since half of a rule may say something else."""
    kept = []
    for block in blocks:
        if len(block) < room:
            kept.append(block)
            room -= len(block) + 1
    more = len(blocks) - len(kept)
    return "\n".join([*kept, f"({more:,} more in the file)"] if more and kept else kept)


def context_files(
    *,
    user_folder: str | os.PathLike[str] | None = None,
    file_chars: int = 16_000,
    rule_chars: int = 1800,
) -> object:
    """Return the plugin that adds AGENTS.md, AGENT.md or CLAUDE.md to the system prompt.

    It takes one from each folder between the git root and the workspace, and reads them anew at
    each turn. One that cannot be read is left out, with a notice.

    Args:
        user_folder: Has the user's own file, which comes first.
        file_chars: A longer file is cut to its rules and an index of its headings.
        rule_chars: The room for those rules, and again for that index.
    """
    if min(file_chars, rule_chars) <= 0:
        raise ConfigError("context_files() takes positive numbers of characters.")
    folder = None if user_folder is None else Path(user_folder).expanduser().resolve()
    return _ContextFiles(folder, file_chars, rule_chars)
