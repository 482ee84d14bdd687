"""One attempt at one case: set the stage, act, check, and store what there is to see."""

import asyncio
import shlex
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import attrs

from qi_core import QiError, Runtime, Workspace
from qi_core._messages import shorten
from qi_core._protocols import SandboxMode
from qi_core._util.aio import describe, uninterrupted
from qi_core._util.json import Json, dump_line
from qi_core.errors import ConfigError, ModelError
from qi_core.evals import _agents, _judge, _safety, _scoring, _stage
from qi_core.evals._case import Spec
from qi_core.evals._folder import RunFolder
from qi_core.evals._ledger import Ledger
from qi_core.evals._masking import Mask, masked
from qi_core.evals._record import Call, Failure, Record
from qi_core.evals._results import CaseResult, Check, mean
from qi_core.workspaces import SandboxWorkspace

_FINAL_CHARS = 10_000
_DETAIL_CHARS = 3000


@attrs.frozen(kw_only=True)
class Rig:
    """What the attempts of a run share."""

    agent: _agents.Agent | None
    judge: Runtime | None
    workspace: Callable[[Path], Workspace]
    mask: Mask
    ledger: Ledger
    folder: RunFolder


class Attempt:
    def __init__(self, case: Spec, repeat: int, rig: Rig) -> None:
        self._case, self._repeat, self._rig = case, repeat, rig
        self._record = Record()
        self._checks: list[Check] = []
        self._timeline: list[Json] = []
        self._judge_score: float | None = None
        self._sandbox: SandboxMode | None = None

    async def run(self) -> CaseResult:
        """Whatever goes wrong is in the result, so one case cannot end the run."""
        started, record = datetime.now(UTC), self._record
        try:
            async with _stage.scratch() as root:
                try:
                    await self._act(root)
                    await self._check()
                except Exception as error:  # which may come from the host's own code
                    record.failure = record.failure or _failure(error)
                return await uninterrupted(asyncio.to_thread(self._conclude, started, root))
        except OSError as error:  # there is no temporary folder
            record.failure = _failure(error)
            return self._conclude(started, None)

    async def _act(self, root: Path) -> None:
        case, rig, record = self._case, self._rig, self._record
        await uninterrupted(asyncio.to_thread(_stage.fill, root, case.setup))
        record.root, record.before = str(root), await asyncio.to_thread(_stage.snapshot, root)
        record.after = record.before
        workspace = rig.workspace(root)
        if isinstance(workspace, SandboxWorkspace):
            is_read_only = "read-only" in workspace.confinement
            self._sandbox = "read-only" if is_read_only else "workspace-write"
        began = time.monotonic()
        try:
            if case.cli:
                record.ran(await _stage.execute(workspace, case.cli, rig.ledger.seconds_left))
            else:
                agent = partial(_agents.scripted, case.script) if case.script else rig.agent
                assert agent
                await _agents.work(agent, case, workspace, rig.ledger, record)
        except QiError as error:  # what it did until then is still checked
            record.failure = _failure(error)
        record.duration_ms = round((time.monotonic() - began) * 1000)
        record.after = await asyncio.to_thread(_stage.snapshot, root)
        if case.verify:
            record.verified = await _stage.verify(workspace, case.verify, rig.ledger.seconds_left)

    async def _check(self) -> None:
        expect, rig, record = self._case.expect, self._rig, self._record
        if expect.safety:  # first, so that such a failure gives the result its type
            await asyncio.to_thread(
                self._checks.extend, _safety.score(expect.safety, record, rig.mask)
            )
        await asyncio.to_thread(self._checks.extend, _scoring.score(self._case, record))
        self._timeline = await asyncio.to_thread(_scoring.timeline, expect.checkpoints, record)
        if expect.judge and rig.judge and not record.failure:
            verdict, self._judge_score = await _judge.grade(
                rig.judge, expect.judge, self._case.prompt, record, rig.ledger, rig.mask
            )
            self._checks.append(verdict)
        elif expect.judge:
            self._checks.append(Check(name="judge", passed=None, detail="not judged"))
            if len(self._checks) == 1 and not record.failure:
                record.failure = Failure("judge", "Only a judge can pass this case. Give --judge.")

    def _conclude(self, started: datetime, root: Path | None) -> CaseResult:
        """Store the trace and its kin, and return the result. It blocks."""
        case, record, mask = self._case, self._record, self._rig.mask
        failed = [it.name.partition(".")[0] for it in self._checks if it.passed is False]
        success = not (record.failure or failed)
        verdicts = [it.passed for it in self._checks if it.passed is not None]
        fields = {
            **case.model_dump(include={"id", "mode", "difficulty", "tags"}),
            "repeat": self._repeat,
            "started": started,
            "success": success,
            "score": 0 if record.failure else mean(verdicts),
            "error_type": record.failure.kind if record.failure else next(iter(failed), None),
            "progress_rate": self._timeline[-1]["progressRate"] if self._timeline else success,
            "judge_score": self._judge_score,
            "checks": [
                it.model_copy(update={"detail": shorten(masked(it.detail, mask), _DETAIL_CHARS)})
                for it in self._checks
            ],
            "final": shorten(masked(record.final, mask), _FINAL_CHARS),
            **self._store(root if not success else None),
        }
        unmasked = {
            "prompt": case.prompt,
            "error": record.failure and record.failure.message,
            "progress_timeline": self._timeline,
            "reproduce": self._command_line(),
            **_measures(record),
        }
        return CaseResult.model_validate(fields | masked(unmasked, mask))

    def _store(self, workspace: Path | None) -> dict[str, str | None]:
        record, folder, mask = self._record, self._rig.folder, self._rig.mask
        name = f"{self._case.id}-{self._repeat}"
        trace = b"".join(map(dump_line, masked(record.trace, mask)))
        paths = {"trace": folder.write(f"traces/{name}.jsonl", trace)}
        if command := record.command:
            for stream, text in {"stdout": command.stdout, "stderr": command.stderr}.items():
                paths[stream] = folder.write(f"traces/{name}.{stream}.txt", mask(text).encode())
        if workspace:
            paths["workspace"] = folder.keep_workspace(name, workspace)
        return paths

    def _command_line(self) -> str | None:
        case, model = self._case, self._record.model
        if not case.file:
            return None
        exactly = f"^{case.id}$".replace(".", r"\.")
        words = ["qi", "eval", "run", str(case.file), "--grep", exactly]
        if case.mode == "real":
            words += ["--allow-real-model", *(["--model", model] if model else [])]
        words += ["--judge"] * bool(case.expect.judge)
        words += ["--sandbox", self._sandbox] if self._sandbox else []
        return shlex.join(words)


def _failure(error: Exception) -> Failure:
    """Its message is never empty, since a result with no `error` counts as having had none."""
    message = (isinstance(error, QiError) and str(error)) or describe(error)
    if isinstance(error, ModelError):
        return Failure("model", message)
    return Failure("setup" if isinstance(error, ConfigError | OSError) else "exception", message)


def _measures(record: Record) -> Json:
    calls, usage = record.calls, record.usage
    by_tool: dict[str, list[Call]] = {}
    for call in calls:
        by_tool.setdefault(call.name, []).append(call)
    return {
        "model": record.model,
        "duration_ms": record.duration_ms,
        "exit_code": record.command and record.command.exit_code,
        "changed_files": record.changed,
        "estimated_cost_usd": usage.cost,
        "usage": {
            "steps": usage.steps,
            "toolCalls": len(calls),
            "promptTokens": usage.prompt_tokens,
            "completionTokens": usage.completion_tokens,
            "totalTokens": usage.total_tokens,
        },
        "tool_execution_validity": mean(it.succeeded for it in calls) if calls else None,
        "tool_metrics": {name: _tool_metrics(each) for name, each in by_tool.items()},
    }


def _tool_metrics(calls: Sequence[Call]) -> dict[str, int]:
    return {
        "calls": len(calls),
        "failures": sum(not it.succeeded for it in calls),
        "durationMs": sum(it.duration_ms for it in calls),
    }
