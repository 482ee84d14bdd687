"""Slash commands as a front end runs them: a plugin's own, and /sessions."""

import shlex

import pytest
from support import everything, full_session, ids, said, talk

from qi_core import Runtime, Sessions, hookimpl
from qi_core.commands import Command, Outcome
from qi_core.errors import ConfigError, HookError, InvalidInput, SessionExists, SessionNotFound
from qi_core.extensions import session_commands
from qi_core.stores import JsonlStore, MemoryStore, SqliteStore
from qi_core.testing import ScriptedModel


class Greet:
    def __init__(self, function):
        self.function = function

    @hookimpl
    def qi_commands(self):
        return [Command(name="greet", description="Say hello", function=self.function)]


def running(*plugins, **options):
    return Runtime(model=ScriptedModel(), extensions=plugins, **options)


@pytest.fixture
async def runtime(folder, project):
    """A runtime with the sessions `one` and `two` in its project, and `far` in another."""
    runtime = running(session_commands(), store=JsonlStore(folder), cwd=project)
    await talk(await runtime.sessions.new(id="far", cwd=folder), "OAuth, far away", "a")
    await talk(await runtime.sessions.new(id="one", title="First"), "Debug OAuth", "a")
    await talk(await runtime.sessions.new(id="two"), "Refactor", "a")
    return runtime


def column(outcome, name):
    return [row[outcome.table.columns.index(name)] for row in outcome.table.rows]


async def test_plugin_provides_a_command():
    runtime = running(Greet(lambda call: Outcome(text=f"{call.context} {call.arguments}")))
    assert [(command.name, command.description) for command in await runtime.commands()] == [
        ("greet", "Say hello")
    ]
    assert (await runtime.command(" /greet  it's me ", context="hello")).text == "hello it's me"
    with pytest.raises(InvalidInput, match="The commands are: /greet"):
        await runtime.command("/nope")


async def test_mistakes_of_a_plugin_name_the_command():
    for function in (lambda _: 1 / 0, lambda _: "text"):
        with pytest.raises(HookError, match="/greet"):
            await running(Greet(function)).command("/greet")
    with pytest.raises(ConfigError, match="Two plugins provide /greet"):
        await running(Greet(print), Greet(print)).commands()


async def test_list_marks_the_current_session_and_offers_the_others(runtime):
    listed = await runtime.command("/sessions", session=await runtime.sessions.open("one"))
    assert [row[:4] for row in listed.table.rows] == [
        ["", "two", "Refactor", "2"],
        ["*", "one", "First", "2"],
    ]
    switched = await runtime.command(listed.choices[0].command)
    assert said(switched.session) == ["Refactor", "a"]

    page = await runtime.command("/sessions list --all --limit 2")
    rest = await runtime.command(f"/sessions list --all {page.text.split()[-1]}")
    assert column(page, "ID") + column(rest, "ID") == ["two", "one", "far"]


async def test_new_rename_and_info(runtime, project):
    session = (await runtime.command('/sessions new "OAuth 调试"')).session
    assert (session.title, session.cwd, session.stored) == ("OAuth 调试", str(project), True)
    await runtime.command(f"/sessions rename {session.id[:6]} A new name", session=session)
    assert session.title == "A new name"
    assert (await runtime.command("/sessions info", session=session)).data["id"] == session.id
    assert ["Messages", "2"] in (await runtime.command("/sessions info on")).table.rows


async def test_delete_goes_to_the_trash_unless_forced_and_leaves_a_deleted_session(runtime):
    current = await runtime.sessions.open("one")
    outcome = await runtime.command("/sessions delete one nope far", session=current)
    assert (outcome.failed, outcome.data["failed"]) == (True, ["nope"])
    assert not outcome.session.stored
    trash = await runtime.command("/sessions list --trash")
    await runtime.command(trash.choices[0].command)
    await runtime.command("/sessions delete two --force")
    assert await ids(runtime.sessions.list()) == ["one"]
    assert await ids(runtime.sessions.list(trashed=True)) == ["far"]


async def test_purge_asks_first_and_then_deletes_only_what_it_showed(runtime):
    await runtime.command("/sessions delete one far")
    assert (await runtime.command("/sessions purge")).confirm is None
    preview = await runtime.command("/sessions purge --older-than 0")
    assert column(preview, "ID") == ["one"]
    await runtime.command("/sessions delete two")
    await runtime.command("/sessions purge --older-than 0 --yes --dry-run")
    await runtime.command(preview.confirm.command)
    assert await ids(runtime.sessions.list(trashed=True)) == ["two", "far"]


async def test_search_this_project_or_all(runtime):
    assert column(await runtime.command("/sessions search oauth"), "Text") == ["Debug OAuth"]
    assert column(await runtime.command("/sessions search oauth --all"), "ID") == ["one", "far"]
    assert "--all" in (await runtime.command("/sessions search far away")).text


async def test_export_and_import(runtime, project):
    await runtime.command("/sessions export one")
    assert (project / "exports/one.md").read_text().startswith("# First\n")
    assert (project / "exports/one.md").stat().st_mode & 0o077 == 0
    assert "<html" in (await runtime.command("/sessions export --format html --out -")).text

    await runtime.command("/sessions export far --out far.JSON")
    await runtime.command("/sessions import far.JSON --id near --here")
    assert said(await runtime.sessions.latest(cwd=project)) == ["OAuth, far away", "a"]

    own = (await runtime.sessions.open("one")).file
    with pytest.raises(InvalidInput, match="own file"):
        await runtime.command(f"/sessions export one --out {shlex.quote(str(own))}")


async def test_export_replaces_only_its_own_files_unless_forced(runtime, project):
    (project / "README.md").write_text("mine")
    with pytest.raises(InvalidInput, match="add --force"):
        await runtime.command("/sessions export one --out README.md")
    assert (project / "README.md").read_text() == "mine"
    for line in ("export one", "export one", "export one --out README.md --force"):
        await runtime.command(f"/sessions {line}")
    assert (project / "README.md").read_text() == (project / "exports/one.md").read_text()


async def test_import_says_how_to_get_past_a_taken_id_and_where_the_session_went(runtime):
    await runtime.command("/sessions export far --out far.json")
    with pytest.raises(SessionExists, match="another id with --id"):
        await runtime.command("/sessions import far.json")
    assert "--all" in (await runtime.command("/sessions import far.json --id a")).text
    assert "--all" not in (await runtime.command("/sessions import far.json --id b --here")).text


async def test_purge_names_an_id_that_it_did_not_find(runtime):
    await runtime.command("/sessions delete one two")
    outcome = await runtime.command("/sessions purge on two --older-than 0 --yes")
    assert (outcome.failed, [notice.split()[0] for notice in outcome.notices]) == (True, ["on"])
    assert await ids(runtime.sessions.list(trashed=True)) == ["one"]


@pytest.mark.parametrize(
    ("typed", "title"),
    [
        ("it's Bob's", "it's Bob's"),
        (r"C:\temp \d+", r"C:\temp \d+"),
        ("'two  spaces'", "two  spaces"),
        ('"a ""quoted"" word"', 'a "quoted" word'),
        ('"never closed', '"never closed'),
        ("\u3000调试\u3000登录", "调试 登录"),
    ],
)
async def test_arguments_are_taken_as_people_type_them(runtime, typed, title):
    assert (await runtime.command(f"/sessions rename one {typed}")).data["title"] == title


async def test_command_stays_in_the_store_of_the_users_session(runtime, project):
    tenant = Sessions(MemoryStore(), cwd=project)
    session = await tenant.new(id="theirs")
    assert column(await runtime.command("/sessions --all", session=session), "ID") == ["theirs"]
    with pytest.raises(SessionNotFound):
        await runtime.command("/sessions delete one", session=session)
    assert (await runtime.command("/sessions new", session=session)).session.store is session.store


async def test_file_that_is_open_is_not_taken_for_the_session_with_its_id(runtime, project):
    await runtime.command("/sessions export one --out backup.jsonl")
    backup = await runtime.sessions.open_file(project / "backup.jsonl")
    await runtime.command("/sessions delete one --force", session=backup)
    assert (await ids(runtime.sessions.list()), backup.file.exists()) == (["two", "far"], True)


async def test_copy_of_a_whole_store(runtime, folder, project):
    await full_session(JsonlStore(folder))
    await runtime.sessions.trash("two")
    steps, line = [], "/sessions copy --all --to sqlite:///a.db"
    outcome = await runtime.command(line, progress=lambda *step: steps.append(step))
    assert (outcome.text, steps[-1]) == ("Copied 4 sessions.", (4, 4))
    async with SqliteStore(project / "a.db") as copy:
        assert await ids(Sessions(copy).list()) == await ids(runtime.sessions.list())
        assert await ids(Sessions(copy).list(trashed=True)) == ["two"]
        assert await everything(copy, "full") == await everything(JsonlStore(folder), "full")


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ("frob", InvalidInput, "choose from"),
        ("rename one", InvalidInput, "required: NAME"),
        ("delete on --force", InvalidInput, r"start of one \('First'\).*whole id"),
        ("purge --older-than 30", InvalidInput, "such as 30d"),
        ("switch nope", SessionNotFound, "Check the id"),
        ("copy postgresql://me:secret@db/x", InvalidInput, "not a store's address"),
        ("list postgresql://me:secret@db/x", InvalidInput, "Unrecognized"),
    ],
)
async def test_bad_sessions_arguments_are_refused_without_quoting_a_password(
    runtime, arguments, error, says
):
    with pytest.raises(error, match=says) as raised:
        await runtime.command(f"/sessions {arguments}")
    assert "secret" not in str(raised.value)
