"""A plain tool's thread outlives a timeout or an abort, and the next call must not overlap it."""

import threading

import pytest
from support import results, until

from qi_core import Runtime, hookimpl, tool
from qi_core.testing import Call, ScriptedModel


class Deploys:
    """A tool whose first call blocks until it is released."""

    def __init__(self):
        self.release = threading.Event()
        self.log = []

    def tool(self, **options):
        def deploy() -> str:
            self.log.append("begin")
            if len(self.log) == 1:
                self.release.wait(60)
            self.log.append("end")
            return "deployed"

        return tool(deploy, **options)


@pytest.fixture
def deploys():
    yield (made := Deploys())
    made.release.set()


async def abort_first_call(deploys, runtime):
    async with runtime.stream("go", model=ScriptedModel(Call("deploy"))) as run:
        await until(lambda: deploys.log)
    return run.session


async def test_call_after_a_timeout_is_refused_while_the_first_still_runs(deploys):
    model = ScriptedModel(Call("deploy"), Call("deploy"), "done")
    result = await Runtime(model=model, tools=[deploys.tool(timeout=1)]).run("go")
    first, second = results(result.session)
    assert ("Timed out" in first, "Not run" in second, deploys.log) == (True, True, ["begin"])


async def test_call_after_an_abort_waits_for_the_first_even_on_another_runtime(deploys):
    class ReleasesSoon:
        @hookimpl
        def qi_workspace(self):
            threading.Timer(0.2, deploys.release.set).start()

    session = await abort_first_call(deploys, Runtime(tools=[deploys.tool()]))
    runtime = Runtime(tools=[deploys.tool()], extensions=[ReleasesSoon()])
    await runtime.run("again", session=session, model=ScriptedModel(Call("deploy"), "done"))
    assert (deploys.log, results(session)[-1]) == (["begin", "end", "begin", "end"], "deployed")


@pytest.mark.parametrize("concurrent", [False, True, lambda arguments: True])
async def test_other_sessions_and_tools_that_may_overlap_do_not_wait(deploys, concurrent):
    runtime = Runtime(tools=[deploys.tool(concurrent=concurrent)])
    session = await abort_first_call(deploys, runtime)
    options = {"session": session} if concurrent else {}
    await runtime.run("again", model=ScriptedModel(Call("deploy"), "done"), **options)
    assert deploys.log == ["begin", "begin", "end"]
