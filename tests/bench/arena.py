"""The contenders, and the code that runs any of them and checks that it did the work."""

import asyncio
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from report import peer, script

from qi_core import Runtime
from qi_core.extensions import coding
from qi_core.testing import ScriptedModel

LIMIT_SECONDS = 60
LAST_LINE = "print('the last line')"
QUIET = {
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}
"""Every switch for telemetry and downloads. No key or proxy of the user's is passed on either."""


class Contender(NamedTuple):
    command: list
    stores: bool = True
    variables: tuple = ()


FRAMEWORKS = ("agno", "openai-agents", "pydantic-ai", "langgraph", "qi-coding-agent")
_OUR_QI, _THEIR_QI = Path(sys.executable).with_name("qi"), peer("qi-coding-agent", "qi")
_ONE_ANSWER = ["--session-dir", "store", "-p", "1 1 s0"]
CONTENDERS = {
    "qi_core": Contender(script("contenders/with_qi_core.py")),
    "aiohttp": Contender(script("contenders/bare_aiohttp.py"), stores=False),
    **{
        name: Contender(script(f"contenders/with_{name.replace('-', '_')}.py", python=peer(name)))
        for name in FRAMEWORKS
    },
    "qi_core+LiteLLM": Contender(
        script("contenders/with_qi_core.py"), variables=(("TRANSPORT", "LiteLLM"),)
    ),
    "litellm": Contender(script("contenders/bare_litellm.py"), stores=False),
    "qi": Contender([_OUR_QI, *_ONE_ANSWER]),
    "qi+LiteLLM": Contender([_OUR_QI, "--model", "hosted_vllm/small", *_ONE_ANSWER]),
    "qi-0.3.0": Contender([_THEIR_QI, *_ONE_ANSWER]),
}


class TooSlow(Exception):
    pass


@contextmanager
def serving():
    """Start the server, and write the contenders' input files to the current folder."""
    Path("file.py").write_text("print('a line of a small file')\n" * 29 + LAST_LINE + "\n")
    model = ScriptedModel("ok")
    asyncio.run(Runtime(model=model, extensions=[coding()]).run("go"))
    [request] = model.requests
    Path("preamble.json").write_text(json.dumps([request.messages[0]["content"], request.tools]))
    with subprocess.Popen(script("server.py"), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            acme = {"baseUrl": url, "apiKey": "none", "models": [{"id": "small"}]}
            settings = {"defaultProvider": "acme", "defaultModel": "small"}
            Path("agent").mkdir()
            Path("agent/models.json").write_text(json.dumps({"providers": {"acme": acme}}))
            Path("agent/settings.json").write_text(json.dumps(settings))
            yield url
        finally:
            server.terminate()


def metered(command, variables=()):
    """Run a command under meter.py, and return the measurements."""
    folder = Path.cwd()
    own = {"PATH": os.environ["PATH"], "HOME": folder, "QI_AGENT_HOME": folder / "agent"}
    command = script("meter.py", str(LIMIT_SECONDS), *command)
    used = json.loads(subprocess.check_output(command, env={**own, **QUIET, **dict(variables)}))
    if used["late"]:
        raise TooSlow
    assert used["code"] == 0, (command, used)
    return used


def run(name, url, job=(), variables=()):
    """Run a contender, and return its measurements.

    A job is the numbers of concurrent sessions, of steps, and of chunks per step. With a job, `cpu`
    is the time of that job alone. Without one, it is that of a whole process that gets one answer.
    """
    contender = CONTENDERS[name]
    shutil.rmtree("store", ignore_errors=True)
    Path("store").mkdir()
    server = {"SCRIPTED_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "none"}
    server |= {"HOSTED_VLLM_API_BASE": url, **dict(variables)}
    try:
        used = metered(
            [*contender.command, *map(str, job)], [*server.items(), *contender.variables]
        )
    finally:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{url}/turns"
        ) as response:
            said = json.load(response)
    assert said, f"{name} finished no turn"
    assert sorted(used["lines"]) == sorted(said), f"{name} printed {used['lines']!s:.200}"
    if contender.stores:
        check_store(name, said)
    return {**used, "cpu": float(Path("seconds").read_text())} if job else used


def check_store(name, said):
    """Check that every reply and result is still in the store after the process has ended."""
    stored, ending = "\n".join(stored_values()), re.compile(r"<s\d+\.\d+>")
    replies = ending.findall("".join(said))
    assert {*replies} <= {*ending.findall(stored)}, f"{name} did not store every reply"
    assert stored.count(LAST_LINE) >= len(replies) - len(said), f"{name} did not store every result"


def stored_values():
    for path in Path("store").rglob("*"):
        if path.suffix == ".db":
            with closing(sqlite3.connect(path)) as database:
                tables = database.execute("select name from sqlite_master where type = 'table'")
                for [table] in tables.fetchall():
                    for row in database.execute(f'select * from "{table}"'):
                        for value in row:
                            yield value.decode("latin-1") if type(value) is bytes else str(value)
        elif path.is_file() and ".db-" not in path.name:
            yield path.read_text("latin-1")
