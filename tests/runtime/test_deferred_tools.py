"""Deferred tools, and images in results."""

import pytest
from support import assert_valid, next_messages, offered, png, results, told

from qi_core import Runtime, ToolResult, tool
from qi_core.testing import Call, ScriptedModel

TOOLS = [
    tool(lambda: "sent", name="send_mail", description="Send an email.", deferred=True),
    tool(lambda: "", name="listIssues", description="Show the tracker's items.", deferred=True),
    tool(lambda: "", name="weather", description="查询天气", deferred=True),
    tool(lambda: "", name="plain"),
]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("send_mail weather", ["send_mail", "weather"]),
        ("emails", ["send_mail"]),
        ("open issue", ["listIssues"]),
        ("今天天气", ["weather"]),
        ("nothing like it", []),
        ("", []),
    ],
)
async def test_search_turns_on_what_it_finds(query, found):
    model = ScriptedModel(Call("tool_search", {"query": query}), "done")
    result = await Runtime(model=model, tools=TOOLS).run("go")
    assert offered(model.requests[1]) == ["plain", "tool_search", *found]
    assert found or "send_mail, listIssues, weather" in results(result.session)[0]


async def test_tool_is_refused_until_found_and_is_on_for_that_branch_alone(store):
    search = Call("tool_search", {"query": "mail"})
    model = ScriptedModel(Call("send_mail"), search, Call("send_mail"), "a", "b", "c")
    async with Runtime(model=model, tools=TOOLS, store=store) as runtime:
        session = (await runtime.run("go")).session
        assert results(session)[0].startswith("There is no tool")
        assert results(session)[2] == "sent"
        await runtime.run("again", session=(session := await runtime.sessions.open(session.id)))
        session.move_to(None)
        await runtime.run("afresh", session=session)
    assert ["send_mail" in offered(request) for request in model.requests[-2:]] == [True, False]


async def test_host_defers_excludes_and_chooses_by_name():
    model = ScriptedModel(Call("tool_search", {"query": "plain mail"}), "done", "done")
    await Runtime(model=model, tools=TOOLS, defer_tools=["plain"], exclude_tools=["send_mail"]).run(
        "go"
    )
    await Runtime(model=model, tools=TOOLS, only_tools=["weather"]).run("go")
    assert [*map(offered, model.requests)] == [
        ["tool_search"],
        ["tool_search", "plain"],
        ["weather"],
    ]


async def test_images_are_blobs_that_only_a_model_with_vision_gets(store):
    look = tool(lambda: ToolResult("two", images=[png(4), b"not one", png(3000)]), name="look")
    model = ScriptedModel(Call("look"), "done", "again", vision=True)
    async with Runtime(model=model, tools=[look], store=store) as runtime:
        session = await runtime.sessions.open((await runtime.run("go")).session.id)
        await runtime.run("more", session=session)
    parts = [
        part
        for m in model.requests[-1].messages
        if type(m["content"]) is list
        for part in m["content"]
    ]
    urls = [part["image_url"]["url"][:15] for part in parts if part["type"] == "image_url"]
    assert urls == ["data:image/png;", "data:image/jpeg"]
    assert "Image 2 is left out" in told(model.requests[-1])
    assert "base64" not in str([dict(entry) for entry in session.entries])
    assert_valid(blind := await next_messages(session))
    assert "base64" not in str(blind)


async def test_deferring_an_absent_tool_does_nothing():
    model = ScriptedModel("done")
    await Runtime(model=model, defer_tools=["absent"]).run("go")
    assert offered(model.requests[0]) == []
