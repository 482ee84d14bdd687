"""An unexpected exception in a host's code is logged without keys, and raised in tests."""

import asyncio
import subprocess
import sys
import threading
import traceback
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Annotated

import pydantic
import pytest
from support import assert_valid, never, next_messages, results

from qi_core import Limits, Runtime, Stop, hookimpl, tool
from qi_core.agents import Assignment
from qi_core.commands import Command
from qi_core.errors import HookError, InvalidInput, ToolError
from qi_core.extensions import masking
from qi_core.masking import Masker
from qi_core.testing import Call, Reply, ScriptedModel, raise_exceptions

KEY = "Zq7" + "Lw92mXv4Rt8Kp1Hs6Bn3"


def bug(*_):
    return {}["missing"]


def plugin(**hooks):
    marked = {name: hookimpl(function) for name, function in hooks.items()}
    return SimpleNamespace(__name__="mine", **marked)


def work(number: int = 1) -> str:
    return "worked"


def plain_bug():
    bug()


async def async_bug():
    bug()


def validated(number: Annotated[int, pydantic.AfterValidator(lambda value: bug())]): ...


def raising(error):
    def work():
        raise error

    return tool(work)


def options_with(*tools, **options):
    script = [Call("work", {"number": 1} if "validated" in str(tools) else {}), "All is well."]
    return {"model": ScriptedModel(*script), "tools": tools or [tool(work)], **options}


def hook_case(name, function):
    return f"The hook mine.{name}", lambda: options_with(extensions=[plugin(**{name: function})])


CASES = {
    "plain tool": ("The tool work", lambda: options_with(tool(plain_bug, name="work"))),
    "async tool": ("The tool work", lambda: options_with(tool(async_bug, name="work"))),
    "validator": (
        "A validator of the tool work",
        lambda: options_with(tool(validated, name="work")),
    ),
    "normalize": (
        "The normalize= function of the tool work",
        lambda: options_with(tool(work, normalize=bug)),
    ),
    "approval": (
        "The approval= function of the tool work",
        lambda: options_with(tool(work, approval=bug)),
    ),
    "approve": (
        "The approve= callback for the tool work",
        lambda: options_with(tool(work, approval=True), approve=lambda call: bug()),
    ),
    "guard": hook_case("qi_check_tool", lambda: bug()),
    "result": hook_case("qi_tool_result", lambda: bug()),
    "observer": hook_case("qi_event", lambda: bug()),
}
each_case = pytest.mark.parametrize(("what", "options"), CASES.values(), ids=CASES)


def formatted(record):
    return "".join(traceback.format_exception(*record.exc_info))


@each_case
async def test_a_bug_is_logged_once_with_its_traceback(what, options, caplog):
    runtime = Runtime(**options())
    session = await runtime.sessions.new()
    with suppress(HookError):
        await runtime.run("go", session=session)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("qi_core", "ERROR")
    assert record.getMessage() == f"{what} failed in session {session.id}."
    assert record.qi_session_id == session.id
    assert (record.exc_info[0], record.exc_info[1].args) == (KeyError, ("missing",))
    assert 'in bug\n    return {}["missing"]\nKeyError' in formatted(record)


@each_case
@pytest.mark.parametrize("blocking", [False, True])
async def test_a_test_gets_the_exception_and_a_valid_session(what, options, blocking):
    runtime = Runtime(**options())
    session = await runtime.sessions.new()
    with raise_exceptions(), pytest.raises(KeyError, match="missing") as raised:  # noqa: PT012
        if blocking:
            runtime.run_sync("go", session=session)
        else:
            await runtime.run("go", session=session)
    assert raised.traceback[-1].name == "bug"
    assert_valid(await next_messages(await runtime.sessions.open(session.id)))


async def test_the_run_stops_at_the_exception_and_later_runs_only_log():
    broken = tool(plain_bug, concurrent=True)
    calls = [Call("plain_bug"), Call("wait"), Call("work")]
    model = ScriptedModel(Reply(calls=calls), Call("plain_bug"), "done")

    @tool(concurrent=True)
    async def wait():
        await never()

    runtime = Runtime(model=model, tools=[broken, wait, tool(work)])
    session = await runtime.sessions.new()
    with raise_exceptions(), pytest.raises(KeyError):
        await runtime.run("go", session=session)
    assert (len(model.requests), "worked" in results(session)) == (1, False)
    assert (await runtime.run("again", session=session)).text == "done"


@pytest.mark.parametrize("background", [False, True])
async def test_the_parents_run_raises_for_a_subagent(background, caplog):
    @tool
    async def delegate(ctx):
        if not background:
            return Assignment("Look")
        await ctx.subagents.start(Assignment("Look"))
        return await never()

    model = ScriptedModel(Call("delegate"), Call("plain_bug"), "a", "b")
    runtime = Runtime(model=model, tools=[delegate, tool(plain_bug)])
    async with runtime:
        session = await runtime.sessions.new()
        with raise_exceptions(), pytest.raises(KeyError):
            await runtime.run("go", session=session)
    assert len(caplog.records) == 1
    assert_valid(await next_messages(await runtime.sessions.open(session.id)))


async def test_only_the_run_with_the_bug_raises():
    runtime = Runtime(tools=[tool(plain_bug), tool(work)])
    with raise_exceptions():
        bad, good = await asyncio.gather(
            runtime.run("go", model=ScriptedModel(Call("plain_bug"), "done")),
            runtime.run("go", model=ScriptedModel(Call("work"), Call("work"), "done")),
            return_exceptions=True,
        )
    assert (type(bad), good.status) == (KeyError, "completed")


async def test_an_exception_outside_any_run_is_raised_when_the_block_ends():
    runtime = Runtime(extensions=[plugin(qi_event=lambda: bug())])
    with pytest.raises(KeyError), raise_exceptions():
        await runtime.emit("ping", session=await runtime.sessions.new())


async def test_a_tool_that_exits_does_not_end_the_test_run():
    with raise_exceptions(), pytest.raises(RuntimeError, match="SystemExit: 3"):
        await Runtime(**options_with(raising(SystemExit(3)))).run("go")


async def test_commands_and_start_up_hooks_are_logged_and_raised(caplog):
    @asynccontextmanager
    async def lifespan():
        yield bug()

    commands = plugin(qi_commands=lambda: [Command(name="go", description="Go", function=bug)])
    for extension, what in [
        (commands, "The command /go"),
        (plugin(qi_tools=lambda: bug()), "The hook mine.qi_tools"),
        (plugin(qi_lifespan=lambda: lifespan()), "The hook mine.qi_lifespan"),
    ]:
        caplog.clear()
        with pytest.raises(HookError):
            await Runtime(extensions=[extension]).command("/go")
        assert caplog.messages == [f"{what} failed."]
        with raise_exceptions(), pytest.raises(KeyError):
            await Runtime(extensions=[extension]).command("/go")


async def test_expected_failures_are_not_bugs(caplog):
    def refuse(arguments):
        raise ValueError("no")

    def usage(invocation):
        raise InvalidInput("Give a name.")

    async def slow():
        await never()

    tools = [
        raising(ToolError("Not found.")),
        tool(slow, timeout=0.01),
        tool(work, name="typed"),
        tool(work, name="picky", normalize=refuse),
    ]
    calls = [Call("work"), Call("slow"), Call("typed", {"number": "x"}), Call("picky")]
    extension = plugin(
        qi_check_tool=lambda call: never() if call.name == "typed" else None,
        qi_commands=lambda: [Command(name="go", description="Go", function=usage)],
    )
    model = ScriptedModel(Reply(calls=[*calls, Call("typed")]), "done")
    limits = Limits(hook_timeout=1)
    runtime = Runtime(model=model, tools=tools, extensions=[extension], limits=limits)
    with raise_exceptions():
        result = await runtime.run("go")
        with pytest.raises(InvalidInput):
            await runtime.command("/go")
    assert (result.text, len(results(result.session)), caplog.records) == ("done", 5, [])


async def test_a_cap_that_stops_a_tools_question_is_not_a_bug(caplog):
    async def work(ctx):
        return await ctx.ask("Well?")

    cap = plugin(qi_check_request=lambda purpose: Stop("Spent.") if purpose == "plugin" else None)
    with raise_exceptions():
        result = await Runtime(**options_with(tool(work), extensions=[cap])).run("go")
    assert ("Spent." in results(result.session)[0], caplog.records) == (True, [])


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NoMessage(Exception):
    def __str__(self):
        raise ValueError


class Empty(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [NoAttributes, NoMessage, Empty])
@pytest.mark.parametrize("place", ["tool", "async tool", "cause", "observer", "guard", "normalize"])
async def test_an_exception_that_misbehaves_is_still_logged(kind, place, caplog):
    def fail(*_):
        raise kind

    async def fail_on_loop():
        fail()

    def fail_with_cause():
        raise OSError from kind()

    options = {
        "tool": options_with(tool(lambda: fail(), name="work")),
        "async tool": options_with(tool(fail_on_loop, name="work")),
        "normalize": options_with(tool(work, normalize=fail)),
        "cause": options_with(tool(fail_with_cause, name="work")),
        "observer": options_with(extensions=[plugin(qi_event=lambda: fail())]),
        "guard": options_with(extensions=[plugin(qi_check_tool=lambda: fail())]),
    }[place]
    result = await Runtime(**options).run("go")
    assert (result.text, len(results(result.session))) == ("All is well.", 1)
    assert (len(caplog.records), kind.__name__ in caplog.text) == (1, True)
    with raise_exceptions(), pytest.raises(OSError if place == "cause" else kind):
        await Runtime(**options | {"model": options_with()["model"]}).run("go")


WRONG_ANSWERS = {
    "guard": lambda: options_with(extensions=[plugin(qi_check_tool=lambda: "no")]),
    "provider": lambda: options_with(extensions=[plugin(qi_tools=lambda: 5)]),
    "approval": lambda: options_with(tool(work, approval=lambda arguments: None)),
    "approve": lambda: options_with(tool(work, approval=True), approve=lambda call: 1.5),
}


@pytest.mark.parametrize("options", WRONG_ANSWERS.values(), ids=WRONG_ANSWERS)
async def test_an_answer_of_the_wrong_type_is_a_bug(options, caplog):
    with suppress(HookError):
        await Runtime(**options()).run("go")
    [record] = caplog.records
    assert isinstance(record.exc_info[1], TypeError)
    with raise_exceptions(), pytest.raises(TypeError, match=r"(?i)return"):
        await Runtime(**options()).run("go")


class Stubborn(Exception):
    def __init__(self, *, token):
        self.token = token

    def __str__(self):
        return f"refused {self.token}"


def leak_everywhere():
    secret = KEY
    try:
        try:
            raise OSError(2, "No such file", secret)
        except OSError:
            raise Stubborn(token=secret)  # noqa: B904
    except Stubborn as cause:
        group = ExceptionGroup(f"all of {secret}", [KeyError(secret), ValueError({"a": secret})])
        group.add_note(f"with {secret} \x1b[2J")
        raise group from cause


def everything_in(error):
    """Return all that a handler such as Sentry's could read from an exception."""
    if error is None:
        return ""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    related = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
    return f"{error!r}{error.args}{vars(error)}{frames}" + "".join(map(everything_in, related))


@pytest.mark.parametrize("source", ["model", "plugin", "variable"])
async def test_no_key_reaches_a_handler(source, caplog, monkeypatch):
    options = options_with(tool(leak_everywhere, name="work"))
    if source == "model":
        options["model"].secrets = [KEY]
    elif source == "plugin":
        options["extensions"] = [masking(Masker([KEY]))]
    else:
        monkeypatch.setenv("PAYMENTS_API_KEY", KEY)
    await Runtime(**options).run("go")
    [record] = caplog.records
    text = formatted(record)
    assert KEY not in text + caplog.text + everything_in(record.exc_info[1])
    assert "\x1b" not in text
    for part in ["FileNotFoundError: [Errno 2]", "Stubborn: refused [redacted]", "with [redacted]"]:
        assert part in text


async def test_a_key_in_a_source_line_is_not_shown(caplog):
    def work():
        raise RuntimeError("sk-proj-4fT9xQ2mZ7vB1nK8cL3wR6yH")

    await Runtime(**options_with(tool(work))).run("go")
    assert ("4fT9xQ2m" in caplog.text, "in work\nRuntimeError" in caplog.text) == (False, True)


async def test_a_command_does_not_log_the_key_of_the_runtimes_model(caplog):
    model = ScriptedModel()
    model.secrets = [KEY]
    command = Command(name="go", description="Go", function=lambda _: leak_everywhere())
    runtime = Runtime(model=model, extensions=[plugin(qi_commands=lambda: [command])])
    with pytest.raises(HookError):
        await runtime.command("/go")
    assert (KEY in caplog.text, "[redacted]" in caplog.text) == (False, True)


async def test_text_is_left_out_if_it_cannot_be_masked(caplog):
    def qi_mask(text):
        if KEY in text:
            raise ValueError(text)

    options = options_with(raising(RuntimeError(KEY)), extensions=[plugin(qi_mask=qi_mask)])
    with pytest.raises(HookError):
        await Runtime(**options).run("go")
    assert (KEY in caplog.text, len(caplog.records)) == (False, 2)


def test_a_program_with_no_logging_prints_the_traceback():
    program = (
        "import logging\n"
        "from qi_core import Runtime, tool\n"
        "from qi_core.testing import Call, ScriptedModel\n"
        "def divide(): 1 / 0\n"
        "model = ScriptedModel(Call('divide'), 'done')\n"
        "print(Runtime(model=model, tools=[tool(divide)]).run_sync('go').text)\n"
        "assert not logging.getLogger('qi_core').hasHandlers()\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.startswith("The tool divide failed in session")
    assert ", line 4, in divide\n" in done.stderr
    assert done.stderr.endswith("\nZeroDivisionError: division by zero\n")


async def test_without_django_plain_hooks_stay_on_the_loop():
    threads = set()

    def note(*_):
        threads.add(threading.current_thread())
        return False

    extension = plugin(qi_event=lambda: note() or None, qi_check_step=lambda: note() or None)
    await Runtime(**options_with(tool(work, approval=note), extensions=[extension])).run("go")
    assert threads == {threading.current_thread()}
