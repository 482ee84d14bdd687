"""What the command's front ends say when a `FallbackModel` asks another member."""

import pytest
from support import write
from support.acp_client import editor

pytestmark = pytest.mark.slow

PLUGIN = """
from qi_core import hookimpl
from qi_core.errors import ModelError
from qi_core.models import FallbackModel
from qi_core.testing import ScriptedModel

@hookimpl
def qi_models():
    first = ScriptedModel(ModelError("It is down.", retryable=True), name="a")
    model = FallbackModel(first, ScriptedModel(*["Fine."] * 3, name="b"))
    return {"pair": lambda id: model}
"""
ASKS_FIRST = """
@hookimpl
async def qi_check_step(ctx):
    await ctx.ask("Well?")
"""


@pytest.mark.parametrize("command", [["-p"], ["exec", "--json"]], ids=["print", "exec"])
@pytest.mark.parametrize("more", ["", ASKS_FIRST], ids=["step", "side-call"])
def test_the_move_and_its_reason_are_each_told_once(qi, home, command, more):
    write(home / "extensions/pair.py", PLUGIN + more)
    done = qi(*command, "--model", "pair/x", "go")
    said = (done.stdout + done.stderr).decode()
    assert done.returncode == 0, said
    assert (said.count("It is down."), said.count("Asking test/b in place of test/a.")) == (1, 1)


async def test_an_editor_is_told_too(project, home, configure):
    write(home / "extensions/pair.py", PLUGIN)
    configure(settings={"defaultModel": "pair/x"})
    async with editor(project) as client:
        assert await client.say(await client.new(), "go") == "end_turn"
    assert "Asking test/b in place of test/a." in str(client.updates("agent_thought_chunk"))
