"""PDFs in prompts and in tool results, on each protocol."""

import functools
import io
import json

import pypdf
import pytest
from support import png
from support.provider import refusal
from support.strict_providers import CHAT, CLAUDE, GEMINI, GPT, KEY, Use, objects_in, pdfs_in
from support.transports import agent

from qi_core import Attachment, Prompt, Runtime, ToolResult, load_runtime, tool
from qi_core.errors import InvalidInput, ModelError
from qi_core.events import Notice
from qi_core.extensions import coding, mentions
from qi_core.models import FallbackModel, LiteLLM
from qi_core.stores import MemoryStore
from qi_core.testing import ScriptedModel

pytestmark = pytest.mark.usefixtures("closes_litellm")

HAIKU = "claude-haiku-4-5"


@functools.cache
def pdf(pages=1, password=None):
    """Return a PDF in which each page is as wide as its number."""
    writer = pypdf.PdfWriter()
    for number in range(1, pages + 1):
        writer.add_blank_page(number, 100)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="RC4-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def with_files(*files):
    return Prompt("Look", attachments=[Attachment("dir/my report.PDF", data) for data in files])


def returning(*files, **options):
    return tool(lambda: ToolResult("Here.", pdfs=files), name="fetch", **options)


def sent(makers):
    return pdfs_in(makers.provider.last.body)


async def notices_of(runtime, prompt, session=None):
    async with runtime.stream(prompt, session=session) as run:
        notices = [event.text async for event in run if isinstance(event, Notice)]
        return "\n".join(notices), (await run.result()).session


@pytest.mark.parametrize(
    "name", [CLAUDE, GPT, GEMINI, CHAT, f"anthropic/{HAIKU}", f"gemini/{GEMINI}", "openai/gpt-4o"]
)
async def test_a_pdf_reaches_the_model_from_a_prompt_and_from_a_tool(makers, name):
    if "/" in name:
        model, makers.lenient = LiteLLM(name, api_base=makers.provider.url, api_key=KEY), True
    else:
        model = makers.model(name, pdf=True if name == CHAT else None)
    makers.will([Use("fetch", {})])
    async with agent(model, [returning(pdf(2))]) as runtime:
        await runtime.run(with_files(b"\xef\xbb\xbf" + pdf()))
    assert sent(makers) == [pdf(), pdf(2)]


async def test_a_model_that_takes_no_pdfs_gets_a_note_and_the_pdf_is_kept(makers):
    store = MemoryStore()
    async with agent(makers.model(CLAUDE), store=store) as runtime:
        _, session = await notices_of(runtime, with_files(pdf()))
        async with agent(makers.model(CHAT), store=store) as other:
            notices, _ = await notices_of(other, "And now?", await other.sessions.open(session.id))
        assert "cannot read PDFs" in notices
        assert "this model cannot read PDFs" in str(makers.provider.last.body)
        assert sent(makers) == []
        fork = await runtime.sessions.fork(session.id)
        await runtime.run("Again", session=fork)
    assert sent(makers) == [pdf()]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: pdf()[:200], "not a whole PDF"),
        (lambda: pdf(1, "secret"), "encrypted"),
        (lambda: pdf(0), "no pages"),
        (lambda: pdf(81), "81 pages, and the model's window holds about 80"),
        (lambda: pdf(601), "past the limit of 600"),
    ],
)
async def test_a_pdf_that_cannot_be_sent_is_never_stored(makers, capfd, make, problem):
    makers.will([Use("fetch", {})])
    async with agent(makers.model(HAIKU), [returning(make())]) as runtime:
        with pytest.raises(InvalidInput, match=f"The PDF .* cannot be sent: .*{problem}"):
            await runtime.run(with_files(make()))
        await runtime.run("Fetch it")
    assert problem in str(makers.provider.last.body).replace("\\", "")
    assert (sent(makers), capfd.readouterr().err) == ([], "")


async def test_a_refused_pdf_is_left_out_for_good_and_other_files_stay(makers):
    store = MemoryStore()
    async with agent(makers.model(CLAUDE), store=store) as runtime:
        _, session = await notices_of(runtime, with_files(pdf(2)))
        notices, _ = await notices_of(runtime, with_files(pdf(1, ""), png(4)), session)
    assert "password protected" in notices
    assert "a note in place of the PDF" in notices
    async with agent(makers.model(CLAUDE), store=store) as restarted:
        await restarted.run("Go on", session=await restarted.sessions.open(session.id))
    body = makers.provider.last.body
    assert sent(makers) == [pdf(2)]
    assert "The provider refused this PDF" in str(body)
    assert sum(part.get("type") == "image" for part in objects_in(body)) == 1
    assert len(makers.refused) == 1
    makers.refused.clear()


@pytest.mark.parametrize(("new_pages", "kept_pages"), [(70, 70), (101, 40)])
async def test_with_too_many_pages_the_old_pdfs_go_if_that_is_enough(makers, new_pages, kept_pages):
    async with agent(makers.model(HAIKU, context_window=1_000_000)) as runtime:
        result = await runtime.run(with_files(pdf(40)))
        await runtime.run(with_files(pdf(new_pages)), session=result.session)
    assert sent(makers) == [pdf(kept_pages)]
    assert makers.refused == ["A maximum of 100 PDF pages may be provided."]
    makers.refused.clear()


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "The document has no pages."),
        (400, "Invalid value: 'file'. Supported values are: 'text' and 'image_url'."),
        (400, "Bad request."),
        (413, "Request exceeds the maximum size"),
    ],
)
async def test_a_session_goes_on_however_a_server_refuses_an_earlier_pdf(makers, status, message):
    async with agent(makers.model(GPT)) as runtime:
        result = await runtime.run(with_files(pdf()))
        answer = makers.provider.answer
        makers.provider.answer = lambda body: (
            refusal(status, message) if pdfs_in(body) else answer(body)
        )
        assert (await runtime.run("Go on", session=result.session)).text == "ok"


@pytest.mark.parametrize(
    "message", ["Internal error while processing PDF", "The image service failed on a PDF"]
)
async def test_an_outage_that_mentions_a_file_does_not_take_it_away(makers, message):
    makers.provider.will(refusal(500, message))
    backup = ScriptedModel("From the backup.", pdf=True, vision=True)
    async with agent(FallbackModel(makers.model(CLAUDE), backup, cooldown=0)) as runtime:
        result = await runtime.run(with_files(pdf(), png(4)))
        await runtime.run("Go on", session=result.session)
    assert (result.text, sent(makers)) == ("From the backup.", [pdf()])
    assert "image/png" in str(makers.provider.last.body)


async def test_a_server_error_that_refuses_images_costs_only_those(makers):
    answer, refused = makers.provider.answer, refusal(500, "image input is not supported")
    makers.provider.answer = lambda body: refused if "image/png" in str(body) else answer(body)
    async with agent(makers.model(GPT)) as runtime:
        result = await runtime.run(with_files(pdf(), png(4)))
        makers.provider.will(*[refused] * 4)
        with pytest.raises(ModelError):
            await runtime.run("Go on", session=result.session)
    assert (result.text, sent(makers)) == ("ok", [pdf()])


@pytest.mark.parametrize(
    ("name", "kinds", "is_sent"),
    [
        (CLAUDE, ["text", "image"], True),
        (CLAUDE, ["text"], False),
        ("unknown", ["text", "image"], False),
        ("unknown", ["text", "pdf"], True),
    ],
)
async def test_an_input_list_with_images_leaves_pdfs_to_the_catalog(
    makers, home, project, name, kinds, is_sent
):
    makers.lenient = True
    models = [{"id": name, "input": kinds}]
    acme = {"baseUrl": makers.provider.url, "api": "anthropic-messages", "models": models}
    (home / "models.json").write_text(json.dumps({"providers": {"acme": acme}}))
    async with load_runtime(cwd=project, model=f"acme/{name}", auto_title=False) as runtime:
        await runtime.run(with_files(pdf()))
    assert sent(makers) == [pdf()] * is_sent


async def test_read_shows_a_long_pdf_in_parts_and_a_mention_attaches_one(makers, tmp_path):
    for name, data in {"long": pdf(45), "short.pdf": pdf(2), "cut.pdf": pdf()[:99]}.items():
        (tmp_path / name).write_bytes(data)
    selections = [{}, {"start_line": 41}, {"start_line": 3, "end_line": 3}, {"start_line": 46}]
    calls = [Use("read", {"path": "long", **selection}) for selection in selections]
    makers.will([*calls, Use("read", {"path": "cut.pdf"})])
    extensions = [coding(), mentions()]
    async with agent(makers.model(CLAUDE), (), extensions=extensions, cwd=tmp_path) as runtime:
        await runtime.run("Compare with @short.pdf")
    readers = [pypdf.PdfReader(io.BytesIO(data)) for data in sent(makers)]
    pages = [[page.mediabox.width for page in reader.pages] for reader in readers]
    assert sorted(pages) == [[1, 2], [*range(1, 21)], [3], [*range(41, 46)]]
    for text in ("Go on with start_line=21", "ends at page 45", "not a whole PDF"):
        assert text in str(makers.provider.last.body)


async def test_an_external_call_can_return_a_pdf(makers):
    makers.will([Use("fetch", {})])
    async with agent(makers.model(CLAUDE), [returning(external=True)]) as runtime:
        result = await runtime.run("Fetch it")
        await result.session.complete(
            result.session.pending[0].id, ToolResult("Here.", pdfs=[pdf()])
        )
        await runtime.resume(result.session)
    assert sent(makers) == [pdf()]


async def test_pages_are_counted_and_a_summary_replaces_the_pdf():
    model = ScriptedModel("ok", "ok", "Notes.", "ok", pdf=True, context_window=200_000)
    async with Runtime(model=model) as runtime:
        session = (await runtime.run(with_files(pdf(30)))).session
        assert 60_000 < (await runtime.preview(session)).tokens < 61_000
        await runtime.run("More", session=session)
        await runtime.compact(session)
        await runtime.run("Go on", session=session)
    summary, last = ([*request.messages] for request in model.requests[-2:])
    assert "my report.PDF" in str(summary)
    assert pdfs_in([summary, last]) == []


async def test_an_export_keeps_the_pdf_and_a_transcript_names_it(makers, tmp_path):
    async with agent(makers.model(CLAUDE)) as runtime:
        session = (await runtime.run(with_files(pdf()))).session
        for suffix in ("json", "html"):
            text = await runtime.sessions.export(session.id, format=suffix)
            (tmp_path / f"session.{suffix}").write_text(text)
    page = (tmp_path / "session.html").read_text()
    assert ("my report.PDF" in page, "application/pdf" in page) == (True, False)
    async with agent(makers.model(CLAUDE)) as other:
        imported = await other.sessions.import_file(tmp_path / "session.json")
        await other.run("Again", session=imported)
    assert sent(makers) == [pdf()]
