"""Checks and deletions that cover a session together with the sessions that it owns.

A session owns the sessions of its subagents, and its inbox.
"""

from contextlib import AsyncExitStack, suppress

from qi_core._session.entry_format import check_id
from qi_core._session.log import Log, call_store, hold_lease, read_header
from qi_core._session.views import Header
from qi_core._session_manager.bundle import owned_ids
from qi_core._session_manager.children import PROBE_SECONDS
from qi_core._store import SessionStore
from qi_core.errors import InvalidInput, SessionNotFound


async def check_not_trashed(log: Log) -> None:
    """Raise SessionNotFound if a session, or its owner, is in the trash.

    Only the owner's header is marked, so that one write trashes or restores all of its sessions.
    """
    log.check_not_trashed()
    owner_id = Header(log.header).owner
    if not owner_id:
        return
    is_owner_trashed = False
    with suppress(InvalidInput, SessionNotFound):
        owner = await read_header(log.store, check_id(owner_id))
        is_owner_trashed = Header(owner.header).is_trashed
    if is_owner_trashed:
        raise SessionNotFound(
            f"Session {log.id} is in the trash with its owner. Restore {owner_id} first."
        )


async def check_owned_are_idle(store: SessionStore, id: str) -> None:
    """Raise SessionBusy if a session that this one owns is running."""
    for owned_id in await owned_ids(store, id):
        async with hold_lease(store, owned_id, PROBE_SECONDS):
            pass


async def delete_with_owned(store: SessionStore, id: str) -> None:
    """Delete a session and all the sessions that it owns. The caller holds the session's lease.

    If any of the sessions is busy, this raises SessionBusy and deletes nothing.
    """
    ids = [id]
    async with AsyncExitStack() as leases:
        for owner_id in ids:  # the list grows as the loop finds owned sessions
            for owned_id in await owned_ids(store, owner_id):
                if owned_id not in ids:
                    await leases.enter_async_context(hold_lease(store, owned_id))
                    ids.append(owned_id)
        # Owners go last, so that a crash leaves no session unreachable.
        for session_id in reversed(ids):
            await call_store(store.delete(session_id))
