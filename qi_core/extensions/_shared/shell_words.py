"""Two ways to read a shell command line, each of which errs on the safe side.

To allow a command line, every program in it must be plainly visible: see `plain_commands`. To deny
one, it is enough that something in it looks like a forbidden command: see `likely_commands`.
"""

import fnmatch
import re
from collections.abc import Iterator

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
