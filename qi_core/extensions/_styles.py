"""The plugin for output styles. A style is a changing fact, so switching keeps the cache."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import NamedTuple

from qi_core import Context, Session, hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome, Table
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._shared.resources import Document, as_roots, find_resources

_STATE = "qi_core.output_style"
_OVERRULES = "Where this disagrees with the system prompt on your role or manner, this wins."


class Settings(Section):
    output_style: str = "default"


class _Style(NamedTuple):
    name: str
    description: str
    text: str


_BUILT_IN = (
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


class _Styles:
    __name__ = "output_styles"

    def __init__(self, roots: Iterable[Root], default: str) -> None:
        self._styles = {it.name.lower(): it for it in _BUILT_IN}
        self._problems: list[str] = []
        for root in roots:
            for file in find_resources(root, suffix=".md"):
                try:
                    style = _style(Document.read(root, file))
                    self._styles[style.name.lower()] = style
                except ConfigError as error:
                    self._problems.append(f"An output style is skipped. {error}")
        self._default = self._styles.get(default.lower(), self._styles["default"])
        if default.lower() not in self._styles:
            self._problems.append(f"outputStyle is ignored. {self._unknown(default)}")

    def _unknown(self, name: str) -> str:
        names = ", ".join(it.name for it in self._styles.values())
        return f"There is no output style {name!r:.60}. The styles are: {names}."

    def _current(self, session: Session | None) -> _Style:
        return self._styles.get(str(session and session.state(_STATE)), self._default)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._problems

    @hookimpl
    def qi_context(self, ctx: Context) -> Mapping[str, str]:
        if ctx.assignment:  # which has no user to write for
            return {}
        return {"output style": self._current(ctx.session).text}

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Show the output styles, or give a name to switch this session's"
        return [Command(name="output-style", description=description, function=self._run)]

    async def _run(self, call: Invocation) -> Outcome:
        if call.arguments not in ("", "list"):
            if not (style := self._styles.get(call.arguments.lower())):
                raise InvalidInput(self._unknown(call.arguments))
            await call.append(_STATE, style.name.lower())
            text = f"This session's style is {style.name}. The setting outputStyle is for all."
            return Outcome(text=text, data=style.name)
        current, styles = self._current(call.session), self._styles.values()
        rows = [["*" * (it is current), it.name, f"{it.description:.80}"] for it in styles]
        return Outcome(
            table=Table(columns=["", "Style", "Description"], rows=rows),
            choices=[Choice(label=it.name, command=f"/output-style {it.name}") for it in styles],
            data=[{"name": it.name, "current": it is current} for it in styles],
        )


def _style(document: Document) -> _Style:
    if not document.body:
        raise ConfigError(f"{document.file} has no text. Write it after the front matter.")
    keeps = document.flag("keepCodingInstructions", document.flag("keep-coding-instructions", True))
    text = document.body if keeps else f"{document.body}\n\n{_OVERRULES}"
    return _Style(document.text("name") or document.file.stem, document.description, text)


def output_styles(*folders: str | PathLike[str], default: str = "default") -> object:
    """Return the plugin with `/output-style`, which sets how the model writes in a session.

    The files are read now. One that is wrong is skipped, with a notice.

    Args:
        folders: Each .md file in them is a style, beside `default`, `Explanatory` and `Learning`.
            A later one wins its name.
        default: The style of sessions that have chosen none. An unknown one gives a notice.
    """
    return _Styles(as_roots(folders), default)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_Styles(config.roots("output-styles"), config.read(Settings).output_style)]
