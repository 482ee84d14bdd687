"""Helpers for runs with no user present, which deny approvals and stop only on a signal."""

import asyncio
import signal
from collections.abc import Callable

from qi_cli._plans import plan_in
from qi_core import Deny, PendingCall


def deny_unless_plan(call: PendingCall) -> Deny | None:
    """Deny a call, as an `approve=` callback. A plan stays pending, as the turn's result."""
    if call.question is not None:
        return Deny("nobody is here to answer. Go on as seems best, and say what you assumed.")
    return None if plan_in(call) is not None else Deny("nobody is here to allow this.")


def handle_stop_signals(stop: Callable[[signal.Signals], None]) -> None:
    """Have the running loop call `stop` on SIGHUP, SIGINT and SIGTERM."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # Keep ignoring it, as nohup asks.
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
