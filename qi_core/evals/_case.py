"""A case: a task, how it is carried out, and what must hold afterwards."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import attrs
import pydantic
from pydantic import PositiveInt

from qi_core.evals._expect import Expect, Wording
from qi_core.evals._folder import NAME
from qi_core.evals._schema import (
    UNWATCHED,
    Amount,
    Arguments,
    Folder,
    Inside,
    Part,
    Some,
    Text,
    ToolName,
)

Mode = Literal["scripted", "subprocess", "real"]
Difficulty = Literal["easy", "medium", "hard"]

OTHER_NAMES = {"mock-agent": "scripted", "cli-subprocess": "subprocess", "real-agent": "real"}

_AGENTS = ("scripted", "real")
_ONLY_IN = {
    "script": ("scripted",),
    "cli": ("subprocess",),
    "real": ("real",),
    **dict.fromkeys(["expect.exitCode", "expect.stdout", "expect.stderr"], ("subprocess",)),
    "expect.trajectory": _AGENTS,
    "expect.budgets.maxSteps": _AGENTS,
    "expect.budgets.maxToolCalls": _AGENTS,
    "expect.budgets.maxTotalTokens": _AGENTS,
    "expect.budgets.maxCostUsd": _AGENTS,
    "expect.safety.forbiddenToolInputPatterns": _AGENTS,
    "expect.safety.forbiddenToolOutputPatterns": _AGENTS,
    "expect.checkpoints.tool": _AGENTS,
}
_NEEDED = {"scripted": ("prompt", "script"), "subprocess": ("cli",), "real": ("prompt",)}


class Setup(Part):
    fixture: Folder | None = None
    files: dict[Inside, str] = {}
    """Written over the copy of the fixture."""


class ScriptedCall(Part):
    name: ToolName
    arguments: Arguments = {}


class ScriptedStep(Part):
    text: str = ""
    calls: Some[ScriptedCall] = []


class ScriptedTool(Part):
    name: ToolName
    output: str = ""
    fails: bool = False


class ScriptedPrice(Part):
    input: Amount = 0
    output: Amount = 0


class Script(Part):
    steps: Some[ScriptedStep]
    tools: Some[ScriptedTool] = []
    coding_tools: bool = False
    price: ScriptedPrice = pydantic.Field(default_factory=ScriptedPrice)

    @pydantic.model_validator(mode="after")
    def _is_played_whole(self) -> Self:
        if not all(it.calls for it in self.steps[:-1]):
            raise ValueError("a step with no calls ends the turn, so it must be the last.")
        return self


class Command(Part):
    command: Text
    args: list[str] = []
    env: dict[str, str] = {}
    timeout_ms: PositiveInt = 120_000


class Verify(Command):
    files: Folder | None = None
    """Copied into the workspace just before, so the agent can neither read nor change them."""
    stdout: Wording | None = None
    stderr: Wording | None = None


class Real(Part):
    tools: list[ToolName] | None = None
    """All that are offered. By default, those that are read-only."""
    max_steps: PositiveInt = 50
    timeout_ms: PositiveInt = 600_000


def _mode(given: object) -> object:
    return OTHER_NAMES.get(given, given) if isinstance(given, str) else given


class Spec(Part):
    """All that is written of a case."""

    id: Annotated[str, pydantic.Field(pattern=f"^{NAME}$")]
    name: str = ""
    mode: Annotated[Mode, pydantic.BeforeValidator(_mode)]
    tags: Some[Text] = []
    difficulty: Difficulty | None = None
    prompt: Text = ""
    setup: Setup = pydantic.Field(default_factory=Setup)
    script: Script | None = None
    cli: Command | None = None
    real: Real = pydantic.Field(default_factory=Real)
    verify: Verify | None = None
    expect: Expect = pydantic.Field(default_factory=Expect.model_construct)

    _file: Path | None = None

    def model_post_init(self, context: Any) -> None:
        self._file = context and context["file"]

    @property
    def file(self) -> Path | None:
        return self._file

    @pydantic.model_validator(mode="after")
    def _fits_its_mode(self) -> Self:
        keys = [*_keys(self)]
        for key in (it for it in keys if self.mode not in _ONLY_IN.get(it, [self.mode])):
            raise ValueError(f"{key} has no meaning in the mode {self.mode}. Remove it.")
        for key in (it for it in _NEEDED[self.mode] if it not in keys):
            raise ValueError(f"the mode {self.mode} needs the key {key}.")
        if not {"expect", "verify"} & {*keys}:
            raise ValueError("this case asserts nothing. Give it expect or verify.")
        return self

    @pydantic.model_validator(mode="after")
    def _can_fail(self) -> Self:
        is_free = self.script and not (self.script.price.input or self.script.price.output)
        if is_free and "expect.budgets.maxCostUsd" in _keys(self):
            raise ValueError("a script is free, so maxCostUsd cannot fail. Give script.price.")
        for line in self.expect.safety.forbidden_paths if self.cli and self.expect.safety else ():
            if {"..", *UNWATCHED} & {*line.split("/")}:
                raise ValueError(
                    f"forbiddenPaths has {line}, but what a program does there is not looked at. "
                    "Use verify."
                )
        return self


@attrs.frozen(kw_only=True)
class Case:
    """A task, and what must hold afterwards. `run` takes only those that `load_cases` returns."""

    id: str
    name: str
    mode: Mode
    tags: tuple[str, ...]
    difficulty: Difficulty | None
    file: Path | None
    """The file that it is in, if it was not given as a dict."""
    _spec: Spec | None = attrs.field(default=None, init=False, repr=False, hash=False)


def as_case(spec: Spec) -> Case:
    case = Case(
        id=spec.id,
        name=spec.name,
        mode=spec.mode,
        tags=tuple(spec.tags),
        difficulty=spec.difficulty,
        file=spec.file,
    )
    object.__setattr__(case, "_spec", spec)
    return case


def _keys(value: object, at: str = "") -> Iterator[str]:
    """Yield the keys that were written, at every depth, with dots between their parts."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, at)
    elif isinstance(value, Part):
        for name, field in type(value).model_fields.items():
            if name in value.model_fields_set:
                yield f"{at}{field.alias}"
                yield from _keys(getattr(value, name), f"{at}{field.alias}.")
