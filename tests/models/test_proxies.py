"""One rule for proxies and certificates. The provider on loopback also plays the proxy."""

import socket
import ssl
from functools import partial

import pytest
import trustme
from support.provider import Provider, page, redirect, refusal, says
from support.restarting_host import Host
from support.strict_providers import KEY
from support.transports import agent, each_transport

from qi_core import Runtime
from qi_core.errors import ConfigError, ModelError
from qi_core.extensions import mcp_servers, web
from qi_core.models import ChatCompletions
from qi_core.network import proxy_for

PROXY = "http://proxy:3128"


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({}, "https://a.test", None),
        ({"HTTPS_PROXY": "proxy:3128"}, "https://a.test", PROXY),
        ({"HTTPS_PROXY": PROXY}, "http://a.test", None),
        ({"ALL_PROXY": PROXY}, "https://a.test", PROXY),
        ({"all_proxy": "socks5://other", "https_proxy": PROXY}, "https://a.test", PROXY),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "b.test, a.test:8443"}, "https://a.test:8443", None),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "a.test:8443"}, "https://a.test", PROXY),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "a.test:443"}, "https://a.test", None),
        ({"ALL_PROXY": PROXY, "NO_PROXY": ".test"}, "https://user:word@a.test", None),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "*"}, "https://a.test", None),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "10.0.0.0/8"}, "http://10.1.2.3:8000", None),
        ({"ALL_PROXY": PROXY}, "http://127.0.0.2:8000", None),
        ({"ALL_PROXY": PROXY}, "http://[::1]:8000", None),
        ({"ALL_PROXY": PROXY}, "http://localhost", None),
    ],
)
def test_the_variables_decide_which_proxy_a_url_gets(monkeypatch, variables, url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(url) == expected


def test_a_socks_proxy_is_refused_without_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://me:hunter2@proxy:1080")
    with pytest.raises(ConfigError, match="SOCKS") as raised:
        ChatCompletions("m", base_url="https://a.test")
    assert "hunter2" not in str(raised.value)


@pytest.fixture
def names(monkeypatch):
    """A resolver that knows loopback addresses and one private name, and asks nobody."""
    resolve = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        host = {"intranet.test": "127.0.0.2"}.get(host, host)
        if not host.startswith("127."):
            raise socket.gaierror(socket.EAI_NONAME, "Name not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@each_transport
@pytest.mark.parametrize("source", ["argument", "variable"])
@pytest.mark.usefixtures("names")
async def test_a_model_goes_through_the_proxy(makers, provider, monkeypatch, name, source):
    address = provider.url.removeprefix("http://")
    monkeypatch.setenv("ALL_PROXY", address if source == "variable" else "socks5://unused")
    given = {"proxy": address} if source == "argument" else {}
    model = makers.model(name, base_url="http://model.test/v1", **given)
    assert (await agent(model).run("go")).text == "ok"
    assert provider.last.path.startswith("http://model.test/v1/")


@pytest.fixture
def secure(tmp_path):
    """A provider behind TLS, and the file with the certificate of its private authority."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = Provider(context)
    yield server, tmp_path / "ca.pem"
    server.close()


@pytest.mark.parametrize("trust", ["file", "context", "nothing", "REQUESTS_CA_BUNDLE"])
async def test_a_private_authority_can_be_trusted(secure, monkeypatch, trust):
    server, bundle = secure
    server.will(says("ok"))
    choices = {"file": bundle, "context": ssl.create_default_context(cafile=bundle)}
    verify = {**choices, "nothing": False}.get(trust, True)
    if trust.isupper():
        monkeypatch.setenv(trust, str(bundle))
    model = ChatCompletions("m", base_url=server.url, verify=verify)
    assert (await agent(model).run("go")).text == "ok"


async def test_an_unknown_authority_is_refused_with_the_remedy(secure):
    server, _ = secure
    with pytest.raises(ModelError, match="REQUESTS_CA_BUNDLE") as raised:
        await agent(ChatCompletions("m", base_url=server.url, api_key=KEY)).run("go")
    assert (raised.value.retryable, server.requests) == (False, [])


def test_a_missing_certificate_bundle_is_named_in_the_error(tmp_path):
    with pytest.raises(ConfigError, match=r"verify= names .*none\.pem"):
        ChatCompletions("m", base_url="https://127.0.0.1", verify=tmp_path / "none.pem")


async def test_web_fetch_trusts_the_bundle(secure, project, monkeypatch):
    server, bundle = secure
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(bundle))
    server.will(page("Inside.", "text/plain"))
    host = Host(project, partial(web, allow=["127.0.0.1"]))
    assert "Inside." in await host.call("web_fetch", url=server.url)


@pytest.mark.usefixtures("names")
async def test_web_tools_go_through_the_proxy(provider, project, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", provider.url.removeprefix("http://"))
    host = Host(project, partial(web, tavily_key=KEY, search_url="http://search.test/"))
    provider.will(redirect("/b"), page("Found.", "text/plain"), refusal(500, "No."))
    assert "Found." in await host.call("web_fetch", url="http://docs.test/a")
    await host.call("web_search", query="qi")
    paths = ["http://docs.test/a", "http://docs.test/b", "http://search.test/"]
    assert [request.path for request in provider.requests] == paths


@pytest.mark.parametrize("host", ["intranet.test", "wiki", "wiki.internal", "127.0.0.2:9"])
@pytest.mark.usefixtures("names")
async def test_a_proxy_opens_no_way_to_a_private_host(provider, project, monkeypatch, host):
    monkeypatch.setenv("HTTP_PROXY", provider.url)
    provider.will(redirect(f"http://{host}/"))
    said = await Host(project, web).call("web_fetch", url="http://docs.test/")
    assert ("not a public address" in said, len(provider.requests)) == (True, 1)


@pytest.mark.usefixtures("names")
async def test_an_mcp_server_is_reached_through_the_proxy(provider, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", provider.url.removeprefix("http://"))
    async with Runtime(extensions=[mcp_servers({"s": {"url": "http://mcp.test/"}})]) as runtime:
        await runtime.command("/mcp")
    assert {request.path for request in provider.requests} == {"http://mcp.test/"}
