"""`qi sessions`, `qi --store` and `qi --export`."""

import asyncio
import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support import after_facts, contents, talk
from support.provider import says

from qi_core import Sessions
from qi_core.stores import JsonlStore

pytestmark = pytest.mark.slow


@pytest.fixture
def add(home, project):
    """Store a session of one turn."""

    async def add(id, title, prompt):
        sessions = Sessions(JsonlStore(home / "sessions"), cwd=project)
        await talk(await sessions.new(id=id, title=title), prompt, "a")

    return lambda id, title="", prompt="q": asyncio.run(add(id, title, prompt))


def listed(qi, *flags):
    return [
        session["id"] for session in json.loads(qi("sessions", "--json", *flags).stdout)["sessions"]
    ]


def on_a_terminal(project, *arguments, program=("-m", "qi_cli")):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command, shown = [sys.executable, *program, *arguments], b""
    with subprocess.Popen(command, cwd=project, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with suppress(OSError):  # reading a closed terminal raises OSError
            while data := os.read(ours, 65536):
                shown += data
    os.close(ours)
    return shown.decode()


def test_table_lines_up_and_names_a_damaged_file(qi, add, home):
    add("one", "调试")
    add("two", prompt="Fix\nthe parser")
    (home / "sessions/notes.jsonl").write_text("not a session")
    done = qi("sessions")
    assert [
        line.split("Tokens")[0].rstrip()[:22] for line in done.stdout.decode().splitlines()
    ] == [
        "ID   Name            M",
        "two  Fix the parser  2",
        "one  调试            2  ",
    ]
    assert (done.returncode, b"notes.jsonl" in done.stderr) == (0, True)


def test_session_text_stays_text_on_a_terminal(add, project):
    add("one", "\x1b]0;forged\x07\x9b2J", "find \x1b[2J me\rforged")
    for words in ("list", "info", "info --json", "search find", "export --out -", "delete one"):
        shown = on_a_terminal(project, "sessions", *words.split())
        assert "one" in shown
        assert all(line.isprintable() for line in shown.split("\r\n")), words


def test_delete_restore_and_purge_with_its_question(qi, add):
    add("one")
    add("two")
    assert qi("sessions", "delete", "one", "two", "nope").returncode == 1
    qi("sessions", "restore", "two")
    for answer, left in ((b"", ["one"]), (b"n\n", ["one"]), (b"y\n", [])):
        assert qi("sessions", "purge", "--older-than", "0", input=answer).returncode == 0
        assert listed(qi, "--trash") == left
    assert listed(qi) == ["two"]


def test_move_to_sqlite_and_on_to_postgres_and_continue_there(qi, add, endpoint, dsn):
    add("one")
    assert qi("sessions", "copy", "--to", "sqlite:///a.db").returncode == 0
    assert qi("--store", "sqlite:///a.db", "sessions", "copy", "one", "--to", dsn).returncode == 0
    endpoint.will(says("b"))
    assert qi("-p", "--store", dsn, "-c", "more").stdout == b"b\n"
    *history, prompt = contents(endpoint.last.body["messages"])
    assert (history, after_facts(prompt)) == (["q", "a"], "more")
    [match] = json.loads(qi("sessions", "search", "MORE", "--store", dsn, "--json").stdout)[
        "matches"
    ]
    assert (match["session"]["id"], match["snippet"]) == ("one", "more")


def test_export_flag_takes_the_newest_session_and_the_format_from_the_name(qi, add, project):
    add("one", "First")
    add("two", "Second")
    qi("--export", "a.markdown")
    assert (project / "a.markdown").read_text().startswith("# Second")
    qi("--export", "a.html")
    qi("--export", "a.out", "--session", "on")
    assert "<title>Second</title>" in (project / "a.html").read_text()
    assert json.loads((project / "a.out").read_text().splitlines()[0])["title"] == "First"
    assert qi("--export", "a.html", "--session", "one").returncode == 2
    assert qi("--export", "a.html", "--session", "one", "--force").returncode == 0
    assert "<title>First</title>" in (project / "a.html").read_text()


def test_arguments_reach_the_command_as_the_shell_gave_them(qi):
    title = """it's "quoted" \\ '' "" --all"""
    assert json.loads(qi("sessions", "new", title, "--json").stdout)["title"] == title


def test_long_work_shows_a_bar_on_a_terminal(add, project):
    add("one")
    add("two")
    slow_disk = """
import asyncio, qi_cli
from qi_core.stores import JsonlStore
async def create(*args, create=JsonlStore.create, **options):
    await asyncio.sleep(0.6)
    await create(*args, **options)
JsonlStore.create = create
qi_cli.main()
"""
    shown = on_a_terminal(project, "sessions", "copy", "--to", "copy", program=["-c", slow_disk])
    assert "1/2" in shown
    assert shown.endswith("\rCopied 2 sessions.\r\n")


def test_store_in_the_settings_must_exist_to_be_read(qi, configure, project):
    configure(settings={"sessionDir": str(project / "new")})
    done = qi("sessions")
    assert (done.returncode, b"no store at" in done.stderr) == (2, True)
    assert qi("sessions", "--help").returncode == 0
    assert qi("sessions", "new").returncode == 0
    assert len(listed(qi)) == 1


def test_copy_from_a_mistyped_namespace_fails(qi, add):
    add("one")
    assert qi("sessions", "copy", "--to", "sqlite:///a.db?namespace=acme").returncode == 0
    done = qi("sessions", "copy", "--all", "--to", "b", "--store", "sqlite:///a.db?namespace=acne")
    assert (done.returncode, b"has no sessions" in done.stderr) == (1, True)


def test_help_needs_no_model(qi):
    assert qi("sessions", "--help").stdout.startswith(b"usage: qi sessions")


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ("sessions info", 1, "no sessions"),
        ("sessions info nope", 1, "Check the id"),
        ("sessions frob", 2, "choose from"),
        ("sessions import nope.json", 2, "Check the path"),
        ("sessions --store mysql://me:secret@db/x", 2, "No store takes mysql:"),
        ("sessions copy --all --to b --store sesions", 2, "no store at"),
        ("sessions copy --all --to b --store sqlite:///chast.db", 2, "no store at"),
        ("sessions copy --all --to b --store .", 1, "has no sessions"),
        ("sessions --store sesions", 2, "no store at"),
        ("sessions search word --store sesions", 2, "no store at"),
        ("sessions purge --yes --store sesions", 2, "no store at"),
        ("--export a.md --store sesions", 2, "no store at"),
        ("--export a.md", 1, "no sessions"),
        ("--export a.md --session postgresql://me:secret@db/x", 2, "Give it to --store"),
        ("--export a.md --session nope.jsonl", 1, "no file nope.jsonl"),
        ("-p --session=newid q", 1, "give --session-id"),
        ("-p --force q", 2, "goes with --export"),
        ("--export a.md prompt", 2, "takes no prompt"),
    ],
)
def test_mistake_gets_a_one_line_error(qi, project, arguments, code, says):
    done = qi(*arguments.split())
    [line] = done.stderr.decode().splitlines()
    assert (done.returncode, done.stdout) == (code, b"")
    assert (says in line, "secret" in line) == (True, False)
    assert list(project.iterdir()) == []
