"""The prompt of a headless run: the command line's words, and any piped input."""

import errno
import re
import select
import sys
from collections.abc import Sequence

from qi_cli import _output
from qi_core import Attachment, Context, Limits, hookimpl
from qi_core.errors import InvalidInput, LimitExceeded

_WAIT_NOTICE_SECONDS = 3


class Input:
    """Builds the prompt from the command line and standard input.

    It is also a plugin, which stops piped text from attaching files by mentioning them, since
    that text may be anyone's.
    """

    _typed = ""
    _piped = ""

    def read_prompt(self, typed: str, default: str = "") -> str:
        """Return the typed text followed by the piped text, or `default` if both are blank."""
        self._typed = typed
        self._piped = _read_piped()
        prompt = "\n\n".join(part for part in (typed, self._piped) if part.strip()) or default
        if not prompt:
            raise InvalidInput("There is no prompt. Give one as an argument, or pipe it in.")
        return prompt

    @hookimpl
    def qi_attach(self, attachments: Sequence[Attachment], ctx: Context) -> list[Attachment]:
        kept = []
        for file in attachments:
            if file.path and self._is_only_in_piped_text(file.path):
                ctx.notify(f"{file.name} is not attached, since only the piped text names it.")
            else:
                kept.append(file)
        return kept

    def _is_only_in_piped_text(self, path: str) -> bool:
        # With nothing typed, the piped text is the user's own prompt.
        if not self._typed or path not in self._piped:
            return False
        mention = rf'(?<!\w)@(image:)?["\u201c]?{re.escape(path)}(?![\w/-]|\.\w)'
        return not re.search(mention, self._typed, re.ASCII)


def _read_piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _WAIT_NOTICE_SECONDS)[0]:
        _output.print_notice("Waiting for standard input. If there is none, add < /dev/null.")
    limit = Limits().prompt_bytes
    try:
        data = sys.stdin.buffer.read(limit + 1)
    except OSError as error:
        if error.errno != errno.EBADF:  # Under nohup, EBADF means that there is no input.
            raise InvalidInput(f"Cannot read standard input: {error.strerror}.") from None
        return ""
    if len(data) > limit:
        raise LimitExceeded(
            f"The piped input is past the limit of {limit:,} bytes. Name the file instead."
        )
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip("\n")
