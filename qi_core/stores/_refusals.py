"""The refusals of the store contract, in the same words for every store."""

import errno

from qi_core.errors import Conflict, SessionBusy, SessionExists, SessionNotFound


def not_found(id: str) -> SessionNotFound:
    return SessionNotFound(f"There is no session {id} in this store. Check the id and the store.")


def exists(id: str) -> SessionExists:
    return SessionExists(f"Session {id} exists already. Open it, or choose another id.")


def busy(id: str, more: str = "") -> SessionBusy:
    return SessionBusy(f"Session {id} is in use by another run. Wait for it to end.{more}")


def remedy(error: Exception, usual: str) -> str:
    """Say what to do about a failure to use a file."""
    if getattr(error, "errno", None) != errno.EMFILE:
        return usual
    return (
        "Each running session keeps up to three files and sockets open. "
        "Raise this process's limit (ulimit -n), or run fewer sessions at once."
    )


def conflict(id: str, revision: int, expect: int) -> Conflict:
    return Conflict(
        f"Session {id} has {revision} entries, not {expect}: another program wrote to it. "
        "Run again to go on from what it wrote."
    )
