"""Places to keep sessions, and the values that a `SessionStore` of your own takes and returns."""

from qi_core._store import Listing, Page, Query, Snapshot
from qi_core.stores._jsonl import JsonlStore
from qi_core.stores._memory import MemoryStore

__all__ = ["JsonlStore", "Listing", "MemoryStore", "Page", "Query", "Snapshot"]
