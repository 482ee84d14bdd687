"""Telling stores when the process forks, since a child has none of its parent's leases."""

import functools
import os
import weakref

from qi_core._util import files


class ForkAware:
    """An object whose methods are called around each `os.fork()`, once it calls `watch_forks`."""

    def _before_fork(self) -> None:
        pass

    def _after_fork(self, *, in_child: bool) -> None:
        pass


_watchers: set[weakref.ref[ForkAware]] = set()
"""Not a WeakSet, which cannot be copied while another thread adds to it."""


def watch_forks(watcher: ForkAware) -> None:
    _register()
    _watchers.add(weakref.ref(watcher, _watchers.discard))


@functools.cache
def _register() -> None:
    # First, so that its handler runs last before a fork: work that we wait for may take a lock.
    files.guard_forks()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before,
            after_in_parent=functools.partial(_after, in_child=False),
            after_in_child=functools.partial(_after, in_child=True),
        )


def _living() -> list[ForkAware]:
    return [watcher for ref in _watchers.copy() if (watcher := ref()) is not None]


def _before() -> None:
    for watcher in _living():
        watcher._before_fork()


def _after(*, in_child: bool) -> None:
    for watcher in _living():
        watcher._after_fork(in_child=in_child)
