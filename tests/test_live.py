"""`qi -p` against a real model, through both transports. docs/contributing.md has the variables."""

import json
import os
import random
from itertools import pairwise

import pytest

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

# Read now, since each test starts with the developer's keys removed.
LIVE = {name: value for name, value in os.environ.items() if name.startswith("LIVE_")}
# A short prompt and two tools are within reach of the smallest models.
FLAGS = [
    "-p",
    "--verbose",
    "--tools",
    "read,edit",
    "--system-prompt",
    "You are a helpful assistant.",
]


@pytest.fixture(params=["direct", "litellm-openai", "litellm-anthropic"])
def model(request, monkeypatch, configure):
    if not {"LIVE_BASE_URL", "LIVE_MODEL"} <= LIVE.keys():
        pytest.fail("Set LIVE_BASE_URL and LIVE_MODEL, and LIVE_API_KEY if the server needs one.")
    monkeypatch.setenv("OPENAI_API_KEY", LIVE.get("LIVE_API_KEY", "none"))
    if request.param != "litellm-anthropic":
        # OPENAI_API_BASE is litellm's own variable, so it leaves the request to litellm.
        variable = "OPENAI_BASE_URL" if request.param == "direct" else "OPENAI_API_BASE"
        monkeypatch.setenv(variable, LIVE["LIVE_BASE_URL"])
        return f"openai/{LIVE['LIVE_MODEL']}"
    if "LIVE_ANTHROPIC_URL" not in LIVE:
        pytest.skip("LIVE_ANTHROPIC_URL is not set")
    live = {"baseUrl": LIVE["LIVE_ANTHROPIC_URL"], "api": "anthropic-messages"}
    configure(models={"providers": {"live": {**live, "apiKey": "$OPENAI_API_KEY"}}})
    return f"live/{LIVE['LIVE_MODEL']}"


def test_read_edit_and_continue(qi, model, project, home):
    def turn(*arguments):
        done = qi(*FLAGS, *arguments)
        print(f"\n$ qi {' '.join(arguments)}\n{done.stderr.decode()}{done.stdout.decode()}", end="")
        assert done.returncode == 0
        return done.stdout.decode()

    word = random.choice(["pineapple", "lantern", "walrus"])
    (project / "notes.txt").write_text(f"The secret word is {word}.\n")
    (project / "app.py").write_text("x = 1\n")

    assert word in turn("--model", model, "Read notes.txt and tell me the secret word.")
    (project / "notes.txt").unlink()  # from here on, only the session has the word
    turn("-c", 'In app.py, replace "x = 1" with "x = 2".')
    assert (project / "app.py").read_text() == "x = 2\n"
    assert word in turn("-c", "What is the secret word?")

    [file] = home.glob("sessions/*.jsonl")
    roles = [json.loads(line).get("role") for line in file.read_bytes().splitlines()]
    assert [role for role in roles if role] == ["user", "assistant"] * 3


@pytest.mark.timeout(3600)
def test_a_conversation_outgrows_the_window_and_stays_cached(qi, project, home, configure):
    """Each turn is a new process, so the cache is also reused across a restart."""
    window = int(LIVE.get("LIVE_WINDOW", 8192))
    models = [{"id": LIVE["LIVE_MODEL"], "contextWindow": window}]
    live = {"baseUrl": LIVE["LIVE_BASE_URL"], "apiKey": LIVE.get("LIVE_API_KEY", "none")}
    configure(models={"providers": {"live": {**live, "models": models}}})
    configure(settings={"retry": {"provider": {"timeoutMs": 1_200_000}}})  # for a slow processor
    # A named session, since a request for a title would take a small server's one cache slot.
    flags = [*FLAGS, "-c", "-n", "Stock", "--model", f"live/{LIVE['LIVE_MODEL']}"]
    rng = random.Random(1)
    things = ["apples", "ladders", "candles", "boots", "kettles", "ropes", "brooms", "lamps"]

    def stock():
        return " ".join(
            f"The shop has {rng.choice(['few', 'many', 'no'])} {rng.choice(things)} on shelf {n}."
            for n in range(window // 200)
        )

    for turn in range(20):
        prompt = f"Here is list {turn}. {stock()} Reply with OK."
        if turn % 4 == 3:
            (project / "notes.txt").write_text(f"{stock()}\nThe secret word is walrus.\n")
            prompt = "Read notes.txt and tell me the secret word."
        done = qi(*flags, prompt)
        print(f"\n{turn}: {done.stderr.decode()}{done.stdout.decode():.200}", end="")
        assert done.returncode == 0

    [file] = home.glob("sessions/*.jsonl")
    entries = [json.loads(line) for line in file.read_bytes().splitlines()]
    runs = [[]]
    for entry in entries:
        if entry["type"] in ("compaction", "qi_core.offload", "qi_core.clear"):
            runs.append([])
        elif "estimate" in entry.get("qi_core", {}):
            runs[-1].append(entry["qi_core"]["usage"])
    steps = [pair for run in runs for pair in pairwise(run)]
    reused = [new.get("cache_read_tokens", 0) / old["prompt_tokens"] for old, new in steps]
    added = sum(new["prompt_tokens"] - old["prompt_tokens"] for old, new in steps)
    print(f"\nPrompts: {[[it['prompt_tokens'] for it in run] for run in runs]}")
    print(f"{added} tokens added; least reuse in {len(reused)} steps: {min(reused):.1%}")
    assert any(entry["type"] == "compaction" for entry in entries)
    assert added > window
    assert min(reused) >= 0.9
