"""The inputs that every contender shares, and the driver that calls its `turn` function.

`turn(prompt, session)` runs a prompt in a new session, and returns all the text that it streamed.
"""

import asyncio
import itertools
import json
import os
import sys
import time

URL = os.environ["SCRIPTED_URL"]
CLAUDE = os.environ.get("CLAUDE")
"""The model to name in Anthropic's protocol, or None for chat completions."""
with open("preamble.json") as file:
    SYSTEM, TOOLS = json.load(file)
FUNCTIONS = [tool["function"] for tool in TOOLS]
LEAST_SECONDS = 0.3


async def read(path):
    """Read a file. This implements every tool of a peer, since the server calls only `read`."""
    with open(path) as file:
        return file.read()


async def work(turn):
    """Print each turn's text. Given a job, also save its CPU seconds, all threads included."""
    names = (f"s{number}" for number in itertools.count())

    async def at_once(sessions, steps, chunks):
        batch = itertools.islice(names, int(sessions))
        return await asyncio.gather(*(turn(f"{steps} {chunks} {name}", name) for name in batch))

    if not (job := sys.argv[1:]):
        print(*await at_once(1, 1, 1), flush=True)
        return
    texts = await at_once(1, 2, 2)  # This warms up lazy imports and connections.
    began, times = time.process_time(), 0
    while (seconds := time.process_time() - began) < LEAST_SECONDS:
        texts += await at_once(*job)
        times += 1
    with open("seconds", "w") as file:
        file.write(str(seconds / times))
    print(*texts, sep="\n", flush=True)
