"""`qi list`, which lists the plugins, and running a subcommand that a plugin provides."""

import attrs

from qi_core._hooks.dispatch import Hooks, Plugin
from qi_core._hooks.specs import Specs
from qi_core._subcommands.call import SubcommandCall
from qi_core._util.aio import describe_error
from qi_core.commands import CommandLine, Outcome, Table
from qi_core.errors import HookError, QiError
from qi_core.extensions._shared.parser import Parser


def list_plugins(call: SubcommandCall) -> Outcome:
    """Run `qi list`: show each plugin with its origin and state, and the subcommands they add."""
    call.parse(Parser(prog="qi list", description="List the plugins, and where each is from."))
    builder = call.builder()
    builder.plugin_loader.tolerant = True
    plugins, _ = builder.assemble()
    added = [
        (hook.plugin.name, command)
        for hook in Hooks(plugins)[Specs.qi_subcommands]
        for command in hook.call_sync() or ()
    ]
    lines = [f"qi {command.name}: {command.description} ({owner})" for owner, command in added]
    notices = builder.notices(plugins)
    data = [
        {"name": name, "from": origin, "state": _state(plugin)}
        for name, origin, plugin in builder.plugin_loader.inventory
    ]
    table = Table(columns=["Plugin", "From", "State"], rows=[list(row.values()) for row in data])
    return Outcome(table=table, text="\n".join(lines), notices=notices, data=data)


def _state(plugin: Plugin | None) -> str:
    if plugin is None:
        return "off"
    return "skipped" if plugin.problem else "on"


def run_plugin_subcommand(name: str, call: SubcommandCall) -> Outcome | None:
    """Run the subcommand that a plugin provides under this name. Return None if none does."""
    builder = call.builder()
    plugins = builder.plugin_loader.discover()
    hooks = Hooks(plugins)[Specs.qi_subcommands]
    offered = (command for hook in hooks for command in hook.call_sync() or ())
    subcommand = next((candidate for candidate in offered if candidate.name == name), None)
    notices = builder.notices(plugins)
    if subcommand is None:
        for notice in notices:  # one of them may explain why the subcommand is missing
            call.terminal.say(notice)
        return None
    try:
        outcome = subcommand.function(CommandLine(**attrs.asdict(call, recurse=False)))
    except QiError:
        raise
    except Exception as error:
        raise HookError(
            builder.config.mask(f"qi {name} failed: {describe_error(error)}")
        ) from error
    if not isinstance(outcome, Outcome):
        raise HookError(f"qi {name} returned {type(outcome).__name__}. Return an Outcome.")
    # A plugin may answer --help with text alone, without setting `is_help`.
    if outcome.data is None and ("--help" in call.words or "-h" in call.words):
        outcome = attrs.evolve(outcome, is_help=True)
    return attrs.evolve(outcome, notices=[*notices, *outcome.notices])
