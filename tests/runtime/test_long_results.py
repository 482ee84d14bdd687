"""What a tool has produced is kept: the middle of a long result, and the output before an abort."""

import re

import attrs
import pytest
from support import never, offered, results, told

from qi_core import Context, Limits, Runtime, hookimpl, tool
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel

pytestmark = pytest.mark.anyio

TEXT = "".join(f"line {number:06}\n" for number in range(10_000))
dump = tool(lambda: TEXT, name="dump")


async def read_back(session, **options):
    """Have a model follow the notes in the results, and return the pages that it got."""
    pages = []

    def reply(request):
        last = request.messages[-1]
        [id] = re.findall(r'read_result\(id="(\w+)"\)', told(request))
        if last["role"] != "tool":
            return Call("read_result", {"id": id})
        page, *offset = re.split(r"\n\n\[.* Go on with offset=(\d+)", last["content"])
        pages.append(page)
        return Call("read_result", {"id": id, "offset": int(offset[0])}) if offset else "done"

    await Runtime(model=ScriptedModel(*[reply] * 9), **options).run("Read it", session=session)
    return pages


async def test_a_long_result_is_stored_whole_and_the_model_pages_through_it(store):
    model = ScriptedModel(Call("dump"), "done")
    runtime = Runtime(model=model, tools=[dump], store=store)
    session = (await runtime.run("go")).session
    shown = model.requests[1].messages[-1]["content"]
    assert len(shown) <= 50_000 < len(TEXT)
    assert [*map(offered, model.requests)] == [["dump"], ["dump", "read_result"]]
    fork = await runtime.sessions.fork(session)
    await runtime.sessions.delete(session.id)
    whole = await fork.blob(next(e for e in fork.entries if e.type == "tool")["qi_core"]["full"])
    assert whole.decode() == TEXT
    assert "".join(await read_back(fork)) == TEXT


async def test_past_the_stated_limit_only_the_ends_are_stored():
    limits = Limits(result_chars=2000, stored_result_chars=5000)
    runtime = Runtime(model=ScriptedModel(Call("dump"), "done"), tools=[dump], limits=limits)
    stored = "".join(await read_back((await runtime.run("go")).session, limits=limits))
    assert len(stored) <= 5000
    assert (stored[:100], stored[-100:]) == (TEXT[:100], TEXT[-100:])
    assert re.search(r"115,\d+ characters left out", stored)


async def test_the_model_is_not_pointed_to_a_tool_that_the_host_has_ruled_out():
    model = ScriptedModel(Call("dump"), "done")
    await Runtime(model=model, tools=[dump], exclude_tools=["read_result"]).run("go")
    assert "read_result" not in model.requests[1].messages[-1]["content"]


async def abort_at(text, runtime):
    async with runtime, runtime.stream("go") as run:
        async for event in run:
            if event.kind == "tool_progress" and text in event.text:
                run.abort()
    [entry] = [entry for entry in run.session.entries if entry.type == "tool"]
    assert entry["error"] == "aborted"
    return entry["result"]


async def test_an_aborted_command_keeps_its_output(project):
    model = ScriptedModel(Call("bash", {"command": "echo 3 of 9 tables moved; sleep 60"}))
    result = await abort_at("moved", Runtime(model=model, cwd=project, extensions=[coding()]))
    assert "outcome unknown" in result
    assert result.endswith("Its output so far:\n3 of 9 tables moved\n")


@tool
async def report(ctx: Context):
    ctx.progress("card 4111")
    await never()


@pytest.mark.parametrize("fails", [False, True])
async def test_an_aborted_tools_output_passes_the_hooks_or_is_left_out(fails):
    class Redacts:
        @hookimpl
        def qi_tool_result(self, result):
            assert not fails
            return attrs.evolve(result, text=result.text.replace("4111", "****"))

    runtime = Runtime(model=ScriptedModel(Call("report")), tools=[report], extensions=[Redacts()])
    result = await abort_at("card", runtime)
    assert ("4111" in result, "card ****" in result) == (False, not fails)


async def test_a_tool_that_times_out_keeps_its_output_too():
    model, limits = ScriptedModel(Call("report"), "done"), Limits(tool_timeout=0.05)
    session = (await Runtime(model=model, tools=[report], limits=limits).run("go")).session
    assert re.fullmatch(r"Timed out .*\ncard 4111", results(session)[0])
