"""The process: finding the data, listening on a loopback port, and stopping."""

import errno
import logging
import os
import signal
import socket
import threading
import webbrowser
from argparse import Namespace
from collections.abc import Sequence
from contextlib import aclosing

import uvicorn

from qi_cli._dashboard.pages import Pages
from qi_cli._dashboard.reading import ReadOnly
from qi_cli._dashboard.showing import Screen
from qi_cli._dashboard.site import site
from qi_cli._output import say, show
from qi_cli._stores import LoadedConfig, check_store_exists
from qi_core import Sessions, load_runtime
from qi_core.errors import ConfigError
from qi_core.extensions import AuditLog


async def serve(flags: Namespace, ports: Sequence[int]) -> None:
    """Serve on the first of the ports that is free, until SIGINT or SIGTERM."""
    # Their complaints come with tracebacks, and the pages already say what has failed.
    for name in ("uvicorn", "psycopg"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    settings = LoadedConfig()
    # The runtime finds the store just as `qi` does. It is never entered, so it starts nothing.
    loaded = load_runtime(store=flags.store, extensions=[settings], provision=False)
    async with aclosing(loaded) as runtime:
        config = settings.config
        check_store_exists(runtime.sessions.store, config)
        screen = Screen(config, text=flags.text)
        pages = Pages(
            screen,
            sessions=Sessions(ReadOnly(runtime.sessions.store)),
            audit=AuditLog(flags.audit_dir) if flags.audit_dir else AuditLog.from_config(config),
            evals=config.project / ".qi" / "evals",
        )
        server = uvicorn.Server(
            uvicorn.Config(
                site(pages, screen),
                lifespan="off",
                ws="none",
                log_config=None,
                server_header=False,
                timeout_graceful_shutdown=1,
            )
        )
        # uvicorn raises a signal again once it has stopped, which must not skip our own closing.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _listen(flags.host, ports) as listener:
            _announce(flags, listener.getsockname()[1])
            await server.serve([listener])


def _listen(host: str, ports: Sequence[int]) -> socket.socket:
    # Never the name localhost, which a hosts file can point at any address.
    address, family = (host, socket.AF_INET6) if host == "::1" else ("127.0.0.1", socket.AF_INET)
    for port in ports:
        try:
            return socket.create_server((address, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}. "
                    "Give another --host or --port."
                ) from None
    busy = f"Ports {ports[0]} to {ports[-1]} are" if ports[1:] else f"Port {ports[0]} is"
    raise ConfigError(f"{busy} in use. Give another with --port, or --port 0 for any.")


def _announce(flags: Namespace, port: int) -> None:
    url = f"http://{'[::1]' if flags.host == '::1' else flags.host}:{port}/"
    show(url)
    if flags.text:
        say("With --text, every user of this machine can read your sessions there.")
    say("The dashboard is running. Ctrl+C ends it.")

    def browse() -> None:
        if not webbrowser.open(url):
            say("No browser could be started. Open the address yourself.")

    if flags.open:  # in a thread, since some browsers return only when they are closed
        threading.Thread(target=browse, daemon=True).start()
