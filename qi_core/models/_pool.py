"""One pool of HTTP connections for each event loop, shared by the models that use it.

A host rarely closes a model, and may use one on several loops. So a pool closes when its last
user does, or else with its loop: `asyncio.run` closes the generator that holds it.
"""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import aiohttp


class _Pool(NamedTuple):
    client: "aiohttp.ClientSession"
    holder: AsyncGenerator["aiohttp.ClientSession", None]
    users: weakref.WeakSet[object]


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def _hold(loop: asyncio.AbstractEventLoop) -> AsyncGenerator["aiohttp.ClientSession", None]:
    import aiohttp

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),  # nothing may pass from one tenant to the next
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
    ) as client:
        try:
            yield client
        finally:
            _pools.pop(loop, None)


async def connect(user: object) -> "aiohttp.ClientSession":
    """Return this loop's client."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        holder = _hold(loop)
        _pools[loop] = _Pool(await anext(holder), holder, weakref.WeakSet())
    pool = _pools[loop]
    pool.users.add(user)
    return pool.client


async def leave(user: object) -> None:
    """Close this loop's client, unless it has other users."""
    if pool := _pools.get(asyncio.get_running_loop()):
        pool.users.discard(user)
        if not pool.users:
            await pool.holder.aclose()
