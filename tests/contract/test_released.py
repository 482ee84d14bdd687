"""A session that the first release stored, using most of its features, can still be resumed."""

import pytest
from support import DATA, assert_valid, everything, load_sample, offered, png, told

from qi_core import Runtime, Sessions, tool
from qi_core.extensions import coding, output_styles, plan_mode, rewind, subagents, tasks
from qi_core.stores import MemoryStore
from qi_core.testing import ScriptedModel
from qi_core.workspaces import LocalWorkspace

SAMPLES = DATA / "format-1" / "worked"

pytestmark = pytest.mark.parametrize("factory", ["jsonl", "sqlite", "postgres"], indirect=True)


class Elsewhere(LocalWorkspace):
    root = "/project"


def agent(store, folder, *script, **options):
    tools = [
        tool(lambda order: f"Refunded {order}.", name="refund", approval=True),
        tool(lambda: "Deployed.", name="deploy", deferred=True),
    ]
    return Runtime(
        model=ScriptedModel(*script, vision=True),
        store=store,
        workspace=Elsewhere(folder),
        tools=tools,
        extensions=[coding(), plan_mode(), tasks(), rewind(), subagents(), output_styles()],
        **options,
    )


async def test_a_released_session_is_read_whole_listed_and_searchable(store, factory):
    load_sample(factory, SAMPLES)
    await Sessions(exported := MemoryStore()).import_file(SAMPLES / "export.json")
    whole = await everything(store, "worked")
    assert whole == await everything(exported, "worked")
    assert (len(whole["owned"]), png(4) in whole["blobs"]) == (2, True)
    [info] = (await Sessions(store).list(cwd="/project")).items
    assert (info.title, [*info.tags], info.turns) == ("标题", ["kept"], 3)
    assert [hit.session.id for hit in (await Sessions(store).search("登录")).items] == ["worked"]


async def test_a_released_session_resumes_with_its_context_and_plugin_state(
    store, factory, project
):
    load_sample(factory, SAMPLES)
    (project / "app.css").write_text("button { color: blue }\n")
    requests = []
    async with agent(
        store, project, *[lambda request: requests.append(request) or "Done."] * 2
    ) as runtime:
        session = await runtime.sessions.open("worked")
        [call] = session.pending
        assert (call.name, call.arguments, bool(call.subagent)) == ("refund", {"order": 41}, True)
        await session.decide(call.id, allow=True)
        assert (await runtime.resume(session)).status == "completed"

        child, parent = requests
        assert_valid(parent.messages)
        assert "Refunded 41." in told(child)
        seen = ["said hello", "dead end", "Brand: blue", "image/png", "It is blue.", "Paint it"]
        assert [text for text in seen if text not in told(parent)] == []
        assert [text for text in ("Hello. Hello.", "abandoned") if text in told(parent)] == []
        assert (told(parent).count("grey"), "deploy" in offered(parent)) == (400, True)
        assert (session.branch_points, session.thinking) == (1, "low")
        for line, said in {"/plan": "button blue", "/mode": "Normal"}.items():
            assert said in (await runtime.command(line, session=session)).text
        style = (await runtime.command("/output-style", session=session)).data
        assert style != (await runtime.command("/output-style")).data
        await runtime.command("/rewind 2", session=session)
    assert (project / "app.css").read_text() == "button { color: grey }\n" * 400
