"""The Markdown export, whose headings are all ours: a session's text cannot forge or swallow one.

A message goes in a block quote, which ends whatever it leaves open. If the parser finds anything
in it that could reach further, such as HTML, an image or a link definition, it is fenced instead.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from markdown_it import MarkdownIt

from qi_core._session.transcript import Block
from qi_core._session_manager.document import MARKUP_CHARS, facts, heading
from qi_core._session_manager.info import SessionInfo
from qi_core._util.markdown import escaped, fenced

_PROSE = frozenset({"paragraph", "inline", "text", "code_inline", "fence"})
"""What reads the same whether or not its writer meant it as Markdown. Users often do not."""
_MARKUP = _PROSE | {
    *("softbreak", "hardbreak", "text_special", "em", "strong", "s", "link", "hr", "code_block"),
    *("blockquote", "bullet_list", "ordered_list", "list_item"),
    *("table", "thead", "tbody", "tr", "th", "td"),
}
_DEPTH = 15
"""The parser stops looking at 20."""


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"inline_definitions": True})
        self.enable(["table", "strikethrough"]).disable("text_join")

    def validateLink(self, url: str) -> bool:
        return True  # or a link that other renderers follow would pass for text


def render(info: SessionInfo, blocks: Sequence[Block]) -> str:
    about = "\n".join(f"- {name}: {escaped(value)}" for name, value in facts(info).items())
    return "\n\n".join([f"# {escaped(heading(info))}", about, "---", *_parts(blocks)]) + "\n"


def _parts(blocks: Sequence[Block]) -> Iterator[str]:
    parser, answering = _Parser(), False
    for block in blocks:
        title = escaped(block.title)
        if block.kind == "note":
            yield f"*{title}*"
        elif block.kind == "user":
            answering = False
            yield from (f"## {title}", _quoted(parser, block.text, _PROSE))
        else:
            if not answering:
                answering = True
                yield "## Assistant"
            if block.kind == "tool":
                yield from _tool(block)
            else:
                if block.kind in ("thinking", "aside"):
                    yield f"*{title}:*"
                yield _quoted(parser, block.text, _MARKUP)


def _tool(block: Block) -> Iterator[str]:
    yield f"### Tool: {escaped(block.title)}" + (f" ({block.problem})" if block.problem else "")
    if block.arguments:
        yield fenced(block.arguments, "json")
    if block.diff:
        yield fenced("\n".join(block.diff), "diff")
    if block.text:
        yield from ("Output:", fenced(block.text, "text"))


def _quoted(parser: MarkdownIt, text: str, allowed: Collection[str]) -> str:
    if len(text) <= MARKUP_CHARS:
        lines = text.strip("\n").split("\n")
        if "strong" in allowed:
            _embolden_headings(parser, lines)
        quote = "\n".join(f"> {line}" if line else ">" for line in lines)
        if _stays_within(parser, quote, allowed):
            return quote
    return fenced(text, "text")


def _embolden_headings(parser: MarkdownIt, lines: list[str]) -> None:
    tokens = parser.parse("\n".join(lines))
    for index, token in reversed(list(enumerate(tokens))):
        if token.type == "heading_open" and token.level == 0 and token.map:
            words = " ".join(tokens[index + 1].content.split())
            start, end = token.map
            above = [""] if start and lines[start - 1] else []
            below = [""] if any(lines[end : end + 1]) else []
            lines[start:end] = [*above, f"**{words}**", *below]


def _stays_within(parser: MarkdownIt, quote: str, allowed: Collection[str]) -> bool:
    blocks = parser.parse(quote)[1:-1]
    return all(
        re.sub("_open$|_close$", "", token.type) in allowed
        and token.level < _DEPTH
        and re.match(r"(?i)https?:|mailto:|[^:]*(/|$)", str(token.attrs.get("href", "")))
        for block in blocks
        for token in (block, *(block.children or ()))
    )
