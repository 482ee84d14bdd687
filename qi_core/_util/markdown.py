"""Putting arbitrary text in a Markdown document, so that none of it is read as markup."""

import re


def fenced(text: str, language: str) -> str:
    """Return the text as a code block, with a fence longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def escaped(line: str) -> str:
    """Return the line with a backslash before each character that could be inline markup."""
    return re.sub(r"[\\`*\[\]<>&#|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
