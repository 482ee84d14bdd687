"""The manual's code runs, its flags exist, and its links lead somewhere."""

import ast
import asyncio
import inspect
import json
import re
import shlex
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import promises
import pydantic
import pytest
import reference
from opentelemetry import trace
from support import ROOT, need, png, write
from support.provider import anthropic, anthropic_text
from support.subagents import make_repository

import qi_core
from qi_core import Runtime, extensions, load_runtime, tool
from qi_core.models import Price
from qi_core.stores import MemoryStore, PostgresStore
from qi_core.testing import Call, Reply, ScriptedModel
from qi_core.workers import Worker

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text()) if kind == language]


def pages_with(language):
    # Setting Django up changes the process, so test_django.py runs the code of that page.
    having = [page for page in PAGES if blocks(page, language) and page.stem != "django"]
    return pytest.mark.parametrize("page", having, ids=lambda page: page.stem)


class Review(pydantic.BaseModel):
    verdict: str


@tool
def ticket(number: int):
    """Look up a ticket."""
    return "The export drops the last row."


class Scene:
    """The names, files and runtime that a page's code assumes.

    A method that is named after a page sets up what only that page needs.
    """

    def __init__(self, project, request, stack):
        self.project, self.request, self.stack = project, request, stack
        self.swaps, self.script, self.prompts, self.options = {}, [], [], {}
        self.names = {name: getattr(qi_core, name) for name in qi_core.__all__}
        self.names |= {"repo": project, "tmp_path": project, "prompt": "Hello", "key": "a-key"}

    async def set(self, page):
        await getattr(self, page.stem, self.plain)()
        answer = Reply('{"verdict": "fine"}', usage={"prompt_tokens": 1})
        price = Price(input=1, output=1)
        model = ScriptedModel(*self.script, *[answer] * 30, vision=True, price=price)
        runtime = Runtime(model=model, cwd=self.project, store=MemoryStore(), **self.options)
        await self.stack.enter_async_context(runtime)
        session = await runtime.sessions.new()
        for prompt in self.prompts:
            await runtime.run(prompt, session=session)
        self.names |= {"model": model, "runtime": runtime, "session": session, "id": session.id}

    async def plain(self):
        pass

    async def runtime(self):
        self.names["Review"] = Review
        self.swaps["Runtime(model=model)"] = "Runtime(model=model, store=runtime.sessions.store)"

    async def attachments(self):
        Path("screen.png").write_bytes(png(8))

    async def audit(self):
        self.swaps["/var/log"] = str(self.project)

    async def context(self):
        self.prompts = ["word " * 30_000, "Go on."]

    async def customising(self):
        write(self.project / "commands/git/sync.md", "Pull, and push.")
        self.options["extensions"] = [extensions.user_commands("commands")]

    async def evals(self):
        need("bwrap")
        case = {"id": "a", "mode": "real", "tags": ["bug"], "prompt": "Go"}
        write(self.project / "evals/a.json", {**case, "expect": {"final": {"contains": "Done"}}})

    async def security(self):
        need("bwrap")

    async def stores(self):
        self.names["MyStore"] = MemoryStore

    async def subagents(self):
        make_repository(self.project)
        self.options["extensions"] = [extensions.subagents(teams=True)]
        self.swaps["as runtime:\n    result = await runtime"] = "as own:\n    result = await own"

    async def testing(self):
        self.names["ticket"] = ticket
        self.request.getfixturevalue("monkeypatch").setenv("RECORD", "1")

    async def tracing(self):
        self.names |= {"tracer": trace.get_tracer("app"), "public": "pk", "secret": "sk"}

    async def workers(self):
        self.swaps["postgresql://me@db.example.com/app"] = dsn = self.request.getfixturevalue("dsn")
        store = await self.stack.enter_async_context(PostgresStore(dsn))
        worker = Worker(store, lambda session, context: Runtime(model=ScriptedModel("Fixed.")))
        task = asyncio.create_task(worker.run())
        self.stack.push_async_callback(lambda: worker.stop() or task)

    async def working(self):
        self.options["extensions"] = [extensions.coding(), extensions.rewind()]
        self.script, self.prompts = [Call("write", {"path": "a", "content": "a"})], ["One", "Two"]


@pages_with("python")
async def test_python_blocks_of_a_page_run(
    page, project, provider, monkeypatch, request, closes_litellm
):
    """A page's blocks run in order, in one namespace. A loopback server plays hosted models."""
    monkeypatch.chdir(project)
    provider.answer = lambda body: anthropic(anthropic_text("Done."))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    for name in ("ANTHROPIC", "GEMINI", "OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", "a-key")
    async with AsyncExitStack() as stack:
        await (scene := Scene(project, request, stack)).set(page)
        for code in blocks(page, "python"):
            for old, new in scene.swaps.items():
                code = code.replace(old, new)
            if "asyncio.run(" in code:
                await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], check=True)
                continue
            compiled = compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(running := eval(compiled, scene.names)):
                await running


@pages_with("json")
def test_json_is_valid_and_its_settings_load(page, project, configure):
    for value in map(json.loads, blocks(page, "json")):
        configure(**{"models" if "providers" in value else "settings": value})
        load_runtime(cwd=project, provision=False)


@pages_with("sh")
def test_flags_in_shell_lines_exist(page):
    pinned = promises.parse(promises.FILE.read_text())
    for line in re.findall(r"(?:^|[ /])(qi .*)", "\n".join(blocks(page, "sh")), re.M):
        words = shlex.split(line.removesuffix("\\"), comments=True)
        name = next(prefix for size in (3, 2, 1) if (prefix := " ".join(words[:size])) in pinned)
        known = {fact.partition("=")[0] for fact in pinned[name]}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_has_every_page():
    broken = []
    for page in [*PAGES, *ROOT.glob("docs/api/*.md")]:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_api_reference_is_current():
    written = {file.name: file.read_text() for file in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "Run nox -s api."
