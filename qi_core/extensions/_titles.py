"""The plugin that has the model name a session."""

import re
from contextlib import suppress

from qi_core import Context, hookimpl
from qi_core.errors import QiError

_TITLE_CHARS = 30
_PROMPT_CHARS = 2000
_MOST_ENTRIES = 1000
"""A new title rewrites a session's file, and the turn would have to wait for a longer one."""

_INSTRUCTIONS = (
    "Write a title for the conversation that opens with the user's message: two to four words, "
    "in the message's language. Do not answer the message. Reply with the title alone."
)


class _Titles:
    __name__ = "titles"

    @hookimpl
    async def qi_during_turn(self, ctx: Context) -> None:
        if ctx.session.named or len(ctx.session.entries) > _MOST_ENTRIES:
            return
        # The first prompt, not this turn's: "now add a test" says little about a conversation.
        prompts = (
            e for e in ctx.session.branch() if e.type == "message" and e.get("role") == "user"
        )
        first = str(next(prompts).get("content"))[:_PROMPT_CHARS]
        # After a failure, lists show the first prompt, and the next turn asks again.
        with suppress(QiError):
            if title := _tidy(await ctx.ask(first, instructions=_INSTRUCTIONS)):
                await ctx.suggest_title(title)


def _tidy(answer: str) -> str:
    """Return the title in an answer, without what models put around one."""
    lines = answer.rpartition("</think>")[2].strip().splitlines() or [""]
    words = "".join(c for c in " ".join(lines[0][:1000].split()) if c.isprintable())
    title = (
        re.sub(r"^\W*title\W*:", "", words, flags=re.I).lstrip("# ").strip("\"'`*“”「」《》.。 ")
    )
    if len(title) > _TITLE_CHARS:
        whole_words = title[: _TITLE_CHARS + 1].rpartition(" ")[0]
        title = whole_words if len(whole_words) > _TITLE_CHARS // 2 else title[:_TITLE_CHARS]
    return title


def titles() -> object:
    """Return the plugin that names each unnamed session, with a model call beside its turn.

    No turn waits for that call or fails with it. If it gives no title, the next turn asks again.
    """
    return _Titles()
