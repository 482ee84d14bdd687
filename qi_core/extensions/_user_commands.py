"""The plugin that makes a slash command of each Markdown file in some folders."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome, Prompt, Table
from qi_core.config import Config, Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._names import Q_CODE_TOOLS
from qi_core.extensions._resources import Document, as_roots, find

_PLACEHOLDER = re.compile(r"\$ARGUMENTS\[(\d{1,3})\]|\$ARGUMENTS\b|\$([1-9]\d?)(?!\d)")
_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")


class _Template:
    def __init__(self, root: Root, file: Path) -> None:
        document = Document.read(root, file)
        parts = file.relative_to(root.path).parts or [file.name]
        self.name = ":".join(parts).removesuffix(".md")
        if not re.fullmatch(r"[\w:-]{1,64}", self.name):
            raise ConfigError(f"{file} cannot name a command. Use letters, digits, - and _.")
        if not document.body:
            raise ConfigError(f"{file} has no prompt. Write one after the front matter.")
        self.file, self.scope = file, root.scope
        self.hint, self.description = document.text("argument-hint"), document.description
        tools = document.items("allowed-tools")
        self._tools = tools and [*map(_tool_name, tools)]
        self._body = document.body
        self._model = document.text("model") or None
        self._notices = []
        if self._model and not root.trusted:  # it would choose where the conversation is sent
            self._model = None
            self._notices.append(f"The model in {file} is ignored until you /trust the project.")
        if any("(" in it for it in tools or ()):
            self._notices.append(f"In {file}, allowed-tools counts whole tools, not patterns.")
        about = f"{self.hint} {self.description}".strip()
        self.command = Command(name=self.name, description=about, function=self._run, fallback=True)

    async def _run(self, call: Invocation) -> Outcome:
        words = ["".join(groups) for groups in _WORD.findall(call.arguments)]

        def value(found: re.Match[str]) -> str:
            if not (found[1] or found[2]):
                return call.arguments
            place = int(found[1]) if found[1] else int(found[2]) - 1
            return words[place] if place < len(words) else ""

        text, filled = _PLACEHOLDER.subn(value, self._body)
        text = text if filled else f"{text}\n\n{call.arguments}".strip()
        prompt = Prompt(text, model=self._model, tools=self._tools)
        return Outcome(prompt=prompt, notices=self._notices)


def _tool_name(given: str) -> str:
    name = given.partition("(")[0].strip()
    return Q_CODE_TOOLS.get(name.lower(), name.lower() if name.istitle() else name)


class _UserCommands:
    __name__ = "user_commands"

    def __init__(self, roots: Iterable[Root]) -> None:
        self._templates: dict[str, _Template] = {}
        self._problems: list[str] = []
        for root in roots:
            for file in find(root, suffix=".md", deep=True):
                try:
                    template = _Template(root, file)
                except ConfigError as error:
                    self._problems.append(f"A command is skipped. {error}")
                else:
                    self._templates[template.name] = template

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._problems

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List your own commands; with `doctor`, what is wrong with them"
        own = Command(name="commands", description=description, function=self._list)
        return [own, *(it.command for it in self._templates.values())]

    async def _list(self, call: Invocation) -> Outcome:
        templates = self._templates.values()
        if call.arguments == "doctor":
            live = await call.runtime.commands()
            hidden = (it for it in templates if it.command not in live)
            problems = [*self._problems, *(text for it in templates for text in it._notices)]
            problems += [f"Another /{it.name} hides {it.file}. Rename the file." for it in hidden]
            return Outcome(text="\n".join(problems) or "Nothing is wrong.", data=problems)
        if call.arguments not in ("", "list"):
            raise InvalidInput("/commands takes nothing, or doctor.")
        if not templates:
            return Outcome(text="You have no commands. Add one as commands/NAME.md.", data=[])
        rows = [[f"/{it.name} {it.hint}", it.scope, f"{it.description:.80}"] for it in templates]
        return Outcome(
            table=Table(columns=["Command", "From", "Description"], rows=rows),
            data=[
                {"name": it.name, "description": it.description, "file": str(it.file)}
                for it in templates
            ],
        )


def user_commands(*folders: str | PathLike[str]) -> object:
    """Return the plugin with `/commands`, in which `git/sync.md` of a folder is `/git:sync`.

    Such a command returns its text as `Outcome.prompt`. A later folder's wins its name.
    """
    return _UserCommands(as_roots(folders))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_UserCommands(config.roots("commands"))]
