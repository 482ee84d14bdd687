"""CPU time of qi_core, as a ratio to a bare aiohttp and orjson loop on the same server.

Each figure is the median of several rounds. A round runs every contender once, each in a new
process, so that a busy moment on the machine hits them alike. Exits with 1 if a target is missed.
"""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROUNDS = 15


def script(name, *arguments):
    return [sys.executable, str(HERE / name), *arguments]


def whole_process(command):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL) == b"word \n"
    return used() - before


def self_timed(command):
    return float(subprocess.check_output(command))


def compare(label, target, measure, ours, bare):
    """Print one row, and return whether it meets its target."""
    rounds = [(measure(ours), measure(bare)) for _ in range(ROUNDS + 1)][1:]  # the first compiles
    ratios = sorted(a / b for a, b in rounds)
    ratio = statistics.median(ratios)
    a, b = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    spread = f"({ratios[0]:.2f}-{ratios[-1]:.2f})"
    verdict = "met" if ratio <= target else "MISSED"
    print(
        f"{label:26}{a:10.4g}{b:10.4g}{ratio:8.2f} {spread:13}{target:5.1f}  {verdict}", flush=True
    )
    return ratio <= target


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


def main():
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(f"{'CPU':26}{'ours, ms':>10}{'bare, ms':>10}{'ratio':>8} {'(range)':13}target")
    one, steps, chunks = ("answer", "0 1"), ("steps", "49 20"), ("chunks", "0 20000")
    ours, bare = "ours.py", "bare.py"
    qi = [sys.executable, "-m", "qi_cli", "-p", one[1]]
    rows = [
        ("one-answer process", 2, whole_process, script(ours, *one), script(bare, *one)),
        ("the same, as qi -p", 2, whole_process, qi, script(bare, *one)),
        ("step of a 50-step turn", 3, self_timed, script(ours, *steps), script(bare, *steps)),
        ("streamed chunk", 6, self_timed, script(ours, *chunks), script(bare, *chunks)),
    ]
    met = [compare(*row) for row in rows]
    return 0 if all(met) else 1


with (
    tempfile.TemporaryDirectory() as folder,
    subprocess.Popen(script("server.py"), stdout=subprocess.PIPE, text=True) as server,
):
    try:
        os.chdir(folder)
        Path("file.py").write_text("print('a line of a small file')\n" * 30)
        record_preamble()
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.pop("OPENAI_API_KEY", None)
        os.environ.update(
            PYTHONPYCACHEPREFIX=f"{folder}/bytecode",
            QI_AGENT_HOME=f"{folder}/agent",
            OPENAI_BASE_URL=server.stdout.readline().strip(),
            OPENAI_MODEL="small",
        )
        code = main()
    finally:
        server.terminate()
sys.exit(code)
