"""The plugin with which a model hands work to subagents: alone, in worktrees, or as a team."""

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from qi_core import Context, Deny, Stop, Tool, ToolCall, ToolError, Workspace, hookimpl, tool
from qi_core.agents import Assignment
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError
from qi_core.extensions._shared.resources import as_roots, find_resources
from qi_core.extensions._subagents import commands
from qi_core.extensions._subagents import teams as _teams
from qi_core.extensions._subagents.teams import Team, as_tool_error
from qi_core.extensions._subagents.types import BUILT_IN, AgentType, Isolation, read_type
from qi_core.extensions._subagents.worktrees import Worktrees, standing_worktree

__all__ = ["AgentType", "Team", "subagents"]

_AGENT = "agent"
_DEFAULT = BUILT_IN[0].name
_FOR_TEAMS = ("name", "team_name")
_FOR_THE_PARENT = (_AGENT, _teams.team_create.name, _teams.team_delete.name)
_DESCRIPTION = """\
Hand a task to a subagent, and get its report. Use it for work that would fill your context. It \
sees only `prompt`; `description` is a title of a few words. From the background, the report \
comes later by itself. A worktree is a copy of the last commit. Types:"""


class Settings(Section):
    agent_teams: bool = False


class _Subagents:
    __name__ = "subagents"
    hook_timeout = 600
    """For the checkout of a large repository."""

    def __init__(self, given: Iterable[AgentType | Root], teams: bool) -> None:
        self._teams = teams
        self._types = {it.name.casefold(): it for it in BUILT_IN}
        self._notices: list[str] = []
        self._read_only: dict[str, bool] = {}
        self._worktrees = Worktrees()
        for it in given:
            if isinstance(it, AgentType):
                self._types[it.name.casefold()] = it
            else:
                self._read(it)

    def _read(self, root: Root) -> None:
        for file in (
            it for it in find_resources(root, suffix=".md") if it.stem.upper() != "README"
        ):
            try:
                kind = read_type(root, file, self._notices)
                # That one may be read-only, or have few tools, and someone rely on it.
                if not root.trusted and kind.name.casefold() in self._types:
                    raise ConfigError(f"{file} replaces {kind.name} once you /trust the project.")
                self._types[kind.name.casefold()] = kind
            except ConfigError as error:
                self._notices.append(f"An agent is skipped. {error}")

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._notices

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        kinds = (f"{it.name}: {it.description:.300}" for it in self._types.values())
        agent = tool(
            self._agent,
            name=_AGENT,
            description="\n".join([_DESCRIPTION, *kinds]),
            read_only=True,  # a subagent is as read-only as its parent, and its calls are guarded
            concurrent=self._only_looks,
            cost="medium",
        )
        if self._teams:
            return [agent, *_teams.TOOLS]
        for name in _FOR_TEAMS:
            del agent.parameters["properties"][name]
        return [agent]

    async def _agent(
        self,
        ctx: Context,
        prompt: str,
        description: str,
        subagent_type: str = _DEFAULT,
        model: str | None = None,
        run_in_background: bool = False,
        isolation: Isolation | None = None,
        name: str | None = None,
        team_name: str | None = None,
    ) -> Assignment | str:
        if not (kind := self._type(subagent_type)):
            known = ", ".join(it.name for it in self._types.values())
            raise ToolError(f"There is no type {subagent_type!r:.80}. Use {known}.")
        async with as_tool_error():
            work = kind.assignment(prompt, title=description, model=model, isolation=isolation)
            if name or team_name:
                team = _checked_team(ctx, name, team_name, run_in_background)
                started = await team.add(str(name), work)
            elif run_in_background:
                started = await ctx.subagents.start(work)
            else:
                return work
        return (
            f"{name or 'It'} is at work, as {started.id}. Its report will come to you; do not poll."
        )

    def _type(self, name: str) -> AgentType | None:
        return self._types.get((name or _DEFAULT).casefold())

    def _only_looks(self, arguments: Mapping[str, Any]) -> bool:
        kind = self._type(arguments.get("subagent_type") or _DEFAULT)
        if not kind or arguments.get("run_in_background"):
            return False
        harmless = kind.read_only or (kind.tools is not None and all(map(self._reads, kind.tools)))
        return harmless and (arguments.get("isolation") or kind.isolation) == "none"

    def _reads(self, pattern: str) -> bool:
        return {it for name, it in self._read_only.items() if fnmatchcase(name, pattern)} == {True}

    @hookimpl
    def qi_instructions(self, tools: Sequence[Tool], ctx: Context) -> None:
        """Add nothing, but learn the tools, and tell of a slip in those of a subagent's type."""
        self._read_only = {it.name: it.read_only for it in tools}
        kind = ctx.assignment and self._type(str(ctx.assignment.data.get("type")))
        if kind and kind not in BUILT_IN:
            for name in filter(str.islower, (*(kind.tools or ()), *kind.exclude_tools)):
                is_there = any(fnmatchcase(it.name, name) for it in (*tools, *_teams.TOOLS))
                if not (is_there or name.startswith("mcp")):  # those come and go
                    ctx.notify(f"The agent {kind.name} names the tool {name}, which is not there.")

    @hookimpl
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> list[Tool]:
        in_team = Team(ctx).name
        if in_team and not self._teams:  # one that was begun can be finished
            tools = [*tools, _teams.send_message, _teams.team_delete]
        idle = (*_FOR_THE_PARENT, *(() if in_team else [_teams.send_message.name]))
        return [it for it in tools if not (ctx.assignment and it.name in idle)]

    @hookimpl
    def qi_tool_arguments(self, call: ToolCall) -> Deny | None:
        if call.name == _AGENT and not self._teams and any(map(call.arguments.get, _FOR_TEAMS)):
            return Deny("the Agent Teams feature is not enabled. Leave out name and team_name.")
        return None

    @hookimpl
    async def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        return await _teams.facts(ctx, prompt) if self._teams or Team(ctx).name else None

    @hookimpl
    async def qi_subagent_start(
        self, workspace: Workspace, ctx: Context
    ) -> Workspace | Stop | None:
        if not (ctx.assignment and ctx.assignment.isolation == "worktree"):
            return None
        from qi_core.extensions._plan.state import may_only_look

        # To make one changes the repository. But one who may write later cannot do without.
        if ctx.assignment.read_only and may_only_look(ctx) and not standing_worktree(ctx.session):
            return workspace
        return await self._worktrees.enter(workspace, ctx)

    @hookimpl(trylast=True)
    async def qi_subagent_stop(self, report: str, ctx: Context) -> str | None:
        return (note := await self._worktrees.leave(ctx)) and f"{report}\n\n{note}"

    @hookimpl
    def qi_commands(self) -> list[Command]:
        async def agents(call: Invocation) -> Outcome:
            return await commands.agents(call, self._types)

        about_agents = "List the subagents; kill ID stops one, and clear-completed tidies up"
        about_teams = "Show the team; clear ends it, and clear force stops its members first"
        return [
            Command(name="agents", description=about_agents, function=agents),
            Command(name="teams", description=about_teams, function=commands.teams),
        ]


def _checked_team(ctx: Context, name: str | None, team_name: str | None, background: bool) -> Team:
    if not (name and team_name):
        raise ToolError("name and team_name must be used together. Give both, or neither.")
    if (team := Team(ctx)).name not in (None, team_name):
        raise ToolError(f"team_name does not match active team {team.name}. Use that name.")
    if not background:
        raise ToolError("Named teammates must run in background. Set run_in_background.")
    return team


def subagents(*agents: AgentType | str | os.PathLike[str], teams: bool = False) -> object:
    """Return the plugin with the `agent` tool, worktrees, `/agents` and `/teams`.

    Args:
        agents: Types to offer beside `general-purpose` and `Explore`, and folders in which each
            Markdown file is one. A later one wins its name. The files are read now, and one that is
            wrong is skipped, with a notice.
        teams: Whether to add `team_create`, `send_message` and `team_delete`.
    """
    if wrong := [it for it in agents if not isinstance(it, AgentType | str | os.PathLike)]:
        kind = type(wrong[0]).__name__
        raise ConfigError(f"subagents() got a {kind}. Give each AgentType or folder by itself.")
    return _Subagents(
        [it if isinstance(it, AgentType) else as_roots([it])[0] for it in agents], teams
    )


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [_Subagents(config.roots("agents"), config.read(Settings).agent_teams)]
