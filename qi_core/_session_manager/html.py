"""The HTML export: one page with no script, which loads nothing."""

import re
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from qi_core._session.transcript import Block
from qi_core._session_manager.document import MARKUP_CHARS, facts, heading
from qi_core._session_manager.info import SessionInfo


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        self.disable(["image", "reference"])  # one would load, and the other hide its text

    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"(?i)https?://|mailto:", url))

    def to_html(self, text: str) -> Markup:
        if len(text) <= MARKUP_CHARS:
            tokens = self.parse(text)
            # What lies deeper than the parser goes would be left out.
            if all(token.level < self.options["maxNesting"] - 2 for token in tokens):
                return Markup(self.renderer.render(tokens, self.options, {}))
        return Markup('<div class="plain">{}</div>').format(text)


def render(info: SessionInfo, blocks: Sequence[Block], images: Mapping[str, Sequence[str]]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(markdown=_Parser().to_html, is_diff=_is_diff)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        heading=heading(info), facts=facts(info), blocks=blocks, urls=images
    )


def _is_diff(output: str) -> bool:
    return bool(re.search(r"(?m)^\+\+\+ .*\n@@ -\d", output))
