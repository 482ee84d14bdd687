"""The `qi` command: it parses arguments and draws. The rest is qi_core's public API."""

import gc

__version__ = "0.1.0"


def main() -> int:
    """Run the command line, and return its exit code."""
    # Start-up makes many objects and little garbage, and the exit need not sweep either.
    gc.set_threshold(50_000)
    try:
        # Imported here, so that an early Ctrl+C gives no traceback and --help loads no library.
        from qi_cli._arguments import parse

        arguments = parse()
        from qi_cli._headless import run

        return run(arguments)
    except KeyboardInterrupt:
        return 130
    finally:
        gc.freeze()
