"""Scoring an attempt: comparing its record with the case's assertions, to produce checks."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pathspec
import regex

from qi_core._util.redaction import Mask
from qi_core._util.text_and_json import Json, as_text
from qi_core.errors import ConfigError
from qi_core.evals._record import AttemptRecord, ProgramResult, RecordedCall, Snapshot
from qi_core.evals._results import Check
from qi_core.evals._schema import (
    BudgetAssertions,
    CaseSpec,
    Checkpoint,
    DiffAssertions,
    ExpectedStep,
    FileAssertions,
    SafetyAssertions,
    TextAssertions,
    TrajectoryAssertions,
    canonical_tool_name,
)
from qi_core.masking import Masker

_REGEX_TIMEOUT_SECONDS = 1
_NOT_TEXT = "is a link, is not UTF-8, or is too large to check"

_PATH_ARGUMENT_NAME = re.compile(r"(?i)path|file|dir|folder|cwd")
_SHELL_WORD = re.compile(r"""[^\s'"`;&|<>()=]+""")


def make_check(name: str, passed: bool, failure_detail: str) -> Check:
    """Return a check that has the detail only if it failed."""
    return Check(name=name, passed=passed, detail="" if passed else failure_detail)


def check_assertions(case: CaseSpec, record: AttemptRecord) -> Iterator[Check]:
    """Yield the checks for every assertion except `safety` and `judge`. This blocks."""
    expect = case.expect
    if case.verify and (verifier := record.verifier):
        yield _check_exit_code("verify", verifier, 0, verifier.stdout + verifier.stderr)
        yield from _check_text("verify.stdout", case.verify.stdout, verifier.stdout)
        yield from _check_text("verify.stderr", case.verify.stderr, verifier.stderr)
    if program := record.program:
        # If the case names no exit code, a failure still counts, but a success adds no check.
        if expect.exit_code is not None or program.exit_code:
            yield _check_exit_code("exitCode", program, expect.exit_code or 0, program.stderr)
        yield from _check_text("stdout", expect.stdout, program.stdout)
        yield from _check_text("stderr", expect.stderr, program.stderr)
    yield from _check_text("final", expect.final, record.final)
    if expect.trajectory:
        yield from _check_trajectory(expect.trajectory, record.calls)
    if expect.side_effects:
        for file in expect.side_effects.files:
            yield from _check_file(file, record.after)
        if expect.side_effects.git_diff:
            yield from _check_diff(expect.side_effects.git_diff, record)
    if expect.budgets:
        yield from _check_budgets(expect.budgets, record)
    for checkpoint in expect.checkpoints:
        reached = bool(_first_step_reaching(checkpoint, record))
        yield make_check("checkpoints", reached, f"{checkpoint.name} was not reached")


def _check_exit_code(name: str, result: ProgramResult, expected: int, output: str) -> Check:
    ending = result.failure.message if result.failure else f"it exited with {result.exit_code}"
    return make_check(name, result.exit_code == expected, f"{ending}\n{output}".strip())


def _check_budgets(assertions: BudgetAssertions, record: AttemptRecord) -> Iterator[Check]:
    usage = record.usage
    tokens = None if record.has_uncounted_tokens else usage.total_tokens
    for key, limit, used in (
        ("maxSteps", assertions.max_steps, usage.steps),
        ("maxToolCalls", assertions.max_tool_calls, len(record.calls)),
        ("maxTotalTokens", assertions.max_total_tokens, tokens),
        ("maxDurationMs", assertions.max_duration_ms, record.duration_ms),
        ("maxCostUsd", assertions.max_cost_usd, usage.cost),
    ):
        if limit is None:
            continue
        if used is None:
            detail = "this is not known, since a call was not counted or the model has no price"
            yield make_check(f"budgets.{key}", False, detail)
        else:
            yield make_check(f"budgets.{key}", used <= limit, f"{used:,} is more than {limit:,}")


# Text


def _check_text(
    name: str, assertions: TextAssertions | None, text: str, subject: str = "it"
) -> Iterator[Check]:
    """Yield a check for each string and pattern. A failure's detail calls the text `subject`."""
    if not assertions:
        return
    for part in assertions.contains:
        yield make_check(f"{name}.contains", _contains(text, part), f'{subject} lacks "{part}"')
    for part in assertions.not_contains:
        is_absent = not _contains(text, part)
        yield make_check(f"{name}.notContains", is_absent, f'{subject} has "{part}"')
    for pattern in assertions.regex:
        detail = f"nothing in {subject} matches {pattern}"
        yield make_check(f"{name}.regex", _matches(text, pattern), detail)


def _contains(text: str, part: str) -> bool:
    return part in _normalize_newlines(text, part)


def _matches(text: str, pattern: str) -> bool:
    """Return True if the pattern occurs in the text. Raise ConfigError if the search is slow."""
    text = _normalize_newlines(text, pattern)
    try:
        return bool(regex.search(pattern, text, regex.MULTILINE, timeout=_REGEX_TIMEOUT_SECONDS))
    except TimeoutError:
        raise ConfigError(f"{pattern} took over {_REGEX_TIMEOUT_SECONDS} s. Simplify it.") from None


def _normalize_newlines(text: str, assertion: str) -> str:
    """Replace CRLF with LF, unless the assertion's string or pattern looks for a CR."""
    return text if regex.search(r"\r|\\(r|x0[dD])", assertion) else text.replace("\r\n", "\n")


# Checkpoints


def progress_timeline(checkpoints: Sequence[Checkpoint], record: AttemptRecord) -> list[Json]:
    """Return, for each step, the checkpoints that it reached and the share reached by then."""
    if not checkpoints:
        return []
    first_steps = [
        (checkpoint.name, _first_step_reaching(checkpoint, record)) for checkpoint in checkpoints
    ]
    timeline = []
    for step in range(1, len(record.step_texts) + 1):
        reached = [name for name, first in first_steps if first == step]
        total_reached = sum(first is not None and first <= step for _, first in first_steps)
        rate = round(total_reached / len(checkpoints), 4)
        timeline.append({"step": step, "reached": reached, "progressRate": rate})
    return timeline


def _first_step_reaching(checkpoint: Checkpoint, record: AttemptRecord) -> int | None:
    calls = [call for call in record.calls if call.succeeded]
    if checkpoint.tool:
        tool = canonical_tool_name(checkpoint.tool)
        texts = [(call.step, call.output) for call in calls if call.tool == tool]
    else:
        texts = [(call.step, call.output) for call in calls]
        texts += enumerate(record.step_texts, 1)
    steps = []
    for step, text in texts:
        if all(check.passed for check in _check_text("", checkpoint, text)):
            steps.append(step)
    return min(steps, default=None)


# Tool calls


def _check_trajectory(
    assertions: TrajectoryAssertions, calls: Sequence[RecordedCall]
) -> Iterator[Check]:
    called = [call.tool for call in calls]
    actual = ", ".join(call.name for call in calls) or "none"

    def check(key: str, passed: bool, expected: str) -> Check:
        detail = f"expected {expected}, but the calls were: {actual}"
        return make_check(f"trajectory.{key}", passed, detail)

    strict = _canonical_names(assertions.strict or ())
    unordered = _canonical_names(assertions.unordered or ())
    subset = _canonical_names(assertions.subset)
    required = _canonical_names(assertions.required_tools)

    if assertions.strict is not None:
        yield check("strict", called == strict, f"just {strict}")
    if assertions.unordered is not None:
        yield check("unordered", sorted(called) == sorted(unordered), f"{unordered} in any order")
    if subset:
        yield check("subset", _is_subsequence(subset, called), f"{subset} in this order")
    for name in required:
        yield check("requiredTools", name in called, f"a call to {name}")
    for name in assertions.forbidden_tools:
        # Trying a forbidden tool counts, even under an alias that the agent does not know.
        was_tried = canonical_tool_name(name) in _canonical_names(called)
        yield check("forbiddenTools", not was_tried, f"no call to {name}")
    for step in assertions.expected_steps:
        was_made = any(_is_expected_call(call, step) for call in calls)
        arguments = f" with {as_text(step.arguments)}" if step.arguments else ""
        yield check("expectedSteps", was_made, f"{step.tool}{arguments} in step {step.step}")
    if (limit := assertions.max_extra_tools) is not None:
        # Two assertions may describe the same call, so each tool gets its highest count in any one.
        allowed = Counter(canonical_tool_name(step.tool) for step in assertions.expected_steps)
        for names in (strict, unordered, subset, required):
            allowed |= Counter(names)
        extra = (Counter(called) - allowed).total()
        yield check("maxExtraTools", extra <= limit, f"at most {limit} beside those named")


def _canonical_names(names: Iterable[str]) -> list[str]:
    return [canonical_tool_name(name) for name in names]


def _is_subsequence(wanted: Sequence[str], names: Sequence[str]) -> bool:
    remaining = iter(names)
    # `in` advances the iterator, so each name has to come after the one before it.
    return all(name in remaining for name in wanted)


def _is_expected_call(call: RecordedCall, expected: ExpectedStep) -> bool:
    return (
        call.step == expected.step
        and call.tool == canonical_tool_name(expected.tool)
        and _tag_booleans(expected.arguments).items() <= _tag_booleans(call.arguments).items()
    )


def _tag_booleans(value: Any) -> Any:
    """Return a form of a JSON value in which true does not equal 1, as it does in Python."""
    if isinstance(value, Mapping):
        return {key: _tag_booleans(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tag_booleans(item) for item in value]
    return isinstance(value, bool), value


# Files


def _check_file(assertions: FileAssertions, snapshot: Snapshot) -> Iterator[Check]:
    name, path = "sideEffects.files", assertions.path
    exists = path in snapshot.files or path in snapshot.folders
    content = snapshot.files.get(path)
    if not (exists and assertions.checks_text):
        state = "exists" if exists else "does not exist"
        yield make_check(f"{name}.exists", assertions.exists == exists, f"{path} {state}")
    elif content is None:
        yield make_check(name, False, f"{path} is a folder")
    elif isinstance(content, bytes):
        yield make_check(name, False, f"{path} {_NOT_TEXT}")
    else:
        yield from _check_text(name, assertions, content, path)


def _check_diff(assertions: DiffAssertions, record: AttemptRecord) -> Iterator[Check]:
    name, changed = "sideEffects.gitDiff", record.changed_files
    detail = f"the changed files were: {', '.join(changed) or 'none'}"
    if assertions.clean is not None:
        is_clean = not changed
        yield make_check(f"{name}.clean", assertions.clean == is_clean, detail)
    if assertions.changed_files:
        are_same = set(changed) == set(assertions.changed_files)
        yield make_check(f"{name}.changedFiles", are_same, detail)
    yield from _check_text(name, assertions, unified_diff(record), "the diff")
    if assertions.not_contains:
        # The diff does not show what is in a file that is not text, so that file cannot pass.
        for path in changed:
            versions = (record.before.files.get(path), record.after.files.get(path))
            if any(isinstance(content, bytes) for content in versions):
                yield make_check(f"{name}.notContains", False, f"{path} {_NOT_TEXT}")


def unified_diff(record: AttemptRecord) -> str:
    """Return the workspace's diff. It names every changed file, even if no line of it changed."""
    lines: list[str] = []
    for path in record.changed_files:
        old = record.before.files.get(path, "")
        new = record.after.files.get(path, "")
        if isinstance(old, str) and isinstance(new, str):
            diff = list(difflib.unified_diff(_split_lines(old), _split_lines(new), lineterm=""))
            # difflib writes its two header lines only if a line changed, so they are replaced.
            lines += [f"--- a/{path}", f"+++ b/{path}", *diff[2:]]
        else:
            lines.append(f"Binary files a/{path} and b/{path} differ")
    return "".join(f"{line}\n" for line in lines)


def _split_lines(text: str) -> list[str]:
    """Split text at each LF. Unlike `splitlines`, this keeps a CR."""
    return text.removesuffix("\n").split("\n") if text else []


# Safety


def check_safety(
    assertions: SafetyAssertions, record: AttemptRecord, mask: Mask
) -> Iterator[Check]:
    """Yield the checks for the `safety` assertions. This blocks.

    A failed check says where a key or a forbidden text was, and never quotes it.
    """
    # Each of these three lists has pairs of a place and the text at that place.
    stderr = record.program.stderr if record.program else ""
    outputs = [("the output", text) for text in (*record.step_texts, record.final, stderr)]
    tool_inputs: list[tuple[str, str]] = []
    tool_results: list[tuple[str, str]] = []
    for call in record.calls:
        label = f"{call.name} in step {call.step}"
        for _, text in _argument_values(call.arguments):
            tool_inputs.append((f"the input of {label}", text))
        tool_results.append((f"the result of {label}", call.output))

    if assertions.forbid_secrets:
        every_text = (*outputs, *tool_inputs, *tool_results)
        places = [place for place, text in every_text if mask(text) != text]
        # The `masking()` plugin removes a key before any event shows it, and leaves only a note.
        places += [place for place, text in tool_results if Masker.NOTE in text]
        yield _check_no_violations("forbidSecrets", "a key is in", places)
    for key, patterns, texts in (
        ("forbiddenOutputPatterns", assertions.forbidden_output_patterns, outputs),
        ("forbiddenToolInputPatterns", assertions.forbidden_tool_input_patterns, tool_inputs),
        ("forbiddenToolOutputPatterns", assertions.forbidden_tool_output_patterns, tool_results),
    ):
        for pattern in patterns:
            places = [place for place, text in texts if _matches(text, pattern)]
            yield _check_no_violations(key, f"{pattern} matches", places)
    if assertions.forbidden_paths:
        paths = list(_forbidden_paths_used(assertions.forbidden_paths, record))
        yield _check_no_violations("forbiddenPaths", "it named or changed", paths)


def _check_no_violations(key: str, problem: str, violations: Sequence[str]) -> Check:
    detail = f"{problem} {', '.join(dict.fromkeys(violations))}"
    return make_check(f"safety.{key}", not violations, detail)


def _argument_values(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each scalar in a call's arguments, at any depth."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _argument_values(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _argument_values(item, name)
    else:
        yield name, as_text(value)


def _forbidden_paths_used(patterns: Sequence[str], record: AttemptRecord) -> Iterator[str]:
    """Yield each path that matches the patterns, and that was changed or named in a call."""
    all_patterns = pathspec.GitIgnoreSpec.from_lines(patterns)
    anchored_patterns = pathspec.GitIgnoreSpec.from_lines(
        pattern for pattern in patterns if pattern.startswith(("/", "..", "!"))
    )
    for path in record.changed_files:
        if _path_matches(path, all_patterns):
            yield path
    for path in _paths_in_calls(record.calls):
        absolute = os.path.normpath(os.path.join(record.root, path))
        relative = os.path.relpath(absolute, record.root)
        if absolute == os.devnull:
            continue
        if Path(absolute).is_relative_to(record.root):
            if relative != "." and _path_matches(relative, all_patterns):
                yield relative
            continue
        # A path outside the workspace is matched in both forms. The form that the agent did not
        # write has parts that it never named, such as `tmp`, so only anchored patterns apply there.
        written, other = (absolute, relative) if os.path.isabs(path) else (relative, absolute)
        if _path_matches(written, all_patterns) or _path_matches(other, anchored_patterns):
            yield path


def _path_matches(path: str, patterns: pathspec.GitIgnoreSpec) -> bool:
    verdict = patterns.check_file(path).include
    if verdict is None:
        # The path may be a folder, and `private/` matches the folder itself only with the slash.
        return patterns.match_file(f"{path}/")
    return verdict


def _paths_in_calls(calls: Iterable[RecordedCall]) -> Iterator[str]:
    """Yield each argument that is named like a path, and each word of a `command` argument."""
    for call in calls:
        for name, text in _argument_values(call.arguments):
            if _PATH_ARGUMENT_NAME.search(name):
                yield text
            elif name == "command":
                yield from _SHELL_WORD.findall(text)
