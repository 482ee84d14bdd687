"""Finding and running the plugins' slash commands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qi_core._hooks.dispatch import Hooks
from qi_core._session.session import SOURCE
from qi_core._util.aio import call_off_loop, describe
from qi_core.commands import Command, Invocation, Outcome, did_you_mean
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


def find(commands: Mapping[str, Provided], line: str) -> tuple[Provided, str]:
    """Return the command that a line names, and the rest of the line."""
    name, *rest = line.split(maxsplit=1) or [""]
    if not name.startswith("/") or name[1:] not in commands:
        if advice := did_you_mean(name[1:], commands):
            raise InvalidInput(f"There is no command {name!r:.60}. {advice}")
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
