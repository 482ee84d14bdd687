"""Teams: named background subagents that can send messages to each other and to their lead.

The tools pass `Team`'s error messages on to the model.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

import attrs
from annotated_types import MaxLen

from qi_core import Context, Tool, ToolError, tool
from qi_core._shared_features.subagent_actions import display_status
from qi_core.agents import Assignment, Subagent, Subagents
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded
from qi_core.extensions._subagents.agent_types import NAME_PATTERN, NAME_RULE
from qi_core.extensions._subagents.worktrees import current_worktree

_LEAD = "team-lead"
_EVERYONE = "*"
_BUSY_STATUSES = ("running", "paused")

_TEAM_STATE = "qi_core.team"
_MEMBER_INSTRUCTIONS = (
    "You are {name}, in the team {team}. Only send_message reaches a teammate. To wait for one, "
    "end your turn: a message wakes you."
)
_WHEN_TO_FORM = "For long work in parallel roles that must talk to each other, you can form a team."
_HOW_TO_LEAD = (
    "Add a teammate with agent(name=, team_name=, run_in_background=true), in a worktree if it "
    "edits. Reports and messages come to you, so do not poll. A message wakes an idle or "
    "interrupted teammate. End with team_delete."
)


class Team:
    """A session's team: named subagents that can message each other and the session, their lead.

    Use `Team(ctx)` in a tool or a hook, and `Team(runtime.subagents(session))` between turns. With
    the second form, `create` and `delete` raise `SessionBusy` while a turn is running.

    The team is stored in the session, so this object has no state of its own. A teammate may only
    read the team and call `send`. A call that cannot be carried out raises `InvalidInput`.
    """

    def __init__(self, where: Context | Subagents) -> None:
        if not (isinstance(where, Context) or hasattr(where, "dismiss")):
            raise InvalidInput("Team() takes a ctx, or runtime.subagents(session).")
        self._ctx = where if isinstance(where, Context) else None
        self._subagents = where.subagents if isinstance(where, Context) else where
        self._assignment = self._ctx.assignment if self._ctx else None
        """The caller's assignment if the caller is a subagent, and None for the lead."""

    @property
    def name(self) -> str | None:
        """The name of the active team, or None if there is none."""
        return self._state.get("name")

    async def create(self, name: str, *, description: str = "") -> None:
        """Create a team, with the session as its lead. A session can lead one team at a time.

        A name has up to 64 letters, digits, `-` and `_`. The `description` is added to every
        teammate's instructions.
        """
        self._require_lead()
        _check_name(name, "a team")
        async with self._appender() as append:
            if self.name:
                raise InvalidInput(f"The team {self.name} is active. Delete it first.")
            # The id keeps this team's members apart from those of an earlier team of that name.
            team = {"name": name, "description": description, "id": os.urandom(4).hex()}
            await append(_TEAM_STATE, team)
        self._emit("team.create", {"team": name})

    async def members(self) -> Mapping[str, Subagent]:
        """Return the teammates by name, or an empty mapping if there is no team.

        A teammate whose status is `completed` is idle, and a message wakes it.
        """
        return {str(member.assignment.name): member for member in await self._list_members()}

    async def add(self, name: str, assignment: Assignment) -> Subagent:
        """Start a teammate in the background.

        It replaces a teammate of the same name, unless that one is running or paused. The new
        teammate gets the `send_message` tool, and a message wakes it after it has reported. Raises
        `LimitExceeded` if as many subagents are running as `Limits.subagents` allows.
        """
        self._require_lead()
        _check_name(name, "a teammate")
        if not isinstance(assignment, Assignment):
            raise InvalidInput('add() takes an Assignment, such as Assignment("Write the API").')
        if name.casefold() == _LEAD:
            raise InvalidInput(f"{_LEAD} is reserved. Choose another name.")
        replaced = (await self.members()).get(name)
        team = self._require_team()
        if replaced and replaced.status in _BUSY_STATUSES:
            raise InvalidInput(f"{name} is at work. Send it a message, or choose another name.")
        role = f"{_MEMBER_INSTRUCTIONS.format(name=name, team=team['name'])}\n{team['description']}"
        teammate = await self._subagents.start(
            attrs.evolve(
                assignment,
                name=name,
                standby=True,
                instructions=f"{assignment.instructions or ''}\n\n{role}".strip(),
                extra_tools=[*assignment.extra_tools, send_message.name],
                data={**assignment.data, "team": team},
            )
        )
        if replaced:
            await self._subagents.dismiss(replaced.id)
        return teammate

    async def send(self, to: str, text: str) -> Sequence[str]:
        """Send a message, and return the names of its recipients.

        `to` is a teammate's name, "team-lead", or "*" for everyone but the sender. The message is
        stored, and goes into each recipient's next request. "*" skips the teammates that have
        ended for good.
        """
        if not (isinstance(text, str) and text.strip()):
            raise InvalidInput("The message is empty. Give it some text.")
        members = await self.members()
        team = self._require_team()
        sender = str(self._assignment.name) if self._assignment else _LEAD
        addresses = {_LEAD: "parent", **{name: member.id for name, member in members.items()}}
        addresses.pop(sender, None)
        if to == sender:
            raise InvalidInput("A message cannot go to its own sender. Name another recipient.")
        if to != _EVERYONE and to not in addresses:
            known = ", ".join(addresses) or "nobody else yet"
            raise InvalidInput(f"The team has no member {to!r:.80}. It has {known}.")
        recipients = list(addresses) if to == _EVERYONE else [to]
        reached = []
        for name in recipients:
            try:
                await self._subagents.send(addresses[name], text, sender=sender)
                reached.append(name)
            except InvalidInput as error:  # A broadcast skips a teammate that has ended for good.
                if to != _EVERYONE or isinstance(error, LimitExceeded):
                    raise
        self._emit("team.message", {"team": team["name"], "from": sender, "to": reached}, text)
        return reached

    async def delete(self, *, force: bool = False) -> Sequence[str]:
        """Delete the team, and return the paths of the worktrees that hold its work.

        Those worktrees are kept. If a teammate is running or paused, this raises `InvalidInput`,
        or with `force` stops the teammate.
        """
        self._require_lead()
        members = await self._list_members()
        team = self._require_team()
        busy = [
            str(member.assignment.name) for member in members if member.status in _BUSY_STATUSES
        ]
        if busy and not force:
            raise InvalidInput(f"Still at work: {', '.join(busy)}. Wait for their reports.")
        # Stop them all first, since stopping works even if the lead's session cannot be held.
        for member in members:
            if member.report is None:
                await self._subagents.stop(member.id)
        for member in members:
            await self._subagents.dismiss(member.id)
        async with self._appender() as append:
            await append(_TEAM_STATE, None)
        self._emit("team.delete", {"team": team["name"]})
        worktrees = [current_worktree(member.session) for member in members]
        return [worktree["path"] for worktree in worktrees if worktree]

    @property
    def _state(self) -> Mapping[str, Any]:
        """The team's name, description and id. It is empty if there is no team."""
        if self._assignment:
            team = self._assignment.data.get("team")
        else:
            team = self._subagents.session.state(_TEAM_STATE)
        return team if isinstance(team, dict) else {}

    async def _list_members(self) -> list[Subagent]:
        """Return every subagent of this team, oldest first, even if two have the same name."""
        subagents = await self._subagents.list()
        team = self._state
        if not team:
            return []
        return [subagent for subagent in subagents if subagent.assignment.data.get("team") == team]

    def _require_team(self) -> Mapping[str, Any]:
        if not self._state:
            raise InvalidInput("No team is active. Create one first.")
        return self._state

    def _require_lead(self) -> None:
        if self._assignment:
            raise InvalidInput("Nested teammate spawn rejected: only the lead can change the team.")

    def _emit(self, name: str, data: Mapping[str, Any], text: str | None = None) -> None:
        if self._ctx:
            self._ctx.emit(name, data, text=text)

    @asynccontextmanager
    async def _appender(self) -> AsyncIterator[Callable[[str, Any], Awaitable[None]]]:
        """Yield a function that appends to the lead's session. Between turns, hold that session."""
        if self._ctx:
            yield self._ctx.append
        else:
            async with self._subagents.session.hold() as append:
                yield append


def _check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name)):
        raise InvalidInput(f"{name!r:.80} cannot name {what}. {NAME_RULE}")


def deletion_message(kept_worktrees: Sequence[str]) -> str:
    """Return what the model or the user is told once a team is deleted."""
    message = "The team is deleted."
    if kept_worktrees:
        message += f" These worktrees are kept: {', '.join(kept_worktrees)}"
    return message


async def team_facts(ctx: Context, prompt: str | None) -> dict[str, str] | None:
    """Return the fact that describes the team to the model, or None to leave it as it is.

    A teammate's roster is refreshed at every step, so that it learns of each new member. The lead
    added the members itself, so its roster is refreshed only when the user sends a prompt.
    """
    team = Team(ctx)
    if ctx.assignment:
        members = await team.members() if team.name else {}
        roster = [f"{name}: {member.assignment.title}" for name, member in members.items()]
        return {"team": "\n".join([_LEAD, *roster])} if roster else None
    if prompt is None:
        return None
    if not team.name:
        return {"team": _WHEN_TO_FORM}
    members = await team.members()
    heading = f"You lead {team.name}. {_HOW_TO_LEAD} When the user last wrote:"
    roster = [
        f"{name} ({display_status(member)}): {member.assignment.title}"
        for name, member in members.items()
    ]
    return {"team": "\n".join([heading, *roster])}


@asynccontextmanager
async def as_tool_error() -> AsyncIterator[None]:
    """Turn `InvalidInput` and `ConfigError` into a `ToolError` with the same message."""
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
    return f"You lead {team_name}. {_HOW_TO_LEAD}"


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
        return deletion_message(await Team(ctx).delete())


TEAM_TOOLS: Sequence[Tool] = (team_create, send_message, team_delete)
