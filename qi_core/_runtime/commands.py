"""Finding and running the plugins' slash commands."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from qi_core._hooks.dispatch import Hooks
from qi_core._session.session import SOURCE
from qi_core._util.aio import call_off_loop, describe
from qi_core.commands import Command, Invocation, Outcome
from qi_core.errors import ConfigError, HookError, InvalidInput, QiError


class Provided(NamedTuple):
    command: Command
    plugin: str


async def collect(hooks: Hooks) -> dict[str, Provided]:
    provided = await hooks.gather("qi_commands", _check_names)
    found: dict[str, Provided] = {}
    for plugin, command in sorted(provided, key=lambda it: it[1].fallback):
        found.setdefault(command.name, Provided(command, plugin))
    return found


def _check_names(commands: Sequence[Command]) -> None:
    firm: dict[str, Command] = {}
    for command in commands:
        if not command.fallback and firm.setdefault(command.name, command) is not command:
            raise ConfigError(f"Two plugins provide /{command.name}. Leave one out.")


def is_meant(commands: Collection[str], line: str) -> bool:
    """A path is no command, and nor is an unknown word that starts a sentence."""
    import difflib

    if not (found := re.fullmatch(r"/([^\s/]+)(\s.*)?", line.strip(), re.DOTALL)):
        return False
    alone = not found[2] and "." not in found[1]
    in_group = re.fullmatch(r"[\w-]+(:[\w-]+)+", found[1])  # such as /skill:NAME
    return alone or bool(in_group or difflib.get_close_matches(found[1], commands, cutoff=0.85))


def find(commands: Mapping[str, Provided], line: str) -> tuple[Provided, str]:
    """Return the command that a line names, and the rest of the line."""
    name, *rest = line.split(maxsplit=1) or [""]
    if not name.startswith("/") or name[1:] not in commands:
        import difflib

        for meant in difflib.get_close_matches(name[1:], commands, 1, 0.85):
            raise InvalidInput(f"There is no command {name!r:.60}. Is /{meant} meant?")
        choices = ", ".join(f"/{name}" for name in sorted(commands)) or "none"
        raise InvalidInput(f"There is no command {name!r:.60}. The commands are: {choices}.")
    return commands[name[1:]], "".join(rest).strip()


async def run(provided: Provided, invocation: Invocation) -> Outcome:
    command, source = provided.command, SOURCE.set(provided.plugin)
    try:
        outcome = await call_off_loop(command.function, invocation)
    except QiError:
        raise
    except Exception as error:
        raise HookError(f"The command /{command.name} failed: {describe(error)}") from error
    finally:
        SOURCE.reset(source)
    if not isinstance(outcome, Outcome):
        raise HookError(f"/{command.name} returned {type(outcome).__name__}. Return an Outcome.")
    return outcome
