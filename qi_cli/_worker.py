"""`qi worker`: run queued turns until a signal says to stop."""

import asyncio
import logging
import os
import pkgutil
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from qi_cli._output import inert, say
from qi_core import load_runtime
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.stores import PostgresStore, open_store
from qi_core.workers import Worker


def run(arguments: Namespace) -> int:
    try:
        os.chdir(arguments.cd or ".")
    except OSError as error:
        raise ConfigError(f"Cannot work in {arguments.cd}: {error.strerror}.") from None
    logger = logging.getLogger("qi_core.workers")
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(_Safe(arguments.guard.mask))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # The worker says so itself when the database is away, and once.
    logging.getLogger("psycopg").addHandler(logging.NullHandler())
    asyncio.run(_work(arguments))
    return 0


class _Safe(logging.Formatter):
    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__("%(asctime)s %(message)s")
        self._mask = mask

    def format(self, record: logging.LogRecord) -> str:
        return inert(self._mask(super().format(record)))


async def _work(arguments: Namespace) -> None:
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(_store(arguments))
        if arguments.function:
            build = _imported(arguments.function)
        else:
            given = {name: getattr(arguments, name) for name in ("model", "sandbox", "trust")}
            given["extensions"] = [arguments.guard.witness]
            runtime = await stack.enter_async_context(load_runtime(store=store, **given))
            await runtime.model_for()  # now, or it would fail every job that it takes
            build = lambda session, context: nullcontext(runtime)  # noqa: E731
        options = {name: getattr(arguments, name) for name in ("queue", "concurrency", "tries")}
        worker, waits = Worker(store, build, **options), [arguments.drain]

        def stop() -> None:
            if seconds := waits.pop() if waits else 0:
                say(f"Running turns have {seconds:g} s to end. Another signal hands them back now.")
            worker.stop(timeout=seconds)

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await worker.run()


def _store(arguments: Namespace) -> PostgresStore:
    url = arguments.store
    if url is None and (layers := Config(".", trust=arguments.trust).layers("sessionStore")):
        url = layers[-1].read(str, "sessionStore")
    if not isinstance(store := url and open_store(url), PostgresStore):
        raise ConfigError(
            "qi worker needs PostgreSQL. Give --store postgresql://host/database, or set "
            "QI_SESSION_STORE."
        )
    return store


def _imported(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot load {name}: {error}. Give it as MODULE:FUNCTION.") from None
