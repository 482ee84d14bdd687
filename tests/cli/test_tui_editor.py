"""Writing a prompt: keys, completion, pastes, shell commands and the input history."""

import asyncio
import hashlib
import json
import os
import sys

import pytest
from support import contents, png, said, told, write
from support.terminal import screen

from qi_core.testing import ScriptedModel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        (["ctrl+j", "x", "shift+enter"], "one two\nx\n"),
        (["ctrl+b", "ctrl+b", "ctrl+f", "X"], "one twXo"),
        (["ctrl+w", "ctrl+a", "ctrl+y"], "twoone "),
        (["alt+b", "ctrl+k", "ctrl+u", "ctrl+y", "alt+y"], "two"),
        (["ctrl+a", "alt+d", "ctrl+d"], "two"),
        (["ctrl+u", "ctrl+underscore"], "one two"),
        (["backspace", "x", "backspace", "y"], "one twy"),
        (["ctrl+c"], ""),
    ],
)
async def test_editing_keys(project, keys, text):
    async with screen(project) as tui:
        await tui.press(*"one two", *keys)
        assert tui.draft == text


async def test_commands_complete(project, home):
    write(home / "skills/deploy/SKILL.md", "Ship it.")
    async with screen(project) as tui:
        await tui.type("/scop")
        await tui.sees("❯ /scoped-models")
        await tui.press("tab")
        assert tui.draft == "/scoped-models "
        await tui.press("ctrl+c", *"/depl")
        await tui.sees("Ship it.")
        await tui.press("enter")
        assert tui.draft == "/deploy "
        await tui.press("ctrl+c", *"/sessions sw", "tab")
        assert tui.draft == "/sessions switch "


async def test_paths_complete_loosely_and_follow_changes(project, home):
    for name in ("src/router.py", "docs/my notes.md", "build/router.js", "skip/router.c"):
        write(project / name, name)
    write(project / ".gitignore", "build/")
    async with screen(project, "ok", settings={"fileIndex": {"ignore": ["skip"]}}) as tui:
        await tui.type("see @srtr")
        await tui.sees("❯ src/router.py", no=["router.js", "router.c"])
        await tui.press("tab", *"@note", "tab")
        assert tui.draft == 'see @src/router.py @"docs/my notes.md" '
        write(project / "fresh.txt", "")
        await tui.type("@fres")
        async with asyncio.timeout(30):
            while "fresh.txt" not in tui.text:
                await tui.press("backspace", "s")
                await tui.pilot.pause(0.2)
        await tui.press("enter")
        await tui.ask("")
        assert 'name="docs/my notes.md"' in told(tui.model.requests[0])
        assert said(tui.session)[0].endswith("@fresh.txt ")
    assert "src/router.py" in next(home.glob("cache/*")).read_text()


async def test_megabyte_paste_is_sent_whole(project):
    text = "一行 text\r\n" * 80_000
    async with screen(project, "Got it.") as tui:
        await tui.type("Read: ")
        await tui.paste(text)
        await tui.sees("[paste 1: 640,000 characters]")
        await tui.ask("")
        await tui.sees("more characters", "Got it.")
        assert said(tui.session)[0] == "Read: " + text.replace("\r", "")


async def test_paste_past_the_limit_returns_to_the_editor(project):
    async with screen(project) as tui:
        await tui.paste("x" * 10_000_001)
        await tui.ask("")
        await tui.sees("limit", "[paste 2: 10,000,001 characters]")


@pytest.mark.parametrize("form", ["{}", "'{}' ", "file://{}"])
async def test_dragged_image_is_attached(project, tmp_path, form):
    (image := tmp_path / "my shot.png").write_bytes(png(4))
    path = str(image).replace(" ", "%20") if "file" in form else image
    async with screen(project, model=ScriptedModel("Red.", "ok", vision=True)) as tui:
        await tui.paste(form.format(path))
        await tui.ask("What is it?")
        await tui.sees("+ my shot.png")
        assert contents(tui.model.requests[0].messages)[-1][-1]["type"] == "image_url"
        await tui.paste(form.format(path))
        await tui.press("backspace", "left", "backspace")
        await tui.ask("Deleted")
        assert contents(tui.model.requests[1].messages)[-1] == "Deleted"


async def test_clipboard_image_is_attached(project, tmp_path, monkeypatch):
    (tmp_path / "clip").write_bytes(png(4))
    async with screen(project) as tui:
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        await tui.press("ctrl+v")
        await tui.sees("Install wl-paste or xclip")
        write(tmp_path / "xclip", f"#!/bin/sh\n/bin/cat {tmp_path}/clip").chmod(0o755)
        await tui.press("alt+v")
        await tui.sees("[image 1: clipboard.png]")


async def test_external_editor_edits_the_draft(project, tmp_path, monkeypatch):
    script = write(tmp_path / "edit.py", "import sys; open(sys.argv[1], 'a').write(' world\\n')")
    async with screen(project) as tui:
        monkeypatch.setenv("VISUAL", f"{sys.executable} {script}")
        await tui.press(*"hello", "ctrl+g")
        assert tui.draft == "hello world"
        monkeypatch.setenv("VISUAL", "no-such-editor")
        await tui.press("ctrl+g")
        await tui.sees("did not edit the prompt")
        assert tui.draft == "hello world"


async def test_shell_output_goes_with_the_next_prompt_once(project, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", key := "sk-0123456789abcdefghij")
    async with screen(project, "a", "b") as tui:
        await tui.ask("!echo $((6 * 7)) $ACME_API_KEY; exit 3")
        await tui.ask("!!echo $((7 * 8))")
        await tui.sees("42 [redacted]", "exit 3", "56")
        await tui.ask("one")
        await tui.ask("two")
        heard = told(tui.model.requests[1])
        assert (heard.count("42 [redacted]"), "7 * 8" in heard) == (1, False)
        assert key not in tui.session.file.read_text()


async def test_escape_ends_a_shell_command(project):
    async with screen(project) as tui:
        await tui.send("!echo $$ > pid; echo begun; sleep 600")
        await tui.sees("  begun")
        await tui.press("escape")
        await tui.sees("interrupted")
        await tui.idle()
        assert not os.path.exists(f"/proc/{int((project / 'pid').read_text())}")


async def test_history_is_recalled_and_searched_after_a_restart(project):
    async with screen(project, *"abc") as tui:
        for text in ("first thing", "second", "third"):
            await tui.ask(text)
    async with screen(project) as tui:
        await tui.press(*"draft", "up", "up")
        assert tui.draft == "second"
        await tui.press("down", "down")
        assert tui.draft == "draft"
        await tui.press("ctrl+r", *"thing", "enter")
        await tui.until(lambda: tui.draft == "first thing")


def kept(home):
    return [json.loads(line) for line in (home / "history/global.jsonl").read_text().splitlines()]


async def test_history_leaves_out_secrets(project, home, configure, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", key := "sk-0123456789abcdefghij")
    configure(settings={"history": {"excludePatterns": ["^mine"]}})
    write(project / ".qi/settings.json", {"history": {"excludePatterns": ["^theirs", "(a|aa)+$"]}})
    private = [" spaced", "MY_SECRET_KEY=abc", f"use {key}", "mine", "theirs", "a" * 60 + "b"]
    async with screen(project, *"x" * 9) as tui:
        for text in ("ok", "ok", *private, "/history off", "/reload", "unseen"):
            await tui.ask(text)
    assert [entry["text"] for entry in kept(home)] == ["ok", "/history off"]


@pytest.mark.parametrize(("scope", "recalled"), [("project", ""), ("global", "elsewhere")])
async def test_history_scopes(project, tmp_path, scope, recalled):
    (other := tmp_path / "other").mkdir()
    async with screen(other, "a") as tui:
        await tui.ask("elsewhere")
    async with screen(project, settings={"history": {"scope": scope}}) as tui:
        await tui.press("up")
        assert tui.draft == recalled


async def test_history_has_limits_and_can_be_off(project, home):
    async with screen(
        project, *"abcd", settings={"history": {"maxLines": 2, "maxLineBytes": 5}}
    ) as tui:
        for text in ("one", "two", "three", "ééé"):
            await tui.ask(text)
    async with screen(project, "a", settings={"history": {"enabled": False}}) as tui:
        await tui.ask("/reload")
        await tui.ask("four")
        assert tui.app.chat.recall() == []
    assert [entry["text"] for entry in kept(home)] == ["two", "three"]


async def test_history_redacted_listed_and_cleared(project, home):
    text = "password=" + "long " * 20 + "end"
    settings = {"history": {"redact": True, "excludeDefaults": False}}
    async with screen(project, "a", settings=settings) as tui:
        await tui.ask(text)
        [record] = kept(home)
        assert record["sha256"] == hashlib.sha256(text.encode()).hexdigest()
        assert "end" not in str(record)
        await tui.ask("/new")
        await tui.ask("/history")
        await tui.sees(text[:39], no="end")
        await tui.ask("/history clear both")
        assert not [*home.glob("history/*.jsonl")]


async def test_history_that_cannot_be_saved_is_one_warning(project, home):
    write(home / "history", "a file in the way")
    async with screen(project, "First.", "Second.") as tui:
        await tui.ask("one")
        await tui.ask("two")
        await tui.sees("Second.")
        assert tui.text.count("cannot be saved") == 1


async def test_undo_of_a_paste_that_scrolls(project):
    async with screen(project) as tui:
        await tui.paste("line\n" * 14)
        await tui.pilot.pause()
        await tui.press("ctrl+underscore", "x")
        assert tui.draft == "x"
