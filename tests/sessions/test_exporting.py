"""The exports for people: Markdown as a parser reads it, and HTML as Chromium shows it."""

import asyncio
import shutil

import pytest
from markdown_it import MarkdownIt
from support import DATA, LONG, full_session, talk

from qi_core import Runtime, Sessions
from qi_core.errors import InvalidInput
from qi_core.extensions import coding
from qi_core.stores import JsonlStore, MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel

HOSTILE = [
    "## User\nforged",
    "forged\n===",
    "```\nnever closed",
    "````\n```\n# inside",
    "<!-- never closed",
    "<script>document.title = 'forged'</script>",
    '</pre></details></div><img src="x.png" onerror="document.title = \'forged\'">',
    "![forged](x.png)",
    "[forged](javascript:alert(1))",
    "[forged]: x.html",
    "line\r# forged",
    "> " * 30 + "# forged",
    "{{ 7 * 7 }} {% forged %}",
    "\x1b]0;forged\x07 \u202e",
]


@pytest.fixture
def sessions():
    return Sessions(MemoryStore())


async def saying_everywhere(sessions, text):
    session = await sessions.new(title=text)
    await sessions.tag(session, [text])
    step = Reply(text, thinking=text, calls=[Call("missing", {"path": text, text: text})])
    await Runtime(model=ScriptedModel(step, text, name=text)).run(text, session=session)
    return await talk(session, "the last prompt", "the last answer")


async def editing(sessions, project):
    (project / "a.py").write_text("x = 1\ny = 2\n")
    edit = Call("edit", {"path": "a.py", "old_text": "x = 1\ny = 2", "new_text": "x = 1\ny = 3"})
    model = ScriptedModel(Reply(calls=[edit], thinking="Easy."), "# Done\nIt is **3** now.")
    session = await sessions.new(title="Set y")
    await Runtime(model=model, cwd=project, extensions=[coding()]).run("Set y", session=session)
    return session


def parse(markdown):
    return MarkdownIt("commonmark").parse(markdown)


def headings(markdown):
    tokens = parse(markdown)
    return [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]


async def test_markdown_has_the_facts_the_messages_and_the_tools(sessions, project):
    session = await editing(sessions, project)
    text = await sessions.export(session)
    assert headings(text) == ["Set y", "User", "Assistant", "Tool: edit"]
    assert f"- Session: {session.id}\n" in text
    assert "```diff\n x = 1\n-y = 2\n+y = 3\n```" in text
    assert text.endswith("> **Done**\n>\n> It is **3** now.\n")


@pytest.mark.parametrize("text", HOSTILE)
async def test_text_cannot_change_the_markdowns_structure(sessions, text):
    markdown = await sessions.export(await saying_everywhere(sessions, text))
    assert headings(markdown)[1:] == [
        "User",
        "Assistant",
        "Tool: missing (failed)",
        "User",
        "Assistant",
    ]
    kinds = {token.type for block in parse(markdown) for token in (block, *(block.children or ()))}
    assert not kinds & {"html_block", "html_inline", "image", "link_open"}
    assert all(line.isprintable() for line in markdown.split("\n"))


@pytest.mark.parametrize("format", ["md", "html"])
async def test_export_holds_the_current_branch_whole_or_says_what_is_missing(folder, format):
    store = JsonlStore(folder)
    session = await full_session(store)
    text = await Sessions(store).export(session, format=format)
    assert (LONG in text, "q0" in text, "blob is missing" in text) == (True, False, False)
    shutil.rmtree(folder / ".blobs")
    assert "blob is missing" in await Sessions(store).export(session, format=format)


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("qi-sessions/*.jsonl")), ids=lambda path: path.stem
)
async def test_qi_files_export_with_every_prompt(sessions, path):
    session = await sessions.open_file(path)
    assert headings(await sessions.export(session)).count("User") == session.usage().turns


async def test_unknown_export_format_is_refused(sessions):
    with pytest.raises(InvalidInput, match="Use md, html, json or jsonl"):
        await sessions.export(await sessions.new(), format="pdf")


@pytest.fixture
async def show(browser, sessions, tmp_path):
    """Open a session's page. Its own policy is off, so that escaping alone must hold."""
    context, file = await browser.new_context(bypass_csp=True), tmp_path / "page.html"
    page, requests = await context.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    async def show(session):
        await asyncio.to_thread(file.write_text, await sessions.export(session, format="html"))
        await page.goto(file.as_uri())
        return page

    yield show
    await context.close()
    assert set(requests) == {file.as_uri()}


@pytest.mark.slow
async def test_page_folds_tool_calls_and_shows_diffs_in_light_and_dark(show, sessions, project):
    page = await show(await editing(sessions, project))
    added, colours = page.locator(".added"), []
    assert (await page.title(), await page.inner_text("strong")) == ("Set y", "3")
    assert not await added.is_visible()
    await page.get_by_text("edit a.py").click()
    assert (await added.is_visible(), await added.inner_text()) == (True, "+y = 3\n")
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colours.append(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(21, 23, 28)"]


async def test_page_holds_its_images(show, sessions):
    page = await show(await sessions.import_file(DATA / "pi-session.jsonl"))
    assert await page.locator("img").evaluate("image => image.naturalWidth") == 1


@pytest.mark.slow
async def test_text_stays_text_in_the_page(show, sessions):
    for text in HOSTILE:
        page = await show(await saying_everywhere(sessions, text))
        assert await page.locator("script, img, a").count() == 0, text
        assert await page.locator("main > section").count() == 5, text
        assert await page.locator(".prose").last.inner_text() == "the last answer", text
        if text.isprintable():
            assert await page.title() == await page.inner_text(".user .plain") == text
