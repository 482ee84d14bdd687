"""The plugin that attaches the files that a prompt names with `@`."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from qi_core import Attachment, Context, hookimpl
from qi_core.config import Config, Section
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared.text import decode_text, is_binary, is_image_path, truncate_to_bytes
from qi_core.workspaces import LocalWorkspace

_MOST_TRIED = 200
_BEFORE_MATCH, _AFTER_MATCH = 5, 40
_PATTERN_SECONDS = 2
_FILE_BYTES, _TOTAL_BYTES = 50_000, 200_000
_KEY_CHARS = 10_000

# An @ after a comma or a Chinese character starts the next mention, but for that of `icon@2x.png`.
_WORD = r"(?:[^\s@]|(?<=[!-+\--:<-~])@|@\dx){0,1000}"
_TOKEN = re.compile(
    r"^[ \t]{0,8}```(?s:.*?)(?:^[ \t]{0,8}```|\Z)|`[^`\n]{1,2000}`"  # code, which is passed over
    r"|(?<![A-Za-z0-9_.+@/\\-])@(?P<image>image:)?"
    rf'(?:["\u201c](?P<quoted>[^"\u201d\n]{{1,1000}})["\u201d](?P<part>(?::|#L){_WORD})?'
    rf'|(?P<bare>[^\s@"`]{_WORD}))',
    re.M,
)
_PARTS = re.compile(r"(.*?)(?:(?::L?|#L)(\d{1,9})(?:-L?(\d{1,9})|:\d{1,9})?|:#(.+))?")
_ENDINGS = (
    re.compile(r"[.,;:!?)\]}>'\"]+$"),
    re.compile(r"[\u3000-\u303f\uff00-\uffef].*"),  # from full-width punctuation on
    re.compile(r"(?<=[A-Za-z0-9])(?:['\u2019]s\b|[,;()]|[^\x00-\x7f]).*"),
)
"""What may follow a mention with no space between."""
_SURELY_A_PATH = re.compile(
    r"^[.~]{0,2}/.|./$|/[^/]*\.\w+$|^[^(]*\.(py|[jt]sx?|go|rs|java|c|cpp|h|rb|sh|sql|html|css|md|"
    r"txt|json|ya?ml|toml|csv|png|jpe?g)($|[:#'])"
)
"""Of other words after an @, such as a decorator or a name, it is no news that no file has them."""


class Settings(Section):
    allow_absolute: bool = False


class _Reading(NamedTuple):
    """One thing that a mention may mean."""

    path: str
    first: int | None
    last: int | None
    pattern: str | None


class _Unfit(Exception):
    """The file is there, but cannot be attached as asked."""


def _readings(found: re.Match[str]) -> Iterator[_Reading]:
    """Yield the longest first."""
    word = found["bare"] or found["part"] or ""
    for text in dict.fromkeys([word, *(ending.sub("", word) for ending in _ENDINGS)]):
        parts = _PARTS.fullmatch(text)
        assert parts
        if not (found["quoted"] and parts[1]) and (path := found["quoted"] or parts[1]):
            first, last = (int(it) if it else None for it in (parts[2], parts[3]))
            yield _Reading(path, first, first if last is None else last, parts[4])


class _Mentions:
    __name__ = "mentions"

    def __init__(self, file_bytes: int, total_bytes: int, allow_absolute: bool) -> None:
        self._file_bytes = file_bytes
        self._total_bytes = total_bytes
        self._allow_absolute = allow_absolute

    @hookimpl
    async def qi_attach(
        self, attachments: Sequence[Attachment], prompt: str, ctx: Context
    ) -> list[Attachment] | None:
        if "@" not in prompt or ctx.assignment:  # whose prompt a model may have written
            return None
        tokens = (it for it in _TOKEN.finditer(prompt) if it["quoted"] or it["bare"])
        found = await asyncio.to_thread(lambda: [*islice(tokens, _MOST_TRIED + 1)])
        if found[_MOST_TRIED:]:
            ctx.notify(f"Only the first {_MOST_TRIED} words after an @ are looked up as files.")
        attached, room = dict[str, Attachment](), self._total_bytes
        for mention in {it[0]: it for it in found[:_MOST_TRIED]}.values():
            if (whole := await self._follow(mention, ctx)) and whole.name not in attached:
                attached[whole.name] = fitted = self._fit(whole, room, ctx)
                room -= len(fitted.content.encode()) if isinstance(fitted.content, str) else 0
        return [*attachments, *attached.values()]

    async def _follow(self, mention: re.Match[str], ctx: Context) -> Attachment | None:
        unfit = missing = ""
        for reading in _readings(mention):
            try:
                return await self._read(reading, bool(mention["image"]), ctx)
            except _Unfit as why:
                unfit = f"{reading.path} {why}."
            except WorkspaceError as error:
                marked = mention["image"] or mention["quoted"] or reading.pattern
                if marked or _SURELY_A_PATH.search(reading.path):
                    missing = str(error)
        if unfit or missing:
            ctx.notify(f"{mention[0]:.200} is not attached. {unfit or missing}")
        return None

    async def _read(self, reading: _Reading, as_image: bool, ctx: Context) -> Attachment:
        path, workspace = reading.path, ctx.workspace
        if self._allow_absolute and os.path.isabs(os.path.expanduser(path)):
            workspace = LocalWorkspace(os.sep)
        data = await workspace.read(path, limit=ctx.limits.file_bytes)
        # No provider takes an SVG as an image, and any can read it.
        if is_image_path(path) or (as_image and not path.lower().endswith(".svg")):
            return Attachment(path, data, path=path)
        if is_binary(data):
            raise _Unfit("is binary or UTF-16")
        excerpt = await asyncio.to_thread(_excerpt, reading, data)
        if "\ufffd" in str(excerpt.content):
            ctx.notify(f"{path} is not all UTF-8, so some of it is garbled. Save it as UTF-8.")
        return excerpt

    def _fit(self, whole: Attachment, room: int, ctx: Context) -> Attachment:
        if isinstance(whole.content, bytes):
            return whole
        size = max(min(room, self._file_bytes), 0)
        if truncate_to_bytes(whole.content, size) == whole.content:
            return whole
        text = truncate_to_bytes(ctx.mask(whole.content[: 2 * size + _KEY_CHARS]), size)
        limit = (
            f"{self._file_bytes:,} bytes for a mention"
            if room >= self._file_bytes
            else f"{self._total_bytes:,} bytes for a prompt's mentions"
        )
        note = f"{whole.name} is {'cut short' if text else 'left out'}, at the limit of {limit}."
        ctx.notify(note)
        return Attachment(whole.name, f"{text}\n[{note}]".lstrip("\n"), path=whole.path)


def _excerpt(reading: _Reading, data: bytes) -> Attachment:
    (path, first, last, pattern), text = reading, decode_text(data).removesuffix("\n")
    if pattern:
        line = _first_match(pattern, text)
        first, last = max(line - _BEFORE_MATCH, 1), line + _AFTER_MATCH
    if first is None or last is None:
        return Attachment(path, text, path=path)
    count = text.count("\n") + bool(text)
    if not 1 <= first <= (last := min(last, count)):
        raise _Unfit(f"has no such lines: it has {count:,}, counted from 1")
    name = f"{path}:{first}" + f"-{last}" * (last > first)
    return Attachment(name, "\n".join(text.split("\n", last)[first - 1 : last]), path=path)


def _first_match(pattern: str, text: str) -> int:
    import regex

    try:
        found = regex.search(pattern, text, regex.M, concurrent=True, timeout=_PATTERN_SECONDS)
    except (regex.error, TimeoutError) as error:
        raise _Unfit(f"cannot be searched with that pattern: {error}") from None
    if not found:
        raise _Unfit("has no match for that pattern")
    return text.count("\n", 0, found.start()) + 1


def mentions(
    *, file_bytes: int = _FILE_BYTES, total_bytes: int = _TOTAL_BYTES, allow_absolute: bool = False
) -> object:
    """Return the plugin for `@path`, `@path:10-30`, `@path:#regex` and `@image:path` in prompts.

    It attaches those files of the workspace, and leaves the prompt as it is. What is cut short or
    cannot be attached gets a notice. A subagent's prompt attaches nothing.

    Args:
        file_bytes: The most text of one mention; by default 50,000.
        total_bytes: The most of all in a prompt; by default 200,000.
        allow_absolute: Whether an absolute path may name any file of this machine.
    """
    if min(file_bytes, total_bytes) < 1:
        raise ConfigError("file_bytes= and total_bytes= take positive numbers.")
    return _Mentions(file_bytes, total_bytes, allow_absolute)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    absolute = config.read(Settings, "mentions").allow_absolute
    return [_Mentions(_FILE_BYTES, _TOTAL_BYTES, absolute)]
