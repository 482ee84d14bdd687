import json
import os
import subprocess
import sys
from functools import partial

import pytest
from playwright.async_api import async_playwright
from support import LEASE_SECONDS, need
from support.postgres import Server, schema_in
from support.provider import Provider
from support.strict_providers import Makers

from qi_core.stores import JsonlStore, MemoryStore, PostgresStore, SqliteStore


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting the command or a browser makes a test slow."""
    for item in items:
        is_placed = any(map(item.get_closest_marker, ("smoke", "live", "npm")))
        if {"qi", "browser"} & {*item.fixturenames} and not is_placed:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty agent folder, and none of the developer's keys, endpoints or proxies.

    A crash report that is left there fails the test.
    """
    for name in list(os.environ):
        ours = name.startswith(("QI_", "OPENAI_", "ANTHROPIC_", "GEMINI_", "DEEPSEEK_"))
        ours = ours or name.startswith(("OTEL_", "LANGFUSE_", "GOOGLE_"))
        if ours or name.upper().endswith(("_API_KEY", "_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("agent")
    monkeypatch.setenv("QI_AGENT_HOME", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # which may have skills
    yield folder
    assert [report.read_text() for report in folder.glob("crashes/*")] == []


@pytest.fixture
def configure(home):
    """Write files of the agent folder: `configure(settings={...}, models={...})`."""

    def write(**files):
        for name, value in files.items():
            (home / f"{name}.json").write_text(json.dumps(value))

    return write


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def folder(tmp_path):
    """Where a test's session files go."""
    return tmp_path / "sessions"


@pytest.fixture(scope="session")
def postgres():
    """The DSN of a database: TEST_POSTGRES_DSN, or else a server of our own."""
    if given := os.environ.get("TEST_POSTGRES_DSN"):
        yield given
    else:
        with Server() as server:
            yield server.dsn


@pytest.fixture
def dsn(postgres):
    """A URL that leads to an empty schema."""
    with schema_in(postgres) as url:
        yield url


@pytest.fixture(params=["memory", "jsonl", "sqlite", "postgres"])
def factory(request, folder):
    """Makes stores on one storage, which starts empty."""
    if request.param == "postgres":
        return partial(PostgresStore, request.getfixturevalue("dsn"), lease_seconds=LEASE_SECONDS)
    memory = MemoryStore()
    return {
        "memory": lambda: memory,
        "jsonl": partial(JsonlStore, folder),
        "sqlite": partial(SqliteStore, folder / "sessions.db"),
    }[request.param]


@pytest.fixture
async def store(factory):
    async with factory() as store:
        yield store


@pytest.fixture(scope="module")
async def browser():
    program = need("chromium")
    async with async_playwright() as playwright:
        only_loopback = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield await playwright.chromium.launch(executable_path=program, args=only_loopback)


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.close()


@pytest.fixture
def makers(provider):
    """The provider, keeping the makers' rules. A request that breaks one fails the test."""
    yield (strict := Makers(provider))
    assert strict.refused == []


@pytest.fixture(scope="session")
async def closes_litellm():
    """litellm keeps its connections for good. This gives them one loop, and ends them with it."""
    yield
    if litellm := sys.modules.get("litellm"):
        for client in litellm.in_memory_llm_clients_cache.cache_dict.values():
            await client.close()


@pytest.fixture
def endpoint(provider, monkeypatch):
    """The provider, named by the variables that `qi` and `load_runtime` read."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_MODEL", "small")
    monkeypatch.setenv("QI_CONTEXT_LIMIT_TOKENS", "1000000")  # or each new session gets a notice
    return provider


@pytest.fixture
def qi(project):
    """Run the command in the project. Its output comes back as bytes."""

    def run(*arguments, input=b"", cwd=project):
        command = [sys.executable, "-m", "qi_cli", *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, input=input, capture_output=True)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done

    return run
