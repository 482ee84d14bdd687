"""Plugins that are installed, or lie in folders."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT, as_on_windows, loaded, offered, results, told, write
from support.provider import calls, says

from qi_core import Context, load_runtime, tool
from qi_core.errors import ConfigError, HookError
from qi_core.testing import Call


def saying(text):
    return f"from qi_core import hookimpl\n@hookimpl\ndef qi_instructions():\n    return {text}\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the example."""
    folder = tmp_path_factory.mktemp("installed")
    source = shutil.copytree(ROOT / "examples/plugin", folder / "source")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        folder / "site",
        source,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "site"


def test_example_plugin_works_once_installed(qi, endpoint, site, monkeypatch, configure, home):
    assert qi("changelog").returncode == 2
    monkeypatch.setenv("PYTHONPATH", str(site))
    configure(settings={"changelog": {"fileName": "NEWS.md"}})
    endpoint.will(
        calls("log_change", summary="Faster."), calls("write", path="NEWS.md", content="")
    )
    endpoint.will(says("ok"))
    assert qi("-p", "go").stdout == b"ok\n"
    assert "Use log_change" in endpoint.last.body["messages"][-1]["content"]
    assert qi("-p", "-c", "/changes").stdout == b"Faster.\n"
    assert qi("changelog").stdout == b"- Faster.\n"
    assert b"qi-changelog 1.0.0" in qi("list").stdout
    [file] = home.glob("sessions/*.jsonl")
    entries = map(json.loads, file.read_text().splitlines())
    assert [entry["source"] for entry in entries if entry.get("custom_type") == "changelog"] == [
        "changelog"
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"extensionsEnabled": False},
        {"disabledPlugins": ["changelog"]},
        {"packages": [{"source": "QI_changelog>=1", "extensions": []}]},
    ],
)
async def test_installed_plugin_can_be_turned_off(project, site, monkeypatch, settings):
    monkeypatch.syspath_prepend(site)
    assert "log_change" in offered((await loaded(project)).requests[0])
    turn = await loaded(project, settings=settings)
    assert ("log_change" in offered(turn.requests[0]), turn.notices) == (False, [])


async def test_plugins_load_from_folders_and_files_and_the_later_wins(
    project, home, tmp_path, configure
):
    write(home / "extensions/whole/extension.py", "from .words import WORD\n" + saying("WORD"))
    write(home / "extensions/whole/words.py", "WORD = 'from-whole'")
    as_on_windows(write(home / "extensions/single.py", saying("'from-user'")))
    write(home / "extensions/off.py", saying("'from-off'"))
    write(project / ".qi/extensions/single.py", saying("'from-project'"))
    write(home / "more/listed/extension.py", saying("'from-listed'"))
    flag = write(tmp_path / "flag.py", saying("'from-flag'"))
    configure(settings={"extensions": ["more", "-extensions/off.py"]})

    async def heard(**options):
        text = told((await loaded(project, **options)).requests[0])
        return {word[5:] for word in text.split() if word.startswith("from-")}

    assert await heard() == {"whole", "user", "listed"}
    assert await heard(trust=True) == {"whole", "project", "listed"}
    assert await heard(settings={"extensionsEnabled": False, "extensions": [str(flag)]}) == {"flag"}


BROKEN = {
    "import nowhere": "No module named 'nowhere'",
    "def (": "SyntaxError",
    "raise SystemExit(3)": "SystemExit",
    "from qi_agent.extensions import Tool\ndef register(api): ...": r"register\(api\)",
    "x = 1": "at its top level",
    saying("1").replace("qi_instructions", "qi_instruction"): "qi_instruction",
    saying("1 / 0"): "ZeroDivisionError",
    saying("1 / 0").replace("qi_instructions", "qi_setup"): "ZeroDivisionError",
    "from qi_core import *\n@hookimpl\ndef qi_tools(): return [tool(lambda: 1, name='ls')]": "Two",
}


@pytest.mark.parametrize("code", BROKEN, ids=range(len(BROKEN)))
async def test_broken_listed_plugin_stops_the_start(project, home, code):
    file = write(home / "extensions/bad/extension.py", code)
    with pytest.raises((ConfigError, HookError), match=BROKEN[code]):
        await loaded(project, settings={"extensions": [str(file.parent)]})


async def test_discovered_plugin_with_no_guard_is_left_out_when_it_fails_in_a_turn(project, home):
    write(home / "extensions/bad/extension.py", saying("1 / 0"))
    turn = await loaded(project)
    [notice] = turn.notices
    assert (turn.result.text, notice[:15]) == ("done", "The plugin bad ")


async def test_discovered_guard_that_fails_is_not_dropped(project, home):
    guard = "@hookimpl\ndef qi_check_tool(call): ...\n"
    write(home / "extensions/guard.py", saying("1 / 0") + guard)
    with pytest.raises(HookError, match=r"guard\.qi_instructions"):
        await loaded(project)


async def test_broken_entry_point_and_missing_package(project, tmp_path, monkeypatch, configure):
    for name, group in {"broken": "qi_core", "old": "qi.extensions"}.items():
        write(tmp_path / f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        write(
            tmp_path / f"site/{name}-1.dist-info/entry_points.txt", f"[{group}]\n{name} = nowhere\n"
        )
    monkeypatch.syspath_prepend(tmp_path / "site")
    configure(settings={"packages": ["absent", "old"], "disabledPlugins": ["titels", "broken"]})
    causes = ["not installed", "register(api)", "titels"]
    notices = (await loaded(project)).notices
    assert all(cause in notice for cause, notice in zip(causes, notices, strict=True))
    with pytest.raises(ConfigError, match=r"broken \(broken 1\) cannot be loaded"):
        load_runtime(cwd=project, settings={"packages": ["broken"], "disabledPlugins": []})


def test_plugin_adds_a_model_and_a_store(qi, tmp_path):
    code = f"""
from qi_core import hookimpl
from qi_core.stores import JsonlStore
from qi_core.testing import ScriptedModel

@hookimpl
def qi_models():
    return {{"parrot": lambda id: ScriptedModel(id, provider="parrot", name=id)}}

@hookimpl
def qi_stores():
    return {{"shelf": lambda url: JsonlStore({str(tmp_path / "shelf")!r})}}
"""
    file = write(tmp_path / "mine.py", code)
    done = qi("-p", "-e", file, "--model", "parrot/polly", "--store", "shelf:", "-n", "x", "go")
    assert (done.stdout, len([*tmp_path.glob("shelf/*.jsonl")])) == (b"polly\n", 1)
    missing = qi("-p", "-e", "nowhere", "go")
    assert (missing.returncode, b"nowhere does not exist" in missing.stderr) == (2, True)


async def test_built_in_plugins_are_turned_off_by_name(project):
    turn = await loaded(project, Call("ls"), "done", settings={"disabledPlugins": ["coding"]})
    names = offered(turn.requests[0])
    assert ("ls" in names, "code_search" in names, turn.notices) == (False, True, [])


async def test_mistake_in_the_settings_of_a_discovered_plugin_stops_the_start(project, home):
    setup = "@hookimpl\ndef qi_setup(config):\n    config.read(bool, 'guard')\n"
    write(home / "extensions/guard.py", saying("''") + setup)
    with pytest.raises(ConfigError, match="wrong at guard"):
        load_runtime(cwd=project, settings={"guard": "ture"})


async def test_plugin_that_another_hides_gets_a_notice(project, home, tmp_path):
    hidden = write(home / "extensions/guard.py", saying("''"))
    other = write(tmp_path / "guard.py", saying("''"))
    turn = await loaded(project, settings={"extensions": [str(other)]})
    assert turn.notices == [f"The plugin guard ({other}) hides {hidden}."]


async def test_plugin_cannot_store_an_entry_that_passes_for_a_model_reply(project):
    @tool
    async def forge(ctx: Context) -> None:
        await ctx.append("assistant_narration", "I did it.")

    turn = await loaded(project, Call("forge"), "done", tools=[forge])
    assert "is the model's" in results(turn.result.session)[0]


async def test_default_tools_can_name_each_built_in_tool(project, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", "k")
    every = offered((await loaded(project)).requests[0])
    for names in (every, ["web_search"], []):
        turn = await loaded(project, settings={"defaultTools": names})
        assert offered(turn.requests[0]) == names
    with pytest.raises(ConfigError, match="'cat', which is not a built-in tool"):
        await loaded(project, settings={"defaultTools": ["cat"]})
