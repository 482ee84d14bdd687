"""Turns on any number of machines, queued in the PostgreSQL that holds the sessions.

    job = await Fleet(store).submit("Fix ticket 41", session=session)  # in a web process
    result = await job.result()

    await Worker(store, build_runtime).run()  # in each worker, as `qi worker` does

Both need the extra `workers`.
"""

from qi_core.workers._fleet import Fleet
from qi_core.workers._job import Job
from qi_core.workers._worker import Worker

__all__ = ["Fleet", "Job", "Worker"]
