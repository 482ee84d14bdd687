"""All that a turn knows about other agents. The `subagents` package implements these protocols."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from qi_core._messages import SubagentStatus, ToolResult
from qi_core._runtime.budget import BudgetTracker
from qi_core._runtime.state import TurnState
from qi_core.agents import Assignment


class Parent(NamedTuple):
    """What a subagent's turn knows about the turn that it works for."""

    assignment: Assignment
    call_id: str | None
    """The parent's call that waits for the report. None for a background subagent."""
    budget: Callable[[], BudgetTracker]
    """Returns the tracker of the parent's latest turn, whose budget also binds the subagent."""
    is_blocked: bool
    """Whether the parent does nothing but wait, so that its clock stops with the subagent's."""


class Delegation(Protocol):
    """How the gate hands a tool call to a foreground subagent."""

    async def create_for_call(self, assignment: Assignment, call_id: str) -> str:
        """Store a subagent whose report will be the call's result, and return the subagent's id."""

    async def result_of(self, id: str, ending: SubagentStatus | None = None) -> ToolResult | None:
        """Run a subagent and return its report, or None while it waits for a decision.

        With an `ending`, the subagent does no more work and reports at once. A cancellation leaves
        the subagent running, so call this again.
        """

    async def interrupt(self, id: str) -> None:
        """Abort a subagent's work without a report, so that a resume continues it."""

    def preview(self, report: str, entry_id: str) -> str:
        """Return as much of a report as the model gets at once."""


class Peers(Protocol):
    """The other agents of a turn: a session's subagents, or in a subagent its parent and team."""

    @property
    def parent(self) -> Parent | None:
        """The turn that this one works for, if this one is a subagent's."""

    @property
    def delegation(self) -> Delegation: ...

    def join(self, turn: TurnState) -> None:
        """Work for this turn from now on. This comes before any other method."""

    async def receive(self) -> bool:
        """Append the other agents' new messages and reports. Return whether there were any."""

    async def wait(self, send_steering: Callable[[], Awaitable[bool]]) -> bool:
        """After an answer, return whether a new message means that the model must answer again.

        A turn with `wait_for_subagents` waits here while any subagent is running.
        """

    def wake(self) -> None:
        """Make `wait` look for the user's steering now."""

    async def resume(self) -> bool:
        """Restart the subagents that can continue. Return whether any has yet to report."""

    async def settle(self) -> None:
        """Wait until no subagent is running."""

    async def record_usage(self) -> None:
        """Add to the session what its subagents have used since the last such record."""
