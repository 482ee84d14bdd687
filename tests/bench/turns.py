"""Turns, beside a bare aiohttp and orjson loop on the same server."""

import json
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

from report import compare, heading, script, self_timed


def whole_process(command):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL) == b"word \n"
    return used() - before


def record_preamble():
    """Save the system prompt and the tools, so that the bare loop sends the same."""
    import asyncio

    from qi_core import Runtime
    from qi_core.extensions import coding
    from qi_core.testing import ScriptedModel

    model = ScriptedModel("ok")
    asyncio.run(Runtime(model=model, extensions=[coding()]).run("go"))
    [request] = model.requests
    Path("preamble.json").write_text(json.dumps([request.messages[0], request.tools]))


def row(label, target, measure, job, ours=None):
    ours, bare = ours or script("turn_ours.py", *job), script("turn_bare.py", *job)
    return compare(label, target, partial(measure, ours), partial(measure, bare), rounds=15)


def run():
    Path("file.py").write_text("print('a line of a small file')\n" * 30)
    record_preamble()
    with subprocess.Popen(script("server.py"), stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ.pop("OPENAI_API_KEY", None)
            os.environ.update(
                OPENAI_BASE_URL=server.stdout.readline().strip(), OPENAI_MODEL="small"
            )
            one, qi = ("answer", "0 1"), [sys.executable, "-m", "qi_cli", "-p", "0 1"]
            heading("qi_core", "bare loop")
            return [
                row("one-answer process", 2, whole_process, one),
                row("the same, as qi -p", 2, whole_process, one, qi),
                row("step of a 50-step turn", 3, self_timed, ("steps", "49 20")),
                row("streamed chunk", 6, self_timed, ("chunks", "0 20000")),
            ]
        finally:
            server.terminate()
