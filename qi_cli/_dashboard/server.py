"""The dashboard's process: finding the data, listening on a loopback port, and stopping."""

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

from qi_cli._dashboard.app import create_app
from qi_cli._dashboard.pages import Pages
from qi_cli._dashboard.read_only_store import ReadOnlyStore
from qi_cli._dashboard.renderer import Renderer
from qi_cli._output import print_notice, print_result
from qi_cli._startup import LoadedConfig, check_store_exists
from qi_core import Sessions, load_runtime
from qi_core.errors import ConfigError
from qi_core.extensions import AuditLog


async def serve(flags: Namespace, ports: Sequence[int]) -> None:
    """Serve on the first of the ports that is free, until SIGINT or SIGTERM."""
    # These libraries log tracebacks for failures that the pages already report.
    for name in ("uvicorn", "psycopg"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    settings = LoadedConfig()
    # The runtime finds the store just as `qi` does. It is never entered, so it starts nothing.
    loaded = load_runtime(store=flags.store, extensions=[settings], provision=False)
    async with aclosing(loaded) as runtime:
        config = settings.config
        check_store_exists(runtime.sessions.store, config)
        renderer = Renderer(config, shows_text=flags.text)
        pages = Pages(
            renderer,
            sessions=Sessions(ReadOnlyStore(runtime.sessions.store)),
            audit=AuditLog(flags.audit_dir) if flags.audit_dir else AuditLog.from_config(config),
            evals=config.project / ".qi" / "evals",
        )
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(pages, renderer),
                lifespan="off",
                ws="none",
                log_config=None,
                server_header=False,
                timeout_graceful_shutdown=1,
            )
        )
        # uvicorn raises the signal again after it stops, which must not skip closing the runtime.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _listen(flags.host, ports) as listener:
            _announce(flags, listener.getsockname()[1])
            await server.serve([listener])


def _listen(host: str, ports: Sequence[int]) -> socket.socket:
    """Return a socket that listens on the first free port."""
    # The name localhost is never resolved, since a hosts file can point it at any address.
    address = "::1" if host == "::1" else "127.0.0.1"
    family = socket.AF_INET6 if host == "::1" else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((address, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}. "
                    "Give another --host or --port."
                ) from None
    busy = f"Ports {ports[0]} to {ports[-1]} are" if len(ports) > 1 else f"Port {ports[0]} is"
    raise ConfigError(f"{busy} in use. Give another with --port, or --port 0 for any.")


def _announce(flags: Namespace, port: int) -> None:
    """Print the dashboard's address, and with `--open` start a browser."""
    host = "[::1]" if flags.host == "::1" else flags.host
    url = f"http://{host}:{port}/"
    print_result(url)
    if flags.text:
        print_notice("With --text, every user of this machine can read your sessions there.")
    print_notice("The dashboard is running. Ctrl+C ends it.")

    def browse() -> None:
        if not webbrowser.open(url):
            print_notice("No browser could be started. Open the address yourself.")

    if flags.open:  # This needs a thread, since some browsers block until they are closed.
        threading.Thread(target=browse, daemon=True).start()
