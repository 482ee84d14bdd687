"""The graph of tasks. Each change is one entry, which holds the one task that it changes.

A dependency is stored with the task whose update added it, and read in both directions.
"""

import graphlib
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Annotated, Any, Literal

from annotated_types import Len, MaxLen

from qi_core import Context, Session, ToolError, tool

_TASK = "qi_core.task.{}"
CLEARED = "qi_core.tasks_cleared"
"""Holds the last id before a reset."""

Task = dict[str, Any]
Line = Annotated[str, Len(1, 300)]
_Details = Annotated[str, MaxLen(10_000)]
_Id = str | int


class Graph:
    """The tasks of a session's current branch."""

    def __init__(self, session: Session) -> None:
        every = [*takewhile(bool, (session.state(_TASK.format(id)) for id in count(1)))]
        self.last_id = len(every)
        kept = every[session.state(CLEARED) or 0 :]
        self.stored: dict[str, Task] = {it["id"]: it for it in kept if it["status"] != "deleted"}

    def find(self, id: _Id) -> Task:
        if (task := self.stored.get(str(id).removeprefix("#"))) is None:
            raise ToolError(f"There is no task {id!r:.40}. See task_list.")
        return task

    def _upstream(self) -> dict[str, set[str]]:
        upstream = {id: {*it["blockedBy"]} & self.stored.keys() for id, it in self.stored.items()}
        for id, task in self.stored.items():
            for other in {*task["blocks"]} & self.stored.keys():
                upstream[other].add(id)
        return upstream

    def check(self) -> None:
        try:
            graphlib.TopologicalSorter(self._upstream()).prepare()
        except graphlib.CycleError as error:
            cycle = " blocks ".join(f"#{id}" for id in error.args[1])
            raise ToolError(f"That would make a cycle: {cycle}. Nothing was changed.") from None

    def tasks(self) -> dict[str, Task]:
        """Return each with all of its dependencies, and whether it is `ready`."""
        upstream = self._upstream()
        done = {id for id, it in self.stored.items() if it["status"] == "completed"}
        return {
            id: {
                **task,
                "blocks": [other for other in upstream if id in upstream[other]],
                "blockedBy": sorted(upstream[id], key=int),
                "ready": task["status"] == "pending" and upstream[id] <= done,
            }
            for id, task in self.stored.items()
        }

    def lines(self, *, completed: bool = True) -> list[str]:
        return [
            f"#{id} [{standing(task)}] {task['subject']}"
            + f" (after #{', #'.join(task['blockedBy'])})" * bool(task["blockedBy"])
            for id, task in self.tasks().items()
            if completed or task["status"] != "completed"
        ]


def standing(task: Task) -> str:
    if task["status"] != "pending":
        return str(task["status"])
    return "pending, ready" if task["ready"] else "pending, blocked"


def _merged(old: Mapping[str, Any], new: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in {**old, **(new or {})}.items() if value is not None}


# These change only the session, so they count as read-only, and plan mode allows them.
@tool(read_only=True, concurrent=False)
async def task_create(
    ctx: Context,
    subject: Line,
    description: _Details = "",
    activeForm: str = "",
    metadata: dict[str, Any] | None = None,
) -> str:
    """Add a task. Use tasks only for work of many steps. activeForm: "Running the tests"."""
    id, subject = str(Graph(ctx.session).last_id + 1), " ".join(subject.split())
    task = {"id": id, "subject": subject, "description": description, "activeForm": activeForm}
    rest = {"status": "pending", "blocks": [], "blockedBy": [], "metadata": _merged({}, metadata)}
    await ctx.append(_TASK.format(id), task | rest)
    return f"Task #{id} created: {subject}"


@tool(read_only=True, concurrent=False)
async def task_update(
    ctx: Context,
    id: _Id,
    status: Literal["pending", "in_progress", "completed", "deleted"] | None = None,
    subject: Line | None = None,
    description: _Details | None = None,
    activeForm: str | None = None,
    addBlocks: tuple[_Id, ...] = (),
    addBlockedBy: tuple[_Id, ...] = (),
    metadata: dict[str, Any] | None = None,
) -> str:
    """Change a task, as soon as you start or finish it. In metadata, null removes a key."""
    graph = Graph(ctx.session)
    task, was = graph.find(id), graph.tasks()
    subject = subject and " ".join(subject.split())
    texts = {"subject": subject, "description": description, "activeForm": activeForm}
    task |= _merged(
        {}, {**texts, "status": status, "metadata": _merged(task["metadata"], metadata)}
    )
    for key, others in (("blocks", addBlocks), ("blockedBy", addBlockedBy)):
        task[key] = [*dict.fromkeys([*task[key], *(graph.find(it)["id"] for it in others)])]
    graph.check()
    await ctx.append(_TASK.format(task["id"]), task)
    now = Graph(ctx.session).tasks()
    freed = [f"#{id}" for id, it in now.items() if it["ready"] and not was[id]["ready"]]
    outcome = f"updated: {standing(now[task['id']])}" if task["id"] in now else "deleted"
    return f"Task #{task['id']} {outcome}." + f" Now ready: {', '.join(freed)}." * bool(freed)


@tool(read_only=True)
async def task_get(ctx: Context, id: _Id) -> Task:
    """Show one task in full."""
    graph = Graph(ctx.session)
    return graph.tasks()[graph.find(id)["id"]]


@tool(read_only=True, cost="low")
async def task_list(ctx: Context) -> str:
    """List the tasks."""
    return "\n".join(Graph(ctx.session).lines()) or "There are no tasks."
