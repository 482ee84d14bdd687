"""Getting a step's reply out of the model, and passing on its text as it comes."""

import re
import time
from collections.abc import Awaitable, Callable

import attrs

from qi_core._conversation.thresholds import long_reply_limit
from qi_core._messages import CUT_ENDINGS, Reply, Request
from qi_core._runtime import side_calls
from qi_core._runtime.compaction import Compactor
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.request import Window
from qi_core._session import entry_format
from qi_core._session.usage import step_usage
from qi_core._util.json import Json, as_text
from qi_core.errors import ContextOverflow, ModelError
from qi_core.events import Retrying, StepEnd, StepStart, TextDelta, ThinkingDelta
from qi_core.models._exchange import Exchange, Listener

_SET_WINDOW = " To have that done in time, give the model that contextWindow."


class Replies(Listener):
    """Sends the requests of one turn."""

    def __init__(
        self, window: Window, compactor: Compactor, feed: Feed, check_abort: Callable[[], None]
    ) -> None:
        self._window = window
        self._compactor = compactor
        self._feed = feed
        self._check_abort = check_abort
        self._hooks = window.agent.hooks
        self._ctx = window.ctx
        self._log = window.ctx.session._log
        self._model = window.history.model
        self._exchange = Exchange(window.ctx.model, window.profile, window.agent.retry, self)
        self._cut = ""
        """The text of a reply that has come and is not stored, such as one that was cut off."""
        self._digest: str | None = None
        """That of the latest request, if the model binds its reasoning to the request."""
        self._began = self._ended = 0.0
        self._first_token: float | None = None

    def partial(self) -> Reply:
        """Return what had come of the reply that a failure or an abort interrupted."""
        reply = self._exchange.partial()
        if self._cut and not reply.text:
            reply = Reply(text=self._cut)
        return self._with_notes(reply)

    def _with_notes(self, reply: Reply) -> Reply:
        self._window.profile.record_cost(reply)
        if self._digest and reply.signed:
            reply.notes["request"] = self._digest
        return reply

    async def reply(self) -> Reply:
        """Get the next reply. An overflow and a reply that is cut off each earn one more try."""
        self._began, self._first_token = time.monotonic(), None
        self._feed.emit(StepStart(session_id=self._log.id, model=self._model))
        try:
            request, reply = await self._send()
        except ContextOverflow as overflow:
            await self._compactor.after_overflow(overflow)
            hint = "" if overflow.window in (None, self._window.profile.window) else _SET_WINDOW
            self._retry(1, 0, f"{overflow} The history has been compacted.{hint}")
            try:
                request, reply = await self._send()
            except ContextOverflow as again:
                raise self._compactor.no_room(again) from None
        if reply.finish_reason == "length":
            reply, self._cut = await self._longer(request, reply), ""
        if reply.finish_reason in CUT_ENDINGS and reply.calls:
            # They are never stored as calls, so that no resume can run them either.
            reply.notes["dropped_calls"] = [call.name for call in reply.calls]
            reply.calls = []
        self._ended = time.monotonic()
        reply.notes |= self._window.notes()
        return reply

    def step_end(self, reply: Reply) -> StepEnd:
        """Return the event for the latest reply."""
        first = self._first_token
        return StepEnd(
            session_id=self._log.id,
            text=reply.text,
            finish_reason=reply.finish_reason,
            usage=step_usage(reply),
            duration_ms=round((self._ended - self._began) * 1000),
            first_token_ms=None if first is None else round((first - self._began) * 1000),
        )

    async def _send(self) -> tuple[Request, Reply]:
        """Send the next request, and again without any part of the history that is refused."""
        window, left_out = self._window, dict[str, ModelError]()
        try:
            while True:
                request, self._digest = await window.outgoing(window.request())
                try:
                    reply = await self._complete(request)
                    break
                except ModelError as error:
                    if not (part := next(filter(window.history.holding, _suspects(error)), None)):
                        raise
                    left_out[part] = error
                    window.history.leave_out(part)
                    self._retry(1, 0, f"{error} Trying without the {part.replace('_', ' ')}.")
        except BaseException as error:
            if left_out:  # it did not help, so the model is to get them again
                window.history.forget()
                if isinstance(error, ModelError):
                    await window.read()
            raise
        self._cut = reply.text  # so that an abort while these are stored does not lose the text
        for part, refusal in left_out.items():
            await window.record(entry_format.refused(self._model, part))
            if part != "reasoning":
                self._ctx.notify(f"{refusal} The model gets a note in place of the image.")
        self._cut = ""
        return request, reply

    async def _complete(self, request: Request) -> Reply:
        self._check_abort()
        return self._with_notes(await self._exchange.complete(request))

    async def _longer(self, request: Request, cut: Reply) -> Reply:
        """Ask again with the higher output limit, if there is one."""
        size = cut.tokens.get("prompt_tokens") or self._window.size()
        limit = long_reply_limit(self._window.profile, self._ctx.limits, size)
        if limit < 1.2 * max(request.max_tokens or 0, cut.tokens.get("completion_tokens", 0)):
            return cut  # a little more room is not worth paying twice
        self._retry(1, 0, f"The reply was cut off, so its limit is raised to {limit:,} tokens.")
        stands, self._cut = False, cut.text
        seconds = time.monotonic() - self._began
        event = side_calls.event_for(cut, self._ctx, "cut_reply", self._ctx.model, seconds)
        try:
            return await self._complete(attrs.evolve(request, max_tokens=limit))
        except ModelError:
            # Most likely the server allows no such limit. Part of a reply is better than none.
            stands = not self._exchange.has_output
            if not stands:
                raise
        finally:
            if not stands:
                await self._log.append(entry_format.side_call(cut, self._model, "cut_reply"))
                self._feed.emit(event)
        if pause := self.output(cut.thinking, cut.text):
            await pause
        return cut

    def output(self, thinking: str, text: str) -> Awaitable[None] | None:
        if self._first_token is None:
            self._first_token = time.monotonic()
        if thinking:
            self._feed.emit(ThinkingDelta(session_id=self._log.id, text=thinking))
        if text:
            self._feed.emit(TextDelta(session_id=self._log.id, text=text))
        return self._feed.room() if self._feed.full else None

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        self._retry(attempt, delay, str(error))

    def _retry(self, attempt: int, delay: float, reason: str) -> None:
        self._first_token = None
        self._feed.emit(
            Retrying(session_id=self._log.id, attempt=attempt, delay=delay, reason=reason)
        )

    def waiting(self, seconds: float) -> None:
        self._ctx.notify(f"Still waiting for {self._model}: no first token after {seconds:g} s.")


def _suspects(error: ModelError) -> tuple[str, ...]:
    """Return the parts of the history that may have caused a refusal, the likeliest first."""
    if error.refused == "reasoning":
        return ("reasoning",)
    if error.refused == "images":
        is_about_count = re.search(r"too (many|much)|at most \d+ image", str(error), re.I)
        return ("old_images" if is_about_count else "new_images"), "images"
    # A server that takes no images may say only that it wants a string.
    is_bad_request = type(error) is ModelError and error.status in (400, 415, 422)
    return ("new_images",) if is_bad_request else ()


def why_cut(step: Json) -> str:
    """Tell the user why a reply was cut short, given what its entry records under our key."""
    if step.get("finish_reason") == "length":
        text = "The reply was cut off by the model's output limit or context window."
    else:
        detail = f" ({as_text(step['finish_detail']):.300})" if step.get("finish_detail") else ""
        text = f"The reply was refused, or cut off by the provider's content filter{detail}."
    if names := step.get("dropped_calls"):
        text += f" Its tool calls did not run: {', '.join(map(as_text, names)):.300}."
    return text
