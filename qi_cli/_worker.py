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

from qi_cli._output import escape_controls, print_notice
from qi_core import load_runtime
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.stores import PostgresStore, open_store
from qi_core.workers import Worker


def run(arguments: Namespace) -> int:
    """Run the worker, and return the exit code."""
    try:
        os.chdir(arguments.cd or ".")
    except OSError as error:
        raise ConfigError(f"Cannot work in {arguments.cd}: {error.strerror}.") from None
    logger = logging.getLogger("qi_core")
    logger.removeHandler(arguments.crash_guard)
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    handler.setFormatter(_MaskingFormatter(arguments.crash_guard.mask))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # The worker itself reports a database outage, and only once.
    logging.getLogger("psycopg").addHandler(logging.NullHandler())
    asyncio.run(_run_worker(arguments))
    return 0


class _MaskingFormatter(logging.Formatter):
    """A log formatter that masks keys and escapes control characters."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__("%(asctime)s %(message)s")
        self._mask = mask

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(self._mask(super().format(record)))


async def _run_worker(arguments: Namespace) -> None:
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(_open_store(arguments))
        if arguments.function:
            build = _import_function(arguments.function)
        else:
            flags = {name: getattr(arguments, name) for name in ("model", "sandbox", "trust")}
            flags["extensions"] = [arguments.crash_guard.context]
            runtime = await stack.enter_async_context(load_runtime(store=store, **flags))
            await runtime.model_for()  # Without a model, fail now and not on every job.
            build = lambda session, context: nullcontext(runtime)  # noqa: E731
        options = {name: getattr(arguments, name) for name in ("queue", "concurrency", "tries")}
        worker = Worker(store, build, **options)
        drain_seconds = arguments.drain

        def stop() -> None:
            nonlocal drain_seconds
            seconds = drain_seconds
            drain_seconds = 0  # A second signal stops the worker at once.
            if seconds:
                print_notice(
                    f"Running turns have {seconds:g} s to end. Another signal hands them back now."
                )
            worker.stop(timeout=seconds)

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await worker.run()


def _open_store(arguments: Namespace) -> PostgresStore:
    url = arguments.store
    if url is None and (layers := Config(".", trust=arguments.trust).layers("sessionStore")):
        url = layers[-1].read(str, "sessionStore")
    store = open_store(url) if url else None
    if not isinstance(store, PostgresStore):
        raise ConfigError(
            "qi worker needs PostgreSQL. Give --store postgresql://host/database, or set "
            "QI_SESSION_STORE."
        )
    return store


def _import_function(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot load {name}: {error}. Give it as MODULE:FUNCTION.") from None
