"""Template rendering. Every string that a template prints goes through `Renderer.clean`."""

import re
from datetime import datetime
from pathlib import Path, PureWindowsPath

import jinja2
from markupsafe import Markup

from qi_cli._output import compact_number
from qi_core.config import Config

_LINE_CHARS = 300
_BODY_CHARS = 8000

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PATH_PART = r"""[^\s/\\"'`<>|:;,()\[\]{}]+"""
_PATH_BOUNDARY = r"""
    (?<![A-Za-z0-9_./\\~*…])            # not within a relative path or a URL
    | (?<=\\[nrt])                      # after a line break in JSON
    | (?<=\s-[A-Z])                     # after an option such as -I
    | (?<=[\[;]\dm) | (?<=[\[;]\d\dm)   # after a terminal's colour
"""
_PATH_ROOT = rf"""
    (?: (?<!:)// | / ) {_PATH_PART} /        # one name alone may be /compact, or </p>
    | [A-Za-z]:[\\/] | \\\\{_PATH_PART}\\    # on Windows
"""
_PATH_START = rf"file://[\w.-]*/ | (?<=:)/// | (?:{_PATH_BOUNDARY}) (?:{_PATH_ROOT})"


class Renderer:
    """Renders pages, and removes what they must not show.

    `shows_text` says whether pages may include prompts, answers and tools' input and output.
    """

    def __init__(self, config: Config, *, shows_text: bool) -> None:
        self.shows_text = shows_text
        self._mask = config.mask
        # The likeliest folders are matched literally, even with spaces inside or after a word.
        likely = {config.cwd, config.project, config.user_folder, Path.home()}
        folders = [str(folder) for folder in likely if len(folder.parts) > 2]
        folders.sort(key=len, reverse=True)
        starts = "|".join([*map(re.escape, folders), _PATH_START])
        self._paths = re.compile(rf"(?:{starts})(?:[/\\]|{_PATH_PART})*", re.VERBOSE)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("qi_cli._dashboard"),
            autoescape=True,
            finalize=self._finalize,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["text"] = shows_text
        self._templates.filters |= {function.__name__: function for function in _FILTERS}
        self._templates.filters["body"] = self._body_filter

    def render(self, template: str, **values: object) -> str:
        return self._templates.get_template(f"{template}.html").render(values)

    def clean(self, text: str, max_chars: int = _LINE_CHARS) -> str:
        """Return text without keys, absolute paths or control characters, and cut to length."""
        # Masking comes before cutting, since half a key would not be recognised.
        text = self._mask(text).replace("\r\n", "\n")
        cleaned = self._paths.sub(lambda path: f"…/{base_name(path[0])}", text[:max_chars])
        cleaned = _CONTROL.sub(
            lambda match: ascii(match[0])[1:-1], _SURROGATE.sub("\ufffd", cleaned)
        )
        return cleaned + "…" if len(text) > max_chars else cleaned

    def _finalize(self, value: object) -> str:
        return value if isinstance(value, Markup) else self.clean(str(value))

    def _body_filter(self, text: str) -> Markup:
        """Clean and escape text that may be longer than a line."""
        return Markup.escape(self.clean(text, _BODY_CHARS))


def base_name(path: str) -> str:
    """Return the last part of a POSIX or Windows path."""
    return PureWindowsPath(f"./{path}").name


def count(number: float, noun: str = "") -> str:
    """Format a whole number, followed by the noun in its singular or plural if one is given."""
    if not noun:
        return f"{number:,.0f}"
    return f"1 {noun}" if number == 1 else f"{number:,.0f} {noun}s"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:,.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def when(time: object, *, seconds: bool = False) -> str:
    """Format a `datetime`, or a stored time in ISO 8601, as local time."""
    try:
        local = datetime.fromisoformat(str(time)).astimezone()
    except (ValueError, OverflowError):
        return "unknown"
    return f"{local:%Y-%m-%d %H:%M:%S}" if seconds else f"{local:%Y-%m-%d %H:%M}"


_FILTERS = (base_name, count, compact_number, dollars, percent, duration, when)
