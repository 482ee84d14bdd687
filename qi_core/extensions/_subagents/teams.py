"""Teams: named subagents in the background, which can write to each other and to their lead."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

import attrs
from annotated_types import MaxLen

from qi_core import Context, Tool, ToolError, tool
from qi_core.agents import Assignment, Subagent, Subagents
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded
from qi_core.extensions._subagents.types import NAME, NAME_RULE
from qi_core.extensions._subagents.worktrees import standing_worktree

LEAD = "team-lead"
EVERYONE = "*"
AT_WORK = ("running", "paused")

_STATE = "qi_core.team"
_MEMBER = (
    "You are {name}, in the team {team}. Only send_message reaches a teammate. To wait for one, "
    "end your turn: a message wakes you."
)
_WHEN = "For long work in parallel roles that must talk to each other, you can form a team."
_HOW = (
    "Add a teammate with agent(name=, team_name=, run_in_background=true), in a worktree if it "
    "edits. Reports and messages come to you, so do not poll. A message wakes an idle or "
    "interrupted teammate. End with team_delete."
)


class Team:
    """A session's team: named subagents, which can write to each other and to it, their lead.

    Use `Team(ctx)` in a tool or a hook, or `Team(runtime.subagents(session))` between turns: during
    one, that raises `SessionBusy` from `create` and `delete`. The team is in the session, and this
    keeps nothing itself. A teammate may only look and `send`. A call that cannot be done raises
    `InvalidInput`.
    """

    def __init__(self, where: Context | Subagents) -> None:
        if not (isinstance(where, Context) or hasattr(where, "dismiss")):
            raise InvalidInput("Team() takes a ctx, or runtime.subagents(session).")
        self._ctx = where if isinstance(where, Context) else None
        self._subagents = where.subagents if isinstance(where, Context) else where
        self._own = self._ctx and self._ctx.assignment

    @property
    def name(self) -> str | None:
        """The name of the active team, or None if there is none."""
        return self._state.get("name")

    async def create(self, name: str, *, description: str = "") -> None:
        """Make the session the lead of a team. It can lead one at a time.

        A name has up to 64 letters, digits, `-` and `_`. Every teammate is told the `description`.
        """
        self._check_lead()
        _check_name(name, "a team")
        async with self._changing() as append:
            if self.name:
                raise InvalidInput(f"The team {self.name} is active. Delete it first.")
            state = {"name": name, "description": description, "id": os.urandom(4).hex()}
            await append(_STATE, state)
        self._emit("team.create", {"team": name})

    async def members(self) -> Mapping[str, Subagent]:
        """Return the teammates by name; none if there is no team. A `completed` one is idle."""
        return {str(it.assignment.name): it for it in await self._ever_added()}

    async def add(self, name: str, assignment: Assignment) -> Subagent:
        """Start a teammate in the background. One of that name is replaced, unless it is at work.

        It gets `send_message`, and a message wakes it after it has reported. Raises `LimitExceeded`
        if `Limits.subagents` are running.
        """
        self._check_lead()
        _check_name(name, "a teammate")
        if not isinstance(assignment, Assignment):
            raise InvalidInput('add() takes an Assignment, such as Assignment("Write the API").')
        if name.casefold() == LEAD:
            raise InvalidInput(f"{LEAD} is reserved. Choose another name.")
        old = (await self.members()).get(name)
        team = self._active()
        if old and old.status in AT_WORK:
            raise InvalidInput(f"{name} is at work. Send it a message, or choose another name.")
        role = f"{_MEMBER.format(name=name, team=team['name'])}\n{team['description']}"
        new = await self._subagents.start(
            attrs.evolve(
                assignment,
                name=name,
                standby=True,
                instructions=f"{assignment.instructions or ''}\n\n{role}".strip(),
                extra_tools=[*assignment.extra_tools, send_message.name],
                data={**assignment.data, "team": team},
            )
        )
        if old:
            await self._subagents.dismiss(old.id)
        return new

    async def send(self, to: str, text: str) -> Sequence[str]:
        """Write to a teammate, to "team-lead", or with "*" to all others. Return who gets it.

        The message is stored for each one's next request. "*" passes over those that have ended for
        good.
        """
        if not (isinstance(text, str) and text.strip()):
            raise InvalidInput("The message is empty. Give it some text.")
        members = await self.members()
        team = self._active()
        own = str(self._own.name) if self._own else LEAD
        others = {LEAD: "parent", **{name: it.id for name, it in members.items()}}
        others.pop(own, None)
        if to == own:
            raise InvalidInput("A message cannot go to its own sender. Name another recipient.")
        if to != EVERYONE and to not in others:
            known = ", ".join(others) or "nobody else yet"
            raise InvalidInput(f"The team has no member {to!r:.80}. It has {known}.")
        reached = []
        for name in others if to == EVERYONE else [to]:
            try:
                await self._subagents.send(others[name], text, sender=own)
                reached.append(name)
            except InvalidInput as error:  # a broadcast passes over those that have ended for good
                if to != EVERYONE or isinstance(error, LimitExceeded):
                    raise
        self._emit("team.message", {"team": team["name"], "from": own, "to": reached}, text)
        return reached

    async def delete(self, *, force: bool = False) -> Sequence[str]:
        """End the team, and return the paths of the worktrees that have its work. They stay.

        Only with `force` does it stop teammates that are at work.
        """
        self._check_lead()
        members = await self._ever_added()
        team = self._active()
        busy = [str(it.assignment.name) for it in members if it.status in AT_WORK]
        if busy and not force:
            raise InvalidInput(f"Still at work: {', '.join(busy)}. Wait for their reports.")
        for member in members:  # first, since this needs no hold on the lead
            if member.report is None:
                await self._subagents.stop(member.id)
        for member in members:
            await self._subagents.dismiss(member.id)
        async with self._changing() as append:
            await append(_STATE, None)
        self._emit("team.delete", {"team": team["name"]})
        trees = (standing_worktree(it.session) for it in members)
        return [it["path"] for it in trees if it]

    @property
    def _state(self) -> Mapping[str, Any]:
        found = self._own.data.get("team") if self._own else self._subagents.session.state(_STATE)
        return found if isinstance(found, dict) else {}

    async def _ever_added(self) -> list[Subagent]:
        found = await self._subagents.list()
        return [it for it in found if self._state and it.assignment.data.get("team") == self._state]

    def _active(self) -> Mapping[str, Any]:
        if not self._state:
            raise InvalidInput("No team is active. Create one first.")
        return self._state

    def _emit(self, name: str, data: Mapping[str, Any], text: str | None = None) -> None:
        if self._ctx:
            self._ctx.emit(name, data, text=text)

    def _check_lead(self) -> None:
        if self._own:
            raise InvalidInput("Nested teammate spawn rejected: only the lead can change the team.")

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[Callable[[str, Any], Awaitable[None]]]:
        if self._ctx:
            yield self._ctx.append
        else:
            async with self._subagents.session.hold() as append:
                yield append


def _check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise InvalidInput(f"{name!r:.80} cannot name {what}. {NAME_RULE}")


def standing(member: Subagent) -> str:
    return "idle" if member.status == "completed" and member.assignment.standby else member.status


async def facts(ctx: Context, prompt: str | None) -> dict[str, str] | None:
    """A teammate hears of each newcomer. The lead knows, and is told with each prompt."""
    team = Team(ctx)
    if ctx.assignment:
        members = await team.members() if team.name else {}
        lines = [f"{name}: {it.assignment.title}" for name, it in members.items()]
        return {"team": "\n".join([LEAD, *lines])} if lines else None
    if prompt is None:
        return None
    if not team.name:
        return {"team": _WHEN}
    members = await team.members()
    lines = [f"{name} ({standing(it)}): {it.assignment.title}" for name, it in members.items()]
    return {"team": "\n".join([f"You lead {team.name}. {_HOW} When the user last wrote:", *lines])}


@asynccontextmanager
async def as_tool_error() -> AsyncIterator[None]:
    try:
        yield
    except (InvalidInput, ConfigError) as error:
        raise ToolError(str(error)) from None


@tool
async def team_create(
    ctx: Context, team_name: str, description: Annotated[str, MaxLen(1000)] = ""
) -> str:
    """Form a team of subagents that can message each other, with you as its lead."""
    async with as_tool_error():
        await Team(ctx).create(team_name, description=description)
    return f"You lead {team_name}. {_HOW}"


@tool
async def send_message(ctx: Context, to: str, message: str) -> str:
    """Write to a teammate by name, to team-lead, or with * to all. Their next step has it."""
    async with as_tool_error():
        reached = await Team(ctx).send(to, message)
    return f"Sent to {', '.join(reached) or 'nobody, since no other member can be reached'}."


@tool
async def team_delete(ctx: Context) -> str:
    """End the team, once no teammate is at work. Worktrees with changes are kept."""
    async with as_tool_error():
        return deleted(await Team(ctx).delete())


def deleted(kept: Sequence[str]) -> str:
    return "The team is deleted." + (f" These worktrees are kept: {', '.join(kept)}" * bool(kept))


TOOLS: Sequence[Tool] = (team_create, send_message, team_delete)
