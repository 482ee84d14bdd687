"""Slash commands and subcommands. A plugin provides them, and a front end draws what they return.

Later releases may add fields to `Invocation`, `CommandLine` and `Outcome`.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from qi_core._messages import Prompt
from qi_core._protocols import Workspace
from qi_core._session.session import Session
from qi_core.errors import ConfigError, InvalidInput

if TYPE_CHECKING:
    from qi_core._runtime.runtime import Runtime
    from qi_core._session_manager.manager import Sessions

__all__ = [
    "Choice",
    "Command",
    "CommandLine",
    "Invocation",
    "Outcome",
    "Subcommand",
    "Table",
    "Terminal",
    "join_arguments",
    "split_arguments",
]

_ARGUMENT = re.compile(r"""(?P<option>--[\w-]+=)?(?P<quoted>(?:"[^"]*")+|(?:'[^']*')+)(?!\S)|\S+""")


def split_arguments(arguments: str) -> list[str]:
    """Split a slash command's arguments into words, as `/sessions` does.

    Unlike in a shell, only a whole word or the value of `--option=` can be quoted, so apostrophes
    and backslashes need no escaping. Inside quotes, a doubled quote stands for one quote.
    """
    words = []
    for match in _ARGUMENT.finditer(arguments):
        quoted = match["quoted"]
        if quoted is None:
            words.append(match[0])
        else:
            quote = quoted[0]
            words.append((match["option"] or "") + quoted[1:-1].replace(quote * 2, quote))
    return words


def join_arguments(words: Iterable[str]) -> str:
    """Quote and join words, so that `split_arguments` returns them unchanged."""
    return " ".join('"' + word.replace('"', '""') + '"' for word in words)


@attrs.frozen(kw_only=True)
class Table:
    """Plain text in rows, each with one cell for each of the `columns`, which are headings."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@attrs.frozen(kw_only=True)
class Choice:
    """Something to offer the user. If they take it, the front end runs `command`."""

    label: str
    command: str


@attrs.frozen(kw_only=True)
class Outcome:
    """What a command has to show. All of its text is plain, never markup."""

    table: Table | None = None
    text: str = ""
    """To show after the table."""
    notices: Sequence[str] = ()
    """What was skipped, or went wrong without stopping the command."""
    failed: bool = False
    """Whether a part of the work failed. A command that fails whole raises a `QiError`."""
    choices: Sequence[Choice] = ()
    """For a front end that has a picker. With a table, there is one for each row."""
    confirm: Choice | None = None
    """A question to put, and what to run if the answer is yes."""
    session: Session | None = None
    """The session that the front end should switch to."""
    resume: bool = False
    """Whether the front end should go on with the session's turn."""
    reload: bool = False
    """Whether the front end should read the settings, plugins and skills anew, if it can."""
    prompt: Prompt | None = None
    """What the front end should run as the session's next turn."""
    data: Any = None
    """The result as JSON, for programs."""
    is_help: bool = False
    """Whether `text` is the command's help, which `qi` prints even with `--json`."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Invocation:
    """One use of a command."""

    arguments: str
    """What followed the name."""
    runtime: "Runtime"
    session: Session | None
    """The one that the user is in."""
    sessions: "Sessions"
    """Those of that session's store. With none, or one opened by its path, the runtime's."""
    workspace: Workspace
    context: Any
    """Whatever the host passed as `context=`."""
    progress: Callable[[int, int | None], None]
    """Call this in long work, with how much is done and, if that is known, of how much."""

    async def append(self, custom_type: str, data: Any) -> None:
        """Do as `Context.append` does. Raises `SessionBusy` during a turn."""
        if self.session is None:
            raise InvalidInput("This command changes a session. Run it in one.")
        async with self.session.hold() as append:
            await append(custom_type, data)


@attrs.frozen(kw_only=True)
class Command:
    """`/NAME ARGUMENTS`, which a `qi_commands` hook provides and `Runtime.command` runs."""

    name: str
    """Without the slash."""
    description: str
    function: Callable[[Invocation], Outcome | Awaitable[Outcome]]
    """A plain function runs in a thread."""
    fallback: bool = False
    """It gives way to another command of its name, which is otherwise an error."""

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[^\s/]+", self.name):
            raise ConfigError(f"{self.name!r} cannot name a command. Use one word, with no slash.")


class Terminal(Protocol):
    """The person at a subcommand."""

    def say(self, text: str) -> None:
        """Show something at once, beside the outcome."""

    def ask(self, question: str, *, secret: bool = False) -> str:
        """Return a line of input. Raises `InvalidInput` if there is no more."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class CommandLine:
    """One use of a subcommand. `cwd`, `trust` and `settings` are for `load_runtime`."""

    words: Sequence[str]
    """Those after its name."""
    terminal: Terminal
    cwd: Path
    trust: bool | None
    settings: Mapping[str, Any]


@attrs.frozen(kw_only=True)
class Subcommand:
    """`qi NAME WORDS...`, which needs no session and no model."""

    name: str
    description: str
    function: Callable[[CommandLine], Outcome]
    """It is plain, and no event loop is running."""

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", self.name):
            raise ConfigError(f"{self.name!r} cannot name a subcommand. Use a-z, digits and '-'.")
