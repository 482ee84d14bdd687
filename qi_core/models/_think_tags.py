"""Separates reasoning that a model writes as `<think>…</think>` at the start of its text."""

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Takes a reply's text in pieces, and holds back only what may turn out to be a tag."""

    def __init__(self) -> None:
        self.done = False
        """Whether all further text is the answer, and so need not pass through here."""
        self.opening = self.closing = ""
        """The tags as they were written, with the whitespace outside them."""
        self._held = ""

    def split(self, text: str, *, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer in the next piece of text."""
        text, self._held, thinking = self._held + text, "", ""
        if not self.opening:
            start = text.lstrip()
            if not start.startswith(_OPEN):
                if _OPEN.startswith(start) and not last:
                    self._held = text
                    return "", ""
                self.done = True
                return "", text
            before, _, text = text.partition(_OPEN)
            self.opening = before + _OPEN
        if not self.closing:
            thinking, self.closing, text = text.partition(_CLOSE)
            if not self.closing:
                tail = thinking[max(thinking.rfind("<"), 0) :]
                self._held = tail if _CLOSE.startswith(tail) and not last else ""
                return thinking.removesuffix(self._held), ""
        answer = text.lstrip()
        self.closing += text.removesuffix(answer)
        self.done = bool(answer)
        return thinking, answer
