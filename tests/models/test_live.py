"""`qi -p` against a real model. docs/contributing.md has the variables."""

import json
import os
import random
from itertools import pairwise

import pytest

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

# Read now, since each test starts with the developer's keys removed.
LIVE = {name: value for name, value in os.environ.items() if name.startswith("LIVE_")}
PROVIDER_VARIABLES = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "DEEPSEEK_"))
    or name.upper().endswith(("_API_KEY", "_PROXY", "_CA_BUNDLE"))
}
HOME = os.environ.get("HOME", "")
IS_HOSTED = "LIVE_BASE_URL" not in LIVE
APIS = ["openai-completions", "anthropic-messages", "openai-responses", "litellm"]
# A short prompt and two tools are within reach of the smallest models.
FLAGS = [
    "-p",
    "--verbose",
    "--tools",
    "read,edit",
    "--system-prompt",
    "You are a helpful assistant.",
]


@pytest.fixture(params=["hosted"] if IS_HOSTED else APIS)
def model(request, monkeypatch, configure):
    if "LIVE_MODEL" not in LIVE:
        pytest.fail("Set LIVE_MODEL to a name such as anthropic/claude-sonnet-5-6, and its key.")
    name, key = LIVE["LIVE_MODEL"], LIVE.get("LIVE_API_KEY", "none")
    if IS_HOSTED:
        # The real home folder, since Bedrock's and Vertex's credentials may be in it.
        for variable, value in {**PROVIDER_VARIABLES, "HOME": HOME}.items():
            monkeypatch.setenv(variable, value)
        return name
    if request.param == "litellm":
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", LIVE["LIVE_BASE_URL"])
        monkeypatch.setenv("HOSTED_VLLM_API_KEY", key)
        return f"hosted_vllm/{name}"
    live = {"baseUrl": LIVE["LIVE_BASE_URL"], "api": request.param, "apiKey": key}
    configure(models={"providers": {"live": live}})
    return f"live/{name}"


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


@pytest.mark.skipif(IS_HOSTED, reason="it needs a server of your own, with a small window")
@pytest.mark.timeout(3600)
def test_a_conversation_outgrows_the_window_and_stays_cached(qi, project, home, configure):
    """Each turn is a new process, so the cache is also reused across a restart."""
    window = int(LIVE.get("LIVE_WINDOW", 8192))
    # A tiny model may ramble up to its output limit, which takes minutes on a slow processor.
    models = [{"id": LIVE["LIVE_MODEL"], "contextWindow": window, "maxTokens": 200}]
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
        assert done.returncode == 0 or b"cut off by the model's output limit" in done.stderr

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
    print(f"\nPrompts: {[[usage['prompt_tokens'] for usage in run] for run in runs]}")
    print(f"{added} tokens added; least reuse in {len(reused)} steps: {min(reused):.1%}")
    assert any(entry["type"] == "compaction" for entry in entries)
    assert added > window
    assert min(reused) >= 0.9
