"""Every store finds the same sessions, whatever its index."""

import random

import pytest
from support import talk

from qi_core import Runtime, Sessions, tool
from qi_core.errors import InvalidInput, LimitExceeded
from qi_core.testing import Call, Reply, ScriptedModel


async def found(sessions, text, **options):
    return sorted(match.session.id for match in (await sessions.search(text, **options)).items)


async def test_match_names_its_entry_and_shows_the_text_around_it(store):
    sessions, answer = Sessions(store), f"{'Straße ' * 30}the OAuth\ntoken {'x' * 60}"
    session = await talk(await sessions.new(title="Login"), "why?", answer, "oauth again", "ok")
    [match] = (await sessions.search("OAUTH")).items
    assert (match.session.label, match.count, match.role) == ("Login", 2, "assistant")
    assert session.branch(match.entry_id)[-1]["content"] == answer
    assert match.snippet == f"…{'Straße ' * 5}the OAuth token {'x' * 33}…"


async def test_search_ignores_case_in_any_script_and_has_no_syntax(store):
    sessions = Sessions(store)
    texts = {
        "zh": "帮我修复登录问题",
        "de": "ÄRGER in der Straße",
        "odd": "a\0b 50% \"x\" 'y' C:\\n",
    }
    for id, text in texts.items():
        await talk(await sessions.new(id=id), text, "-")
    for id, parts in {
        "zh": ["登录", "修", "修复登录问题"],
        "de": ["ärger", "STRASSE", "r i"],
        "odd": ["a\0b", "%", '"x"', "'y", "\\", "0% "],
    }.items():
        for part in parts:
            assert await found(sessions, part) == [id], part
    for absent in ["登问", "a b", "_", "Stra*", "in OR der", "NEAR(in der)", "' OR 1=1 --", "^.*$"]:
        assert await found(sessions, absent) == [], absent


async def test_search_agrees_with_a_plain_scan(store):
    rng, sessions = random.Random(0), Sessions(store)

    def text(length):
        return "".join(rng.choices('abAB"*%_ßİ中文😀', k=length))

    texts = {f"s{number:02}": text(30) for number in range(15)}
    texts["very-long"] = "filler " * 20_000 + text(30)
    for id, prompt in texts.items():
        await talk(await sessions.new(id=id), prompt, "-")
    for sought in (text(rng.randint(1, 4)) for _ in range(60)):
        expected = [id for id, text in texts.items() if sought.casefold() in text.casefold()]
        assert await found(sessions, sought) == expected, sought


async def test_what_was_said_on_any_branch_is_searched_and_nothing_else(store):
    step = Reply("narration", calls=[Call("act")], thinking="thought")
    act = tool(lambda: "result", name="act")
    runtime = Runtime(model=ScriptedModel(step, "answer"), tools=[act], store=store)
    session = await runtime.sessions.new(id="s")
    await runtime.run("prompt", session=session)
    session.move_to(None)
    await talk(session, "afresh", "-")
    words = ["prompt", "narration", "answer", "afresh", "thought", "result", "assistant"]
    assert [word for word in words if await found(runtime.sessions, word)] == words[:4]


async def test_search_by_pages_and_by_project(store, project):
    sessions = Sessions(store)
    for id in "abcde":
        session = await sessions.new(id=id, cwd=project if id == "b" else None)
        await talk(session, "hay" if id == "c" else "needle", "-")
    first = await sessions.search("needle", limit=2)
    await talk(await sessions.new(), "a needle that comes between two pages", "-")
    second = await sessions.search("needle", limit=2, cursor=first.cursor)
    assert [match.session.id for match in [*first.items, *second.items]] == list("edba")
    assert second.cursor is None
    assert await found(sessions, "needle", cwd=project) == ["b"]


@pytest.mark.parametrize("factory", ["sqlite", "postgres"], indirect=True)
async def test_database_reads_only_the_sessions_that_its_index_names(store):
    sessions, steps = Sessions(store), []
    for text in ["haystack", "登录", "干草", "needle", "haystack"]:
        await talk(await sessions.new(), text, "-")
    for sought in ("needle", "录"):
        await sessions.search(sought, progress=lambda *step: steps.append(step))
    assert steps == [(1, 1), (1, 1)]


@pytest.mark.parametrize("factory", ["memory"], indirect=True)
@pytest.mark.parametrize(("text", "error"), [(" ", InvalidInput), ("x" * 1001, LimitExceeded)])
async def test_blank_or_long_text_is_refused(store, text, error):
    with pytest.raises(error):
        await Sessions(store).search(text)
