"""Time opening, listing and finding sessions, against qi-coding-agent on the same files."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

from report import compare, heading, peer, script, self_timed

LONG, MANY, EACH = 100_000, 3000, 200
TEXT = (
    'def export(rows):\n    """Write every row, with its "name" first."""\n    return rows\n' * 20
)


def entries(count, size, chance):
    """Yield entries of `size` bytes in qi's format: a prompt, two calls, an answer, and so on."""
    usage = {"turns": 3, "llm_calls": 3, "prompt_tokens": 920, "completion_tokens": 22}
    call = {"type": "tool", "agent": "qi", "tool": "read", "args": {"path": "a.py"}, "status": "ok"}
    turn = [
        ("content", {"type": "message", "role": "user", "agent_id": "qi"}),
        ("result", call),
        ("result", call),
        ("content", {"type": "message", "role": "assistant", "agent_id": "qi", "usage": usage}),
    ]
    parent = None
    for number in range(count):
        key, fields = turn[number % 4]
        id = chance.randbytes(6).hex()
        entry = {**fields, "ts": "2026-01-01T10:00:00", "id": id, "parentId": parent}
        room = size - len(json.dumps({**entry, key: ""}))
        yield {**entry, key: TEXT[: int(room * len(TEXT) / len(json.dumps(TEXT)))]}
        parent = id


def write_session(folder, count, size, chance):
    id = chance.randbytes(6).hex()
    header = {"type": "session", "version": 2, "id": id, "title": "", "cwd": "/project"}
    lines = [{**header, "created_at": "2026-01-01T10:00:00"}, *entries(count, size, chance)]
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"20260101T100000_{id}.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines)
    )
    return id


def run():
    chance = random.Random(0)
    long = write_session("long", LONG, 1000, chance)
    # qi reads the newest first and stops at a match, so the middle one is its average case.
    middle = [write_session("many", EACH, 500, chance) for _ in range(MANY)][MANY // 2]

    def row(label, target, *job, before=lambda: None):
        def ours():
            before()
            return self_timed(script("sessions_ours.py", *map(str, job)))

        theirs = script("sessions_qi.py", *map(str, job), python=peer("qi-coding-agent"))
        return compare(label, target, ours, partial(self_timed, theirs), rounds=7)

    unindex = partial(shutil.rmtree, "many/.index", ignore_errors=True)
    heading("qi_core", "qi 0.3.0")
    return [
        row("open 100,000 entries", 0.5, "find", "long", long, LONG),
        row("list 3,000 sessions, first time", 0.5, "list", "many", "", MANY, before=unindex),
        row("list 3,000 sessions", 0.05, "list", "many", "", MANY),
        row("find by id prefix", 0.01, "find", "many", middle[:8], EACH),
    ]
