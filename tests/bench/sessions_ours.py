"""Print the CPU seconds of one job on a folder of sessions, all threads included."""

import asyncio
import sys
import time

from qi_core import Sessions
from qi_core.stores import JsonlStore


async def main(job, folder, prefix, expected):
    began = time.process_time()
    sessions = Sessions(JsonlStore(folder))
    if job == "list":
        found = (await sessions.list(limit=1_000_000)).items
    else:
        found = (await sessions.resolve(prefix)).entries
    print(time.process_time() - began)
    assert len(found) == int(expected)


asyncio.run(main(*sys.argv[1:]))
