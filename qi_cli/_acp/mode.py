"""Keeping a session's mode and the client's idea of it the same."""

from acp import schema

from qi_cli._acp.updates import Updates
from qi_cli._plans import run_mode_command
from qi_core import Runtime, Session
from qi_core.errors import InvalidInput

_MODES = {
    "normal": ("Normal", "Reads, edits and runs commands"),
    "plan": ("Plan", "Changes nothing until you approve a plan"),
}


class Mode:
    """A turn holds the session, so a change that the client wants may have to wait."""

    def __init__(self, runtime: Runtime, session: Session, updates: Updates) -> None:
        self._runtime, self._session, self._updates = runtime, session, updates
        self.shown: str | None = None
        """As the client has it. None if there are no modes."""
        self.wanted: str | None = None
        """The client's change, until it is made."""

    async def describe(self) -> schema.SessionModeState | None:
        """Return what the client starts from, if there are modes."""
        self.shown = mode = await self._command()
        if mode is None:
            return None
        every = [
            schema.SessionMode(id=id, name=it[0], description=it[1]) for id, it in _MODES.items()
        ]
        return schema.SessionModeState(current_mode_id=mode, available_modes=every)

    def want(self, mode: str) -> None:
        if mode not in _MODES or self.shown is None:
            raise InvalidInput(f"There is no mode {mode!r:.60}. Use one that the session lists.")
        self.shown = self.wanted = mode

    async def settle(self) -> None:
        """Between turns, make the client's change, or tell it of one that the turn has made."""
        while self.shown is not None:
            mode = await self._command(wanted := self.wanted)
            if wanted == self.wanted:  # or another has come meanwhile
                self.wanted = None
                return await self._show(mode)
        return None

    async def follow(self) -> None:
        """In a turn, tell the client of a change that a tool has made, unless it wants its own."""
        if not self.wanted:
            mode = await self._command()
            await self._show(self.wanted or mode)

    async def _command(self, change: str | None = None) -> str | None:
        return await run_mode_command(self._runtime, self._session, change)

    async def _show(self, mode: str | None) -> None:
        if mode is not None and mode != self.shown:
            self.shown = mode
            await self._updates.send(schema.CurrentModeUpdate(current_mode_id=mode))
