"""The plugin that caps what an account may spend, over any number of turns and processes.

An account's total is in the header of a session with no entries. The session has an owner that
cannot exist, so no list shows it and no deletion reaches it. A charge is one conditional update.
"""

import asyncio
import hashlib
import os
import random
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import attrs

from qi_core import Context, SessionStore, Stop, Usage, hookimpl
from qi_core._util.aio import call_host
from qi_core.errors import ConfigError, InvalidInput, SessionExists, SessionNotFound, StoreError
from qi_core.models import Price

_OWNER = "_spending"
"""A session's id cannot start with an underscore."""
_ID_PREFIX = "qi-spending-"
_REMEMBERED_CHARGES = 32
"""The header has the ids of this many charges, by which a writer knows that its own is there."""


@attrs.frozen
class Account:
    """Who pays for a request under `spending_cap`, and how much they may spend."""

    name: str
    """Any text, such as a tenant and a month. Requests with the same name share one total."""
    limit: float
    """The US dollars at which requests stop. `math.inf` keeps the total and sets no limit."""

    def __attrs_post_init__(self) -> None:
        _check_name(self.name)
        is_number = isinstance(self.limit, int | float) and not isinstance(self.limit, bool)
        if not (is_number and self.limit >= 0):
            raise InvalidInput(
                f"An account's limit is {self.limit!r:.60}. Give US dollars as an int or a float "
                "that is 0 or more, or math.inf."
            )

    async def is_at_limit(self, store: SessionStore) -> bool:
        """Return whether the account's total in this store has reached the limit."""
        return await account_total(store, self.name) >= self.limit


class _Charge(NamedTuple):
    id: str
    dollars: float


class _Ledger:
    """One account's total in a store."""

    def __init__(self, store: SessionStore, account: str) -> None:
        self._store = store
        # A digest, because the name may hold any character, and may identify a person.
        digest = hashlib.sha256(account.encode(errors="surrogatepass")).hexdigest()
        self.id = _ID_PREFIX + digest[:32]
        self.unsaved: list[_Charge] = []
        """The charges that the store has yet to accept."""
        self._lock = asyncio.Lock()

    async def total(self) -> float:
        try:
            return float((await self._read())["dollars"])
        except SessionNotFound:
            return 0.0

    async def save(self) -> None:
        """Add the unsaved charges to the total. Those of concurrent turns share one write."""
        if not self.unsaved:
            return
        newest = self.unsaved[-1]  # on a busy account, later ones would never stop arriving
        async with self._lock:
            while newest in self.unsaved:
                charges = self.unsaved[:_REMEMBERED_CHARGES]
                await self._add(charges)
                del self.unsaved[: len(charges)]

    async def _add(self, charges: list[_Charge]) -> None:
        """Add each charge once, even if another process writes too, or a write's answer is lost."""
        try:
            header = await self._read()
        except SessionNotFound:
            await self._create()
            header = await self._read()
        tries = 0
        while new := [charge for charge in charges if charge.id not in header["charges"]]:
            if tries:
                await asyncio.sleep(random.uniform(0, min(0.002 * tries, 0.02)))
            tries += 1
            ids = [*header["charges"], *(charge.id for charge in new)]
            changes = {
                "dollars": round(header["dollars"] + sum(charge.dollars for charge in new), 10),
                "charges": ids[-_REMEMBERED_CHARGES:],
                "writes": header["writes"] + 1,
            }
            header = await self._store.update(
                self.id, changes, only_if={"writes": header["writes"]}
            )

    async def _create(self) -> None:
        header = {
            "type": "session",
            "version": 2,
            "id": self.id,
            "title": "",
            "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "owner": _OWNER,
            "dollars": 0,
            "charges": [],
            "writes": 0,
        }
        with suppress(SessionExists):
            await self._store.create(header, [], summary={})

    async def _read(self) -> dict[str, Any]:
        header = (await self._store.read(self.id, after=2**31 - 1)).header
        if header.get("owner") != _OWNER:
            raise StoreError(
                f"Session {self.id} has the id that an account's total needs. Move it to another "
                "store, and remove it here with store.delete(id)."
            )
        return header


class _SpendingCapPlugin:
    """Refuses requests once their account is at its limit, and adds each cost to the account."""

    __name__ = "spending_cap"

    def __init__(
        self,
        account: Callable[[Context], Account | Awaitable[Account]],
        store: SessionStore | None,
    ) -> None:
        self._account = account
        self._store = store
        self._ledgers: weakref.WeakValueDictionary[object, _Ledger] = weakref.WeakValueDictionary()
        """The ledgers that are in use."""
        self._behind: set[_Ledger] = set()
        """The ledgers with unsaved charges, which must not be forgotten."""
        self._payers: weakref.WeakKeyDictionary[Context, Account] = weakref.WeakKeyDictionary()
        """The account that each context's latest request was checked against, and so must pay."""

    @hookimpl
    async def qi_check_request(self, model: str, price: Price | None, ctx: Context) -> Stop | None:
        if price is None:
            return Stop(
                f"The price of {model} is not known, so a spending cap allows no request to it. "
                "Give the model price=Price(...), or a cost in models.json."
            )
        account = self._payers[ctx] = await self._account_of(ctx)
        ledger = self._ledger(account, ctx)
        await self._save(ledger)
        if await ledger.total() < account.limit:
            return None
        is_whole_cents = round(account.limit, 2) == account.limit
        limit = f"{account.limit:,.2f}" if is_whole_cents else f"{account.limit:g}"
        return Stop(f"The spending limit of ${limit} has been reached. Raise it to continue.")

    @hookimpl
    async def qi_usage(self, usage: Usage, ctx: Context) -> None:
        if usage.cost:
            ledger = self._ledger(self._payers[ctx], ctx)
            ledger.unsaved.append(_Charge(os.urandom(6).hex(), usage.cost))
            await self._save(ledger)

    async def _save(self, ledger: _Ledger) -> None:
        self._behind.add(ledger)
        try:
            await ledger.save()
        finally:
            if not ledger.unsaved:
                self._behind.discard(ledger)

    async def _account_of(self, ctx: Context) -> Account:
        account = await call_host(partial(self._account, ctx))
        if not isinstance(account, Account):
            raise ConfigError(
                f"The function of spending_cap returned {type(account).__name__}. Return an "
                "Account, with the limit math.inf for no cap."
            )
        return account

    def _ledger(self, account: Account, ctx: Context) -> _Ledger:
        store = ctx.session.store if self._store is None else self._store
        # A lock belongs to one event loop, and runtimes on several may share this plugin.
        key = (asyncio.get_running_loop(), id(store), account.name)
        return self._ledgers.setdefault(key, _Ledger(store, account.name))


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name.strip()):
        raise InvalidInput(f"{name!r:.60} cannot name an account. Give text, such as acme/2027-01.")


def spending_cap(
    account: Callable[[Context], Account | Awaitable[Account]], *, store: SessionStore | None = None
) -> object:
    """Return the plugin that stops an account's requests once it has spent its limit.

    The total is checked before every paid request, and each request's cost is added before its turn
    sends another. A model with no known price is refused.

    Args:
        account: A plain or async function that gets `ctx` and returns the `Account` that pays. It
            is called before each request. A plain one runs in a thread.
        store: Where the totals are kept. By default, that is the store of the running session.
    """
    if not callable(account):
        raise ConfigError("Give spending_cap a function that gets ctx and returns an Account.")
    if store is not None and not hasattr(store, "update"):
        raise ConfigError("Give spending_cap a SessionStore as store=, or leave that out.")
    return _SpendingCapPlugin(account, store)


async def account_total(store: SessionStore, account: str) -> float:
    """Return the US dollars that `spending_cap` has counted for the account with this name."""
    _check_name(account)
    if not hasattr(store, "update"):
        raise InvalidInput("Give the SessionStore with the totals, such as runtime.sessions.store.")
    return await _Ledger(store, account).total()
