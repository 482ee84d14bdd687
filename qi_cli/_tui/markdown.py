"""Rendering of a model's Markdown. It hides nothing: HTML, images and definitions stay text."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar
from urllib.parse import unquote

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.syntax import Syntax
from rich.text import Text

_PARSER = MarkdownIt("js-default").disable(["image", "reference", "entity"])
_MAX_NESTING = 12
_MAX_HIGHLIGHTED_CHARS = 20_000
_WORD = re.compile(r"[^\W\d_]+")
_BLOCK_START = re.compile(r"(?!\d+[.)] )\S")
"""A line that can start a block. A numbered item cannot, as its number depends on earlier ones."""
_FENCE = re.compile(r"\s*(?:[-*+] +|\d+[.)] +)?(`{3,}(?!.*`)|~{3,})")
_REFERENCE = re.compile(
    r"""(?<![\w./~@#-])(?:
        https?://[^\s<>"'`]*[\w/=]
        | \#\d+\b                               # an issue
        | (?:~|\.\.?)?/[\w./-]*\w(?::\d+){0,2}   # a path that starts as one
        | [\w.-]+/[\w./-]*\.[a-z]\w*(?::\d+){0,2}  # or that ends in a suffix, unlike and/or
        | [\w.-]+\.[a-z]\w{0,9}(?::\d+){1,2}     # a file and a line
    )""",
    re.VERBOSE | re.ASCII,
)
"""The URLs, issue numbers and paths that are highlighted in a paragraph."""


class _Paragraph(markdown.Paragraph):
    """A paragraph with its references highlighted."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.highlight_regex(_REFERENCE, "accent")
        yield from super().__rich_console__(console, options)


class _Heading(markdown.Heading):
    """A heading that is aligned left at every level."""

    LEVEL_ALIGN: ClassVar = {}


class _Code(markdown.CodeBlock):
    """An indented code block with no background of its own."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = highlight_code(str(self.text).rstrip(), self.lexer_name, self.theme)
        yield Padding(code, (0, 0, 0, 2))


class _Table(markdown.TableElement):
    """A table that wraps long words, which a narrow window would otherwise truncate."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    """Rich's Markdown, with the elements above."""

    elements: ClassVar = {
        **markdown.Markdown.elements,
        "paragraph_open": _Paragraph,
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }


def highlight_code(text: str, language: str, theme: str) -> Text:
    language = language if len(text) < _MAX_HIGHLIGHTED_CHARS else "text"
    coloured = Syntax("", language, theme=theme, background_color="default").highlight(text)
    coloured.rstrip()
    coloured.style = ""
    coloured.justify = "default"
    coloured.no_wrap = False
    return coloured


def render_markdown(text: str, theme: str) -> markdown.Markdown | Text:
    """Return text as Markdown, or as plain text if rendering could lose a word.

    The parser drops a table's surplus cells, for example, and deep nesting leaves no room.
    """
    rendered = _Markdown("", code_theme=theme, hyperlinks=False)
    rendered.parsed = _PARSER.parse(text)
    visible = []
    for block in rendered.parsed:
        for token in block.children or [block]:
            if token.markup == "__":  # This is far more often part of __init__ than an emphasis.
                token.type = "text"
                token.tag = ""
                token.nesting = 0
                token.content = "__"
            language = token.info.partition(" ")[0] if token.content.strip() else ""
            visible += [token.content, language, unquote(str(token.attrs.get("href", "")))]
    lost_words = Counter(_WORD.findall(text)) - Counter(_WORD.findall(" ".join(visible)))
    is_too_deep = any(block.level > _MAX_NESTING for block in rendered.parsed)
    return Text(text) if lost_words or is_too_deep else rendered


def split_parts(text: str) -> Iterator[str]:
    """Split Markdown where a new block starts, so that a stream redraws only its last part."""
    part: list[str] = []
    open_fence = ""
    for line in text.strip("\n").split("\n"):
        follows_blank_line = part and not part[-1].strip()
        if not open_fence and follows_blank_line and _BLOCK_START.match(line):
            yield "\n".join(part)
            part = []
        part.append(line)
        if open_fence:
            stripped = line.strip()
            if stripped.startswith(open_fence) and not stripped.strip(open_fence[0]):
                open_fence = ""
        elif match := _FENCE.match(line):
            open_fence = match[1]
    yield "\n".join(part)
