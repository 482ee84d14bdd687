"""The prompt of a headless run: the user's words, and what is piped in."""

import errno
import re
import select
import sys
from collections.abc import Sequence

from qi_cli import _output
from qi_core import Attachment, Context, Limits, hookimpl
from qi_core.errors import InvalidInput, LimitExceeded

_PATIENCE_SECONDS = 3


class Input:
    """Also a plugin, which keeps piped text, that may be anyone's, from attaching files."""

    _words = _piped = ""

    def prompt(self, words: str, otherwise: str = "") -> str:
        """Return the words, and then what was piped in."""
        self._words, self._piped = words, _piped()
        if not (
            prompt := "\n\n".join(it for it in (words, self._piped) if it.strip()) or otherwise
        ):
            raise InvalidInput("There is no prompt. Give one as an argument, or pipe it in.")
        return prompt

    @hookimpl
    def qi_attach(self, attachments: Sequence[Attachment], ctx: Context) -> list[Attachment]:
        kept = []
        for it in attachments:
            if it.path and self._words and it.path in self._piped and not self._names(it.path):
                ctx.notify(f"{it.name} is not attached, since only the piped text names it.")
            else:
                kept.append(it)
        return kept

    def _names(self, path: str) -> bool:
        mention = rf'(?<!\w)@(image:)?["\u201c]?{re.escape(path)}(?![\w/-]|\.\w)'
        return bool(re.search(mention, self._words, re.ASCII))


def _piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        _output.say("Waiting for standard input. If there is none, add < /dev/null.")
    limit = Limits().prompt_bytes
    try:
        data = sys.stdin.buffer.read(limit + 1)
    except OSError as error:
        if error.errno != errno.EBADF:  # which is how nohup says that there is no input
            raise InvalidInput(f"Cannot read standard input: {error.strerror}.") from None
        return ""
    if len(data) > limit:
        raise LimitExceeded(
            f"The piped input is past the limit of {limit:,} bytes. Name the file instead."
        )
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip("\n")
