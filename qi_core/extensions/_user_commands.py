"""The plugin that turns each Markdown file in the given folders into a slash command."""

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


class _FileCommand:
    """A slash command whose prompt is a Markdown file. An invalid file raises `ConfigError`."""

    def __init__(self, root: Root, file: Path) -> None:
        document = Document.read(root, file)
        self.name = _command_name(root, file)
        if not re.fullmatch(r"[\w:-]{1,64}", self.name):
            raise ConfigError(f"{file} cannot name a command. Use letters, digits, - and _.")
        if not document.body:
            raise ConfigError(f"{file} has no prompt. Write one after the front matter.")
        self.file = file
        self.scope = root.scope
        self.argument_hint = document.text("argument-hint")
        self.description = document.description
        self.notices: list[str] = []
        allowed_tools = document.items("allowed-tools")
        self._tools = None if allowed_tools is None else parse_tool_names(allowed_tools)
        self._body = document.body
        self._model = requested_model(document, root, self.notices)
        if any("(" in name for name in allowed_tools or ()):
            self.notices.append(f"In {file}, allowed-tools counts whole tools, not patterns.")
        self.command = Command(
            name=self.name,
            description=f"{self.argument_hint} {self.description}".strip(),
            function=self._run,
            fallback=True,
        )

    async def _run(self, call: Invocation) -> Outcome:
        text = fill_placeholders(self._body, call.arguments, numbered=True)
        prompt = Prompt(text, model=self._model, tools=self._tools)
        return Outcome(prompt=prompt, notices=self.notices)


def _command_name(root: Root, file: Path) -> str:
    """Return the name of a file's command, such as `git:sync` for `git/sync.md`."""
    parts = file.relative_to(root.path).parts or [file.name]  # A root may be a single file.
    return ":".join(parts).removesuffix(".md")


def _broken_command(name: str, problem: str) -> Command:
    """Return a stand-in for an invalid file's command, which only raises the problem.

    Without a stand-in, a line that starts with the command's name would be sent as a prompt.
    """

    def refuse(call: Invocation) -> Outcome:
        raise ConfigError(problem)

    return Command(name=name, description="Cannot be used", function=refuse, fallback=True)


class _UserCommandsPlugin:
    """Provides the commands that the user wrote, and `/commands` to list and check them."""

    __name__ = "user_commands"

    def __init__(self, roots: Iterable[Root]) -> None:
        self._by_name: dict[str, _FileCommand] = {}
        self._broken: list[Command] = []
        self._trusted_names: set[str] = set()
        self._notices: list[str] = []
        for root in roots:
            for file in find_resources(root, suffix=".md", deep=True):
                self._load(root, file)

    def _load(self, root: Root, file: Path) -> None:
        """Add a file's command, or a notice that says why the file is skipped."""
        name = _command_name(root, file)
        try:
            if root.trusted:
                self._trusted_names.add(name)
            elif name in self._trusted_names:  # The user's own command may restrict the tools.
                raise ConfigError(f"{file} replaces yours only once you /trust the project.")
            self._by_name[name] = _FileCommand(root, file)
        except ConfigError as error:
            self._notices.append(f"A command is skipped. {error}")
            if root.trusted:
                with suppress(ConfigError):  # The name itself may be invalid.
                    self._broken.append(_broken_command(name, str(error)))

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._notices

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List your own commands; with `doctor`, what is wrong with them"
        listing = Command(name="commands", description=description, function=self._commands_command)
        return [listing, *(loaded.command for loaded in self._by_name.values()), *self._broken]

    async def _commands_command(self, call: Invocation) -> Outcome:
        if call.arguments == "doctor":
            return await self._list_problems(call)
        if call.arguments not in ("", "list"):
            raise InvalidInput("Use /commands, or /commands doctor.")
        if not self._by_name:
            return Outcome(text="You have no commands. Add one as commands/NAME.md.", data=[])
        rows, data = [], []
        for name, loaded in self._by_name.items():
            rows.append(
                [f"/{name} {loaded.argument_hint}", loaded.scope, f"{loaded.description:.80}"]
            )
            data.append({"name": name, "description": loaded.description, "file": str(loaded.file)})
        table = Table(columns=["Command", "From", "Description"], rows=rows)
        return Outcome(table=table, data=data)

    async def _list_problems(self, call: Invocation) -> Outcome:
        """List the skipped files, the ignored fields, and the commands that another one hides."""
        active_commands = await call.runtime.commands()
        problems = list(self._notices)
        for loaded in self._by_name.values():
            problems += loaded.notices
        for loaded in self._by_name.values():
            if loaded.command not in active_commands:
                problems.append(f"Another /{loaded.name} hides {loaded.file}. Rename the file.")
        return Outcome(text="\n".join(problems) or "Nothing is wrong.", data=problems)


def user_commands(*folders: str | PathLike[str]) -> object:
    """Return the plugin with a slash command for each Markdown file, and `/commands` to list them.

    The file `git/sync.md` in a folder becomes `/git:sync`, which returns the file's text as
    `Outcome.prompt`. If two folders have a command with the same name, the later one is used. The
    files are read now, and an invalid file is skipped with a notice.
    """
    return _UserCommandsPlugin(as_roots(folders))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_UserCommandsPlugin(config.roots("commands"))]
