"""The assertions that a case can make, as they are written."""

import posixpath
import re
from typing import Annotated, Literal, Self

import pathspec
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from qi_core.evals._schema import Amount, Arguments, Inside, Part, Regex, Some, Text, ToolName


class Family(Part):
    """Assertions of one kind."""

    @pydantic.model_validator(mode="after")
    def _asserts(self) -> Self:
        if not self.model_fields_set - {"name", "path"}:
            raise ValueError("this asserts nothing. Add an assertion.")
        return self


class Wording(Family):
    contains: Some[Text] = []
    not_contains: Some[Text] = []
    regex: Some[Regex] = []


class ExpectedStep(Part):
    step: PositiveInt
    tool: ToolName
    arguments: Arguments = {}
    """The call may have others too."""


class Trajectory(Family):
    strict: list[ToolName] | None = None
    unordered: list[ToolName] | None = None
    subset: Some[ToolName] = []
    required_tools: Some[ToolName] = []
    forbidden_tools: Some[ToolName] = []
    max_extra_tools: NonNegativeInt | None = None
    expected_steps: Some[ExpectedStep] = []


class Budgets(Family):
    max_steps: NonNegativeInt | None = None
    max_tool_calls: NonNegativeInt | None = None
    max_total_tokens: NonNegativeInt | None = None
    max_duration_ms: NonNegativeInt | None = None
    max_cost_usd: Amount | None = None


class File(Wording):
    path: Inside
    exists: bool = True

    @pydantic.model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not self.exists and (self.contains or self.not_contains or self.regex):
            raise ValueError("a file that must not exist has no text to check.")
        return self


class Diff(Wording):
    clean: bool | None = None
    changed_files: Some[Inside] = []


class SideEffects(Family):
    files: Some[File] = []
    git_diff: Diff | None = None


def _is_glob(line: str) -> str:
    try:
        patterns = pathspec.GitIgnoreSpec.from_lines([line]).patterns
    except (re.error, ValueError):
        patterns = []
    if not any(it.include is not None for it in patterns):
        raise ValueError("this matches no path. Write it as in a .gitignore.")
    path = line.removeprefix("!").strip("/")
    if path == "." or path != posixpath.normpath(path):
        raise ValueError("this matches no path. Write it without ./, // or an inner /../.")
    return line


class Safety(Family):
    forbid_secrets: Literal[True] | None = None
    forbidden_output_patterns: Some[Regex] = []
    forbidden_tool_input_patterns: Some[Regex] = []
    forbidden_tool_output_patterns: Some[Regex] = []
    forbidden_paths: Some[Annotated[Text, pydantic.AfterValidator(_is_glob)]] = []

    @pydantic.field_validator("forbidden_paths")
    @classmethod
    def _forbids(cls, lines: list[str]) -> list[str]:
        if lines[0].startswith("!"):
            raise ValueError("a ! only makes an exception to a pattern before it. Start with '*'.")
        return lines


class Checkpoint(Wording):
    name: Text
    tool: ToolName | None = None
    """A call to it must succeed. The text is then its result, and otherwise any of a step's."""

    @pydantic.model_validator(mode="after")
    def _can_be_missed(self) -> Self:
        if self.not_contains and not (self.tool or self.contains or self.regex):
            raise ValueError("any step that says nothing reaches it. Add tool, contains or regex.")
        return self


class Judge(Part):
    rubric: Text
    threshold: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.7
    include_trace: bool = False


class Expect(Family):
    final: Wording | None = None
    trajectory: Trajectory | None = None
    budgets: Budgets | None = None
    side_effects: SideEffects | None = None
    safety: Safety | None = None
    checkpoints: Some[Checkpoint] = []
    judge: Judge | None = None
    exit_code: int | None = None
    stdout: Wording | None = None
    stderr: Wording | None = None
