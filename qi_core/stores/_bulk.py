"""Keeping work on many entries, or on large ones, off the event loop."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

SMALL_BYTES = 256_000
"""Work on this much takes less time than handing it to a thread would."""


async def in_thread_if(large: bool, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if large else work()


def are_large(entries: Sequence[Mapping[str, Any]]) -> bool:
    """Guess, without serialising them. The text that a search looks in costs the most."""
    texts = (entry.get("content") for entry in entries)
    return len(entries) >= 10 or sum(len(it) for it in texts if isinstance(it, str)) > 50_000


async def digest(data: bytes) -> str:
    return await in_thread_if(len(data) > SMALL_BYTES, lambda: hashlib.sha256(data).hexdigest())
