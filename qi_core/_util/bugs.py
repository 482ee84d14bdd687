"""Logs the unexpected exceptions of a host's tools and hooks, and raises them in its tests."""

import logging
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import ClassVar

from qi_core._util.aio import describe_error
from qi_core._util.redaction import Mask

_LOGGED = "_qi_core_logged"


def log_bug(
    what: str, error: BaseException, *, session_id: str | None, mask: Mask, keys: Iterable[str]
) -> None:
    """Log an exception with its traceback. `what` starts a sentence, such as "The tool add"."""
    # The logger has no handler of ours, so that Python prints the record if the host has none.
    logging.getLogger("qi_core").error(
        "%s failed in session %s." if session_id else "%s failed.",
        *([what, session_id] if session_id else [what]),
        exc_info=safe_to_log(error, mask, keys),
        extra={"qi_session_id": session_id},
    )
    vars(error)[_LOGGED] = True
    if test := RaisingTest.current:
        test.add(error)


def is_logged(error: BaseException) -> bool:
    """Return whether `log_bug` has logged this exception."""
    return _LOGGED in vars(error)


def safe_to_log(error: BaseException, mask: Mask = str, keys: Iterable[str] = ()) -> BaseException:
    """Return a copy of an exception without these keys, the environment's, or any lookalikes."""
    from qi_core._util.masked_errors import masked_copy  # most processes never need these
    from qi_core.masking import Masker

    masker = Masker(shapes=True, broad=True)
    masker.learn([dict(os.environ), *({"key": key} for key in keys)])
    return masked_copy(error, lambda text: masker.mask(mask(text)))


class RaisingTest:
    """The exceptions inside one block of `raise_exceptions()` that have not been raised yet."""

    current: ClassVar["RaisingTest | None"] = None
    """The innermost block. It holds for the whole process, since a test's client may run the
    program in another thread."""

    def __init__(self) -> None:
        self.unraised: list[Exception] = []

    def add(self, error: BaseException) -> None:
        """Hand an exception to the run that it happened in, or else keep it for the block's end."""
        if not isinstance(error, Exception):  # such as SystemExit, which would end the test run
            cause, error = error, RuntimeError(f"A tool or a hook raised {describe_error(error)}")
            error.__cause__ = cause
        run = _current_run.get()
        if run and run.is_open:
            if run.error is None:
                run.error = error
            run.abort()
        else:
            self.unraised.append(error)


class RaisingRun:
    """A run that ends with the first unexpected exception in it, or in one of its subagents."""

    def __init__(self, abort: Callable[[], None]) -> None:
        """Take the exceptions of the current task, and of the tasks that it starts."""
        self.abort = abort
        self.error: Exception | None = None
        self.is_open = True
        _current_run.set(self)


_current_run: ContextVar[RaisingRun | None] = ContextVar("qi_core.raising_run", default=None)


def raise_in_tests(error: BaseException) -> None:
    """Raise an exception that was logged outside a run, if a test has asked for that."""
    test = RaisingTest.current
    if test and test.unraised and test.unraised[-1] is error:
        raise test.unraised.pop()
