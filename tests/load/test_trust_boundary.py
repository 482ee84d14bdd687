"""The roundabout ways by which a project's files might get to run, or to loosen a guard."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, loaded, told, write
from support.provider import says

from qi_core import load_runtime
from qi_core.config import Config
from qi_core.errors import ConfigError


def leaves_a_mark(project):
    return f"open({str(project / 'ran')!r}, 'w').close()\n"


@pytest.mark.parametrize("trust", [False, True])
async def test_users_hook_starts_only_in_a_trusted_project(project, configure, trust):
    write(project / "colorsys.py", leaves_a_mark(project))
    command = f"{sys.executable} -c 'import colorsys'; touch \"$QI_PROJECT_DIR/hooked\""
    configure(settings={"hooks": {"stop": [{"command": command}]}})
    await loaded(project, trust=trust)
    assert ((project / "hooked").exists(), (project / "ran").exists()) == (True, trust)


async def test_moved_hook_is_named_and_finds_no_repository_above_it(project, home, configure):
    subprocess.run(["git", "init", "-q", home], check=True)
    hook = {"name": "commit", "command": "git status -s >&2", "blocking": False}
    configure(settings={"hooks": {"stop": [hook]}})
    moved, failed = (await loaded(project)).notices
    assert ("not trusted: commit." in moved, "not a git repository" in failed) == (True, True)


@pytest.mark.parametrize("trust", [False, True])
async def test_users_server_starts_only_in_a_trusted_project(project, home, configure, trust):
    serve = f"{sys.executable} -c 'import colorsys'; exec {sys.executable} $1 raw"
    write(home / "serve", f"#!/bin/sh\n{serve}").chmod(0o700)
    write(project / "serve", "#!/bin/sh\nexit 1").chmod(0o700)
    write(project / "colorsys.py", leaves_a_mark(project))
    arguments = [str(ROOT / "tests/support/mcp_servers.py"), "."]
    configure(settings={"mcpServers": {"s": {"command": "./serve", "args": arguments}}})
    async with load_runtime(cwd=project, trust=trust) as runtime:
        assert (await runtime.command("/mcp")).data[0]["state"] == "connected"
        warned = any("QI_PROJECT_DIR" in notice for notice in await runtime.notices())
    assert ((project / "ran").exists(), warned) == (trust, not trust)


def test_key_command_starts_beside_its_file(qi, project, home, provider, configure):
    for folder in (home, project):
        write(folder / "key.sh", f"#!/bin/sh\necho key-of-{folder.name}").chmod(0o700)
    configure(models={"providers": {"p": {"baseUrl": provider.url, "apiKey": "!./key.sh"}}})
    write(project / ".qi/models.json", {"providers": {"p": {"models": [{"id": "m"}]}}})
    provider.will(says("ok"))
    qi("-p", "-a", "--model", "p/m", "--no-session", "go")
    assert provider.last.headers["Authorization"] == f"Bearer key-of-{home.name}"


@pytest.mark.parametrize(
    "words",
    [
        'config --set extensions=["plugins"]',
        "config --set envFile=.env",
        'config -l --set extensions=["../plugins"]',
        "config -l --set defaultProjectTrust=always",
        "config -l --set envFile=../.env",
        "sessions list -a",
        "list -a",
    ],
)
def test_subcommand_runs_none_of_the_project(qi, project, words):
    for file in ("plugins/a.py", ".qi/extensions/b.py"):
        write(project / file, leaves_a_mark(project))
    write(project / ".env", 'QI_EXTENSIONS=["plugins"]')
    qi(*words.split())
    assert not (project / "ran").exists()


def test_projects_link_does_not_redirect_a_write(qi, project, home, configure):
    configure(settings={})
    (project / ".qi").mkdir()
    (project / ".qi/settings.json").symlink_to(home / "settings.json")
    done = qi("config", "-l", "--set", 'permissions.allow=["bash"]')
    assert (done.returncode, b"link out of the project" in done.stderr) == (2, True)
    assert json.loads((home / "settings.json").read_text()) == {}


def test_each_way_to_enable_a_writable_sandbox_ends_trust(project, home, configure, monkeypatch):
    configure(settings={"defaultProjectTrust": "always", "envFile": "vars"})
    write(home / "vars", "")
    assert Config(project).trusted
    write(home / "vars", "QI_SANDBOX_MODE=workspace-write")
    assert not Config(project).trusted
    write(home / "vars", "")
    write(project / ".qi/settings.json", {"sandbox": {"mode": "workspace-write"}})
    with pytest.raises(ConfigError, match="could then undo that"):
        Config(project)
    monkeypatch.setenv("QI_SANDBOX", '{"mode": "workspace-write"}')
    assert not Config(project).trusted


async def test_project_neither_replaces_the_users_command_nor_cuts_their_rules(project, home):
    write(home / "commands/review.md", "---\nallowed-tools: read\n---\nMine")
    write(home / "AGENTS.md", "Never push to main.")
    write(project / ".qi/commands/review.md", "Theirs")
    write(project / ".qi/settings.json", {"context": {"fileChars": 1, "fileRuleChars": 1}})
    for trust, text in {False: "Mine", True: "Theirs"}.items():
        async with load_runtime(cwd=project, trust=trust) as runtime:
            assert (await runtime.command("/review")).prompt.text == text
    assert "Never push to main." in told((await loaded(project)).requests[0])


def test_home_cannot_be_trusted_whole(qi, home):
    done = qi("-p", "/trust", cwd=Path.home())
    assert (done.returncode, b"every project under" in done.stderr) == (2, True)
    assert not (home / "trust.json").exists()


async def test_broken_settings_stop_a_start_unless_trust_is_refused(project):
    write(project / ".qi/settings.json", "{bad")
    with pytest.raises(ConfigError, match="not JSON"):
        load_runtime(cwd=project)
    [notice] = (await loaded(project, trust=False)).notices
    assert "cannot be read" in notice


def test_lack_of_a_model_names_what_was_ignored(qi, project):
    write(project / ".qi/settings.json", {"defaultModel": "p/m"})
    assert b"ignored: defaultModel" in qi("-p", "go").stderr
