"""Helpers for writing eval cases and running them."""

import sys

from qi_core import Runtime, evals
from qi_core.extensions import coding
from qi_core.testing import ScriptedModel

KEY = "hunter2-0123456789-abcdefghij"
ANY = {"final": {"regex": "^"}}


def call(name, **arguments):
    """Return a scripted step that calls one tool."""
    return {"calls": [{"name": name, "arguments": arguments}]}


def scripted(*steps, id="a", script=None, **more):
    """Return a scripted case with the coding tools. Each step is a text or a `call`."""
    steps = [{"text": step} if isinstance(step, str) else step for step in steps or ["done"]]
    script = {"steps": steps, "codingTools": True, **(script or {})}
    return {"id": id, "mode": "scripted", "prompt": "go", "script": script, "expect": ANY, **more}


def python(code, **more):
    """Return a `cli` or a `verify` that runs Python code."""
    return {"command": sys.executable, "args": ["-S", "-c", code], **more}


def program(code, *, id="a", cli=None, **more):
    """Return a subprocess case that runs Python code."""
    cli = python(code, **cli or {})
    return {"id": id, "mode": "subprocess", "cli": cli, "expect": ANY, **more}


def real(*, id="a", **more):
    return {"id": id, "mode": "real", "prompt": "go", "expect": ANY, **more}


def agent_of(*script, **options):
    """Return an `agent=` with a scripted model. Its `models` lists the model of each attempt."""

    def agent(workspace):
        agent.models.append(model := ScriptedModel(*script, **options))
        return Runtime(model=model, extensions=[coding()], workspace=workspace)

    agent.models = []
    return agent


async def report_of(folder, *cases, **options):
    return await evals.run(evals.load_cases(*cases), folder=folder, **options)


async def result_of(folder, case, **options):
    [result] = (await report_of(folder, case, **options)).results
    return result


def failed(result):
    """Return the names of a result's failed checks."""
    return [check.name for check in result.checks if check.passed is False]


def all_text(folder):
    """Return the text of every file under a folder."""
    return "\n".join(path.read_text() for path in folder.rglob("*") if path.is_file())
