"""A tool can be called alone, and a type checker checks its context."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from support import ROOT, need, results

import qi_core
from qi_core import Context, Runtime, tool
from qi_core.errors import ConfigError, InvalidInput, ToolError
from qi_core.testing import Call, ScriptedModel, make_context
from qi_core.workspaces import LocalWorkspace


@dataclass
class Deps:
    name: str


Alias = Context[Deps]
Renamed = Context


@tool
async def visit(count: int, ctx: Context[Deps]) -> str:
    ctx.progress("starting")
    ctx.notify(f"Hello, {ctx.context.name} of {ctx.session.metadata['tenant']}")
    await ctx.append("visits", ctx.session.state("visits") + count)
    await ctx.workspace.write("note", str(ctx.answer).encode())
    return await ctx.ask("How was it?")


@tool
def greet(ctx: Context[Deps], times: int = 1) -> str:
    ctx.progress("greeting")
    if times < 1:
        raise ToolError("Too few.")
    return ctx.context.name * times


def context_in(folder):
    return make_context(
        context=Deps("Ann"),
        workspace=LocalWorkspace(folder),
        model=ScriptedModel("Fine."),
        metadata={"tenant": "acme"},
        state={"visits": 1},
        answer="yes",
    )


def assert_visited(ctx, folder):
    assert (ctx.progress_reports, ctx.notices) == (["starting"], ["Hello, Ann of acme"])
    assert (ctx.session.state("visits"), (folder / "note").read_text()) == (3, "yes")
    assert ctx.model.requests[0].messages[-1]["content"] == "How was it?"


def test_a_plain_test_calls_an_async_tool(tmp_path):
    ctx = context_in(tmp_path)
    assert ctx.call_sync(visit, count="2") == "Fine."
    assert_visited(ctx, tmp_path)


async def test_an_async_test_calls_a_tool_or_its_function(tmp_path):
    for call in (lambda ctx: ctx.call(visit, count=2), lambda ctx: visit.function(2, ctx)):
        ctx = context_in(tmp_path)
        assert await call(ctx) == "Fine."
        assert_visited(ctx, tmp_path)


def test_a_plain_tool_returns_and_raises():
    ctx = make_context(context=Deps("a"))
    assert (greet.function(ctx), ctx.call_sync(greet, times=2)) == ("a", "aa")
    assert ctx.progress_reports == ["greeting"] * 2
    with pytest.raises(ToolError, match="Too few"):
        ctx.call_sync(greet, times=0)
    with pytest.raises(InvalidInput, match=r"greet are invalid.*times"):
        ctx.call_sync(greet, times="many")


async def test_what_the_context_lacks_is_named():
    ctx = make_context()
    with pytest.raises(ConfigError, match="pass model="):
        await ctx.ask("Well?")
    with pytest.raises(InvalidInput, match="no subagents"):
        await ctx.subagents.stop("a")


@pytest.mark.parametrize(
    "annotation",
    [
        Context,
        Context[Deps],
        Context["Unimported"],
        Context[Deps] | None,
        Annotated[Context[Deps], "note"],
        "Context[Unimported]",
        "'Context[dict[str, Unimported]]'",
        "qi_core.Context[Deps]",
        "unimported.Context[Deps]",
        "Context[Deps] | None",
        "Annotated[Context[Unimported], 'note']",
        "Alias",
        "Renamed[Unimported]",
    ],
    ids=str,
)
async def test_an_argument_of_any_name_gets_the_context_and_is_hidden(annotation):
    def whoami(run, loud: bool = False):
        assert isinstance(run, qi_core.Context)
        return run.context.name

    whoami.__annotations__["run"] = annotation
    runtime = Runtime(model=ScriptedModel(Call("whoami"), "done"), tools=[made := tool(whoami)])
    result = await runtime.run("go", context=Deps("Ann"))
    assert ([*made.parameters["properties"]], results(result.session)) == (["loud"], ["Ann"])


@pytest.mark.parametrize("annotation", ["Deps", "list[Deps]", "Annotated[int, 'Context']"])
def test_other_arguments_are_the_models(annotation):
    def work(value): ...

    work.__annotations__["value"] = annotation
    assert [*tool(work).parameters["properties"]] == ["value"]


TYPED_PROGRAM = """\
from typing import Any, assert_type

from qi_core import Context, hookimpl, tool
from qi_core.testing import make_context


class Deps:
    name: str = "Ann"


class MoreDeps(Deps): ...


def name_of(ctx: Context[Deps]) -> str:
    return ctx.context.name


@tool
def wrong(ctx: Context[Deps]) -> object:
    return ctx.context.nmae  # wrong


@hookimpl
def qi_check_step(ctx: Context) -> None:
    assert_type(ctx.context, Any)
    name_of(ctx)


assert_type(make_context(context=Deps()).context, Deps)
assert_type(make_context().context, Any)
name_of(make_context(context=MoreDeps()))
name_of(make_context(context=3))  # wrong
"""
WRONG_LINES = {n for n, line in enumerate(TYPED_PROGRAM.splitlines(), 1) if "# wrong" in line}


def output_of(folder, *command):
    (folder / "program.py").write_text(TYPED_PROGRAM)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_mypy_checks_the_context(tmp_path):
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-litellm.*]\nfollow_imports = skip\n")
    output = output_of(tmp_path, sys.executable, "-m", "mypy", "--strict", "-Ojson", "program.py")
    assert {json.loads(line)["line"] for line in output.splitlines()} == WRONG_LINES, output


@pytest.mark.slow
def test_pyright_checks_the_context(tmp_path):
    import pyright

    # The package's own launcher would look for a newer version, so its copy is run directly.
    program = Path(pyright.__file__).parent / "dist" / "index.js"
    arguments = ["--pythonpath", sys.executable, "--outputjson", "program.py"]
    problems = json.loads(output_of(tmp_path, need("node"), program, *arguments))
    lines = {problem["range"]["start"]["line"] + 1 for problem in problems["generalDiagnostics"]}
    assert lines == WRONG_LINES, problems
