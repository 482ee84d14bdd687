"""The types of subagent that a model can choose: built in, defined in code, or read from a file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import attrs

from qi_core.agents import Assignment
from qi_core.config import Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._shared.resources import Document, requested_model
from qi_core.extensions._shared.tool_names import parse_tool_names, suggest_built_in_tool

SubagentIsolation = Literal["none", "worktree"]
"""Where a subagent works: "none" is its parent's workspace, "worktree" its own git worktree."""

NAME_PATTERN = re.compile(r"[^\W_][\w-]{0,63}")
NAME_RULE = "Use up to 64 letters, digits, '-' and '_', and start with a letter or digit."

_FIELD_NAMES = {
    "name": "name",
    "description": "description",
    "model": "model",
    "isolation": "isolation",
    "color": "color",
    "tools": "tools",
    "allowedtools": "tools",
    "disallowedtools": "disallowedTools",
    "excludetools": "disallowedTools",
    "readonlyonly": "readOnlyOnly",
    "readonly": "readOnlyOnly",
    "maxturns": "maxTurns",
    "steps": "maxTurns",
}
"""The standard name of each front matter field, by its spellings in lower case without - or _."""

_ROLE_INSTRUCTIONS = (
    "You work for another agent, which sees only your last reply. Make that a short report that "
    "stands alone: what you found or changed, with paths, and what is left undone."
)


@attrs.frozen(kw_only=True)
class AgentType:
    """A type of subagent that a model can choose. An invalid field raises `ConfigError`."""

    name: str
    """Up to 64 letters, digits, `-` and `_`. A model's choice is matched without regard to case."""
    description: str
    """When to use this type. The parent's model reads this to choose one."""
    instructions: str = ""
    """Text to add at the end of the subagent's system prompt."""
    model: str | None = None
    """The model's name, by default the parent's. Ignored if the host passed a model object."""
    steps: int = 30
    """The most model replies that the subagent may use in total."""
    tools: Sequence[str] | None = None
    """The only tools to offer. Names may contain the wildcard `*`, here and in `exclude_tools`."""
    exclude_tools: Sequence[str] = ()
    """Tools not to offer."""
    read_only: bool = False
    """Whether to offer only the tools that change nothing."""
    isolation: SubagentIsolation = "none"
    """With "worktree", the subagent gets its own git worktree, made from the last commit."""

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and NAME_PATTERN.fullmatch(self.name)):
            raise ConfigError(f"{self.name!r:.80} cannot name an agent. {NAME_RULE}")
        if not (isinstance(self.description, str) and isinstance(self.instructions, str)):
            raise ConfigError(f"The description and instructions of {self.name} must be strings.")
        try:
            self.assignment("a trial")  # Building an assignment validates the other fields.
        except InvalidInput as error:
            raise ConfigError(f"The agent {self.name} is wrong. {error}") from None
        # Convert after validating. An attrs converter would split a lone string into its letters.
        object.__setattr__(self, "exclude_tools", tuple(self.exclude_tools))
        if self.tools is not None:
            object.__setattr__(self, "tools", tuple(self.tools or ()))

    def assignment(
        self,
        prompt: str,
        *,
        title: str = "",
        model: str | None = None,
        isolation: SubagentIsolation | None = None,
    ) -> Assignment:
        """Return an `Assignment` for a subagent of this type.

        Pass it to `Subagents.start` or `Team.add`, or return it from a tool. `model` and
        `isolation` override the type's fields. Raises `InvalidInput` for a blank prompt or an
        unknown isolation.
        """
        isolation = isolation or self.isolation
        if isolation not in get_args(SubagentIsolation):
            raise InvalidInput(
                f"{isolation!r:.60} is not a kind of isolation. Use none or worktree."
            )
        return Assignment(
            prompt,
            title=title,
            instructions=f"{_ROLE_INSTRUCTIONS}\n\n{self.instructions}".strip(),
            model=model or self.model,
            steps=self.steps,
            tools=self.tools,
            exclude_tools=self.exclude_tools,
            read_only=self.read_only,
            isolation=None if isolation == "none" else isolation,
            data={"type": self.name},
        )


BUILT_IN_TYPES = (
    AgentType(name="general-purpose", description="Any focused task of several steps."),
    AgentType(
        name="Explore",
        description="Read-only. Finds files, traces calls, explains how something is built.",
        instructions="You can only read and search. Cite the lines behind each finding.",
        exclude_tools=("task_*", "todo_write"),
        read_only=True,
    ),
)


def read_agent_type(root: Root, file: Path, notices: list[str]) -> AgentType:
    """Read a type from a Markdown file, and add any warnings to `notices`.

    Raises `ConfigError`, with the file's name, if the file is invalid.
    """
    document = _with_standard_field_names(Document.read(root, file), notices)
    steps = document.text("maxTurns") or "30"
    if not (steps.isascii() and steps.isdecimal() and len(steps) < 10 and int(steps)):
        raise ConfigError(f"{file} is wrong at maxTurns: it should be a number from 1 up.")
    if not document.description:
        raise ConfigError(f"{file} has no description. Add one that says when to use it.")
    model = requested_model(document, root, notices)
    tools = document.items("tools")
    disallowed = document.items("disallowedTools") or []
    if any("(" in name for name in (*(tools or ()), *disallowed)):
        notices.append(f"In {file}, the lists of tools count whole tools, not patterns.")
    exclude_tools = _tools_to_exclude(disallowed, file, notices)
    name = document.text("name") or file.stem
    read_only = document.flag("readOnlyOnly", False)
    isolation = document.text("isolation") or "none"
    try:
        return AgentType(
            name=name,
            description=document.description,
            instructions=document.body,
            model=model,
            steps=int(steps),
            tools=None if tools is None or "*" in tools else parse_tool_names(tools),
            exclude_tools=exclude_tools,
            read_only=read_only,
            isolation=isolation,  # type: ignore[arg-type]
        )
    except ConfigError as error:
        raise ConfigError(f"In {file}: {error}") from None


def _with_standard_field_names(document: Document, notices: list[str]) -> Document:
    """Rename a document's fields, so that a restriction in another spelling is not lost."""
    fields = {}
    for key, value in document.fields.items():
        standard_name = _FIELD_NAMES.get(re.sub("[-_]", "", key.lower()))
        if standard_name is None:
            notices.append(f"In {document.file}, {key} is not a known field, and is ignored.")
        fields[standard_name or key] = value
    return document._replace(fields=fields)


def _tools_to_exclude(disallowed: Sequence[str], file: Path, notices: list[str]) -> list[str]:
    """Return the names in `disallowedTools`, and the built-in tools that they probably mean.

    A typo, or another coding agent's name for a tool, must not leave that tool on offer.
    """
    written = parse_tool_names(disallowed)
    excluded = list(written)
    for name in written:
        intended = suggest_built_in_tool(name)
        if intended and intended not in excluded:
            notices.append(f"In {file}, {name} in disallowedTools is taken to mean {intended}.")
            excluded.append(intended)
    return excluded
