"""The built-in session stores, and the types for writing a `SessionStore` of your own."""

from qi_core._store import (
    DurableStore,
    LeaseCheckingStore,
    Listing,
    LocalStore,
    Page,
    Query,
    SearchableStore,
    SessionStore,
    Snapshot,
    merge_header,
)
from qi_core.stores._jsonl import JsonlStore
from qi_core.stores._memory import MemoryStore
from qi_core.stores._postgres import PostgresStore
from qi_core.stores._sqlite import SqliteStore
from qi_core.stores._urls import open_store

__all__ = [
    "DurableStore",
    "JsonlStore",
    "LeaseCheckingStore",
    "Listing",
    "LocalStore",
    "MemoryStore",
    "Page",
    "PostgresStore",
    "Query",
    "SearchableStore",
    "SessionStore",
    "Snapshot",
    "SqliteStore",
    "merge_header",
    "open_store",
]
