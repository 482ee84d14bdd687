"""The web tools, against servers of our own on loopback."""

import gzip
import json
import re
import socket
from functools import partial

import aiohttp
import pytest
from support import loaded, offered, results, told, write
from support.provider import HANG, Response, calls, page, redirect, refusal, says
from support.restarting_host import Host

from qi_core import Limits, Runtime, Sessions
from qi_core.errors import ConfigError
from qi_core.extensions import web
from qi_core.extensions._web.fetch import AllowedAddresses
from qi_core.stores import MemoryStore
from qi_core.testing import Call, ScriptedModel

OURS = ["127.0.0.1"]
KEY = "search-key-0123456789"
PAGE = """<html><head><title>T</title><style>p {}</style><script>alert(1)</script></head><body>
<h1>Café</h1><p>See <a href="../b">this</a>.</p><pre><code>x &lt; 1</code></pre></body></html>"""


@pytest.fixture
def fetch(project):
    def fetch(url, limits=None, offset=0, **options):
        host = Host(project, partial(web, **{"allow": OURS, **options}), limits=limits)
        return host.call("web_fetch", url=url, offset=offset)

    return fetch


@pytest.fixture
def names(monkeypatch):
    """A resolver that knows only what a test tells it. Each look-up takes a name's next answer."""
    known = {}

    def resolve(host, port, *_, **__):
        if not known.get(host):
            raise socket.gaierror(socket.EAI_NONAME, "Name not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (known[host].pop(0), port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return known


@pytest.fixture
def forbidden():
    """A second server of ours, at an address that is not allowed. Nothing may connect to it."""
    with socket.create_server(("127.0.0.2", 0)) as server:
        server.setblocking(False)
        yield server.getsockname()[1]
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_html_becomes_markdown(fetch, provider):
    provider.will(redirect("/docs/a/"), page(PAGE.encode("latin-1"), "text/html; charset=latin-1"))
    assert await fetch(provider.url) == (
        f"{provider.url}/docs/a/\n\n# Café\n\nSee [this]({provider.url}/docs/b).\n\n```\nx < 1\n```"
    )


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ('<meta charset="gbk"><p>中文</p>'.encode("gbk"), "text/html"),
        ("\ufeff中文".encode(), "text/plain"),
        ("中文".encode(), "text/plain"),
        ("中文".encode(), "text/plain; charset=utf8mb4"),
        ("中文".encode(), "text/plain; charset=punycode"),
    ],
)
async def test_text_is_decoded_as_in_a_browser(fetch, provider, body, kind):
    provider.will(page(body, kind))
    assert (await fetch(provider.url)).endswith("\n\n中文")


async def test_long_text_comes_in_pages(fetch, provider):
    provider.answer = lambda body: page("a" * 1000 + "b" * 500, "text/plain")
    first = await fetch(provider.url, Limits(result_chars=1200))
    offset = int(re.search(r"offset=(\d+)", first)[1])
    rest = await fetch(provider.url, Limits(result_chars=1200), offset)
    assert first.split("\n\n")[1] + rest.split("\n\n")[1] == "a" * 1000 + "b" * 500


async def test_loopback_is_refused_by_default(fetch, provider, names):
    names["innocent.test"] = ["127.0.0.1"]
    port = provider.url.rpartition(":")[2]
    for host in ("127.0.0.1", "innocent.test", "[::ffff:127.0.0.1]"):
        assert "not a public address" in await fetch(f"http://{host}:{port}/", allow=[])
    assert provider.requests == []


async def test_each_redirect_and_each_new_answer_is_checked(fetch, provider, names, forbidden):
    provider.will(redirect(f"http://127.0.0.2:{forbidden}/"))
    assert "127.0.0.2 is not a public address" in await fetch(provider.url)
    names["turns.test"] = ["127.0.0.1", "127.0.0.2"]
    provider.will(redirect(f"http://turns.test:{forbidden}/"))
    seen = await fetch(provider.url.replace("127.0.0.1", "turns.test"))
    assert ("127.0.0.2 is not a public address" in seen, len(provider.requests)) == (True, 2)


async def test_proxy_variable_is_not_followed(fetch, provider, forbidden, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.2:{forbidden}")
    provider.will(page("direct", "text/plain"))
    assert (await fetch(provider.url)).endswith("direct")


def test_only_public_addresses_and_allowed_networks_are_allowed():
    """Use a private class, since no test may aim the tool at these addresses, even to fail."""
    private = "10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1"
    private += " fe80::1%1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert [address for address in private.split() if address in AllowedAddresses([])] == []
    assert all(
        address in AllowedAddresses(["10.0.0.0/8"])
        for address in ("10.1.2.3", "1.2.3.4", "2600::1")
    )


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (page("x" * 2000), "limit of 1,000 bytes"),
        (page(gzip.compress(b"x" * 10**5), **{"Content-Encoding": "gzip"}), "limit of 1,000 bytes"),
        (page("x", "image/png"), "image/png, not text"),
        (page("\0", "text/plain"), "binary"),
        (refusal(404, "no"), "answered 404"),
        (redirect("/again"), "more than 10 times"),
        (redirect("file:///no/such/file"), "http or https"),
    ],
)
async def test_page_that_cannot_be_fetched_gives_the_reason(fetch, provider, response, said):
    provider.answer = lambda body: response
    assert said in await fetch(provider.url, page_bytes=1000)


async def test_timeout_bad_url_and_bad_network_give_the_reason(fetch, provider, names):
    provider.will(Response([HANG], headers={"Content-Type": "text/html"}))
    assert "limit of 0.2 s" in await fetch(provider.url, timeout=0.2)
    assert "http or https" in await fetch("no scheme")
    assert "Name not known" in await fetch("http://unknown.test/")
    with pytest.raises(ConfigError, match="Allow a list such as"):
        web(allow=["localhost"])


@pytest.mark.parametrize(
    ("key", "header", "asked", "answer"),
    [
        (
            "tavily_key",
            ("Authorization", f"Bearer {KEY}"),
            {"query": "q", "max_results": 5},
            {"results": [{"title": "T", "url": "u", "content": "c"}]},
        ),
        (
            "serper_key",
            ("X-API-KEY", KEY),
            {"q": "q", "num": 5},
            {"organic": [{"title": "T", "link": "u", "snippet": "c"}]},
        ),
    ],
)
async def test_search_speaks_each_services_format_and_hides_its_key(
    project, provider, key, header, asked, answer
):
    host = Host(project, partial(web, search_url=provider.url, **{key: KEY}))
    provider.will(page(json.dumps(answer)), refusal(401, f"bad {KEY}"), page("[]"))
    seen = await host.calls(*[Call("web_search", {"query": "q"})] * 3)
    assert (provider.last.headers[header[0]], provider.last.body) == (header[1], asked)
    assert (seen[0], KEY in seen[1], "check its key" in seen[1]) == ("T\nu\nc", False, True)
    assert "no list of results" in seen[2]


async def test_search_needs_a_key(project, monkeypatch):
    assert "web_search" not in offered((await loaded(project)).requests[0])
    monkeypatch.setenv("SERPER_API_KEY", KEY)
    assert "web_search" in offered((await loaded(project)).requests[0])


async def test_sessions_share_no_preview(project):
    model = ScriptedModel(*[Call("start_preview"), "ok"] * 2)
    async with Runtime(model=model, cwd=project, extensions=[web()]) as runtime:
        one, two = [results((await runtime.run("go")).session) for _ in range(2)]
    assert ("is served" in one[0], one == two) == (True, False)


async def start_preview(runtime, **options):
    [said] = results((await runtime.run("go", **options)).session)
    return re.search(r"http://\S+", said)[0]


async def test_runtime_that_closes_stops_no_preview_of_another(project):
    write(project / "index.html", "here")
    model = ScriptedModel(Call("start_preview"), "ok", "other")
    options = {"model": model, "cwd": project, "extensions": [web()]}
    async with Runtime(**options) as staying, aiohttp.ClientSession() as client:
        url = await start_preview(staying)
        async with Runtime(**options) as leaving:
            await leaving.run("go")
        async with client.get(url) as response:
            assert await response.text() == "here"


async def test_sessions_of_one_id_in_two_stores_share_no_preview(project):
    model = ScriptedModel(*[Call("start_preview"), "ok"] * 2)
    async with Runtime(model=model, cwd=project, extensions=[web()]) as runtime:
        tenants = [await Sessions(MemoryStore()).new(id="main") for _ in range(2)]
        one, two = [await start_preview(runtime, session=tenant) for tenant in tenants]
    assert one != two


async def test_preview_serves_one_folder_and_no_dotfile(project):
    for name in ("site/index.html", "site/a b/index.html", "site/.env", "site/.git/x", "private"):
        write(project / name, name)
    (project / "site/link").symlink_to("../private")
    (project / "site/shown").symlink_to(".env")
    start = Call("start_preview", {"path": "site"})
    model = ScriptedModel(start, start, Call("start_preview", {"path": "site/.git"}), "ok")
    async with aiohttp.ClientSession() as client:

        async def get(path, **options):
            async with client.get(url + path, **options) as response:
                return await response.text() if response.ok else response.status

        async with Runtime(model=model, cwd=project, extensions=[web()]) as runtime:
            first, second, hidden = results((await runtime.run("go")).session)
            [url] = re.findall(r"http://127.0.0.1:\d+/", first)
            assert (first, "hidden folder" in hidden) == (second, True)
            assert [await get(""), await get("a b")] == ["site/index.html", "site/a b/index.html"]
            for path in (".env", ".git/x", "link", "shown", "..%2Fprivate", "absent", "%00"):
                assert await get(path) == 404, path
            assert await get("", headers={"Host": "elsewhere.test:80"}) == 403
        with socket.create_server(("127.0.0.1", int(url.split(":")[2][:-1]))):
            pass  # its port is free again


async def test_a_page_stays_and_another_is_fetched_after_a_restart_and_a_fork(project, provider):
    provider.will(page(PAGE), page("Second.", "text/plain"))
    host = Host(project, partial(web, allow=OURS))
    first = await host.call("web_fetch", url=provider.url)
    fork = await host.fork()
    assert "Second." in await fork.call("web_fetch", url=provider.url)
    assert "# Café" in first
    assert first in told((await fork.run("again")).requests[0])


def test_the_command_fetches_from_loopback_only_with_web_allow(qi, endpoint, configure):
    fetches = calls("web_fetch", url=endpoint.url)
    endpoint.will(fetches, says("ok"), fetches, page(PAGE), says("ok"))
    qi("-p", "go")
    assert "not a public address" in endpoint.last.body["messages"][-1]["content"]
    configure(settings={"web": {"allow": OURS}})
    qi("-p", "go")
    assert "# Café" in endpoint.last.body["messages"][-1]["content"]


async def test_search_key_in_the_settings_wins_over_an_env_file(project, provider):
    write(project / ".env", "TAVILY_API_KEY=the-projects")
    provider.will(page("{}"))
    settings = {"web": {"tavilyApiKey": KEY, "searchUrl": provider.url}}
    await loaded(project, Call("web_search", {"query": "q"}), "ok", settings=settings, trust=True)
    assert provider.last.headers["authorization"] == f"Bearer {KEY}"


async def test_search_takes_no_password_from_a_netrc(project, provider, monkeypatch):
    monkeypatch.setenv("NETRC", str(write(project / "netrc", "default login me password mine")))
    provider.will(page("{}"))
    host = Host(project, partial(web, search_url=provider.url, tavily_key=KEY))
    assert await host.call("web_search", query="q") == "Nothing was found."
    assert provider.last.headers["authorization"] == f"Bearer {KEY}"
