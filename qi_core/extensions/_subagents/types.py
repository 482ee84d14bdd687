"""The kinds of subagent that a model can choose from: built in, in code, or in Markdown."""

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

Isolation = Literal["none", "worktree"]

NAME = re.compile(r"[^\W_][\w-]{0,63}")
NAME_RULE = "Use up to 64 letters, digits, '-' and '_', and start with a letter or digit."

_FIELDS = {
    **{it: it for it in ("name", "description", "model", "isolation", "color")},
    **dict.fromkeys(("tools", "allowedtools"), "tools"),
    **dict.fromkeys(("disallowedtools", "excludetools"), "disallowedTools"),
    **dict.fromkeys(("readonlyonly", "readonly"), "readOnlyOnly"),
    **dict.fromkeys(("maxturns", "steps"), "maxTurns"),
}
_ROLE = (
    "You work for another agent, which sees only your last reply. Make that a short report that "
    "stands alone: what you found or changed, with paths, and what is left undone."
)


@attrs.frozen(kw_only=True)
class AgentType:
    """A kind of subagent that a model can choose. A wrong field raises `ConfigError`."""

    name: str
    """Up to 64 letters, digits, `-` and `_`. A model may give it in either case."""
    description: str
    """When to use it. The parent's model chooses by this."""
    instructions: str = ""
    """The end of its system prompt."""
    model: str | None = None
    """By default its parent's, and always so if the host gave that as an object."""
    steps: int = 30
    """How many replies it may take in all."""
    tools: Sequence[str] | None = None
    """The only tools to offer. A name may have `*` in it, here and in `exclude_tools`."""
    exclude_tools: Sequence[str] = ()
    """Tools not to offer."""
    read_only: bool = False
    """Offer only the tools that change nothing."""
    isolation: Isolation = "none"
    """With "worktree", it works in a git worktree of its own, made from the last commit."""

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and NAME.fullmatch(self.name)):
            raise ConfigError(f"{self.name!r:.80} cannot name an agent. {NAME_RULE}")
        if not (isinstance(self.description, str) and isinstance(self.instructions, str)):
            raise ConfigError(f"The description and instructions of {self.name} must be strings.")
        try:
            self.assignment("a trial")
        except InvalidInput as error:
            raise ConfigError(f"The agent {self.name} is wrong. {error}") from None
        # Only now, since a converter would take one string for a list of letters.
        object.__setattr__(self, "exclude_tools", tuple(self.exclude_tools))
        if self.tools is not None:
            object.__setattr__(self, "tools", tuple(self.tools or ()))

    def assignment(
        self,
        prompt: str,
        *,
        title: str = "",
        model: str | None = None,
        isolation: Isolation | None = None,
    ) -> Assignment:
        """Return what to give `Subagents.start` or `Team.add`, or to return from a tool.

        `model` and `isolation` replace the type's own. Raises `InvalidInput` for a blank prompt or
        an unknown isolation.
        """
        if (isolation := isolation or self.isolation) not in get_args(Isolation):
            raise InvalidInput(f"{isolation!r:.60} is no isolation. Use none or worktree.")
        return Assignment(
            prompt,
            title=title,
            instructions=f"{_ROLE}\n\n{self.instructions}".strip(),
            model=model or self.model,
            steps=self.steps,
            tools=self.tools,
            exclude_tools=self.exclude_tools,
            read_only=self.read_only,
            isolation=None if isolation == "none" else isolation,
            data={"type": self.name},
        )


BUILT_IN = (
    AgentType(name="general-purpose", description="Any focused task of several steps."),
    AgentType(
        name="Explore",
        description="Read-only. Finds files, traces calls, explains how something is built.",
        instructions="You can only read and search. Cite the lines behind each finding.",
        exclude_tools=("task_*", "todo_write"),
        read_only=True,
    ),
)


def read_type(root: Root, file: Path, notices: list[str]) -> AgentType:
    """Raises ConfigError, which names the file."""
    document = Document.read(root, file)
    # A restriction that is spelt another way must not be silently off.
    spelt = {key: _FIELDS.get(re.sub("[-_]", "", key.lower())) for key in document.fields}
    notices += [f"In {file}, {key} is no field, and is ignored." for key in spelt if not spelt[key]]
    document = document._replace(fields={spelt[k] or k: it for k, it in document.fields.items()})
    steps = document.text("maxTurns") or "30"
    if not (steps.isascii() and steps.isdecimal() and len(steps) < 10 and int(steps)):
        raise ConfigError(f"{file} is wrong at maxTurns: it should be a number from 1 up.")
    if not document.description:
        raise ConfigError(f"{file} has no description. Add one that says when to use it.")
    model = requested_model(document, root, notices)
    tools, excluded = document.items("tools"), document.items("disallowedTools") or []
    if any("(" in it for it in (*(tools or ()), *excluded)):
        notices.append(f"In {file}, the lists of tools count whole tools, not patterns.")
    withheld = parse_tool_names(excluded)
    for given in [*withheld]:  # another agent's name, or a typo, must not leave the tool on offer
        if (meant := suggest_built_in_tool(given)) and meant not in withheld:
            notices.append(f"In {file}, {given} in disallowedTools is taken to mean {meant}.")
            withheld.append(meant)
    name, read_only = document.text("name") or file.stem, document.flag("readOnlyOnly", False)
    isolation = document.text("isolation") or "none"
    try:
        return AgentType(
            name=name,
            description=document.description,
            instructions=document.body,
            model=model,
            steps=int(steps),
            tools=None if tools is None or "*" in tools else parse_tool_names(tools),
            exclude_tools=withheld,
            read_only=read_only,
            isolation=isolation,  # type: ignore[arg-type]
        )
    except ConfigError as error:
        raise ConfigError(f"In {file}: {error}") from None
