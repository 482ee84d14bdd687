"""From a branch of the log to the messages of a request.

The log says what happened; a provider accepts less. Whatever point a crash hit, and whoever
wrote the entries, the messages built here have no empty content, an object for every call's
arguments, and one result straight after every call. They also only grow: until a compaction,
each request starts with the one before it, so the provider's cache keeps hitting.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import attrs

from qi_core._conversation import blobs, reasoning
from qi_core._conversation.tokens import MESSAGE_TOKENS, estimate
from qi_core._messages import CUT_ENDINGS, new_call_id, parse_arguments, shorten
from qi_core._session import entry_format
from qi_core._session.entry_format import NARRATION, THINKING, qi_fields
from qi_core._session.log import Log
from qi_core._session.tree import Entry, starts_turn
from qi_core._util.json import Json, as_object, as_objects, as_text

OUTCOME_UNKNOWN = (
    "This call was interrupted, outcome unknown: it may have run in part or in full. "
    "Check before you repeat it."
)
NOT_STARTED = "The turn was interrupted, and this call was not started."

Kind = Literal["prompt", "facts", "summary", "reply", "result", "images"]

_CUT = tuple(CUT_ENDINGS)
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_REFUSED_IMAGE = "[The provider refused this image, so it is left out.]"
_MOST_SCALE = 2
_SETTLING_TOKENS = 2000
"""In a request smaller than this, a provider's count says more of its template than of the text."""


@attrs.define
class Item:
    """One message, with what compaction needs to know of it."""

    kind: Kind
    message: Json
    text: str
    """What was said, or the whole of a result. For images, the id of their result's entry."""
    tokens: int
    """The estimate for the message."""
    entry: str | None = None
    """The id of the entry that it starts at. With none, the history cannot be cut before it."""
    shown: int | None = None
    """How many characters of a result are still shown, once it is offloaded or cleared."""


class History:
    """The messages of one branch, for one model, built one entry at a time."""

    def __init__(self, model: str, *, tool_history: bool, vision: bool = False) -> None:
        self.model = model
        self._vision = vision
        self._tool_history = tool_history
        self._clear()

    def _clear(self) -> None:
        self.items: list[Item] = []
        self.messages: list[Json] = []
        """Those of the items. The list is this object's own: copy it before changing it."""
        self.tokens = 0
        """The estimate for all of them."""
        self.facts: dict[str, str] = {}
        """The changing facts as the model last heard them."""
        self.prefix: Json = {}
        """The digests of what came before the messages, when a step last recorded them."""
        self.failures = 0
        """How many automatic summaries in a row have failed to make room."""
        self.pruning: str | None = None
        """The type of the entry that has just offloaded or cleared, if nothing has come after."""
        self.accepted = 0
        """The estimate for the last request that the model answered."""
        self.open_prompt: Item | None = None
        """What the user asked for, until a turn has answered it. A summary never replaces it."""
        self.prompt_entry: str | None = None
        self.unanswered: list[str] = []
        """The user's messages of this turn that the model has not replied to."""
        self.failed_calls: set[str] = set()
        """The ids of the calls whose results are errors."""
        self.sent_after: dict[bytes, str] = {}
        """The digest of the request that each signed reply answered, for `without_stale`."""
        self._prompt: Item | None = None
        self._last: str | None = None
        self._turn_start = 0
        self._used_ids: set[str] = set()
        self._counted: tuple[Item, int, int] | None = None
        """The last reply whose request the provider counted, that count, and our estimate."""
        self._shrunk = self._unsent_prompt = False
        self._end_step()

    def _end_step(self) -> None:
        self._step_entry: str | None = None
        self._reasoning: Json = {}
        self._reasoning_tokens = 0
        self._tagged_reasoning = ""
        self._narration = ""
        self._results: dict[str, Item] = {}

    def size(self, fixed: int) -> int:
        """Return the size of a request that has an estimated `fixed` tokens before the messages.

        It is the provider's last count, plus an estimate of what is new. Where the provider
        counts more than we estimate, estimates are scaled up to match.
        """
        if self._counted is None:
            return fixed + self.tokens
        reply, count, then = self._counted
        new = 0
        for item in reversed(self.items):
            new += item.tokens
            if item is reply:
                break
        old = fixed + self.tokens - new
        scale = min(max((count + _SETTLING_TOKENS) / (then + _SETTLING_TOKENS), 1), _MOST_SCALE)
        if self._shrunk or old < then:
            return round(old * min(count / then, _MOST_SCALE) + new * scale)
        return count + round((old - then + new) * scale)

    async def read(self, log: Log, notify: Callable[[str], None]) -> None:
        """Follow the log's current branch, reading only the entries that are new."""
        current = log.current
        await self.extend(log, await self._unread(log), notify)
        self._last = current

    async def extend(
        self, log: Log, entries: Iterable[Entry], notify: Callable[[str], None]
    ) -> None:
        for entry in entries:
            data, intact = entry._data, True
            if "whole" in qi_fields(data):
                data, intact = await log.whole(entry)
            if not intact:
                notify(f"The full text of entry {entry.id} is missing; the model gets its start.")
            if data.get("type") == "tool" and "images" in qi_fields(data):
                await self._add_pictured(log, entry.id, data)
            elif "attachments" in qi_fields(data):
                self._add_message(entry.id, data, await blobs.attached(log, data, self._vision))
            else:
                self._add(entry.id, data)
            self._last = entry.id

    async def _add_pictured(self, log: Log, id: str, data: Json) -> None:
        """A tool's message takes only text, so its images follow the step's results."""
        blocks, note = await blobs.images(log, as_objects(qi_fields(data)["images"]), self._vision)
        text = "\n".join(filter(None, [as_text(data.get("result")), note])) or "(images follow)"
        self._add_result(id, {**data, "result": text})
        if blocks:
            label = {"type": "text", "text": f"Images in the result of {data.get('tool')}:"}
            message = {"role": "user", "content": [label, *blocks]}
            self._push(Item("images", message, id, len(blocks) * blobs.IMAGE_TOKENS))

    async def _unread(self, log: Log) -> Sequence[Entry]:
        unread: list[Entry] = []
        for entry in log.tree.ancestors(log.current):
            if entry.id == self._last:
                return unread[::-1]
            unread.append(entry)
            if entry.type == "compaction":
                self._clear()
                return [*await self._open_compaction(log, entry), *unread[::-1]]
        self._clear()
        return unread[::-1]

    async def _open_compaction(self, log: Log, compaction: Entry) -> list[Entry]:
        """Say what stands for the older entries, and return those that were kept."""
        data = compaction._data
        subject = "the conversation so far"
        self._add_facts(as_object(qi_fields(data).get("facts")))
        # Before the summary, or it would read as a new request, and the work be done again.
        if prompt := log.tree.get(qi_fields(data).get("prompt")):
            attached = await blobs.attached(log, prompt._data, self._vision)
            self._ask(prompt.id, prompt._data, None, attached)
            subject += ", with what is already done of the request above"
        self._say("summary", as_text(data.get("summary")), None, subject)
        kept: list[Entry] = []
        if (first := log.tree.get(data.get("firstKeptEntryId"))) and first.id != compaction.id:
            for entry in log.tree.ancestors(compaction.parent_id):
                if entry.type != entry_format.FACTS:  # the compaction has the latest of each
                    kept.append(entry)
                if entry.id == first.id:
                    return kept[::-1]
        return []

    def _add(self, id: str, data: Json) -> None:
        match data.get("type"):
            case "tool":
                self._add_result(id, data)
            case "custom" if "data" not in data:
                self._add_custom(id, data)
            case "message":
                self._add_message(id, data)
            case entry_format.TOOL_STARTED | entry_format.PAUSED:
                self._add_progress(data)
            case entry_format.FACTS:
                self._add_facts(as_object(data.get("facts")))
            case entry_format.REFUSED if data.get("model") == self.model:
                self.leave_out(as_text(data.get("part")))
            case entry_format.RESUMED:
                self._unsent_prompt = False
            case "branch_summary":
                subject = "another branch of this conversation"
                self._say("summary", as_text(data.get("summary")), id, subject)
            case entry_format.OFFLOAD | entry_format.CLEAR:
                self._prune(as_object(data.get("results")), as_text(data.get("tool")))
                self.pruning = data["type"]
            case "compaction":
                self._shrunk, self.failures, self.pruning = True, 0, None
            case entry_format.COMPACTION_FAILED:
                self.failures, self.pruning = _whole(data.get("count")), None

    def _push(self, item: Item, *, before_last: bool = False) -> None:
        place = len(self.items) - before_last
        self.items.insert(place, item)
        self.messages.insert(place, item.message)
        self.tokens += item.tokens
        self._unsent_prompt, self.pruning = before_last, None

    def _replace(self, items: list[Item]) -> None:
        self.items, self.messages = items, [item.message for item in items]
        self.tokens = sum(item.tokens for item in items)
        self._shrunk = True

    def _say(self, kind: Kind, text: str, entry: str | None, summary_of: str = "") -> None:
        self._end_step()
        content = (
            f"A summary of {summary_of}:\n<summary>\n{text}\n</summary>" if summary_of else text
        )
        if content.strip():
            message, tokens = {"role": "user", "content": content}, estimate(content)
            # A model answers what it read last, so facts go before a prompt that is still unsent.
            early = kind == "facts" and self._unsent_prompt
            self._push(Item(kind, message, text, tokens + MESSAGE_TOKENS, entry), before_last=early)
            self._unsent_prompt = early or (kind == "prompt" and entry is not None)

    def _reply(self, id: str, text: str, message: Json, tokens: int, extra: Json) -> None:
        start = self._step_entry or id
        message = {"role": "assistant", **message, **self._reasoning}
        if self._tagged_reasoning:
            message["content"] = self._tagged_reasoning + text
        if (digest := extra.get("request")) and reasoning.is_signed(message):
            self.sent_after[reasoning.signature_key(message)] = digest
        tokens += estimate(text) + self._reasoning_tokens + MESSAGE_TOKENS
        if not self.items:
            self._say("prompt", "(The first message is lost.)", None)
        self._push(item := Item("reply", message, text, tokens, start))
        self.unanswered = []
        self._end_step()
        count, then = as_object(extra.get("usage")).get("prompt_tokens"), extra.get("estimate")
        if extra.get("model") == self.model and _whole(then) > 0:
            self.accepted = _whole(then)
            if _whole(count) > 0:
                self._counted, self._shrunk = (item, _whole(count), self.accepted), False
        self.prefix = as_object(extra.get("prefix")) or self.prefix

    def _add_message(self, id: str, data: Json, attached: blobs.Attached | None = None) -> None:
        role, text = data.get("role"), as_text(data.get("content"))
        if role == "assistant":
            if text.strip() and not qi_fields(data).get("empty"):
                self._reply(id, text, {"content": text}, 0, qi_fields(data))
            self._end_step()
            if not (
                qi_fields(data).get("interrupted") or qi_fields(data).get("finish_reason") in _CUT
            ):
                self.open_prompt = None
        elif role != "system":
            if not self._tool_history and starts_turn(data):
                self._forget_tools()
            self._ask(id, data, id, attached)
            if not data.get("injected_by"):
                self.unanswered = [text] if starts_turn(data) else [*self.unanswered, text]

    def _ask(self, id: str, data: Json, start: str | None, attached: blobs.Attached | None) -> None:
        text = as_text(data.get("content"))
        self._say("prompt", text, start)
        if text.strip():
            if attached:
                self._attach(self.items[-1], attached)
            if starts_turn(data):
                self._prompt, self.prompt_entry = self.items[-1], id
            self.open_prompt = self._prompt

    def _attach(self, prompt: Item, attached: blobs.Attached) -> None:
        """Extend a prompt in place, which is safe since no request has held it yet."""
        text = "\n\n".join(filter(None, [prompt.text, attached.text]))
        blocks = [{"type": "text", "text": text}, *attached.images]
        tokens = estimate(attached.text) + len(attached.images) * blobs.IMAGE_TOKENS
        prompt.message["content"] = blocks if attached.images else text
        prompt.text, prompt.tokens = text, prompt.tokens + tokens
        self.tokens += tokens

    def _forget_tools(self) -> None:
        earlier, turn = self.items[: self._turn_start], self.items[self._turn_start :]
        said = [it for it in turn if it.kind not in ("result", "images")]
        said = [it for it in said if "tool_calls" not in it.message]
        if len(said) < len(turn):
            self._replace(earlier + said)
            if self._counted and "tool_calls" in self._counted[0].message:
                self._counted = None
        self._turn_start = len(self.items)

    def _add_facts(self, facts: Json) -> None:
        changed = {name: as_text(text) for name, text in facts.items()}
        self.facts.update(changed)
        blocks = (
            f'<context name="{name}">\n{text or "(no longer applies)"}\n</context>'
            for name, text in changed.items()
        )
        self._say("facts", "\n".join(blocks), None)

    def _add_custom(self, id: str, data: Json) -> None:
        kind, extra, text = data.get("custom_type"), qi_fields(data), as_text(data.get("content"))
        if kind == THINKING:
            self._step_entry, self._reasoning, self._reasoning_tokens = id, {}, 0
            self._tagged_reasoning = ""
            if extra.get("model") == self.model:
                self._reasoning.update(as_object(extra.get("signed")))
                if isinstance(tags := extra.get("tags"), list):
                    self._tagged_reasoning = text.join(map(as_text, tags))
                elif field := as_text(extra.get("field")):
                    self._reasoning[field] = text
                self._reasoning_tokens = estimate(text)
        elif kind == NARRATION:
            if calls := as_objects(extra.get("calls")):
                self._open_step(id, text, calls, extra)
            else:  # qi's: the calls are in the tool entries that follow
                self._step_entry, self._narration = self._step_entry or id, text

    def _open_step(self, entry: str, text: str, calls: list[Json], extra: Json) -> None:
        """Add calls, each with the result that stands if the log has no other."""
        wire_calls, results, tokens = [], {}, 0
        for call in calls:
            id, function = as_text(call.get("id")), _function(call)
            replay = as_object(call.get("replay")) if extra.get("model") == self.model else {}
            wire_id = as_text(replay.get("id")) or id
            while not wire_id or wire_id in self._used_ids:
                wire_id = new_call_id(id + wire_id)
            self._used_ids.add(wire_id)
            wire_calls.append({**replay, "id": wire_id, "type": "function", "function": function})
            tokens += estimate(function["name"] + function["arguments"]) + 4 * MESSAGE_TOKENS
            content = OUTCOME_UNKNOWN if call.get("read_only") else NOT_STARTED
            message = {"role": "tool", "tool_call_id": wire_id, "content": content}
            results[id] = Item("result", message, content, len(content) // 3)
        said = {"content": text if text.strip() else None, "tool_calls": wire_calls}
        self._reply(entry, text, said, tokens, extra)
        for result in results.values():
            self._push(result)
        self._results = results

    def _add_progress(self, data: Json) -> None:
        """Correct what is said of calls that have no result. At a pause, none has started."""
        for id, result in self._results.items():
            if data["type"] == entry_format.PAUSED:
                self._fill(result, NOT_STARTED)
            elif id == data.get("call_id"):
                self._fill(result, OUTCOME_UNKNOWN)

    def _add_result(self, entry: str, data: Json) -> None:
        id = as_text(qi_fields(data).get("call_id"))
        if id not in self._results:
            # qi stores no calls, and ours can be lost to damage or a compaction.
            id = new_call_id(entry)
            call = {"id": id, "name": data.get("tool"), "arguments": data.get("args")}
            self._open_step(entry, self._narration, [call], {})
        text, result = as_text(data.get("result")), self._results.pop(id)
        result.entry = entry
        if data.get("status") == "error":
            self.failed_calls.add(result.message["tool_call_id"])
        self._fill(result, text if text.strip() else "(no output)")

    def _fill(self, result: Item, text: str) -> None:
        """Set a result in place, which is safe since no request has held it yet."""
        tokens = estimate(text) + MESSAGE_TOKENS
        self.tokens += tokens - result.tokens
        result.message["content"], result.text, result.tokens = text, text, tokens

    def holding(self, part: str) -> list[Item]:
        """Return the items that have `reasoning` or `images`.

        `new_images` are those since the last reply, and `old_images` the others.
        """
        if part == "reasoning":
            return [item for item in self.items if _unsigned(item.message) != item.message]
        replies = [place for place, item in enumerate(self.items) if item.kind == "reply"] or [0]
        by_age = {"old_images": self.items[: replies[-1]], "new_images": self.items[replies[-1] :]}
        items = by_age.get(part, self.items)
        return [item for item in items if any(map(_is_image, as_objects(item.message["content"])))]

    def forget(self) -> None:
        """Undo a `leave_out` that the log does not record. The next `read` starts afresh."""
        self._clear()

    def leave_out(self, part: str) -> None:
        for item in self.holding(part):
            if part == "reasoning":
                item.message = _unsigned(item.message)
            else:
                blocks = item.message["content"]
                # As plain text, since a server with no images may take no list of blocks either.
                texts = [
                    (_REFUSED_IMAGE if _is_image(block) else block["text"]) for block in blocks
                ]
                item.message = {**item.message, "content": "\n".join(texts)}
                item.tokens = estimate(item.message["content"]) + MESSAGE_TOKENS
        self._replace(self.items)

    def _prune(self, shown: Json, tool: str) -> None:
        for item in self.items:
            if item.kind == "result" and item.entry in shown:
                item.shown = _whole(shown[item.entry])
                content = stand_in(item, item.shown, tool)
                item.message = {**item.message, "content": content}
                item.tokens = estimate(content) + MESSAGE_TOKENS
        self._replace([it for it in self.items if it.kind != "images" or shown.get(it.text) != 0])


def stand_in(result: Item, shown: int, tool: str | None) -> str:
    """Return what the model gets in place of a result, with `shown` characters of it."""
    way_back = f'; {tool}(id="{result.entry}") has it' if tool else ""
    note = f"[{'Shortened' if shown else 'Cleared'} result of {len(result.text):,} characters"
    return f"{note}{way_back}]" + (f"\n{shorten(result.text, shown)}" if shown else "")


def _unsigned(message: Json) -> Json:
    return reasoning.without_reasoning(message, signed_calls=False)


def _is_image(block: Json) -> bool:
    return block.get("type") == "image_url"


def _whole(value: object) -> int:
    return value if type(value) is int else 0


def _function(call: Json) -> Json:
    arguments = as_text(call.get("arguments"))
    try:
        valid = bool(parse_arguments(arguments))
    except ValueError:
        valid = False
    name = _UNSAFE.sub("_", as_text(call.get("name")))[:64]
    return {"name": name or "unnamed", "arguments": arguments if valid else "{}"}
