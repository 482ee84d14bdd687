"""`raise_exceptions`, which makes a test fail on a bug in a tool or a hook."""

from collections.abc import Iterator
from contextlib import contextmanager

from qi_core._util.bugs import RaisingTest


@contextmanager
def raise_exceptions() -> Iterator[None]:
    """Make runs inside the `with` block raise the unexpected exceptions that they would only log.

    The first such exception stops its run as an abort does, so the session stays usable. The run
    then raises the exception itself, even if it came from a subagent or an observer. One that no
    run can raise, such as that of a subagent that outlives its turn, is raised when the block
    ends. The block applies to every thread of the process.
    """
    outer, test = RaisingTest.current, RaisingTest()
    RaisingTest.current = test
    try:
        yield
    finally:
        RaisingTest.current = outer
        if test.unraised:
            raise test.unraised[0]
