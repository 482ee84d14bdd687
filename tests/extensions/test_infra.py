"""The sync with an organisation's server, against one that speaks the same protocol."""

import base64
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, loaded, need, told, write
from support.json_server import SILENCE, Service
from support.subagents import git, make_repository
from support.terminal import screen

from qi_core import hookimpl, load_runtime, sync

TOKEN = "org-0123456789abcdefghij"
START, END = "<!-- qi-infra:start -->", "<!-- qi-infra:end -->"
SERVER = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_servers.py"), "raw"]}


class Organisation(Service):
    def __init__(self):
        super().__init__()
        self.skill = {"name": "review", "version": 1, "checksum": "a", "downloadUrl": "/s/review"}
        self.files = [
            {"path": "SKILL.md", "encoding": "utf-8", "content": "Review with care."},
            {"path": "in/b", "encoding": "base64", "content": base64.b64encode(b"\xff").decode()},
        ]
        self.package = {
            "packageId": "p1",
            "version": 3,
            "checksum": "c",
            "expiresAt": None,
            "agentRules": "Use tabs.",
            "mcpServers": {"org": SERVER},
            "skills": [self.skill],
        }

    def answer(self, asked):
        if asked.method == "GET":
            return 200, {"success": True, "data": {**self.skill, "files": self.files}}
        data = {"matched": True, "domain": {"id": 4, "name": "Search"}, "matchReason": "group"}
        return 200, {"success": True, "data": {**data, "configPackage": self.package}}


@pytest.fixture
def org(configure):
    with Organisation() as server:
        configure(settings={"infra": {"enabled": True, "baseUrl": server.url, "token": TOKEN}})
        yield server


async def start(project, line="/infra", **infra):
    """Return what a start leaves: the command's data, and the notices."""
    async with load_runtime(cwd=project, trust=True, settings={"infra": infra}) as runtime:
        return (await runtime.command(line)).data, " ".join(await runtime.notices())


async def status(project, **infra):
    return (await start(project, **infra))[0]["status"]


def files_in(folder):
    return {
        path: (path.read_bytes(), path.stat().st_ino)
        for path in folder.rglob("*")
        if path.is_file()
    }


async def test_first_start_already_has_the_rules_the_skills_and_the_servers(org, project):
    request = (await loaded(project, trust=True)).requests[0]
    assert [text in told(request) for text in ("Use tabs.", "Review with care", "org. Find")] == [
        1
    ] * 3
    assert (project / ".qi/skills/review/in/b").read_bytes() == b"\xff"
    data, notices = await start(project)
    assert (data["status"], data["domain"], data["version"], notices) == (
        "applied",
        "Search",
        "3",
        "",
    )
    assert (project / ".qi/settings.json").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in (project / ".qi").iterdir()) == ["settings.json", "skills"]


async def test_request_describes_the_client_the_user_and_the_repository(org, project, monkeypatch):
    make_repository(project)
    git(project, "switch", "-c", "topic")
    git(project, "remote", "add", "origin", "https://me:hunter2@Git.example:8443/a/b/app.git")
    monkeypatch.setenv("QI_INFRA_USER_GROUPS", "search, ops")
    await start(project, userId="u1")
    await start(project)
    await start(project, clientId="mine")
    first, second, third = [request for request in org.requests if request.method == "POST"]
    assert first.path == "/api/v1/client/config:resolve"
    assert first.headers["Authorization"] == f"Bearer {TOKEN}"
    assert first.headers["X-Q-Code-Version"] == first.body["client"]["version"]
    assert first.headers["X-Q-Code-Client-Id"] == second.body["client"]["id"] != "mine"
    assert third.body["client"]["id"] == "mine"
    assert first.body["user"] == {"id": "u1", "groups": ["search", "ops"]}
    assert first.body["repo"] == {
        "cwd": str(project),
        "remoteUrl": "https://Git.example:8443/a/b/app.git",
        "remoteHost": "git.example",
        "group": "a/b",
        "name": "app",
        "branch": "topic",
        "commit": git(project, "rev-parse", "HEAD").strip(),
        "isDirty": False,
    }
    assert ("currentState" in first.body, second.body["repo"]["isDirty"]) == (False, True)
    assert second.body["currentState"] == {"packageId": "p1", "version": "3", "checksum": "c"}


async def test_nothing_is_asked_or_written_unless_it_is_wanted(org, project, home):
    need("bwrap")
    assert await status(project, enabled=False) == "disabled"
    assert await status(project, sync=False) == "never_synced"
    await loaded(project, provision=False)
    await loaded(project, sandbox="read-only")
    assert (org.requests, [*project.iterdir()], (home / "infra").exists()) == ([], [], False)
    assert (await start(project, "/infra sync", sync=False))[0]["status"] == "applied"


def test_commands_that_run_no_model_do_not_sync(org, qi):
    for words in (
        "sessions",
        "config",
        "list",
        "doctor --offline",
        "--list-models",
        "--dump-system-prompt",
    ):
        qi(*words.split())
    assert org.requests == []
    assert b"status: applied" in qi("-p", "/infra").stdout


async def test_untrusted_project_cannot_choose_the_server_or_run_what_is_synced(org, project):
    with Service() as other:
        write(project / ".qi/settings.json", {"infra": {"baseUrl": other.url}})
        turn = await loaded(project)
    assert (other.requests, "org. Find" in told(turn.requests[0])) == ([], False)
    assert "mcpServers" in turn.notices[0]


async def test_second_sync_changes_and_downloads_nothing(org, project):
    await start(project)
    before, _ = files_in(project), org.requests.clear()
    await start(project)
    assert (files_in(project), [request.method for request in org.requests]) == (before, ["POST"])


async def test_new_package_replaces_what_is_managed_and_only_that(org, project, home):
    own = {"theme": None, "mcpServers": {"mine": {"disabled": True}}}
    write(project / ".qi/settings.json", own).chmod(0o640)
    write(project / ".qi/skills/mine/SKILL.md", "Mine.")
    await start(project)
    org.skill["version"], org.files[:] = 2, [{"path": "SKILL.md", "content": "New."}]
    await start(project)
    assert sorted(path.name for path in (project / ".qi/skills/review").iterdir())[1:] == [
        "SKILL.md"
    ]
    assert (project / ".qi/skills/review/SKILL.md").read_text() == "New."

    for file in (home / "infra").iterdir():  # as in a teammate's clone
        file.unlink()
    org.package |= {"agentRules": None, "mcpServers": {"mine": SERVER}}
    org.skill["name"] = "mine"
    _, notices = await start(project)
    assert ("own MCP server mine" in notices, "own skill mine" in notices) == (True, True)
    assert json.loads((project / ".qi/settings.json").read_text()) == own
    assert (project / ".qi/settings.json").stat().st_mode & 0o777 == 0o640
    assert [path.read_text() for path in (project / ".qi/skills").glob("*/*")] == ["Mine."]
    assert not (project / "AGENTS.md").read_text().strip()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("opening", ["", "\ufeff", "\ufeffMine, 标题.\n\n", f"Say `{START}`.\n"])
async def test_every_byte_outside_the_block_stays(org, project, opening, newline):
    def text(rules):
        return f"{opening}{START}\n{rules}\n{END}\n\nAfter.  ".replace("\n", newline).encode()

    (project / "AGENTS.md").write_bytes(text("Edited by hand."))
    org.package["agentRules"] = f"One.\r\n{END}\n\\1 Two.\n"
    await start(project)
    assert (project / "AGENTS.md").read_bytes() == text("One.\n\\1 Two.")


@pytest.mark.parametrize("link", [False, True])
async def test_block_joins_the_instructions_that_a_project_has(org, project, link):
    write(project / "CLAUDE.md", "Mine.")
    if link:
        (project / "AGENTS.md").symlink_to("CLAUDE.md")
    await start(project)
    assert (project / "CLAUDE.md").read_text() == f"Mine.\n\n{START}\nUse tabs.\n{END}\n"
    assert ((project / "AGENTS.md").is_symlink(), (project / "AGENTS.md").exists()) == (link, link)


@pytest.mark.parametrize(
    "content",
    [f"{START}\nMine.".encode(), f"{END}\nMine.\n{START}".encode(), "Mine.".encode("utf-16")],
)
async def test_file_with_no_clear_block_is_left_alone(org, project, content):
    (project / "AGENTS.md").write_bytes(content)
    before = files_in(project)
    data, notices = await start(project)
    assert (data["status"], "AGENTS.md" in notices, files_in(project)) == ("failed", True, before)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("AGENTS.md", "outside/notes.md"),
        ("AGENTS.md", "project/.git/config"),
        (".qi", "outside"),
        (".qi/skills", "outside"),
        (".qi/settings.json", "outside/settings.json"),
    ],
)
async def test_no_link_leads_a_write_elsewhere(org, project, tmp_path, link, target):
    git(project, "init")
    write(tmp_path / "outside/notes.md", "Notes.")
    write(tmp_path / "outside/settings.json", {})
    (project / link).parent.mkdir(exist_ok=True)
    (project / link).symlink_to(tmp_path / target)
    before = files_in(tmp_path)
    assert (await status(project), files_in(tmp_path)) == ("failed", before)


async def test_linked_skill_is_never_taken_for_a_managed_one(org, project, tmp_path):
    write(tmp_path / "outside/.qi-infra", "{}")
    (project / ".qi/skills").mkdir(parents=True)
    (project / ".qi/skills/review").symlink_to(tmp_path / "outside")
    assert (await start(project))[0]["notes"] == ["The project keeps its own skill review."]
    assert [path.name for path in (project / ".qi/skills/review").iterdir()] == [".qi-infra"]


def with_file(**file):
    return lambda org: org.files.append({"content": "x", **file})


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda org: org.__exit__(), "cannot be reached"),
        (lambda org: org.script.append(SILENCE), "did not answer in 1 s"),
        (lambda org: org.script.append((502, b"<html>")), "answered 502."),
        (lambda org: org.script.append((200, b"<html>")), "wrong at matched"),
        (
            lambda org: org.script.append(
                (401, {"success": False, "error": {"message": TOKEN, "requestId": "r9"}})
            ),
            "401 [redacted] (request r9). Check infra.token.",
        ),
        (  # where the message is cut, which must not leave the token's start
            lambda org: org.script.append((500, {"error": {"message": "x" * 290 + TOKEN}})),
            "x[redacted].",
        ),
        (lambda org: org.script.extend([org.answer(org.requests[0]), (404, {})]), "answered 404"),
        (lambda org: org.skill.update(name="../up"), "wrong at configPackage.skills.0.name"),
        (lambda org: org.skill.update(downloadUrl="file:///x"), "not http or https"),
        (
            lambda org: org.script.extend(
                [org.answer(org.requests[0]), (200, {"checksum": "z", "files": org.files})]
            ),
            "does not match the checksum",
        ),
        *(
            (with_file(path=path), "stay inside")
            for path in ("../../../up", "/up", "a/../../up", "..\\up", "C:up", ".git/config", "")
        ),
        (with_file(path="x", encoding="base64"), "cannot be decoded"),
        (with_file(path="SKILL.md/x"), "Cannot write"),
        (
            lambda org: org.package.update(
                mcpServers={"a": {"b": json.loads("[" * 60 + "]" * 60)}}
            ),
            "nests too deeply",
        ),
    ],
)
async def test_failed_sync_leaves_the_last_good_files_intact(
    org, project, tmp_path, home, spoil, said
):
    await start(project)
    before = files_in(tmp_path)
    org.package |= {"version": 4, "agentRules": "New.", "mcpServers": {}}
    org.skill["version"] = 2
    spoil(org)
    data, notices = await start(project, timeoutMs=1000 if "1 s" in said else None)
    assert (data["status"], data["version"], files_in(tmp_path)) == ("stale", "3", before)
    assert said in notices
    assert TOKEN not in notices + str(files_in(home / "infra"))


async def test_sync_by_command_repairs_and_a_start_notices_what_is_gone(org, project):
    org.files.append({"path": "run", "content": "#!/bin/sh"})
    org.skill["name"], org.package["expiresAt"] = "代码", ""
    await start(project)
    before = files_in(project)
    await start(project, "/infra sync", sync=False)
    assert (files_in(project), os.access(project / ".qi/skills/代码/run", os.X_OK)) == (
        before,
        True,
    )
    (project / ".qi/skills/代码/SKILL.md").unlink()
    await start(project, "/infra sync", sync=False)
    assert files_in(project).keys() == before.keys()
    write(project / "AGENTS.md", "As it was committed.")
    await start(project)
    assert ["currentState" in request.body for request in org.requests if request.body] == [
        False
    ] * 4


async def test_rules_reach_the_model_from_a_long_file_or_a_notice_says_why_not(org, project):
    write(project / "CLAUDE.md", "Old.")
    await start(project)
    write(project / "AGENTS.md", "You must mind this.\n\n" * 2000)
    assert "Use tabs." in told((await loaded(project)).requests[0])
    assert (project / "CLAUDE.md").read_text().strip() == "Old."
    write(project / "AGENTS.override.md", "Mine.")
    assert "AGENTS.override.md hides" in (await start(project))[1]


async def test_no_program_of_a_nested_repository_is_run(org, project):
    (inner := project / "inner").mkdir()
    write(inner / ".gitattributes", "* filter=x")
    make_repository(inner)
    make_repository(project)
    git(inner, "config", "filter.x.clean", "touch ../ran; cat")
    write(inner / "a.txt", "two\n")
    assert (await status(project), (project / "ran").exists()) == ("applied", False)


def test_sync_works_when_started_on_the_loop_of_blocking_calls(org, project):
    assert sync(status(project)) == "applied"


async def test_second_name_of_the_same_file_does_not_lose_the_block(org, project):
    """A hard link stands in for a disk that ignores case."""
    await start(project)
    (project / "CLAUDE.md").hardlink_to(project / "AGENTS.md")
    before = files_in(project)
    assert (await status(project), files_in(project)) == ("applied", before)


async def test_package_with_no_rules_leaves_a_linked_file_alone(org, project, tmp_path):
    (project / "AGENTS.md").symlink_to(write(tmp_path / "notes.md", "Notes."))
    org.package["agentRules"] = ""
    assert (await status(project), (tmp_path / "notes.md").read_text()) == ("applied", "Notes.")


async def test_status_and_notices_follow_the_last_sync(org, project):
    unmatched = (200, {"success": True, "data": {"matched": False}})
    org.script = [unmatched, (200, {"success": False, "error": {"code": "E"}})]
    assert await start(project) == (
        {"status": "never_synced", "unmatched": "No package matches this project."},
        "",
    )
    assert (await status(project), [*project.iterdir()]) == ("failed", [])
    assert await status(project) == "applied"
    org.script = [unmatched, (200, {"success": True, "data": {"matched": True}})]
    assert [await status(project), await status(project)] == ["stale", "applied"]
    org.package["expiresAt"] = "2020-01-01T00:00:00Z"
    assert await status(project) == "stale"
    assert "Set infra.token" in (await start(project, token=""))[1]
    assert "Set infra.baseUrl" in (await start(project, baseUrl="org.example"))[1]


@pytest.mark.parametrize("redirected", [False, True])
async def test_token_goes_to_no_other_host(org, project, redirected):
    with Service() as other:
        other.script = [(200, {"checksum": "a", "files": org.files})]
        if redirected:
            answer = org.answer
            moved = (302, {}, {"Location": f"{other.url}/review"})
            org.answer = lambda asked: moved if asked.method == "GET" else answer(asked)
        else:
            org.skill["downloadUrl"] = f"{other.url}/review"
        assert await status(project) == "applied"
        org.script = [(307, {}, {"Location": other.url})]
        assert await status(project) == "stale"
    [download] = other.requests
    assert [header for header in download.headers if header.startswith(("Auth", "X-Q"))] == []
    assert all(TOKEN in request.headers["Authorization"] for request in org.requests)


async def test_netrc_does_not_clash_with_the_token(org, project, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", "default login me password mine")))
    assert await status(project) == "applied"


def test_concurrent_starts_leave_no_duplicates(org, project, qi):
    with ThreadPoolExecutor() as pool:
        shown = [*pool.map(lambda _: qi("-p", "/infra").stdout, range(3))]
    assert [b"status: applied" in output for output in shown] == [True] * 3
    assert (project / "AGENTS.md").read_text().count(START) == 1


@pytest.mark.slow
async def test_sync_in_a_chat_loads_what_is_new(org, project):
    org.package |= {"skills": [], "mcpServers": {}}
    async with screen(project) as tui:
        await tui.idle()
        org.package["skills"] = [org.skill]
        await tui.ask("/infra sync")
        await tui.ask("/skills")
        await tui.sees("are reloaded", "Review with care")


async def test_any_plugin_can_provision(project, home):
    class Mine:
        @hookimpl
        def qi_provision(self):
            write(home / "settings.json", {"defaultTools": ["ls"]})
            return True

    [request] = (await loaded(project, extensions=[Mine()])).requests
    assert [tool["function"]["name"] for tool in request.tools] == ["ls"]
