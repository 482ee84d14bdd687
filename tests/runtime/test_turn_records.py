"""A turn records what it needs and how it ended, and a resume that lacks something refuses."""

import json

import pytest
from support import never, results, said, told
from support.provider import Response, calls, says
from support.subagents import Cast, agent, background, runtime_for

from qi_core import (
    Budget,
    Compaction,
    Context,
    Prompt,
    Runtime,
    Sessions,
    Stop,
    ToolResult,
    hookimpl,
    load_runtime,
    tool,
)
from qi_core.agents import Assignment
from qi_core.chat import transcript
from qi_core.errors import ConfigError, HookError, ModelError
from qi_core.extensions import coding, masking
from qi_core.masking import Masker
from qi_core.models import ChatCompletions
from qi_core.stores import JsonlStore, MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workspaces import LocalWorkspace

pytestmark = pytest.mark.anyio

work = tool(lambda: "worked", name="work")


@tool(approval=True)
def refund(ctx: Context) -> str:
    return f"refunded for {ctx.context}"


async def approved(result):
    await result.session.decide(result.session.pending[0].id, allow=True)
    return result.session


async def stored_ending(session):
    entry = (await Sessions(session.store).open(session.id)).entries[-1]
    assert entry.type == "qi_core.turn_end"
    return entry["status"], entry["reason"]


async def test_a_failed_first_request_leaves_its_prompt_and_its_reason(store):
    runtime = Runtime(model=ScriptedModel(ModelError("No such model."), "back"), store=store)
    with pytest.raises(ModelError) as raised:
        await runtime.run("first")
    session = await runtime.sessions.open(raised.value.session_id)
    assert said(session) == ["first"]
    assert await stored_ending(session) == ("failed", "No such model.")
    assert session.entries[-1]["error"] == "ModelError"
    assert (await runtime.resume(session)).text == "back"


def test_continue_after_a_failed_first_request_answers_that_prompt(qi, endpoint):
    endpoint.will(says("older"), Response([], status=404), says("newer"))
    assert qi("-p", "old", "--no-tools").stdout == b"older\n"
    assert qi("-p", "new", "--no-tools").returncode == 1
    assert qi("-c", "-p", "/continue", "--no-tools").stdout == b"newer\n"


class StopsSteps:
    @hookimpl
    def qi_check_step(self, ctx):
        return Stop("Closed today.") if ctx.session.usage().steps else None


class StopsCalls:
    @hookimpl
    def qi_check_tool(self):
        return Stop("Not that.")


class StopsAnswers:
    @hookimpl
    def qi_turn_end(self):
        return Stop("Too rude.")


@pytest.mark.parametrize(
    ("options", "last", "status", "reason"),
    [
        ({"budget": Budget(steps=1)}, "ok", "limit", "budget of 1 step"),
        ({"budget": Budget(seconds=0.5)}, never, "limit", "budget of 0.5 s"),
        ({"extensions": [StopsSteps()]}, "ok", "blocked", "Closed today."),
        ({"extensions": [StopsCalls()]}, "ok", "blocked", "Not that."),
        ({"extensions": [StopsAnswers()]}, "ok", "blocked", "Too rude."),
        ({}, Reply("Ha", finish_reason="content_filter"), "blocked", "content filter"),
    ],
)
async def test_every_ending_is_stored_and_shown_with_its_reason(options, last, status, reason):
    runtime = Runtime(model=ScriptedModel(Call("work"), last), tools=[work], **options)
    result = await runtime.run("go")
    stored_status, stored_reason = await stored_ending(result.session)
    assert (result.status, stored_status) == (status, status)
    assert reason in stored_reason
    notes = [block.title for block in await transcript(result.session) if block.kind == "note"]
    assert reason in notes[-1]
    assert not any("interrupted" in note for note in notes)


async def test_an_abort_is_stored_and_shown_once():
    runtime = Runtime(model=ScriptedModel(Call("work"), never), tools=[work])
    async with runtime.stream("go") as run:
        async for event in run:
            if event.kind == "tool_end":
                run.abort()
    assert (await stored_ending(run.session))[0] == "aborted"
    titles = [block.title for block in await transcript(run.session)]
    assert sum("interrupted" in title for title in titles) == 1


async def test_the_stored_reason_has_no_text_of_a_foreign_error_and_no_known_key():
    class Fails:
        @hookimpl
        def qi_request(self):
            raise ValueError("token=hunter2-hunter2")

    class Masks:
        @hookimpl
        def qi_mask(self, text):
            return text.replace("opensesame", "[redacted]")

    with pytest.raises(HookError, match="hunter2") as raised:
        await (runtime := Runtime(model=ScriptedModel(), extensions=[Fails()])).run("go")
    _, reason = await stored_ending(await runtime.sessions.open(raised.value.session_id))
    assert reason == "The hook Fails.qi_request failed: ValueError"
    runtime = Runtime(model=ScriptedModel(ModelError("Bad opensesame.")), extensions=[Masks()])
    with pytest.raises(ModelError):
        await runtime.run("go", session=(session := runtime.sessions.reserve()))
    assert await stored_ending(session) == ("failed", "Bad [redacted].")


async def test_no_known_key_is_in_what_plugins_and_hosts_add_to_a_session(project):
    key = "k3y-0f-the-h0st-1234567890"

    class Chatty:
        @hookimpl
        def qi_instructions(self):
            return f"Use {key}."

        @hookimpl
        def qi_context(self, ctx):
            ctx.notify(f"Using {key}.")
            return {"login": key}

        @hookimpl
        def qi_subagent_stop(self):
            return f"Found {key}."

    model = ScriptedModel(*["ok"] * 9)
    async with runtime_for(model, project, Chatty(), masking(Masker([key]))) as runtime:
        result = await runtime.run("go")
        helpers = runtime.subagents(result.session)
        child = await helpers.start(Assignment(f"Try {key}", instructions=key, standby=True))
        await helpers.send(child.id, f"And {key}")
        await helpers.wait(child.id)
        await runtime.run("more", session=result.session)
        stored = await runtime.sessions.export(result.session, format="json")
    assert "Found [redacted]." in stored
    assert key not in f"{stored}{model.requests}{result.notices}"
    assert sum(entry.type == "qi_core.facts" for entry in result.session.entries) == 1


async def test_a_bare_runtime_masks_the_key_of_its_own_model(provider, project):
    key = "Zq81-key-of-the-model-77xK"
    (project / ".env").write_text(f"ANYTHING={key}\n")
    provider.will(calls("read", path=".env"), says("ok"))
    async with (
        ChatCompletions("small", base_url=provider.url, api_key=key) as model,
        Runtime(model=model, cwd=project, extensions=[coding()]) as runtime,
    ):
        assert results((await runtime.run("go")).session) == [f"ANYTHING=[redacted]\n{Masker.NOTE}"]


@pytest.mark.parametrize("name", ["private", "scripted"])
async def test_a_conversation_on_a_given_model_goes_to_no_other(store, name):
    default, private = ScriptedModel("public"), ScriptedModel(Call("refund"), "done", name=name)
    runtime = Runtime(model=default, tools=[refund], store=store)
    session = await approved(await runtime.run("a secret", model=private))
    session = await runtime.sessions.open(session.id)
    for attempt in (
        lambda: runtime.resume(session),
        lambda: runtime.compact(session),
        lambda: runtime.move_to(session, None, summarize=True),
        lambda: runtime.run("more", session=session),
        lambda: runtime.run(Prompt("more", model="acme/small"), session=session),
    ):
        with pytest.raises(ConfigError, match="Pass model= again"):
            await attempt()
    with pytest.raises(ConfigError, match="Pass model= again"):
        await runtime.resume(await runtime.sessions.fork(session))
    assert (default.requests, results(session)) == ([], [])
    assert (await runtime.resume(session, model=private)).text == "done"
    assert results(session) == ["refunded for None"]


async def test_passing_the_default_model_unpins_the_sessions_model():
    default = ScriptedModel("one", "two")
    runtime = Runtime(model=default)
    session = (await runtime.run("go", model=ScriptedModel("hi", name="private"))).session
    assert (await runtime.run("go", session=session, model=default)).text == "one"
    assert (await runtime.run("go", session=session)).text == "two"


async def test_a_pinned_model_can_be_given_to_a_summary_or_as_the_runtimes_model():
    private = ScriptedModel("hi", "A summary.", "again", name="private")
    runtime = Runtime(model=ScriptedModel())
    session = (await runtime.run("go", model=private)).session
    assert await runtime.move_to(session, None, summarize=True, model=private) == "A summary."
    with pytest.raises(ConfigError, match="Pass model= again"):
        await runtime.run("what was said?", session=session)
    assert (await Runtime(model=private).run("go", session=session)).text == "again"


async def test_neither_the_summary_model_nor_a_subagents_gets_a_private_conversation(project):
    public = ScriptedModel(name="public")
    private = Cast(background("work", model="test/public"), "ok", "Notes.", work=[Call("refund")])
    options = {"resolve_model": lambda name: public, "compaction": Compaction(model=public)}
    async with runtime_for("test/public", project, tools=[refund], **options) as runtime:
        session = await approved(await runtime.run("go", model=private, wait_for_subagents=True))
        [child] = await (helpers := runtime.subagents(session)).list()
        await helpers.resume(child.id)
        assert (await helpers.wait(child.id)).status == "paused"
        assert await runtime.move_to(session, None, summarize=True, model=private) == "Notes."
    assert public.requests == []


async def test_a_paused_turn_keeps_its_named_model_where_later_turns_do_not():
    usual, private = (
        ScriptedModel("usual"),
        ScriptedModel(Call("refund"), "private", name="private"),
    )
    resolve = {"test/scripted": usual, "test/private": private}.get
    runtime = Runtime(
        model="test/scripted", resolve_model=resolve, restore_model=False, tools=[refund]
    )
    session = await approved(await runtime.run("go", model="test/private"))
    assert (await runtime.resume(session)).text == "private"
    assert (await runtime.run("more", session=session)).text == "usual"


async def test_the_name_of_an_object_does_not_lead_to_the_public_provider(provider):
    public = ScriptedModel("public", provider="openai-compatible", name="small")
    runtime = Runtime(model="openai-compatible/small", resolve_model=lambda name: public)
    provider.will(says("hi"))
    async with ChatCompletions("small", base_url=provider.url) as private:
        session = (await runtime.run("a secret", model=private)).session
    assert session.model == "openai-compatible/small"
    with pytest.raises(ConfigError, match="Pass model= again"):
        await runtime.run("more", session=session)
    assert public.requests == []


async def test_a_given_name_is_restored_or_refused_and_never_replaced():
    models = {"test/usual": ScriptedModel(name="usual")}

    def resolve(name):
        if name not in models:
            raise ConfigError(f"There is no key for {name}.")
        return models[name]

    models["test/private"] = ScriptedModel("one", "two", name="private")
    runtime = Runtime(model="test/usual", resolve_model=resolve)
    session = (await runtime.run("go", model="test/private")).session
    assert (await runtime.run("go", session=session)).text == "two"
    del models["test/private"]
    for default in ("test/usual", models["test/usual"]):
        with pytest.raises(ConfigError, match="Pass model= again"):
            await Runtime(model=default, resolve_model=resolve).run("go", session=session)


async def test_qi_falls_back_with_a_notice_where_a_program_refuses(qi, endpoint, project, folder):
    endpoint.answer = lambda body: says("ok")
    async with load_runtime(cwd=project, store=JsonlStore(folder), auto_title=False) as runtime:
        session = (await runtime.run("go", model=ScriptedModel("hi", name="private"))).session
        with pytest.raises(ConfigError, match="Pass model= again"):
            await runtime.run("more", session=session)
    assert endpoint.requests == []
    done = qi("-p", "more", "--session", session.id, "--store", folder)
    assert (done.returncode, done.stdout) == (0, b"ok\n")
    assert b"in place of another program's model, test/private" in done.stderr


@pytest.mark.parametrize("context", ["tenant-1", None])
async def test_a_resume_without_the_context_is_refused_and_keeps_the_approval(store, context):
    runtime = Runtime(model=ScriptedModel(Call("refund"), "done"), tools=[refund], store=store)
    session = await approved(await runtime.run("go", context="tenant-1"))
    session = await runtime.sessions.open(session.id)
    with pytest.raises(ConfigError, match="Give context= to resume too"):
        await runtime.resume(session)
    assert results(session) == []
    await runtime.resume(session, context=context)
    assert results(session) == [f"refunded for {context}"]
    assert (await runtime.resume(session)).text == "done"
    assert "tenant-1" not in json.dumps([entry.get("qi_core") for entry in session.entries])


@pytest.mark.parametrize("start", [agent, background])
async def test_a_subagent_does_not_resume_without_the_context(project, start):
    lead = ["waiting"] * (start is background)
    model = Cast(start("work"), *lead, "done", work=[Call("refund"), "ok"])
    async with runtime_for(model, project, tools=[refund]) as runtime:
        session = await approved(await runtime.run("go", context="t1", wait_for_subagents=True))
        with pytest.raises(ConfigError, match="context="):
            await runtime.resume(session)
        if start is background:
            [child] = await (helpers := runtime.subagents(session)).list()
            with pytest.raises(ConfigError, match="context="):
                await helpers.resume(child.id)
            assert (await helpers.wait(child.id)).status == "paused"
        assert (await runtime.resume(session, context="t1")).text == "done"
    assert "refunded for t1" in told(model["work"][-1])


async def test_a_workspace_of_your_own_can_say_how_it_is_confined(project):
    class Container(LocalWorkspace):
        confinement = ("container",)

    model, store = ScriptedModel(Call("refund"), "done"), MemoryStore()
    confined = Runtime(model=model, tools=[refund], store=store, workspace=Container(project))
    session = await approved(await confined.run("go"))
    with pytest.raises(ConfigError, match=r"restricted workspace \(container\)"):
        await Runtime(model=model, tools=[refund], cwd=project).resume(session)
    assert (await confined.resume(session)).text == "done"


@pytest.mark.parametrize("depth", [101, 300, 700, 990, 1100, 100_000])
async def test_arguments_past_the_depth_limit_are_refused_and_export(depth):
    anything = tool(lambda value: "ran", name="anything")
    nested = '{"value":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    runtime = Runtime(model=ScriptedModel(Call("anything", nested), "done"), tools=[anything])
    session = (await runtime.run("go")).session
    assert "past the limit of 100 levels" in results(session)[0]
    assert [dict(entry) for entry in session.entries]
    for format in ("md", "html", "json", "jsonl"):
        assert "past the limit" in await runtime.sessions.export(session, format=format)


async def test_the_deepest_arguments_run_and_deeper_details_are_left_out():
    def anything(value):
        return ToolResult("ran", details=[[[value]]])

    nested = '{"value":' + "[" * 99 + "]" * 99 + "}"
    runtime = Runtime(model=ScriptedModel(Call("anything", nested), "done"), tools=[tool(anything)])
    [entry] = [e for e in (await runtime.run("go")).session.entries if e.type == "tool"]
    assert entry["result"] == "ran"
    assert "100 levels" in entry["details"]["_not_json"]
