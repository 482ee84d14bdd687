"""`qi dashboard` as a real process, on real stores, and in Chromium."""

import asyncio
import html
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from datetime import date
from http.client import HTTPConnection
from urllib.parse import quote, urlsplit

import pytest
from playwright.async_api import expect
from support import DATA, loaded, never, talk, until, wait_until, write
from support.postgres import PASSWORD

from qi_core import Compaction, Runtime, Sessions, ToolError, evals, tool
from qi_core.agents import Assignment
from qi_core.extensions import subagents, tasks
from qi_core.models import Price
from qi_core.stores import JsonlStore, open_store
from qi_core.testing import Call, Reply, ScriptedModel

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "qi_cli", "dashboard"]
PAGES = ["/", "/sessions", "/audit", "/evals"]
KEY = "sk-0123456789abcdefghij"


class Dashboard:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip().rstrip("/")
        assert self.url, process.stderr.read()

    def request(self, path, method="GET", **headers):
        connection = HTTPConnection(urlsplit(self.url).netloc)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def get(self, path, status=200):
        response = self.request(path)
        assert response.status == status, response.text
        return response.text

    def words(self, path, status=200):
        """Return a page's text, on one line."""
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.get(path, status))).split())

    def crawl(self):
        """Return the HTML of every page that a link leads to."""
        paths, pages = [*PAGES], []
        for path in paths:  # the loop adds to this list
            pages.append(self.request(path).text)
            links = map(html.unescape, re.findall(r'<a href="(/[^"]*)"', pages[-1]))
            paths += {*links} - {*paths}
        return html.unescape("\n".join(pages))


@pytest.fixture
def serve(project):
    """Start dashboards. Each must exit cleanly at SIGTERM, and print only its greeting."""

    def stop(process):
        process.terminate()
        said = process.communicate()[1]
        assert (process.returncode, said.endswith("Ctrl+C ends it.\n")) == (0, True), said

    def start(*flags, port=("--port", "0")):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*COMMAND, *port, *map(str, flags)], cwd=project, **pipes)
        stack.callback(stop, process)
        return Dashboard(process)

    with ExitStack() as stack:
        yield start


@pytest.fixture
async def page(browser):
    """A browser tab that must log no error, and request only pages and the style sheet."""
    page, errors, asked = await browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: asked.append(request))
    yield page
    assert errors == []
    assert {urlsplit(request.url).netloc for request in asked} == {urlsplit(page.url).netloc}
    assert {request.resource_type for request in asked} == {"document", "stylesheet"}
    await page.close()


@pytest.fixture
def sessions(home):
    """The sessions of the store that the settings name."""
    return Sessions(JsonlStore(home / "sessions"))


def paid(text="", *calls, **more):
    """A reply that costs a dollar at the price of `priced`."""
    return Reply(text, calls=calls, usage={"prompt_tokens": 900, "completion_tokens": 100}, **more)


def priced(*script):
    return ScriptedModel(*script, price=Price(input=1000, output=1000))


async def rows(page, selector):
    texts = await page.locator(f"{selector} tbody tr").all_inner_texts()
    return [" ".join(text.split()) for text in texts]


@tool
async def build() -> str:
    """Fail, after a while."""
    await asyncio.sleep(0.02)
    raise ToolError("It does not build.")


@tool(approval=True)
def deploy() -> str:
    """Wait for approval."""
    return "Deployed."


@tool
def delegate(prompt: str) -> Assignment:
    """Start a subagent that has no title."""
    return Assignment(prompt)


async def test_from_the_overview_to_a_subagent(serve, page, sessions, project):
    model = priced(
        paid("", *[Call("task_create", {"subject": subject}) for subject in ("Build", "Ship")]),
        paid("", Call("task_update", {"id": 2, "addBlockedBy": [1]})),
        paid("", Call("build"), thinking="hm"),
        paid("", Call("agent", {"prompt": "Why not?", "description": "Find the cause"})),
        paid("A typo."),
        paid("It was a typo."),
        paid("", Call("deploy")),
    )
    session = await sessions.new(id="release", title="Release 2", cwd=project)
    async with Runtime(
        model=model, tools=[build, deploy], extensions=[tasks(), subagents()]
    ) as runtime:
        await runtime.run("Build it", session=session)
        await runtime.run("Ship it", session=session)
    await talk(await sessions.new(title="No price"), "q", "a")

    await page.goto(serve().url)
    totals = " ".join((await page.inner_text(".stats")).split())
    assert totals.endswith("Tool calls 5 Tokens 7k Cost $7.00 not known for 1 session")
    bars = await page.locator("figure rect").all_text_contents()
    assert bars == [f"{date.today()}: 7k", f"{date.today()}: $7.00"]

    await page.click("text=Release 2")
    assert await rows(page, "#tasks") == ["1 pending, ready Build", "2 pending, blocked Ship 1"]
    await expect(page.locator(".turn h3")).to_contain_text(["Turn 1 completed", "Turn 2 paused"])
    names = await page.locator(".turn tbody th").all_inner_texts()
    assert " / ".join(" ".join(name.split()) for name in names) == (
        "Model test/scripted / Prompt / Step 1 / task_create / task_create / Step 2 / task_update"
        " / Thinking / Step 3 / build tool error / Step 4 / Usage of Find the cause"
        " / agent Find the cause / Step 5 answer"
        " / Prompt / Step 1 / deploy no result / Paused for a decision"
    )
    assert sum(row.endswith("1,000 $1.00") for row in await rows(page, ".turn")) == 7
    asked, built, answered = [
        await page.locator(f".turn tr:has-text('{label}') rect").bounding_box()
        for label in ("Step 3", "build", "Step 5")
    ]
    assert asked["x"] < built["x"] + built["width"] <= answered["x"] + 1

    [child] = await rows(page, "#subagents")
    assert child.startswith("Find the cause completed foreground 1 0 1,000 $1.00")
    await page.click("#subagents a")
    await expect(page.locator("h1")).to_have_text("Find the cause")
    await page.click(".about a")
    await expect(page.locator("h1")).to_have_text("Release 2")


async def test_decisions_compactions_interruptions_and_todos(serve, sessions):
    session, todos = await sessions.new(id="s"), [{"content": "Pack", "status": "in_progress"}]
    script = Call("todo_write", {"todos": todos}), Call("deploy"), "No. " * 900, "Fine.", "Summary."
    model = ScriptedModel(*script, Call("deploy", {"wrong": 1}), never)
    options = {
        "extensions": [tasks(default="todo")],
        "compaction": Compaction(keep_recent_tokens=1),
    }
    async with Runtime(model=model, tools=[deploy], **options) as runtime:
        await runtime.run("Ship it", session=session)
        await session.decide(session.pending[0].id, allow=False)
        await runtime.resume(session)
        await runtime.run("Leave it", session=session)
        await runtime.compact(session)
        async with runtime.stream("Again", session=session):
            await until(lambda: len(model.requests) == 7)
    parts = ["in progress Pack", "Paused for a decision", "Call denied", "deploy denied"]
    parts += ["Compaction of", "Turn 3 aborted", "deploy invalid arguments", "interrupted"]
    assert re.search(".*".join(parts), serve().words("/sessions/s"))


async def test_text_needs_the_flag_and_paths_and_keys_never_show(
    serve, sessions, project, configure, tmp_path
):
    configure(auth={"openai": {"type": "api_key", "key": KEY}}, settings={"audit": {"pii": "full"}})
    places = [f"{tmp_path}/a.py", f"x\n{tmp_path}/b.py", f"file://{tmp_path}/c.py"]
    places += [
        f"cc -I{tmp_path}/d",
        f"\x1b[1m{tmp_path}/e",
        r"C:\Users\Hidden\f.py",
        f"in{project}",
    ]
    kept = "src/app/g.py https://example.com/a/b /compact </p>"
    tail = " ".join([KEY, *places, kept])
    echo = tool(lambda text: f"said-output {tail}", name="echo")
    first = Reply("said-narration", thinking="said-thinking", calls=[Call("echo", {"text": tail})])
    script = first, Call("delegate", {"prompt": "said-assignment"}), "said-report", "said-answer"
    turn = await loaded(project, *script, prompt="said-prompt", tools=[echo, delegate])
    await sessions.fork(turn.result.session.id)
    await talk(await sessions.new(id="named", title=f"On {tail}", cwd=project), tail, tail)
    plain, full = serve(), serve("--text")

    hidden, shown = plain.crawl(), full.crawl()
    assert "said-" not in hidden
    said = {"prompt", "thinking", "narration", "output", "assignment", "report", "answer"}
    assert {*re.findall(r"said-(\w+)", shown)} == said
    assert "said-prompt" in full.get("/audit")
    for pages in (hidden, shown):
        assert "On [redacted] …/a.py" in pages
        assert [secret for secret in (KEY, tmp_path.parent.name, "Hidden") if secret in pages] == []
    assert kept in shown
    for sought in ("said-prompt", KEY[:10], tmp_path.parent.name):
        assert "No session matches" in plain.words(f"/sessions?title={quote(sought)}")
    assert "2 sessions" in full.words("/sessions?title=said-prompt")


async def test_hostile_titles_stay_text_at_any_width(serve, page, sessions, project):
    markup = "</title></a><img src=//127.0.0.1:1/x onerror=alert(1)>\"'{{ 7 * 7 }}"
    titles = {markup: markup, "a\u202eb\0c": r"a\u202eb\x00c", "W" * 10**6: "W" * 300 + "…"}
    for title in titles:
        session = await sessions.new(title=title, cwd=project / '"><b>')
        await sessions.tag(session, [title])
        await talk(session, title[:20_000], title[:20_000])
    dashboard = serve("--text")
    await page.set_viewport_size({"width": 360, "height": 700})
    for shown in titles.values():
        await page.goto(f"{dashboard.url}/sessions")
        await page.select_option("select", '"><b>')
        await page.fill("[name=title]", shown[:100])
        await page.click("button")
        await expect(page.locator("[name=title]")).to_have_value(shown[:100])
        await page.click("#sessions a")
        await expect(page.locator("h1")).to_have_text(shown)
        await page.wait_for_load_state()  # the heading is there before the style sheet
        assert await page.locator("img, script, main b").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
    assert "<img>" not in dashboard.get("/sessions/" + quote('"><img>\0'), 400)


async def test_audit_events_by_session_and_by_name(serve, page, project, home, tmp_path):
    first = await loaded(project, Call("ls"), "Done.")
    await loaded(project, *[Call("ls", {"path": f"{n}"}) for n in range(30)], "Done.")
    shutil.move(home / "logs", tmp_path / "moved")
    await page.goto(f"{serve('--audit-dir', tmp_path / 'moved').url}/audit")
    assert len(await rows(page, "#events")) == 100
    await page.click("text=Next")
    await page.click(f"#events a:text('{first.result.session.id}')")
    await page.click("text=All of them")
    await page.fill("[name=event]", "tool.*")
    await page.click("button")
    await expect(page.locator("#events code")).to_have_text(["tool.result", "tool.call"])


async def test_eval_runs_and_their_trend(serve, page, project):
    for name, answer in {"before": "no", "after": "yes"}.items():
        case = {"id": "a", "mode": "scripted", "prompt": "?"}
        case |= {
            "script": {"steps": [{"text": answer}]},
            "expect": {"final": {"contains": ["yes"]}},
        }
        await evals.run(evals.load_cases(case), folder=project / ".qi" / "evals", name=name)
    await page.goto(serve().url)
    await expect(page.get_by_role("img", name="Pass rate by run")).to_be_visible()
    await page.click("text=All runs")
    after, before = await rows(page, "#runs")
    assert re.match("after .* 1 of 1 100%.*before .* 0 of 1 0%", f"{after} {before}")
    await page.click("text=The numbers")
    await expect(page.locator("details[open] td")).to_have_text(["100%", "0%"])

    two = evals.load_cases(case, {**case, "id": "b"})
    await evals.run(two, folder=project / ".qi" / "evals", max_cases=1)
    await page.reload()
    await page.click("text=The numbers")
    await expect(page.locator("details[open] td")).to_have_text(["unknown", "100%", "0%"])


@pytest.mark.parametrize("kind", ["jsonl", "sqlite", "postgres", "plugin"])
async def test_each_kind_of_store_is_read_during_a_run(kind, serve, request, folder, home):
    url = request.getfixturevalue("dsn") if kind == "postgres" else str(folder)
    url = given = f"sqlite:///{folder}/s.db" if kind == "sqlite" else url
    if kind == "plugin":  # the plugin's store also reports every call that it receives
        given = f"spy:{folder}"
        write(home / "extensions" / "spy.py", SPY)
    write(home / "settings.json", {"sessionStore": given})
    model = priced(paid("", Call("delegate", {"prompt": "Wait"})), never)
    async with open_store(url) as store, Runtime(model=model, tools=[delegate]) as runtime:
        session = await Sessions(store).new(id="s", title="At work")
        async with runtime.stream("go", session=session):
            await until(lambda: len(model.requests) == 2)
            dashboard = await asyncio.to_thread(serve)
            assert "test/scripted 1 0 1,000 $1.00" in dashboard.words("/sessions")
            assert "Cost $1.00" in dashboard.words("/")
            if kind == "plugin":
                assert {*(folder / "calls").read_text().split()} == {"list"}
            assert "unfinished foreground" in dashboard.words("/sessions/s")
            if kind == "plugin":
                assert {*(folder / "calls").read_text().split()} == {"list", "read"}


SPY = """
from qi_core import hookimpl
from qi_core.stores import JsonlStore

class Spy:
    def __init__(self, url):
        self.folder = url.removeprefix("spy:")

    def __getattr__(self, name):
        def call(*arguments, **options):
            with open(f"{self.folder}/calls", "a") as calls:
                print(name, file=calls)
            return getattr(JsonlStore(self.folder), name)(*arguments, **options)

        return call

@hookimpl
def qi_stores():
    return {"spy": Spy}
"""


async def test_long_lists_and_long_turns_come_in_pages(serve, sessions, project):
    for number in range(52):
        await sessions.new(id=f"s{number:02}", cwd=project / ("odd" if number % 2 else "even"))
    session, step = await sessions.open("s00"), tool(lambda: "ok", name="step")
    model = ScriptedModel(*[Call("step")] * 199, "Done.", "Again.")
    async with Runtime(model=model, tools=[step]) as runtime:
        for prompt in ("one", "two"):
            await runtime.run(prompt, session=session)
    dashboard = serve()

    def listed(query):
        return re.findall(r'href="/sessions/(\w+)"', dashboard.get(f"/sessions?{query}"))

    assert (len(listed("")), listed("page=2"), listed("page=9")) == (50, *[["s02", "s01"]] * 2)
    assert listed("project=odd&title=S5") == ["s51"]
    assert 'href="?page=2&amp;title=s"' in dashboard.get("/sessions?title=s")
    assert "from 1 up" in dashboard.words("/sessions?page=-1", 400)
    pages = [dashboard.words(f"/sessions/s00?page={number}") for number in (1, 2, 3)]
    found = [re.findall(r"Turn \d\S*|Prompt|(?<=Step )\d+", markup) for markup in pages]
    assert found[0] == ["Turn 1", "Prompt", *map(str, range(1, 101))]
    assert found[1] == ["Turn 1,", *map(str, range(101, 201))]
    assert found[2] == ["Turn 2", "Prompt", "1"]
    assert "no result" not in "".join(pages)


async def test_a_capped_size_is_not_shown_as_the_full_size(serve, sessions):
    dump = tool(lambda: "x" * 30_000, name="dump")
    async with Runtime(model=ScriptedModel(Call("dump"), "y" * 9000), tools=[dump]) as runtime:
        await runtime.run("go", session=await sessions.new(id="s"))
    assert re.findall(r"\d,\d{3}\S*", serve().words("/sessions/s")) == ["8,000+", "9,000"]


async def test_foreign_damaged_and_mistyped_sessions(serve, folder, tmp_path):
    shutil.copytree(DATA / "qi-sessions", folder, ignore=shutil.ignore_patterns("*.json"))
    foreign = [file.stem.partition("_")[2] for file in folder.iterdir()]
    write(folder / "20260101T000000_junk.jsonl", "not a session")
    script = paid("", Call("task_create", {"subject": "x"}), Call("delegate", {"prompt": "x"}))
    model, sessions = priced(script, "a", paid("b")), Sessions(JsonlStore(folder))
    async with Runtime(model=model, tools=[delegate], extensions=[tasks()]) as runtime:
        good = (await runtime.run("go", session=await sessions.new(id="good"))).session
    records = [json.loads(line) for line in good.file.read_text().splitlines()]

    def spoilt(value, wrong):
        keep = ("type", "role", "custom_type", "version", "id", "parentId")
        if isinstance(value, dict):
            return {k: item if k in keep else spoilt(item, wrong) for k, item in value.items()}
        return [spoilt(item, wrong) for item in value] if isinstance(value, list) else wrong

    wrongs = [None, True, -1, 1e308, float("nan"), "\ud800", [1], {"a": 1}]
    for number, wrong in enumerate(wrongs):
        bad = spoilt(records, wrong)
        # Keep enough intact that the session opens and is charted.
        bad[0]["qi_core"], bad[-1]["ts"] = {}, records[-1]["ts"]
        lines = [*map(json.dumps, bad), "{torn"]
        write(folder / f"20260101T000000_bad{number}.jsonl", "\n".join(lines))
    before = {file: file.read_bytes() for file in folder.glob("*.jsonl")}
    dashboard = serve("--store", folder, "--text")

    for path in ("/", "/sessions"):
        assert "…/20260101T000000_junk.jsonl is skipped" in dashboard.words(path)
    for id in foreign:
        assert "Timeline" in dashboard.words(f"/sessions/{id}")
    for number in range(len(wrongs)):
        assert re.search("is kept, and skipped.*Step 2", dashboard.words(f"/sessions/bad{number}"))
    assert "No such session" in dashboard.words("/sessions/missing", 404)
    assert tmp_path.name not in dashboard.crawl()
    assert before == {file: file.read_bytes() for file in folder.glob("*.jsonl")}


def test_a_store_that_is_down(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://qi:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/app"
        dashboard = serve("--store", url)
        for path in ("/", "/sessions", "/sessions/s"):
            assert "Check that it is running" in (words := dashboard.words(path, 503))
            assert PASSWORD not in words
        assert "no eval runs" in dashboard.words("/evals")


def test_dashboard_only_reads_and_only_for_a_loopback_name(serve, project, home, configure):
    touch = {"command": "touch", "args": [str(project / "started")]}
    hooks = {
        event: [{"command": f"touch {project}/{event}"}]
        for event in ("session_start", "session_end")
    }
    configure(settings={"mcpServers": {"touch": touch}, "hooks": hooks})
    dashboard = serve()
    for path, empty in zip(PAGES, ["sessions", "sessions", "events", "eval runs"], strict=True):
        assert f"has no {empty}" in dashboard.words(path)
    assert "No such page" in dashboard.words("/settings.json", 404)
    headers = dashboard.request("/", "HEAD").headers
    assert re.match(
        "default-src 'none'.*frame-ancestors 'none'", headers["Content-Security-Policy"]
    )
    assert headers["Cache-Control"] == "no-store"
    assert [dashboard.request("/", method).status for method in ("POST", "PUT", "DELETE")] == [
        405
    ] * 3
    hosts = {"localhost:1": 200, "[::1]": 200, "example.com": 400, "127.0.0.1.example.com": 400}
    assert {host: dashboard.request("/", Host=host).status for host in hosts} == hosts
    dashboard.process.send_signal(signal.SIGINT)
    assert dashboard.process.wait() == 0
    assert (os.listdir(project), {"logs", "sessions"} & {*os.listdir(home)}) == ([], set())


def test_busy_default_port_is_skipped_and_a_browser_opens(serve, qi, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER", f"sh -c 'echo %s > {tmp_path}/opened'")
    opened = write(tmp_path / "opened", "")
    with ExitStack() as stack:
        with suppress(OSError):  # the port is already busy
            stack.enter_context(socket.create_server(("127.0.0.1", 48888)))
        dashboard = serve("--open", "--host", "localhost", port=())
    port = urlsplit(dashboard.url).port
    assert 48888 < port < 48908
    wait_until(lambda: opened.read_text() == f"http://localhost:{port}/\n")
    done = qi("dashboard", "--port", port)
    assert (done.returncode, f"Port {port} is in use" in done.stderr.decode()) == (2, True)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--host 0.0.0.0", "choose from"),
        ("--port 70000", "from 0 to 65535"),
        ("--audit-dir nowhere", "no folder nowhere"),
        ("--store chats.db", "write sqlite:///chats.db"),
        ("--store sesions", "no store at"),
        ("--store sqlite:///chast.db", "no store at"),
    ],
)
def test_wrong_flags_exit_with_2(qi, flags, said):
    done = qi("dashboard", *flags.split())
    assert (done.returncode, said in done.stderr.decode()) == (2, True)


def test_missing_extra_is_named(qi, tmp_path, monkeypatch):
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['starlette'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert b"--audit-dir" in qi("dashboard", "--help").stdout
    done = qi("dashboard")
    assert (done.returncode, b"pip install '.[web]'" in done.stderr) == (2, True)
