"""The plugin for output styles, which set how the model writes.

A style is sent as a fact and not in the system prompt, so switching it keeps the provider's cache.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import NamedTuple

from qi_core import Context, Session, hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome, Table
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._shared.resources import Document, as_roots, find_resources

_STYLE_STATE = "qi_core.output_style"
_OVERRIDE_NOTE = "Where this disagrees with the system prompt on your role or manner, this wins."


class Settings(Section):
    """The settings that this plugin reads."""

    output_style: str = "default"


class _Style(NamedTuple):
    """An output style. The user sees `description`, and the model gets `text`."""

    name: str
    description: str
    text: str


_BUILT_IN_STYLES = (
    _Style("default", "Brief answers", ""),
    _Style(
        "Explanatory",
        "Gives the reasons for what it does",
        "As you work, explain the choices that matter: why this way, what you weighed it "
        "against, and how it fits this codebase. Skip what any programmer knows.",
    ),
    _Style(
        "Learning",
        "Leaves small parts for you to write",
        "The user wants to learn by doing. Do the routine work yourself. Where a few lines hold "
        "a real decision, mark the place with TODO(human), say what they must achieve, and "
        "stop. Then review what the user wrote.",
    ),
)


class _StylesPlugin:
    """Sends a session's style to the model, and provides `/output-style`."""

    __name__ = "output_styles"

    def __init__(self, roots: Iterable[Root], default: str) -> None:
        self._styles = {style.name.lower(): style for style in _BUILT_IN_STYLES}
        self._notices: list[str] = []
        for root in roots:
            for file in find_resources(root, suffix=".md"):
                try:
                    style = _parse_style(Document.read(root, file))
                    self._styles[style.name.lower()] = style
                except ConfigError as error:
                    self._notices.append(f"An output style is skipped. {error}")
        self._default = self._styles.get(default.lower(), self._styles["default"])
        if default.lower() not in self._styles:
            self._notices.append(f"outputStyle is ignored. {self._unknown_style_message(default)}")

    def _unknown_style_message(self, name: str) -> str:
        names = ", ".join(style.name for style in self._styles.values())
        return f"There is no output style {name!r:.60}. The styles are: {names}."

    def _current_style(self, session: Session | None) -> _Style:
        """Return the session's style, or the default if it chose none or its choice is gone."""
        chosen = session.state(_STYLE_STATE) if session else None
        return self._styles.get(str(chosen), self._default)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._notices

    @hookimpl
    def qi_context(self, ctx: Context) -> Mapping[str, str]:
        if ctx.assignment:  # A subagent writes for its parent, not for the user.
            return {}
        return {"output style": self._current_style(ctx.session).text}

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Show the output styles, or give a name to switch this session's style"
        return [
            Command(
                name="output-style",
                description=description,
                function=self._style_command,
                is_setting=True,
            )
        ]

    async def _style_command(self, call: Invocation) -> Outcome:
        if call.arguments in ("", "list"):
            return self._list_styles(call.session)
        style = self._styles.get(call.arguments.lower())
        if style is None:
            raise InvalidInput(self._unknown_style_message(call.arguments))
        await call.append(_STYLE_STATE, style.name.lower())
        text = f"This session's style is {style.name}. To change the default, set outputStyle."
        return Outcome(text=text, data=style.name)

    def _list_styles(self, session: Session | None) -> Outcome:
        current = self._current_style(session)
        styles = self._styles.values()
        rows = [
            ["*" if style is current else "", style.name, f"{style.description:.80}"]
            for style in styles
        ]
        return Outcome(
            table=Table(columns=["", "Style", "Description"], rows=rows),
            choices=[
                Choice(label=style.name, command=f"/output-style {style.name}") for style in styles
            ],
            data=[{"name": style.name, "current": style is current} for style in styles],
        )


def _parse_style(document: Document) -> _Style:
    """Return the style that a Markdown file defines, or raise `ConfigError`."""
    if not document.body:
        raise ConfigError(f"{document.file} has no text. Write it after the front matter.")
    # The field has two spellings. If a file has both, the one in camel case is used.
    keeps_instructions = document.flag("keep-coding-instructions", True)
    keeps_instructions = document.flag("keepCodingInstructions", keeps_instructions)
    text = document.body if keeps_instructions else f"{document.body}\n\n{_OVERRIDE_NOTE}"
    return _Style(document.text("name") or document.file.stem, document.description, text)


def output_styles(*folders: str | PathLike[str], default: str = "default") -> object:
    """Return the plugin with `/output-style`, which sets how the model writes in a session.

    The files are read now. An invalid file is skipped, with a notice.

    Args:
        folders: Folders in which each .md file is a style, in addition to the built-in `default`,
            `Explanatory` and `Learning`. If two styles have the same name, the later one is used.
        default: The style for sessions that have not chosen one. An unknown name gives a notice.
    """
    return _StylesPlugin(as_roots(folders), default)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_StylesPlugin(config.roots("output-styles"), config.read(Settings).output_style)]
