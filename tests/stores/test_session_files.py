"""What can happen to a folder of session files."""

import asyncio
import json
import os
import shutil
import stat
import subprocess
import sys

import pytest
from support import contents, next_messages, said

from qi_core import Runtime, Sessions, tool
from qi_core.errors import Conflict, LimitExceeded, StoreError
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

TALK = ["q1", "a1", "q2", "a2"]


@pytest.fixture
async def file(folder):
    runtime = Runtime(model=ScriptedModel("a1", "a2"), store=JsonlStore(folder))
    session = await runtime.sessions.new(id="s", title="Title")
    await runtime.run("q1", session=session)
    await runtime.run("q2", session=session)
    return session.file


async def reopen(file):
    return await Sessions(JsonlStore(file.parent)).open("s")


@tool
def long():
    return "x" * 9000


async def test_line_separators_in_a_string_stay_in_one_record(file):
    text = "a\u2028b\u2029c\x85d"
    await next_messages(await reopen(file), text)
    assert len(file.read_text().splitlines()) == file.read_bytes().count(b"\n")
    assert said(await reopen(file))[-2] == text


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \r\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"agent_id":"qi"', b'"agent_id":"\xff\xfe"'),
        lambda data: data.replace(b'"agent_id":"qi"', b'"score":NaN,"half":"\\ud83d"'),
        lambda data: data.replace(b'"agent_id":"qi"', '"raw":"\u2028\x85"'.encode()),
    ],
    ids=["bom", "crlf", "blank-lines", "unterminated", "invalid-utf8", "python-json", "separators"],
)
async def test_file_as_others_save_it_opens_whole(file, save):
    file.write_bytes(save(file.read_bytes()))
    session = await reopen(file)
    assert (session.title, session.damage) == ("Title", ())
    assert contents(await next_messages(session)) == [*TALK, "go on"]
    await Sessions(JsonlStore(file.parent)).rename("s", "New")
    session = await reopen(file)
    assert (session.title, said(session), session.damage) == ("New", [*TALK, "go on", "fine"], ())


async def test_append_after_a_torn_last_line_starts_a_new_line(file):
    file.write_bytes(file.read_bytes() + b'{"type":"message","con')
    await next_messages(await reopen(file))
    assert b'\n{"type":"message","con\n{' in file.read_bytes()
    assert said(await reopen(file)) == [*TALK, "go on", "fine"]


@pytest.mark.parametrize("junk", [b'{"type":"mess\xff', b"[1]", b"\0" * 50, b"[" * 100_000])
async def test_damaged_line_in_the_middle_is_reported_and_kept(file, junk):
    lines = file.read_bytes().split(b"\n")
    assert b'"q2"' in lines[4]
    file.write_bytes(b"\n".join([*lines[:4], junk, *lines[5:]]))
    session, model = await reopen(file), ScriptedModel("fine")
    result = await Runtime(model=model).run("go on", session=session)
    assert contents(model.requests[0].messages) == ["q1", "a1", "a2", "go on"]
    assert result.notices[0].startswith(f"Line 5 of {file.name}")
    await Sessions(JsonlStore(file.parent)).rename("s", "Rewritten")
    assert file.read_bytes().split(b"\n")[4] == junk


async def test_damaged_lines_never_join_into_entries(file):
    with file.open("ab") as end:
        end.write(b'{"type":"a"},{"type":"b"}\n{"type":"c"\n"torn":true}\n')
    session = await reopen(file)
    assert session.entries[-1]["content"] == "a2"
    assert [text[:6] for text in session.damage] == ["Line 7", "Line 8", "Line 9"]


async def test_unknown_entries_unknown_keys_and_a_missing_cwd_are_kept(file):
    header, *entries = map(json.loads, file.read_bytes().splitlines())
    header |= {"cwd": "/no/such/folder", "colour": "red"}
    odd = {"type": "hologram", "id": "odd", "parentId": entries[-1]["id"], "depth": [3]}
    loop = {"type": "message", "id": "loop", "parentId": "loop", "role": "user", "content": [1]}
    file.write_text("".join(json.dumps(line) + "\n" for line in [header, *entries, odd, loop]))
    session = await reopen(file)
    assert contents(await next_messages(session)) == [*TALK, "[1]", "go on"]
    fork = await Sessions(JsonlStore(file.parent)).fork(session)
    for path in (file, fork.file):
        lines = [*map(json.loads, path.read_bytes().splitlines())]
        assert odd in lines
        assert (lines[0]["colour"], lines[0]["cwd"]) == ("red", "/no/such/folder")


async def test_one_bad_file_never_breaks_a_listing(file, folder):
    (folder / "notes.jsonl").write_text('{"hello": 1}\n')
    (folder / "20260101T000000_dir.jsonl").mkdir()
    (folder / "20260101T000000_junk.jsonl").write_bytes(b"\xff\0\n[1]\n")
    (folder / ".index" / "s.json").write_text("[")
    page = await Sessions(JsonlStore(folder)).list()
    assert {item.id: item.messages for item in page.items} == {"s": 4}
    for name in ("notes.jsonl", "_dir.jsonl", "_junk.jsonl"):
        assert sum(name in message for message in page.skipped) == 1


async def test_file_under_another_name_opens_and_is_appended_to(file, tmp_path):
    copy = shutil.copy(file, tmp_path / "sent to me.txt")
    sessions = Sessions(JsonlStore(file.parent))
    await next_messages(await sessions.open_file(copy))
    assert said(await sessions.open_file(copy)) == [*TALK, "go on", "fine"]
    assert said(await sessions.open("s")) == TALK


async def test_file_that_is_not_a_session_is_refused(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"id": "row1"}\n')
    with pytest.raises(StoreError, match="not a qi session"):
        await Sessions(JsonlStore(tmp_path)).open_file(tmp_path / "data.jsonl")


async def test_writer_that_takes_no_lease_stops_the_run_and_loses_nothing(file):
    def meddle(request):
        with open(file, "a") as opened:
            opened.write('{"type":"message","role":"user","content":"from qi"}\n')
        return "late"

    session = await reopen(file)
    with pytest.raises(Conflict):
        await Runtime(model=ScriptedModel(meddle)).run("q3", session=session)
    assert contents(await next_messages(session)) == [*TALK, "q3", "from qi", "go on"]


async def test_missing_blob_gives_the_capped_text_and_a_notice(folder):
    model = ScriptedModel(Call("long"), "a1", "a2")
    runtime = Runtime(model=model, tools=[long], store=JsonlStore(folder))
    id = (await runtime.run("q1")).session.id
    shutil.rmtree(folder / ".blobs")
    result = await runtime.run("q2", session=await runtime.sessions.open(id))
    assert model.requests[-1].messages[2]["content"] == "x" * 8000 + "…(truncated)"
    assert "is missing" in result.notices[0]


async def test_everything_is_private_and_qi_sees_only_sessions(folder):
    model = ScriptedModel(Call("long"), "done")
    session = (await Runtime(model=model, tools=[long], store=JsonlStore(folder)).run("q")).session
    await Sessions(JsonlStore(folder)).rename(session.id, "Rewritten")
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    assert [path for path in folder.iterdir() if path.is_file()] == [session.file]


async def test_file_is_synced_after_the_last_entry_of_a_turn(file, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd)) or fsync(fd))
    await next_messages(await reopen(file))
    assert (file.stat().st_ino, file.stat().st_size) in [(s.st_ino, s.st_size) for s in synced]


async def test_entry_past_the_line_limit_is_refused(file):
    session = await Sessions(JsonlStore(file.parent, max_line_bytes=1000)).open("s")
    with pytest.raises(LimitExceeded, match="max_line_bytes"):
        await next_messages(session, "x" * 1000)
    assert said(session) == said(await reopen(file)) == TALK


async def test_file_given_as_the_folder_is_a_store_error(file):
    with pytest.raises(StoreError, match="Check the session folder"):
        await Sessions(JsonlStore(file)).new()


async def test_full_disk_fails_the_turn_and_leaves_the_file_undamaged(file):
    program = """
import asyncio, resource, sys
from qi_core import Runtime, errors, stores, testing
async def main():
    runtime = Runtime(model=testing.ScriptedModel("x" * 5000), store=stores.JsonlStore(sys.argv[1]))
    session = await runtime.sessions.open("s")
    room = session.file.stat().st_size + 1000
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        await runtime.run("q3", session=session)
    except errors.StoreError as error:
        print(len(session.entries), error)
asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-B", "-c", program, file.parent], text=True)
    session = await reopen(file)
    assert (said(session), session.damage) == ([*TALK, "q3"], ())
    assert output.startswith(f"{len(session.entries)} Cannot use")
    assert "free space" in output


async def test_two_stores_lose_none_of_each_others_header_changes(file):
    one, other = JsonlStore(file.parent), JsonlStore(file.parent)
    for number in range(10, 40):
        for title in ("AA", "BB", "CC")[: number % 3]:  # of one length, so the size never changes
            await other.update("s", {"title": title})
        await other.update("s", {"title": str(number)})
        assert (await one.read("s", after=99)).header["title"] == str(number)
        assert (await one.update("s", {"tag": number}))["title"] == str(number)


async def test_read_that_races_a_rename_is_whole(file):
    async def rename():
        for number in range(100):
            await Sessions(JsonlStore(file.parent)).rename("s", "x" * (number % 2) * 200)

    renaming = asyncio.create_task(rename())
    while not renaming.done():
        session = await reopen(file)
        assert (said(session), session.damage) == (TALK, ())
    await renaming
