"""The two themes."""

from rich.theme import Theme as Styles
from textual.theme import BUILTIN_THEMES, Theme

_PALETTES = {
    True: {
        "paper": "#16181d",
        "ink": "#dcdfe4",
        "shade": "#262a33",
        "line": "#454b59",
        "muted": "#8d95a5",
        "accent": "#6cb6ff",
        "good": "#7ec98f",
        "bad": "#ff8585",
        "warn": "#e5c07b",
        "added": "#1b3524",
        "removed": "#422024",
    },
    False: {
        "paper": "#fcfcfb",
        "ink": "#24292f",
        "shade": "#eceef1",
        "line": "#b9bfc7",
        "muted": "#636c76",
        "accent": "#0a5fc7",
        "good": "#19733a",
        "bad": "#c4262e",
        "warn": "#8a5a00",
        "added": "#dcf7e3",
        "removed": "#ffe6e4",
    },
}
_STYLES = {
    **{name: f"{{{name}}}" for name in ("muted", "accent", "good", "bad", "warn")},
    "user": "{ink} on {shade}",
    "thinking": "italic {muted}",
    "chosen": "bold {accent}",
    "added": "{good} on {added}",
    "removed": "{bad} on {removed}",
    "markdown.code": "{accent}",
    "markdown.block_quote": "{muted}",
    "markdown.hr": "{line}",
    "markdown.link": "{accent}",
    "markdown.link_url": "underline {accent}",
    "markdown.list": "none",
    "markdown.item.bullet": "{muted}",
    "markdown.item.number": "{muted}",
    "markdown.table.border": "{line}",
    "markdown.table.header": "bold",
    **{f"markdown.h{level}": "bold {accent}" if level < 3 else "bold" for level in range(1, 7)},
}


def styles(dark: bool) -> Styles:
    return Styles({name: style.format(**_PALETTES[dark]) for name, style in _STYLES.items()})


def code_theme(dark: bool) -> str:
    return "github-dark" if dark else "friendly"


def theme(dark: bool, *, painted: bool) -> Theme:
    """Unless it is `painted`, the terminal's own colours are the ink and the paper."""
    colours, plain = _PALETTES[dark], BUILTIN_THEMES["ansi-dark" if dark else "ansi-light"]
    paper, ink = (colours[it] if painted else "ansi_default" for it in ("paper", "ink"))
    ours = {"line": colours["line"], "scrollbar": colours["line"], "scrollbar-background": paper}
    return Theme(
        name="qi",
        dark=dark,
        ansi=not painted,
        primary=colours["accent"],
        warning=colours["warn"],
        foreground=ink,
        background=paper,
        surface=paper,
        variables=ours if painted else {**plain.variables, **ours},
    )
