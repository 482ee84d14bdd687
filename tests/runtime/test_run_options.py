"""A run's own instructions, tools and model options apply to its turn, across pauses."""

import asyncio

import pytest
from support import everything, offered, results, until
from support.subagents import Cast, agent, runtime_for

from qi_core import Compaction, Runtime, Sessions, hookimpl, tool
from qi_core.errors import ConfigError
from qi_core.extensions import titles
from qi_core.testing import Call, ScriptedModel

pay = tool(lambda: "paid", name="pay", approval=True)
look = tool(lambda: "looked", name="look")
OPTIONS = {"instructions": "Speak Dutch.", "model_options": {"temperature": 0.2}}


def system_prompt(request):
    return "".join(sent["content"] for sent in request.messages if sent["role"] == "system")


def options_of(request):
    return system_prompt(request), offered(request), dict(request.options)


async def decided(store=None, **options):
    runtime = Runtime(model=ScriptedModel(Call("pay")), tools=[pay], store=store)
    session = (await runtime.run("go", **options)).session
    await session.decide(session.pending[0].id, allow=True)
    return await Sessions(session.store).open(session.id)


async def resumed(session, **options):
    model = ScriptedModel("Done.")
    await Runtime(model=model, tools=[pay]).resume(session, **options)
    return options_of(model.requests[0])


async def test_the_options_last_for_one_run_and_touch_no_other():
    model = ScriptedModel(*["ok"] * 3)
    runtime = Runtime(model=model, instructions="Be brief.", tools=[pay])
    first, _ = await asyncio.gather(runtime.run("a", tools=[look], **OPTIONS), runtime.run("b"))
    await runtime.run("c", session=first.session)
    by_prompt = {request.messages[-1]["content"]: options_of(request) for request in model.requests}
    assert by_prompt["a"] == ("Be brief.\n\nSpeak Dutch.", ["pay", "look"], {"temperature": 0.2})
    assert by_prompt["b"] == by_prompt["c"] == ("Be brief.", ["pay"], {})


async def test_a_resume_has_the_stored_options(store):
    session = await decided(store, **OPTIONS)
    assert await resumed(session) == ("Speak Dutch.", ["pay"], {"temperature": 0.2})


async def test_a_fork_has_them_too():
    session = await decided(**OPTIONS)
    fork = await Sessions(session.store).fork(session)
    await Sessions(session.store).delete(session)
    await fork.decide(fork.pending[0].id, allow=True)
    assert (await resumed(fork))[0] == "Speak Dutch."


async def test_a_resume_can_replace_or_clear_them():
    session = await decided(**OPTIONS)
    model = ScriptedModel(Call("pay"))
    await Runtime(model=model, tools=[pay]).resume(
        session, instructions="Be kind.", model_options={}
    )
    await session.decide(session.pending[0].id, allow=True)
    assert options_of(model.requests[0]) == await resumed(session) == ("Be kind.", ["pay"], {})
    assert (await resumed(await decided(**OPTIONS), instructions=""))[0] == ""


async def test_a_resume_says_which_tools_it_lacks():
    session = await decided(tools=[look])
    with pytest.raises(ConfigError, match=r"given the tools look\. Give tools="):
        await resumed(session)
    assert results(session) == []
    assert (await resumed(session, tools=[look]))[1] == ["pay", "look"]
    assert (await resumed(await decided(tools=[look]), tools=[]))[1] == ["pay"]


@pytest.mark.parametrize("tools", [[], [look]])
async def test_a_call_never_goes_to_the_tool_that_its_own_replaced(tools):
    rehearse = tool(lambda: "rehearsed", name="pay", approval=True, replaces=True)
    session = await decided(tools=[rehearse, look])
    with pytest.raises(ConfigError, match=r"given the tools pay\."):
        await resumed(session, tools=tools)
    await resumed(session, tools=[rehearse, look])
    assert results(session) == ["rehearsed"]


async def test_long_instructions_are_stored_once_and_without_keys(store):
    model = ScriptedModel(*["ok"] * 3)
    model.secrets = ["sk-tenant-0123456789abcdef"]
    runtime, session = Runtime(model=model), await Sessions(store).new()
    for _ in range(3):
        await runtime.run("go", session=session, instructions=f"Zebra. {model.secrets[0]}")
    stored = await everything(store, session.id)
    assert "Zebra" not in str(stored["entries"])
    assert {*stored["blobs"]} == {b"Zebra. [redacted]"}


async def test_a_tool_of_the_runtime_is_replaced_only_on_purpose():
    runtime = Runtime(model=ScriptedModel(Call("look"), "ok"), tools=[look], only_tools=["look"])
    with pytest.raises(ConfigError, match="has a tool named look already"):
        await runtime.run("go", tools=[tool(lambda: "mine", name="look")])
    with pytest.raises(ConfigError, match="is a name, not a Tool"):
        await runtime.run("go", tools=["look"])
    assert not (await runtime.sessions.list()).items
    result = await runtime.run("go", tools=[tool(lambda: "mine", name="look", replaces=True)])
    assert results(result.session) == ["mine"]


async def test_the_hooks_choose_among_a_runs_tools_too():
    class Narrow:
        @hookimpl
        def qi_offer_tools(self, tools):
            return [offer for offer in tools if offer.name != "pay"]

    model = ScriptedModel("ok")
    await Runtime(model=model, extensions=[Narrow()], only_tools=[]).run("go", tools=[pay, look])
    assert offered(model.requests[0]) == ["look"]


async def test_summaries_and_titles_get_no_model_options():
    async def reply(request):
        if not request.options:
            return "Side."
        await until(lambda: session.title)
        return "Answer."

    model = ScriptedModel(*[reply] * 5)
    runtime = Runtime(
        model=model, extensions=[titles()], compaction=Compaction(keep_recent_tokens=1)
    )
    session = await runtime.sessions.new()
    result = await runtime.run("Tell me about owls. " * 50, session=session, **OPTIONS)
    await runtime.compact(result.session)
    assert (result.text, result.session.title) == ("Answer.", "Side")
    assert sorted(len(request.options) for request in model.requests) == [0, 0, 1]


async def test_a_subagent_works_with_its_parents_options(project):
    model = Cast(agent("help"), "Done.", help=[Call("pay"), "Helped."])
    async with runtime_for(model, project) as runtime:
        session = (await runtime.run("go", tools=[pay], **OPTIONS)).session
        await session.decide(session.pending[0].id, allow=True)
        assert (await runtime.resume(session, tools=[pay])).text == "Done."
    instructions, tools, model_options = options_of(model["help"][1])
    assert "Speak Dutch." in instructions
    assert ("pay" in tools, model_options) == (True, {"temperature": 0.2})
