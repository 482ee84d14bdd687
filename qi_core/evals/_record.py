"""The raw record of what happened in one attempt, before it is scored or masked."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import attrs

from qi_core import Usage, events
from qi_core._util.text_and_json import Json, loads
from qi_core.evals._schema import canonical_tool_name


@attrs.frozen(kw_only=True)
class Snapshot:
    """The contents of a workspace at one moment. Paths are relative to its root."""

    files: Mapping[str, str | bytes] = attrs.Factory(dict)
    """The text of each file. What is not text has bytes that identify it, such as a digest."""
    executable: Set[str] = frozenset()
    folders: Set[str] = frozenset()


class Failure(NamedTuple):
    """The reason why an attempt, a program or a whole run did not finish."""

    kind: str
    message: str


@attrs.frozen(kw_only=True)
class ProgramResult:
    """The exit code and the output of a program."""

    exit_code: int | None
    stdout: str
    stderr: str
    failure: Failure | None
    """Why the program has no exit code, if it was stopped or never started."""


@attrs.define(kw_only=True)
class RecordedCall:
    """A tool call, with its result once the call has ended."""

    step: int
    name: str
    """The name that the model used."""
    arguments: Mapping[str, Any]
    output: str = ""
    error: str | None = "unfinished"
    duration_ms: int = 0

    @property
    def succeeded(self) -> bool:
        return self.error is None

    @property
    def tool(self) -> str:
        """The canonical name of the tool, which assertions are compared with.

        A call to an unknown tool keeps its name. If the agent has no `write_file`, then a call to
        that is not a call to `write`.
        """
        return self.name if self.error == "unknown_tool" else canonical_tool_name(self.name)


@attrs.define(kw_only=True)
class AttemptRecord:
    """Everything that is observed during an attempt. It is filled in as the attempt runs."""

    step_texts: list[str] = attrs.Factory(list)
    """The text of each step. A program has one step, whose text is its standard output."""
    final: str = ""
    trace: list[Json] = attrs.Factory(list)
    model: str | None = None
    usage: Usage = attrs.Factory(Usage)
    has_uncounted_tokens: bool = False
    """Whether `usage` lacks a request, because the provider reported no tokens for it."""
    duration_ms: int = 0
    failure: Failure | None = None
    program: ProgramResult | None = None
    """The result of a subprocess case's program."""
    verifier: ProgramResult | None = None
    """The result of the case's `verify` program."""
    root: str = ""
    """The workspace's folder."""
    before: Snapshot = attrs.Factory(Snapshot)
    after: Snapshot = attrs.Factory(Snapshot)
    _calls: dict[tuple[str, str], RecordedCall] = attrs.field(factory=dict, init=False)
    """The calls by session id and call id."""

    @property
    def calls(self) -> list[RecordedCall]:
        """The tool calls in the order in which they started, including those of subagents."""
        return list(self._calls.values())

    @property
    def changed_files(self) -> list[str]:
        """The files that were added, removed or changed, including changes of the execute bit."""
        before, after = self.before, self.after
        content_changed = {path for path, _ in before.files.items() ^ after.files.items()}
        return sorted(content_changed.union(before.executable ^ after.executable))

    def add_program_result(self, result: ProgramResult) -> None:
        """Record the result of a subprocess case's program."""
        self.program = result
        self.failure = result.failure
        self.step_texts = [result.stdout]
        self.final = result.stdout
        self.trace.append({"kind": "command_end", "exit_code": result.exit_code})

    def add_event(self, event: events.Event) -> None:
        """Record an event of the agent's turn."""
        self.has_uncounted_tokens |= is_uncounted_reply(event)
        inner = _unwrap(event)
        from_subagent = inner is not event
        match inner:
            case (
                events.TextDelta()
                | events.ThinkingDelta()
                | events.ToolCallDelta()
                | events.ToolProgress()
            ):
                # These stay out of the trace, because a key split between two could not be masked.
                return
            case events.TurnStart() if not from_subagent:
                self.model = inner.model
            case events.StepEnd() if not from_subagent:
                self.step_texts.append(inner.text)
            case events.ToolStart():
                self._calls[inner.session_id, inner.call_id] = RecordedCall(
                    step=len(self.step_texts), name=inner.name, arguments=inner.arguments
                )
            case events.ToolEnd():
                if call := self._calls.get((inner.session_id, inner.call_id)):
                    call.output = inner.result.text
                    call.error = inner.result.error
                    call.duration_ms = inner.duration_ms
        self.trace.append(loads(event.to_json().encode()))


def is_uncounted_reply(event: events.Event) -> bool:
    """Return True if the event is about a reply for which the provider reported no tokens."""
    inner = _unwrap(event)
    return isinstance(inner, events.StepEnd | events.SideCall) and not inner.usage.total_tokens


def _unwrap(event: events.Event) -> events.Event:
    """Return the innermost event of a `SubagentEvent`, or any other event as it is."""
    while isinstance(event, events.SubagentEvent):
        event = event.event
    return event
