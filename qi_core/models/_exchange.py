"""One request to a model, to its end: the only place with retries and deadlines."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable
from contextlib import aclosing
from functools import partial

from qi_core._limits import Retry
from qi_core._messages import Reply, Request
from qi_core._protocols import Model
from qi_core._util.aio import describe
from qi_core._util.json import clean
from qi_core.errors import ModelError, QiError
from qi_core.models._assembler import Assembler, error_for, is_failure
from qi_core.models._profile import Profile, full_name


class Listener:
    """Hears a reply as it comes, and by itself does nothing about it."""

    def output(self, thinking: str, text: str) -> Awaitable[None] | None:
        """The model has sent something. Return an awaitable to hold the stream until it is done."""
        return None

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        """What came so far is void."""

    def waiting(self, seconds: float) -> None:
        """There is no first token after this long."""


class Exchange:
    """Asks one model, one request at a time."""

    def __init__(self, model: Model, profile: Profile, retry: Retry, listener: Listener) -> None:
        self._model = model
        self._retry = retry
        self._listener = listener
        self._notices = sorted(seconds for seconds in retry.wait_notices if seconds > 0)
        self._total = retry.total_timeout or math.inf
        self._new_assembler = partial(Assembler, splits_tags=profile.uses_think_tags)
        self._assembler = self._new_assembler()
        self._failed = False
        self._began = self._heard = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def has_output(self) -> bool:
        """Whether anything came of a request that failed."""
        return self._assembler.has_output

    def partial(self) -> Reply:
        """Return what has come of a request that failed or was cancelled, without its calls."""
        self._assembler.finish_reason = None
        return self._assembler.reply()

    async def complete(self, request: Request) -> Reply:
        """Return a reply that has a finish reason, or raise the last try's ModelError."""
        attempt = 0
        if self._failed:
            self._assembler, self._failed = self._new_assembler(), False
        while True:
            try:
                await self._try(request)
            except ModelError as error:
                attempt, self._failed = attempt + 1, True
                delay = self._delay(attempt, error)
                self._assembler = self._new_assembler()
                self._listener.retrying(attempt, delay, error)
                await asyncio.sleep(delay)
            else:
                reply, self._assembler = self._assembler.reply(), self._new_assembler()
                return reply

    def _delay(self, attempt: int, error: ModelError) -> float:
        """Return how long to wait before the next try, or raise the error if there is none."""
        retry = self._retry
        if not error.retryable:
            raise error
        most = retry.stream_retries if self._assembler.has_output else None
        if attempt > (retry.max_retries if most is None else most):
            error.args = (f"{error} Check the endpoint, or try again later.",)
            raise error
        if error.retry_after is None:
            backoff: float = min(retry.base_delay * 2 ** min(attempt - 1, 30), retry.max_delay)
            return backoff * random.uniform(0.75, 1)
        if error.retry_after > retry.max_delay:
            error.args = (f"{error} It asks for a wait of {error.retry_after:.0f} s; try then.",)
            raise error
        return error.retry_after

    async def _try(self, request: Request) -> None:
        name = full_name(self._model)
        try:
            async with asyncio.timeout(None) as deadline:
                self._began = self._heard = time.monotonic()
                self._watch(deadline, self._notices)
                await self._read(request)
        except ModelError:
            # With the finish reason in, only the usage can be missing: no cause to pay again.
            if is_failure(self._assembler.finish_reason):
                raise
        except QiError:
            raise
        except Exception as error:
            if not deadline.expired():
                raise ModelError(f"{name} failed: {describe(error)}") from error
            if not self._assembler.finish_reason:
                why = f"sent nothing for {self._retry.idle_timeout:g} s"
                if self._began + self._total <= self._heard + self._retry.idle_timeout:
                    why = f"did not finish its reply in {self._total:g} s"
                raise ModelError(f"{name} {why}.", retryable=True) from None
        finally:
            if self._watchdog:
                self._watchdog.cancel()
        if is_failure(self._assembler.finish_reason, has_calls=self._assembler.has_calls):
            raise error_for(name, self._assembler.finish_reason)

    async def _read(self, request: Request) -> None:
        assembler, clock = self._assembler, time.monotonic
        async with aclosing(self._model.stream(request)) as chunks:
            async for chunk in chunks:
                thinking, text = assembler.add(chunk)
                if text or assembler.has_output:
                    pause = self._listener.output(thinking and clean(thinking), clean(text))
                    if pause is not None:
                        self._heard = math.inf  # our own wait is not the model's silence
                        await pause
                self._heard = clock()

    def _watch(self, deadline: asyncio.Timeout, notices: list[float]) -> None:
        # Moving a timer for each chunk would cost more than the chunk. This one looks back.
        loop, now = asyncio.get_running_loop(), time.monotonic()
        due = min(min(self._heard, now) + self._retry.idle_timeout, self._began + self._total)
        if due <= now:
            deadline.reschedule(loop.time())
            return
        if not self._assembler.has_output:
            while notices and self._began + notices[0] <= now:
                self._listener.waiting(notices[0])
                notices = notices[1:]
            if notices:
                due = min(due, self._began + notices[0])
        self._watchdog = loop.call_later(due - now, self._watch, deadline, notices)
