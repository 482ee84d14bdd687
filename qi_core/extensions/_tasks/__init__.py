"""The plugin with which the model keeps track of its work: a graph of tasks, or a plain list."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import attrs
import pydantic

from qi_core import Context, Session, Tool, hookimpl, tool
from qi_core.commands import Command, Invocation, Outcome, Table
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._shared.commands import new_session_notices, require_session
from qi_core.extensions._tasks import graph
from qi_core.extensions._tasks.graph import Graph, Line

Kind = Literal["task", "todo"]

_KIND = "qi_core.task_kind"
_TODOS = "qi_core.todos"
_FACT_LINES = 50
_CLEARING = ("reset", "clear")
_TITLES = {"task": "graph of tasks", "todo": "to-do list"}


class Todo(pydantic.BaseModel):
    content: Line
    status: Literal["pending", "in_progress", "completed"]
    activeForm: str = ""


@tool(read_only=True, concurrent=False)
async def todo_write(ctx: Context, todos: list[Todo]) -> str:
    """Replace the whole to-do list, for work of many steps. Keep one item in_progress."""
    left = sum(it.status != "completed" for it in todos)
    await ctx.append(_TODOS, [it.model_dump() for it in todos] if left else [])
    return f"{left} of {len(todos)} left." if left else "Nothing is left, so the list is cleared."


_TOOLS = {
    "task": (graph.task_create, graph.task_update, graph.task_get, graph.task_list),
    "todo": (todo_write,),
}


class _Tasks:
    __name__ = "tasks"

    def __init__(self, default: Kind) -> None:
        self._default = default

    def _kind(self, session: Session | None) -> str:
        return str((session and session.state(_KIND)) or self._default)

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        return [*_TOOLS["task"], *_TOOLS["todo"]]

    @hookimpl
    def qi_offer_tools(self, tools: Sequence[Tool], ctx: Context) -> list[Tool]:
        others = {it.name for it in _TOOLS["todo" if self._kind(ctx.session) == "task" else "task"]}
        return [it for it in tools if it.name not in others]

    @hookimpl
    def qi_context(self, prompt: str | None, ctx: Context) -> dict[str, str] | None:
        if prompt is None:
            return None
        if self._kind(ctx.session) == "task":
            lines = Graph(ctx.session).lines(completed=False)
        else:
            lines = [f"[{it['status']}] {it['content']}" for it in _todos(ctx.session)]
        if more := lines[_FACT_LINES:]:
            lines[_FACT_LINES:] = [f"and {len(more):,} more"]
        return {"tasks": "\n".join(["Open when the user last wrote:", *lines]) if lines else ""}

    @hookimpl
    def qi_commands(self) -> list[Command]:
        tasks = "Show the tasks; task or todo chooses the kind, and reset clears them"
        return [
            Command(name="tasks", description=tasks, function=self._tasks),
            Command(name="todos", description="Show the to-do list, or clear it", function=_list),
        ]

    async def _tasks(self, call: Invocation) -> Outcome:
        if call.arguments in _TOOLS:
            await call.append(_KIND, call.arguments)
            return Outcome(text=f"This session now uses the {_TITLES[call.arguments]}.")
        if call.arguments not in ("", *_CLEARING):
            raise InvalidInput("Use /tasks, /tasks task, /tasks todo or /tasks reset.")
        kind = self._kind(call.session)
        if call.arguments:
            async with (session := require_session(call)).hold() as append:
                await append(graph.CLEARED, Graph(session).last_id)
                if kind == "todo":
                    await append(_TODOS, [])
            return Outcome(text="The tasks are cleared. Their ids will not be used again.")
        uses = f"This session uses the {_TITLES.get(kind, kind)}."
        if kind == "todo":
            listed = await _list(call)
            return attrs.evolve(listed, text=f"{listed.text} {uses}".strip())
        found = [*Graph(call.session).tasks().values()] if call.session else []
        rows = [
            (it["id"], graph.standing(it), it["subject"], ", ".join(it["blockedBy"]))
            for it in found
        ]
        table = Table(columns=("Id", "Status", "Task", "After"), rows=rows) if rows else None
        text = uses if rows else f"There are no tasks. {uses}"
        return Outcome(table=table, text=text, notices=new_session_notices(call), data=found)


def _todos(session: Session | None) -> list[dict[str, str]]:
    return (session and session.state(_TODOS)) or []


def progress(session: Session) -> list[tuple[str, str]]:
    """Return each task or to-do with its status. If no kind was chosen, the one in use counts."""
    todos = _todos(session)
    if session.state(_KIND) == "todo" or (todos and not session.state(_KIND)):
        return [_line(it, "content") for it in todos]
    return [_line(it, "subject") for it in Graph(session).stored.values()]


def _line(item: Mapping[str, str], key: str) -> tuple[str, str]:
    active = item["status"] == "in_progress" and item.get("activeForm")
    return active or item[key], item["status"]


async def _list(call: Invocation) -> Outcome:
    if call.arguments not in ("", *_CLEARING):
        raise InvalidInput("Use /todos, or /todos clear.")
    if call.arguments:
        await call.append(_TODOS, [])
    if not (todos := _todos(call.session)):
        return Outcome(text="The to-do list is empty.", notices=new_session_notices(call), data=[])
    rows = [(it["status"], it["content"]) for it in todos]
    return Outcome(table=Table(columns=("Status", "To do"), rows=rows), data=todos)


def tasks(*, default: Kind = "task") -> object:
    """Return the plugin with which the model keeps track of its work, and `/tasks` and `/todos`.

    A session has one kind of list: "task" is a graph, with the four `task_*` tools, and "todo" a
    plain list, with `todo_write`. `default` is the kind for sessions that have chosen none.
    """
    if default not in get_args(Kind):
        raise ConfigError(f"{default!r:.60} is no kind of task list. Use task or todo.")
    return _Tasks(default)
