"""From a branch of the log to the messages of a request, and an estimate of their size.

The log says what happened; a provider accepts less. Whatever point a crash hit, and whoever
wrote the entries, the messages built here have no empty content, an object for every call's
arguments, and one result straight after every call. They also only grow: until a compaction,
each request starts with the one before it, so the provider's cache keeps hitting.
"""

import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import attrs

from qi_core._conversation import reasoning
from qi_core._conversation.attachments import BLOCK_TYPES, Content, FileLoader
from qi_core._messages import new_call_id, parse_arguments
from qi_core._session import views
from qi_core._session.log import Log
from qi_core._session.tree import Entry
from qi_core._session.views import EntryView, StoredCall
from qi_core._util.text_and_json import Json, as_text, shorten

OUTCOME_UNKNOWN = (
    "This call was interrupted, outcome unknown: it may have run in part or in full. "
    "Check before you repeat it."
)
STILL_OUT = (
    "This call is still out, and has no result yet. Do not repeat it or guess its result. "
    "The result will come in a later message."
)
_EDITED = "[The user replaced your arguments. The call above shows the user's.]"
_NOT_STARTED = "The turn was interrupted, and this call was not started."
_REFUSED_FILES = {
    "image_url": "[The provider refused this image, so it is left out.]",
    "file": "[The provider refused this PDF, so it is left out.]",
}

_ItemKind = Literal["prompt", "facts", "summary", "reply", "result", "images"]

_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_MESSAGE_TOKENS = 5
"""What a chat template puts around each message and each call."""
_MAX_SCALE = 2
"""The most by which a provider's count may scale our estimates up."""
_SETTLING_TOKENS = 2000
"""In a request smaller than this, a provider's count says more of its template than of the text."""

_COMMON_BYTES = (string.ascii_lowercase + " ").encode()
_DENSE_BYTES = (string.ascii_uppercase + string.digits).encode()
_TWO_BYTE_STARTS = bytes(range(0xC2, 0xE0))


def estimate_tokens(text: str) -> int:
    """Estimate a text's tokens with no tokenizer. The estimate errs on the high side.

    Lower-case words pack four bytes into a token, punctuation about two, and numbers and hashes
    little more than one. A Chinese character is 1.4 tokens, and a Cyrillic one 0.6.
    """
    data = text.encode("utf-8", "replace")
    uncommon = data.translate(None, _COMMON_BYTES)
    hundredths = len(data) * 25 + len(uncommon) * 22 + _count_bytes(_DENSE_BYTES, uncommon) * 40
    if len(data) > len(text):
        hundredths -= _count_bytes(_TWO_BYTE_STARTS, uncommon) * 34
    return (hundredths + 99) // 100


def _count_bytes(wanted: bytes, data: bytes) -> int:
    return len(data) - len(data.translate(None, wanted))


_OUTCOME_UNKNOWN_TOKENS = estimate_tokens(OUTCOME_UNKNOWN)


@attrs.define
class Item:
    """One message of the history, with what compaction needs to know about it."""

    kind: _ItemKind
    message: Json
    text: str
    """What was said, or the whole of a result. For its files, the id of their result's entry."""
    tokens: int
    """The estimate for the message."""
    entry_id: str | None = None
    """The entry at which the message starts. If None, the history cannot be cut just before it."""
    shown_chars: int | None = None
    """How many characters of a result are still shown, once it is offloaded or cleared."""
    files: Content | None = None
    """The message's images and PDFs."""


class _Count(NamedTuple):
    """The size of one request, by the provider's count and by our estimate."""

    reply: Item
    counted: int
    estimated: int


class History:
    """The messages of one branch, for one model, built one entry at a time."""

    def __init__(
        self, model: str, *, tool_history: bool, vision: bool = False, pdf: bool = False
    ) -> None:
        self.model = model
        self._loader = FileLoader(vision=vision, pdf=pdf)
        self._tool_history = tool_history
        self.reset()

    def reset(self) -> None:
        """Forget everything, so that the next `read` starts afresh."""
        self.items: list[Item] = []
        self.messages: list[Json] = []
        """The items' messages. This object owns the list, so copy it before changing it."""
        self.tokens = 0
        """The estimate for all the messages."""
        self.facts: dict[str, str] = {}
        """The changing facts, as the model was last told them."""
        self.prefix: Mapping[str, str] = {}
        """The digests of the system prompt and the tools, as a step last recorded them."""
        self.failed_summaries = 0
        """How many automatic summaries in a row have failed to make room."""
        self.last_pruning: Literal["offload", "clear"] | None = None
        """The way in which results were just pruned, if nothing has been added since."""
        self.accepted_tokens = 0
        """The estimate for the last request that the model answered."""
        self.open_prompt: Item | None = None
        """The user's request, until a turn has answered it. A summary never replaces it."""
        self.prompt_entry_id: str | None = None
        self.unanswered: list[str] = []
        """The user's messages of this turn to which the model has not replied."""
        self.failed_calls: set[str] = set()
        """The ids of the calls whose results are errors."""
        self.request_digests: dict[bytes, str] = {}
        """The digest of the request that each signed reply answered, for `without_stale`."""
        self._prompt: Item | None = None
        self._last_read: str | None = None
        self._turn_start = 0
        self._used_call_ids: set[str] = set()
        self._last_count: _Count | None = None
        self._has_shrunk = False
        self._has_unsent_prompt = False
        self._end_step()

    def _end_step(self) -> None:
        self._step_entry_id: str | None = None
        self._reasoning: Json = {}
        self._reasoning_tokens = 0
        self._tagged_reasoning = ""
        self._narration = ""
        self._open_results: dict[str, Item] = {}

    def size(self, fixed_tokens: int) -> int:
        """Return the size of a request, given the estimate for its system prompt and tools.

        The size is the provider's last count, plus an estimate of what is new. Where the provider
        counts more than we estimate, estimates are scaled up to match.
        """
        if self._last_count is None:
            return fixed_tokens + self.tokens
        reply, counted, estimated = self._last_count
        new = 0
        for item in reversed(self.items):
            new += item.tokens
            if item is reply:
                break
        old = fixed_tokens + self.tokens - new
        ratio = (counted + _SETTLING_TOKENS) / (estimated + _SETTLING_TOKENS)
        scale = min(max(ratio, 1), _MAX_SCALE)
        if self._has_shrunk or old < estimated:
            return round(old * min(counted / estimated, _MAX_SCALE) + new * scale)
        return counted + round((old - estimated + new) * scale)

    # Reading entries

    async def read(self, log: Log, notify: Callable[[str], None]) -> None:
        """Follow the log's current branch, reading only the entries that are new."""
        current = log.current
        if current is None or current != self._last_read:
            await self.extend(log, await self._unread_entries(log), notify)
            self._last_read = current
        if self._loader.has_withheld_pdf:
            self._loader.has_withheld_pdf = False
            notify(
                f"{self.model} cannot read PDFs, as far as is known, and gets a note instead. They "
                'are kept for a model that can. If this one can, add "pdf" to its "input" in '
                "models.json, or pass pdf=True."
            )

    async def extend(
        self, log: Log, entries: Iterable[Entry], notify: Callable[[str], None]
    ) -> None:
        """Add the messages for some entries, with whatever those keep in blobs."""
        for entry in entries:
            id, view = entry.id, entry.view
            if view.capped_fields:
                view, is_intact = await log.uncapped(entry)
                if not is_intact:
                    notify(f"The full text of entry {id} is missing; the model gets its start.")
            if isinstance(view, views.ToolOutcome):
                if view.images:
                    files = await self._loader.load_result(log, view.images)
                    self._add_files(id, view, files)
                else:
                    self._add_result(id, view, view.text)
            elif isinstance(view, views.ModelReply):
                self._add_model_reply(id, view)
            elif isinstance(view, views.MessageEntry):
                self._add_user_message(id, view, await self._attachments(log, view))
            else:
                self._add_other(id, view)
            self._last_read = id

    async def _attachments(self, log: Log, message: views.MessageEntry) -> Content | None:
        attachments = message.attachments
        return await self._loader.load_attachments(log, attachments) if attachments else None

    async def _unread_entries(self, log: Log) -> Sequence[Entry]:
        """Return the entries to add. After a move or a compaction, this starts the history over."""
        unread: list[Entry] = []
        for entry in log.tree.ancestors(log.current):
            if entry.id == self._last_read:
                return unread[::-1]
            unread.append(entry)
            if isinstance(view := entry.view, views.CompactionSummary):
                self.reset()
                await self._start_from_summary(log, view)
                return [*_kept_entries(log, entry, view), *unread[::-1]]
        self.reset()
        return unread[::-1]

    async def _start_from_summary(self, log: Log, compaction: views.CompactionSummary) -> None:
        """Add the messages that stand for the entries before a compaction."""
        subject = "the conversation so far"
        self._add_facts(compaction.facts)
        # The prompt goes first. After the summary it would read as a request to do the work again.
        prompt = log.tree.get(compaction._prompt_id)
        if prompt and isinstance(message := prompt.view, views.MessageEntry):
            self._add_prompt(prompt.id, message, None, await self._attachments(log, message))
            subject += ", with what is already done of the request above"
        self._add_summary(compaction.text, None, subject)

    def _add_other(self, id: str, view: EntryView) -> None:
        """Add an entry that is no message, reply or result. The model never sees most of those."""
        match view:
            case views.ToolStarted():
                if result := self._open_results.get(view.call_id):
                    self._set_result(result, OUTCOME_UNKNOWN, _OUTCOME_UNKNOWN_TOKENS)
            case views.Pause():
                self._add_pause(view)
            case views.Thinking():
                self._add_thinking(id, view)
            case views.Facts():
                self._add_facts(view.facts)
            case views.ProviderRefusal() if view.model == self.model:
                self.leave_out(view.part)
            case views.Resumption():
                self._has_unsent_prompt = False
            case views.BranchSummary():
                self._add_summary(view.text, id, "another branch of this conversation")
            case _:
                self._add_compaction_step(view)

    def _add_pause(self, pause: views.Pause) -> None:
        """At a pause, no open call has started, except those that are handed out."""
        handed_out = {request.call_id for request in pause._external}
        for call_id, result in self._open_results.items():
            text = STILL_OUT if call_id in handed_out or result.text == STILL_OUT else _NOT_STARTED
            self._set_result(result, text, estimate_tokens(text))

    def _add_compaction_step(self, view: EntryView) -> None:
        match view:
            case views.Pruning():
                self._prune(view._shown_chars, view._recall_tool)
                self.last_pruning = "clear" if view.clears else "offload"
            case views.CompactionSummary():
                self._has_shrunk = True
                self.failed_summaries, self.last_pruning = 0, None
            case views.CompactionFailure():
                self.failed_summaries, self.last_pruning = view.count, None

    def _push(self, item: Item, *, before_last: bool = False) -> None:
        position = len(self.items) - 1 if before_last else len(self.items)
        self.items.insert(position, item)
        self.messages.insert(position, item.message)
        self.tokens += item.tokens
        self._has_unsent_prompt = before_last
        self.last_pruning = None

    def _replace_items(self, items: list[Item]) -> None:
        self.items = items
        self.messages = [item.message for item in items]
        self.tokens = sum(item.tokens for item in items)
        self._has_shrunk = True

    # Messages in the user's role

    def _add_user_message(
        self, id: str, message: views.MessageEntry, files: Content | None
    ) -> None:
        if message.role == "system":
            return
        if message.starts_turn and not self._tool_history:
            self._drop_tool_calls()
        self._add_prompt(id, message, id, files)
        if message.starts_turn:
            self.unanswered = [message.text]
        elif not message.injected_by:
            self.unanswered = [*self.unanswered, message.text]

    def _add_prompt(
        self, id: str, message: views.MessageEntry, start_id: str | None, files: Content | None
    ) -> None:
        self._end_step()
        text = message.text
        if not (text.strip() or (files and files.text)):
            return
        if message.participant:  # only one protocol has a field for the name
            text = f"{message.participant}: {text}"
        item = _user_item("prompt", text, start_id)
        if files:
            item.text = "\n\n".join(filter(None, [text, files.text]))
            blocks = [{"type": "text", "text": item.text}, *files.blocks]
            item.message["content"] = blocks if files.blocks else item.text
            item.tokens += estimate_tokens(files.text) + files.block_tokens
            item.files = files
        self._push(item)
        self._has_unsent_prompt = start_id is not None
        if message.starts_turn:
            self._prompt, self.prompt_entry_id = item, id
        self.open_prompt = self._prompt

    def _add_summary(self, text: str, entry_id: str | None, subject: str) -> None:
        self._end_step()
        content = f"A summary of {subject}:\n<summary>\n{text}\n</summary>"
        item = _user_item("summary", content, entry_id)
        item.text = text
        self._push(item)

    def _add_facts(self, changed: Mapping[str, str]) -> None:
        self._end_step()
        self.facts.update(changed)
        blocks = [
            f'<context name="{name}">\n{text or "(no longer applies)"}\n</context>'
            for name, text in changed.items()
        ]
        if blocks:
            # A model answers what it read last, so facts go before a prompt that is still unsent.
            item = _user_item("facts", "\n".join(blocks), None)
            self._push(item, before_last=self._has_unsent_prompt)

    def _drop_tool_calls(self) -> None:
        """Drop the last turn's calls and results, for a runtime with no tool history."""
        earlier, turn = self.items[: self._turn_start], self.items[self._turn_start :]
        kept = [
            item
            for item in turn
            if item.kind not in ("result", "images") and "tool_calls" not in item.message
        ]
        if len(kept) < len(turn):
            self._replace_items(earlier + kept)
            if self._last_count and "tool_calls" in self._last_count.reply.message:
                self._last_count = None
        self._turn_start = len(self.items)

    # The model's replies

    def _add_thinking(self, id: str, thinking: views.Thinking) -> None:
        """Keep reasoning for the reply that follows. Only the model that wrote it gets it back."""
        self._step_entry_id = id
        self._reasoning, self._reasoning_tokens, self._tagged_reasoning = {}, 0, ""
        if thinking.model != self.model:
            return
        text = thinking.text
        self._reasoning.update(thinking._signed)
        if (tags := thinking._tags) is not None:
            self._tagged_reasoning = text.join(tags)
        elif thinking._reply_field:
            self._reasoning[thinking._reply_field] = text
        self._reasoning_tokens = estimate_tokens(text)

    def _add_model_reply(self, id: str, reply: views.ModelReply) -> None:
        text = reply.text
        if isinstance(reply, views.ModelAnswer):
            if text.strip():
                self._push_reply(id, text, {"content": text}, 0, reply)
            self._end_step()
            if not (reply.interrupted or reply.is_cut_off):
                self.open_prompt = None
        elif calls := reply.calls:
            self._add_calls(id, text, calls, reply)
        else:  # qi-coding-agent wrote this, and the calls are in the tool entries that follow
            self._step_entry_id = self._step_entry_id or id
            self._narration = text

    def _push_reply(
        self, id: str, text: str, message: Json, call_tokens: int, reply: views.ModelReply | None
    ) -> None:
        start_id = self._step_entry_id or id
        message = {"role": "assistant", **message, **self._reasoning}
        if self._tagged_reasoning:
            message["content"] = self._tagged_reasoning + text
        tokens = call_tokens + estimate_tokens(text) + self._reasoning_tokens + _MESSAGE_TOKENS
        if not self.items:
            self._push(_user_item("prompt", "(The conversation starts here.)", None))
        item = Item("reply", message, text, tokens, start_id)
        self._push(item)
        self.unanswered = []
        self._end_step()
        if reply:
            self._note_request(item, reply)

    def _note_request(self, item: Item, reply: views.ModelReply) -> None:
        """Keep what a reply's entry records about the request that it answered."""
        if (digest := reply._request_digest) and reasoning.is_signed(item.message):
            self.request_digests[reasoning.signature_key(item.message)] = digest
        if (estimated := reply._estimated_tokens) > 0 and reply.model == self.model:
            self.accepted_tokens = estimated
            counted = (reply.tokens or {}).get("prompt_tokens")
            if type(counted) is int and counted > 0:
                self._last_count = _Count(item, counted, estimated)
                self._has_shrunk = False
        self.prefix = reply.prefix or self.prefix

    def _add_calls(
        self, entry_id: str, text: str, calls: Sequence[StoredCall], reply: views.ModelReply | None
    ) -> None:
        """Add a reply's calls, each with the result that stands if the log has no other."""
        is_own_model = reply is not None and reply.model == self.model
        wire_calls, results, tokens = [], {}, 0
        for call in calls:
            id, function = call.id, _wire_function(call)
            replay = call._replay if is_own_model else {}
            wire_id = (call._provider_id if replay else "") or id
            while not wire_id or wire_id in self._used_call_ids:
                wire_id = new_call_id(id + wire_id)
            self._used_call_ids.add(wire_id)
            wire_calls.append({**replay, "id": wire_id, "type": "function", "function": function})
            tokens += estimate_tokens(function["name"] + function["arguments"])
            tokens += 4 * _MESSAGE_TOKENS
            content = OUTCOME_UNKNOWN if call._start_unrecorded else _NOT_STARTED
            message = {"role": "tool", "tool_call_id": wire_id, "content": content}
            results[id] = Item("result", message, content, len(content) // 3)
        fields = {"content": text if text.strip() else None, "tool_calls": wire_calls}
        self._push_reply(entry_id, text, fields, tokens, reply)
        for result in results.values():
            self._push(result)
        self._open_results = results

    # Tool results

    def _add_result(self, entry_id: str, outcome: views.ToolOutcome, text: str) -> None:
        call_id = outcome.call_id
        if outcome.is_late:
            item = _user_item("result", _late_result_text(outcome, text), entry_id)
            self._push(item, before_last=self._has_unsent_prompt)
            return
        if call_id not in self._open_results:
            # qi-coding-agent stores no calls, and ours can be lost to damage or a compaction.
            call_id = new_call_id(entry_id)
            fields = {"id": call_id, "name": outcome.name, "arguments": outcome._arguments_text}
            call = StoredCall(fields)
            self._add_calls(entry_id, self._narration, [call], None)
        result = self._open_results.pop(call_id)
        result.entry_id = entry_id
        if outcome.failed:
            self.failed_calls.add(result.message["tool_call_id"])
        text = text if text.strip() else "(no output)"
        if outcome.is_edited:
            self._replace_arguments(result.message["tool_call_id"], outcome._edited_arguments)
            text = f"{_EDITED}\n{text}"
        self._set_result(result, text, estimate_tokens(text))

    def _replace_arguments(self, wire_id: str, arguments: str) -> None:
        """Change a call of the last reply. No request has held that reply yet."""
        position = last_reply_position(self.items)
        reply = self.items[position]
        # A provider may have signed its reasoning together with the old arguments.
        reply.message = self.messages[position] = _unsigned(reply.message)
        for call in reply.message["tool_calls"]:
            if call["id"] == wire_id:
                growth = estimate_tokens(arguments) - estimate_tokens(call["function"]["arguments"])
                call["function"] = {**call["function"], "arguments": arguments}
                reply.tokens += growth
                self.tokens += growth

    def _add_files(self, entry_id: str, outcome: views.ToolOutcome, files: Content) -> None:
        """Add a result with images or PDFs. A tool's message takes only text, so they follow it."""
        noun = "Files" if files.pdf_pages else "Images"
        text = "\n".join(filter(None, [outcome.text, files.text])) or f"({noun.lower()} follow)"
        self._add_result(entry_id, outcome, text)
        if files.blocks:
            label = {"type": "text", "text": f"{noun} in the result of {outcome.name}:"}
            message = {"role": "user", "content": [label, *files.blocks]}
            item = Item("images", message, entry_id, files.block_tokens, files=files)
            self._push(item, before_last=self._has_unsent_prompt)

    def _set_result(self, result: Item, text: str, text_tokens: int) -> None:
        """Change a result in place, which is safe because no request has held it yet."""
        tokens = text_tokens + _MESSAGE_TOKENS
        self.tokens += tokens - result.tokens
        result.message["content"] = result.text = text
        result.tokens = tokens

    # Taking things out

    def items_with(self, part: str) -> list[Item]:
        """Return the items that have `reasoning`, `images` or `pdfs`.

        `new_images` and `new_pdfs` are those since the model's last reply, and `old_images` and
        `old_pdfs` are the others.
        """
        if part == "reasoning":
            return [item for item in self.items if _unsigned(item.message) != item.message]
        age, _, kind = part.rpartition("_")
        last_reply = last_reply_position(self.items)
        by_age = {"old": self.items[:last_reply], "new": self.items[last_reply:]}
        items = by_age.get(age, self.items) if kind in BLOCK_TYPES else []
        return [item for item in items if item.files and item.files.count(kind)]

    def leave_out(self, part: str) -> None:
        """Take out a part that the provider refuses. `items_with` lists the parts."""
        for item in self.items_with(part):
            if part == "reasoning":
                item.message = _unsigned(item.message)
            else:
                _replace_with_notes(item, BLOCK_TYPES[part.rpartition("_")[2]])
        self._replace_items(self.items)

    def _prune(self, shown_chars: Mapping[str, int], recall_tool: str) -> None:
        for item in self.items:
            if item.kind == "result" and item.entry_id and item.entry_id in shown_chars:
                item.shown_chars = shown_chars[item.entry_id]
                content = pruned_text(item, item.shown_chars, recall_tool)
                item.message = {**item.message, "content": content}
                item.tokens = estimate_tokens(content) + _MESSAGE_TOKENS
        self._replace_items([item for item in self.items if not is_cleared(item, shown_chars)])


def last_reply_position(items: Sequence[Item]) -> int:
    """Return the position of the model's last reply, or 0 if there is none."""
    positions = reversed(range(len(items)))
    return next((position for position in positions if items[position].kind == "reply"), 0)


def is_cleared(item: Item, shown_chars: Mapping[str, int]) -> bool:
    """Return whether an item holds the files of a result that a pruning clears."""
    return item.kind == "images" and shown_chars.get(item.text) == 0


def pruned_text(result: Item, shown_chars: int, recall_tool: str | None) -> str:
    """Return what the model gets in place of a result, with that many characters of it."""
    way_back = f'; {recall_tool}(id="{result.entry_id}") has it' if recall_tool else ""
    size = f"result of {len(result.text):,} characters{way_back}"
    if not shown_chars:
        return f"[Cleared {size}]"
    return f"[Shortened {size}]\n{shorten(result.text, shown_chars)}"


def _kept_entries(log: Log, entry: Entry, compaction: views.CompactionSummary) -> list[Entry]:
    """Return the entries before a compaction that its summary does not replace."""
    first = log.tree.get(compaction._first_kept_id)
    kept: list[Entry] = []
    if first and first.id != entry.id:
        for ancestor in log.tree.ancestors(entry.parent_id):
            if not isinstance(ancestor.view, views.Facts):  # the compaction has the latest facts
                kept.append(ancestor)
            if ancestor.id == first.id:
                return kept[::-1]
    return []


def _late_result_text(outcome: views.ToolOutcome, text: str) -> str:
    """Frame a result that arrives after later messages, when only the user's role can hold it."""
    # Not its arguments, to which a hook may have added what the model must not see.
    call = f"to {outcome.name}, with the reference {outcome.call_id},"
    verb = "has failed" if outcome.failed else "has returned"
    # Nothing inside may close the frame, and so speak as the user.
    inside = re.sub(r"<(?=\s*/?\s*tool-result)", "&lt;", f"{call} {verb}:\n{text}", flags=re.I)
    return f"<tool-result>\nYour earlier call {inside}\n</tool-result>"


def _user_item(kind: _ItemKind, text: str, id: str | None) -> Item:
    message = {"role": "user", "content": text}
    return Item(kind, message, text, estimate_tokens(text) + _MESSAGE_TOKENS, id)


def _unsigned(message: Json) -> Json:
    return reasoning.without_reasoning(message, signed_calls=False)


def _replace_with_notes(item: Item, block_type: str) -> None:
    """Put a note in place of each of an item's images, or of each of its PDFs."""
    note = {"type": "text", "text": _REFUSED_FILES[block_type]}
    blocks = [note if block["type"] == block_type else block for block in item.message["content"]]
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    pdf_pages = item.files.pdf_pages if item.files and block_type != BLOCK_TYPES["pdfs"] else 0
    kept = [block for block in blocks if block["type"] != "text"]
    item.files = Content(blocks=kept, pdf_pages=pdf_pages)
    # As plain text if possible, because a server with no images may take no list of blocks either.
    item.message = {**item.message, "content": blocks if kept else text}
    item.tokens = estimate_tokens(text) + item.files.block_tokens + _MESSAGE_TOKENS


def _wire_function(call: StoredCall) -> Json:
    """Return a call's name and arguments in a form that every provider accepts."""
    arguments = call.arguments
    try:
        parsed = parse_arguments(arguments)
    except ValueError:
        parsed = {}
    if not (parsed and arguments.lstrip().startswith("{")):  # blank, broken or encoded twice
        arguments = as_text(parsed)
    name = _UNSAFE_IN_NAME.sub("_", call.name)[:64]
    return {"name": name or "unnamed", "arguments": arguments}
