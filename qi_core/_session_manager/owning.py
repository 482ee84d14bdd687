"""What holds for a session together with those that it owns."""

from contextlib import AsyncExitStack, suppress

from qi_core._session.entry_format import check_id
from qi_core._session.log import Log, call_store, hold_lease, read_header
from qi_core._session_manager.bundle import owned_by
from qi_core._session_manager.children import PROBE_SECONDS
from qi_core._store import SessionStore
from qi_core._util.text_and_json import as_text
from qi_core.errors import InvalidInput, SessionNotFound


async def check_not_trashed(log: Log) -> None:
    """Only the owner's header is marked, so that all go to the trash and back at one stroke."""
    log.check_not_trashed()
    above = {}
    if owner := as_text(log.header.get("owner")):
        with suppress(InvalidInput, SessionNotFound):
            above = (await read_header(log.store, check_id(owner))).header
    if above.get("trashed_at"):
        raise SessionNotFound(
            f"Session {log.id} is in the trash with its owner. Restore {owner} first."
        )


async def check_none_runs(store: SessionStore, id: str) -> None:
    """Raise SessionBusy if one that this session owns is at work."""
    for owned in await owned_by(store, id):
        async with hold_lease(store, owned, PROBE_SECONDS):
            continue


async def delete(store: SessionStore, id: str) -> None:
    """Delete a session whose lease is held, and all that it owns. If one is busy, none goes."""
    family = [id]
    async with AsyncExitStack() as leases:
        for member in family:  # which grows
            for owned in await owned_by(store, member):
                if owned not in family:
                    await leases.enter_async_context(hold_lease(store, owned))
                    family.append(owned)
        for member in reversed(family):  # owners last, so that a crash leaves nothing unreachable
            await call_store(store.delete(member))
