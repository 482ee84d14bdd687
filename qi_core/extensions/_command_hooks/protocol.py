"""One command hook: how it is declared, what it is sent, and what its answer means."""

import datetime
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic
from pydantic import Field, PositiveInt

from qi_core.config import Layer, Section
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.programs import ProgramResult, run_with_json
from qi_core.extensions._shared.tool_names import Q_CODE_TOOLS, TOOL_ALIASES, matches_name_or_alias
from qi_core.workspaces import LocalWorkspace

Event = Literal[
    "session_start",
    "user_prompt_submit",
    "pre_tool_use",
    "post_tool_use",
    "stop",
    "session_end",
    "subagent_start",
    "subagent_stop",
]


class _Strict(Section):
    """A misspelt key, or another agent's, must not leave a guard silently off."""

    model_config = pydantic.ConfigDict(extra="forbid")


class _Matcher(_Strict):
    tool: str = "*"

    @pydantic.field_validator("tool")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern.removeprefix("*"))
        except re.error as error:
            raise ValueError(f"give a name, * or a regular expression ({error.msg})") from None
        return pattern

    @property
    def names(self) -> list[str]:
        """The tools that it lists, or none if it is a regular expression."""
        return re.findall(r"[\w-]+", self.tool) if re.fullmatch(r"[\w|, -]+", self.tool) else []

    def matches(self, name: str) -> bool:
        if self.names:
            return any(matches_name_or_alias(name, given) for given in self.names)
        others = (theirs for theirs, ours in TOOL_ALIASES.items() if ours == name)
        if any(re.fullmatch(self.tool.removeprefix("*"), other, re.IGNORECASE) for other in others):
            return True
        names = [name, *(theirs for theirs, ours in Q_CODE_TOOLS.items() if ours == name)]
        return any(re.search(self.tool.removeprefix("*"), it, re.IGNORECASE) for it in names)


class Declared(_Strict):
    name: str = ""
    command: str = Field(min_length=1)
    matcher: _Matcher = Field(default_factory=_Matcher)
    timeout_ms: PositiveInt = 30_000
    blocking: bool = True


class Answer(_Strict):
    action: Literal["continue", "warn", "block", "modify"] = "continue"
    message: str | None = None
    reason: str | None = None
    prompt: str | None = Field(default=None, pattern=r"\S")
    append_context: str | None = None
    input: dict[str, Any] | None = None
    output: Any = None


class Failure(Answer):
    """What stands for the answer of a hook that did not work."""


class Occasion(NamedTuple):
    session_id: str
    cwd: str
    agent: Mapping[str, Any]
    mask: Callable[[str], str]


class Hook(NamedTuple):
    event: Event
    name: str
    declared: Declared
    layer: Layer
    folder: Path | None
    """Where it runs; None for the turn's workspace."""

    async def ask(self, at: Occasion, fields: Mapping[str, Any], env: Mapping[str, str]) -> Answer:
        """Run it on this machine, whatever the workspace. A failure blocks or warns."""
        payload = {
            "id": str(uuid.uuid4()),
            "event": self.event,
            "sessionId": at.session_id,
            "cwd": at.cwd,
            "timestamp": datetime.datetime.now(datetime.UTC).isoformat(),
            "agent": at.agent,
            "hook": {"name": self.name, "scope": self.layer.scope, "sourcePath": self.layer.source},
            **fields,
        }
        command, seconds = self.declared.command, self.declared.timeout_ms / 1000
        host, folder = LocalWorkspace(os.sep, env=env), self.folder or Path(at.cwd)
        try:
            return _meaning(await run_with_json(host, command, folder, payload, seconds), at.mask)
        except TimeoutError:
            problem = f"It took over {seconds:g} s. Make it quicker, or raise its timeoutMs."
        except (WorkspaceError, ValueError) as error:
            problem = str(error)
        return Failure(action="block" if self.declared.blocking else "warn", reason=problem)


def _meaning(done: ProgramResult, mask: Callable[[str], str]) -> Answer:
    said = mask(done.errors or done.output)[:4000] if done.code else ""
    if done.code in (2, 3):
        return Answer(action="block" if done.code == 2 else "warn", reason=said)
    if done.code not in (0, 4):
        raise ValueError(f"It exited with {done.code}. {said}".strip())
    try:
        answer = Answer.model_validate(json.loads(done.output or "{}"))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top"
        raise ValueError(f"Its answer is wrong at {place}: {first['msg']}.") from None
    except (ValueError, RecursionError):
        raise ValueError("It printed what is not JSON. Send other output to stderr.") from None
    if done.code == 4 and answer.action != "modify":
        raise ValueError('It exited with 4, which needs {"action": "modify"} on stdout.')
    return answer
