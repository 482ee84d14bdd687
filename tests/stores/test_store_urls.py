"""Naming a store by a folder or a URL."""

import traceback

import pytest
from support import ids

from qi_core import Sessions, hookimpl, load_runtime
from qi_core.errors import ConfigError, HookError, InvalidInput
from qi_core.stores import JsonlStore, MemoryStore, PostgresStore, SqliteStore, open_store


class Scheme:
    def __init__(self, make):
        self.make = make

    @hookimpl
    def qi_stores(self):
        return {"mine": self.make}


def test_folders_and_sqlite_urls_give_their_store_and_create_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for url, expected in {
        "a/b": JsonlStore(tmp_path / "a/b"),
        "~/s": JsonlStore(tmp_path / "home/s"),
        "./a:b": JsonlStore(tmp_path / "a:b"),
        "sqlite:///a%20b.db": SqliteStore(tmp_path / "a b.db"),
        "sqlite:///~/a.db": SqliteStore(tmp_path / "home/a.db"),
        f"sqlite:///{tmp_path}/x/a.db?namespace=n": SqliteStore(tmp_path / "x/a.db", namespace="n"),
    }.items():
        assert repr(open_store(url, relative_to=tmp_path)) == repr(expected)
    assert list(tmp_path.iterdir()) == []


async def test_postgres_url_keeps_libpqs_options_beside_ours(dsn):
    async with open_store(f"{dsn}&namespace=a%20b&pool_size=2") as store:
        await Sessions(store).new(id="s")
    async with PostgresStore(dsn, namespace="a b") as same, open_store(dsn) as default:
        assert [await ids(Sessions(opened).list()) for opened in (same, default)] == [["s"], []]


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("", "neither a folder nor a URL"),
        ("host=db password=secret", "neither a folder nor a URL"),
        ("postgresql//me:secret@db/x", "neither a folder nor a URL"),
        ("sqlite///a", "neither a folder nor a URL"),
        ("$DATABASE_URL", "not expanded"),
        ("sessions?namespace=secret", "neither a folder nor a URL"),
        ("a.db", "write sqlite:///a.db"),
        (" postgresql://me:secret@db/x?namspace=a", "reads namespace"),
        ("mysql://me:secret@db/x", "No store takes mysql:"),
        ("sqlite://a.db", "Write a SQLite URL"),
        ("sqlite:///a.db?namspace=secret", "one option"),
        ("sqlite:///var/lib/missing/a.db", "four slashes"),
        ("postgresql://me:secret@db/x?namespace=a&namespace=b", "twice"),
        ("postgresql://me:secret@db/x?timeout=soon", "as a number"),
        ("postgresql://me:secret@db/x?lease_seconds=0", "positive"),
    ],
)
def test_bad_url_is_explained_and_not_shown(url, says, tmp_path):
    with pytest.raises(ConfigError, match=says) as raised:
        open_store(url, relative_to=tmp_path)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("kind", [JsonlStore, SqliteStore])
def test_url_in_place_of_a_path_points_to_open_store(kind):
    with pytest.raises(ConfigError, match="open_store"):
        kind("sqlite:///a.db")


async def test_plugin_adds_a_scheme(configure):
    stores = {"mine://x": MemoryStore()}
    assert open_store("mine://x", extensions=[Scheme(stores.get)]) is stores["mine://x"]
    configure(settings={"sessionStore": "mine://x"})
    async with load_runtime(extensions=[Scheme(stores.get)]) as runtime:
        await runtime.sessions.new(id="s")
    assert await ids(Sessions(stores["mine://x"]).list()) == ["s"]
    for broken in (stores.get, stores.pop):
        with pytest.raises(HookError, match="plugin for mine:") as raised:
            open_store("mine://me:secret@y", extensions=[Scheme(broken)])
        assert "secret" not in str(raised.value)


def test_installed_plugin_adds_a_scheme_to_the_command(qi, project, monkeypatch):
    (project / "mine-1.dist-info").mkdir()
    (project / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (project / "mine-1.dist-info/entry_points.txt").write_text("[qi_core]\nmine = mine\n")
    (project / "mine.py").write_text("""
from qi_core import hookimpl, stores
@hookimpl
def qi_stores():
    return {"mine": lambda url: stores.JsonlStore(url.removeprefix("mine:"))}
""")
    monkeypatch.setenv("PYTHONPATH", str(project))
    assert qi("sessions", "new", "--store", "mine:kept").returncode == 0
    assert len(list(project.glob("kept/*.jsonl"))) == 1


async def test_setting_is_relative_to_its_file_and_an_argument_wins(configure, home, folder):
    configure(settings={"sessionStore": "sqlite:///qi.db", "sessionDir": "unused"})
    for id, store in (("a", None), ("b", folder)):
        async with load_runtime(store=store) as runtime:
            await runtime.sessions.new(id=id)
    assert await ids(Sessions(SqliteStore(home / "qi.db")).list()) == ["a"]
    assert await ids(Sessions(JsonlStore(folder)).list()) == ["b"]


@pytest.mark.parametrize("method", ["open", "resolve", "open_file", "import_file"])
@pytest.mark.parametrize("address", ["postgresql://me:hunter2@db/x", "host=db password=hunter2"])
async def test_address_given_for_a_session_is_not_shown(method, address):
    with pytest.raises(InvalidInput, match="store's address") as caught:
        await getattr(Sessions(MemoryStore()), method)(address)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
