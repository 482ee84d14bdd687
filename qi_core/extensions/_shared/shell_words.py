"""Ways to read a shell command line, each of which errs on the safe side.

To allow a command line, every program in it must be plainly visible: see `plain_commands`. To deny
one, it is enough that something in it looks like a forbidden command: see `likely_commands`.
To check a line and then run exactly what was checked, take it apart with `parse_pipelines`.
"""

import fnmatch
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

_WORD = r"""(?:[^\s'"\\$`;&|<>(){}#\x00-\x1f]|'[^']*+'|"[^"\\$`]*+"|\\[^\n]|(?<=[\w'"])\#)++"""
_TOKEN = re.compile(
    r"[ \t]*+(?:"
    r"(?P<harmless_redirect>(?:[12]?>&[12]|[12&]?>>?[ \t]*/dev/null)(?![^ \t\n;&|]))"
    rf"|(?P<separator>&&|\|\||[;|\n])|(?P<word>{_WORD})"
    r")"
)
_RUNS_ANOTHER_COMMAND = re.compile(
    r"(?:\w+=\S*|!|\d*[<>]\S*|if|then|elif|else|while|until|do|time|eval|exec|command|builtin|env|"
    r"sudo|doas|nohup|nice|setsid|stdbuf|timeout|watch|xargs|find|busybox|(?:ba|da|z)?sh) "
)


def plain_commands(line: str) -> list[list[str]] | None:
    """Split a line at `;`, `&&`, `||`, `|` and line ends, and return the words of each command.

    Return None if the line uses any other shell syntax: a substitution, a variable, a redirection
    to a file, a group, a comment or a background job.
    """
    line = line.rstrip(" \t\n")
    commands: list[list[str]] = [[]]
    position = 0
    while position < len(line):
        token = _TOKEN.match(line, position)
        if not token:
            return None
        if token["separator"]:
            commands.append([])
        elif word := token["word"]:
            commands[-1].append(_unquote(word))
        position = token.end()
    return [words for words in commands if words]


def _unquote(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", lambda match: "".join(match.groups("")), word)


def _join_words(words: list[str]) -> str:
    """Join words with spaces. A space inside a word becomes NUL, so one word cannot pass as two."""
    return " ".join(word.replace(" ", "\0") for word in words)


class CommandPrefix:
    """A pattern for the first words of a command, in which `*` stands for any text.

    Raises:
        ValueError: The pattern is not one plain command.
    """

    def __init__(self, pattern: str) -> None:
        commands = plain_commands(re.sub(r"[ :]\*$", "", pattern.strip()))
        if not commands or len(commands) > 1:
            raise ValueError("its pattern must be the start of one plain command")
        # The space makes the last word match whole, so that `ls` is not a prefix of `lsof`.
        glob = _join_words(commands[0]).replace("[", "[[]") + " *"
        self._exact = re.compile(fnmatch.translate(glob))
        self._loose = re.compile(fnmatch.translate(glob.replace("\0", " ")))

    def matches(self, words: list[str]) -> bool:
        """Return True if a command from `plain_commands` starts with this prefix."""
        return bool(self._exact.match(_join_words(words) + " "))

    def may_occur_in(self, line: str) -> bool:
        """Return True if anything in the line that looks like a command starts with this prefix."""
        return any(self._loose.match(text, start) for text, start in likely_commands(line))


def likely_commands(line: str) -> Iterator[tuple[str, int]]:
    """Yield each place in a line where a command may start, as a piece of text and an offset.

    The text has no quotes or backslashes, and has one space after each word.
    """
    unquoted = re.sub(r"""\\\n|['"\\]""", "", line)
    for piece in re.split(r"[;&|(){}`\n]", unquoted):
        program, *arguments = piece.split() or [""]
        text = " ".join([program, *arguments, ""])
        basename_start = program.rfind("/") + 1
        starts = [0, basename_start]
        if any(_RUNS_ANOTHER_COMMAND.match(text, start) for start in starts):
            starts += [gap.end() for gap in re.finditer("[ /]", text)]
        for start in starts:
            yield text, start


# Inside double quotes, a dollar sign is plain text only if nothing that it could expand follows.
_WORD_PART = (
    r"""'(?P<single>[^'\0]*+)'"""
    r"""|"(?P<double>(?:[^"\\$`\0]|\\[^\0]|\$(?=["|) ]|\\[^\n]))*+)\""""
    r"|\\(?P<escaped>[^\0])"
    r"""|(?P<bare>(?:[^ '"\\$`;&|<>(){\x00-\x1f]|\{(?=[\w-]*+\}))++)"""
)
_PIPELINE_TOKEN = (
    r"(?:[ \t]|\\\n)++|#[^\n]*+"
    r"|(?P<redirect>(?:[12]?>&[12]|[12&]?>>?[ \t]*/dev/null)(?![^ \t\n;&|]))"
    r"|(?P<operator>&&|\|\||[;|\n])"
    rf"|(?P<input><[ \t]*+)?(?P<word>(?:{_WORD_PART})++)"
)


class Word(NamedTuple):
    """One word of a command."""

    text: str
    """The word without its quotes."""
    source: str
    """The word quoted so that a shell expands only its wildcards and a leading `~`."""
    has_wildcard: bool


class SimpleCommand(NamedTuple):
    """A program with its arguments, and redirections that write no file, as shell source."""

    words: list[Word]
    redirections: list[str]


class Pipeline(NamedTuple):
    """Commands that are joined by `|`."""

    operator: str
    """What joins the pipeline to the one before it: `&&`, `||` or `;`."""
    commands: list[SimpleCommand]


def parse_pipelines(line: str) -> list[Pipeline]:
    """Split a line into pipelines, commands and words.

    Raises:
        ValueError: The line has other syntax, such as a substitution, a variable, a redirection to
            a file, a group or a background job. The message quotes the place.
    """
    pipelines: list[Pipeline] = []
    command: SimpleCommand | None = None
    operator = ";"
    position = 0
    token_pattern = re.compile(_PIPELINE_TOKEN)
    while position < len(line):
        token = token_pattern.match(line, position)
        if not token or (token["operator"] not in (None, "\n") and not command):
            raise ValueError(f"the shell syntax at {line[position : position + 20]!r}")
        position = token.end()
        if token["operator"] and command:
            command, operator = None, token["operator"].replace("\n", ";")
        if not (token["word"] or token["redirect"]):
            continue
        if not command:
            if operator != "|":
                pipelines.append(Pipeline(operator, []))
            command = SimpleCommand([], [])
            pipelines[-1].commands.append(command)
        _add_token(command, token)
    if not command and operator != ";":
        raise ValueError(f"the {operator} at the end")
    return pipelines


def _add_token(command: SimpleCommand, token: re.Match[str]) -> None:
    if redirect := token["redirect"]:
        # Only some shells know &>. The others would start a background job.
        command.redirections.append(">/dev/null 2>&1" if redirect[0] == "&" else redirect)
        return
    word = _parse_word(token["word"])
    if not token["input"]:
        command.words.append(word)
    elif word.text.startswith(("/dev/tcp", "/dev/udp")):  # bash would open a connection
        raise ValueError(f"the input from {word.text!r:.60}")
    else:
        command.redirections.append(f"<{shlex.quote(word.text)}")


def _parse_word(written: str) -> Word:
    text = source = ""
    has_wildcard = False
    for part in re.finditer(_WORD_PART, written):
        if bare := part["bare"]:
            text += bare
            source += re.sub(r"(?!(?<=\[)[!^])[^\w*?\[\]./-]", r"\\\g<0>", bare)
            has_wildcard = has_wildcard or any(sign in bare for sign in "*?[")
        elif part["escaped"] != "\n":
            double = re.sub(r'\\(?:([$`"\\])|\n)', r"\1", part["double"] or "")
            literal = part["single"] or part["escaped"] or double
            text += literal
            source += "'" + literal.replace("'", r"'\''") + "'"
    if re.match(r"~(?:\\\n)*(?:/|$)", written):
        source = source.removeprefix("\\")
    return Word(text, source or "''", has_wildcard)
