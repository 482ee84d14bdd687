"""`write` does not replace content that has changed since the model saw it."""

import pytest
from support import results, write
from support.restarting_host import Host

from qi_core import Runtime
from qi_core.extensions import coding, mentions
from qi_core.testing import Call, Reply, ScriptedModel

SAVED = "one\ntwo\nthe user's\n"
READ = Call("read", {"path": "f"})
WRITE = Call("write", {"path": "f", "content": "the model's\n"})
EDIT = Call("edit", {"path": "f", "old_text": "one", "new_text": "1"})


def part(first, last):
    return Call("read", {"path": "f", "start_line": first, "end_line": last})


@pytest.fixture
def file(project):
    return write(project / "f", "one\ntwo\n")


@pytest.fixture
def host(project):
    return Host(project, coding, mentions)


async def test_stale_write_is_refused_after_a_restart_and_a_fork_until_a_read(project, store, file):
    host = Host(project, coding, store=store)
    await host.calls(READ)
    file.write_text(SAVED)
    host = await host.fork()
    for refusal in await host.calls(WRITE, WRITE):
        assert "Read all of it again" in refusal
    assert file.read_text() == SAVED
    await host.calls(READ, WRITE)
    assert file.read_text() == "the model's\n"


@pytest.mark.parametrize("first", [READ, part(1, 1), WRITE, EDIT])
@pytest.mark.parametrize("spelt", ["f", "./f", "link"])
async def test_any_tool_counts_as_seeing_and_any_name_as_the_file(host, file, first, spelt):
    file.with_name("link").symlink_to("f")
    await host.calls(first)
    file.write_text(SAVED)
    assert "has changed" in await host.call("write", path=spelt, content="x")
    assert file.read_text() == SAVED


@pytest.mark.parametrize(
    ("between", "is_written"),
    [
        ([EDIT], False),
        ([part(1, 2)], False),
        ([part(1, 1), part(3, 3)], False),
        ([part(3, 3), part(1, 2)], True),
        ([EDIT, READ], True),
    ],
)
async def test_only_reading_the_whole_file_allows_the_write(host, file, between, is_written):
    await host.calls(READ)
    file.write_text(SAVED)
    await host.calls(*between, WRITE)
    assert ("the user's" not in file.read_text()) == is_written


async def test_read_in_the_same_reply_as_the_write_is_too_late(host, file):
    await host.calls(READ)
    file.write_text(SAVED)
    await host.run("go", Reply(calls=[READ, WRITE]), "done")
    assert file.read_text() == SAVED


async def test_own_changes_follow_each_other_with_no_read(host, file):
    again = Call("write", {"path": "f", "content": "one\n"})
    turn = await host.run("go", Reply(calls=[EDIT, WRITE, again, EDIT]), WRITE, "done")
    outcomes = [text.split()[0] for text in results(turn.result.session)]
    assert outcomes == ["Edited", "Wrote", "Wrote", "Edited", "Wrote"]


async def test_change_by_a_command_has_to_be_read_too(host, file):
    *_, refusal = await host.calls(READ, Call("bash", {"command": "echo more >> f"}), WRITE)
    assert ("has changed" in refusal, file.read_text()) == (True, "one\ntwo\nmore\n")


async def test_file_that_is_gone_or_only_touched_is_written(host, file):
    await host.calls(READ)
    file.write_text(file.read_text())
    assert (await host.calls(WRITE))[0].startswith("Wrote")
    file.unlink()
    assert (await host.calls(WRITE))[0].startswith("Wrote")


async def test_read_on_another_branch_does_not_count(project, file):
    model = ScriptedModel(READ, "seen", READ, "seen again", WRITE, "done")
    async with Runtime(model=model, cwd=project, extensions=[coding()]) as runtime:
        session = (await runtime.run("read")).session
        fork_point = session.current
        file.write_text(SAVED)
        await runtime.run("read again", session=session)
        session.move_to(fork_point)
        await runtime.run("write", session=session)
    assert file.read_text() == SAVED


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("calls", [[WRITE], [EDIT, WRITE]])
async def test_file_that_the_prompt_attached_counts_as_seen(host, file, is_saved, calls):
    await host.run("Look at @./f")
    if is_saved:
        file.write_text(SAVED)
    await host.calls(*calls)
    assert ("the user's" in file.read_text(), "model's" in file.read_text()) == (
        is_saved,
        not is_saved,
    )
