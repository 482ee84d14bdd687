"""Running a chat's turns, one at a time, and telling the user how they go."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from qi_core import events
from qi_core._messages import Prompt, TurnStatus
from qi_core._runtime.run import Run
from qi_core._session.transcript import subject_of
from qi_core._util.aio import call_off_loop
from qi_core.chat._desk import Desk
from qi_core.errors import ContextOverflow, ModelError, QiError
from qi_core.extensions._plan import SUGGESTION
from qi_core.models._litellm import LiteLLM, import_litellm

_WAITING = "Waiting for the model"


class Turns:
    """`stir` is called when a turn has ended, and when it has taken a steering message."""

    def __init__(self, desk: Desk, stir: Callable[[], None]) -> None:
        self._desk = desk
        self._stir = stir
        self._task: asyncio.Task[TurnStatus | None] | None = None
        self._run: Run | None = None
        self._steering: list[Prompt] = []
        """What no run has at present."""
        self._warming: asyncio.Future[object] | None = None
        self._tools: dict[str, str] = {}
        self._aborted = False

    @property
    def busy(self) -> bool:
        return self._task is not None

    @property
    def ending(self) -> bool:
        """Whether the turn is over, or has been told to stop."""
        return self._task is not None and (self._task.done() or self._aborted)

    @property
    def queued(self) -> list[str]:
        return [
            it.text for it in [*(self._run._controls.queue if self._run else ()), *self._steering]
        ]

    def start(self, prompt: Prompt | None) -> None:
        """Run a prompt, or with None the rest of the last turn."""
        self._desk.doing("turn", "Starting")
        self._task, self._aborted = asyncio.create_task(self._turn(prompt)), False
        self._task.add_done_callback(lambda _: self._stir())

    def steer(self, prompt: Prompt) -> None:
        if self._run and not (self._run._controls.closed or self._aborted):
            self._run.steer(prompt)
        else:
            self._steering.append(prompt)

    def withdraw(self) -> list[Prompt]:
        taken = [*(self._run._controls.withdraw() if self._run else ()), *self._steering]
        self._steering = []
        return taken

    def abort(self) -> None:
        if self._run:
            self._run.abort()
        elif self._task and not self._aborted:
            # Not before it has begun, or it could not give its prompt back.
            self._task.get_loop().call_soon(self._task.cancel)
        self._aborted = True

    async def finish(self) -> TurnStatus | None:
        """Wait for the turn, and return how it ended. With None, it failed."""
        if not (task := self._task):
            return None
        await asyncio.wait([task])
        self._task = None
        self._desk.doing("turn", "")
        return "aborted" if task.cancelled() else task.result()

    async def warm(self) -> None:
        """Load litellm while the user types, if the next request needs it."""
        with suppress(QiError):
            model = await self._desk.runtime.model_for(self._desk.session)
            if isinstance(model, LiteLLM) and not self._warming:
                self._warming = asyncio.ensure_future(call_off_loop(import_litellm))

    async def _turn(self, prompt: Prompt | None) -> TurnStatus | None:
        desk, session = self._desk, self._desk.session
        turns, status = session.usage().turns, None
        begin = partial(desk.runtime.stream, prompt) if prompt else desk.runtime.stream_resume
        try:
            if self._warming and not self._warming.done():
                waiting = desk.gist(prompt.text) if prompt else "/continue"
                desk.doing("turn", f"Loading litellm, before it sends: {waiting}")
                await asyncio.wait([self._warming])
            async with begin(session=session) as run:
                status = await self._follow(run)
        except Exception as error:
            await desk.live.catch_up()
            may_pass = isinstance(error, ModelError) and not isinstance(error, ContextOverflow)
            desk.fail(error, " /continue tries again." * may_pass)
        finally:
            if prompt and session.usage().turns == turns:  # it never reached the session
                desk.view.edit(prompt)
        return status

    async def _follow(self, run: Run) -> TurnStatus:
        self._run, early, self._steering = run, self._steering, []
        run._controls.hands_back_at_end = False  # steering stays stored while a dialog is open
        try:
            for prompt in early:
                self.steer(prompt)
            async for event in run:
                await self._desk.live.hear(event)
                self._note_activity(event)
                await self._hear(event)
            return (await run.result()).status
        finally:
            run._stop()
            # If the chat is being cancelled, nobody is left to take the steering back.
            left = run._controls.withdraw() if run._controls.closed else []
            self._run, self._steering = None, [*left, *self._steering]
            self._tools.clear()

    async def _hear(self, event: events.Event) -> None:
        desk = self._desk
        match event:
            case events.Notice(text=text) if text != SUGGESTION:  # which was put as a question
                desk.warn(text)
            case events.SubagentEvent(event=events.Notice(text=text)):
                desk.warn(f"{event.title}: {text}")
            case events.Retrying():
                desk.warn(f"{event.reason} Trying again in {event.delay:.0f} s.")
            case events.Compacted():
                before, after = event.tokens_before, event.tokens_after
                desk.say(f"Made room: from about {before:,} tokens to {after:,}.")
                desk.report(tokens=after)
            case events.TurnStart():
                desk.report(model=event.model)
                await desk.refresh_progress()
            case events.StepEnd(usage=used):
                if used.prompt_tokens:
                    desk.report(tokens=used.prompt_tokens + used.completion_tokens)
                await desk.refresh_progress()
            case (
                events.ToolEnd() | events.TitleSet() | events.SubagentEvent(event=events.StepEnd())
            ):
                await desk.refresh_progress()
            case events.Steered():
                self._stir()

    def _note_activity(self, event: events.Event) -> None:
        match event:
            case events.TurnStart() | events.Retrying() | events.Compacted():
                activity = _WAITING
            case events.ThinkingDelta():
                activity = "Thinking"
            case events.TextDelta():
                activity = "Writing"
            case events.Compacting():
                activity = "Summarising older history"
            case events.ToolStart():
                self._tools[event.call_id] = activity = f"Running {event.name}"
            case events.ToolEnd():
                self._tools.pop(event.call_id, None)
                activity = next(iter(self._tools.values()), _WAITING)
            case events.SubagentEvent(event=events.ToolStart() as call) if self._tools:
                activity = f"{event.title}: {call.name} {subject_of(call.arguments)}"
            case _:
                return
        self._desk.doing("turn", activity)
