"""How long a person waits for the terminal interface, from the start of its process."""

import fcntl
import json
import os
import pty
import random
import select
import struct
import subprocess
import sys
import termios
import time
from functools import partial
from pathlib import Path

from report import compare, heading, peer
from sessions import write_session

TYPED = b"zqzq"
ANSWERS = {b"\x1b]11;?": b"\x1b]11;rgb:0000/0000/0000\x07", b"\x1b[c": b"\x1b[?62c"}
"""A terminal's replies to the queries that either program sends."""


def seconds_until(command, sought):
    """Return how long a command takes to draw `sought`. If that is `TYPED`, keep typing it."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
    began, drawn = time.monotonic(), b""
    env = {**os.environ, "TERM": "xterm-256color"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    try:
        while sought not in drawn:
            assert process.poll() is None, drawn[-2000:]
            assert time.monotonic() < began + 60, drawn[-2000:]
            if select.select([ours], [], [], 0.01)[0]:
                drawn += (new := os.read(ours, 65536))
                os.write(
                    ours,
                    b"".join(answer for question, answer in ANSWERS.items() if question in new),
                )
            # Do not type while the terminal itself would echo the text.
            elif sought == TYPED and not termios.tcgetattr(theirs)[3] & termios.ECHO:
                os.write(ours, TYPED)
        return time.monotonic() - began
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def run():
    agent, chance = Path(os.environ["QI_AGENT_HOME"]), random.Random(0)
    agent.mkdir()
    # No request is sent.
    acme = {"baseUrl": "http://127.0.0.1:9/v1", "apiKey": "none", "models": [{"id": "m"}]}
    (agent / "models.json").write_text(json.dumps({"providers": {"acme": acme}}))
    (agent / "settings.json").write_text('{"defaultProvider": "acme", "defaultModel": "m"}')
    ours = [sys.executable, "-m", "qi_cli"]
    theirs = [peer("qi-coding-agent", "qi")]

    def tree(entries):
        id = write_session(agent / "sessions", entries, 1000, chance)
        # The tree's highlighted line ends with its position and the total, as in "7/100".
        return partial(seconds_until, [*ours, "--session", id, "/tree"], f"/{entries:,}".encode())

    heading("qi_core", "qi 0.3.0", unit="Elapsed")
    typing = (partial(seconds_until, command, TYPED) for command in (ours, theirs))
    met = [compare("shows what is typed", 1, *typing, rounds=15)]
    heading("10,000", "100", unit="Elapsed")
    return [*met, compare("resume and open the tree", 2, tree(10_000), tree(100), rounds=15)]
