"""The `qi` command: it parses arguments and draws. The rest is qi_core's public API."""

import gc
import signal
import time
from argparse import Namespace

__version__ = "0.1.0"


def main() -> int:
    """Run the command line, and return its exit code."""
    # Start-up makes many objects and little garbage, and the exit need not sweep either.
    gc.set_threshold(300_000)
    began = time.monotonic()
    try:
        # Imported here, so that an early Ctrl+C gives no traceback and --help loads no library.
        from qi_cli._arguments import parse

        arguments = parse()
        arguments.began = began

        from qi_cli._crash import Guard

        arguments.guard = guard = Guard(arguments)
        return guard.run(lambda: _run(arguments))
    except KeyboardInterrupt:
        return 130
    finally:
        # The exit may wait for the last traces, and a Ctrl+C then needs no traceback either.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()


def _run(arguments: Namespace) -> int:
    import importlib
    import logging

    from qi_cli import _output
    from qi_core.errors import ConfigError, InvalidInput, QiError

    # Or Python would print the SDKs' tracebacks, of failures that are reported in other ways.
    for name in ("mcp", "client", "acp", "opentelemetry"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    if arguments.module in ("acp", "worker", "eval", "dashboard"):  # where garbage piles up
        gc.set_threshold(10_000)
    try:
        code: int = importlib.import_module(f"qi_cli._{arguments.module}").run(arguments)
    except (QiError, _output.Unwritable) as error:
        _output.say(str(error))
        return 2 if isinstance(error, ConfigError | InvalidInput) else 1
    return code
