"""From what happened, and what a case expects, to checks."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from qi_core._util.json import as_text
from qi_core.errors import ConfigError
from qi_core.evals._case import Spec
from qi_core.evals._expect import (
    Budgets,
    Checkpoint,
    File,
    SideEffects,
    Trajectory,
    Wording,
)
from qi_core.evals._record import Call, Finished, Record, Snapshot
from qi_core.evals._results import Check
from qi_core.evals._schema import own_name

_MATCH_SECONDS = 1
_NO_TEXT = "is a link, is not UTF-8, or is too large to check"


def check(name: str, holds: object, otherwise: str) -> Check:
    return Check(name=name, passed=bool(holds), detail="" if holds else otherwise)


def matches(pattern: str, text: str) -> bool:
    """Raises ConfigError for a pattern that backtracks without end."""
    text = _as_seen_by(pattern, text)
    try:
        return bool(regex.search(pattern, text, regex.MULTILINE, timeout=_MATCH_SECONDS))
    except TimeoutError:
        raise ConfigError(f"{pattern} took over {_MATCH_SECONDS} s. Simplify it.") from None


def _as_seen_by(sought: str, text: str) -> str:
    """CRLF reads as LF, except to an assertion that is about the CR."""
    return text if regex.search(r"\r|\\(r|x0[dD])", sought) else text.replace("\r\n", "\n")


def score(case: Spec, record: Record) -> Iterator[Check]:
    """Check all but safety and the judge's rubric. It blocks."""
    expect = case.expect
    if case.verify and (verified := record.verified):
        yield _exit("verify", verified, 0)
        yield from _wording("verify.stdout", case.verify.stdout, verified.stdout)
        yield from _wording("verify.stderr", case.verify.stderr, verified.stderr)
    if command := record.command:
        if expect.exit_code is not None or command.exit_code:  # unasked, only a failure counts
            yield _exit("exitCode", command, expect.exit_code or 0)
        yield from _wording("stdout", expect.stdout, command.stdout)
        yield from _wording("stderr", expect.stderr, command.stderr)
    yield from _wording("final", expect.final, record.final)
    if expect.trajectory:
        yield from _trajectory(expect.trajectory, record.calls)
    if expect.side_effects:
        yield from _side_effects(expect.side_effects, record)
    if expect.budgets:
        yield from _budgets(expect.budgets, record)
    for it in expect.checkpoints:
        yield check("checkpoints", _step_of(it, record), f"{it.name} was not reached")


def timeline(checkpoints: Sequence[Checkpoint], record: Record) -> list[dict[str, Any]]:
    """Return, for each step, the checkpoints that it reached and the share reached by then."""
    steps = [(it.name, _step_of(it, record)) for it in checkpoints]
    return [
        {
            "step": step,
            "reached": [name for name, at in steps if at == step],
            "progressRate": round(
                sum(at is not None and at <= step for _, at in steps) / len(steps), 4
            ),
        }
        for step in range(1, len(record.said) + 1)
        if steps
    ]


def _step_of(checkpoint: Checkpoint, record: Record) -> int | None:
    calls = [it for it in record.calls if it.succeeded]
    if checkpoint.tool:
        calls = [it for it in calls if it.tool == own_name(checkpoint.tool)]
    texts = [(it.step, it.output) for it in calls]
    texts += [] if checkpoint.tool else enumerate(record.said, 1)
    fitting = (at for at, text in texts if all(it.passed for it in _wording("", checkpoint, text)))
    return min(fitting, default=None)


def _exit(name: str, command: Finished, wanted: int) -> Check:
    ended = command.failure.message if command.failure else f"it exited with {command.exit_code}"
    output = (command.stdout if name == "verify" else "") + command.stderr
    return check(name, command.exit_code == wanted, f"{ended}\n{output}".strip())


def _wording(name: str, wanted: Wording | None, text: str, of: str = "it") -> Iterator[Check]:
    if wanted:
        for it in wanted.contains:
            yield check(f"{name}.contains", it in _as_seen_by(it, text), f'{of} lacks "{it}"')
        for it in wanted.not_contains:
            yield check(f"{name}.notContains", it not in _as_seen_by(it, text), f'{of} has "{it}"')
        for it in wanted.regex:
            yield check(f"{name}.regex", matches(it, text), f"nothing in {of} matches {it}")


def _trajectory(wanted: Trajectory, calls: Sequence[Call]) -> Iterator[Check]:
    made = [it.tool for it in calls]

    def verdict(key: str, holds: object, expected: str) -> Check:
        seen = ", ".join(it.name for it in calls) or "none"
        return check(f"trajectory.{key}", holds, f"expected {expected}, but the calls were: {seen}")

    strict, unordered, subset, required = (
        [*map(own_name, it or ())]
        for it in (wanted.strict, wanted.unordered, wanted.subset, wanted.required_tools)
    )
    if wanted.strict is not None:
        yield verdict("strict", made == strict, f"just {strict}")
    if wanted.unordered is not None:
        yield verdict("unordered", sorted(made) == sorted(unordered), f"{unordered} in any order")
    if subset:
        remaining = iter(made)
        yield verdict("subset", all(it in remaining for it in subset), f"{subset} in this order")
    for name in required:
        yield verdict("requiredTools", name in made, f"a call to {name}")
    for name in wanted.forbidden_tools:
        tried = own_name(name) in map(own_name, made)
        yield verdict("forbiddenTools", not tried, f"no call to {name}")
    for step in wanted.expected_steps:
        found = any(
            (it.step, it.tool) == (step.step, own_name(step.tool))
            and _typed(step.arguments).items() <= _typed(it.arguments).items()
            for it in calls
        )
        given = f" with {as_text(step.arguments)}" if step.arguments else ""
        yield verdict("expectedSteps", found, f"{step.tool}{given} in step {step.step}")
    if (most := wanted.max_extra_tools) is not None:
        named = Counter(own_name(it.tool) for it in wanted.expected_steps)
        for names in (strict, unordered, subset, required):
            named |= Counter(names)
        extra = (Counter(made) - named).total()
        yield verdict("maxExtraTools", extra <= most, f"at most {most} beside those named")


def _typed(value: Any) -> Any:
    """Return a JSON value in which true is no longer equal to 1."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_typed, value)]
    return isinstance(value, bool), value


def _budgets(wanted: Budgets, record: Record) -> Iterator[Check]:
    usage = record.usage
    tokens = None if record.uncounted else usage.total_tokens
    for key, most, amount in (
        ("maxSteps", wanted.max_steps, usage.steps),
        ("maxToolCalls", wanted.max_tool_calls, len(record.calls)),
        ("maxTotalTokens", wanted.max_total_tokens, tokens),
        ("maxDurationMs", wanted.max_duration_ms, record.duration_ms),
        ("maxCostUsd", wanted.max_cost_usd, usage.cost),
    ):
        if most is not None and amount is None:
            why = "this is not known, since a call was not counted or the model has no price"
            yield check(f"budgets.{key}", False, why)
        elif most is not None and amount is not None:
            yield check(f"budgets.{key}", amount <= most, f"{amount:,} is more than {most:,}")


def _side_effects(wanted: SideEffects, record: Record) -> Iterator[Check]:
    for file in wanted.files:
        yield from _file(file, record.after)
    if diff := wanted.git_diff:
        name, changed = "sideEffects.gitDiff", record.changed
        seen = f"the changed files were: {', '.join(changed) or 'none'}"
        if diff.clean is not None:
            yield check(f"{name}.clean", diff.clean == (not changed), seen)
        if diff.changed_files:
            yield check(f"{name}.changedFiles", {*changed} == {*diff.changed_files}, seen)
        yield from _wording(name, diff, unified_diff(record), "the diff")
        for path in changed if diff.not_contains else ():
            if any(isinstance(it.files.get(path), bytes) for it in (record.before, record.after)):
                yield check(f"{name}.notContains", False, f"{path} {_NO_TEXT}")


def _file(wanted: File, found: Snapshot) -> Iterator[Check]:
    name, path = "sideEffects.files", wanted.path
    exists = path in found.files or path in found.folders
    if not (exists and (wanted.contains or wanted.not_contains or wanted.regex)):
        state = "exists" if exists else "does not exist"
        yield check(f"{name}.exists", wanted.exists == exists, f"{path} {state}")
    elif isinstance(content := found.files.get(path), str):
        yield from _wording(name, wanted, content, path)
    else:
        yield check(name, False, f"{path} {'is a folder' if content is None else _NO_TEXT}")


def unified_diff(record: Record) -> str:
    """Every changed file is named, also one in which no line changed."""
    lines: list[str] = []
    for path in record.changed:
        old, new = (it.files.get(path, "") for it in (record.before, record.after))
        if isinstance(old, str) and isinstance(new, str):
            hunks = [*difflib.unified_diff(_lines(old), _lines(new), lineterm="")][2:]
            lines += f"--- a/{path}", f"+++ b/{path}", *hunks
        else:
            lines.append(f"Binary files a/{path} and b/{path} differ")
    return "".join(f"{it}\n" for it in lines)


def _lines(text: str) -> list[str]:
    """Unlike `splitlines`, it keeps a CR."""
    return text.removesuffix("\n").split("\n") if text else []
