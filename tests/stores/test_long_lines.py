"""A line past the limit costs no more memory than the limit, and is kept."""

import random
import tracemalloc
from contextlib import contextmanager

import pytest
from support import ids, said, talk

from qi_core import Sessions
from qi_core.stores import JsonlStore

LIMIT = 10_000
HUGE = 20_000_000


def sessions_in(folder):
    return Sessions(JsonlStore(folder, max_line_bytes=LIMIT))


@pytest.fixture
async def file(folder):
    return (await talk(await sessions_in(folder).new(id="s"), "q1", "a1")).file


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < HUGE / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", [b"\n", b""])
async def test_huge_line_in_a_session_is_reported_and_kept(folder, file, ending):
    line = b"x" * HUGE
    file.write_bytes(file.read_bytes() + line + ending)
    with little_memory():
        sessions = sessions_in(folder)
        assert await ids(sessions.list()) == ["s"]
        await talk(await sessions.open("s"), "q2", "a2")
        await sessions.rename("s", "Renamed")
        session = await sessions_in(folder).open("s")
    assert (session.title, said(session)) == ("Renamed", ["q1", "a1", "q2", "a2"])
    assert ["longer than the limit" in message for message in session.damage] == [True]
    assert line in file.read_bytes().split(b"\n")


@pytest.mark.parametrize("name", ["dump.jsonl", "20260101T000000_dump.jsonl", ".index/s.json"])
async def test_huge_line_in_another_file_does_not_break_a_listing(folder, file, name):
    (folder / name).write_bytes(b"x" * HUGE)
    with little_memory():
        assert await ids(sessions_in(folder).list()) == ["s"]


async def test_very_many_damaged_lines_are_counted(folder, file):
    file.write_bytes(file.read_bytes() + b"x\n" * 5000)
    damage = (await sessions_in(folder).open("s")).damage
    assert (len(damage), damage[-1].startswith("4,000 more lines")) == (1001, True)


async def test_lines_of_any_length_are_read_or_skipped_and_all_kept(folder, file):
    chance = random.Random(0)
    lengths = [chance.choice([20, LIMIT, LIMIT + 1, LIMIT + 2, 65_536, 99_000]) for _ in range(200)]
    lines = b"".join(b'{"type":"later"}'.ljust(length - 1) + b"\n" for length in lengths)
    before = len((await sessions_in(folder).open("s")).entries)
    file.write_bytes(file.read_bytes() + lines)
    await sessions_in(folder).rename("s", "Renamed")
    session = await sessions_in(folder).open("s")
    short = sum(length <= LIMIT for length in lengths)
    assert (len(session.entries) - before, len(session.damage)) == (short, 200 - short)
    assert file.read_bytes().endswith(lines)
