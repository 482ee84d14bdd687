"""`qi eval`: have the library list, run or compare, and draw what it returns."""

from argparse import Namespace

from qi_cli._eval.flags import parse


def run(arguments: Namespace) -> int:
    """Run the action, and return the exit code."""
    flags = parse(arguments.words)
    from qi_cli._eval.actions import ACTIONS

    return ACTIONS[flags.action](flags)
