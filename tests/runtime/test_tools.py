"""Declaring tools, and the gate that every call passes."""

import asyncio
import subprocess
import sys
import threading
from typing import Annotated, Literal

import pydantic
import pytest
from support import events_of, never, tool_entries

from qi_core import Context, Runtime, Tool, ToolError, ToolResult, tool
from qi_core.errors import ConfigError
from qi_core.events import ToolProgress
from qi_core.testing import Call, ScriptedModel


class Address(pydantic.BaseModel):
    city: str


@tool
async def ship(
    to: Address,
    where: Context,
    boxes: Annotated[int, pydantic.Field(ge=1, description="How many")] = 1,
    speed: Literal["slow", "fast"] = "slow",
):
    """Ship boxes."""
    return f"{boxes + 1} {speed} to {to.city} for {where.context}"


async def test_schema_comes_from_the_signature_and_description_from_the_docstring():
    model = ScriptedModel(Call("ship", {"to": {"city": "Oslo"}, "boxes": "2"}), "done")
    await Runtime(model=model, tools=[ship]).run("go", context="tenant")
    function = model.requests[0].tools[0]["function"]
    assert (function["name"], function["description"]) == ("ship", "Ship boxes.")
    properties = function["parameters"]["properties"]
    assert (set(properties), function["parameters"]["required"]) == (
        {"to", "boxes", "speed"},
        ["to"],
    )
    assert properties["boxes"] == {
        "type": "integer",
        "minimum": 1,
        "default": 1,
        "description": "How many",
    }
    assert model.requests[1].messages[-1]["content"] == "3 slow to Oslo for tenant"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "to"),
        ({"to": {"city": 1}}, "to.city"),
        ({"to": {"city": "Oslo"}, "boxes": 0}, "boxes"),
        ({"to": {"city": "Oslo"}, "where": "here"}, "where"),
    ],
)
async def test_invalid_arguments_are_named_to_the_model(arguments, named):
    [entry] = await tool_entries(Call("ship", arguments), tools=[ship])
    assert entry["seen"].startswith(f"Invalid arguments: {named}:")


async def test_tool_from_a_json_schema_validates_its_arguments():
    double = Tool(
        name="double",
        description="Double a number.",
        parameters={"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
        function=lambda arguments, ctx: [arguments["n"] * 2, bool(ctx.call_id)],
    )
    good, bad = await tool_entries(Call("double", {"n": 2}), Call("double"), tools=[double])
    assert (good["seen"], bad["error"]) == ("[4,true]", "invalid_arguments")


async def test_plain_function_runs_off_the_event_loop_and_reports_progress():
    heard = threading.Event()

    @tool
    def blocking(ctx):
        ctx.progress("waiting")
        return heard.wait(60)

    model = ScriptedModel(Call("blocking"), "done")
    async with Runtime(model=model, tools=[blocking]).stream("go") as run:
        async for event in run:
            if isinstance(event, ToolProgress):
                heard.set()
    assert model.requests[1].messages[-1]["content"] == "true"


async def cancelled_inside():
    task = asyncio.create_task(never())
    task.cancel()
    await task


def refuses():
    raise ToolError("No such ticket.")


@pytest.mark.parametrize(
    ("function", "error", "seen"),
    [
        (refuses, "tool_error", "No such ticket."),
        (lambda: 1 / 0, "exception", "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), "exception", "SystemExit: 3"),
        (lambda: next(iter([])), "exception", "RuntimeError: coroutine raised StopIteration"),
        (cancelled_inside, "exception", "CancelledError"),
        (lambda: ToolResult("Try later.", error="busy"), "busy", "Try later."),
    ],
)
async def test_failure_is_a_result_and_the_turn_continues(function, error, seen):
    [entry] = await tool_entries(Call("t"), tools=[tool(function, name="t")])
    assert (entry["status"], entry["error"], entry["seen"]) == ("error", error, seen)


async def test_tool_past_its_deadline_gives_a_timeout_result():
    [entry] = await tool_entries(Call("t"), tools=[tool(lambda: never(), name="t", timeout=0.01)])
    assert entry["error"] == "timeout"


async def test_long_result_keeps_its_head_and_tail():
    [entry] = await tool_entries(
        Call("t"), tools=[tool(lambda: "h" * 50_000 + "z" * 50_000, name="t")]
    )
    head, note, tail, _ = entry["seen"].split("\n")
    assert 49_900 < len(entry["seen"]) <= 50_000
    assert (set(head), set(tail), round(len(head) / len(tail), 2)) == ({"h"}, {"z"}, 1.5)
    assert f"{100_000 - len(head) - len(tail):,} characters left out" in note


async def test_safe_calls_overlap_and_others_run_alone_in_order():
    log, both = [], asyncio.Barrier(2)

    @tool(read_only=True)
    async def look(n: int):
        log.append("look")
        await both.wait()
        log.append("looked")
        return n

    @tool
    async def change(n: int):
        log.append(f"change {n}")
        await asyncio.sleep(0.01)
        log.append(f"changed {n}")
        return n

    names = ["look", "look", "change", "change", "look", "look"]
    calls = [Call(name, {"n": n}) for n, name in enumerate(names)]
    entries = await tool_entries(*calls, tools=[look, change])
    assert [entry["seen"] for entry in entries] == list("012345")
    looks = ["look", "look", "looked", "looked"]
    assert log == [*looks, "change 2", "changed 2", "change 3", "changed 3", *looks]


@pytest.mark.parametrize("options", [{"only_tools": ["ship"]}, {"exclude_tools": ["wipe"]}])
async def test_call_to_a_tool_that_was_not_offered_is_refused(options):
    ran = []
    wipe = tool(lambda: ran.append(1), name="wipe")
    [entry] = await tool_entries(Call("wipe"), tools=[ship, wipe], **options)
    assert (entry["error"], ran) == ("unknown_tool", [])
    assert entry["seen"].endswith("Tools: ship.")


def opaque(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda: tool(lambda: 1), "is not a valid tool name"),
        (lambda: tool(lambda *words: 1, name="t"), "named arguments"),
        (lambda: tool(opaque), "no JSON schema"),
        (lambda: Tool(name="t", description="", parameters={}, function=print), '"object"'),
        (lambda: Runtime(tools=[opaque]), "@tool"),
        (lambda: Runtime(tools=[ship, tool(refuses, name="ship")]), "Two tools"),
        (lambda: Runtime(store="folder"), "JsonlStore"),
        (lambda: Runtime(only_tools="read"), "list of names"),
        (lambda: Runtime(retry=3), "max_retries=3"),
        (lambda: Runtime(cwd="no/such/folder"), "not a folder"),
    ],
)
def test_mistakes_in_a_declaration_are_named(mistake, says):
    with pytest.raises(ConfigError, match=says):
        mistake()


async def test_misspelt_name_in_exclude_tools_is_an_error():
    with pytest.raises(ConfigError, match="no tool 'shp'"):
        await events_of(Runtime(model=ScriptedModel(), tools=[ship], exclude_tools=["shp"]))


async def test_null_for_an_optional_argument_means_its_default():
    [entry] = await tool_entries(
        Call("ship", {"to": {"city": "Oslo"}, "boxes": None}), tools=[ship]
    )
    assert entry["seen"] == "2 slow to Oslo for None"


def test_plain_tool_that_hangs_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from qi_core import Runtime, testing, tool
hang = tool(lambda: threading.Event().wait(), name="hang", timeout=0.01)
model = testing.ScriptedModel(testing.Call("hang"), "done")
print(asyncio.run(Runtime(model=model, tools=[hang]).run("go")).text)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"done\n"
