"""The plugin that has the model name a session."""

import re
from contextlib import suppress

from qi_core import Context, hookimpl
from qi_core.entries import UserMessage
from qi_core.errors import QiError

_MAX_TITLE_CHARS = 30
_MAX_PROMPT_CHARS = 2000
_MAX_ENTRIES = 1000
"""A longer session gets no title. Storing one rewrites the session's file, and the turn waits."""

_INSTRUCTIONS = (
    "Write a title for the conversation that opens with the user's message: two to four words, "
    "in the message's language. Do not answer the message. Reply with the title alone."
)


class _TitlesPlugin:
    """Asks the model for a title while a turn of an unnamed session runs."""

    __name__ = "titles"

    @hookimpl
    async def qi_during_turn(self, ctx: Context) -> None:
        if ctx.session.named or len(ctx.session.entries) > _MAX_ENTRIES:
            return
        # Use the first prompt. A later one, such as "now add a test", says little about the topic.
        views = (entry.view for entry in ctx.session.branch())
        first_prompt = next(view.text for view in views if isinstance(view, UserMessage))
        # After a failure, lists of sessions show the first prompt, and the next turn asks again.
        with suppress(QiError):
            answer = await ctx.ask(first_prompt[:_MAX_PROMPT_CHARS], instructions=_INSTRUCTIONS)
            if title := _extract_title(answer):
                await ctx.suggest_title(title)


def _extract_title(answer: str) -> str:
    """Return the title in a model's answer, without reasoning, a "Title:" label or quotes."""
    lines = answer.rpartition("</think>")[2].strip().splitlines()
    if not lines:
        return ""
    title = " ".join(lines[0][:1000].split())
    title = "".join(char for char in title if char.isprintable())
    title = re.sub(r"^\W*title\W*:", "", title, flags=re.I)
    title = title.lstrip("# ").strip("\"'`*“”「」《》.。 ")
    if len(title) <= _MAX_TITLE_CHARS:
        return title
    whole_words = title[: _MAX_TITLE_CHARS + 1].rpartition(" ")[0]
    return whole_words if len(whole_words) > _MAX_TITLE_CHARS // 2 else title[:_MAX_TITLE_CHARS]


def titles() -> object:
    """Return the plugin that gives each unnamed session a title.

    The title comes from a model call that runs alongside the turn. The turn never waits for that
    call, and does not fail if the call does. If no title results, the next turn asks again.
    """
    return _TitlesPlugin()
