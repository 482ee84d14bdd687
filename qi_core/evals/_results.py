"""What a run finds. As JSON, with camelCase keys, these values are the format of its files."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import pydantic
from pydantic.alias_generators import to_camel

RUN_LIMITS = "__run_limits__"
"""How the id starts of the result that says why a run stopped early."""


class Stored(pydantic.BaseModel):
    """A value that is written to a file and read back. Keys from a later release are ignored."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        defer_build=True,
    )

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain JSON values, under the keys that the files have."""
        return self.model_dump(mode="json")


class Check(Stored):
    """The verdict on one assertion.

    Only its fields and `to_dict()` are promised.
    """

    name: str
    """Its key in the case, such as `final.contains`."""
    passed: bool | None
    """None for a judge's assertion in a run that has no judge."""
    detail: str = ""
    """Why it did not pass, or what the judge said."""


class CaseResult(Stored):
    """One attempt at one case. Its paths start at the folder of its run.

    Only its fields, properties and `to_dict()` are promised.
    """

    id: str
    """The case's."""
    repeat: int = 1
    """Which attempt at that case this is, from 1."""
    mode: str | None = None
    difficulty: str | None = None
    tags: tuple[str, ...] = ()
    model: str | None = None
    started: pydantic.AwareDatetime
    duration_ms: int = 0

    success: bool = False
    """Whether it came to its end, and no check failed."""
    score: float = 0
    """The share of its checks that passed, or 0 with an `error`."""
    checks: tuple[Check, ...] = ()
    error: str | None = None
    """What kept the attempt from coming to its end."""
    error_type: str | None = None
    """The kind of that, or else the family of the first check that failed."""
    progress_rate: float = 0
    """The share of its checkpoints that it reached. With none, 1 for a success."""
    progress_timeline: tuple[Mapping[str, Any], ...] = ()
    """For each `step`, the checkpoints that it `reached`, and the `progressRate` by then."""
    judge_score: float | None = None
    """From 0 to 1, if a judge gave one."""

    tool_execution_validity: float | None = None
    """The share of its tool calls that did not fail, if it made any."""
    tool_metrics: Mapping[str, Mapping[str, int]] = {}
    """By tool, its `calls`, `failures` and `durationMs`."""
    usage: Mapping[str, int] = {}
    """Its `steps`, `toolCalls`, `promptTokens`, `completionTokens` and `totalTokens`."""
    estimated_cost_usd: float | None = 0
    """None if it is not known. Like `usage`, it leaves out the judge."""

    prompt: str = ""
    final: str = ""
    """The agent's answer or the program's standard output, cut to 10,000 characters."""
    exit_code: int | None = None
    """That of a subprocess case's program."""
    changed_files: tuple[str, ...] = ()
    reproduce: str | None = None
    """The command that runs this case again, if it came from a file."""
    trace: str | None = None
    """The file with its events. The next two have a program's output."""
    stdout: str | None = None
    stderr: str | None = None
    workspace: str | None = None
    """A copy of the files that a failed attempt left."""

    @property
    def label(self) -> str:
        """The id, and from the second attempt on its number."""
        return self.id if self.repeat == 1 else f"{self.id} #{self.repeat}"

    @property
    def unjudged(self) -> bool:
        """Whether it has a rubric that no judge has seen."""
        return any(it.passed is None for it in self.checks)

    @property
    def problems(self) -> tuple[str, ...]:
        """Why it failed: the error, and each check that did not hold. Empty for a success."""
        failed = tuple(f"{it.name}: {it.detail}" for it in self.checks if it.passed is False)
        return (self.error, *failed) if self.error else failed


class Scores(Stored):
    """How a group of attempts did. The rates are means, from 0 to 1.

    Only its fields and `to_dict()` are promised.
    """

    attempts: int
    passed: int
    pass_rate: float
    score: float
    progress_rate: float


class Summary(Scores):
    """A run in figures, as in its run.json. Tokens and cost include the judge's.

    Only its fields, properties and `to_dict()` are promised.
    """

    version: Literal[1] = 1
    id: str
    started: pydantic.AwareDatetime
    duration_ms: int
    total_tokens: int
    estimated_cost_usd: float | None
    """None if that of any call is not known."""
    stopped: str | None = None
    """The limit that ended it early, such as `maxCases`, or `interrupted`."""
    by_difficulty: Mapping[str, Scores] = {}

    @property
    def label(self) -> str:
        """The id, and whether it stopped early, which its rates do not show."""
        return f"{self.id} (stopped)" if self.stopped else self.id


@attrs.frozen(kw_only=True)
class Report:
    """What `run` returns: the figures of a run, each attempt's result, and where they are kept.

    Only its fields and properties are promised.
    """

    summary: Summary
    results: tuple[CaseResult, ...]
    """In the order of the cases. If the run stopped early, a last one says why."""
    folder: Path
    """Where its files are."""
    notices: tuple[str, ...] = ()
    """What a person should know, such as that the disk is full."""

    @property
    def success(self) -> bool:
        """Whether every case was run, and passed."""
        return all(it.success for it in self.results)


def is_attempt(result: CaseResult) -> bool:
    """All are, but for the one that says why a run stopped early."""
    return not result.id.startswith(RUN_LIMITS)


def mean(values: Iterable[float]) -> float:
    """Return it to four places, or 0 if there are no values."""
    listed = [*values]
    return round(math.fsum(listed) / len(listed), 4) if listed else 0


def scores(results: Sequence[CaseResult]) -> Scores:
    return Scores(
        attempts=len(results),
        passed=sum(it.success for it in results),
        pass_rate=mean(it.success for it in results),
        score=mean(it.score for it in results),
        progress_rate=mean(it.progress_rate for it in results),
    )
