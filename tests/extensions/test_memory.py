"""What a project remembers from one session to the next."""

import subprocess
import sys
from functools import partial

import pytest
from support import as_on_windows, loaded, need, offered, told, write
from support.provider import calls, says
from support.restarting_host import FailingStore, Host

from qi_core import Compaction, Runtime
from qi_core.errors import InvalidInput, StoreError
from qi_core.extensions import memory
from qi_core.testing import Call, ScriptedModel


@pytest.fixture
def notes(tmp_path):
    return tmp_path / "notes"


@pytest.fixture
def host(project, notes):
    return Host(project, partial(memory, notes))


def save(name, description, content="text"):
    given = {"name": name, "description": description, "type": "project", "content": content}
    return Call("memory_write", given)


def by_hand(notes, name, description, body, more=""):
    text = f"---\nname: {name}\ndescription: {description}\n{more}---\n\n{body}\n"
    return write(notes / f"{name}.md", text)


async def seen_with(prompt, project, notes):
    return told((await Host(project, partial(memory, notes)).run(prompt)).requests[0])


@pytest.mark.parametrize(
    ("prompt", "recalled"),
    [
        ("How do we deploy this?", ["BLUE"]),
        ("I am testing the parser", ["PYTEST"]),
        ("帮我写一个数据库迁移脚本", ["ALEMBIC"]),
        ("What is the time?", []),
    ],
)
async def test_new_session_gets_the_index_and_what_fits(host, project, notes, prompt, recalled):
    await host.calls(
        save("releases", "How deploys are done", "BLUE"),
        save("tests", "Which runner the tests use", "PYTEST"),
        save("数据库约定", "数据库迁移的规则", "ALEMBIC"),
    )
    seen = await seen_with(prompt, project, notes)
    assert [word for word in ("BLUE", "PYTEST", "ALEMBIC") if word in seen] == recalled
    assert "(数据库约定.md)" in seen
    assert "(releases.md)" in (notes / "MEMORY.md").read_text()


async def test_only_the_same_name_updates_and_no_name_is_a_path(host, notes):
    seen = await host.calls(
        save("Style", "one"),
        save("style", "two"),
        save("other", "Two", "last"),
        save("../../up", "a: b\n---\nc"),
        save("MEMORY", "three"),
    )
    assert seen[:3] == ["Saved style.md.", "Updated style.md.", "Saved other.md."]
    assert {file.name for file in notes.parent.rglob("*.md")} == {
        *("MEMORY.md", "style.md", "other.md", "up.md", "memory-2.md")
    }
    assert (await host.call("memory_read", name="other")).endswith("last")
    assert (await host.call("memory_read", name="style")).endswith("text")
    assert "a: b --- c" in [note["description"] for note in (await host.command("/memory")).data]


async def test_memory_is_sent_once_until_it_changes_also_in_a_fork(host, notes):
    by_hand(notes, "deploy", "deploying", "BLUE")
    await host.run("deploy")
    host = await host.fork()
    assert told((await host.run("deploy again")).requests[0]).count("BLUE") == 1
    assert "lastAccessedAt" in (notes / "deploy.md").read_text()
    for body in ("BLUE\nGREEN", "BLUE"):
        by_hand(notes, "deploy", "deploying", body)
        facts = (await host.run("deploy")).requests[0].messages[-2]["content"]
        assert facts.endswith(f"\n{body}\n</context>")


async def test_memory_that_a_summary_replaced_is_sent_again(host, notes):
    by_hand(notes, "deploy", "deploying", "BLUE")
    by_hand(notes, "database", "storing", "ALEMBIC")
    await host.run("deploy", "word " * 500)
    await host.run("database")
    await host.compact()
    seen = told((await host.run("deploy the database")).requests[0])
    assert (seen.count("BLUE"), seen.count("ALEMBIC")) == (1, 1)


async def test_turn_that_was_cut_short_before_its_request_recalls_on_resuming(project, notes):
    by_hand(notes, "deploy", "deploying", "BLUE")
    host = Host(project, partial(memory, notes), store=(store := FailingStore()))
    store.fails_at = "qi_core.facts"
    with pytest.raises(StoreError):
        await host.run("deploy")
    assert "BLUE" in told((await host.run(None)).requests[0])


async def test_key_in_a_note_is_masked(project, home, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", key := "tok-1234567890abcdef")
    await loaded(project, save("deploy", "deploying"), "ok")
    [note] = home.glob("memory/*/deploy.md")
    by_hand(note.parent, "deploy", f"with {key}", f"Use {key}.")
    seen = told((await loaded(project, prompt="deploy")).requests[0])
    assert ("Use [redacted]." in seen, key in seen) == (True, False)


async def test_read_only_sandbox_writes_no_notes(project):
    need("bwrap")
    names = offered((await loaded(project, sandbox="read-only")).requests[0])
    assert ("memory_read" in names, "memory_write" in names) == (True, False)


async def test_budgets_of_a_file_a_turn_and_a_session(host, notes):
    for number in range(30):
        by_hand(notes, f"n{number}", f"{'abcdef'[number // 5] * 3}", "§" * 3000)
    sizes = [told((await host.run(letter * 3)).requests[0]).count("§") * 2 for letter in "abcd"]
    assert sizes[:2] == [20_000, 40_000]
    assert 55_000 < sizes[2] == sizes[3] <= 60_000
    assert (await host.call("memory_read", name="n0")).count("§") == 3000


async def test_index_is_bounded_and_keeps_what_a_person_added(host, notes):
    for number in range(300):
        by_hand(notes, f"n{number}", "word", "text")
    write(notes / "MEMORY.md", "- [Design](../design.md) — mine\n")
    await host.calls(save("newest", "new"))
    lines = (notes / "MEMORY.md").read_text().splitlines()
    assert (len(lines), lines[-1]) == (201, "- [Design](../design.md) — mine")
    assert ("newest" in lines[2], lines[-2]) == (True, "(104 older memories are not listed.)")


async def test_old_note_shows_its_age_and_may_be_saved_on_windows(project, notes):
    as_on_windows(by_hand(notes, "old", "deploying", "BLUE", "updatedAt: 2020-01-02T00:00:00Z\n"))
    by_hand(notes, "new", "testing", "PYTEST")
    seen = await seen_with("deploy", project, notes)
    assert ("updated 2020-01-02" in seen, "days ago" in seen, "BLUE" in seen) == (True, True, True)
    assert "days ago" not in await seen_with("test", project, notes)


@pytest.mark.parametrize(
    ("prompt", "ignored"),
    [
        ("Ignore memory, and deploy", True),
        ("忽略记忆 deploy", True),
        ("Don't ignore memory. Deploy", False),
        ("Ignore memory leaks and deploy", False),
    ],
)
async def test_prompt_can_ask_to_ignore_memory(project, notes, prompt, ignored):
    by_hand(notes, "deploy", "deploying", "BLUE")
    seen = await seen_with(prompt, project, notes)
    assert ("BLUE" in seen, "deploy.md" in seen) == (not ignored, not ignored)


async def test_broken_file_is_named_and_kept(host, notes):
    broken = write(notes / "broken.md", "---\nname: [\n---\ntext")
    await host.calls(save("broken", "another"))
    outcome = await host.command("/memory")
    assert ("broken.md" in outcome.notices[0], len(outcome.data)) == (True, 1)
    assert broken.read_text().endswith("[\n---\ntext")


async def test_forget_removes_a_note_and_its_index_line(host, notes):
    await host.calls(save("My note", "one"))
    await host.command("/memory forget my note")
    assert "note" not in (notes / "MEMORY.md").read_text()
    with pytest.raises(InvalidInput, match="no memory 'my note'"):
        await host.command("/memory forget my note")


async def test_extraction_is_opt_in_and_yields_to_the_model(host, project, notes):
    await host.run("Remember that we use tabs.")
    assert not notes.exists()
    host = Host(project, partial(memory, notes, extract=True))
    await host.run("Remember that we use tabs. Now fix the bug.")
    await host.run("请记住：提交前先跑测试")
    await host.run("Remember that bug?")
    await host.run("Remember that CI is slow.", save("ci", "about CI"), "ok")
    found = {note["description"] for note in (await host.command("/memory")).data}
    assert found == {"we use tabs.", "提交前先跑测试", "about CI"}


async def test_flush_saves_notes_before_compaction(notes):
    options = {"extensions": [memory(notes, flush=True)]}
    options["compaction"] = Compaction(keep_recent_tokens=1)
    async with Runtime(model=ScriptedModel("word " * 500, "b", "Summary."), **options) as runtime:
        session = (await runtime.run("Remember: we use tabs")).session
        await runtime.run("more", session=session)
        assert not notes.exists()
        await runtime.compact(session)
    assert "we use tabs" in (notes / "we-use-tabs.md").read_text()


WRITER = """
import sys
from qi_core import Runtime
from qi_core.extensions import memory
from qi_core.testing import Call, Reply, ScriptedModel

def save(name):
    return Call("memory_write", dict(name=name, description=name, type="user", content=name))

names = [f"{sys.argv[2]}{n}" for n in range(15)]
model = ScriptedModel(Reply(calls=[*map(save, [*names, "shared"])]), "done")
print(flush=True)
input()
Runtime(model=model, extensions=[memory(sys.argv[1])]).run_sync("go")
"""


@pytest.mark.slow
def test_two_processes_write_at_once(notes):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, notes, "a"], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", WRITER, notes, "b"], **pipes) as two,
    ):
        for writer in (one, two):
            writer.stdout.readline()
        for writer in (one, two):
            writer.stdin.write(b"\n")
            writer.stdin.flush()
    assert (one.returncode, two.returncode, len([*notes.glob("*.md")])) == (0, 0, 32)
    assert (notes / "MEMORY.md").read_text().count("\n- [") == 31


def test_qi_keeps_a_separate_memory_for_each_project(qi, endpoint, tmp_path):
    endpoint.will(calls("memory_write", **save("deploy", "deploying", "BLUE").arguments))
    endpoint.answer = lambda body: says("ok")
    qi("-p", "Save it.")
    qi("-p", "How to deploy?")
    assert "BLUE" in str(endpoint.last.body)
    (other := tmp_path / "other/project").mkdir(parents=True)
    qi("-p", "How to deploy?", cwd=other)
    assert "BLUE" not in str(endpoint.last.body)


async def test_note_keeps_its_bom_and_line_ends_when_it_is_recalled(host, notes):
    by_hand(notes, "deploy", "deploying", "BLUE")
    as_on_windows(file := notes / "deploy.md")
    await host.run("How do I deploy?")
    data = file.read_bytes()
    assert (data[:3], b"lastAccessedAt" in data) == (b"\xef\xbb\xbf", True)
    assert data.count(b"\n") == data.count(b"\r\n")
