"""The `qi` command, which parses arguments and draws output on top of qi_core's public API.

`main` parses the command line with `_arguments`, installs the crash guard of `_crash`, and calls
`run(arguments)` in one of these modules:

- `_interactive`: a chat, in `_tui` or in the plain lines of `_classic`.
- `_headless`: `qi -p`.
- `_subcommands`: `qi init`, `qi sessions` and the others that the library runs, and `--export`.
- `_exec`, `_acp`, `_worker`, `_eval`, `_audit` and `_dashboard`: the subcommand of that name.
"""

import gc
import signal
import time
from argparse import Namespace


def main() -> int:
    """Run the command line, and return its exit code."""
    # Start-up creates many objects and little garbage, so collecting would only waste time.
    gc.set_threshold(300_000)
    started_at = time.monotonic()
    try:
        # Imported here, so that an early Ctrl+C gives no traceback and --help loads no library.
        from qi_cli._arguments import parse

        arguments = parse()
        arguments.started_at = started_at

        from qi_cli._crash import CrashGuard

        guard = CrashGuard(arguments)
        arguments.crash_guard = guard
        return guard.run(lambda: _run(arguments))
    except KeyboardInterrupt:
        return 130
    finally:
        # The exit may wait for the last traces, and a Ctrl+C then must not print a traceback.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()  # This skips the collection at exit.


def _run(arguments: Namespace) -> int:
    """Run the chosen module, and turn an expected error into a message and an exit code."""
    import importlib
    import logging

    from qi_cli import _output
    from qi_core.errors import ConfigError, InvalidInput, QiError

    # Without a handler, Python would print the SDKs' tracebacks for failures that we report anyway.
    for name in ("mcp", "client", "acp", "opentelemetry"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    if arguments.module in ("acp", "worker", "eval", "dashboard"):  # These run for a long time.
        gc.set_threshold(10_000)
    try:
        code: int = importlib.import_module(f"qi_cli._{arguments.module}").run(arguments)
    except (QiError, _output.StdoutError) as error:
        _output.print_notice(str(error))
        return 2 if isinstance(error, ConfigError | InvalidInput) else 1
    return code
