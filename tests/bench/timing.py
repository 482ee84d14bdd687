"""What both contenders do with their `turn` function."""

import sys
import time


async def measure(turn):
    """Print the answer, or the CPU seconds of one step or chunk, all threads included."""
    kind, prompt = sys.argv[1:]
    steps, chunks = map(int, prompt.split())
    answer = await turn(prompt)
    assert answer == "word " * chunks
    if kind == "answer":
        print(answer)
        return
    began = time.process_time()
    for _ in range(5):
        await turn(prompt)
    print((time.process_time() - began) / 5 / (steps + 1 if kind == "steps" else chunks))
