"""Fork notifications for stores, since a forked child holds none of its parent's leases."""

import functools
import os
import weakref

from qi_core._util import files


class ForkAware:
    """An object whose two methods are called around each `os.fork()`. See `watch_forks`."""

    def _before_fork(self) -> None:
        pass

    def _after_fork(self, *, in_child: bool) -> None:
        pass


_watchers: set[weakref.ref[ForkAware]] = set()
"""This is not a WeakSet, since one of those cannot be copied while another thread adds to it."""


def watch_forks(watcher: ForkAware) -> None:
    """Notify the watcher of each fork from now on, without keeping it alive."""
    _register_handlers()
    _watchers.add(weakref.ref(watcher, _watchers.discard))


@functools.cache
def _register_handlers() -> None:
    # Handlers run in reverse order before a fork. The one for file locks has to run last, because
    # our watchers wait for work that may still take a file lock. So it is registered first.
    files.guard_forks()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_notify_before,
            after_in_parent=functools.partial(_notify_after, in_child=False),
            after_in_child=functools.partial(_notify_after, in_child=True),
        )


def _live_watchers() -> list[ForkAware]:
    watchers = [reference() for reference in _watchers.copy()]
    return [watcher for watcher in watchers if watcher is not None]


def _notify_before() -> None:
    for watcher in _live_watchers():
        watcher._before_fork()


def _notify_after(*, in_child: bool) -> None:
    for watcher in _live_watchers():
        watcher._after_fork(in_child=in_child)
