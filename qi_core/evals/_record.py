"""What happened in one attempt, before anything is judged or masked."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import attrs

from qi_core import Usage, events
from qi_core._util.json import Json, loads
from qi_core.evals._schema import own_name


@attrs.frozen(kw_only=True)
class Snapshot:
    """What is in a workspace."""

    files: Mapping[str, str | bytes] = attrs.Factory(dict)
    """By path, the text of each file, or else a digest."""
    executable: Set[str] = frozenset()
    folders: Set[str] = frozenset()


class Failure(NamedTuple):
    """Why an attempt did not come to its end."""

    kind: str
    message: str


@attrs.frozen(kw_only=True)
class Finished:
    """A command that has run."""

    exit_code: int | None
    stdout: str
    stderr: str
    failure: Failure | None
    """Why it was stopped, if it has no exit code."""


@attrs.define(kw_only=True)
class Call:
    step: int
    name: str
    arguments: Mapping[str, Any]
    output: str = ""
    error: str | None = "unfinished"
    duration_ms: int = 0

    @property
    def succeeded(self) -> bool:
        return self.error is None

    @property
    def tool(self) -> str:
        """A call to a `write_file` that is not there is no call to `write`."""
        return self.name if self.error == "unknown_tool" else own_name(self.name)


@attrs.define(kw_only=True)
class Record:
    said: list[str] = attrs.Factory(list)
    """The text of each step. A command has one: its standard output."""
    final: str = ""
    trace: list[Json] = attrs.Factory(list)
    model: str | None = None
    usage: Usage = attrs.Factory(Usage)
    uncounted: bool = False
    """Whether the provider left any request out of `usage`."""
    duration_ms: int = 0
    failure: Failure | None = None
    command: Finished | None = None
    verified: Finished | None = None
    root: str = ""
    before: Snapshot = attrs.Factory(Snapshot)
    after: Snapshot = attrs.Factory(Snapshot)
    _calls: dict[tuple[str, str], Call] = attrs.field(factory=dict, init=False)

    @property
    def calls(self) -> list[Call]:
        """In the order in which they started, with those of subagents."""
        return [*self._calls.values()]

    @property
    def changed(self) -> list[str]:
        """The files that were added, changed or removed."""
        before, after = self.before, self.after
        differing = {path for path, _ in before.files.items() ^ after.files.items()}
        return sorted(differing.union(before.executable ^ after.executable))

    def ran(self, command: Finished) -> None:
        """Take in the command of a subprocess case."""
        self.command, self.failure = command, command.failure
        self.said, self.final = [command.stdout], command.stdout
        self.trace.append({"kind": "command_end", "exit_code": command.exit_code})

    def note(self, event: events.Event) -> None:
        """Take in an event of the agent's turn."""
        self.uncounted |= is_uncounted(event)
        match inner := _unwrapped(event):
            case events.TextDelta() | events.ThinkingDelta() | events.ToolProgress():
                return  # a key that is cut in two could not be masked
            case events.TurnStart() if inner is event:
                self.model = inner.model
            case events.StepEnd() if inner is event:
                self.said.append(inner.text)
            case events.ToolStart():
                call = Call(step=len(self.said), name=inner.name, arguments=inner.arguments)
                self._calls[inner.session_id, inner.call_id] = call
            case events.ToolEnd() if ended := self._calls.get((inner.session_id, inner.call_id)):
                ended.output, ended.error = inner.result.text, inner.result.error
                ended.duration_ms = inner.duration_ms
        self.trace.append(loads(event.to_json().encode()))


def is_uncounted(event: events.Event) -> bool:
    """Whether it tells of a reply whose tokens the provider did not count."""
    inner = _unwrapped(event)
    return isinstance(inner, events.StepEnd | events.SideCall) and not inner.usage.total_tokens


def _unwrapped(event: events.Event) -> events.Event:
    while isinstance(event, events.SubagentEvent):
        event = event.event
    return event
