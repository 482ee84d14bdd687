"""What a tool can be made from, how its arguments are read, and tools that stand for others."""

import functools
import json
from typing import TYPE_CHECKING, Annotated

import pydantic
import pytest
from support import offered, tool_entries

from qi_core import Ask, Deny, Runtime, Tool, hookimpl, tool
from qi_core.testing import Call, ScriptedModel
from qi_core.types import Withheld

if TYPE_CHECKING:
    from decimal import Decimal

    from qi_core import Context


def look_up(base, number: int, *, key: str):
    """Look up a ticket."""
    return f"{base} {number} {key}"


class Greeter:
    """Greet someone."""

    async def __call__(self, name: "Annotated[str, pydantic.Field(max_length=5)]"):
        return f"Hello, {name}"


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_partial_is_a_tool_whose_filled_arguments_are_hidden_and_fixed(is_wrapped):
    function = functools.partial(look_up, "host", key="hidden")
    made = tool(functools.update_wrapper(function, look_up) if is_wrapped else function)
    assert (made.name, made.description) == ("look_up", "Look up a ticket.")
    assert made.parameters["properties"] == {"number": {"type": "integer"}}
    calls = Call("look_up", {"number": 3}), Call("look_up", {"number": 3, "key": "mine"})
    ran, refused = await tool_entries(*calls, tools=[made])
    assert (ran["seen"], refused["error"]) == ("host 3 hidden", "invalid_arguments")


@pytest.mark.parametrize("function", [Greeter(), functools.partial(Greeter())])
async def test_an_async_callable_object_is_a_tool(function):
    made = tool(function)
    assert (made.name, made.description) == ("Greeter", "Greet someone.")
    assert made.parameters["properties"]["name"]["maxLength"] == 5
    [entry] = await tool_entries(Call("Greeter", {"name": "Ann"}), tools=[made])
    assert entry["seen"] == "Hello, Ann"


async def test_the_context_and_the_result_may_have_types_that_only_a_type_checker_imports():
    @tool
    async def where(run: "Context", times: "int") -> "Decimal":
        return run.call_id[:0] + "here" * times

    assert list(where.parameters["properties"]) == ["times"]
    [entry] = await tool_entries(Call("where", {"times": 2}), tools=[where])
    assert entry["seen"] == "herehere"


class Item(pydantic.BaseModel):
    tags: list[str]
    note: str | None = None


@tool
def save(items: list[Item], text: str = "", either: str | list[int] = "", more: dict | None = None):
    return {"items": items, "text": text, "either": either, "more": more}


async def test_a_json_string_is_parsed_only_where_the_schema_wants_a_container():
    arguments = {
        "items": json.dumps([json.dumps({"tags": '["a"]', "note": "[1]"})]),
        "text": "[1]",
        "either": "[1]",
        "more": ' {"a": "[2]"}',
    }
    [entry] = await tool_entries(Call("save", arguments), tools=[save])
    expected = {
        "items": [{"tags": ["a"], "note": "[1]"}],
        "text": "[1]",
        "either": "[1]",
        "more": {"a": "[2]"},
    }
    assert json.loads(entry["seen"]) == entry["args"] == expected


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ({"ids": "[1, 2]"}, "3"),
        (json.dumps(json.dumps({"ids": [1, 2]})), "3"),
        ({"ids": "[1, 2"}, "Invalid arguments"),
        ({"ids": "[NaN]"}, "Invalid arguments"),
        ({"ids": "[" * 300 + "]" * 300}, "Invalid arguments"),
        ({"ids": '{"a": 1}'}, "Invalid arguments"),
    ],
    ids=["string", "encoded-twice", "cut-off", "nan", "deep", "other-kind"],
)
async def test_a_tool_with_a_written_schema_takes_a_json_string_too(arguments, result):
    schema = {"type": "object", "properties": {"ids": {"type": ["array", "null"]}}}
    total = Tool(name="total", description="", parameters=schema, function=lambda a: sum(a["ids"]))
    [entry] = await tool_entries(Call("total", arguments), tools=[total])
    assert entry["seen"].startswith(result)


def test_a_schema_mentions_null_only_where_leaving_the_argument_out_would_not_say_it():
    @tool
    def pick(
        needed: int | None,
        limit: int | None = 5,
        size: Annotated[int | None, pydantic.Field(description="Bytes.")] = None,
        id: int | str | None = None,
    ): ...

    nullable = [{"type": "integer"}, {"type": "null"}]
    assert pick.parameters["properties"] == {
        "needed": {"anyOf": nullable},
        "limit": {"anyOf": nullable, "default": 5},
        "size": {"type": "integer", "description": "Bytes."},
        "id": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    }


async def test_an_invalid_call_is_told_the_valid_arguments():
    [entry] = await tool_entries(Call("save", {"things": []}), tools=[save])
    assert "save takes: items (required), text, either, more. Nothing was run." in entry["seen"]


class Recorder:
    def __init__(self, verdict=lambda call: None):
        self.calls = []
        self.verdict = verdict

    @hookimpl
    def qi_check_tool(self, call):
        self.calls.append((call.name, dict(call.arguments), call.part_of))
        return self.verdict(call)


async def test_normalize_runs_before_any_guard_and_can_refuse():
    def normalize(arguments):
        if "bad" in arguments:
            raise ValueError("bad is not allowed")
        return {"text": arguments["words"]}

    echo = tool(lambda text: text, name="echo", normalize=normalize)
    guard = Recorder()
    calls = Call("echo", {"words": "hi"}), Call("echo", {"bad": 1})
    ran, refused = await tool_entries(*calls, tools=[echo], extensions=[guard])
    assert (ran["args"], guard.calls) == ({"text": "hi"}, [("echo", {"text": "hi"}, None)])
    assert refused["seen"].startswith("Invalid arguments: bad is not allowed. echo takes: text")


async def test_a_withheld_tool_is_not_offered_and_a_call_to_it_is_told_why():
    class Closed:
        @hookimpl
        def qi_offer_tools(self, tools):
            return [Withheld(candidate.name, "the shop is closed.") for candidate in tools]

    class Later:
        @hookimpl
        def qi_offer_tools(self, tools):
            assert not tools

    model = ScriptedModel(Call("save", {"items": []}), "done")
    result = await Runtime(model=model, tools=[save], extensions=[Closed(), Later()]).run("go")
    assert (result.status, offered(model.requests[0])) == ("completed", [])
    assert model.requests[1].messages[-1]["content"] == "Denied: the shop is closed."


def senders(**options):
    def each(arguments):
        return [{"to": to} for to in arguments["everyone"]]

    @tool(**options)
    def send(to: str):
        return "sent"

    @tool(stands_for={"send": each})
    def send_all(everyone: list[str]):
        return "sent all"

    return [send, send_all]


SEND_ALL = Call("send_all", {"everyone": ["a", "b"]})


async def test_guards_are_asked_about_the_calls_that_a_call_stands_for():
    guard = Recorder(lambda call: Deny("not b") if call.arguments.get("to") == "b" else None)
    [entry] = await tool_entries(SEND_ALL, tools=senders(), extensions=[guard])
    assert entry["seen"] == "Denied: not b"
    assert guard.calls == [
        ("send_all", {"everyone": ["a", "b"]}, None),
        ("send", {"to": "a"}, "send_all"),
        ("send", {"to": "b"}, "send_all"),
    ]


async def test_the_approval_of_the_other_tool_holds_the_call_once():
    tools = senders(approval=lambda arguments: Ask("It sends."))
    runtime = Runtime(model=ScriptedModel(SEND_ALL, "done"), tools=tools)
    session = (await runtime.run("go")).session
    [call] = session.pending
    assert (call.name, call.reason) == ("send_all", "It sends.")
    await session.decide(call.id, allow=True)
    assert (await runtime.resume(session)).status == "completed"


@pytest.mark.parametrize(
    ("answer", "seen"),
    [
        (lambda arguments: dict(arguments), "sent all"),
        (lambda arguments: Deny("no"), "Denied: no"),
        (lambda arguments: {"to": "c"}, "Denied: a hook has to adjust this change. Make it with"),
    ],
)
async def test_a_hook_that_would_change_or_refuse_a_part_stops_the_call(answer, seen):
    class Hook:
        @hookimpl
        def qi_tool_arguments(self, call):
            return answer(call.arguments) if call.name == "send" else None

    [entry] = await tool_entries(SEND_ALL, tools=senders(), extensions=[Hook()])
    assert entry["seen"].startswith(seen)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["send", "send_all"]),
        ({"exclude_tools": ["send"]}, []),
        ({"only_tools": ["send_all"]}, ["send_all"]),
    ],
)
async def test_a_tool_is_left_out_with_the_one_it_stands_for_unless_it_is_named(options, names):
    model = ScriptedModel("hi")
    await Runtime(model=model, tools=senders(), **options).run("go")
    assert offered(model.requests[0]) == names
