"""Keeping a session's mode and the mode that the client shows the same."""

from acp import schema

from qi_cli._acp.updates import UpdateSender
from qi_cli._plans import run_mode_command
from qi_core import Runtime, Session
from qi_core.errors import InvalidInput

_MODES = {
    "normal": ("Normal", "Reads, edits and runs commands"),
    "plan": ("Plan", "Changes nothing until you approve a plan"),
}


class ModeSync:
    """Applies the client's mode changes to a session, and reports the session's to the client.

    A running turn holds the session, so a change that the client requests may have to wait.
    """

    def __init__(self, runtime: Runtime, session: Session, updates: UpdateSender) -> None:
        self._runtime = runtime
        self._session = session
        self._updates = updates
        self.client_mode: str | None = None
        """The mode that the client shows, or None if the runtime has no modes."""
        self.requested: str | None = None
        """The mode that the client has requested, until it is applied."""

    async def describe(self) -> schema.SessionModeState | None:
        """Return the current and the available modes, or None if the runtime has no modes."""
        self.client_mode = await run_mode_command(self._runtime, self._session)
        if self.client_mode is None:
            return None
        modes = [
            schema.SessionMode(id=id, name=name, description=description)
            for id, (name, description) in _MODES.items()
        ]
        return schema.SessionModeState(current_mode_id=self.client_mode, available_modes=modes)

    def request(self, mode: str) -> None:
        """Record a change that the client wants. `reconcile` applies it."""
        if mode not in _MODES or self.client_mode is None:
            raise InvalidInput(f"There is no mode {mode!r:.60}. Use one that the session lists.")
        self.client_mode = self.requested = mode

    async def reconcile(self) -> None:
        """Between turns, apply the requested mode, or report a change that the turn has made."""
        while self.client_mode is not None:
            requested = self.requested
            mode = await run_mode_command(self._runtime, self._session, requested)
            if requested == self.requested:  # Otherwise a newer request arrived in the meantime.
                self.requested = None
                await self._report(mode)
                return

    async def report_tool_change(self) -> None:
        """During a turn, report a change that a tool has made, unless a request is waiting."""
        if not self.requested:
            mode = await run_mode_command(self._runtime, self._session)
            await self._report(self.requested or mode)

    async def _report(self, mode: str | None) -> None:
        if mode is not None and mode != self.client_mode:
            self.client_mode = mode
            await self._updates.send(schema.CurrentModeUpdate(current_mode_id=mode))
