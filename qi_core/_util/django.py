"""Lends Django's database connections to the threads that run a host's plain functions.

Django keeps a connection for each thread, and we start a thread for each call. We reuse the
connections and not the threads, so nothing else that a thread holds can reach the next call.

This module is imported only once the host has imported Django's ORM.
"""

import atexit
import contextvars
import functools
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

import asgiref.sync
from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

_MAX_IDLE = 16
_IDLE_SECONDS_IN_RUN = 60
"""How long connections wait for the next call of a run, which may be waiting for the model."""
_IDLE_SECONDS = 1
"""How long they wait after the run. Django's test runner ends by dropping the database, and
PostgreSQL gives other connections five seconds to go."""
_POLL_SECONDS = 0.5

_WAYS_PAST_THE_ORM = frozenset(
    {"cursor", "chunked_cursor", "create_cursor", "_cursor", "connection"}
    | {"schema_editor", "execute_wrapper", "execute_wrappers"}
)
"""The attributes of Django's connection with which code can leave anything on it, as `SET` does."""
_ORM_MODULES = (
    "django.db.backends.",
    "django.db.models.sql.compiler",
    "django.db.transaction",
    "django.contrib.gis.db.backends.",
    "django.contrib.postgres.signals",
    "django.test.testcases",
    __name__,
)
"""The modules that use those attributes only for the ORM's own work. `.raw()` is in another."""

_is_blocking_call = contextvars.ContextVar("qi_core.is_blocking_call", default=False)


class SessionLog(Protocol):
    """The session for which a function of the host's is called."""

    stored: bool
    has_lease: bool


def has_database() -> bool:
    """Return whether Django has been set up, with settings that name a database."""
    if not apps.ready:
        return False
    engines = (database["ENGINE"] for database in connections.settings.values())
    return any(engine != "django.db.backends.dummy" for engine in engines)


def call_with_connections(function: Callable[[], Any], session: SessionLog | None) -> Any:
    """Call a function in a thread of its own, with connections that earlier calls have opened."""
    # asgiref shows a request's `Local` values, such as its time zone, only to the threads that
    # it has moved them to. It has no public way to do that.
    if move_locals_here := getattr(asgiref.sync, "_restore_context", None):
        move_locals_here(contextvars.copy_context())
    pool = _pool()
    lent = pool.take(session)
    try:
        lent.bind()
        return function()
    finally:
        lent.unbind()
        pool.put_back(lent)


def leave_request_thread() -> None:
    """Keep this task's `sync_to_async` calls off the request's thread, which waits for the task."""
    _is_blocking_call.set(True)
    SyncToAsync.thread_sensitive_context.set(None)  # type: ignore[arg-type]


async def with_own_orm_thread(run: Awaitable[None]) -> None:
    """Await a run. In a blocking call, the ORM's async methods get a thread as in a request.

    They would otherwise share one thread with the whole process, whose connection nobody closes.
    """
    if not _is_blocking_call.get():
        return await run
    scope = ThreadSensitiveContext()
    SyncToAsync.thread_sensitive_context.set(scope)
    try:
        await run
    finally:
        if executor := SyncToAsync.context_to_thread_executor.pop(scope, None):
            with suppress(RuntimeError):  # The interpreter is exiting.
                executor.submit(connections.close_all)
            executor.shutdown(wait=False)


class _Connections:
    """A connection to each database, which one thread uses at a time. Each opens at first use."""

    def __init__(self) -> None:
        self.session: SessionLog | None = None
        """The session whose call had these connections last."""
        self.idle_since = 0.0
        self._by_alias: dict[str, Any] = {}

    @property
    def is_open(self) -> bool:
        return any(wrapper.connection is not None for wrapper in self._by_alias.values())

    @property
    def is_private(self) -> bool:
        """Whether they may hold something of that session's, so that no other may have them."""
        return any(wrapper.qi_is_private for wrapper in self._by_alias.values())

    @property
    def is_expired(self) -> bool:
        is_in_run = self.session and self.session.stored and self.session.has_lease
        seconds = _IDLE_SECONDS_IN_RUN if is_in_run else _IDLE_SECONDS
        return time.monotonic() - self.idle_since > seconds

    def bind(self) -> None:
        """Make these the current thread's connections."""
        for alias, settings in list(connections.settings.items()):
            wrapper = self._by_alias.get(alias)
            if wrapper is not None and wrapper.settings_dict is settings:
                # Django tests the connection before the first query, and replaces a dead one.
                wrapper.health_check_enabled, wrapper.health_check_done = True, False
                connections[alias] = wrapper
            else:
                self._replace(alias)

    def unbind(self) -> None:
        """Close each connection that is not fit for another call."""
        for wrapper in connections.all(initialized_only=True):
            if wrapper not in self._by_alias.values():
                _close(wrapper)
            elif wrapper.connection is None or not _reset(wrapper):
                _close(self._by_alias.pop(wrapper.alias))

    def close(self) -> None:
        while self._by_alias:
            _close(self._by_alias.popitem()[1])

    def _replace(self, alias: str) -> None:
        if alias in self._by_alias:
            _close(self._by_alias.pop(alias))
        with suppress(ImproperlyConfigured):  # A call that uses this database gets the error.
            wrapper = self._by_alias[alias] = connections[alias]
            wrapper.inc_thread_sharing()
            wrapper.execute_wrappers.append(_watch_for_set_config)
            wrapper.__class__ = _watched(wrapper.__class__)


@functools.cache
def _watched(backend: Any) -> Any:
    """Return a subclass of a connection's class, which notes any use that is not the ORM's."""

    class Watched(backend):  # type: ignore[misc]
        # Another package's backend may remember a tenant by itself.
        qi_is_private = not backend.__module__.startswith("django.")

        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":  # Django sends this as the sender of `connection_created`.
                return backend
            if name in _WAYS_PAST_THE_ORM:
                asking_module = sys._getframe(1).f_globals.get("__name__", "")
                if not asking_module.startswith(_ORM_MODULES):
                    self.qi_is_private = True
            return super().__getattribute__(name)

    return Watched


def _watch_for_set_config(
    execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
) -> Any:
    """Note an ORM expression that changes one of PostgreSQL's settings."""
    if "set_config" in str(sql).lower():
        context["connection"].qi_is_private = True
    return execute(sql, params, many, context)


def _reset(wrapper: Any) -> bool:
    """Prepare an open connection for the next call, and return whether that was possible."""
    settings = wrapper.settings_dict
    is_in_transaction = wrapper.in_atomic_block or wrapper.autocommit != settings["AUTOCOMMIT"]
    # With Django's default age of 0, no connection would ever serve a second call.
    is_too_old = settings["CONN_MAX_AGE"] and time.monotonic() >= (wrapper.close_at or 0)
    has_own_pool = settings["OPTIONS"].get("pool")
    if is_in_transaction or is_too_old or has_own_pool or wrapper.errors_occurred:
        return False
    if wrapper.health_check_done:  # The call has used it.
        wrapper.queries_log.clear()
        try:
            wrapper.rollback()  # Django does not know of a transaction that raw SQL began.
        except Exception:
            return False
    return True


def _close(wrapper: Any) -> None:
    with suppress(Exception):  # The server may be gone.
        wrapper.close()


class _Pool:
    """The open connections that no call is using. A thread closes those that stay unused."""

    def __init__(self) -> None:
        self._idle: list[_Connections] = []
        self._lock = threading.Lock()
        self._has_closer = False
        self._process = os.getpid()
        atexit.register(self._close_all)

    def take(self, session: SessionLog | None) -> _Connections:
        """Return the session's own connections, or else shared ones, or else new ones."""
        with self._lock:
            own = [idle for idle in self._idle if session and idle.session is session]
            usable = own or [idle for idle in self._idle if not idle.is_private]
            if usable:
                self._idle.remove(usable[-1])
        taken = usable[-1] if usable else _Connections()
        taken.session = session
        return taken

    def put_back(self, returned: _Connections) -> None:
        if not returned.is_open or (returned.is_private and returned.session is None):
            returned.close()
            return
        returned.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(returned)
            oldest = self._idle.pop(0) if len(self._idle) > _MAX_IDLE else None
            needs_closer, self._has_closer = not self._has_closer, True
        if oldest:
            oldest.close()
        if needs_closer:
            with suppress(RuntimeError):  # The interpreter is exiting.
                threading.Thread(target=self._close_expired, name="qi django", daemon=True).start()

    def _close_expired(self) -> None:
        has_idle = True
        while has_idle:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                expired = [idle for idle in self._idle if idle.is_expired]
                self._idle = [idle for idle in self._idle if idle not in expired]
                has_idle = self._has_closer = bool(self._idle)
            for idle in expired:
                idle.close()

    def _close_all(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                remaining, self._idle = self._idle, []
            for idle in remaining:
                idle.close()


_pools_by_process: dict[int, _Pool] = {}
"""A forked child must neither use nor close its parent's connections, so it has its own pool."""


def _pool() -> _Pool:
    pid = os.getpid()
    return _pools_by_process.get(pid) or _pools_by_process.setdefault(pid, _Pool())
