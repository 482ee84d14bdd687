"""A host that makes a new runtime for each action, so that only its store carries state over."""

import copy

from qi_core import Compaction, Runtime, Sessions
from qi_core.errors import StoreError
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel
from support import Turn, assert_valid, notices_in, results, told


class Host:
    """Works on one session, with a new runtime and new plugins each time."""

    def __init__(self, project, *makers, store=None, **options):
        """Each of `makers` returns a plugin. `options` are for `Runtime`."""
        self._makers = makers
        self._options = {"cwd": project, **options}
        self.sessions = Sessions(store or MemoryStore())
        self.id = None

    async def session(self):
        self.id = self.id or (await self.sessions.new()).id
        return await self.sessions.open(self.id)

    def _runtime(self, model):
        return Runtime(model=model, extensions=[make() for make in self._makers], **self._options)

    async def run(self, prompt, *script, **model_options):
        """Run a turn on a scripted model, or resume the last turn if `prompt` is None."""
        model, session = ScriptedModel(*script or ["done"], **model_options), await self.session()
        async with self._runtime(model) as runtime:
            start = runtime.stream_resume if prompt is None else runtime.stream
            async with start(*filter(None, [prompt]), session=session) as run:
                notices = notices_in([event async for event in run])
                result = await run.result()
        for request in model.requests:
            assert_valid(request.messages)
        return Turn(model.requests, notices, result)

    async def call(self, name, /, **arguments):
        """Run a turn with one call, and return its result."""
        return (await self.calls(Call(name, arguments)))[0]

    async def calls(self, *calls):
        """Run a turn with these calls, a step each, and return what the model got."""
        turn = await self.run("go", *(Reply(calls=[call]) for call in calls), "done")
        seen = [
            message["content"]
            for message in turn.requests[-1].messages
            if message["role"] == "tool"
        ]
        assert len(seen) == len(results(turn.result.session))
        return seen[-len(calls) :]

    async def command(self, line):
        async with self._runtime(ScriptedModel()) as runtime:
            return await runtime.command(line, session=await self.session())

    async def compact(self):
        """Have all but the last step summarised, and return what the summariser read."""
        options = {**self._options, "compaction": Compaction(keep_recent_tokens=1)}
        async with Runtime(model=(model := ScriptedModel("Summary.")), **options) as runtime:
            await runtime.compact(await self.session())
        return told(model.requests[0])

    async def fork(self):
        """Return a host with a copy of the session, and delete the original."""
        other = copy.copy(self)
        other.id = (await self.sessions.fork(await self.session())).id
        await self.sessions.delete(self.id)
        return other


class FailingStore(MemoryStore):
    """Refuses the next append that has an entry of the type in `fails_at`."""

    fails_at = None

    async def append(self, id, entries, **options):
        if any(entry["type"] == self.fails_at for entry in entries):
            self.fails_at = None
            raise StoreError("The disk is full.")
        return await super().append(id, entries, **options)
