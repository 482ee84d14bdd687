"""The loop: ask the model, run its calls, and ask again, storing each thing before acting on it."""

from collections.abc import Awaitable, Callable, Mapping

import attrs

from qi_core import _entries
from qi_core._conversation._budget import long_reply_limit
from qi_core._entries import ours
from qi_core._hooks import Stop
from qi_core._json import Json, as_text
from qi_core._log import Log
from qi_core._messages import Reply, Request, Status, Usage
from qi_core._runtime._compactor import Compactor
from qi_core._runtime._feed import Feed
from qi_core._runtime._gate import Gate
from qi_core._runtime._models import changes
from qi_core._runtime._side import during_turn
from qi_core._runtime._window import Window
from qi_core._tally import Tally, step_usage, with_turn_usage
from qi_core._tools import Tool
from qi_core.errors import ContextOverflow, InvalidInput, ModelError
from qi_core.events import Retrying, StepEnd, TextDelta, ThinkingDelta
from qi_core.models._exchange import Exchange

_CUT_SHORT = {
    "length": "The reply was cut off by the model's output limit or context window.",
    "content_filter": "The reply was cut off by the provider's content filter.",
}


_SET_WINDOW = " To have that done in time, give the model that contextWindow."
_GO_ON = "Your reply was interrupted. Go on from where it stopped."


class Turn:
    """One prompt and all that follows from it. The caller holds the session's lease."""

    def __init__(
        self, window: Window, feed: Feed, check_abort: Callable[[], None], *, level_chosen: bool
    ) -> None:
        self._check_abort = check_abort
        self._level_chosen = level_chosen
        self.window = window
        self._compactor = Compactor(window)
        self._hooks = window.agent.hooks
        self._ctx = ctx = window.ctx
        self._log = ctx.session._log
        self._feed = feed
        self._model = window.history.model
        self._exchange = Exchange(ctx.model, window.agent.retry, self)
        self._before: list[Json] = []
        """The entries that the turn had before it was resumed."""
        self._start = len(self._log.tree)
        self.text = ""
        """The model's latest answer, whole or not."""
        self.answered = False
        self._cut = ""
        """The text of a reply that was cut off, while it is being asked for again."""

    def _own(self) -> list[Json]:
        return self._before + self._log.tree.data[self._start :]

    def _unanswered(self) -> list[Json]:
        """Return the entries whose usage no answer carries yet."""
        entries = self._own()
        answers = [place for place, data in enumerate(entries) if _is_answer(data)]
        return entries[answers[-1] + 1 :] if answers else entries

    def usage(self) -> Usage:
        return Tally.of(self._own()).usage()

    async def begin(self, prompt: str | None) -> Status | None:
        """Store the prompt, or with None take up the last turn. A status ends the turn at once."""
        ctx, session = self._ctx, self._ctx.session
        if prompt is None:
            self._before = _last_turn(self._log)
            last = [data for data in self._before if _is_said(data)][-1]
            if _is_answer(last) and not ours(last).get("interrupted"):
                self.text = "" if ours(last).get("empty") else as_text(last.get("content"))
                return "completed"
            # Appending first fences a holder that only stalled.
            drafts = [_entries.resumed()]
            if _is_answer(last) and not ours(last).get("empty"):
                drafts.append(_entries.user_message(_GO_ON, injected_by="resume"))
        else:
            final = await self._hooks.transform("qi_input", "prompt", prompt=prompt, ctx=ctx)
            if isinstance(final, Stop):
                ctx.notify(final.reason)
                return "blocked"
            drafts = [_entries.user_message(final)]
        self._check_abort()
        if session.cwd is None:
            await self._log.update({"cwd": ctx.workspace.root}, only_if={"cwd": None})
        settings = changes(session, ctx.model, ctx.thinking, chosen=self._level_chosen)
        await self._log.append(*settings, *drafts)
        return None

    async def loop(self) -> Status:
        """Take steps until the model answers. Cancel this to abort, and then call `salvage`."""
        async with during_turn(self._hooks, self._ctx):
            await self.window.instruct()
            if stop := await self._steps():
                self._ctx.notify(stop.reason)
                return "blocked"
            self.answered = True
            await self._compactor.after_turn()
            return "completed"

    async def _steps(self) -> Stop | None:
        while True:
            if self._feed.full:
                await self._feed.room()
            for guard in self._hooks["qi_check_step"]:
                if isinstance(answer := await guard(ctx=self._ctx), Stop):
                    return answer
            await self.window.refresh()
            await self.window.tell_facts()
            await self._compactor.before_request()
            reply, tools = await self._reply(), self.window.tools
            await self._store(reply, tools)
            if reply.calls:
                gate = Gate(tools, self._hooks, self._ctx, self._check_abort)
                if stop := await gate.run(reply.calls):
                    return stop
            elif not await self._goes_on():
                return None

    async def salvage(self) -> None:
        """Close a turn that ended without an answer, keeping what the model had said."""
        if self.answered or len(self._log.tree) == self._start:
            return
        reply = self._exchange.partial()
        if self._cut and not reply.text:
            reply = Reply(text=self._cut)
        if reply.text or reply.thinking or Tally.of(self._unanswered()).counts["steps"]:
            self.window.profile.bill(reply)
            await self._answer(reply)

    async def _reply(self) -> Reply:
        """Get the next reply. An overflow and a cut each earn one more try."""
        try:
            request, reply = await self._send()
        except ContextOverflow as overflow:
            await self._compactor.after_overflow(overflow)
            hint = "" if overflow.window in (None, self.window.profile.window) else _SET_WINDOW
            self._retry(1, 0, f"{overflow} The history has been compacted.{hint}")
            try:
                request, reply = await self._send()
            except ContextOverflow as again:
                raise self._compactor.no_room(again) from None
        if reply.finish_reason == "length":
            reply, self._cut = await self._longer(request, reply), ""
        reply.notes |= self.window.notes()
        return reply

    async def _send(self) -> tuple[Request, Reply]:
        request: Request = await self._hooks.transform(
            "qi_request", "request", request=self.window.request(), ctx=self._ctx
        )
        return request, await self._complete(request)

    async def _complete(self, request: Request) -> Reply:
        self._check_abort()
        reply = await self._exchange.complete(request)
        self.window.profile.bill(reply)
        return reply

    async def _longer(self, request: Request, cut: Reply) -> Reply:
        """Ask again with the higher output limit, if there is one."""
        size = cut.tokens.get("prompt_tokens") or self.window.size()
        limit = long_reply_limit(self.window.profile, self._ctx.limits, size)
        if limit < 1.2 * max(request.max_tokens or 0, cut.tokens.get("completion_tokens", 0)):
            return cut  # a little more room is not worth paying twice
        self._retry(1, 0, f"The reply was cut off, so its limit is raised to {limit:,} tokens.")
        stands, self._cut = False, cut.text
        try:
            return await self._complete(attrs.evolve(request, max_tokens=limit))
        except ModelError:
            # Most likely the server allows no such limit. Part of a reply is better than none.
            stands = not self._exchange.has_output
            if not stands:
                raise
        finally:
            if not stands:
                await self._log.append(_entries.side_call(cut, self._model, "cut_reply"))
        if pause := self.output(cut.thinking, cut.text):
            await pause
        return cut

    async def _store(self, reply: Reply, tools: Mapping[str, Tool]) -> None:
        if reply.calls:
            read_only = [name for name, tool in tools.items() if tool.read_only]
            step = _entries.narration(reply, self._model, read_only)
            await self._log.append(*_entries.thinking(reply, self._model), step)
        else:
            await self._answer(reply)
        self._feed.emit(
            StepEnd(
                session_id=self._log.id,
                text=reply.text,
                finish_reason=reply.finish_reason,
                usage=step_usage(reply),
            )
        )
        if reply.finish_reason in _CUT_SHORT:
            self._ctx.notify(_CUT_SHORT[reply.finish_reason])
        elif not reply.calls and not reply.text.strip():
            self._ctx.notify("The model ended its turn without any text.")

    async def _answer(self, reply: Reply) -> None:
        answer = with_turn_usage(_entries.answer(reply, self._model), self._unanswered())
        self.text = reply.text
        try:
            await self._log.append(*_entries.thinking(reply, self._model), answer)
        finally:
            await self._log.save()

    async def _goes_on(self) -> bool:
        for hook in self._hooks["qi_turn_end"]:
            if prompt := await hook(text=self.text, ctx=self._ctx):
                await self._log.append(_entries.user_message(prompt, injected_by=hook.plugin))
                return True
        return False

    def output(self, thinking: str, text: str) -> Awaitable[None] | None:
        if not self._log.stored:
            return self._first_output(thinking, text)
        if thinking:
            self._feed.emit(ThinkingDelta(session_id=self._log.id, text=thinking))
        if text:
            self._feed.emit(TextDelta(session_id=self._log.id, text=text))
        return self._feed.room() if self._feed.full else None

    async def _first_output(self, thinking: str, text: str) -> None:
        await self._log.save()
        if pause := self.output(thinking, text):
            await pause

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        self._retry(attempt, delay, str(error))

    def _retry(self, attempt: int, delay: float, reason: str) -> None:
        self._feed.emit(
            Retrying(session_id=self._log.id, attempt=attempt, delay=delay, reason=reason)
        )

    def waiting(self, seconds: float) -> None:
        self._ctx.notify(f"Still waiting for {self._model}: no first token after {seconds:g} s.")


def _is_answer(data: Json) -> bool:
    return data.get("type") == "message" and data.get("role") == "assistant"


def _is_said(data: Json) -> bool:
    return data.get("type") in ("message", "tool") or "calls" in ours(data)


def _last_turn(log: Log) -> list[Json]:
    """Return the entries from the user's last prompt on."""
    entries = []
    for entry in log.tree.ancestors(log.current):
        entries.append(data := entry._data)
        if entry.type == "message" and data.get("role") == "user" and not data.get("injected_by"):
            return entries[::-1]
    raise InvalidInput(f"Session {log.id} has no turn to resume. Run a prompt in it.")
