"""A model for several agents at once, and other helpers for tests of subagents."""

import asyncio
import subprocess

from qi_core import Ask, Runtime, Sessions, hookimpl
from qi_core.extensions import coding, subagents
from qi_core.testing import Call, ScriptedModel
from support import assert_valid, told

WRITE = Call("write", {"path": "made.txt", "content": "x"})
USED = {"prompt_tokens": 100, "completion_tokens": 10}


class Cast:
    """A model with a script for each agent, keyed by its first prompt. `lead` is the default."""

    provider, name, context_window = "test", "cast", None

    def __init__(self, *lead, price=None, **others):
        self.price = price
        self._lead = ScriptedModel(*lead)
        self._others = {name: ScriptedModel(*script) for name, script in others.items()}

    def __getitem__(self, name):
        """Return an agent's requests."""
        return self._others.get(name, self._lead).requests

    def stream(self, request):
        assert_valid(request.messages)
        prompts = (sent["content"] for sent in request.messages if sent["role"] == "user")
        first = next((prompt for prompt in prompts if not prompt.startswith("<")), "")
        return self._others.get(first, self._lead).stream(request)


def agent(prompt, **more):
    return Call("agent", {"prompt": prompt, "description": f"{prompt} task", **more})


def background(prompt, **more):
    return agent(prompt, run_in_background=True, **more)


def teammate(name, **more):
    return background(name, **{"name": name, "team_name": "crew", **more})


def message(to, text):
    return Call("send_message", {"to": to, "message": text})


def runtime_for(model, project, *plugins, teams=False, types=(), **options):
    extensions = [coding(), subagents(*types, teams=teams), *plugins]
    return Runtime(model=model, cwd=project, extensions=extensions, **options)


class AsksToWrite:
    """A plugin that makes every call of `write` wait for approval."""

    @hookimpl
    def qi_check_tool(self, call):
        return Ask("It writes.") if call.name == "write" else None


class Latch:
    """A model step that sets `reached`, waits until the test sets `open`, and returns `reply`."""

    def __init__(self, reply="late"):
        self.reached, self.open, self._reply = asyncio.Event(), asyncio.Event(), reply

    async def __call__(self, request):
        self.reached.set()
        await self.open.wait()
        return self._reply


def after(event, reply):
    """Return a model step that waits for an event, and then returns `reply`."""

    async def step(request):
        await event.wait()
        return reply

    return step


async def statuses(session):
    return [child.status for child in await Sessions(session.store).subagents(session.id)]


async def only_child(session):
    [child] = await Sessions(session.store).subagents(session.id)
    return child


def times_told(request, text):
    return told(request).count(text)


def git(folder, *arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


def make_repository(folder):
    (folder / "a.txt").write_text("one\n")
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    return folder
