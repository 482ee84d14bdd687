"""`qi exec`: one turn, for a program that was written to drive `codex exec`.

`options` maps Codex's flags to a runtime, `files` reads and writes the files that they name,
`items` translates events to Codex's, and `pipe` writes to the caller.
"""

import asyncio
import json
import signal
from argparse import Namespace
from functools import partial
from typing import Any

from qi_cli import _events, _output
from qi_cli._exec import files, options
from qi_cli._exec.items import ItemTranslator, JsonObject, to_line, turn_completed, turn_failed
from qi_cli._exec.pipe import OutputPipe
from qi_cli._input import Input
from qi_cli._plans import plan_in
from qi_cli._protocols import ATTACHMENTS_ONLY, Targets
from qi_cli._unattended import deny_unless_plan, handle_stop_signals
from qi_core import Prompt, Result, Run, Runtime, Session, Sessions, load_runtime
from qi_core.errors import InvalidInput, QiError, SessionNotFound
from qi_core.stores import MemoryStore
from qi_core.workspaces import SandboxWorkspace

_FLUSH_SECONDS_AFTER_SIGNAL = 2


def run(arguments: Namespace) -> int:
    """Run the turn, and return the exit code."""
    pipe = OutputPipe()
    turn = _ExecTurn(arguments, pipe)
    try:
        code = turn.run()
    except Exception as error:
        # Only the message of a QiError is known to contain no key.
        is_safe = isinstance(error, QiError)
        turn.send_failure(str(error) if is_safe else f"qi failed with {type(error).__name__}.")
        raise
    finally:
        is_delivered = pipe.close(_FLUSH_SECONDS_AFTER_SIGNAL if turn.stop_signal else None)
    if code == 0 and not is_delivered:
        return 128 + signal.SIGPIPE
    return code


class _ExecTurn:
    """One run of `qi exec`, from loading the runtime to sending the last event."""

    def __init__(self, arguments: Namespace, pipe: OutputPipe) -> None:
        self.stop_signal: signal.Signals | None = None
        self._arguments = arguments
        self._pipe = pipe
        self._targets = Targets()
        self._items: ItemTranslator | None = None
        """None until `turn.started` has been sent."""
        self._run: Run[Any] | None = None

    def run(self) -> int:
        arguments = self._arguments
        images = [files.read_image(path) for path in arguments.image]
        schema = files.read_schema(arguments.output_schema) if arguments.output_schema else None
        user_input = Input()
        text = user_input.read_prompt(arguments.prompt, ATTACHMENTS_ONLY if images else "")
        command_guard = options.NoUnconfinedCommands(arguments)
        plugins = [
            arguments.crash_guard.context,
            user_input,
            self._targets,
            options.Offer(arguments),
            command_guard,
        ]
        runtime = load_runtime(**options.runtime_options(arguments), extensions=plugins)
        if isinstance(runtime.workspace, SandboxWorkspace):
            command_guard.enabled = False
        return asyncio.run(self._run_turn(runtime, Prompt(text, attachments=images), schema))

    def send_failure(self, message: str) -> None:
        if self._items:
            self._send(*self._items.close_open_items(), turn_failed(message))
        else:
            self._send({"type": "error", "message": message})

    def _send(self, *events: JsonObject) -> None:
        if self._arguments.json:
            self._pipe.write("".join(map(to_line, events)))

    def _stop(self, number: signal.Signals) -> None:
        self.stop_signal = self.stop_signal or number
        if self._run:
            self._run.abort()

    async def _run_turn(self, runtime: Runtime, prompt: Prompt, schema: JsonObject | None) -> int:
        async with runtime:
            session = await self._open_session(runtime)
            handle_stop_signals(self._stop)
            self._send(
                {"type": "thread.started", "thread_id": session.id}, {"type": "turn.started"}
            )
            self._items = items = ItemTranslator(runtime, session, self._targets)
            for text in await self._find_ineffective_options(runtime):
                _output.print_notice(text)
                self._send(items.warning(text))
            watcher = asyncio.create_task(self._pipe.watch(partial(self._stop, signal.SIGPIPE)))
            try:
                result = await self._stream(runtime, session, items, prompt, schema)
            finally:
                watcher.cancel()
            return self._finish(items, result, has_schema=schema is not None)

    async def _open_session(self, runtime: Runtime) -> Session:
        arguments = self._arguments
        session = None
        if arguments.thread is not None:
            session = await runtime.sessions.resolve(arguments.thread)
        elif arguments.last:
            session = await runtime.sessions.latest(cwd=runtime.workspace.root)
            if not session:
                raise SessionNotFound(
                    "This folder has no session to resume. Leave out resume --last."
                )
        # This comes first, since a turn that cannot start must leave no session behind.
        model = await runtime.model_for(session)
        if arguments.base_url and model.provider != "openai-compatible":
            raise InvalidInput(
                f"openai_base_url does not apply to {model.provider}/{model.name}. "
                "Name a model of that server with -m."
            )
        if session and arguments.ephemeral:
            return await Sessions(MemoryStore()).fork(session, id=session.id, title=session.title)
        # The caller gets the id at once, so the session must be stored whatever happens next.
        return session or await runtime.sessions.new()

    async def _find_ineffective_options(self, runtime: Runtime) -> list[str]:
        """Return a warning for each option that was given but has no effect here."""
        warnings = []
        if self._arguments.network is False and not isinstance(runtime.workspace, SandboxWorkspace):
            warnings.append("network_access=false needs the sandbox. Commands have the network.")
        if self._arguments.web_search == "live":
            preview = await runtime.preview()
            if all(tool.name != "web_search" for tool in preview.tools):
                warnings.append("There is no web search: it needs a key, and the network.")
        return warnings

    async def _stream(
        self,
        runtime: Runtime,
        session: Session,
        items: ItemTranslator,
        prompt: Prompt,
        schema: JsonObject | None,
    ) -> Result[Any]:
        if self._arguments.json:
            for text in await runtime.notices():
                _output.print_notice(text)
        async with runtime.stream(
            prompt,
            session=session,
            thinking=self._arguments.thinking,
            output_schema=schema,
            approve=deny_unless_plan,
            wait_for_subagents=True,
        ) as run:
            self._run = run
            if self.stop_signal:  # An earlier signal takes effect now that the prompt is stored.
                run.abort()
            async for event in run:
                self._send(*await items.translate(event))
                if not self._arguments.json:
                    _events.print_progress(event)
            return await run.result()

    def _finish(self, items: ItemTranslator, result: Result[Any], *, has_schema: bool) -> int:
        """Send the answer or the failure, and return the exit code."""
        answer = _answer_of(result, has_schema=has_schema)
        text = answer or result.text
        if text and not self._arguments.json:
            if self._pipe.is_terminal:
                text = _output.escape_controls(text)
            self._pipe.write(text.removesuffix("\n") + "\n")
        if answer is None:
            message = f"The turn ended as {result.status}."
            if result.notices and result.status != "aborted":
                message += f" {result.notices[-1]}"
            self.send_failure(message)
            _output.print_notice(message)
            return 128 + self.stop_signal if self.stop_signal else 1
        if path := self._arguments.output_last_message:
            files.write_answer(path, answer)
        # The caller treats the last message as the answer.
        last_message = [] if answer == items.last_message else [items.message(answer)]
        self._send(*items.close_open_items(), *last_message, turn_completed(result.usage))
        return 0


def _answer_of(result: Result[Any], *, has_schema: bool) -> str | None:
    """Return a turn's answer, or None if the turn failed. A submitted plan counts as an answer."""
    if result.status == "completed":
        return json.dumps(result.output, ensure_ascii=False) if has_schema else result.text
    if result.status == "paused" and not has_schema:
        for call in result.session.pending:
            if plan := plan_in(call):
                return plan
    return None
