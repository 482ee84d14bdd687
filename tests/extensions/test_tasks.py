"""The graph of tasks, and the plain list."""

import asyncio
import json
from functools import partial
from unittest.mock import create_autospec

import pytest
from support import offered, told
from support.provider import calls, says
from support.restarting_host import Host

from qi_core.chat import Chat, View
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions import tasks
from qi_core.testing import Call, Reply, ScriptedModel


def create(*subjects):
    return [Call("task_create", {"subject": subject}) for subject in subjects]


def update(id, **changes):
    return Call("task_update", {"id": id, **changes})


@pytest.fixture
def host(project):
    return Host(project, tasks)


async def test_dependencies_go_both_ways_and_survive_a_fork(project, store):
    host = Host(project, tasks, store=store)
    await host.calls(
        *create("a", "b", "c"), update(1, addBlocks=[3]), update(3, addBlockedBy=["2"])
    )
    host = await host.fork()
    assert [
        (task["blocks"], task["blockedBy"]) for task in (await host.command("/tasks")).data
    ] == [
        (["3"], []),
        (["3"], []),
        ([], ["1", "2"]),
    ]
    assert await host.calls(update(1, status="completed"), update("#2", status="completed")) == [
        "Task #1 updated: completed.",
        "Task #2 updated: completed. Now ready: #3.",
    ]


async def test_cycle_and_unknown_task_change_nothing(host):
    await host.calls(*create("a", "b", "c"), update(1, addBlocks=[2]), update(2, addBlocks=[3]))
    before = (await host.command("/tasks")).data
    cycle, own, unknown = await host.calls(
        update(3, addBlocks=[1], subject="x"),
        update(2, addBlockedBy=[2]),
        update(1, addBlocks=[3, 9]),
    )
    assert ("cycle" in cycle, "cycle" in own, "no task 9" in unknown) == (True, True, True)
    assert (await host.command("/tasks")).data == before


async def test_ids_are_never_used_again(host):
    await host.calls(*create("a", "b"), update(2, addBlocks=[1]))
    seen = await host.calls(update(2, status="deleted"), *create("c"))
    assert seen == ["Task #2 deleted. Now ready: #1.", "Task #3 created: c"]
    await host.command("/tasks reset")
    assert (await host.calls(*create("d"), Call("task_list")))[1] == "#4 [pending, ready] d"


async def test_tasks_of_one_reply_get_their_own_ids(host):
    await host.run("go", Reply(calls=create("a", "b", "c")), "ok")
    assert [task["id"] for task in (await host.command("/tasks")).data] == ["1", "2", "3"]


async def test_metadata_merges(host):
    await host.call("task_create", subject="a", metadata={"x": 1, "y": 2})
    await host.calls(update(1, metadata={"x": None, "z": 3}))
    assert json.loads(await host.call("task_get", id=1))["metadata"] == {"y": 2, "z": 3}


async def test_tasks_follow_the_branch(host):
    await host.calls(*create("a"))
    before = (await host.session()).leaf
    await host.calls(*create("b"))
    (session := await host.session()).move_to(before)
    host.id = (await host.sessions.fork(session)).id
    assert [task["subject"] for task in (await host.command("/tasks")).data] == ["a"]


async def test_open_tasks_are_sent_with_a_prompt_and_requests_only_grow(host):
    first = await host.run("go", *create("open one", "done one"), update(2, status="completed"), "")
    [second] = (await host.run("go on")).requests
    sent = first.requests[-1].messages
    assert second.messages[: len(sent)] == sent
    news = str(second.messages[len(sent) :])
    assert ("open one" in news, "done one" in news) == (True, False)


async def test_session_uses_either_the_graph_or_the_todo_list(host):
    assert "todo_write" not in offered((await host.run("hi")).requests[0])
    await host.command("/tasks todo")
    todos = [{"content": "a", "status": "completed"}, {"content": "b", "status": "in_progress"}]
    assert await host.call("todo_write", todos=todos) == "1 of 2 left."
    [request] = (await (host := await host.fork()).run("hi")).requests
    assert (offered(request), "[in_progress] b" in told(request)) == (["todo_write"], True)
    assert (await host.command("/todos")).table.rows == [("completed", "a"), ("in_progress", "b")]
    await host.call("todo_write", todos=todos[:1])
    assert (await host.command("/todos")).data == []


async def test_default_kind_is_used_and_bad_arguments_are_refused(project):
    host = Host(project, partial(tasks, default="todo"))
    assert offered((await host.run("hi")).requests[0]) == ["todo_write"]
    with pytest.raises(InvalidInput, match="/tasks reset"):
        await host.command("/tasks wipe")
    with pytest.raises(ConfigError, match="task or todo"):
        tasks(default="both")


def test_qi_shows_tasks_without_their_control_characters(qi, endpoint):
    endpoint.will(calls("task_create", subject="Fix \x1b[2J it"), says("ok"))
    qi("-p", "go")
    shown = qi("-c", "-p", "/tasks").stdout
    assert (b"pending, ready" in shown, b"\x1b" in shown) == (True, False)


async def test_reset_clears_the_kind_that_is_in_use(host):
    await host.command("/tasks todo")
    await host.call("todo_write", todos=[{"content": "one", "status": "pending"}])
    assert len((await host.command("/tasks")).data) == 1
    await host.command("/tasks reset")
    assert (await host.command("/todos")).data == []


async def test_the_kind_is_named_and_reset_always_clears_the_graph(host):
    await host.calls(*create("a"))
    assert "graph of tasks" in (await host.command("/tasks")).text
    await host.command("/tasks todo")
    assert "uses the to-do list" in (await host.command("/tasks")).text
    await host.command("/tasks reset")
    await host.command("/tasks task")
    assert (await host.command("/tasks")).data == []


@pytest.mark.parametrize("kind", ["task", "todo"])
async def test_a_chat_shows_the_default_kind_and_what_is_being_done(project, kind):
    doing = {"status": "in_progress", "activeForm": "Doing a"}
    todos = [{"content": "a", **doing}, {"content": "b", "status": "pending", "activeForm": "x"}]
    made = {
        "task": [*create("a", "b"), update(1, **doing), update(2, activeForm="x")],
        "todo": [Call("todo_write", {"todos": todos})],
    }
    options = {"cwd": project, "model": ScriptedModel(*made[kind], "done"), "auto_title": False}
    options |= {"settings": {"disabledPlugins": ["tasks"]}, "extensions": [tasks(default=kind)]}
    chat = Chat(view := create_autospec(View, instance=True), options=options)
    async with asyncio.TaskGroup() as group:
        group.create_task(chat.run())
        chat.submit("go")
        await chat.idle()
        chat.submit("/quit")
    assert [*view.report.call_args.args[0].tasks] == [("Doing a", "in_progress"), ("b", "pending")]
