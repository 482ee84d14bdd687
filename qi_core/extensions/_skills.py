"""The plugin for skills: the model sees a list of them, and reads one when it needs it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os import PathLike

from pydantic import PositiveInt

from qi_core import Context, Prompt, Tool, ToolCall, ToolError, ToolResult, hookimpl, tool
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared.commands import fill_placeholders
from qi_core.extensions._shared.paths import compile_globs, glob_variants
from qi_core.extensions._shared.resources import Document, as_roots, find_resources

_MARKER = "SKILL.md"
_VARIABLE_PREFIXES = ("QI", "Q_CODE", "CLAUDE")
_OPENING = "When a task fits one of these, load it with the skill tool first."
_SUMMARY_CHARS = 1024
_ACTIVE = "qi_core.skill_listed."


class Settings(Section):
    skills: list[str] | None = None
    skills_enabled: bool = True
    enable_skill_commands: bool = True
    skill_char_budget: PositiveInt = 8000


class _Skill:
    def __init__(self, document: Document, scope: str) -> None:
        file = document.file
        self.place = file.parent if file.name == _MARKER else file
        self.name = (document.text("name") or self.place.name.removesuffix(".md")).replace(" ", "-")
        if not re.fullmatch(r"[\w.:-]{1,64}", self.name):
            raise ConfigError(f"{file} is wrong at name: use up to 64 letters, digits, - and _.")
        if not document.body:
            raise ConfigError(f"{file} has no instructions. Write them after the front matter.")
        when = document.text("when_to_use") or document.text("when-to-use")
        self.summary = (document.description + (when and f" Use when: {when}"))[:_SUMMARY_CHARS]
        self.hint = document.text("argument-hint")
        self.tools = document.items("allowed-tools")
        self.for_model = not document.flag("disable-model-invocation", False)
        self.paths = document.items("paths") or []
        self.scope = scope
        self.file = file
        self._body = document.body

    def is_listed(self, call: Context | Invocation) -> bool:
        session = call.session
        active = not self.paths or bool(session and session.state(_ACTIVE + self.name))
        return self.for_model and active

    def covers_any(self, paths: Iterable[str]) -> bool:
        with suppress(TimeoutError):
            globs = compile_globs(glob for pattern in self.paths for glob in glob_variants(pattern))
            return any(map(globs.match_file, paths))
        return False

    def render(self, arguments: str, session_id: str) -> str:
        values = {"SKILL_DIR": str(self.file.parent), "SESSION_ID": session_id}
        variables = {f"{it}_{k}": v for it in _VARIABLE_PREFIXES for k, v in values.items()}
        # A skill's $1 is more often a shell script's.
        body = fill_placeholders(self._body, arguments, numbered=False, variables=variables)
        opening = f"Follow the skill {self.name}. Its relative paths start at {self.file.parent}."
        return f"{opening}\n\n{body}"


class _Skills:
    __name__ = "skills"

    def __init__(self, roots: Iterable[Root], budget: int, commands: bool) -> None:
        self.found: dict[str, _Skill] = {}
        self._problems: list[str] = []
        self._budget = budget
        self._commands = commands
        for root in roots:
            self.found |= self._read(root)

    def _read(self, root: Root) -> dict[str, _Skill]:
        found: dict[str, _Skill] = {}
        for file in find_resources(root, marker=_MARKER, suffix=".md", deep=True):
            loose = file.name != _MARKER and file != root.path
            if loose and (file.parent != root.path or root.path.parent.name == ".agents"):
                continue
            try:
                document = Document.read(root, file)
                if loose and "description" not in document.fields:  # such as a README
                    continue
                skill = _Skill(document, root.scope)
                if (first := found.setdefault(skill.name, skill)) is not skill:
                    raise ConfigError(f"{file} has the name of {first.file}. Rename one.")
            except ConfigError as error:
                self._problems.append(f"A skill is skipped. {error}")
        return found

    @cached_property
    def _tool(self) -> Tool:
        @tool(read_only=True, cost="medium")
        async def skill(ctx: Context, name: str, arguments: str = "") -> str:
            """Load the instructions of a listed skill, and then follow them."""
            chosen = self.found.get(name.removeprefix("/"))
            if chosen is None or not chosen.for_model:
                names = ", ".join(it.name for it in self.found.values() if it.is_listed(ctx))
                raise ToolError(f"You have no skill {name!r}. Yours are: {names or 'none'}.")
            return chosen.render(arguments, ctx.session.id)

        return skill

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [self._tool] if any(it.for_model for it in self.found.values()) else []

    @hookimpl
    def qi_notices(self) -> list[str]:
        return self._problems

    @hookimpl
    def qi_context(self, tools: Sequence[Tool], ctx: Context) -> Mapping[str, str]:
        offered = any(it.name == "skill" for it in tools)
        listed = [it for it in self.found.values() if offered and it.is_listed(ctx)]
        return {"skills": f"{_OPENING}\n{_listing(listed, self._budget)}" if listed else ""}

    @hookimpl
    async def qi_tool_result(self, call: ToolCall, result: ToolResult, ctx: Context) -> None:
        """List a skill from when a tool touches one of its `paths`."""
        waiting = [it for it in self.found.values() if it.for_model and not it.is_listed(ctx)]
        if not waiting or result.error or call.name not in ("read", "write", "edit", "find"):
            return
        touched = result.text.split("\n") if call.name == "find" else []
        with suppress(WorkspaceError):
            touched.append(await ctx.workspace.resolve(str(call.arguments.get("path", "."))))
        for skill in waiting:
            if skill.covers_any(touched):
                await ctx.append(_ACTIVE + skill.name, True)

    @hookimpl
    def qi_commands(self) -> list[Command]:
        commands = [Command(name="skills", description="List the skills", function=self._list)]
        for skill in self.found.values() if self._commands else ():
            about, run = f"{skill.hint} {skill.summary}".strip(), partial(self._invoke, skill)
            for name in (f"skill:{skill.name}", skill.name):
                commands.append(Command(name=name, description=about, function=run, fallback=True))
        return commands

    async def _invoke(self, skill: _Skill, call: Invocation) -> Outcome:
        text = skill.render(call.arguments, call.session.id if call.session else "")
        return Outcome(prompt=Prompt(text))

    async def _list(self, call: Invocation) -> Outcome:
        rows, data = [], []
        for it in self.found.values():
            waits = "waits for paths" if it.for_model else "only by command"
            state = "listed" if it.is_listed(call) else waits
            rows.append([f"{it.name} {it.hint}".strip(), it.scope, state, f"{it.summary:.80}"])
            facts = {"scope": it.scope, "state": state, "file": str(it.file), "paths": it.paths}
            data.append({"name": it.name, "description": it.summary, **facts, "tools": it.tools})
        if not rows:
            return Outcome(text="There are no skills. Add one as skills/NAME/SKILL.md.", data=[])
        table = Table(columns=["Skill", "From", "State", "Description"], rows=rows)
        return Outcome(table=table, data=data)


def _listing(skills: Sequence[_Skill], budget: int) -> str:
    """Shorten the longest descriptions first, and drop names only when that is not enough."""
    for room in (_SUMMARY_CHARS, 500, 250, 160, 100, 60, 30, 0):
        lines = [f"- {it.name}: {it.summary[:room]}".rstrip(": ") for it in skills]
        if len(text := "\n".join(lines)) <= budget:
            return text
    kept = text[: max(budget - 20, 0)].split("\n")[:-1]
    return "\n".join([*kept, f"({len(skills) - len(kept):,} more)"])


def skills(*folders: str | PathLike[str], char_budget: int = 8000, commands: bool = True) -> object:
    """Return the plugin with the `skill` tool and `/skills`. The model sees a list, and loads one.

    The files are read now. One that is wrong is skipped, with a notice.

    Args:
        folders: Each SKILL.md under them is a skill, and a later folder's wins its name.
        char_budget: The most characters of the model's list.
        commands: Whether each skill is also the commands `/NAME` and `/skill:NAME`.
    """
    if char_budget < 1:
        raise ConfigError("char_budget= takes a positive number.")
    return _Skills(as_roots(folders), char_budget, commands)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings)
    roots = config.roots("skills", key="skills", shared=True)
    roots = [it for it in roots if settings.skills_enabled or it.scope == "flag"]
    plugin = _Skills(roots, settings.skill_char_budget, settings.enable_skill_commands)
    for skill in plugin.found.values():
        config.allow_reading(skill.place)
    return [plugin]
