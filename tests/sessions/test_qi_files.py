"""Files move both ways between qi-coding-agent and qi_core."""

import json
import shutil
from datetime import datetime

import attrs
import pytest
from support import DATA, contents, next_messages

from qi_core import Runtime, Sessions, ToolResult, tool
from qi_core.stores import JsonlStore
from qi_core.testing import Call, Reply, ScriptedModel

SAMPLES = sorted((DATA / "qi-sessions").glob("*.jsonl"))
VERSION_1 = SAMPLES[0]
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem[-12:])


@pytest.fixture
def sessions(folder):
    shutil.copytree(DATA / "qi-sessions", folder)
    return Sessions(JsonlStore(folder))


def expected_of(sample):
    return json.loads(sample.with_suffix(".expected.json").read_bytes())


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@each_sample
async def test_reading_a_qi_file_agrees_with_qi(sessions, sample):
    expected = expected_of(sample)
    session = await sessions.open(expected["id"])
    # qi makes up ids for version 1, which the samples give as positions.
    ids = {e.id: e.id if "id" in e else f"@{n}" for n, e in enumerate(session.entries, 1)}
    assert (session.title, session.label) == (expected["title"], expected["display_label"])
    assert session.cwd == expected["cwd"]
    assert len(session.entries) + 1 == expected["entry_count"]
    assert ids[session.leaf] == expected["leaf"]
    assert [ids[entry.id] for entry in session.branch()] == expected["branch_ids"]
    assert session.branch_points == expected["branch_points"]
    assert expected["usage_summary"].items() <= attrs.asdict(session.usage()).items()
    assert expected["context_settings"] == {
        "model": session.model and session.model.split("/", 1),
        "thinking_level": session.thinking,
    }
    assert session.file.read_bytes() == sample.read_bytes()


@pytest.mark.parametrize(
    ("links", "messages"),
    [
        ([("a", None), ("b", "a"), ("c", "b")], 3),
        ([("a", None), ("b", "a"), ("c", "a")], 2),
        ([("a", None), ("a", "a"), ("c", "a")], 2),
        ([(None, None), ("b", None)], 1),
    ],
    ids=["chain", "fork", "repeated id", "no id"],
)
async def test_a_list_counts_the_branch_that_opens(sessions, folder, links, messages):
    header = {"type": "session", "version": 2, "id": "tree", "title": ""}
    said = {"type": "message", "role": "user", "content": "hi"}
    lines = [header, *({**said, "id": id, "parentId": parent} for id, parent in links)]
    (folder / "20260101T000000_tree.jsonl").write_text("\n".join(map(json.dumps, lines)))
    [listed] = [info for info in (await sessions.list()).items if info.id == "tree"]
    assert listed.messages == len((await sessions.open("tree")).branch()) == messages


@each_sample
async def test_messages_only_history_is_that_of_qi(sessions, sample):
    expected = expected_of(sample)
    history = (await next_messages(await sessions.open(expected["id"]), tool_history=False))[:-1]
    # qi silently drops all but 40 messages, and wraps a summary in its own words.
    assert len(history) == len(expected["history"]) or len(history) > len(expected["history"]) == 40
    for ours, theirs in zip(history[::-1], expected["history"][::-1], strict=False):
        if theirs["content"].startswith(("[上下文已压缩]", "[另一条分支的摘要]")):
            assert "\n".join(theirs["content"].split("\n")[1:-1]) in ours["content"]
        else:
            assert ours == theirs


@each_sample
async def test_continuing_shows_the_model_earlier_tools_and_changes_no_entry(sessions, sample):
    session = await sessions.open(expected_of(sample)["id"])
    results = [entry["result"] for entry in session.branch() if entry.type == "tool"]
    messages = await next_messages(session)
    assert [message["content"] for message in messages if message["role"] == "tool"] == results
    for before, after in zip(lines_of(sample)[1:], lines_of(session.file)[1:], strict=False):
        assert before.items() <= after.items()


async def test_version_1_keeps_its_ids_through_migration_and_gains_a_cwd(sessions, project):
    session = await sessions.resolve(VERSION_1.name)
    ids = [entry.id for entry in session.entries]
    await next_messages(session, cwd=project)
    header, *entries = lines_of(session.file)
    assert (header["version"], header["cwd"]) == (2, str(project))
    assert [entry["id"] for entry in entries[: len(ids)]] == ids
    assert [entry["parentId"] for entry in entries] == [None, *(e["id"] for e in entries[:-1])]
    assert entries[0]["type"] == "dispatch"


async def test_listing_rebuilds_the_summaries_of_files_that_qi_wrote(sessions):
    listed = {item.id: item for item in (await sessions.list()).items}
    assert len(listed) == 11
    for expected in map(expected_of, SAMPLES):
        info = listed[expected["id"]]
        assert info.messages == expected["message_count"]
        assert info.total_tokens == expected["usage_summary"]["total_tokens"]


async def test_our_files_have_the_shape_order_and_caps_that_qi_reads(folder):
    @tool
    def big():
        return ToolResult("r" * 9000, details={"rows": "d" * 9000})

    step = Reply("n" * 9000, calls=[Call("big")], thinking="t" * 9000, usage={"prompt_tokens": 5})
    model = ScriptedModel(step, Reply("answer", thinking="hm", usage={"prompt_tokens": 7}))
    runtime = Runtime(model=model, thinking="low", tools=[big], store=JsonlStore(folder))
    session = (await runtime.run("question")).session

    header, *entries = lines_of(session.file)
    assert (header["type"], header["version"], header["id"]) == ("session", 2, session.id)
    assert [entry.get("custom_type", entry["type"]) for entry in entries] == [
        "model_change",
        "thinking_level_change",
        "message",
        "assistant_thinking",
        "assistant_narration",
        "qi_core.tool_started",
        "tool",
        "assistant_thinking",
        "message",
    ]
    assert all(datetime.fromisoformat(entry["ts"]).tzinfo for entry in entries)
    thinking, narration, _, result, _, answer = entries[3:]
    for capped in (thinking["content"], narration["content"], result["result"]):
        assert 8000 < len(capped) < 8020
    assert result["details"] == {"_truncated": True, "_full_chars": 9011}
    assert "tool_calls" not in answer
    assert answer["usage"] == {
        "turns": 2,
        "llm_calls": 2,
        "prompt_tokens": 12,
        "total_tokens": 12,
        "context_tokens": 7,
    }

    reopened = await Sessions(JsonlStore(folder)).open(session.id)
    messages = await next_messages(reopened)
    assert contents(messages) == ["question", "n" * 9000, "r" * 9000, "answer", "go on"]
    assert messages[1]["reasoning_content"] == "t" * 9000


async def test_fork_that_qi_made_names_its_source(tmp_path):
    shutil.copytree(DATA / "qi-sessions", tmp_path / "copy")
    sessions = Sessions(JsonlStore(tmp_path / "copy"))
    assert (await sessions.info("be756179b93b")).forked_from == "1ea9df18bef0"
    assert (await sessions.info("1ea9df18bef0")).forked_from is None
