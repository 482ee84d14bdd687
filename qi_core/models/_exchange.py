"""Sends a request to a model and waits for the whole reply.

This is the only place with deadlines and with the rule for retries, so every model gets the same.
"""

import asyncio
import math
import random
import time
from collections.abc import Awaitable
from contextlib import aclosing

import attrs

from qi_core._limits import Retry
from qi_core._messages import Reply, Request
from qi_core._protocols import Model
from qi_core._util.aio import describe_error
from qi_core._util.text_and_json import valid_unicode
from qi_core.errors import ModelError, QiError
from qi_core.models._assembler import Assembler, CallPiece, error_for_reason, is_failure
from qi_core.models._profile import Profile, full_name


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

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        """Learn that an attempt failed and will be repeated. Its output is discarded."""

    def waiting(self, seconds: float) -> None:
        """Learn that the first token has not arrived after this many seconds."""


def retry_delay(
    retry: Retry, failures: int, error: ModelError, *, had_output: bool
) -> float | None:
    """Return the seconds to wait before retrying, or None if we should not retry."""
    max_retries = retry.max_retries
    if had_output and retry.stream_retries is not None:
        max_retries = retry.stream_retries
    if not error.retryable or failures > max_retries:
        return None
    if error.retry_after is None:
        backoff: float = min(retry.base_delay * 2 ** min(failures - 1, 30), retry.max_delay)
        return backoff * random.uniform(0.75, 1)
    return error.retry_after if error.retry_after <= retry.max_delay else None


def add_advice(retry: Retry, error: ModelError) -> None:
    """Say what to do about an error that is not retried, if a later request may succeed."""
    if not error.retryable:
        return
    if error.retry_after is not None and error.retry_after > retry.max_delay:
        error.args = (f"{error} It asks for a wait of {error.retry_after:.0f} s; try then.",)
    else:
        error.args = (f"{error} Check the endpoint, or try again later.",)


class Exchange:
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
