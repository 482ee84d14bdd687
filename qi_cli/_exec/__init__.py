"""`qi exec`: one turn, for a program that was written to drive `codex exec`."""

import asyncio
import json
import signal
from argparse import Namespace
from functools import partial
from typing import Any

from qi_cli import _events, _output
from qi_cli._driven import ATTACHED, Targets
from qi_cli._exec import files, options
from qi_cli._exec.items import Items, Json, as_line, completed, failed
from qi_cli._exec.pipe import Pipe
from qi_cli._input import Input
from qi_cli._plans import plan_in
from qi_cli._unattended import on_signals, refuse
from qi_core import Prompt, Result, Run, Runtime, Session, Sessions, load_runtime
from qi_core.errors import InvalidInput, QiError, SessionNotFound
from qi_core.stores import MemoryStore
from qi_core.workspaces import SandboxWorkspace

_PATIENCE_SECONDS = 2


def run(arguments: Namespace) -> int:
    """Run the turn, and return the exit code."""
    turn = _Turn(arguments, pipe := Pipe())
    try:
        code = turn.run()
    except Exception as error:
        known = isinstance(error, QiError)  # only ours are known to hold no key
        turn.fail(str(error) if known else f"qi failed with {type(error).__name__}.")
        raise
    finally:
        is_read = pipe.close(_PATIENCE_SECONDS if turn.stopped_by else None)
    return code or (0 if is_read else 128 + signal.SIGPIPE)


class _Turn:
    def __init__(self, arguments: Namespace, pipe: Pipe) -> None:
        self.stopped_by: signal.Signals | None = None
        self._arguments, self._pipe = arguments, pipe
        self._given, self._targets = Input(), Targets()
        self._items: Items | None = None
        """There once the caller has heard that the turn has started."""
        self._run: Run[Any] | None = None

    def run(self) -> int:
        arguments = self._arguments
        images = [*map(files.image, arguments.image)]
        schema = files.schema(arguments.output_schema) if arguments.output_schema else None
        text = self._given.prompt(arguments.prompt, ATTACHED if images else "")
        plugins = [arguments.guard.witness, self._given, self._targets, options.Offer(arguments)]
        plugins.append(guard := options.NoUnconfinedCommands(arguments))
        runtime = load_runtime(**options.for_runtime(arguments), extensions=plugins)
        guard.applies &= not isinstance(runtime.workspace, SandboxWorkspace)
        return asyncio.run(self._turn(runtime, Prompt(text, attachments=images), schema))

    def fail(self, message: str) -> None:
        if self._items:
            self._send(*self._items.closing(), failed(message))
        else:
            self._send({"type": "error", "message": message})

    def _send(self, *events: Json) -> None:
        if self._arguments.json:
            self._pipe.put("".join(map(as_line, events)))

    def _stop(self, number: signal.Signals) -> None:
        self.stopped_by = self.stopped_by or number
        if self._run:
            self._run.abort()

    async def _turn(self, runtime: Runtime, prompt: Prompt, schema: Json | None) -> int:
        async with runtime:
            session = await self._session(runtime)
            on_signals(self._stop)
            self._send(
                {"type": "thread.started", "thread_id": session.id}, {"type": "turn.started"}
            )
            self._items = items = Items(runtime, session, self._targets)
            for text in await self._warnings(runtime):
                _output.say(text)
                self._send(items.warn(text))
            watching = asyncio.create_task(self._pipe.watch(partial(self._stop, signal.SIGPIPE)))
            try:
                result = await self._stream(runtime, session, items, prompt, schema)
            finally:
                watching.cancel()
            return self._end(items, result, is_typed=schema is not None)

    async def _session(self, runtime: Runtime) -> Session:
        arguments, sessions, session = self._arguments, runtime.sessions, None
        if arguments.thread is not None:
            session = await sessions.resolve(arguments.thread)
        elif arguments.last and not (session := await sessions.latest(cwd=runtime.workspace.root)):
            raise SessionNotFound("This folder has no session to resume. Leave out resume --last.")
        model = await runtime.model_for(session)  # a turn that cannot start must leave no session
        if arguments.base_url and model.provider != "openai-compatible":
            raise InvalidInput(
                f"openai_base_url does not apply to {model.provider}/{model.name}. "
                "Name a model of that server with -m."
            )
        if session and arguments.ephemeral:
            return await Sessions(MemoryStore()).fork(session, id=session.id, title=session.title)
        # The caller is given the id at once, so it must be good whatever happens next.
        return session or await sessions.new()

    async def _warnings(self, runtime: Runtime) -> list[str]:
        """Return what was asked for, and has no effect here."""
        arguments, found = self._arguments, []
        if arguments.network is False and not isinstance(runtime.workspace, SandboxWorkspace):
            found.append("network_access=false needs the sandbox. Commands have the network.")
        tools = (await runtime.preview()).tools if arguments.web_search == "live" else None
        if tools is not None and all(it.name != "web_search" for it in tools):
            found.append("There is no web search: it needs a key, and the network.")
        return found

    async def _stream(
        self, runtime: Runtime, session: Session, items: Items, prompt: Prompt, schema: Json | None
    ) -> Result[Any]:
        for text in await runtime.notices() if self._arguments.json else ():
            _output.say(text)
        async with runtime.stream(
            prompt,
            session=session,
            thinking=self._arguments.thinking,
            output_schema=schema,
            approve=refuse,
            wait_for_subagents=True,
        ) as self._run:
            if self.stopped_by:  # only now, so that the prompt is stored
                self._run.abort()
            async for event in self._run:
                self._send(*await items.of(event))
                if not self._arguments.json:
                    _events.as_progress(event)
            return await self._run.result()

    def _end(self, items: Items, result: Result[Any], *, is_typed: bool) -> int:
        answer = None
        if result.status == "completed":
            answer = json.dumps(result.output, ensure_ascii=False) if is_typed else result.text
        elif result.status == "paused" and not is_typed:
            answer = next(filter(None, map(plan_in, result.session.pending)), None)
        if not self._arguments.json and (shown := answer or result.text):
            shown = _output.inert(shown) if self._pipe.is_terminal else shown
            self._pipe.put(shown.removesuffix("\n") + "\n")
        if answer is None:
            why = result.notices[-1:] if result.status != "aborted" else ()
            self.fail(message := " ".join([f"The turn ended as {result.status}.", *why]))
            _output.say(message)
            return 128 + self.stopped_by if self.stopped_by else 1
        if path := self._arguments.output_last_message:
            files.replace(path, answer)
        # The caller takes the last message for the answer.
        last = [] if answer == items.message else [items.say(answer)]
        self._send(*items.closing(), *last, completed(result.usage))
        return 0
