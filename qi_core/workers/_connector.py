"""The adapter through which procrastinate uses a store's connection pool.

The queue's statements then have the store's deadlines, and its errors that show no password. This
is a module of its own so that procrastinate and psycopg are imported only at first use.
"""

from typing import Any

from procrastinate.connector import BaseAsyncConnector
from procrastinate.manager import JobManager
from procrastinate.schema import SchemaManager
from psycopg.rows import dict_row

from qi_core._util.text_and_json import Json, as_text
from qi_core.stores._postgres import PostgresBackend


async def open_job_manager(backend: PostgresBackend) -> JobManager:
    """Return procrastinate's job manager, after creating its tables if they are missing."""
    await backend.database.add_tables("procrastinate_jobs", SchemaManager.get_schema())
    return JobManager(_Connector(backend))


class _Connector(BaseAsyncConnector):
    """Runs procrastinate's queries on a store's database."""

    def __init__(self, backend: PostgresBackend) -> None:
        self._db = backend.database

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[Json]:
        jobs = [job._replace(args=as_text(job.args)) for job in arguments.get("jobs", ())]
        size = sum(len(job.args) for job in jobs)
        return await self._db.run(query, {**arguments, "jobs": jobs}, size=size, rows=dict_row)

    async def execute_query_one_async(self, query: str, **arguments: Any) -> Json:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)
