"""A model's Markdown, in which nothing is hidden: HTML, images and definitions stay text."""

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
_DEEPEST = 12
_HIGHLIGHTED_CHARS = 20_000
_WORD = re.compile(r"[^\W\d_]+")
_OPENING = re.compile(r"(?!\d+[.)] )\S")
"""Not a numbered item, whose number depends on those before it."""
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


class _Paragraph(markdown.Paragraph):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.highlight_regex(_REFERENCE, "accent")
        yield from super().__rich_console__(console, options)


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Padding(code(str(self.text).rstrip(), self.lexer_name, self.theme), (0, 0, 0, 2))


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"  # or a narrow window would cut words short
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = {
        **markdown.Markdown.elements,
        "paragraph_open": _Paragraph,
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }


def code(text: str, language: str, theme: str) -> Text:
    language = language if len(text) < _HIGHLIGHTED_CHARS else "text"
    coloured = Syntax("", language, theme=theme, background_color="default").highlight(text)
    coloured.rstrip()
    coloured.style, coloured.justify, coloured.no_wrap = "", "default", False
    return coloured


def prose(text: str, theme: str) -> markdown.Markdown | Text:
    """Where the parser would drop a word, as from a table's surplus cell, the text stays plain."""
    drawn = _Markdown("", code_theme=theme, hyperlinks=False)
    drawn.parsed = _PARSER.parse(text)
    kept = []
    for token in (it for block in drawn.parsed for it in block.children or [block]):
        if token.markup == "__":  # far more often __init__ than an emphasis
            token.type, token.tag, token.nesting, token.content = "text", "", 0, "__"
        language = token.info.partition(" ")[0] if token.content.strip() else ""
        kept += [token.content, language, unquote(str(token.attrs.get("href", "")))]
    lost = Counter(_WORD.findall(text)) - Counter(_WORD.findall(" ".join(kept)))
    return Text(text) if lost or any(it.level > _DEEPEST for it in drawn.parsed) else drawn


def parts(text: str) -> Iterator[str]:
    """Cut where a new block starts, so that a stream need draw only its last part anew."""
    part, fence = list[str](), ""
    for line in text.strip("\n").split("\n"):
        if not fence and part and not part[-1].strip() and _OPENING.match(line):
            yield "\n".join(part)
            part = []
        part.append(line)
        if fence and line.strip().startswith(fence) and not line.strip().strip(fence[0]):
            fence = ""
        elif not fence and (found := _FENCE.match(line)):
            fence = found[1]
    yield "\n".join(part)
