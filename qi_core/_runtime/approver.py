"""Putting a waiting call to a host that is present."""

import asyncio
from typing import Any

from qi_core._context import Context
from qi_core._hooks.specs import Deny
from qi_core._runtime.terms import Approve
from qi_core._session.pending import PendingCall, decision_on
from qi_core._tools import context_argument
from qi_core._util.aio import call_off_loop, describe, is_own_cancellation
from qi_core._util.json import Json


async def consult(approve: Approve, call: PendingCall, ctx: Context) -> Json | None:
    """Return the entry of the callback's decision. With None, the call goes on waiting."""
    seconds = ctx.limits.approval_timeout
    try:
        async with asyncio.timeout(seconds) as deadline:
            extra = {name: ctx} if (name := context_argument(approve)) else {}
            return _decision(await call_off_loop(approve, call, **extra), call, ctx.session.id)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if is_own_cancellation(error):
            raise
        problem = f"took over {seconds:g} s" if deadline.expired() else f"failed: {describe(error)}"
        ctx.notify(f"The call to {call.name} still waits, since the approve= callback {problem}")
        return None


def _decision(verdict: Any, call: PendingCall, session_id: str) -> Json | None:
    match verdict:
        case None:
            return None
        case Deny():
            return decision_on(call, session_id, False, verdict.reason, None)
        case bool():
            return decision_on(call, session_id, verdict, None, None)
        case str() if call.question is not None:
            return decision_on(call, session_id, True, None, verdict)
    expected = "True" if call.question is None else "the answer"
    raise TypeError(
        f"it returned {type(verdict).__name__}. Return {expected}, False, Deny or None."
    )
