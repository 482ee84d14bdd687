"""The plugin that provides `/sessions`."""

from collections.abc import Iterable

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome


class _SessionCommands:
    __name__ = "session_commands"

    def __init__(self, extensions: Iterable[object]) -> None:
        self._extensions = tuple(extensions)

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List, switch, rename, delete, search, export, import or copy sessions"
        return [Command(name="sessions", description=description, function=self._run)]

    async def _run(self, call: Invocation) -> Outcome:
        # Imported here, since most processes that load the plugin never run it.
        from qi_core.extensions._session_commands.actions import Actions
        from qi_core.extensions._session_commands.grammar import parse

        given = parse(call.arguments)
        if isinstance(given, str):
            return Outcome(text=given, is_help=True)
        outcome: Outcome = await getattr(Actions(call, self._extensions), given.pop("do"))(**given)
        return outcome


def session_commands(*, extensions: Iterable[object] = ()) -> object:
    """Return the plugin that provides `/sessions`.

    The command reads and writes any file, and reaches any store, that its user names. Offer it
    only to someone who may. `copy --to` also takes the URL schemes of `extensions`.
    """
    return _SessionCommands(extensions)
