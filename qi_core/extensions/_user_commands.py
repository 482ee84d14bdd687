"""The plugin that makes a slash command of each Markdown file in some folders."""

import re
from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path

from qi_core import Prompt, hookimpl
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._shared.commands import fill_placeholders
from qi_core.extensions._shared.resources import Document, as_roots, find_resources, requested_model
from qi_core.extensions._shared.tool_names import parse_tool_names


class _Template:
    def __init__(self, root: Root, file: Path) -> None:
        document = Document.read(root, file)
        self.name = _name(root, file)
        if not re.fullmatch(r"[\w:-]{1,64}", self.name):
            raise ConfigError(f"{file} cannot name a command. Use letters, digits, - and _.")
        if not document.body:
            raise ConfigError(f"{file} has no prompt. Write one after the front matter.")
        self.file, self.scope = file, root.scope
        self.hint, self.description = document.text("argument-hint"), document.description
        tools = document.items("allowed-tools")
        self._tools = tools and parse_tool_names(tools)
        self._body = document.body
        self.notices: list[str] = []
        self._model = requested_model(document, root, self.notices)
        if any("(" in it for it in tools or ()):
            self.notices.append(f"In {file}, allowed-tools counts whole tools, not patterns.")
        about = f"{self.hint} {self.description}".strip()
        self.command = Command(name=self.name, description=about, function=self._run, fallback=True)

    async def _run(self, call: Invocation) -> Outcome:
        text = fill_placeholders(self._body, call.arguments, numbered=True)
        prompt = Prompt(text, model=self._model, tools=self._tools)
        return Outcome(prompt=prompt, notices=self.notices)


def _name(root: Root, file: Path) -> str:
    return ":".join(file.relative_to(root.path).parts or [file.name]).removesuffix(".md")


def _refusing(name: str, why: str) -> Command:
    """Without this, a line with the name of a broken command would be sent as a prompt."""

    def refuse(call: Invocation) -> Outcome:
        raise ConfigError(why)

    return Command(name=name, description="Cannot be used", function=refuse, fallback=True)


class _UserCommands:
    __name__ = "user_commands"

    def __init__(self, roots: Iterable[Root]) -> None:
        self._templates: dict[str, _Template] = {}
        self._problems: list[str] = []
        self._broken: list[Command] = []
        trusted: set[str] = set()
        for root in roots:
            for file in find_resources(root, suffix=".md", deep=True):
                try:
                    self._add(root, file, trusted)
                except ConfigError as error:
                    self._problems.append(f"A command is skipped. {error}")
                    if root.trusted:
                        with suppress(ConfigError):  # its name may be what is wrong
                            self._broken.append(_refusing(_name(root, file), str(error)))

    def _add(self, root: Root, file: Path, trusted: set[str]) -> None:
        name = _name(root, file)
        if root.trusted:
            trusted.add(name)
        elif name in trusted:  # the user's may narrow the tools
            raise ConfigError(f"{file} replaces yours only once you /trust the project.")
        self._templates[name] = _Template(root, file)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._problems

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List your own commands; with `doctor`, what is wrong with them"
        own = Command(name="commands", description=description, function=self._list)
        return [own, *(it.command for it in self._templates.values()), *self._broken]

    async def _list(self, call: Invocation) -> Outcome:
        templates = self._templates.values()
        if call.arguments == "doctor":
            live = await call.runtime.commands()
            hidden = (it for it in templates if it.command not in live)
            problems = [*self._problems, *(text for it in templates for text in it.notices)]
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
    """Return the plugin with a slash command for each Markdown file, and `/commands` to list them.

    `git/sync.md` in a folder is `/git:sync`, which returns its text as `Outcome.prompt`. A later
    folder's wins its name. The files are read now, and one that is wrong gets a notice.
    """
    return _UserCommands(as_roots(folders))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_UserCommands(config.roots("commands"))]
