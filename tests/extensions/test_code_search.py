"""Ranked search over a project."""

from functools import partial

import pytest
from support import write
from support.provider import calls, says
from support.restarting_host import Host

from qi_core.extensions import code_search

FILES = {
    "src/net.py": "import time\n\ndef retryWithBackoff(request):\n    time.sleep(1)\n",
    "src/user_store.go": "func (s *Store) LoadHTTPUser(id int) {}\n",
    "src/登录.js": "// 校验用户密码\nconst check = 1\n",
    "src/noise.py": "request = request\n" * 50,
    "tests/test_net.py": "def test_it():\n    retryWithBackoff(request)\n",
    "built/net.py": "def retry_with_backoff(): ...\n",
    "node_modules/x/net.js": "function retryWithBackoff(request) {}\n",
    "blob": "\0 retry backoff",
    ".gitignore": "built\n",
}


@pytest.fixture
def host(project):
    (project / ".git").mkdir()
    for name, text in FILES.items():
        write(project / name, text)
    return Host(project, code_search)


async def found(host, query, **more):
    lines = (await host.call("code_search", query=query, **more)).splitlines()
    return [line.split(":")[0] for line in lines if not line.startswith(" ")]


@pytest.mark.parametrize(
    ("query", "files"),
    [
        ("where are requests retried", ["src/net.py", "tests/test_net.py", "src/noise.py"]),
        ("retry_with_backoff", ["src/net.py", "tests/test_net.py"]),
        ("loading http users", ["src/user_store.go"]),
        ("哪里校验密码", ["src/登录.js"]),
        ("noise", ["src/noise.py"]),
    ],
)
async def test_files_are_ranked_by_relevance(host, query, files):
    assert await found(host, query) == files


async def test_result_has_lines_and_follows_changes(host, project):
    seen = await host.call("code_search", query="backoff", limit=1)
    assert seen == "src/net.py:3-3\n  3: def retryWithBackoff(request):"
    write(project / "src/net.py", "")
    assert await found(host, "backoff") == ["tests/test_net.py"]


async def test_path_and_ignore_narrow_the_search(host, project):
    assert await found(host, "backoff", path="tests") == ["tests/test_net.py"]
    host = Host(project, partial(code_search, ignore=["tests"]))
    assert await found(host, "backoff") == ["src/net.py"]


async def test_empty_result_and_bad_input_are_explained(host):
    assert "Nothing matches" in await host.call("code_search", query="zebra")
    assert "use grep" in await host.call("code_search", query="+= (")
    assert "outside" in await host.call("code_search", query="x1", path="..")


async def test_search_sees_current_files_after_a_restart_and_a_fork(host, project):
    assert (await found(host, "backoff"))[0] == "src/net.py"
    (project / "src/net.py").rename(project / "src/http.py")
    assert (await found(await host.fork(), "backoff"))[0] == "src/http.py"


def test_qi_command_offers_code_search(host, qi, endpoint):
    endpoint.will(calls("code_search", query="backoff"), says("ok"))
    qi("-p", "-t", "code_search", "go")
    assert endpoint.last.body["messages"][-1]["content"].startswith("src/net.py:3")
