"""The transcript of a session, as it is stored and as it streams.

All but the deltas is drawn from the entries, by the code that draws a replay, so the two agree.
"""

import itertools
import time
from collections.abc import Callable, Sequence

import attrs

from qi_core import events
from qi_core._session.entry_format import NARRATION, THINKING, TURN_END, qi_fields
from qi_core._session.session import Session
from qi_core._session.transcript import NO_RESULT, Block, blocks, key_of, plain
from qi_core._session.tree import Entry

_PAGE = 100
_PROGRESS_CHARS = 4000
_WAITS = "waiting"
_numbers = itertools.count()


class Live:
    def __init__(
        self, session: Session, show: Callable[[Block], None], mask: Callable[[str], str]
    ) -> None:
        self.session = session
        self._log = session._log
        self._show = show
        self._mask = mask
        self._branch = session.branch()
        self._unread = len(self._branch)
        """How many entries come before those that `page` has given."""
        self._last = session.current
        self._streams: dict[str, Block] = {}
        """What the model is saying, by kind."""
        self._calls: dict[str, Block] = {}
        """Those that may still get a result."""

    async def page(self, *, running: bool = False) -> list[Block]:
        """Return the blocks before those that were given. No page starts inside a step."""
        end, start = self._unread, max(self._unread - _PAGE, 0)
        while start and not _opens_step(self._branch[start]) and end - start < 10 * _PAGE:
            start -= 1
        self._unread = start
        found = await blocks(self._log, self._branch[start:end])
        held = self._held() or dict.fromkeys(self._open_calls() if running else (), "")
        return [self._opened(it, held[it.key]) if it.key in held else it for it in found]

    def skip(self) -> None:
        """Count all that is stored as shown."""
        self._last = self.session.current

    async def hear(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                await self._stream(Block(kind="assistant", title="Assistant"), event.text)
            case events.ThinkingDelta():
                await self._stream(Block(kind="thinking", title="Thinking"), event.text)
            case events.Retrying():
                self._void()
            case events.StepEnd():
                await self._read(replies=1)
            case events.ToolProgress() if card := self._calls.get(event.call_id):
                text = self._mask(card.text + plain(event.text))[-_PROGRESS_CHARS:]
                self._show(self._opened(attrs.evolve(card, text=text)))
            case events.ToolStart() if card := self._calls.get(event.call_id):
                self._show(self._opened(card))
            case events.SubagentEvent():
                pass
            case _:
                await self._read(replies=0)

    async def catch_up(self) -> None:
        """Show all that is stored, now that no turn runs."""
        await self._read(replies=None)
        self._void()
        held = self._held()
        for key, card in [*self._calls.items()]:
            if key in held:
                self._show(self._opened(card, held[key]))
            else:
                self._show(attrs.evolve(self._calls.pop(key), running=False, problem=NO_RESULT))

    def _open_calls(self) -> list[str]:
        return [it.id for it in self._log.open_step().calls]

    def _held(self) -> dict[str, str]:
        """Return what to say of each call that a pause holds up."""
        is_paused = (step := self._log.open_step()).paused or step.delegated
        return dict.fromkeys(self._open_calls() if is_paused else (), _WAITS)

    def _opened(self, card: Block, problem: str = "") -> Block:
        self._calls[card.key] = card = attrs.evolve(card, running=True, problem=problem)
        return card

    async def _stream(self, new: Block, delta: str) -> None:
        if not self._streams:
            await self._read(replies=0)
        block = self._streams.get(new.kind) or attrs.evolve(new, key=f"live {next(_numbers)}")
        text = block.text + plain(delta.removesuffix("\r"))
        self._streams[new.kind] = block = attrs.evolve(block, text=text, running=True)
        self._show(block)

    def _void(self) -> None:
        while self._streams:
            self._show(attrs.evolve(self._streams.popitem()[1], text="", running=False))

    async def _read(self, *, replies: int | None) -> None:
        """The log may be ahead of the events, so take only the replies whose deltas are over."""
        entries = _up_to(self._news(), replies)
        if not entries:
            return
        self._last = entries[-1].id
        # A notice or an error has told of every ending but an abort.
        endings = (entry for entry in entries if entry.type == TURN_END)
        told = {key_of(entry) for entry in endings if entry.get("status") != "aborted"}
        for block in await blocks(self._log, entries):
            if block.key in told:
                continue
            if streamed := self._streams.pop(block.kind, None):
                block = attrs.evolve(block, key=streamed.key)
            self._calls.pop(block.key, None)
            self._show(self._opened(block) if block.problem == NO_RESULT else block)
        if replies:
            self._void()

    def _news(self) -> list[Entry]:
        above = self._log.tree.ancestors(self._log.current)
        return [*itertools.takewhile(lambda it: it.id != self._last, above)][::-1]


class Streams:
    """What each subagent is saying, which is in no log yet, and since when it has been at it."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._since: dict[str, float] = {}

    def hear(self, event: events.Event) -> None:
        id = event.session_id
        if isinstance(event, events.TextDelta):
            self._texts[id] = (self._texts.get(id, "") + event.text)[-_PROGRESS_CHARS:]
        elif isinstance(
            event, events.StepEnd | events.Retrying | events.TurnEnd | events.TurnFailed
        ):
            self._texts.pop(id, None)
        if isinstance(event, events.TurnStart | events.StepEnd | events.ToolEnd):
            self._since[id] = time.monotonic()

    def text(self, session: Session) -> str:
        return plain(self._texts.get(session.id))

    def seconds(self, session: Session) -> float:
        return time.monotonic() - self._since.get(session.id, time.monotonic())


def _is_reply(entry: Entry) -> bool:
    data = entry._data
    return data.get("role") == "assistant" or data.get("custom_type") == NARRATION


def _opens_step(entry: Entry) -> bool:
    return entry.type == "message" or "calls" in qi_fields(entry._data)


def _up_to(entries: Sequence[Entry], replies: int | None) -> Sequence[Entry]:
    for place, entry in enumerate(entries if replies is not None else ()):
        if _is_reply(entry) and replies:
            return entries[: place + 1]
        if not replies and (_is_reply(entry) or entry._data.get("custom_type") == THINKING):
            return entries[:place]
    return entries
