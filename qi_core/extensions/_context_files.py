"""The plugin that puts AGENTS.md and similar instruction files into the system prompt."""

import asyncio
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qi_core import Context, Workspace, hookimpl
from qi_core._util import MB
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.workspaces import LocalWorkspace, SandboxWorkspace

FILE_NAMES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "AGENT.md", "CLAUDE.md", "CLAUDE.MD")
MANAGED = ("<!-- qi-infra:start -->", "<!-- qi-infra:end -->")
"""The markers around an organisation's rules. A shortened file keeps those rules, up to a limit."""
_MANAGED_CHARS = 16_000
_FILE_BYTES = MB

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
    for candidate in (folder, *folder.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return folder


def _instruction_file_in(folder: Path) -> Path | None:
    """Return the first of `FILE_NAMES` that a folder has."""
    return next((folder / name for name in FILE_NAMES if os.path.lexists(folder / name)), None)


def local_files(cwd: Path, user_folder: Path | None, confined: bool) -> Iterator[tuple[Path, Path]]:
    """Yield each instruction file on this machine with its boundary, the most general file first.

    If the file is a link, it must not lead out of its boundary. `confined` says that commands run
    in a sandbox. Such a command could make a link in `cwd`, to be shown a file that it cannot
    read, so the boundary of the file in `cwd` is then `cwd` itself.
    """
    if user_folder and (file := _instruction_file_in(user_folder)):
        # The user's own file may lead anywhere, because it is often a link into their dotfiles.
        yield file, Path(file.anchor)
    root = project_root(cwd)
    for folder in reversed([cwd, *cwd.parents]):
        if not folder.is_relative_to(root) or folder == user_folder:
            continue
        if file := _instruction_file_in(folder):
            boundary = cwd if confined and folder == cwd else root
            yield file, boundary


class _ContextFiles:
    """The plugin that `context_files` returns."""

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
                # A file with as many bytes as the window has tokens fills 25% to 50% of the window.
                window = ctx.model.context_window or math.inf
                if len(text) > self._file_chars or len(text.encode()) > window:
                    text = await asyncio.to_thread(_shorten, text, self._rule_chars)
                parts[path] = f'<instructions file="{path}">\n{text.lstrip()}\n</instructions>'
        return {"context files": _PREFACE, **parts} if parts else {}

    async def _files(self, workspace: Workspace) -> list[tuple[str, Workspace]]:
        """Return the path of each instruction file, with the workspace to read it through."""
        confined = isinstance(workspace, SandboxWorkspace)
        local = list(local_files(Path(workspace.root), self._user_folder, confined))
        if isinstance(workspace, LocalWorkspace):
            return [(str(file), LocalWorkspace(boundary)) for file, boundary in local]
        # The workspace may be on another machine, so the only local file that counts is the user's.
        files: list[tuple[str, Workspace]] = [
            (str(file), LocalWorkspace(boundary))
            for file, boundary in local
            if file.parent == self._user_folder
        ]
        names = {item.name for item in await workspace.list(".") if item.kind != "folder"}
        for name in FILE_NAMES:
            if name in names:
                return [*files, (name, workspace)]
        return files


class _Heading(NamedTuple):
    """A heading of a Markdown file, with its line for the index of sections."""

    level: int
    index_line: str


@functools.lru_cache(maxsize=16)
def _shorten(text: str, room: int) -> str:
    """Cut a long file down to its rules and an index of its headings, of `room` characters each."""
    rules, headings = _find_rules_and_headings(text)
    opening = "This file is long, so these are only extracts. Read the sections that you need."
    managed = text.partition(MANAGED[0])[2].rpartition(MANAGED[1])[0].strip()[:_MANAGED_CHARS]
    parts = [opening, managed, _join_within(rules, room) or text[:room]]
    if index := _index_of_sections(headings, room):
        parts.append(f"Sections:\n{index}")
    return "\n\n".join(part for part in parts if part)


def _find_rules_and_headings(text: str) -> tuple[list[str], list[_Heading]]:
    """Return the paragraphs and list items of a Markdown text that state rules, and its headings.

    The rules under a heading such as "Conventions" come first. Those that are recognised only by a
    word such as "must" follow.
    """
    from markdown_it import MarkdownIt

    lines = text.split("\n")
    headings: list[_Heading] = []
    rules_by_heading: list[str] = []
    rules_by_wording: list[str] = []
    in_rules_section = False
    last_extended: list[str] = []  # The list that ends with the latest rule, if that may continue.
    consumed_lines = 0
    for token in MarkdownIt("commonmark").disable("inline").enable("table").parse(text):
        is_item = token.type == "list_item_open" and token.level == 1
        if not token.map or (token.level and not is_item) or token.map[0] < consumed_lines:
            continue
        is_prose = is_item or token.type == "paragraph_open"
        start, end = token.map
        block = "\n".join(lines[start:end]).strip()
        if token.type == "heading_open":
            index_line = f"line {start + 1}: {lines[start].strip():.100}"
            headings.append(_Heading(int(token.tag[1]), index_line))
            in_rules_section = bool(_RULE_HEADING.search(block))
            last_extended = []
        elif last_extended and last_extended[-1].endswith((":", "\uff1a")):
            # A rule that ends in a colon includes the list or the command that it introduces.
            last_extended[-1] += f"\n{block}"
            last_extended = []
            consumed_lines = end
        elif is_prose and (in_rules_section or _RULE.search(block)):
            last_extended = rules_by_heading if in_rules_section else rules_by_wording
            last_extended.append(block)
    return list(dict.fromkeys(rules_by_heading + rules_by_wording)), headings


def _index_of_sections(headings: list[_Heading], room: int) -> str:
    """Return a line for each heading. If they do not all fit, the deepest levels are left out."""
    for max_level in range(6, 0, -1):
        lines = [heading.index_line for heading in headings if heading.level <= max_level]
        if sum(len(line) + 1 for line in lines) <= room:
            break
    return _join_within(lines, room)


def _join_within(blocks: list[str], room: int) -> str:
    """Join the blocks that fit. A block is never cut, since half a rule may mean something else."""
    kept = []
    for block in blocks:
        if len(block) < room:
            kept.append(block)
            room -= len(block) + 1
    omitted = len(blocks) - len(kept)
    if kept and omitted:
        kept.append(f"({omitted:,} more in the file)")
    return "\n".join(kept)


def context_files(
    *,
    user_folder: str | os.PathLike[str] | None = None,
    file_chars: int = 16_000,
    rule_chars: int = 1800,
) -> object:
    """Return the plugin that adds AGENTS.md, AGENT.md or CLAUDE.md to the system prompt.

    It takes one file from each folder between the git root and the workspace, and reads the files
    again at each turn. A file that cannot be read is left out, with a notice.

    Args:
        user_folder: The folder that has the user's own file, which comes first.
        file_chars: A file longer than this is cut down to its rules and an index of its headings.
        rule_chars: The most characters for those rules. The index gets the same number.
    """
    if min(file_chars, rule_chars) <= 0:
        raise ConfigError("context_files() takes positive numbers of characters.")
    folder = None if user_folder is None else Path(user_folder).expanduser().resolve()
    return _ContextFiles(folder, file_chars, rule_chars)
