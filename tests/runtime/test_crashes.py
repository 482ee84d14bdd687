"""After a failure at any point, the session can be opened and continued."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import contents, next_messages, said, wait_until

from qi_core import Runtime, Sessions, tool
from qi_core.errors import SessionBusy, StoreError
from qi_core.stores import JsonlStore, MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel


@tool(read_only=True)
async def look(mark: str):
    return f"saw {mark} 看"


@tool
async def change(mark: str):
    return f"changed {mark}\u2028"


def random_turn(rng, turn):
    def call(mark):
        return Call(
            rng.choice(["look", "change", "nope"]), rng.choice([{"mark": mark}] * 4 + ["{"])
        )

    for step in range(rng.randrange(3)):
        calls = [call(f"{turn}.{step}.{n}") for n in range(rng.randint(1, 3))]
        thinking = rng.choice(["", f"thought {turn}.{step}"])
        yield Reply(rng.choice(["", f"step {turn}.{step} 𠮷"]), calls=calls, thinking=thinking)
    yield Reply(f"answer {turn} é", thinking=rng.choice(["", "hm"]))


@pytest.mark.parametrize("seed", range(8))
async def test_a_file_cut_at_any_byte_keeps_its_whole_entries_and_continues(seed, folder, tmp_path):
    rng = random.Random(seed)
    model = ScriptedModel(*(step for turn in range(3) for step in random_turn(rng, turn)))
    runtime = Runtime(model=model, tools=[look, change], store=JsonlStore(folder))
    session = await runtime.sessions.new(id="s")
    for turn in range(3):
        await runtime.run(f"prompt {turn} 问", session=session)
    file, data = session.file, session.file.read_bytes()
    ends = [index for index, byte in enumerate(data) if byte == ord("\n")]
    cuts = {0, 1, *ends, *(end + 1 for end in ends), *rng.sample(range(len(data)), 25)}

    for cut in sorted(cuts):
        file.write_bytes(data[:cut])
        whole = [*map(json.loads, data.split(b"\n")[1 : sum(end <= cut for end in ends)])]
        messages = await next_messages(await Sessions(JsonlStore(folder)).open("s"))

        for entry in whole:
            if entry.get("custom_type") != "assistant_thinking":
                text = entry.get("result") or entry.get("content")
                assert not text or text in contents(messages), cut
        made = sum(len(entry.get("qi_core", {}).get("calls", ())) for entry in whole)
        assert sum(message["role"] == "tool" for message in messages) == made, cut
        reopened = await Sessions(JsonlStore(folder)).open("s")
        assert [dict(entry) for entry in reopened.branch()[: len(whole)]] == whole, cut
        assert said(reopened)[-2:] == ["go on", "fine"], cut


@contextmanager
def process_inside_a_tool(folder, project):
    program = """
import asyncio, pathlib, sys, time
from qi_core import Runtime, stores, tool
from qi_core.testing import Call, Reply, ScriptedModel
@tool
def deploy(target: str):
    with open("deployed", "a") as file:
        file.write(target)
    while not pathlib.Path("release").exists():
        time.sleep(0.01)
    return "deployed"
async def main():
    calls = [Call("deploy", {"target": target}) for target in ("one", "two")]
    model = ScriptedModel(Reply("Deploying.", calls=calls), "Deployed.")
    runtime = Runtime(model=model, tools=[deploy], store=stores.JsonlStore(sys.argv[1]))
    await runtime.run("Deploy", session=runtime.sessions.reserve(id="s"))
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program, folder], cwd=project) as process:
        try:
            wait_until(
                lambda: (project / "deployed").exists() and (project / "deployed").read_text()
            )
            yield process
        finally:
            process.kill()


async def test_a_tool_that_was_killed_midway_is_reported_and_not_run_again(folder, project):
    with process_inside_a_tool(folder, project) as process:
        os.kill(process.pid, signal.SIGKILL)

    ran = []
    deploy = tool(lambda target: ran.append(target), name="deploy")
    session = await Sessions(JsonlStore(folder)).open("s")
    prompt, step, first, second, _ = contents(await next_messages(session, tools=[deploy]))
    assert (prompt, step) == ("Deploy", "Deploying.")
    assert "interrupted, outcome unknown" in first
    assert "not started" in second
    assert (ran, (project / "deployed").read_text()) == ([], "one")


async def test_a_second_process_can_rename_a_busy_session_but_not_run_it(folder, project):
    sessions, model = Sessions(JsonlStore(folder)), ScriptedModel()
    with process_inside_a_tool(folder, project) as process:
        stale = await sessions.open("s")
        with pytest.raises(SessionBusy):
            await Runtime(model=model).run("me too", session=stale)
        await sessions.rename(stale, "Renamed")
        (project / "release").touch()
        assert process.wait() == 0
    session = await sessions.open("s")
    assert (session.title, said(session)) == ("Renamed", ["Deploy", "Deployed."])
    assert (session.usage().tools, model.requests) == (2, [])


@pytest.mark.parametrize("failing", range(1, 6))
async def test_a_failed_append_leaves_the_session_consistent_and_usable(failing):
    class Flaky(MemoryStore):
        appends = 0

        async def append(self, *args, **kwargs):
            self.appends += 1
            if self.appends == failing:
                raise ConnectionError("the database went away")
            await super().append(*args, **kwargs)

    ran = []
    act = tool(lambda: ran.append(1), name="act")
    runtime = Runtime(model=ScriptedModel(Call("act"), "done"), tools=[act], store=Flaky())
    session = await runtime.sessions.new()
    with pytest.raises(StoreError, match="went away") as raised:
        await runtime.run("go", session=session)
    assert raised.value.session_id == session.id
    assert session.entries == (await runtime.sessions.open(session.id)).entries
    assert bool(ran) == (failing > 3)  # the third append is the record that the tool starts
    assert contents(await next_messages(session))[-1] == "go on"
