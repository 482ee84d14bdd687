"""`qi eval`: list, run and compare eval cases through `qi_core.evals`, and print the results."""

from argparse import Namespace

from qi_cli._eval.flags import parse


def run(arguments: Namespace) -> int:
    """Run the action, and return the exit code."""
    flags = parse(arguments.words)
    from qi_cli._eval.actions import ACTIONS  # Imported late, to keep --help fast.

    return ACTIONS[flags.action](flags)
