"""Plugins: what each hook can do, and what happens when one fails."""

import asyncio
import time
from contextlib import asynccontextmanager
from hashlib import sha256
from types import SimpleNamespace

import anyio
import attrs
import pytest
from support import contents, events_of, never, next_messages, results, said, tool_entries

from qi_core import Attachment, Deny, Limits, Runtime, Sessions, Stop, ToolResult, hookimpl, tool
from qi_core.errors import ConfigError, HookError, InvalidInput
from qi_core.extensions import coding
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace


def plugin(name="Plugin", **hooks):
    """Make a plugin of plain functions."""
    methods = {hook: staticmethod(hookimpl(function)) for hook, function in hooks.items()}
    return type(name, (), methods)()


@tool
def pay(amount: int):
    return f"paid {amount}"


PAY = Call("pay", {"amount": 5})


async def test_plugins_provide_tools_and_instructions_inside_their_lifespan():
    log = []

    @asynccontextmanager
    async def connection():
        log.append("open")
        yield
        log.append("close")

    first = plugin(
        qi_lifespan=lambda: connection(),
        qi_tools=lambda: log.append("tools") or [pay],
        qi_instructions=lambda: "First.",
    )
    model = ScriptedModel("a1", "a2")
    extensions = [first, plugin(qi_instructions=lambda ctx: f"For {ctx.context}.")]
    async with Runtime(model=model, instructions="Last.", extensions=extensions) as runtime:
        await runtime.run("q1", context="Acme")
        await runtime.run("q2")
    assert log == ["open", "tools", "close"]
    assert model.requests[0].messages[0]["content"] == "First.\n\nFor Acme.\n\nLast."
    assert model.requests[0].tools[0]["function"]["name"] == "pay"


async def test_plain_and_async_transforms_chain_in_order():
    async def second(prompt):
        return prompt + " b"

    extensions = [plugin(qi_input=f) for f in (lambda prompt: prompt + " a", lambda: None, second)]
    result = await Runtime(model=ScriptedModel("ok"), extensions=extensions).run("q")
    assert said(result.session) == ["q a b", "ok"]


async def test_refused_input_is_not_stored():
    runtime = Runtime(model=ScriptedModel(), extensions=[plugin(qi_input=lambda: Stop("No."))])
    result = await runtime.run("q")
    assert (result.status, result.notices, result.session.entries) == ("blocked", ("No.",), ())


async def test_request_hook_changes_the_wire_and_not_the_log():
    def remind(request):
        return attrs.evolve(request, messages=[*request.messages, {"role": "user", "content": "!"}])

    model = ScriptedModel(PAY, "ok")
    await Runtime(model=model, tools=[pay], extensions=[plugin(qi_request=remind)]).run("q")
    assert contents(model.requests[1].messages) == ["q", None, "paid 5", "!"]


async def test_tool_that_a_hook_does_not_offer_is_refused():
    [entry] = await tool_entries(PAY, tools=[pay], extensions=[plugin(qi_offer_tools=lambda: ())])
    assert entry["error"] == "unknown_tool"


async def test_guard_sees_the_final_validated_arguments():
    seen = []
    hooks = plugin(
        qi_check_tool=lambda call: seen.append(call.arguments),
        qi_tool_arguments=lambda call: {"amount": f"{call.arguments['amount']}00"},
        qi_tool_result=lambda result: ToolResult(result.text.upper()),
    )
    [entry] = await tool_entries(PAY, tools=[pay], extensions=[hooks])
    assert (seen, entry["args"], entry["seen"]) == ([{"amount": 500}], {"amount": 500}, "PAID 500")


async def test_one_denial_beats_any_allowance():
    guards = [
        plugin(qi_check_tool=f) for f in (lambda: None, lambda: Deny("Too much."), lambda: None)
    ]
    [entry] = await tool_entries(PAY, tools=[pay], extensions=guards)
    assert (entry["error"], entry["seen"]) == ("denied", "Denied: Too much.")


@pytest.mark.parametrize(
    "guard",
    [lambda: 1 / 0, lambda: never(), lambda: time.sleep(1), lambda: False],
    ids=["raises", "async-hangs", "plain-blocks", "answers-false"],
)
async def test_guard_that_fails_or_times_out_denies_the_call(guard):
    options = {"extensions": [plugin(qi_check_tool=guard)], "limits": Limits(hook_timeout=0.05)}
    [entry] = await tool_entries(PAY, tools=[pay], **options)
    assert entry["error"] == "denied"


async def test_plugin_can_ask_for_more_time():
    class Patient:
        hook_timeout = 60

        @hookimpl
        async def qi_check_tool(self):
            await asyncio.sleep(0.05)

    options = {"extensions": [Patient()], "limits": Limits(hook_timeout=0.01)}
    [entry] = await tool_entries(PAY, tools=[pay], **options)
    assert not entry.get("error")


async def test_guard_stops_the_turn_and_no_later_call_runs():
    guard = plugin(
        qi_check_tool=lambda call: Stop("Fraud.") if call.arguments["amount"] > 5 else None
    )
    model = ScriptedModel(Reply(calls=[PAY, Call("pay", {"amount": 6}), PAY]))
    result = await Runtime(model=model, tools=[pay], extensions=[guard]).run("q")
    assert (result.status, result.notices) == ("blocked", ("Fraud.",))
    stopped = "Not run, and the turn was stopped: Fraud."
    assert contents(await next_messages(result.session))[2:5] == ["paid 5", stopped, stopped]


async def test_turn_end_hook_makes_the_model_continue():
    nag = plugin(qi_turn_end=lambda text: None if "tested" in text else "Run the tests.")
    result = await Runtime(model=ScriptedModel("done", "tested"), extensions=[nag]).run("q")
    assert (result.text, said(result.session)) == (
        "tested",
        ["q", "done", "Run the tests.", "tested"],
    )


@pytest.mark.parametrize(
    "hook",
    [
        "qi_tools",
        "qi_lifespan",
        "qi_instructions",
        "qi_context",
        "qi_input",
        "qi_offer_tools",
        "qi_request",
        "qi_tool_arguments",
        "qi_tool_result",
        "qi_turn_end",
    ],
)
@pytest.mark.parametrize("wrong", [lambda: 1 / 0, lambda: 42], ids=["raises", "wrong-type"])
async def test_failing_hook_stops_the_run_with_its_name(hook, wrong):
    extensions = [plugin("Faulty", **{hook: lambda: wrong()})]
    runtime = Runtime(model=ScriptedModel(PAY, "ok"), tools=[pay], extensions=extensions)
    session = await runtime.sessions.new()
    with pytest.raises(HookError, match=f"Faulty.{hook}"):
        await runtime.run("q", session=session)
    assert contents(await next_messages(session))[-1] == "go on"


async def test_observer_sees_every_event_and_its_failure_is_one_notice():
    seen = []
    extensions = [
        plugin("Faulty", qi_event=lambda: 1 / 0),
        plugin(qi_event=lambda event: seen.append(event)),
    ]
    events = await events_of(Runtime(model=ScriptedModel("a b c"), extensions=extensions))
    assert seen == events
    [notice] = [event for event in events if event.kind == "notice"]
    assert "Faulty.qi_event" in notice.text
    assert events[-1].status == "completed"


@pytest.mark.parametrize(
    ("extension", "says"),
    [
        (plugin(qi_chek_tool=lambda: None), "qi_chek_tool"),
        (plugin(qi_check_tool=lambda cal: None), "cal"),
        (SimpleNamespace(qi_check_tool=lambda call: None), "@hookimpl"),
        (plugin, "not a plugin"),
    ],
)
def test_mistake_that_would_leave_a_guard_uncalled_is_refused(extension, says):
    with pytest.raises(ConfigError, match=says):
        Runtime(extensions=[extension])


def test_lifespan_has_one_task_and_starts_again_on_a_new_loop():
    log = []

    @asynccontextmanager
    async def client():
        async with anyio.create_task_group():
            log.append("open")
            try:
                yield
            finally:
                log.append("close")

    async def run_and_close():
        await asyncio.create_task(runtime.run("q2"))
        await runtime.aclose()

    extensions = [plugin(qi_lifespan=lambda: client(), qi_tools=lambda: [pay])]
    runtime = Runtime(model=ScriptedModel("a1", "a2"), extensions=extensions)
    asyncio.run(runtime.run("q1"))
    asyncio.run(run_and_close())
    assert log == ["open", "close"] * 2


async def test_hook_cannot_offer_what_the_host_has_left_out():
    [entry] = await tool_entries(
        PAY, only_tools=[], extensions=[plugin(qi_offer_tools=lambda: [pay])]
    )
    assert entry["error"] == "unknown_tool"


@pytest.mark.parametrize("hooks", [{"qi_input": lambda: " "}, {"qi_context": lambda: {"n": 3}}])
async def test_unusable_answer_of_the_right_type_is_a_hook_error(hooks):
    with pytest.raises(HookError, match="must return"):
        await Runtime(model=ScriptedModel(), extensions=[plugin(**hooks)]).run("q")


async def test_result_that_a_failing_hook_should_have_changed_is_withheld():
    extensions = [plugin(qi_tool_result=lambda: 1 / 0)]
    runtime = Runtime(model=ScriptedModel(PAY), tools=[pay], extensions=extensions)
    with pytest.raises(HookError):
        await runtime.run("q")
    messages = await next_messages(await runtime.sessions.latest())
    assert messages[2]["content"].endswith("it ran, but its result is withheld.")


async def test_a_resume_does_not_skip_the_end_of_a_turn():
    answers = iter([RuntimeError("The tests would not start."), "Fix the tests.", None])

    class Checks:
        @hookimpl
        def qi_turn_end(self):
            if isinstance(answer := next(answers), Exception):
                raise answer
            return answer

    runtime = Runtime(model=ScriptedModel("Done.", "Fixed."), extensions=[Checks()])
    session = await runtime.sessions.new()
    with pytest.raises(HookError):
        await runtime.run("go", session=session)
    assert [(await runtime.resume(session)).text for _ in range(2)] == ["Fixed."] * 2


async def test_attach_adds_to_the_final_prompt():
    class Ticket:
        @hookimpl
        def qi_attach(self, attachments, prompt):
            return [*attachments, Attachment("ticket", f"about {prompt}")]

    model = ScriptedModel("ok")
    await Runtime(model=model, extensions=[Ticket()]).run("rows")
    [message] = model.requests[0].messages
    assert message["content"] == 'rows\n\n<attachment name="ticket">\nabout rows\n</attachment>'


async def test_reply_answers_a_waiting_call_or_keeps_it_waiting():
    class Form:
        @hookimpl
        def qi_reply(self, prompt, call):
            return ToolResult(f"{call.name}: {prompt}") if prompt.isdigit() else Stop("A number.")

    pick = tool(lambda: "ran", name="pick", approval=True)
    runtime = Runtime(model=ScriptedModel(Call("pick"), "ok"), tools=[pick], extensions=[Form()])
    session = (await runtime.run("go")).session
    assert (await runtime.run("many", session=session)).status == "paused"
    await runtime.run("3", session=session)
    assert (said(session), results(session)) == (["go", "3", "ok"], ["pick: 3"])


async def test_workspace_of_one_call_can_be_replaced(project, tmp_path):
    class Elsewhere:
        @hookimpl
        def qi_workspace(self, call):
            return LocalWorkspace(tmp_path) if call.name == "write" else None

    writes = Call("write", {"path": "f", "content": ""})
    seen = await tool_entries(writes, Call("ls"), cwd=project, extensions=[coding(), Elsewhere()])
    assert ((tmp_path / "f").exists(), "empty folder" in seen[1]["seen"]) == (True, True)


async def test_blobs_of_a_plugin_go_with_a_fork(store):
    session = await (sessions := Sessions(store)).new()
    async with session.hold() as append:
        await append("mine.picture", digest := sha256(b"\xff").hexdigest(), blobs=[b"\xff"])
        with pytest.raises(InvalidInput, match="list of bytes"):
            await append("mine.picture", None, blobs=["text"])
    fork = await sessions.fork(session)
    await sessions.delete(session.id)
    assert (fork.state("mine.picture"), await fork.blob(digest)) == (digest, b"\xff")
    assert [await fork.blob(missing) for missing in ("0" * 64, "../no digest")] == [None, None]


def test_plugin_that_only_sets_up_others_is_refused_by_a_bare_runtime():
    class Guards:
        @hookimpl
        def qi_setup(self):
            return []

    with pytest.raises(ConfigError, match="Guards has only qi_setup"):
        Runtime(extensions=[Guards()])
