"""`qi exec`: one turn, for a program that was written to drive `codex exec`."""

import asyncio
import json
import os
import signal
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qi_cli import _output
from qi_cli._driven import Replaced, load_options
from qi_cli._exec._items import Items, Json, as_line, completed, failed
from qi_cli._exec._pipe import Pipe
from qi_cli._input import Input
from qi_core import (
    Attachment,
    Deny,
    Limits,
    PendingCall,
    Prompt,
    Result,
    Runtime,
    Session,
    Sessions,
    Tool,
    hookimpl,
    load_runtime,
)
from qi_core.errors import InvalidInput, QiError, SessionNotFound
from qi_core.stores import MemoryStore

_SCHEMA_BYTES = 1_000_000
_PATIENCE_SECONDS = 2


def run(arguments: Namespace) -> int:
    """Run the turn, and return the exit code."""
    turn = _Turn(arguments, pipe := Pipe())
    try:
        code = asyncio.run(turn.run())
    except QiError as error:
        if not turn.has_failed:
            turn.send({"type": "error", "message": str(error)})
        raise
    finally:
        is_read = pipe.close(_PATIENCE_SECONDS if turn.stopped_by else None)
    return code or int(not is_read)


class _Offer:
    """The plugin that withholds what `--config` rules out."""

    def __init__(self, arguments: Namespace) -> None:
        self._only_looks = arguments.approval == "untrusted"  # nobody could approve the rest
        self._withheld = ("web_search",) if arguments.web_search == "disabled" else ()

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        allowed = (it for it in tools if it.read_only or not self._only_looks)
        return [it for it in allowed if it.name not in self._withheld]


def _unattended(call: PendingCall) -> Deny | None:
    """A plan waits, so that the next prompt can approve it."""
    if call.question is not None:
        return Deny(_output.NOBODY_ANSWERS)
    return None if _output.plan_in(call) is not None else Deny(_output.NOBODY_ALLOWS)


class _Turn:
    def __init__(self, arguments: Namespace, pipe: Pipe) -> None:
        self.stopped_by: signal.Signals | None = None
        self.has_failed = False
        """Whether the caller has been told so."""
        self._arguments, self._pipe = arguments, pipe
        self._replaced = Replaced()

    def send(self, *events: Json) -> None:
        if self._arguments.json:
            self._pipe.put("".join(map(as_line, events)))

    async def run(self) -> int:
        arguments, given = self._arguments, Input()
        images = [
            Attachment(os.path.basename(it), _read(it, Limits().prompt_image_bytes))
            for it in arguments.image
        ]
        schema = _schema(arguments.output_schema) if arguments.output_schema else None
        prompt = Prompt(given.prompt(arguments.prompt), attachments=images)
        plugins = [given, self._replaced, _Offer(arguments)]
        async with load_runtime(**_options(arguments), extensions=plugins) as runtime:
            session = await self._session(runtime)
            for notice in await self._notices(runtime):
                _output.say(notice)
            self.send({"type": "thread.started", "thread_id": session.id}, {"type": "turn.started"})
            items = Items(runtime, session, self._replaced)
            try:
                result = await self._stream(runtime, session, items, prompt, schema)
                answer = self._answer(result, schema is not None)
                if answer is not None and arguments.output_last_message:
                    _replace(arguments.output_last_message, answer)
            except QiError as error:
                self.send(*items.closing(), failed(str(error)))
                self.has_failed = True
                raise
            return self._end(items, result, answer)

    async def _session(self, runtime: Runtime) -> Session:
        arguments, sessions, session = self._arguments, runtime.sessions, None
        if arguments.thread is not None:
            session = await sessions.resolve(arguments.thread)
        elif arguments.last and not (session := await sessions.latest(cwd=runtime.workspace.root)):
            raise SessionNotFound("This folder has no session to resume. Leave out resume --last.")
        await runtime.model_for(session)  # a turn that cannot start must leave no session behind
        if session and arguments.ephemeral:
            return await Sessions(MemoryStore()).fork(session, id=session.id, title=session.title)
        # The caller is given the id at once, so it must be good whatever happens next.
        return session or await sessions.new()

    async def _notices(self, runtime: Runtime) -> list[str]:
        notices = [*await runtime.notices()]
        if self._arguments.web_search == "live":
            tools = (await runtime.preview()).tools
            if all(it.name != "web_search" for it in tools):
                notices.append("There is no web search: it needs a key, and the network.")
        return notices

    async def _stream(
        self, runtime: Runtime, session: Session, items: Items, prompt: Prompt, schema: Json | None
    ) -> Result[Any]:
        loop, told = asyncio.get_running_loop(), {*await runtime.notices()}
        async with runtime.stream(
            prompt,
            session=session,
            thinking=self._arguments.thinking,
            output_schema=schema,
            approve=_unattended,
            wait_for_subagents=True,
        ) as turn:

            def stop(number: signal.Signals) -> None:
                self.stopped_by = self.stopped_by or number
                turn.abort()

            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    loop.add_signal_handler(number, stop, number)
            watching = asyncio.create_task(self._pipe.watch(partial(stop, signal.SIGPIPE)))
            try:
                async for event in turn:
                    self.send(*await items.of(event))
                    if not (self._arguments.json or getattr(event, "text", None) in told):
                        _output.as_progress(event)
                return await turn.result()
            finally:
                watching.cancel()

    def _answer(self, result: Result[Any], is_typed: bool) -> str | None:
        if result.status == "paused":
            return next(filter(None, map(_output.plan_in, result.session.pending)), None)
        if result.status != "completed":
            return None
        return json.dumps(result.output, ensure_ascii=False) if is_typed else result.text

    def _end(self, items: Items, result: Result[Any], answer: str | None) -> int:
        if answer is None:
            why = result.notices[-1:] if result.status != "aborted" else ()
            message = " ".join([f"The turn ended as {result.status}.", *why])
            self.send(*items.closing(), failed(message))
            _output.say(message)
            return 128 + self.stopped_by if self.stopped_by else 1
        # The caller takes the last message for the answer.
        last = [] if answer == items.message else [items.say(answer)]
        self.send(*items.closing(), *last, completed(result.usage))
        if not self._arguments.json:
            shown = _output.inert(answer) if self._pipe.is_terminal else answer
            self._pipe.put(shown.removesuffix("\n") + "\n")
        return 0


def _options(arguments: Namespace) -> dict[str, Any]:
    sandbox = {"network": arguments.network, "required": False if arguments.sandbox else None}
    options = load_options(
        arguments, sandbox=sandbox, additionalDirectories=arguments.add_dir or None
    )
    if key := os.environ.get("CODEX_API_KEY"):
        os.environ["OPENAI_API_KEY"] = key
    if arguments.base_url:
        os.environ["OPENAI_BASE_URL"], options["provider"] = arguments.base_url, "openai"
    if arguments.ephemeral and not (arguments.thread or arguments.last):
        options["store"] = MemoryStore()
    return {
        **options,
        "cwd": arguments.cd or ".",
        "auto_title": False if arguments.ephemeral else None,
    }


def _read(path: str, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InvalidInput(f"{path} is past the limit of {limit:,} bytes. Give a smaller file.")
    return data


def _schema(path: str) -> Json:
    try:
        schema = json.loads(_read(path, _SCHEMA_BYTES))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--output-schema {path} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InvalidInput(f"--output-schema {path} must hold an object.")
    return schema


def _replace(path: str, text: str) -> None:
    """A reader finds the old file or the new one. A pipe or a device is just written to."""
    real = Path(os.path.realpath(path))
    try:
        if real.exists() and not real.is_file():
            real.write_text(text, "utf-8")
            return
        with tempfile.TemporaryDirectory(dir=real.parent) as folder:
            (new := Path(folder, "answer")).write_text(text, "utf-8")
            new.replace(real)
    except OSError as error:
        raise QiError(
            f"Cannot write {path}: {error.strerror}. The session has the answer."
        ) from None
