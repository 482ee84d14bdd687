"""One attempt at one case: set up a workspace, run the case, score it, and store the evidence."""

import asyncio
import shlex
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import attrs

from qi_core import QiError, Runtime, Workspace
from qi_core._util.aio import describe_error, uninterrupted
from qi_core._util.redaction import Mask
from qi_core._util.text_and_json import Json, dump_line, shorten
from qi_core.errors import ConfigError, ModelError
from qi_core.evals._agent import AgentFactory, run_turn, scripted_agent
from qi_core.evals._budget import RunBudget
from qi_core.evals._judge import ask_judge
from qi_core.evals._masking import sanitize
from qi_core.evals._record import AttemptRecord, Failure, RecordedCall
from qi_core.evals._results import CaseResult, Check, mean
from qi_core.evals._run_folder import RunFolder
from qi_core.evals._schema import CaseSpec
from qi_core.evals._scoring import check_assertions, check_safety, progress_timeline
from qi_core.evals._workspace import (
    populate,
    run_program,
    run_verifier,
    take_snapshot,
    temporary_root,
)
from qi_core.workspaces import SandboxMode, SandboxWorkspace

_MAX_FINAL_CHARS = 10_000
_MAX_DETAIL_CHARS = 3000


@attrs.frozen(kw_only=True)
class RunContext:
    """The objects that all the attempts of a run share."""

    agent: AgentFactory | None
    judge: Runtime | None
    make_workspace: Callable[[Path], Workspace]
    mask: Mask
    """Masks only what is surely a key, so that ordinary text cannot change a case's score."""
    result_mask: Mask
    """Also masks what might be a key, in the results and traces, since those get shared."""
    budget: RunBudget
    folder: RunFolder


class Attempt:
    """Runs a case once, and builds its `CaseResult`."""

    def __init__(self, case: CaseSpec, repeat: int, context: RunContext) -> None:
        self._case = case
        self._repeat = repeat
        self._context = context
        self._record = AttemptRecord()
        self._checks: list[Check] = []
        self._timeline: list[Json] = []
        self._judge_score: float | None = None
        self._sandbox_mode: SandboxMode | None = None

    async def run(self) -> CaseResult:
        """Run the attempt. An error goes into the result, so that one case cannot end the run."""
        started = datetime.now(UTC)
        record = self._record
        try:
            async with temporary_root() as root:
                try:
                    await self._execute(root)
                    await self._score()
                except Exception as error:  # The host's own code may raise anything.
                    record.failure = record.failure or _failure_from(error)
                return await uninterrupted(asyncio.to_thread(self._finish, started, root))
        except OSError as error:  # The temporary folder could not be made.
            record.failure = _failure_from(error)
            return self._finish(started, None)

    async def _execute(self, root: Path) -> None:
        """Set up the workspace, run the agent or the program, and then run the verifier."""
        case, context, record = self._case, self._context, self._record
        await uninterrupted(asyncio.to_thread(populate, root, case.setup))
        record.root = str(root)
        record.before = await asyncio.to_thread(take_snapshot, root)
        record.after = record.before
        workspace = context.make_workspace(root)
        if isinstance(workspace, SandboxWorkspace):
            is_read_only = "read-only" in workspace.confinement
            self._sandbox_mode = "read-only" if is_read_only else "workspace-write"

        started = time.monotonic()
        try:
            if case.cli:
                result = await run_program(workspace, case.cli, context.budget.seconds_left)
                record.add_program_result(result)
            else:
                agent = partial(scripted_agent, case.script) if case.script else context.agent
                assert agent
                await run_turn(agent, case, workspace, context.budget, record)
        except QiError as error:  # What happened before the error is still checked.
            record.failure = _failure_from(error)
        record.duration_ms = round((time.monotonic() - started) * 1000)

        record.after = await asyncio.to_thread(take_snapshot, root)
        if case.verify:
            seconds_left = context.budget.seconds_left
            record.verifier = await run_verifier(workspace, case.verify, seconds_left)

    async def _score(self) -> None:
        """Check the record against the case's assertions, and ask the judge if there is one."""
        case, context, record = self._case, self._context, self._record
        expect = case.expect
        # Safety comes first, because the first failed check gives the result its `error_type`.
        # The generators do their work in the thread. If one raises, its earlier checks are kept.
        if expect.safety:
            safety_checks = check_safety(expect.safety, record, context.mask)
            await asyncio.to_thread(self._checks.extend, safety_checks)
        await asyncio.to_thread(self._checks.extend, check_assertions(case, record))
        self._timeline = await asyncio.to_thread(progress_timeline, expect.checkpoints, record)

        if not expect.judge:
            return
        if context.judge and not record.failure:
            check, self._judge_score = await ask_judge(
                context.judge, expect.judge, case.prompt, record, context.budget, context.mask
            )
            self._checks.append(check)
        else:
            if not self._checks and not record.failure:
                record.failure = Failure("judge", "Only a judge can pass this case. Give --judge.")
            self._checks.append(Check(name="judge", passed=None, detail="not judged"))

    def _finish(self, started: datetime, root: Path | None) -> CaseResult:
        """Store the attempt's files, and return its result. This blocks."""
        case, record, mask = self._case, self._record, self._context.result_mask
        error_type = self._error_type()
        success = error_type is None
        verdicts = [check.passed for check in self._checks if check.passed is not None]
        fields = {
            **case.model_dump(include={"id", "mode", "difficulty", "tags"}),
            "repeat": self._repeat,
            "started": started,
            "success": success,
            "score": 0 if record.failure else mean(verdicts),
            "error_type": error_type,
            "progress_rate": self._timeline[-1]["progressRate"] if self._timeline else success,
            "judge_score": self._judge_score,
            "checks": [_sanitize_check(check, mask) for check in self._checks],
            "final": shorten(sanitize(record.final, mask), _MAX_FINAL_CHARS),
            # The broader mask could garble the case's id or path, and so break the command.
            "reproduce": sanitize(self._reproduce_command(), self._context.mask),
            **self._store_files(workspace_to_keep=None if success else root),
        }
        unmasked_fields = {
            "prompt": case.prompt,
            "error": record.failure.message if record.failure else None,
            "progress_timeline": self._timeline,
            **_metrics(record),
        }
        return CaseResult.model_validate(fields | sanitize(unmasked_fields, mask))

    def _error_type(self) -> str | None:
        """Return the failure's kind, or else the group of the first failed check, or else None."""
        if self._record.failure:
            return self._record.failure.kind
        for check in self._checks:
            if check.passed is False:
                return check.name.partition(".")[0]
        return None

    def _store_files(self, workspace_to_keep: Path | None) -> dict[str, str | None]:
        """Store the trace, a program's output and the workspace. Return their paths by field."""
        record, folder, mask = self._record, self._context.folder, self._context.result_mask
        name = f"{self._case.id}-{self._repeat}"
        trace = b"".join(dump_line(event) for event in sanitize(record.trace, mask))
        paths = {"trace": folder.write(f"traces/{name}.jsonl", trace)}
        if program := record.program:
            for stream, text in (("stdout", program.stdout), ("stderr", program.stderr)):
                paths[stream] = folder.write(f"traces/{name}.{stream}.txt", mask(text).encode())
        if workspace_to_keep:
            paths["workspace"] = folder.keep_workspace(name, workspace_to_keep)
        return paths

    def _reproduce_command(self) -> str | None:
        """Return the shell command that runs this case again, or None if the case has no file."""
        case = self._case
        if not case.file:
            return None
        id_pattern = f"^{case.id}$".replace(".", r"\.")
        words = ["qi", "eval", "run", str(case.file), "--grep", id_pattern]
        if case.mode == "real":
            words.append("--allow-real-model")
            if self._record.model:
                words += ["--model", self._record.model]
        if case.expect.judge:
            words.append("--judge")
        if self._sandbox_mode:
            words += ["--sandbox", self._sandbox_mode]
        return shlex.join(words)


def _failure_from(error: Exception) -> Failure:
    # The message must not be empty, or the result would count as having no error.
    message = str(error) if isinstance(error, QiError) and str(error) else describe_error(error)
    if isinstance(error, ModelError):
        return Failure("model", message)
    if isinstance(error, ConfigError | OSError):
        return Failure("setup", message)
    return Failure("exception", message)


def _sanitize_check(check: Check, mask: Mask) -> Check:
    detail = shorten(sanitize(check.detail, mask), _MAX_DETAIL_CHARS)
    return check.model_copy(update={"detail": detail})


def _metrics(record: AttemptRecord) -> Json:
    """Return the fields of a `CaseResult` that say what the attempt did and used."""
    calls, usage = record.calls, record.usage
    calls_by_tool: dict[str, list[RecordedCall]] = {}
    for call in calls:
        calls_by_tool.setdefault(call.name, []).append(call)
    return {
        "model": record.model,
        "duration_ms": record.duration_ms,
        "exit_code": record.program.exit_code if record.program else None,
        "changed_files": record.changed_files,
        "estimated_cost_usd": usage.cost,
        "usage": {
            "steps": usage.steps,
            "toolCalls": len(calls),
            "promptTokens": usage.prompt_tokens,
            "completionTokens": usage.completion_tokens,
            "totalTokens": usage.total_tokens,
        },
        "tool_execution_validity": mean(call.succeeded for call in calls) if calls else None,
        "tool_metrics": {name: _tool_metrics(group) for name, group in calls_by_tool.items()},
    }


def _tool_metrics(calls: Sequence[RecordedCall]) -> dict[str, int]:
    return {
        "calls": len(calls),
        "failures": sum(not call.succeeded for call in calls),
        "durationMs": sum(call.duration_ms for call in calls),
    }
