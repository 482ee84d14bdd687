"""Parses the patch format that OpenAI's models are trained on.

    *** Begin Patch
    *** Add File: new.txt
    +a line
    *** Update File: old.py
    *** Move to: moved.py
    @@ class Name:
     a line that stays
    -a line that goes
    +a line that comes
    *** End of File
    *** Delete File: gone.txt
    *** End Patch

The grammar is that of `codex-rs/apply-patch` in OpenAI's Codex. A hunk has no line numbers. It is
found by its own lines, after the lines that its `@@` headings name.
"""

import re
from typing import Literal, cast

import attrs

_BEGIN = "*** Begin Patch"
_END = "*** End Patch"
_MOVE = "*** Move to:"
_END_OF_FILE = "*** End of File"
_FILE_HEADING = re.compile(r"\*\*\* (Add|Update|Delete) File: *(\S.*)")
_HEREDOC = re.compile(r"(?:apply_patch *)?<< *['\"]?EOF['\"]?\n(.*)\nEOF", re.DOTALL)
_LINE_NUMBERS = re.compile(r"-\d+(,\d+)? \+\d+(,\d+)? @@.*")

Action = Literal["add", "update", "delete"]


@attrs.define(eq=False, repr=False)
class Hunk:
    """One change to some neighbouring lines of a file."""

    headings: list[str] = attrs.Factory(list)
    """Lines that come before the hunk in the file, such as that of its class."""
    lines: list[str] = attrs.Factory(list)
    """The hunk's lines, each after "-", "+" or a space."""
    at_end: bool = False
    """Whether the hunk's old lines are the last of the file."""
    has_line_numbers: bool = False
    """Whether its heading was that of a unified diff, whose numbers are not trusted."""

    @property
    def old_lines(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def new_lines(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]


@attrs.define(eq=False, repr=False)
class FilePatch:
    """What a patch does to one file. An added file has one hunk, with all of its lines."""

    action: Action
    path: str
    move_to: str | None = None
    hunks: list[Hunk] = attrs.Factory(list)

    @property
    def new_text(self) -> str:
        """The new lines of all the hunks. For an added file, this is its content."""
        return "".join(f"{line}\n" for hunk in self.hunks for line in hunk.new_lines)


def parse_patch(text: str) -> list[FilePatch]:
    """Return what a patch does to each file, or raise ValueError with a message for the model."""
    text = text.replace("\r\n", "\n").strip()
    if heredoc := _HEREDOC.fullmatch(text):  # Some models write the patch as for a shell.
        text = heredoc[1].strip()
    lines = text.split("\n")
    if lines[0].strip() != _BEGIN:
        raise ValueError(f"the patch must start with the line {_BEGIN}")
    if len(lines) < 2 or lines[-1].strip() != _END:
        raise ValueError(f"the patch must end with the line {_END}")
    files: list[FilePatch] = []
    for number, line in enumerate(lines[1:-1], 2):
        try:
            _add_line(files, line)
        except ValueError as error:
            raise ValueError(f"line {number} of the patch, {line!r:.80}, {error}") from None
    if not files:
        raise ValueError("the patch names no file")
    for file in files:
        if file.action == "update":
            for hunk in file.hunks:
                _finish_hunk(file.path, hunk)
            if not (file.hunks or file.move_to):
                raise ValueError(f"the patch has no hunk for {file.path}")
    return files


def _finish_hunk(path: str, hunk: Hunk) -> None:
    """Settle what a hunk's empty lines mean, and check that the hunk says where it belongs."""
    # An empty line is one of the file, unless it only sets off an insertion from what follows.
    if all(line[:1] in ("", "+") for line in hunk.lines):
        while hunk.lines and not hunk.lines[-1]:
            hunk.lines.pop()
    hunk.lines = [line or " " for line in hunk.lines]
    if not hunk.lines:
        raise ValueError(f"a hunk for {path} has no lines")
    if hunk.has_line_numbers and not hunk.old_lines:
        raise ValueError(f"a hunk for {path} has only line numbers. Give the lines around it")


def _add_line(files: list[FilePatch], line: str) -> None:
    """Add a line to the files so far, or raise ValueError to say what is wrong with the line."""
    file = files[-1] if files else None
    # In a hunk, a line that starts with a space is the file's text, whatever it looks like.
    is_in_hunk = file and file.action == "update" and file.hunks
    if heading := _FILE_HEADING.fullmatch(line.rstrip() if is_in_hunk else line.strip()):
        action = cast(Action, heading[1].lower())
        files.append(FilePatch(action, heading[2], hunks=[Hunk()] if action == "add" else []))
    elif file and file.action == "update":
        _add_to_update(file, line)
    elif file and file.action == "add":
        _add_to_new_file(file.hunks[0], line)
    elif line.strip():
        raise ValueError(
            "must be *** Add File: PATH, *** Update File: PATH or *** Delete File: PATH"
        )


def _add_to_new_file(hunk: Hunk, line: str) -> None:
    if line.strip() in ("", _END_OF_FILE):
        hunk.at_end = True
    elif not line.startswith("+"):
        raise ValueError("must start with +, as every line of an added file does")
    elif hunk.at_end:
        raise ValueError("follows a line with no +. An empty line of an added file is a single +")
    else:
        hunk.lines.append(line)


def _add_to_update(file: FilePatch, line: str) -> None:
    hunk = file.hunks[-1] if file.hunks else None
    is_open = hunk is not None and not hunk.at_end
    if line.startswith(_MOVE) and not (file.hunks or file.move_to):
        file.move_to = line.removeprefix(_MOVE).strip()
        if not file.move_to:
            raise ValueError("has no path")
    elif line.startswith("@@"):
        if hunk is None or hunk.lines:
            file.hunks.append(Hunk())
        heading = line.removeprefix("@@").strip()
        if _LINE_NUMBERS.fullmatch(heading):
            file.hunks[-1].has_line_numbers = True
        elif heading.strip("@"):
            file.hunks[-1].headings.append(heading)
    elif hunk and line.rstrip() == _END_OF_FILE:
        hunk.at_end = True
    elif line[:1] not in ("", " ", "-", "+"):
        raise ValueError("must start with @@, a space, - or +")
    elif hunk and is_open:
        hunk.lines.append(line)
    elif line.strip():
        file.hunks.append(Hunk(lines=[line]))  # The first hunk needs no @@.
