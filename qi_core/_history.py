"""From a branch of the log to the messages of a request.

The log says what happened; a provider accepts less. Whatever point a crash hit, and whoever
wrote the entries, the messages built here have no empty content, an object for every call's
arguments, and one result straight after every call. They also only grow: until a compaction,
each request starts with the one before it, so the provider's cache keeps hitting.
"""

import re
from collections.abc import Callable, Sequence

from qi_core._entries import FACTS, NARRATION, THINKING, TOOL_STARTED, ours
from qi_core._json import Json, as_object, as_objects, as_text
from qi_core._log import Log
from qi_core._messages import new_call_id, parse_arguments
from qi_core._tree import Entry

OUTCOME_UNKNOWN = (
    "This call was interrupted, outcome unknown: it may have run in part or in full. "
    "Check before you repeat it."
)
NOT_STARTED = "The turn was interrupted, and this call was not started."


class History:
    """The messages of one branch, for one model, built one entry at a time."""

    def __init__(self, model: str, *, tool_history: bool) -> None:
        self.model = model
        self._tool_history = tool_history
        self._clear()

    def _clear(self) -> None:
        self.facts: dict[str, str] = {}
        """The changing facts as the model last heard them."""
        self._last: str | None = None
        self._messages: list[Json] = []
        self._turn_start = 0
        self._used_ids: set[str] = set()
        self._reasoning: Json = {}
        self._narration = ""
        self._results: dict[str, Json] = {}

    async def messages(self, log: Log, notify: Callable[[str], None]) -> list[Json]:
        """Return the messages for the log's current branch, reading only entries that are new.

        The list is this object's own: copy it before changing it.
        """
        for entry in self._unread(log):
            data, intact = await log.whole(entry)
            if not intact:
                notify(f"The full text of entry {entry.id} is missing; the model gets its start.")
            self._add(entry.id, data)
            self._last = entry.id
        self._last = log.current
        return self._messages

    def _unread(self, log: Log) -> Sequence[Entry]:
        unread: list[Entry] = []
        for entry in log.tree.ancestors(log.current):
            if entry.id == self._last:
                return unread[::-1]
            if entry.type == "compaction":
                break
            unread.append(entry)
        self._clear()
        branch = log.tree.branch(log.current)
        compactions = [i for i, entry in enumerate(branch) if entry.type == "compaction"]
        if not compactions:
            return branch
        newest = branch[compactions[-1]]
        self._say(_summary("the conversation so far", newest.get("summary")))
        first_kept = newest.get("firstKeptEntryId")
        kept = (i for i, entry in enumerate(branch[: compactions[-1]]) if entry.id == first_kept)
        return branch[next(kept, compactions[-1]) :]

    def _add(self, id: str, data: Json) -> None:
        kind = data.get("type")
        if kind == "message":
            self._add_message(data)
        elif kind == "tool":
            self._add_result(id, data)
        elif kind == TOOL_STARTED:
            if result := self._results.get(as_text(data.get("call_id"))):
                result["content"] = OUTCOME_UNKNOWN
        elif kind == "custom" and "data" not in data:
            if data.get("custom_type") == THINKING:
                self._add_thinking(data)
            elif data.get("custom_type") == NARRATION:
                self._add_narration(data)
        elif kind == "branch_summary":
            self._say(_summary("another branch of this conversation", data.get("summary")))
        elif kind == FACTS:
            self._add_facts(as_object(data.get("facts")))

    def _say(self, text: str) -> None:
        self._reasoning, self._narration, self._results = {}, "", {}
        if text.strip():
            self._messages.append({"role": "user", "content": text})

    def _reply(self, message: Json) -> None:
        if not self._messages:
            self._messages.append({"role": "user", "content": "(The first message is lost.)"})
        self._messages.append({"role": "assistant", **message, **self._reasoning})
        self._reasoning, self._narration, self._results = {}, "", {}

    def _add_message(self, data: Json) -> None:
        role, text = data.get("role"), as_text(data.get("content"))
        if role == "assistant":
            if text.strip() and not ours(data).get("empty"):
                self._reply({"content": text})
            self._reasoning = {}
        elif role != "system":
            if not self._tool_history:
                self._forget_tools()
            self._say(text)

    def _forget_tools(self) -> None:
        self._messages[self._turn_start :] = [
            message
            for message in self._messages[self._turn_start :]
            if message["role"] != "tool" and "tool_calls" not in message
        ]
        self._turn_start = len(self._messages)

    def _add_facts(self, facts: Json) -> None:
        changed = {name: as_text(text) for name, text in facts.items()}
        self.facts.update(changed)
        blocks = (
            f'<context name="{name}">\n{text or "(no longer applies)"}\n</context>'
            for name, text in changed.items()
        )
        self._say("\n".join(blocks))

    def _add_thinking(self, data: Json) -> None:
        extra = ours(data)
        self._reasoning = {}
        if extra.get("model") == self.model:
            self._reasoning.update(as_object(extra.get("signed")))
            if field := as_text(extra.get("field")):
                self._reasoning[field] = as_text(data.get("content"))

    def _add_narration(self, data: Json) -> None:
        extra, text = ours(data), as_text(data.get("content"))
        if calls := as_objects(extra.get("calls")):
            self._open_step(text, calls, same_model=extra.get("model") == self.model)
        else:
            self._narration = text  # qi's: the calls are in the tool entries that follow

    def _open_step(self, text: str, calls: list[Json], *, same_model: bool) -> None:
        """Add calls, each with the result that stands if the log has no other."""
        wire_calls, results = [], {}
        for call in calls:
            id = as_text(call.get("id"))
            replay = as_object(call.get("replay")) if same_model else {}
            wire_id = as_text(replay.get("id")) or id
            while not wire_id or wire_id in self._used_ids:
                wire_id = new_call_id(id + wire_id)
            self._used_ids.add(wire_id)
            wire_calls.append(
                {**replay, "id": wire_id, "type": "function", "function": _function(call)}
            )
            content = OUTCOME_UNKNOWN if call.get("read_only") else NOT_STARTED
            results[id] = {"role": "tool", "tool_call_id": wire_id, "content": content}
        self._reply({"content": text if text.strip() else None, "tool_calls": wire_calls})
        self._messages += results.values()
        self._results = results

    def _add_result(self, entry_id: str, data: Json) -> None:
        id = as_text(ours(data).get("call_id"))
        if id not in self._results:
            # qi stores no calls, and ours can be lost to damage or a compaction.
            id = new_call_id(entry_id)
            call = {"id": id, "name": data.get("tool"), "arguments": data.get("args")}
            self._open_step(self._narration, [call], same_model=False)
        text = as_text(data.get("result"))
        self._results.pop(id)["content"] = text if text.strip() else "(no output)"


def _function(call: Json) -> Json:
    arguments = as_text(call.get("arguments"))
    try:
        valid = bool(parse_arguments(arguments))
    except ValueError:
        valid = False
    name = re.sub(r"[^A-Za-z0-9_-]", "_", as_text(call.get("name")))[:64]
    return {"name": name or "unnamed", "arguments": arguments if valid else "{}"}


def _summary(subject: str, text: object) -> str:
    return f"A summary of {subject}:\n<summary>\n{as_text(text)}\n</summary>"
