"""From values to HTML. Every string that a template prints passes `Screen.clean`."""

import re
from datetime import datetime
from pathlib import Path, PureWindowsPath

import jinja2
from markupsafe import Markup

from qi_cli._output import compact
from qi_core.config import Config

_LINE_CHARS = 300
_BODY_CHARS = 8000

_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAME = r"""[^\s/\\"'`<>|:;,()\[\]{}]+"""
_APART = r"""
    (?<![A-Za-z0-9_./\\~*…])            # not within a relative path or a URL
    | (?<=\\[nrt])                      # after a line break in JSON
    | (?<=\s-[A-Z])                     # after an option such as -I
    | (?<=[\[;]\dm) | (?<=[\[;]\d\dm)   # after a terminal's colour
"""
_ROOT = rf"""
    (?: (?<!:)// | / ) {_NAME} /        # one name alone may be /compact, or </p>
    | [A-Za-z]:[\\/] | \\\\{_NAME}\\    # on Windows
"""
_PATH_START = rf"file://[\w.-]*/ | (?<=:)/// | (?:{_APART}) (?:{_ROOT})"


class Screen:
    """Decides what may be seen. `text` is whether that includes what was said in a session."""

    def __init__(self, config: Config, *, text: bool) -> None:
        self.text = text
        self._mask = config.mask
        # The likeliest are named, to find them even with spaces inside or right after a word.
        likely = {config.cwd, config.project, config.user_folder, Path.home()}
        named = sorted((str(it) for it in likely if len(it.parts) > 2), key=len, reverse=True)
        starts = "|".join([*map(re.escape, named), _PATH_START])
        self._paths = re.compile(rf"(?:{starts})(?:[/\\]|{_NAME})*", re.VERBOSE)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("qi_cli._dashboard"),
            autoescape=True,
            finalize=self._printed,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["text"] = text
        self._templates.filters |= {it.__name__: it for it in _FORMATS} | {"body": self._body}

    def render(self, template: str, **values: object) -> str:
        return self._templates.get_template(f"{template}.html").render(values)

    def clean(self, text: str, most: int = _LINE_CHARS) -> str:
        """Return text without keys, absolute paths or control characters, and cut to length."""
        text = self._mask(text).replace("\r\n", "\n")  # first, since half a key is not recognised
        shown = self._paths.sub(lambda path: f"…/{last_name(path[0])}", text[:most])
        shown = _OBEYED.sub(lambda found: ascii(found[0])[1:-1], _SURROGATE.sub("\ufffd", shown))
        return shown + "…" * (len(text) > most)

    def _printed(self, value: object) -> str:
        return value if isinstance(value, Markup) else self.clean(str(value))

    def _body(self, text: str) -> Markup:
        """The filter for text that may be longer than a line."""
        return Markup.escape(self.clean(text, _BODY_CHARS))


def last_name(path: str) -> str:
    """Return the last part of a path of any system."""
    return PureWindowsPath(f"./{path}").name


def count(number: float, noun: str = "") -> str:
    return f"{number:,.0f} {noun}{'s' * (number != 1)}" if noun else f"{number:,.0f}"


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
    """Show a `datetime`, or a stored time in ISO 8601, as local time."""
    try:
        local = datetime.fromisoformat(str(time)).astimezone()
    except (ValueError, OverflowError):
        return "unknown"
    return f"{local:%Y-%m-%d %H:%M}" + f":{local:%S}" * seconds


_FORMATS = (last_name, count, compact, dollars, percent, duration, when)
