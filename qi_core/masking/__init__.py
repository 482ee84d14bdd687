"""The masker, which learns keys and takes them out of text."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import ClassVar
from urllib.parse import unquote

from qi_core._util.secrets import (
    KEY_SHAPES,
    PART_CHARS,
    is_common_text,
    is_placeholder,
    looks_random,
    named_secrets,
)
from qi_core.masking._env_files import EnvFiles
from qi_core.masking._index import KeyIndex, Span

__all__ = ["Masker"]

_MARK = "[redacted]"

_PASSWORDS_IN_ADDRESSES = (
    re.compile(r"(://[^:/@\s]*:)([^/\s]+)(@)"),
    re.compile(r"(?i)([?&;] ?(?:password|pwd|accountkey)=)([^&;]+)()"),
)
"""In a URL or a connection string. The groups are what comes before, the password, and the rest."""
_URL_USER = re.compile(r"://([^:/@\s]+)@")
_QUERY_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")
_LIKE_AN_ENV_FILE = re.compile(r"""=(?<=[A-Z\d_]{3}=)["']?[^\n]{8}""")
_LINE = re.compile(r"[^\r\n]+")


class Masker:
    """Takes keys out of text. To use it on a runtime's sessions, give it to `masking()`.

    A key is found whole, escaped as in JSON or a URL, and in any part of 12 characters or more.
    A key of under 8 characters is not masked. Every method is safe from any thread.

    Args:
        keys: The first keys, as for `add`.
        shapes: Also mask unknown text that looks like a private key in PEM, or like a key of
            OpenAI, Anthropic, GitHub, GitLab, AWS, Google or Slack.
    """

    MARK: ClassVar[str] = _MARK
    """What takes the place of a key, or of each line of one."""
    NOTE: ClassVar[str] = f"(Keys are shown as {_MARK} here. The original has the real ones.)"
    """What the runtime adds to a tool's result in which a key was masked."""

    def __init__(self, keys: Iterable[str] = (), *, shapes: bool = False) -> None:
        self.confined = False
        """Whether only whole keys are masked, apart from those in a watched folder's env files.

        Masking a part would confirm a guess at a key that a confined command cannot read.
        `masking()` sets it when the workspace is a `SandboxWorkspace`.
        """
        self._index = KeyIndex()
        self._workspace_index = KeyIndex()
        self._shapes = shapes
        self._in_context: dict[str, str] = {}
        """Text such as `:postgres@`, whose key is masked only there, and what replaces it."""
        self._whole_lines: set[str] = set()
        """Such keys that are also masked alone on a line, as `printenv NAME` prints them."""
        self._env_files = EnvFiles(self._learn_from_file)
        self._next_scan = 0.0
        self.add(*[keys] if isinstance(keys, str) else keys)

    def add(self, *keys: str) -> None:
        """Mask these values, whatever they look like."""
        for key in keys:
            self._index.add(key.strip())

    def learn(self, values: object) -> None:
        """Find the keys in variables, headers, settings, a command's arguments or a URL.

        It goes by names such as `*_KEY` and `Authorization`, through nested mappings and lists,
        and passes over placeholders and paths.
        """
        self.add(*self._keys_in(values))

    def watch(self, folder: str | os.PathLike[str], *, subfolders: bool = True) -> None:
        """Learn the keys in a folder's env files, such as `.env.local`, now and at each `refresh`.

        The variables are not applied. Subfolders are first read by `refresh`.
        """
        roots, path = self._env_files.roots, os.path.realpath(folder)
        roots[path] = subfolders or roots.get(path, False)
        self._env_files.scan(subfolders=False)

    def refresh(self, text: str = "") -> None:
        """Read the watched env files that are new or changed, and any that `text` names.

        It blocks. `mask` does the same when its text looks like a part of an env file.
        """
        self._env_files.follow(text)
        self._env_files.scan()
        self._next_scan = 0

    def mask(self, text: str) -> str:
        """Return text with `MARK` in the place of each key, and with the same line breaks."""
        if self._env_files.roots and _LIKE_AN_ENV_FILE.search(text):
            self._catch_up(text)
        find = self._index.find_whole if self.confined else self._index.find
        spans = [*find(text), *self._workspace_index.find(text)]
        if self._shapes:
            spans += (match.span() for match in KEY_SHAPES.finditer(text))
        pieces, done = list[str](), 0
        for start, end in _merged(spans):
            pieces += text[done:start], _LINE.sub(_MARK, text[start:end])
            done = end
        text = "".join([*pieces, text[done:]]) if pieces else text
        for shown, hidden in self._in_context.copy().items():
            text = text.replace(shown, hidden)
        for key in self._whole_lines.copy():
            if key in text:
                text = re.sub(rf"(?m)^{re.escape(key)}(?=\r?$)", _MARK, text)
        return text

    def _catch_up(self, text: str) -> None:
        """Read the env files again, since a command may print one that it has just written."""
        self._env_files.follow(text)
        if time.monotonic() >= self._next_scan:
            started = time.thread_time()
            self._env_files.scan()
            # A caller may mask thousands of lines one by one, so scans get a fifth of the time.
            self._next_scan = time.monotonic() + 4 * (time.thread_time() - started)

    def _learn_from_file(self, variables: Mapping[str, str], is_inside: bool) -> None:
        for key in self._keys_in(variables):
            (self._workspace_index if is_inside else self._index).add(key.strip())

    def _keys_in(self, values: object) -> Iterator[str]:
        if isinstance(values, Mapping):
            for name, value in named_secrets(values):
                yield from self._sift(name, value)
            for item in values.values():
                yield from self._keys_in(item)
        elif isinstance(values, list | tuple):
            for name, value in _options([word for word in values if isinstance(word, str)]):
                yield from self._keys_in({name: value})
            for item in values:
                yield from self._keys_in(item)
        elif isinstance(values, str) and ("://" in values or ";" in values):
            yield from self._keys_in_url(values)

    def _keys_in_url(self, url: str) -> Iterator[str]:
        for pattern in _PASSWORDS_IN_ADDRESSES:
            for before, password, after in pattern.findall(url):
                yield from self._sift("password", password)
                yield from self._sift("password", unquote(password))
                if not password.startswith("${"):
                    self._in_context[before + password + after] = before + _MARK + after
        yield from filter(looks_random, _URL_USER.findall(url))
        for name, value in named_secrets(dict(_QUERY_PARAMETER.findall(url))):
            yield from self._sift(name, value)

    def _sift(self, name: str, value: str) -> Iterator[str]:
        """Yield a value that can be masked everywhere. A common word is masked after its name."""
        if is_placeholder(value):
            return
        if is_common_text(name, value):
            for start in (f"{name}=", f'{name}="', f"{name}='", f'"{name}": "'):
                self._in_context[start + value] = start + _MARK
            if len(value) >= PART_CHARS:
                self._whole_lines.add(value)
        else:
            yield value


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the names and values among a command's arguments: options, variables and headers."""
    assignments = (word.partition("=")[::2] for word in words if "=" in word)
    for name, value in (*pairwise(words), *assignments):
        if name.startswith("-") or name.isupper():
            yield name, value
    yield from (word.partition(":")[::2] for word in words if ":" in word)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
