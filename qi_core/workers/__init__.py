"""Run turns on any number of machines, through a queue in the sessions' PostgreSQL database.

    job = await Fleet(store).submit("Fix ticket 41", session=session)  # in a web process
    result = await job.result()

    await Worker(store, build_runtime).run()  # in each worker, as `qi worker` does

Both sides need the `workers` extra.
"""

from qi_core.workers._attempt import RuntimeFactory
from qi_core.workers._client import Fleet, Job
from qi_core.workers._payload import JobOptions
from qi_core.workers._worker import Worker

__all__ = ["Fleet", "Job", "JobOptions", "RuntimeFactory", "Worker"]
