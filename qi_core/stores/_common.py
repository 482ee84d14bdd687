"""What all the built-in stores share: closing, work in threads, and the wording of errors."""

import asyncio
import errno
import hashlib
from collections.abc import Callable
from typing import Self, TypeVar

from qi_core._store import SMALL_BYTES
from qi_core.errors import Conflict, SessionBusy, SessionExists, SessionNotFound

T = TypeVar("T")


class Closeable:
    """Gives a store `aclose` and `async with`, so that a program closes any store the same way."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close whatever the store has open. The store can still be used afterwards."""


async def in_thread_if(is_large: bool, work: Callable[[], T]) -> T:
    """Call `work` in a thread if it is large enough to block the event loop, or else directly."""
    return await asyncio.to_thread(work) if is_large else work()


async def blob_digest(data: bytes) -> str:
    """Return the SHA-256 of the bytes, in hex."""
    return await in_thread_if(len(data) > SMALL_BYTES, lambda: hashlib.sha256(data).hexdigest())


def not_found_error(id: str) -> SessionNotFound:
    return SessionNotFound(f"There is no session {id} in this store. Check the id and the store.")


def exists_error(id: str) -> SessionExists:
    return SessionExists(f"Session {id} exists already. Open it, or choose another id.")


def busy_error(id: str, detail: str = "") -> SessionBusy:
    return SessionBusy(f"Session {id} is in use by another run. Wait for it to end.{detail}")


def conflict_error(id: str, revision: int, expect: int) -> Conflict:
    return Conflict(
        f"Session {id} has {revision} entries, not {expect}: another program wrote to it. "
        "Run again to continue from what that program wrote."
    )


def file_error_advice(error: Exception, default: str) -> str:
    """Return what the user should do about a failure to use a file."""
    if getattr(error, "errno", None) != errno.EMFILE:
        return default
    return (
        "Each running session keeps up to three files and sockets open. "
        "Raise this process's limit (ulimit -n), or run fewer sessions at once."
    )
