"""Running with nobody to ask: calls are refused, and only a signal interrupts."""

import asyncio
import signal
from collections.abc import Callable

from qi_cli._plans import plan_in
from qi_core import Deny, PendingCall


def refuse(call: PendingCall) -> Deny | None:
    """An `approve=`. Only a plan waits, since it is the turn's result."""
    if call.question is not None:
        return Deny("nobody is here to answer. Go on as seems best, and say what you assumed.")
    return None if plan_in(call) is not None else Deny("nobody is here to allow this.")


def on_signals(stop: Callable[[signal.Signals], None]) -> None:
    """Have the running loop call that at each signal that asks us to end."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
