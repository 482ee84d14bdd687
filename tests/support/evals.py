"""Short ways to write a case, and to run it."""

import sys

from qi_core import Runtime, evals
from qi_core.extensions import coding
from qi_core.testing import ScriptedModel

KEY = "hunter2-0123456789-abcdefghij"
ANY = {"final": {"regex": "^"}}


def call(name, **arguments):
    return {"calls": [{"name": name, "arguments": arguments}]}


def scripted(*steps, id="a", script=None, **more):
    """A step is text, or a `call`. The coding tools are there."""
    steps = [{"text": it} if isinstance(it, str) else it for it in steps or ["done"]]
    script = {"steps": steps, "codingTools": True, **(script or {})}
    return {"id": id, "mode": "scripted", "prompt": "go", "script": script, "expect": ANY, **more}


def python(code, **more):
    return {"command": sys.executable, "args": ["-S", "-c", code], **more}


def program(code, *, id="a", cli=None, **more):
    cli = python(code, **cli or {})
    return {"id": id, "mode": "subprocess", "cli": cli, "expect": ANY, **more}


def real(*, id="a", **more):
    return {"id": id, "mode": "real", "prompt": "go", "expect": ANY, **more}


def agent_of(*script, **options):
    """Return an `agent=`. Its `models` has the model of each attempt."""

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
    return [it.name for it in result.checks if it.passed is False]


def all_text(folder):
    return "\n".join(it.read_text() for it in folder.rglob("*") if it.is_file())
