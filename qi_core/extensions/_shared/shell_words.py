"""Reading a shell command, in two ways that each err on the safe side.

To allow a command, every program in it must be plain to see. To deny one, a hint is enough.
"""

import fnmatch
import re
from collections.abc import Iterator

_WORD = r"""(?:[^\s'"\\$`;&|<>(){}#\x00-\x1f]|'[^']*+'|"[^"\\$`]*+"|\\[^\n]|(?<=[\w'"])\#)++"""
_TOKEN = re.compile(
    r"[ \t]*+(?:"
    r"(?P<quiet>(?:[12]?>&[12]|[12&]?>>?[ \t]*/dev/null)(?![^ \t\n;&|]))"
    rf"|(?P<joint>&&|\|\||[;|\n])|(?P<word>{_WORD})"
    r")"
)
_RUNS_ANOTHER = re.compile(
    r"(?:\w+=\S*|!|\d*[<>]\S*|if|then|elif|else|while|until|do|time|eval|exec|command|builtin|env|"
    r"sudo|doas|nohup|nice|setsid|stdbuf|timeout|watch|xargs|find|busybox|(?:ba|da|z)?sh) "
)


def plain_commands(line: str) -> list[list[str]] | None:
    """Return the commands that `;`, `&&`, `||`, `|` and line ends join, or None for any more.

    More is a substitution, a variable, a redirection to a file, a group, a comment or a job.
    """
    commands: list[list[str]] = [[]]
    place, line = 0, line.rstrip(" \t\n")
    while place < len(line):
        if not (token := _TOKEN.match(line, place)):
            return None
        if token["joint"]:
            commands.append([])
        elif word := token["word"]:
            commands[-1].append(_unquoted(word))
        place = token.end()
    return [words for words in commands if words]


def _unquoted(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", lambda it: "".join(it.groups("")), word)


def _joined(words: list[str]) -> str:
    """One quoted word, which could be a path, must not pass for several."""
    return " ".join(word.replace(" ", "\0") for word in words)


class CommandPrefix:
    """The first words of a command. `*` stands for any text."""

    def __init__(self, pattern: str) -> None:
        """Raises ValueError for what is not one command."""
        commands = plain_commands(re.sub(r"[ :]\*$", "", pattern.strip()))
        if not commands or len(commands) > 1:
            raise ValueError("its pattern must be the start of one plain command")
        words = _joined(commands[0])
        # The space makes the last word whole: `ls` is no prefix of `lsof`.
        glob = words.replace("[", "[[]") + " *"
        self._exact = re.compile(fnmatch.translate(glob))
        self._loose = re.compile(fnmatch.translate(glob.replace("\0", " ")))

    def matches(self, words: list[str]) -> bool:
        """Whether one of the `plain_commands` starts so."""
        return bool(self._exact.match(_joined(words) + " "))

    def may_occur_in(self, line: str) -> bool:
        """Whether anything that looks like a command starts so, wherever it stands."""
        return any(self._loose.match(text, start) for text, start in likely_commands(line))


def likely_commands(line: str) -> Iterator[tuple[str, int]]:
    """Yield text with a space after each word, and a place in it where a program may be named."""
    bare = re.sub(r"""\\\n|['"\\]""", "", line)
    for piece in re.split(r"[;&|(){}`\n]", bare):
        program, *rest = piece.split() or [""]
        text = " ".join([program, *rest, ""])
        name = program.rfind("/") + 1
        starts = [0, name]
        if _RUNS_ANOTHER.match(text) or _RUNS_ANOTHER.match(text, name):
            starts += [gap.end() for gap in re.finditer("[ /]", text)]
        yield from ((text, start) for start in starts)
