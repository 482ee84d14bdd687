"""The calls of a step that have no result yet, and what has been asked and decided of them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from qi_core._messages import RawCall, parse_arguments
from qi_core._session import entry_format
from qi_core._session.entry_format import qi_fields
from qi_core._session.tree import Tree
from qi_core._util.json import Json, as_object, as_objects, as_text
from qi_core.errors import AlreadyDecided, InvalidInput

_CLOSING = ("message", "branch_summary", entry_format.FACTS, entry_format.REPORT)


@attrs.frozen(kw_only=True)
class PendingCall:
    """A call that waits for `Session.decide`."""

    id: str
    name: str
    arguments: Mapping[str, Any]
    """As the tool will get them, after every hook and after validation."""
    reason: str = ""
    """Why a guard asks, if it said."""
    question: str | None = None
    """If there is one, the call wants an answer, where others want a yes or a no."""
    subagent: str | None = None
    """The id of the subagent that made the call, if one did."""


@attrs.define
class OpenStep:
    """A reply whose calls are not all done. The mappings are by the id of a call."""

    calls: Sequence[RawCall] = ()
    """Those with no result, in order."""
    begun: frozenset[str] = frozenset()
    """Those that may have run, and so never will again."""
    asked: Mapping[str, Json] = {}
    decisions: Mapping[str, Json] = {}
    delegated: Mapping[str, str] = {}
    """The subagent whose report is to be the call's result."""
    paused: bool = False
    """Whether it ever has."""
    stop: str | None = None
    """The reason of a guard that has ended the turn in this step."""

    @classmethod
    def at(cls, tree: Tree, current: str | None, session_id: str) -> "OpenStep":
        """Read the step at the end of a branch. If that is over, the result has no calls."""
        done, stop = set[str](), None
        for entry in tree.ancestors(current):
            data = entry._data
            if entry.type in _CLOSING or data.get("custom_type") == entry_format.THINKING:
                break
            if entry.type == "tool":
                done.add(as_text(qi_fields(data).get("call_id")))
                stop = stop_in([data]) if stop is None else stop
            elif made := as_objects(qi_fields(data).get("calls")):
                step = cls._of(made, done, tree.after(entry.id), session_id)
                step.stop = stop
                return step
        return cls()

    @classmethod
    def _of(
        cls, made: Sequence[Json], done: set[str], later: Sequence[Json], session_id: str
    ) -> "OpenStep":
        """`later` has the entries of every branch, so that moving back changes no outcome."""
        ids = {as_text(call.get("id")) for call in made}
        calls = [call for call in made if as_text(call.get("id")) not in done]
        pauses = [data for data in reversed(later) if data.get("type") == entry_format.PAUSED]
        held = (it for data in pauses for it in as_objects(data.get("calls")))
        asked = {id: it for it in held if (id := as_text(it.get("id"))) in ids}
        paused = bool(asked) or any(id in it.get("delegated", ()) for it in pauses for id in ids)
        # The start of a read-only call is recorded only once its step has paused.
        begun = {as_text(call.get("id")) for call in calls if call.get("read_only") and not paused}
        delegated = {}
        for data in later:
            if data.get("type") in (entry_format.TOOL_STARTED, "tool"):
                begun.add(as_text(data.get("call_id") or qi_fields(data).get("call_id")))
            elif (id := as_text(entry_format.link_in(data).get("call"))) in ids and id not in done:
                delegated[id] = as_text(entry_format.link_in(data).get("id"))
        raw = [
            RawCall(as_text(it.get("id")), as_text(it.get("name")), as_text(it.get("arguments")))
            for it in calls
        ]
        decisions = _decisions(later, session_id)
        return cls(raw, frozenset({*begun, *delegated}), asked, decisions, delegated, paused)

    def waits(self, id: str) -> bool:
        return id in self.asked and id not in self.decisions and id not in self.begun

    def held(self) -> list[RawCall]:
        """Return the calls that were asked about, and have still to start."""
        return [it for it in self.calls if it.id in self.asked and it.id not in self.begun]

    def to_run(self) -> list[RawCall]:
        """Return those of them that are allowed, or may yet be."""
        return [it for it in self.held() if not self.denies(it.id)]

    def denies(self, id: str) -> bool:
        return id in self.decisions and self.decisions[id].get("allow") is not True

    def pending(self) -> list[PendingCall]:
        return [_pending(it, self.asked[it.id]) for it in self.calls if self.waits(it.id)]


def stop_in(entries: Iterable[Json]) -> str | None:
    """Return the reason of the first guard that has ended a turn among these entries."""
    reasons = (qi_fields(it).get("stop") for it in entries if it.get("type") == "tool")
    return next((it for it in reasons if isinstance(it, str)), None)


def _decisions(entries: Sequence[Json], session_id: str) -> dict[str, Json]:
    """The first for each call. A fork has its source's too, and must not act on them again."""
    return {
        as_text(data.get("call_id")): data
        for data in reversed(entries)
        if data.get("type") == entry_format.DECISION and data.get("session") == session_id
    }


def _pending(call: RawCall, asked: Json) -> PendingCall:
    arguments: Json = {}
    with suppress(ValueError):  # someone has edited the entry, and the gate will refuse the call
        arguments = parse_arguments(as_text(asked.get("arguments")))
    question = asked.get("question")
    return PendingCall(
        id=call.id,
        name=call.name,
        arguments=arguments,
        reason=as_text(asked.get("reason")),
        question=None if question is None else as_text(question),
    )


def find_pending(
    tree: Tree, session_id: str, waiting: Sequence[PendingCall], id: str
) -> PendingCall:
    """Return a call that waits, or raise an error that says why it does not."""
    if not isinstance(id, str):
        raise InvalidInput(f"decide() got a {type(id).__name__}. Give it the call's id.")
    pending = {call.id: call for call in waiting}
    if id in pending:
        return pending[id]
    if decision := as_object(_decisions(tree.data, session_id).get(id)):
        outcome = "allowed" if decision.get("allow") is True else "denied"
        raise AlreadyDecided(f"Call {id} has been {outcome} already. The first decision stands.")
    choices = f"Use one of {', '.join(pending)}" if pending else "None is"
    raise InvalidInput(f"No call {id!r:.60} is waiting in session {session_id}. {choices}.")


def decision_on(
    call: PendingCall, session_id: str, allow: object, reason: object, answer: object
) -> Json:
    """Return the entry of a decision. Whatever is in doubt is an error, and never a yes."""
    if not all(text is None or isinstance(text, str) for text in (reason, answer)):
        raise InvalidInput("A reason or an answer is text. Give it as a string.")
    if call.question is not None and allow is not False:
        if not as_text(answer).strip():
            raise InvalidInput(f"Call {call.id} asks a question. Give an answer, or deny it.")
        allow = True if allow is None else allow
    if not isinstance(allow, bool):
        raise InvalidInput(f"Call {call.id} needs a yes or a no. Give allow=True or allow=False.")
    return entry_format.decision(call.id, session_id, allow, as_text(reason), as_text(answer))
