"""Rules allow, ask about or deny a call. What cannot be read for certain is never allowed."""

import random
import subprocess

import attrs
import pytest

from qi_core import Runtime, tool
from qi_core.errors import ConfigError
from qi_core.extensions import coding, permissions
from qi_core.testing import Call, ScriptedModel


@tool
async def bash(command: str, cwd: str = ".", stdin: str = "", env: dict | None = None):
    """Runs nothing."""


@tool
async def mail(to: list[str], subject: str = ""):
    """Sends nothing."""


@pytest.fixture
def verdict(project):
    async def verdict(rules, name, /, **arguments):
        plugins = [coding(tools=["read", "write", "ls"]), permissions(**rules)]
        model = ScriptedModel(Call(name, arguments), "done")
        runtime = Runtime(model=model, cwd=project, tools=[bash, mail], extensions=plugins)
        result = await runtime.run("go")
        if result.status == "paused":
            return "ask"
        return "deny" if model.requests[1].messages[-1]["content"].startswith("Denied") else "allow"

    return verdict


GIT = {"allow": ["bash(git status)", "bash(ls:*)", "bash(npm run test:*)", "bash(head -n *)"]}


@pytest.mark.parametrize(
    "command",
    [
        "git status",
        "  git  status -s\n",
        "'git' \"status\"",
        "git status && ls -l | head -n 3; ls",
        "ls 'a; rm b' \"c | d\" e\\;f",
        "ls 2>&1 >/dev/null",
        "ls *.py 看",
    ],
)
async def test_commands_that_a_prefix_allows(verdict, command):
    assert await verdict(GIT, "bash", command=command) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *(f"git status{joint}touch x" for joint in (";", " && ", "||", " | ", " & ", "\n", "|&")),
        "git status $(touch x)",
        'git status "$(touch x)"',
        "git status `touch x`",
        "git status <(touch x)",
        "git status > x",
        "git status >/dev/null.txt",
        "git status <<END\nls\nEND",
        "git status # '\ntouch x\n# '",
        "git status \\' ; touch x ; ls \\'",
        "git status $'\\''; touch x; ls ''",
        "git status 'open",
        "PATH=. git status",
        "./git status",
        "'git status'",
        "git statuses",
        "lsof",
        "git",
        "",
    ],
)
async def test_commands_that_a_prefix_does_not_allow(verdict, command):
    assert await verdict(GIT, "bash", command=command) == "ask"


@pytest.mark.slow
async def test_bash_itself_runs_nothing_else_in_a_command_that_is_allowed(verdict, project):
    rng, allowed = random.Random(0), 0
    marks = [*";&|'\"\\`#\n(){}$<> ", "&&", "||", "$(", "\\\n", " 2>&1", "\r"]
    for _ in range(1500):
        pieces = rng.choices([*marks, *[" echo ", " touch x "] * 6], k=rng.randint(2, 7))
        command = "echo " + "".join(pieces)
        if await verdict({"allow": ["bash(echo)"]}, "bash", command=command) == "allow":
            subprocess.run(["bash", "-c", command], cwd=project, capture_output=True, input=b"")
            assert not any(project.iterdir()), command
            allowed += 1
    assert allowed > 100


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rm x", "deny"),
        ("ls; /bin/rm x", "deny"),
        ("echo $(r'm' x)", "deny"),
        ("sudo -u me rm x", "deny"),
        ("find . -exec rm {} +", "deny"),
        ("bash -c 'rm x'", "deny"),
        ("git  push --force", "deny"),
        ("git rm x", "allow"),
        ("rmdir x", "allow"),
        ("git pull", "allow"),
    ],
)
async def test_a_denial_looks_into_every_part(verdict, command, expected):
    rules = {"deny": ["Bash(rm)", "f(git push)"]}
    assert await verdict(rules, "bash", command=command) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("src/a.py", "allow"),
        ("{project}/src/deep/a.py", "allow"),
        ("src/../a.py", "ask"),
        ("src/out/a.py", "ask"),
        ("../src/a.py", "ask"),
        ("src/.env", "deny"),
        ("src/settings", "deny"),
    ],
)
async def test_a_path_is_judged_by_where_it_leads(verdict, project, path, expected):
    (project / "src").mkdir()
    (project / "src" / "out").symlink_to(project)
    (project / "src" / "settings").symlink_to(project / ".env")
    rules = {"allow": ["write(src/**)"], "deny": ["*(.env)"]}
    path = path.format(project=project)
    assert await verdict(rules, "write", path=path, content="") == expected


@pytest.mark.parametrize("pattern", ["keys/**", "./keys", "{project}/keys/*", "~/project/keys/**"])
async def test_every_spelling_of_a_folder_matches_its_files(verdict, project, monkeypatch, pattern):
    monkeypatch.setenv("HOME", str(project.parent))
    rule = f"*({pattern.format(project=project)})"
    for rules, inside, beside in (
        ({"deny": [rule]}, "deny", "allow"),
        ({"allow": [rule]}, "allow", "ask"),
    ):
        assert await verdict(rules, "read", path="keys/a") == inside
        assert await verdict(rules, "ls", path="keys") == inside
        assert await verdict(rules, "read", path="a") == beside


async def test_a_denial_of_a_folder_above_the_workspace(verdict, project):
    assert await verdict({"deny": [f"read({project.parent}/**)"]}, "read", path="a") == "deny"


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        (["a@us.test", "b@us.test"], "allow"),
        (["a@us.test", "b@them.test"], "ask"),
        (["a@us.test", "boss@us.test"], "deny"),
        ([], "ask"),
    ],
)
async def test_a_rule_on_a_named_argument_matches_only_that_argument(verdict, to, expected):
    rules = {"allow": ["mail.to(*@us.test)"], "deny": ["mail.to(boss@*)"]}
    assert await verdict(rules, "mail", to=to, subject="a@us.test") == expected


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, "allow"),
        ({"default": "ask"}, "ask"),
        ({"default": "deny", "allow": ["read"]}, "deny"),
        ({"default": "deny", "allow": ["b*"]}, "allow"),
        ({"allow": ["bash(git)"], "deny": ["bash"]}, "deny"),
        ({"allow": ["bash(git)"], "ask": ["bash(git push)"]}, "ask"),
        ({"allow": ["bash(git)"], "ask": ["bash"]}, "allow"),
        ({"allow": ["bash"], "ask": ["*"]}, "ask"),
    ],
)
async def test_rules_apply_in_order_of_precedence(verdict, rules, expected):
    assert await verdict(rules, "bash", command="git push") == expected


async def test_a_rule_does_not_lift_a_tools_own_approval():
    plugins, model = [permissions(allow=["*"])], ScriptedModel(Call("bash", {"command": "ls"}))
    runtime = Runtime(model=model, tools=[attrs.evolve(bash, approval=True)], extensions=plugins)
    assert (await runtime.run("go")).status == "paused"


async def test_a_rule_that_resembles_no_tool_is_accepted():
    plugins = [permissions(deny=["deploy"])]
    runtime = Runtime(model=ScriptedModel("ok"), tools=[bash, mail], extensions=plugins)
    assert not (await runtime.run("go")).notices


@pytest.mark.parametrize(
    "rules",
    [{"deny": "bash"}, {"default": "no"}]
    + [{"deny": [rule]} for rule in ("", "bash(", "bash()", "rm -rf", "bash(a; b)", 3)],
)
def test_a_bad_rule_is_an_error(rules):
    with pytest.raises(ConfigError):
        permissions(**rules)


@pytest.mark.parametrize("more", [{"env": {"PATH": "."}}, {"stdin": "rm x"}, {"cwd": "vendor"}])
async def test_prefix_does_not_allow_a_command_that_other_arguments_shape(verdict, more):
    assert await verdict(GIT, "bash", command="git status", **more) == "ask"
    assert await verdict(GIT, "bash", command="git status", cwd=".", env={}) == "allow"


async def test_denial_sees_what_a_shell_is_fed(verdict):
    assert await verdict({"deny": ["bash(rm)"]}, "bash", command="sh", stdin="rm x") == "deny"
