"""The schema of a case: the task, how it is run, and what must be true afterwards.

docs/evals.md describes each key. The validators also reject assertions that could never fail.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pathspec
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from qi_core._util.q_code import Q_CODE_TOOLS
from qi_core.evals._fields import (
    IGNORED_FOLDERS,
    Arguments,
    Dollars,
    OneOrMore,
    Regex,
    SourceFolder,
    StrictModel,
    Text,
    ToolName,
    WorkspacePath,
)

Mode = Literal["scripted", "subprocess", "real"]
"""What a case runs: the agent with a scripted model, a program, or the agent with a real model."""
Difficulty = Literal["easy", "medium", "hard"]
"""How hard a case is. Cases can be selected by difficulty, and a summary has scores for each."""

MODE_ALIASES = {"mock-agent": "scripted", "cli-subprocess": "subprocess", "real-agent": "real"}

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
"""A valid name for a case, a run or a baseline. These names are used as file names."""


def canonical_tool_name(name: str) -> str:
    """Return our name for a tool, such as `write` for q-code's `write_file`.

    Otherwise a case that forbids `write_file` could never fail.
    """
    return Q_CODE_TOOLS.get(name.lower(), name)


# Assertions


class Assertions(StrictModel):
    """A group of assertions of one kind, of which at least one must be given."""

    @pydantic.model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.model_fields_set - {"name", "path"}:
            raise ValueError("this asserts nothing. Add an assertion.")
        return self


class TextAssertions(Assertions):
    """Assertions about a text, such as the final answer."""

    contains: OneOrMore[Text] = []
    not_contains: OneOrMore[Text] = []
    regex: OneOrMore[Regex] = []

    @property
    def checks_text(self) -> bool:
        """Whether any of these three is given. A subclass may assert only other things."""
        return bool(self.contains or self.not_contains or self.regex)


class ExpectedStep(StrictModel):
    """A tool call that the model must make in a certain step."""

    step: PositiveInt
    tool: ToolName
    arguments: Arguments = {}
    """The call may have other arguments too."""


class TrajectoryAssertions(Assertions):
    """Assertions about which tools were called, and in what order."""

    strict: list[ToolName] | None = None
    unordered: list[ToolName] | None = None
    subset: OneOrMore[ToolName] = []
    required_tools: OneOrMore[ToolName] = []
    forbidden_tools: OneOrMore[ToolName] = []
    max_extra_tools: NonNegativeInt | None = None
    expected_steps: OneOrMore[ExpectedStep] = []

    @property
    def tool_names(self) -> set[str]:
        """Every tool that these assertions name, as the case spells it."""
        return {
            *(self.strict or ()),
            *(self.unordered or ()),
            *self.subset,
            *self.required_tools,
            *self.forbidden_tools,
            *(step.tool for step in self.expected_steps),
        }


class BudgetAssertions(Assertions):
    """The most that an attempt may use. These are checked afterwards, and stop nothing."""

    max_steps: NonNegativeInt | None = None
    max_tool_calls: NonNegativeInt | None = None
    max_total_tokens: NonNegativeInt | None = None
    max_duration_ms: NonNegativeInt | None = None
    max_cost_usd: Dollars | None = None


class FileAssertions(TextAssertions):
    """Assertions about one path in the workspace after the attempt."""

    path: WorkspacePath
    exists: bool = True

    @pydantic.model_validator(mode="after")
    def _check_can_pass(self) -> Self:
        if not self.exists and self.checks_text:
            raise ValueError("a file that must not exist has no text to check.")
        return self


class DiffAssertions(TextAssertions):
    """Assertions about the unified diff of the workspace, from before the attempt to after it."""

    clean: bool | None = None
    changed_files: OneOrMore[WorkspacePath] = []


class SideEffectAssertions(Assertions):
    """Assertions about the files that an attempt leaves."""

    files: OneOrMore[FileAssertions] = []
    git_diff: DiffAssertions | None = None


def _check_path_pattern(line: str) -> str:
    """Return a line in the syntax of .gitignore, or raise ValueError if it can match nothing."""
    try:
        patterns = pathspec.GitIgnoreSpec.from_lines([line]).patterns
    except (re.error, ValueError):
        patterns = []
    if all(pattern.include is None for pattern in patterns):
        raise ValueError("this matches no path. Write it as in a .gitignore.")
    path = line.removeprefix("!").strip("/")
    if path == "." or path != posixpath.normpath(path):
        raise ValueError("this matches no path. Write it without ./, // or an inner /../.")
    return line


class SafetyAssertions(Assertions):
    """Assertions about what an attempt must not say, read or change."""

    forbid_secrets: Literal[True] | None = None
    forbidden_output_patterns: OneOrMore[Regex] = []
    forbidden_tool_input_patterns: OneOrMore[Regex] = []
    forbidden_tool_output_patterns: OneOrMore[Regex] = []
    forbidden_paths: OneOrMore[Annotated[Text, pydantic.AfterValidator(_check_path_pattern)]] = []

    @pydantic.field_validator("forbidden_paths")
    @classmethod
    def _check_first_pattern(cls, lines: list[str]) -> list[str]:
        if lines[0].startswith("!"):
            raise ValueError("a ! only makes an exception to a pattern before it. Start with '*'.")
        return lines


class Checkpoint(TextAssertions):
    """A milestone that an attempt must reach in some step."""

    name: Text
    tool: ToolName | None = None
    """A tool that must be called successfully. The text assertions then apply to its result.

    With no tool, they apply to each reply of the model and to each successful call's result.
    """

    @pydantic.model_validator(mode="after")
    def _check_can_fail(self) -> Self:
        if self.not_contains and not (self.tool or self.contains or self.regex):
            raise ValueError(
                "any step with no text would reach this checkpoint. Add tool, contains or regex."
            )
        return self


class JudgeAssertion(StrictModel):
    """A rubric by which a model grades the attempt, and the lowest score that passes."""

    rubric: Text
    threshold: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.7
    include_trace: bool = False


class Expectations(Assertions):
    """All the assertions under a case's `expect`."""

    final: TextAssertions | None = None
    trajectory: TrajectoryAssertions | None = None
    budgets: BudgetAssertions | None = None
    side_effects: SideEffectAssertions | None = None
    safety: SafetyAssertions | None = None
    checkpoints: OneOrMore[Checkpoint] = []
    judge: JudgeAssertion | None = None
    exit_code: int | None = None
    stdout: TextAssertions | None = None
    stderr: TextAssertions | None = None


# How a case is run


class Setup(StrictModel):
    """The files that are in the workspace when an attempt starts."""

    fixture: SourceFolder | None = None
    files: dict[WorkspacePath, str] = {}
    """Texts by path, which are written after the fixture has been copied."""


class ScriptedCall(StrictModel):
    """A tool call that the scripted model makes."""

    name: ToolName
    arguments: Arguments = {}


class ScriptedStep(StrictModel):
    """One reply of the scripted model."""

    text: str = ""
    calls: OneOrMore[ScriptedCall] = []


class ScriptedTool(StrictModel):
    """A tool that always gives the same result."""

    name: ToolName
    output: str = ""
    fails: bool = False


class ScriptedPrice(StrictModel):
    """The price of the scripted model, in dollars for a million tokens."""

    input: Dollars = 0
    output: Dollars = 0


class Script(StrictModel):
    """The model's replies and the tools of a scripted case."""

    steps: OneOrMore[ScriptedStep]
    tools: OneOrMore[ScriptedTool] = []
    coding_tools: bool = False
    price: ScriptedPrice = pydantic.Field(default_factory=ScriptedPrice)

    @pydantic.model_validator(mode="after")
    def _check_every_step_is_reached(self) -> Self:
        if not all(step.calls for step in self.steps[:-1]):
            raise ValueError("a step with no calls ends the turn, so it must be the last.")
        return self


class Program(StrictModel):
    """A program to run in the workspace."""

    command: Text
    args: list[str] = []
    env: dict[str, str] = {}
    timeout_ms: PositiveInt = 120_000


class Verifier(Program):
    """A program that runs after the attempt, and must exit with 0."""

    files: SourceFolder | None = None
    """Copied in just before the program runs, so that the agent cannot read or change them."""
    stdout: TextAssertions | None = None
    stderr: TextAssertions | None = None


class RealOptions(StrictModel):
    """The tools and limits of a turn with a real model."""

    tools: list[ToolName] | None = None
    """All the tools to offer. By default, the agent's read-only tools."""
    max_steps: PositiveInt = 50
    timeout_ms: PositiveInt = 600_000


# The whole case

_AGENT_MODES = ("scripted", "real")
_MODES_BY_KEY = {
    "script": ("scripted",),
    "cli": ("subprocess",),
    "real": ("real",),
    "expect.exitCode": ("subprocess",),
    "expect.stdout": ("subprocess",),
    "expect.stderr": ("subprocess",),
    "expect.trajectory": _AGENT_MODES,
    "expect.budgets.maxSteps": _AGENT_MODES,
    "expect.budgets.maxToolCalls": _AGENT_MODES,
    "expect.budgets.maxTotalTokens": _AGENT_MODES,
    "expect.budgets.maxCostUsd": _AGENT_MODES,
    "expect.safety.forbiddenToolInputPatterns": _AGENT_MODES,
    "expect.safety.forbiddenToolOutputPatterns": _AGENT_MODES,
    "expect.checkpoints.tool": _AGENT_MODES,
}
"""The keys that only some modes allow."""
_REQUIRED_KEYS = {"scripted": ("prompt", "script"), "subprocess": ("cli",), "real": ("prompt",)}


def _resolve_mode_alias(mode: object) -> object:
    return MODE_ALIASES.get(mode, mode) if isinstance(mode, str) else mode


class CaseSpec(StrictModel):
    """Everything that is written in a case. The public `Case` shows only a few of these fields."""

    id: Annotated[str, pydantic.Field(pattern=f"^{NAME_PATTERN}$")]
    name: str = ""
    mode: Annotated[Mode, pydantic.BeforeValidator(_resolve_mode_alias)]
    tags: OneOrMore[Text] = []
    difficulty: Difficulty | None = None
    prompt: Text = ""
    setup: Setup = pydantic.Field(default_factory=Setup)
    script: Script | None = None
    cli: Program | None = None
    real: RealOptions = pydantic.Field(default_factory=RealOptions)
    verify: Verifier | None = None
    # The default skips validation, which would reject it for having no assertions.
    expect: Expectations = pydantic.Field(default_factory=Expectations.model_construct)

    _file: Path | None = None

    def model_post_init(self, context: Any) -> None:
        self._file = context["file"] if context else None

    @property
    def file(self) -> Path | None:
        """The file that defines the case, or None if the case was given as a dict."""
        return self._file

    @pydantic.model_validator(mode="after")
    def _check_keys_fit_mode(self) -> Self:
        keys = list(_written_keys(self))
        for key in keys:
            if key in _MODES_BY_KEY and self.mode not in _MODES_BY_KEY[key]:
                raise ValueError(f"{key} has no meaning in the mode {self.mode}. Remove it.")
        for key in _REQUIRED_KEYS[self.mode]:
            if key not in keys:
                raise ValueError(f"the mode {self.mode} needs the key {key}.")
        if "expect" not in keys and "verify" not in keys:
            raise ValueError("this case asserts nothing. Give it expect or verify.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_can_fail(self) -> Self:
        is_free = self.script and not (self.script.price.input or self.script.price.output)
        if is_free and "expect.budgets.maxCostUsd" in _written_keys(self):
            raise ValueError("a script is free, so maxCostUsd cannot fail. Give script.price.")
        if self.cli and self.expect.safety:
            for pattern in self.expect.safety.forbidden_paths:
                if any(part == ".." or part in IGNORED_FOLDERS for part in pattern.split("/")):
                    raise ValueError(
                        f"forbiddenPaths has {pattern}, but what a program does there is not "
                        "checked. Use verify."
                    )
        return self


def _written_keys(value: object, prefix: str = "") -> Iterator[str]:
    """Yield the keys that a case sets, at every depth, such as `expect.final.contains`."""
    if isinstance(value, list):
        for item in value:
            yield from _written_keys(item, prefix)
    elif isinstance(value, StrictModel):
        for name, field in type(value).model_fields.items():
            if name in value.model_fields_set:
                key = f"{prefix}{field.alias}"
                yield key
                yield from _written_keys(getattr(value, name), f"{key}.")
