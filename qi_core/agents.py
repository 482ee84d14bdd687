"""Subagents: sessions that work for another session, on the same loop and under the same rules.

    helpers = runtime.subagents(session)        # or ctx.subagents, in a tool or a hook
    child = await helpers.start(Assignment("Where is the timeout set?", read_only=True))
    print((await helpers.wait(child.id)).report)

A tool may also return an `Assignment`. Its call then lasts until the subagent has reported, and
the report is its result. Later releases may add fields, statuses and methods.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from qi_core._messages import SubagentStatus
from qi_core._session.session import Session
from qi_core._util.text_and_json import dumps
from qi_core.errors import InvalidInput

__all__ = [
    "Assignment",
    "Subagent",
    "SubagentStatus",
    "Subagents",
    "dismiss_completed",
    "stop_subagents",
]


@attrs.frozen(kw_only=True)
class Assignment:
    """What a subagent is to do. It hears nothing of its parent's conversation but `prompt`.

    It never gets a tool that was withheld from its parent, and is read-only if the parent was.
    """

    prompt: str = attrs.field(kw_only=False)
    title: str = ""
    """A few words for lists; by default, the start of the prompt."""
    name: str | None = None
    """What its reports and messages call it, beside its id."""
    instructions: str | None = None
    """The end of its system prompt, after the runtime's."""
    model: str | None = None
    """By default its parent's, and always so if the host gave that as an object."""
    steps: int = 30
    """How many replies it may take in all."""
    tools: Sequence[str] | None = None
    """The only tools to offer. A name may have `*` in it, here and in `exclude_tools`."""
    exclude_tools: Sequence[str] = ()
    read_only: bool = False
    """Offer only the tools that change nothing."""
    extra_tools: Sequence[str] = ()
    """Names to offer whatever `tools` and `read_only` say."""
    isolation: str | None = None
    """A kind of workspace, such as "worktree", that a `qi_subagent_start` hook must provide."""
    standby: bool = False
    """It takes messages, and one that comes after it has reported sets it to work again."""
    data: Mapping[str, Any] = attrs.Factory(dict)
    """JSON for plugins, which find it in `ctx.assignment`."""

    def __attrs_post_init__(self) -> None:
        texts = (self.prompt, self.title, self.name, self.instructions, self.model, self.isolation)
        if not all(isinstance(it, str | None) for it in texts):
            raise InvalidInput("An Assignment's prompt, title, name and model are each a string.")
        if not (self.prompt or "").strip():
            raise InvalidInput("The subagent's prompt is empty. Say what it is to do.")
        if type(self.steps) is not int or self.steps < 1:
            raise InvalidInput(f"Assignment.steps is {self.steps!r}. Give 1 or more.")
        if not all(map(_is_names, (self.tools or (), self.exclude_tools, self.extra_tools))):
            raise InvalidInput("An Assignment's tools are lists of names, not one string.")
        try:
            dumps({**self.data})
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"An Assignment's data must be a JSON object: {error}.") from None


def _is_names(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(it, str) for it in given)


@attrs.frozen(kw_only=True)
class Subagent:
    """How a subagent stood when it was looked at."""

    id: str
    """Unique among its parent's, and the same in a fork. Its session has another."""
    assignment: Assignment
    """As it was stored: with a title, and narrowed to what the parent could do."""
    status: SubagentStatus
    """`interrupted`: its process died or its runtime closed. `paused`: a call of its has waited."""
    report: str | None
    """None until it has ended."""
    background: bool
    """False if a call of its parent's is to have the report as its result."""
    dismissed: bool
    """Whether `Subagents.dismiss` has taken it off the list."""
    last_tool: str | None
    """The name of the tool that it called last."""
    seconds: float
    """Its time at work, up to its last step or result."""
    session: Session
    """For its entries and its usage. It cannot be run."""

    @property
    def display_status(self) -> str:
        """The status to show: `status`, or "idle" for a completed subagent on standby."""
        return "idle" if self.status == "completed" and self.assignment.standby else self.status


class Subagents(Protocol):
    """The subagents of one session: `ctx.subagents`, or `runtime.subagents(session)`.

    In a subagent they are its parent's, and only `list` and `send` may be used. An id that is not
    among them raises `InvalidInput`.
    """

    @property
    def session(self) -> Session:
        """The parent."""

    async def start(self, assignment: Assignment) -> Subagent:
        """Start one in the background. Its report goes into the parent's next request, once.

        The runtime owns it: an abort of the parent's turn leaves it running, and closing the
        runtime interrupts it. Raises `LimitExceeded` if `Limits.subagents` are running.
        """

    async def list(self) -> Sequence[Subagent]:
        """Return those of the parent's current branch, oldest first, but for the dismissed."""

    async def send(self, to: str, text: str, *, sender: str | None = None) -> None:
        """Store a message for the next request of a `standby` subagent, by id, or of "parent".

        Messages from one sender arrive once and in order. `sender` is who the model is told wrote.
        """

    async def wait(self, id: str) -> Subagent:
        """Return once it is not running, in this process or any other."""

    async def resume(self, id: str) -> None:
        """Set one to work again that was interrupted, or whose calls have been decided.

        `Runtime.resume` does that for all of the parent's.
        """

    async def stop(self, id: str) -> Subagent:
        """End its work for good. One that another process runs stops within a few seconds."""

    async def dismiss(self, id: str) -> None:
        """Stop it, take it off the list, and let no message wake it. Its session stays."""


async def stop_subagents(subagents: Subagents, chosen: Iterable[Subagent]) -> str:
    """Stop the chosen subagents, and return a line for the user on what happened to each one."""
    lines = []
    for subagent in chosen:
        # A subagent on standby is stopped even after its report, since a message could wake it.
        if subagent.report is not None and not subagent.assignment.standby:
            lines.append(f"{subagent.id} is not running: it is {subagent.display_status}.")
            continue
        stopped = await subagents.stop(subagent.id)
        if stopped.report is None:
            lines.append(f"{stopped.id} runs in another process, which has been asked to stop it.")
        else:
            lines.append(f"{stopped.id}: {stopped.report}")
    return "\n".join(lines) or "No subagent is running."


async def dismiss_completed(subagents: Subagents) -> list[str]:
    """Dismiss the completed subagents, and return their ids. Idle subagents on standby stay."""
    listed = await subagents.list()
    ids = [subagent.id for subagent in listed if subagent.display_status == "completed"]
    for id in ids:
        await subagents.dismiss(id)
    return ids
