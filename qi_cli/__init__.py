"""The `qi` command: it parses arguments and draws. The rest is qi_core's public API."""

__version__ = "0.1.0"


def main() -> int:
    """Run the command line, and return its exit code."""
    try:
        # Imported here, so that an early Ctrl+C gives no traceback and --help loads no library.
        from qi_cli._arguments import parse

        arguments = parse()
        from qi_cli._headless import run

        return run(arguments)
    except KeyboardInterrupt:
        return 130
