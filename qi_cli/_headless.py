"""`qi -p`: one prompt in, one turn, one answer out."""

import asyncio
import json
import signal
from argparse import Namespace
from functools import partial

import attrs

from qi_cli import _events, _output
from qi_cli._flags import choose_session, load_options, set_mode, set_up
from qi_cli._input import Input
from qi_cli._plans import plan_in
from qi_cli._unattended import on_signals, refuse
from qi_core import (
    Deny,
    PendingCall,
    Prompt,
    Runtime,
    Session,
    hookimpl,
    load_runtime,
)
from qi_core.commands import Outcome
from qi_core.errors import QiError
from qi_core.events import Event

_PATIENCE_SECONDS = 3
_PAUSED = 3


def run(arguments: Namespace) -> int:
    """Run the turn, and return the exit code."""
    if arguments.dump_system_prompt:
        return asyncio.run(_dump(_runtime(arguments)))
    # Only the arguments can hold a command: what is piped in may be anyone's text.
    line = " ".join(arguments.prompt)
    if line.startswith("/") and (code := asyncio.run(_command(arguments, line))) is not None:
        return code
    runtime = _runtime(arguments, given := Input())
    return asyncio.run(_prompted(arguments, runtime, given.prompt(line)))


async def _dump(runtime: Runtime) -> int:
    async with runtime:
        preview = await runtime.preview()
        notices = await runtime.notices()
    for notice in [*notices, *preview.notices]:
        _output.say(notice)
    _output.show(preview.system_prompt)
    return 0


class _Progress:
    """Shows the waits of a command, which has no run to read events from."""

    on = True

    @hookimpl
    def qi_event(self, event: Event) -> None:
        if self.on:
            _events.as_notice(event)


async def _command(arguments: Namespace, line: str) -> int | None:
    """Run a slash command, or return None if the line is a prompt that starts with a slash."""

    def report(outcome: Outcome) -> None:
        if arguments.mode == "json":
            fields = {key: getattr(outcome, key) for key in ("text", "data", "notices", "failed")}
            _output.show_json({"kind": "command", "session_id": session.id, **fields})

    async with _runtime(arguments, progress := _Progress(), given := Input()) as runtime:
        if not await runtime.is_command(line):
            return None
        session = await choose_session(arguments, runtime, _output.say, needs_model=False)
        try:
            await set_up(arguments, runtime, session)
            outcome = await runtime.command(line, session=session)
        except QiError as error:
            report(Outcome(text=str(error), failed=True))
            raise
        report(outcome)
        if outcome.resume or outcome.prompt:
            progress.on = False
            for notice in outcome.notices if arguments.mode != "json" else ():
                _output.say(notice)
            prompt = outcome.prompt
            if prompt:
                prompt = attrs.evolve(prompt, text=given.prompt(prompt.text))
                # A model that the flags name wins over the command's.
                prompt = attrs.evolve(prompt, model=None) if arguments.model else prompt
            return await _turn(arguments, runtime, session, prompt)
    if arguments.mode != "json":
        _output.show_outcome(outcome)
    if outcome.confirm:
        _output.say(f"Nothing was changed. To go ahead, run: {outcome.confirm.command}")
    if session.entries and not session.stored and not arguments.no_session:
        _output.say("That was for a new session, which is not kept. Add -c or --session-id ID.")
    return int(outcome.failed)


def _runtime(arguments: Namespace, *plugins: object) -> Runtime:
    return load_runtime(**load_options(arguments, *plugins))


async def _prompted(arguments: Namespace, runtime: Runtime, prompt: str) -> int:
    async with runtime:
        session = await choose_session(arguments, runtime, _output.say)
        await set_mode(arguments, runtime, session)
        return await _turn(arguments, runtime, session, prompt)


async def _turn(
    arguments: Namespace, runtime: Runtime, session: Session, prompt: str | Prompt | None
) -> int:
    """Run a prompt, or with None the rest of the session's last turn."""
    draw = (
        [_events.as_json] if arguments.mode == "json" else [_events.as_answer(), _events.as_notice]
    )
    if arguments.verbose:
        draw.append(_events.as_trace)
    loop, signals = asyncio.get_running_loop(), list[int]()
    earlier = {call.id for call in session.pending}

    async def unattended(call: PendingCall) -> Deny | None:
        """What a later `qi -p` can decide is left to wait, but for a question that is new."""
        is_new_question = call.question is not None and call.id not in earlier
        return refuse(call) if is_new_question or arguments.no_session else None

    start = partial(runtime.stream, prompt) if prompt else runtime.stream_resume
    async with start(
        session=session, thinking=arguments.thinking, approve=unattended, wait_for_subagents=True
    ) as turn:

        def interrupt(number: signal.Signals) -> None:
            signals.append(number)
            turn.abort()
            # Once there has been time to end the commands, another signal ends us at once.
            loop.call_later(_PATIENCE_SECONDS, signal.signal, number, signal.SIG_DFL)

        on_signals(interrupt)
        async for event in turn:
            for show in draw:
                show(event)
        result = await turn.result()
    if result.status == "paused":
        _show_pause(session, arguments)
        return _PAUSED
    if result.status != "completed" and not arguments.no_session:
        await _tell_of_unfinished(runtime, session)
    return 128 + signals[0] if signals else int(result.status != "completed")


def _show_pause(session: Session, arguments: Namespace) -> None:
    """Show each waiting call whole, since the user is to decide on it. A plan is a result."""
    for call in session.pending:
        if (plan := plan_in(call)) is None:
            asks = json.dumps(call.question or call.arguments, ensure_ascii=False)
            why = f" ({_output.one_line(call.reason)})" if call.reason else ""
            whose = f" of subagent {call.subagent}" if call.subagent else ""
            _output.put_error(f"qi: {call.id}{whose} waits: {call.name} {asks}{why}")
        elif arguments.mode != "json":
            _output.show(plan)
    if arguments.no_session:
        return _output.say("With --no-session, this plan cannot be approved later.")
    command = f"qi -p --session {session.id}"
    command += f" --sandbox {arguments.sandbox}" if arguments.sandbox else ""
    if plan_in(first := session.pending[0]) is not None:
        return _output.say(
            f"The plan waits. Run: {command} /approve-plan, or /revise-plan FEEDBACK"
        )
    verb = "/approve [ID|all]" if first.question is None else "/answer TEXT"
    return _output.say(
        f"Paused. Here, with the same flags, run: {command} {verb}, or /deny [ID|all] [REASON]"
    )


async def _tell_of_unfinished(runtime: Runtime, session: Session) -> None:
    if left := [it.id for it in await runtime.subagents(session).list() if it.report is None]:
        _output.say(f"These subagents have not finished: {', '.join(left)}. See /agents.")
