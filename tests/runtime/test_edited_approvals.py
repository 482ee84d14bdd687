"""Arguments that the user gives a call are checked like the model's, and are what the log shows."""

import json
from datetime import datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, SecretStr
from support import assert_valid, events_of, results
from support.strict_providers import Say, Think, Use
from support.transports import each_transport

from qi_core import Ask, Deny, Runtime, Sessions, hookimpl, tool
from qi_core.errors import InvalidInput
from qi_core.extensions import coding, permissions
from qi_core.testing import Call, Reply, ScriptedModel


@tool(approval=True)
async def refund(order: int, dollars: float):
    """Refund an order."""
    return f"Refunded ${dollars:g} of order {order}."


async def edit(arguments, *plugins):
    """Allow a refund with other arguments, and return the call and result that the model sees."""
    model = ScriptedModel(Call("refund", {"order": 41, "dollars": 80}), "Done.")
    runtime = Runtime(model=model, tools=[refund], extensions=plugins)
    session = (await runtime.run("go")).session
    await session.decide(session.pending[0].id, allow=True, arguments=arguments)
    assert (await runtime.resume(await runtime.sessions.open(session.id))).status == "completed"
    assert_valid(messages := model.requests[-1].messages)
    return json.loads(messages[1]["tool_calls"][0]["function"]["arguments"]), messages[2]["content"]


async def test_the_model_sees_what_ran_and_who_changed_it():
    arguments, result = await edit({"order": "41", "dollars": 50})
    assert arguments == {"order": "41", "dollars": 50}
    assert result.startswith("[The user replaced your arguments.")
    assert result.endswith("Refunded $50 of order 41.")


async def test_arguments_that_come_back_unchanged_are_no_edit():
    assert (await edit({"dollars": 80.0, "order": 41}))[1] == "Refunded $80 of order 41."


@pytest.mark.parametrize("arguments", [{"order": 41, "dollars": "all"}, {"dollars": 5}, {}])
async def test_invalid_arguments_run_nothing(arguments):
    sent, result = await edit(arguments)
    assert sent == arguments
    assert "Invalid arguments" in result
    assert "Refunded" not in result


async def test_the_hooks_and_guards_get_the_new_arguments():
    class Policy:
        @hookimpl
        def qi_tool_arguments(self, call):
            return {**call.arguments, "order": 41}

        @hookimpl
        def qi_check_tool(self, call):
            return Deny("over the limit") if call.arguments["dollars"] > 100 else None

    assert "would give order another value" in (await edit({"order": 7, "dollars": 5}, Policy()))[1]
    assert (await edit({"order": 41, "dollars": 500}, Policy()))[1].endswith("over the limit")


async def test_an_edit_does_not_answer_a_guard_that_never_asked():
    class Manager:
        @hookimpl
        def qi_check_tool(self, call):
            return Ask("A manager must agree.") if call.arguments["dollars"] > 100 else None

    _, result = await edit({"order": 41, "dollars": 500}, Manager())
    assert "need an approval of their own (A manager must agree.)" in result


async def edit_call(function, written, changes, *plugins, approval=True):
    """Change some arguments as the manual shows. Return the result, and all that the model saw."""
    model = ScriptedModel(Call("act", written), "Done.")
    tools = [tool(function, name="act", approval=approval)]
    runtime = Runtime(model=model, tools=tools, extensions=plugins)
    session = (await runtime.run("go")).session
    [call] = session.pending
    await session.decide(call.id, allow=True, arguments={**call.arguments, **changes})
    await runtime.resume(session)
    return results(session)[0], str(model.requests[-1].messages)


class Login(BaseModel):
    user: Annotated[str, AfterValidator(str.lower)]
    password: SecretStr
    port: int = 22


def send(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)], login: Login):
    return f"{cents} {login.user} {login.password.get_secret_value()} {login.port}"


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ({"login": {"user": "Bob", "password": "**********", "port": 22}}, "500 bob hunter2 22"),
        ({"login": {"user": "ann", "password": "**********", "port": "23"}}, "500 ann hunter2 23"),
        ({"cents": 400}, "Not run: a hook or a validator would give cents another value"),
    ],
)
async def test_no_validator_is_applied_twice(changes, result):
    written = {"cents": 5, "login": {"user": "ann", "password": "hunter2"}}
    assert (await edit_call(send, written, changes))[0].startswith(result)


class Item(BaseModel):
    sku: str
    count: int = 1


def order(
    items: list[Item], due: datetime, tip: Annotated[int, AfterValidator(lambda tip: tip * 100)] = 0
):
    return f"{[item.count for item in items]} {due:%d} {tip}"


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ({"items": [{"sku": "a", "count": 2}, {"sku": "b"}]}, "[2, 1] 01 0"),
        ({"due": "2027-01-09T00:00:00.000+00:00"}, "[1] 09 0"),
        ({"tip": 300}, "Not run: a hook or a validator would give tip another value"),
    ],
)
@pytest.mark.parametrize("more", [{}, {"tip": 0}])
async def test_validation_may_tidy_a_new_value_but_not_convert_it(changes, result, more):
    written = {"items": [{"sku": "a"}], "due": "2027-01-01T00:00:00Z", **more}
    assert (await edit_call(order, written, changes))[0].startswith(result)


@pytest.mark.parametrize(
    "adjust",
    [
        lambda count: {"force": True} if count > 10 else {},
        lambda count: {"force": count > 10},
        lambda count: {"count": min(count, 10)},
    ],
    ids=["adds", "changes", "clamps"],
)
async def test_nothing_runs_with_a_value_that_the_approver_never_saw(adjust):
    class Adjust:
        @hookimpl
        def qi_tool_arguments(self, call):
            return {**call.arguments, **adjust(call.arguments["count"])}

    def buy(count: int, force: bool = False):
        return "bought"

    assert (await edit_call(buy, {"count": 1}, {"count": 2}, Adjust()))[0] == "bought"
    assert "another value" in (await edit_call(buy, {"count": 1}, {"count": 50}, Adjust()))[0]


@pytest.mark.parametrize(("cents", "result"), [(1250, "paid"), (7_000_000, "Not run")])
async def test_a_reason_may_quote_the_amount_but_not_change_another_number(cents, result):
    def levels(arguments):
        level = 3 if arguments["cents"] > 100_000 else 1
        return Ask(f"${arguments['cents'] / 100:,.2f} needs a level {level} signature.")

    def pay(cents: int):
        return "paid"

    told, _ = await edit_call(pay, {"cents": 8000}, {"cents": cents}, approval=levels)
    assert told.startswith(result)


async def test_no_hook_is_applied_twice_and_the_model_never_sees_what_one_adds():
    class Confine:
        @hookimpl
        def qi_tool_arguments(self, call):
            path = f"ann/{call.arguments['path']}"
            return {**call.arguments, "path": path, "token": "host-only"}

    def save(path: str, note: str, tags: set[str], token: str = ""):
        return f"{path} {note} {sorted(tags)} {bool(token)}"

    written = {"path": "x", "note": "old", "tags": list("fedcba")}
    result, seen = await edit_call(save, written, {"note": "new", "tags": ["b", "a"]}, Confine())
    assert result == "ann/x new ['a', 'b'] True"
    assert "host-only" not in seen
    result, seen = await edit_call(save, written, {"path": "ann/y"}, Confine())
    assert "would give path another value" in result
    assert "host-only" not in seen


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ({"to": "Bo", "dollars": 999.5}, "paid"),
        ({"dollars": 5000}, "Not run: the new arguments need an approval of their own (The CFO"),
        ({"dollars": 0}, "Not run: the new arguments need an approval of their own"),
    ],
)
async def test_an_edit_does_not_answer_a_stricter_question_of_the_same_guard(changes, result):
    def tiers(arguments):
        who = "The CFO" if arguments["dollars"] > 1000 else "A clerk"
        reason = f"{who} must approve ${arguments['dollars']:,.2f} for {arguments['to']}."
        return Ask(reason, question=None if arguments["dollars"] else "Why nothing?")

    def pay(to: str, dollars: float):
        return "paid"

    told, _ = await edit_call(pay, {"to": "Ann", "dollars": 5}, changes, approval=tiers)
    assert told.startswith(result)


async def test_an_edit_does_not_answer_a_guard_that_now_gives_no_reason():
    def tiers(arguments):
        return Ask() if arguments["dollars"] > 1000 else Ask("A clerk may approve this.")

    def pay(dollars: int):
        return "paid"

    told, _ = await edit_call(pay, {"dollars": 5}, {"dollars": 5000}, approval=tiers)
    assert "need an approval of their own" in told


async def test_a_reader_that_ignores_the_new_arguments_finds_a_denial():
    model = ScriptedModel(Call("refund", {"order": 41, "dollars": 5000}))
    session = (await Runtime(model=model, tools=[refund]).run("go")).session
    await session.decide(session.pending[0].id, allow=True, arguments={"order": 41, "dollars": 5})
    assert (session.entries[-1]["allow"], session.entries[-1].view.allowed) == (False, True)


async def test_an_edit_cannot_get_around_a_permission_rule(project):
    policy = permissions(ask=["write"], deny=["edit(.env)"])
    calls = [Call("write", {"path": name, "content": "x"}) for name in ("a", "b")]
    model = ScriptedModel(Reply(calls=calls), "Done.")
    runtime = Runtime(model=model, cwd=project, extensions=[coding(), policy])
    session = (await runtime.run("go")).session
    for call, path in zip(session.pending, [".env", "c"], strict=True):
        await session.decide(call.id, allow=True, arguments={"path": path, "content": "y"})
    await runtime.resume(session)
    assert {file.name: file.read_text() for file in project.iterdir()} == {"c": "y"}


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        ({"arguments": {"order": 1}}, "needs a yes or a no"),
        ({"allow": False, "arguments": {"order": 1}}, "denied takes no arguments"),
        ({"allow": True, "arguments": '{"order": 1}'}, "takes a dict"),
        ({"allow": True, "arguments": {"order": object()}}, "must be JSON"),
        ({"allow": True, "arguments": {"dollars": float("nan")}}, "must be JSON"),
    ],
)
async def test_a_doubtful_edit_decides_nothing(decision, message):
    model = ScriptedModel(Call("refund", {"order": 41, "dollars": 80}))
    session = (await Runtime(model=model, tools=[refund]).run("go")).session
    [call] = session.pending
    with pytest.raises(InvalidInput, match=message):
        await session.decide(call.id, **decision)
    assert session.pending == (call,)


async def test_events_and_exports_show_the_new_arguments_and_a_fork_decides_again():
    model = ScriptedModel(Call("refund", {"order": 41, "dollars": 8765}), "Done.", "Done.")
    runtime = Runtime(model=model, tools=[refund])
    session = (await runtime.run("go")).session
    await session.decide(session.pending[0].id, allow=True, arguments={"order": 41, "dollars": 5})
    fork = await Sessions(session.store).fork(session)
    async with runtime.stream_resume(session) as run:
        [start] = [event async for event in run if event.kind == "tool_start"]
    assert (start.arguments["dollars"], start.approved) == (5, True)
    assert "8765" not in await runtime.sessions.export(session)

    assert fork.pending[0].arguments["dollars"] == 8765
    await events_of(runtime, "Never mind.", session=fork)
    assert results(fork) == ["Denied: the user sent a new message instead."]


@each_transport
async def test_every_protocol_takes_an_edited_call_after_its_thinking(makers, name):
    call = Use("refund", {"order": 41, "dollars": 8765})
    makers.will([Think("Hm."), call], [Think("So."), Say("Done.")], [Say("Bye.")])
    async with makers.model(name) as model:
        runtime = Runtime(model=model, tools=[refund], thinking="low")
        session = (await runtime.run("go")).session
        arguments = {"order": 41, "dollars": 5}
        await session.decide(session.pending[0].id, allow=True, arguments=arguments)
        await runtime.resume(session)
        assert (await runtime.run("Thanks.", session=session)).text == "Bye."
    assert "8765" not in str(makers.provider.last.body)
