"""The results of a run. As JSON with camelCase keys, these classes are the format of its files."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import pydantic
from pydantic.alias_generators import to_camel

RUN_LIMITS_PREFIX = "__run_limits__"
"""The start of the id of the extra result that says why a run stopped early."""


class StoredModel(pydantic.BaseModel):
    """A value that is written to a file and read back. Keys from a later release are ignored."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        defer_build=True,
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain JSON values, under the camelCase keys that the files use."""
        return self.model_dump(mode="json")


class Check(StoredModel):
    """The outcome of one assertion.

    Only its fields and `to_dict()` are promised.
    """

    name: str
    """The assertion's key in the case, such as `final.contains`."""
    passed: bool | None
    """Whether the assertion held. It is None for a `judge` assertion that was not judged."""
    detail: str = ""
    """Why the check failed, or what the judge said."""


class CaseResult(StoredModel):
    """The result of one attempt at one case. Its files' paths are relative to the run's folder.

    Only its fields, properties and `to_dict()` are promised.
    """

    id: str
    """The case's id."""
    repeat: int = 1
    """The number of this attempt at the case, counted from 1."""
    mode: str | None = None
    difficulty: str | None = None
    tags: tuple[str, ...] = ()
    model: str | None = None
    started: pydantic.AwareDatetime
    duration_ms: int = 0

    success: bool = False
    """Whether the attempt finished and no check failed."""
    score: float = 0
    """The share of the checks that passed, or 0 if there is an `error`."""
    checks: tuple[Check, ...] = ()
    error: str | None = None
    """Why the attempt did not finish."""
    error_type: str | None = None
    """The kind of `error`, or else the group of the first failed check, such as `safety`."""
    progress_rate: float = 0
    """The share of the checkpoints that were reached. If the case has none, 1 for a success."""
    progress_timeline: tuple[Mapping[str, Any], ...] = ()
    """For each `step`, the checkpoints that it `reached`, and the `progressRate` by then."""
    judge_score: float | None = None
    """The judge's score from 0 to 1, if a judge gave one."""

    tool_execution_validity: float | None = None
    """The share of the tool calls that succeeded, or None if there were no calls."""
    tool_metrics: Mapping[str, Mapping[str, int]] = {}
    """The `calls`, `failures` and `durationMs` of each tool, by the tool's name."""
    usage: Mapping[str, int] = {}
    """The attempt's `steps`, `toolCalls`, `promptTokens`, `completionTokens` and `totalTokens`."""
    estimated_cost_usd: float | None = 0
    """The cost in dollars, or None if it is not known. Like `usage`, it leaves out the judge."""

    prompt: str = ""
    final: str = ""
    """The agent's answer or the program's standard output, cut to 10,000 characters."""
    exit_code: int | None = None
    """The exit code of a subprocess case's program."""
    changed_files: tuple[str, ...] = ()
    reproduce: str | None = None
    """The command that runs this case again, if the case came from a file."""
    trace: str | None = None
    """The path of the file with the attempt's events."""
    stdout: str | None = None
    """The path of the file with the program's standard output."""
    stderr: str | None = None
    """The path of the file with the program's standard error."""
    workspace: str | None = None
    """The path of a copy of the files that a failed attempt left."""

    @property
    def label(self) -> str:
        """The case's id, followed by the attempt's number unless this is the first attempt."""
        return self.id if self.repeat == 1 else f"{self.id} #{self.repeat}"

    @property
    def unjudged(self) -> bool:
        """Whether the case has a rubric that was not judged in this attempt."""
        return any(check.passed is None for check in self.checks)

    @property
    def problems(self) -> tuple[str, ...]:
        """Why the attempt failed: the error, then each failed check. It is empty for a success."""
        problems = [self.error] if self.error else []
        for check in self.checks:
            if check.passed is False:
                problems.append(f"{check.name}: {check.detail}")
        return tuple(problems)


class Scores(StoredModel):
    """The counts and scores of a group of attempts. Each rate or score is a mean, from 0 to 1.

    Only its fields and `to_dict()` are promised.
    """

    attempts: int
    passed: int
    pass_rate: float
    score: float
    progress_rate: float


class Summary(Scores):
    """The totals of a run, as stored in its run.json. Tokens and cost include the judge's.

    Only its fields, properties and `to_dict()` are promised.
    """

    version: Literal[1] = 1
    id: str
    started: pydantic.AwareDatetime
    duration_ms: int
    total_tokens: int
    estimated_cost_usd: float | None
    """The cost in dollars, or None if the cost of any model call is not known."""
    stopped: str | None = None
    """What ended the run early: a limit such as `maxCases`, or `interrupted`."""
    by_difficulty: Mapping[str, Scores] = {}

    @property
    def label(self) -> str:
        """The run's id, with a note if the run stopped early, since the rates do not show that."""
        return f"{self.id} (stopped)" if self.stopped else self.id


@attrs.frozen(kw_only=True)
class Report:
    """What `run` returns: the run's summary, each attempt's result, and where they are stored.

    Only its fields and properties are promised.
    """

    summary: Summary
    results: tuple[CaseResult, ...]
    """The results in the order of the cases. If the run stopped early, an extra one says why."""
    folder: Path
    """The folder with the run's files."""
    notices: tuple[str, ...] = ()
    """Warnings to show to the user, such as that the disk is full."""

    @property
    def success(self) -> bool:
        """Whether every case ran and passed."""
        return all(result.success for result in self.results)


def is_attempt(result: CaseResult) -> bool:
    """Return True unless this is the extra result that says why a run stopped early."""
    return not result.id.startswith(RUN_LIMITS_PREFIX)


def mean(values: Iterable[float]) -> float:
    """Return the mean, rounded to four decimal places, or 0 if there are no values."""
    numbers = list(values)
    return round(math.fsum(numbers) / len(numbers), 4) if numbers else 0


def compute_scores(results: Sequence[CaseResult]) -> Scores:
    return Scores(
        attempts=len(results),
        passed=sum(result.success for result in results),
        pass_rate=mean(result.success for result in results),
        score=mean(result.score for result in results),
        progress_rate=mean(result.progress_rate for result in results),
    )
