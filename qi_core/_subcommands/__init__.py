"""`qi config`, `init`, `auth`, `list`, `doctor` and `update`, and the way to a plugin's."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from qi_core._hooks.dispatch import Hooks
from qi_core._load.builder import real_folder
from qi_core._subcommands import auth, config, doctor, init
from qi_core._subcommands.call import Call
from qi_core._util.aio import describe
from qi_core.commands import CommandLine, Outcome, Terminal
from qi_core.errors import HookError, QiError
from qi_core.extensions import _update
from qi_core.extensions._shared.parser import HelpRequested

# These come before the plugins, since they must work when a start would fail.
_OWN = {
    "config": config.run,
    "init": init.run,
    "auth": auth.run,
    "list": doctor.list_plugins,
    "doctor": doctor.run,
    "update": _update.run,
}


def run(
    words: Sequence[str],
    terminal: Terminal,
    cwd: str | os.PathLike[str],
    trust: bool | None,
    settings: Mapping[str, Any] | None,
) -> Outcome | None:
    name, *rest = words or [""]
    folder = Path(real_folder(cwd))
    call = Call(words=rest, terminal=terminal, cwd=folder, trust=trust, settings=settings or {})
    try:
        return _OWN[name](call) if name in _OWN else _of_plugin(name, call)
    except HelpRequested as help:
        return Outcome(text=str(help))


def _of_plugin(name: str, call: Call) -> Outcome | None:
    start = call.start()
    plugins = start.plugins.discover()
    offered = (it for hook in Hooks(plugins)["qi_subcommands"] for it in hook.now() or ())
    subcommand = next((it for it in offered if it.name == name), None)
    notices = start.notices(plugins)
    if subcommand is None:
        for notice in notices:  # one of them may say why it is missing
            call.terminal.say(notice)
        return None
    try:
        outcome = subcommand.function(CommandLine(**attrs.asdict(call, recurse=False)))
    except QiError:
        raise
    except Exception as error:
        raise HookError(start.config.mask(f"qi {name} failed: {describe(error)}")) from error
    if not isinstance(outcome, Outcome):
        raise HookError(f"qi {name} returned {type(outcome).__name__}. Return an Outcome.")
    return attrs.evolve(outcome, notices=[*notices, *outcome.notices])
