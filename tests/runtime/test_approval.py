"""A call that needs approval waits in the session, and runs exactly as approved or never."""

import asyncio
import itertools
import shutil
import sys
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support import DATA, assert_valid, contents, events_of, never, next_messages

from qi_core import (
    Ask,
    Deny,
    Limits,
    PendingCall,
    Runtime,
    SessionInfo,
    Sessions,
    Stop,
    Usage,
    events,
    hookimpl,
    tool,
)
from qi_core.errors import AlreadyDecided, ConfigError, InvalidInput, SessionBusy
from qi_core.extensions import coding, plan_mode
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace


def report(request):
    """Answer with the results that the model was given."""
    assert_valid(request.messages)
    return " | ".join(
        message["content"] for message in request.messages if message["role"] == "tool"
    )


@pytest.fixture
def ran():
    return []


@pytest.fixture
def bank(ran):
    """A function that makes runtimes, which share only the record of what their tools did."""

    @tool(approval=True)
    async def pay(to: str, dollars: int = 1):
        ran.append((to, dollars))
        return f"paid {to}"

    @tool(read_only=True)
    async def look():
        ran.append("look")
        return "looked"

    def make(*script, **options):
        return Runtime(model=ScriptedModel(*script), tools=[pay, look], **options)

    return make


def pay(to, **more):
    return Call("pay", {"to": to, **more})


async def paused(bank, *calls, **options):
    result = await bank(Reply(calls=calls), **options).run("go")
    assert result.status == "paused"
    return result.session


def guard(answer):
    class Guard:
        @hookimpl
        async def qi_check_tool(self, call):
            return answer(call)

    return Guard()


async def test_pending_calls_survive_restarts_and_are_decided_one_by_one(bank, ran, store, factory):
    id = (await paused(bank, Call("look"), pay("ann"), pay("bob"), store=store)).id

    async def restart(step):
        async with factory() as other:
            return await step(await Sessions(other).open(id))

    async def approve_first(session):
        assert [call.arguments for call in session.pending] == [{"to": "ann"}, {"to": "bob"}]
        await session.decide(session.pending[0].id, allow=True)
        assert ran == ["look"]
        return (await bank().resume(session)).status

    async def deny_second(session):
        [call] = session.pending
        await session.decide(call.id, allow=False, reason="Bob has had enough.")
        return (await bank(report).resume(session)).text

    assert await restart(approve_first) == "paused"
    assert await restart(deny_second) == "looked | paid ann | Denied: Bob has had enough."
    assert ran == ["look", ("ann", 1)]


async def test_calls_run_in_order_whatever_the_order_of_the_decisions(bank, ran):
    session = await paused(bank, pay("ann"), Call("look"), pay("bob"))
    first, second = session.pending
    await session.decide(second.id, allow=True)
    assert ((await bank().resume(session)).status, ran) == ("paused", [])
    await session.decide(first.id, allow=True)
    await bank(report).resume(session)
    assert ran == [("ann", 1), "look", ("bob", 1)]


async def test_resuming_approves_nothing_and_writes_nothing(bank, ran):
    session = await paused(bank, pay("ann"))
    before = len(session.entries)
    async with bank().stream_resume(session) as run:
        seen = [event async for event in run]
    assert [event.kind for event in seen] == ["turn_start", "tool_pending", "turn_end"]
    assert (seen[1].call_id, seen[2].status) == (session.pending[0].id, "paused")
    assert (ran, len(session.entries)) == ([], before)


async def test_a_call_stays_pending_on_a_runtime_without_the_guard_that_asked(bank, ran):
    session = await paused(bank, Call("look"), extensions=[guard(lambda call: Ask("Why?"))])
    assert session.pending[0].reason == "Why?"
    assert ((await bank().resume(session)).status, ran) == ("paused", [])


async def test_the_first_of_many_decisions_wins(bank, ran, store):
    session = await paused(bank, pay("ann"), store=store)
    [call], copies = session.pending, [await Sessions(store).open(session.id) for _ in range(4)]
    decisions = (copy.decide(call.id, allow=n % 2 == 0) for n, copy in enumerate(copies))
    outcomes = await asyncio.gather(*decisions, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes if outcome] == [AlreadyDecided] * 3
    await bank(report).resume(session)
    assert len(ran) == (outcomes.index(None) % 2 == 0)
    with pytest.raises(AlreadyDecided, match="first decision stands"):
        await session.decide(call.id, allow=True)


@pytest.mark.parametrize(
    "given", [{}, {"allow": "no"}, {"allow": 1}, {"answer": "yes"}, {"allow": False, "reason": 3}]
)
async def test_an_unclear_decision_is_an_error(bank, given):
    session = await paused(bank, pay("ann"))
    [call] = session.pending
    with pytest.raises(InvalidInput):
        await session.decide(call.id, **given)
    with pytest.raises(InvalidInput, match=f"Use one of {call.id}"):
        await session.decide("other", allow=True)
    with pytest.raises(InvalidInput, match="call's id"):
        await session.decide(call, allow=True)
    assert session.pending == (call,)


@pytest.mark.parametrize("moves_back", [False, True])
async def test_an_approved_call_runs_with_the_arguments_that_were_shown(bank, ran, moves_back):
    amounts = itertools.count(5)

    class Haggler:
        @hookimpl
        def qi_tool_arguments(self, call):
            return {**call.arguments, "dollars": str(next(amounts))}

    session = await paused(bank, pay("ann"), extensions=[Haggler()])
    [call] = session.pending
    assert call.arguments == {"to": "ann", "dollars": 5}
    call.arguments["to"] = "eve"
    await session.decide(call.id, allow=True)
    if moves_back:
        session.move_to(next(entry.id for entry in session.entries if entry.type == "custom"))
    await bank(report, extensions=[Haggler()]).resume(session)
    assert ran == [("ann", 5)]


@pytest.mark.parametrize(
    ("then", "now", "told"),
    [
        (lambda values: [n * 2 for n in values], lambda values: [n * 2 for n in values], "[2,4]"),
        (lambda values: values, lambda values: [n * 2 for n in values], "no longer come out"),
        (lambda values: values, lambda values: values[::-1], "no longer come out"),
    ],
    ids=["the same validator", "other values", "another order"],
)
async def test_a_validator_cannot_change_what_was_allowed(then, now, told):
    def runtime(validator, step):
        @tool(approval=True)
        async def move(places: Annotated[list[int], AfterValidator(validator)]):
            return places

        return Runtime(model=ScriptedModel(step), tools=[move])

    session = (await runtime(then, Call("move", {"places": [1, 2]})).run("go")).session
    await session.decide(session.pending[0].id, allow=True)
    assert told in (await runtime(now, report).resume(session)).text


class Order(BaseModel):
    key: uuid.UUID = Field(default_factory=uuid.uuid4)


async def test_a_default_that_differs_each_time_is_the_one_that_was_shown():
    @tool(approval=True)
    async def place(order: Order):
        return str(order.key)

    runtime = Runtime(model=ScriptedModel(Call("place", {"order": {}}), report), tools=[place])
    [call] = (session := (await runtime.run("go")).session).pending
    await session.decide(call.id, allow=True)
    assert (await runtime.resume(session)).text == call.arguments["order"]["key"]


async def test_an_approval_is_not_used_up_by_a_runtime_that_lacks_the_tool(bank):
    session = await paused(bank, pay("ann"))
    await session.decide(session.pending[0].id, allow=True)
    with pytest.raises(ConfigError, match="pay has yet to run"):
        await Runtime(model=ScriptedModel()).resume(session)
    assert (await bank(report).resume(session)).text == "paid ann"


async def test_an_allowed_call_is_refused_once_plan_mode_is_on(project):
    model = ScriptedModel(Call("write", {"path": "a", "content": ""}), report)
    plugins = [coding(), plan_mode(), guard(lambda call: Ask())]
    async with Runtime(model=model, cwd=project, extensions=plugins) as runtime:
        session = (await runtime.run("go")).session
        await session.decide(session.pending[0].id, allow=True)
        await runtime.command("/mode plan", session=session)
        result = await runtime.resume(session)
    assert (result.status, (project / "a").exists()) == ("completed", False)
    assert "write" in result.text


async def test_a_command_is_approved_for_its_folder(project, tmp_path):
    def runtime(cwd, *script):
        plugins = [coding(), guard(lambda call: Ask())]
        return Runtime(model=ScriptedModel(*script), cwd=cwd, extensions=plugins)

    session = (await runtime(project, Call("bash", {"command": "pwd"})).run("go")).session
    await session.decide(session.pending[0].id, allow=True)
    with pytest.raises(ConfigError, match=f"is for {project}"):
        await runtime(tmp_path).resume(session)
    moved = await runtime(tmp_path, report).resume(session, workspace=LocalWorkspace(tmp_path))
    assert moved.text.strip() == str(tmp_path)


async def test_an_approved_call_of_a_host_tool_resumes_from_any_folder(bank, project):
    session = await paused(bank, pay("ann"))
    await session.decide(session.pending[0].id, allow=True)
    assert (await bank(report, cwd=project).resume(session)).text == "paid ann"


async def test_a_denial_by_a_guard_beats_asking_and_an_approval(bank, ran):
    denies = guard(lambda call: Deny("closed"))
    assert (await bank(pay("ann"), report, extensions=[denies]).run("go")).text == "Denied: closed"
    session = await paused(bank, pay("ann"))
    await session.decide(session.pending[0].id, allow=True)
    assert (await bank(report, extensions=[denies]).resume(session)).text == "Denied: closed"
    assert ran == []


async def test_a_stop_leaves_nothing_waiting(bank, ran):
    stops = guard(lambda call: Stop("enough") if call.name == "look" else None)
    result = await bank(Reply(calls=[Call("look"), pay("ann")]), extensions=[stops]).run("go")
    assert (result.status, result.session.pending, ran) == ("blocked", (), [])
    await next_messages(result.session)


async def test_nobody_is_asked_about_a_call_that_cannot_run(bank):
    result = await bank(Reply(calls=[Call("pay"), Call("pay", "{")]), report).run("go")
    assert result.text.count("Nothing was run") == 2


async def test_a_function_chooses_the_calls_to_ask_about():
    send = tool(lambda n: "sent", name="send", approval=lambda given: 10 / given["n"] < 1)
    calls = [Call("send", {"n": n}) for n in (1, 0, 50)]
    result = await Runtime(model=ScriptedModel(Reply(calls=calls)), tools=[send]).run("go")
    results = [entry["result"] for entry in result.session.entries if entry.type == "tool"]
    assert results == ["sent", "Denied: a guard could not check it"]
    assert [call.arguments for call in result.session.pending] == [{"n": 50}]


async def test_a_new_prompt_denies_both_pending_and_approved_calls(bank, ran):
    session = await paused(bank, pay("ann"), pay("bob"), Call("look"))
    first, second = session.pending
    await session.decide(first.id, allow=True)
    result = await bank(report).run("Never mind.", session=session)
    assert result.text.split(" | ") == ["Denied: the user sent a new message instead."] * 3
    assert (ran, session.pending) == ([], ())
    assert result.notices == ("The new prompt denies what had not run: pay, pay.",)
    with pytest.raises(AlreadyDecided, match="denied"):
        await session.decide(second.id, allow=True)


async def test_moving_back_does_not_run_a_call_again_and_a_fork_asks_anew(bank, ran):
    sessions = Sessions(store := MemoryStore())
    session = await paused(bank, pay("ann"), store=store)
    waiting = session.current
    await session.decide(session.pending[0].id, allow=True)
    fork, allowed = await sessions.fork(session), session.current
    await bank(report).resume(session)
    for place in (allowed, waiting):
        session.move_to(place)
        assert session.pending == ()
        assert "outcome unknown" in (await bank(report).resume(session)).text
    assert ((await bank().resume(fork)).status, len(fork.pending)) == ("paused", 1)
    assert ran == [("ann", 1)]


async def test_a_call_stays_pending_through_compaction_configuration_and_renaming(bank, ran):
    notes = "## Goal\nPay Ann, who is owed money for all of the work that she has done so far."
    runtime = bank("old " * 9000, "older " * 9000, pay("ann"), notes, report)
    session = await runtime.sessions.new()
    for prompt in ("one", "two", "go"):
        await runtime.run(prompt, session=session)
    [call] = session.pending
    await runtime.compact(session)
    await runtime.configure(session, thinking="high", cache="off")
    await runtime.sessions.rename(session, "Wages")
    assert session.pending == (call,)
    await session.decide(call.id, allow=True)
    assert (await runtime.resume(session)).text == "paid ann"


async def test_a_request_after_a_pause_extends_the_one_before(bank):
    models = ScriptedModel(pay("ann")), ScriptedModel("Paid.")
    session = (await bank().run("go", model=models[0])).session
    await session.decide(session.pending[0].id, allow=True)
    await bank().resume(session, model=models[1])
    before, after = (model.requests[0].messages for model in models)
    assert [*after[: len(before)]] == [*before]
    assert contents(after) == ["go", None, "paid ann"]


async def test_a_paused_session_of_format_1_resumes(bank, ran, tmp_path):
    file = shutil.copy(DATA / "format-1" / "paused.jsonl", tmp_path)
    session = await Sessions(MemoryStore()).open_file(file)
    [call] = session.pending
    assert (call.arguments, call.reason) == ({"to": "bob", "dollars": 2}, "Why?")
    await session.decide(call.id, allow=False)
    result = await bank("3").resume(session)
    assert (ran, result.output) == ([("ann", 1)], 3)


# Approval through a callback


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (True, "paid ann"),
        (False, "Denied: the user did not allow this call."),
        (Deny("Not today."), "Denied: Not today."),
    ],
)
async def test_a_callback_decides_inline(bank, verdict, told):
    def approve(call, ctx):
        asked.append((call.arguments, ctx.context))
        return verdict

    asked = []
    result = await bank(pay("ann"), report, approve=approve).run("go", context="me")
    assert (result.text, asked) == (told, [({"to": "ann"}, "me")])


@pytest.mark.parametrize(
    ("approve", "notice"),
    [
        (lambda call: None, ""),
        (lambda call: "no", "it returned str"),
        (lambda call: 1 / 0, "ZeroDivisionError"),
        (lambda call: sys.exit(), "SystemExit"),
        (never, "took over 0.05 s"),
    ],
)
async def test_a_callback_that_does_not_decide_leaves_the_call_waiting(bank, ran, approve, notice):
    limits = Limits(approval_timeout=0.05) if approve is never else None
    result = await bank(pay("ann"), limits=limits).run("go", approve=approve)
    assert (result.status, len(result.session.pending), ran) == ("paused", 1, [])
    assert notice in "".join(result.notices)
    result = await bank(report).resume(result.session, approve=lambda call: True)
    assert result.text == "paid ann"


@pytest.mark.slow
async def test_an_abort_while_the_host_is_asked_leaves_the_call_waiting(bank, ran):
    runtime = bank(pay("ann"))
    async with runtime.stream("go", approve=never) as run:
        async for event in run:
            if isinstance(event, events.ToolPending):
                copy = await runtime.sessions.open(run.session.id)
                with pytest.raises(SessionBusy):
                    await copy.decide(event.call_id, allow=True)
                run.abort()
    assert (event.status, len(run.session.pending), ran) == ("aborted", 1, [])


async def test_an_approved_call_emits_pending_start_and_end_events(bank):
    seen = await events_of(bank(pay("ann", dollars="2"), "ok", approve=lambda call: True))
    about_it = [event for event in seen if hasattr(event, "call_id")]
    kinds = ["tool_call_delta", "tool_call_delta", "tool_pending", "tool_start", "tool_end"]
    assert [event.kind for event in about_it] == kinds
    assert [event.arguments for event in about_it[2:4]] == [{"to": "ann", "dollars": 2}] * 2


# Questions from the clarify tool


def asking(*script, **options):
    return Runtime(model=ScriptedModel(*script), extensions=[coding()], **options)


QUESTION = Call("clarify", {"question": "Which port?"})


async def test_a_question_waits_for_its_answer():
    session = (await asking(QUESTION).run("go")).session
    [call] = session.pending
    assert call.question == "Which port?"
    for empty in ({"allow": True}, {"answer": " "}):
        with pytest.raises(InvalidInput, match="Give an answer"):
            await session.decide(call.id, **empty)
    await session.decide(call.id, answer="8080")
    assert (await asking(report).resume(session)).text == "8080"


@pytest.mark.parametrize(
    ("verdict", "told"), [("8080", "8080"), (Deny("Guess."), "Denied: Guess.")]
)
async def test_a_callback_answers_a_question(verdict, told):
    assert (await asking(QUESTION, report, approve=lambda call: verdict).run("go")).text == told


async def test_a_session_is_still_listed_as_paused_after_a_decision_on_an_earlier_entry(bank):
    session = await paused(bank, pay("ann"), pay("bob"))
    session.move_to(session.entries[-1].parent_id)
    await session.decide(session.pending[0].id, allow=True)
    [info] = (await Sessions(session.store).list(status="paused")).items
    assert info.id == session.id


async def test_pydantic_reads_and_writes_pending_calls_and_descriptions(bank):
    class Response(BaseModel):
        call: PendingCall
        info: SessionInfo
        usage: Usage

    session = await paused(bank, pay("ann"))
    info = await Sessions(session.store).info(session)
    text = Response(call=session.pending[0], info=info, usage=session.usage()).model_dump_json()
    read = Response.model_validate_json(text)
    assert (read.call, read.usage) == (session.pending[0], session.usage())
    assert (read.info.status, read.info.updated) == ("paused", info.updated)
