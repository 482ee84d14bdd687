"""The one path of every paid request: ask the guards, send, and report what it used.

Retries and the members of a `FallbackModel` are tried from here, so each try takes that path too.
This is also the only place with deadlines, so every model gets the same ones.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

import attrs

from qi_core._context import Context
from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Specs
from qi_core._limits import Retry
from qi_core._messages import Reply, Request, Usage
from qi_core._protocols import Model
from qi_core._runtime.estimates import estimate_request, estimate_usage
from qi_core._session import entry_format
from qi_core._session.usage import step_usage
from qi_core._util.aio import describe_error, uninterrupted
from qi_core._util.text_and_json import Json, valid_unicode
from qi_core.errors import ConfigError, ContextOverflow, ModelError, QiError, RequestBlocked
from qi_core.events import FallingBack, SideCall
from qi_core.models._assembler import Assembler, CallPiece, error_for_reason, is_failure
from qi_core.models._failures import add_advice, retry_delay
from qi_core.models._fallback import Cooldowns, FallbackModel, cooldowns_of, members_of
from qi_core.models._http import is_unsent
from qi_core.models._profile import Profile, full_name

Try = Callable[[Model, bool], Awaitable[Reply]]
"""Builds a request for a model, and sends it with `Sender.send`.

If the second argument is true, another member may have room for the whole request. The function
then raises `ContextOverflow` in place of making the request smaller.
"""

STEP = "step"
BROKEN_REPLY = "broken_reply"
"""The purpose under which a try at a step is recorded, if the try did not become the step."""


class Listener:
    """Receives the progress of a request. This base class ignores it."""

    @property
    def wants_calls(self) -> bool:
        """Whether to collect the pieces of tool calls for `call_piece`."""
        return False

    def sending(self) -> None:
        """Learn that an attempt is about to be sent."""

    def output(self, thinking: str, text: str) -> Awaitable[None] | None:
        """Receive new reasoning and text. Return an awaitable to pause the stream until it ends."""
        return None

    def call_piece(self, piece: CallPiece) -> None:
        """Receive more of a tool call's arguments."""

    def retrying(self, attempt: int, delay: float, error: QiError) -> None:
        """Learn that an attempt failed and will be repeated. Its output is discarded."""

    def waiting(self, seconds: float) -> None:
        """Learn that the first token has not arrived after this many seconds."""


class _Attempt:
    """One attempt at a request, with its deadlines."""

    def __init__(self, model: Model, profile: Profile, retry: Retry, listener: Listener) -> None:
        self._model = model
        self._retry = retry
        self._listener = listener
        self._notice_times = sorted(seconds for seconds in retry.wait_notices if seconds > 0)
        self._total_timeout = retry.total_timeout or math.inf
        self._assembler = Assembler(
            splits_tags=profile.uses_think_tags, keeps_call_pieces=listener.wants_calls
        )
        self._started_at = 0.0
        self._last_chunk_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self.has_timed_out = False

    @property
    def has_output(self) -> bool:
        """Whether the model has sent any output."""
        return self._assembler.has_output

    @property
    def is_counted(self) -> bool:
        """Whether the provider has ended the reply and given its counts, usable or not."""
        return self._assembler.is_counted

    def written(self) -> str:
        """Return all that the model has written: its reasoning, its text and its calls."""
        return self._assembler.written()

    def partial(self) -> Reply:
        """Return what arrived before the request failed or was cancelled, without tool calls."""
        return attrs.evolve(self._assembler.reply(), calls=[], finish_reason=None)

    async def send(self, request: Request) -> Reply:
        """Return a reply that has a finish reason, or raise `ModelError`."""
        name = full_name(self._model)
        is_unsent.set(False)  # a model that does not say is taken to have sent the request
        try:
            async with asyncio.timeout(None) as deadline:
                self._started_at = self._last_chunk_at = time.monotonic()
                self._check_deadlines(deadline, self._notice_times)
                await self._read_stream(request)
        except ModelError:
            # After a good finish reason only the usage can be missing. That is not worth paying
            # for the request again.
            if is_failure(self._assembler.finish_reason):
                raise
        except QiError:
            raise
        except Exception as error:
            if not deadline.expired():
                raise ModelError(f"{name} failed: {describe_error(error)}") from error
            if not self._assembler.finish_reason:
                self.has_timed_out = True
                raise self._timeout_error(name) from None
        finally:
            if self._watchdog:
                self._watchdog.cancel()
        if is_failure(self._assembler.finish_reason, has_calls=self._assembler.has_calls):
            raise error_for_reason(name, self._assembler.finish_reason)
        return self._assembler.reply()

    async def _read_stream(self, request: Request) -> None:
        assembler, listener = self._assembler, self._listener
        call_pieces = assembler.call_pieces
        async with aclosing(self._model.stream(request)) as chunks:
            async for chunk in chunks:
                thinking, text = assembler.add(chunk)
                if text or assembler.has_output:
                    pause = listener.output(
                        thinking and valid_unicode(thinking), valid_unicode(text)
                    )
                    while call_pieces:
                        listener.call_piece(call_pieces.pop(0))
                    if pause is not None:
                        # Time spent waiting for the listener does not count as idle time.
                        self._last_chunk_at = math.inf
                        await pause
                self._last_chunk_at = time.monotonic()

    def _check_deadlines(self, deadline: asyncio.Timeout, notice_times: list[float]) -> None:
        """Expire `deadline` if a timeout has passed. Otherwise send due notices and check later.

        Resetting a timer for each chunk would cost more than handling the chunk. So one timer
        fires when a timeout could first have passed, and looks at when the last chunk arrived.
        """
        loop = asyncio.get_running_loop()
        now = time.monotonic()
        idle_deadline = min(self._last_chunk_at, now) + self._retry.idle_timeout
        next_check = min(idle_deadline, self._started_at + self._total_timeout)
        if next_check <= now:
            deadline.reschedule(loop.time())
            return
        if not self._assembler.has_output:
            while notice_times and self._started_at + notice_times[0] <= now:
                self._listener.waiting(notice_times[0])
                notice_times = notice_times[1:]
            if notice_times:
                next_check = min(next_check, self._started_at + notice_times[0])
        delay = next_check - now
        self._watchdog = loop.call_later(delay, self._check_deadlines, deadline, notice_times)

    def _timeout_error(self, name: str) -> ModelError:
        """Return the error for whichever timeout passed first, the total or the idle one."""
        idle_timeout = self._retry.idle_timeout
        if self._started_at + self._total_timeout <= self._last_chunk_at + idle_timeout:
            problem = f"did not finish its reply in {self._total_timeout:g} s"
        else:
            problem = f"sent nothing for {idle_timeout:g} s"
        return ModelError(f"{name} {problem}.", retryable=True)


class _Failover:
    """Chooses the model for each try of one request. A plain model is its own only member.

    Every member is tried once with no wait. After that, each is retried as it would be alone.
    """

    def __init__(self, model: Model, retry: Retry) -> None:
        self._retry = retry
        self._members: Sequence[Model] = (model,)
        self._cooldowns: Cooldowns | None = None
        self._untried = [0]
        if isinstance(model, FallbackModel):
            self._members, self._cooldowns = members_of(model), cooldowns_of(model)
            self._untried = sorted(range(len(self._members)), key=self._cooldowns.is_cooling)
        self._position = self._untried.pop(0)
        self._postponed: set[int] = set()
        self._retry_at: dict[int, float] = {}
        self._outages = [0] * len(self._members)
        self._errors: dict[int, QiError] = {}

    @property
    def member(self) -> Model:
        """The member to ask now."""
        return self._members[self._position]

    @property
    def can_postpone(self) -> bool:
        """Whether the member is a backup that goes after the others if the request is too large."""
        return bool(self._position and self._untried) and self._position not in self._postponed

    def succeed(self) -> None:
        if self._cooldowns:
            self._cooldowns.note_answer(self._position)

    def move_on(self, error: QiError, *, had_output: bool) -> float:
        """Choose the next member, and return the seconds to wait. Raises if none is left."""
        position, now = self._position, time.monotonic()
        self._errors[position] = error
        if isinstance(error, ModelError) and error.retryable:
            self._outages[position] += 1
            if self._cooldowns:
                self._cooldowns.note_outage(position, error.retry_after)
            delay = retry_delay(self._retry, self._outages[position], error, had_output=had_output)
            if delay is not None:
                self._retry_at[position] = now + delay
        elif isinstance(error, ContextOverflow) and self.can_postpone:
            self._postponed.add(position)
            self._untried.append(position)
        elif position == 0 and not any(self._outages):
            self._untried.clear()  # the backups are only for outages
        if self._untried:
            self._position = self._untried.pop(0)
            return 0
        if self._retry_at:
            self._position = min(self._retry_at, key=self._retry_at.__getitem__)
            return round(max(self._retry_at.pop(self._position) - now, 0), 6)
        # The first member's outage is the cause, whatever else was wrong with a backup.
        first = self._errors.get(0)
        if isinstance(first, ModelError) and first.retryable:
            error = first
        self._explain(error)
        raise error

    def _explain(self, raised: QiError) -> None:
        """Put each member's cause in the message of the error to raise, or else some advice."""
        errors = self._errors
        if len(errors) > 1 and not all(type(error) is RequestBlocked for error in errors.values()):
            causes = []
            for position in sorted(errors):
                name, cause = full_name(self._members[position]), str(errors[position]).rstrip(".")
                causes.append(f"{cause}." if name in cause else f"{name}: {cause}.")
            raised.args = (f"No model could answer. {' '.join(causes)}",)
        elif isinstance(raised, ModelError):
            add_advice(self._retry, raised)


@attrs.define(kw_only=True, eq=False, repr=False)
class Sender:
    """Sends the requests of one purpose, one at a time.

    The caller stores each reply that it gets. After an error or an abort, it must call
    `release_unstored` or `discard_unstored`, because `unstored` was paid for too.
    """

    hooks: Hooks
    ctx: Context
    purpose: str
    retry: Retry
    listener: Listener = attrs.Factory(Listener)
    append: Callable[[Json], Awaitable[None]] = attrs.Factory(
        lambda self: self.ctx.session._log.append, takes_self=True
    )
    """Stores an entry in the session."""
    is_optional: bool = False
    """Whether a failing hook raises `RequestBlocked`, because the turn can do without the reply."""

    model_name: str = attrs.field(init=False, default="")
    """The model that was asked last."""
    unstored: Reply | None = attrs.field(init=False, default=None)
    """A reply that was paid for and not returned, with as much of it as had arrived."""
    has_output: bool = attrs.field(init=False, default=False)
    """Whether the last try produced any output."""
    _has_sent: bool = attrs.field(init=False, default=False)
    _outage: tuple[Model, QiError] | None = attrs.field(init=False, default=None)
    """The model that failed last and its error, until the next request is sent."""
    _seconds: float = attrs.field(init=False, default=0)

    async def ask(self, model: Model, ask: Try) -> Reply:
        """Call `ask` for each try, with the model or one of its members, until it has a reply."""
        failover, failures = _Failover(model, self.retry), 0
        self._outage = None
        while True:
            member, self.has_output, self._has_sent = failover.member, False, False
            try:
                reply = await ask(member, failover.can_postpone)
            except (ModelError, ConfigError) as error:
                delay = failover.move_on(error, had_output=self.has_output)
                await self.discard_unstored()
                if self._has_sent:  # or else the member was merely passed over
                    failures += 1
                    self.listener.retrying(failures, delay, error)
                    self._outage = member, error
                await asyncio.sleep(delay)
            else:
                failover.succeed()
                self.unstored = None
                return reply

    async def send(
        self,
        model: Model,
        profile: Profile,
        request: Request,
        size: Callable[[], int] | None = None,
    ) -> Reply:
        """Send a request once, report its usage however that ends, and return the priced reply.

        Raises `RequestBlocked` if a guard answers `Stop`. `size` returns the request's tokens, if
        the caller has a better estimate than the request's text gives.
        """
        await self.discard_unstored()
        self.model_name, self.has_output = full_name(model), False
        await self._ask_guards(profile)
        self._announce_fallback(model)
        size = size or (lambda: estimate_request(request))
        attempt = _Attempt(model, profile, self.retry, self.listener)
        started_at, self._has_sent = time.monotonic(), True
        self.listener.sending()
        try:
            reply = await attempt.send(request)
        except (Exception, asyncio.CancelledError) as error:
            self._seconds = time.monotonic() - started_at
            self.has_output = attempt.has_output
            is_aborted = isinstance(error, asyncio.CancelledError)
            # A provider keeps working on a request that we give up, even if it has sent nothing.
            is_abandoned = (is_aborted or attempt.has_timed_out) and not is_unsent.get()
            if is_abandoned or attempt.has_output or attempt.is_counted:
                await self._report_unfinished(attempt, profile, size, is_aborted=is_aborted)
            raise
        self._seconds = time.monotonic() - started_at
        profile.record_cost(reply)
        self.unstored = counted = reply  # until `ask` returns it
        if self.hooks[Specs.qi_usage]:
            if not reply.tokens.get("prompt_tokens"):  # or a server that counts nothing is free
                counted = attrs.evolve(reply, notes={})
                estimate_usage(counted, profile, size(), attempt.written())
            await self._report(counted)
        return reply

    async def _report_unfinished(
        self, attempt: _Attempt, profile: Profile, size: Callable[[], int], *, is_aborted: bool
    ) -> None:
        self.unstored = reply = attempt.partial()
        if attempt.is_counted:
            profile.record_cost(reply)
        else:
            estimate_usage(reply, profile, size(), attempt.written())
        try:
            await self._report(reply)
        except QiError as error:
            if not is_aborted:
                raise
            self.ctx.notify(str(error))  # in place of raising it, which would undo the abort

    # The hooks

    async def _ask_guards(self, profile: Profile) -> None:
        for guard in self.hooks[Specs.qi_check_request]:
            price = profile.prices[0][1] if profile.prices else None
            try:
                stop = await guard(
                    model=self.model_name, price=price, purpose=self.purpose, ctx=self.ctx
                )
            except QiError as error:
                raise self._hook_failure(error) from error.__cause__
            if stop:
                raise RequestBlocked(stop.reason)

    async def _report(self, reply: Reply) -> None:
        if self.hooks[Specs.qi_usage]:
            is_step = self.purpose == STEP and reply.finish_reason is not None
            usage = attrs.evolve(step_usage(reply), steps=int(is_step))
            await uninterrupted(self._call_usage_hooks(usage))

    async def _call_usage_hooks(self, usage: Usage) -> None:
        failures = []
        for hook in self.hooks[Specs.qi_usage]:  # one that fails must not keep it from the others
            try:
                await hook(usage=usage, model=self.model_name, purpose=self.purpose, ctx=self.ctx)
            except QiError as error:
                failures.append(error)
        if failures:
            raise self._hook_failure(failures[0])

    def _hook_failure(self, error: QiError) -> QiError:
        return RequestBlocked(str(error)) if self.is_optional else error

    # Replies that are no part of the conversation

    def release_unstored(self, reply: Reply) -> None:
        """Emit the usage of `unstored`, if there is one, which the caller stores as `reply`."""
        if self.unstored:
            self.unstored = None
            self.ctx._emit(self.side_call_event(reply, BROKEN_REPLY))

    async def discard_unstored(self) -> None:
        """Store only the usage of `unstored`, if there is such a reply."""
        if reply := self.unstored:
            self.unstored = None
            purpose = BROKEN_REPLY if self.purpose == STEP else self.purpose
            event = self.side_call_event(reply, purpose)
            try:
                await self.append(entry_format.side_call(reply, self.model_name, purpose))
            finally:
                self.ctx._emit(event)

    async def side_call(self, model: Model, ask: Try) -> Reply:
        """Return a reply as `ask` does, and emit `SideCall` for each paid try."""
        try:
            reply = await self.ask(model, ask)
        finally:
            with suppress(QiError):  # the error that left a reply unstored is the one to report
                await self.discard_unstored()
        self.ctx._emit(self.side_call_event(reply, self.purpose))
        return reply

    def side_call_event(self, reply: Reply, purpose: str) -> SideCall:
        """Return the event for the last try's reply."""
        return SideCall(
            session_id=self.ctx.session.id,
            purpose=purpose,
            model=self.model_name,
            usage=attrs.evolve(step_usage(reply), steps=0),
            duration_ms=round(self._seconds * 1000),
        )

    def _announce_fallback(self, following: Model) -> None:
        """Emit `FallingBack` if this model is asked because another has failed."""
        outage, self._outage = self._outage, None
        if outage is None or outage[0] is following:
            return
        failed, error = outage
        event = FallingBack(
            session_id=self.ctx.session.id,
            from_model=full_name(failed),
            to_model=full_name(following),
            reason=self.ctx.mask(str(error)),
            purpose=self.purpose,
        )
        self.ctx._emit(event)
