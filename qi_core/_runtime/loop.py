"""The loop: ask the model, run its calls, and ask again, storing each thing before acting on it."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs

from qi_core._hooks.specs import Stop
from qi_core._messages import CUT_ENDINGS, Reply, TurnStatus, shorten
from qi_core._runtime import output as _output
from qi_core._runtime import prompting, turn_start
from qi_core._runtime.approver import consult
from qi_core._runtime.budget import Meter, check_priced
from qi_core._runtime.compaction import Compactor
from qi_core._runtime.event_bus import Feed
from qi_core._runtime.gate import Gate
from qi_core._runtime.model_call import Replies, why_cut
from qi_core._runtime.model_choice import changes
from qi_core._runtime.queue import Controls, Queued
from qi_core._runtime.request import Window
from qi_core._runtime.side_calls import during_turn
from qi_core._runtime.subagents.supervisor import Family, Patron
from qi_core._runtime.subagents.task import Job
from qi_core._runtime.terms import Terms, overlay
from qi_core._runtime.text_calls import notice_of_call_in
from qi_core._session import entry_format
from qi_core._session.entry_format import qi_fields
from qi_core._session.pending import OpenStep, PendingCall
from qi_core._session.usage import BranchTotals, unbilled, with_turn_usage
from qi_core._tools import Tool
from qi_core._util.aio import describe
from qi_core._util.json import Json, as_text
from qi_core.errors import NoOutput, QiError
from qi_core.events import Prompted, Steered, ToolPending

_GO_ON = "Your reply was interrupted. Go on from where it stopped."
_SMALLER = (
    "Your reply was cut off by the output limit, and none of its tool calls ran. "
    "Go on from where it stopped, in smaller steps."
)
_AGAIN = "Your reply was interrupted. Give it again, whole."
_REASON_CHARS = 2000
_LINGERING = ("paused", "limit")
"""After these, a turn that waits for its subagents lets them get as far as they can."""
_SUPERSEDED = "the user sent a new message instead."


class Turn:
    """One prompt and all that follows from it. The caller holds the session's lease."""

    def __init__(
        self,
        window: Window,
        feed: Feed,
        controls: Controls,
        terms: Terms,
        family: Family,
        job: Job | None,
    ) -> None:
        """`job` is what runs it, if it is a subagent's."""
        self.window = window
        self.text = ""
        """The model's latest answer, whole or not."""
        self.output: Any = None
        self.status: TurnStatus | None = None
        """How the turn has ended. From then on, an abort changes nothing."""
        self._feed = feed
        self._controls = controls
        self._terms = terms
        self._family = family
        self._job = job
        self._hooks = window.agent.hooks
        self._ctx = window.ctx
        self._log = window.ctx.session._log
        self._compactor = Compactor(window)
        self._replies = Replies(window, self._compactor, feed, self._check_abort)
        self._before: list[Json] = []
        """The entries that the turn had before it was resumed."""
        self._start = len(self._log.tree)
        self._meter = Meter(None, (), (), 0)
        self._is_prepared = False
        self._is_open = False
        """Whether this run has stored the turn's prompt, or its resumption."""
        self._reason = ""
        """Why the turn has ended, as the user was told."""
        self._has_answer = False
        """Whether it was resumed with an answer that the plugins have still to accept."""

    def entries(self) -> list[Json]:
        return self._before + self._log.tree.data[self._start :]

    @property
    def answered(self) -> bool:
        """Whether the turn has completed, and not before this run."""
        return self.status == "completed" and len(self._log.tree) > self._start

    async def begin(self, message: Queued) -> None:
        """Store the prompt, and close the calls that were waiting."""
        await self._controls.attach(self.window)
        if message.recovered:  # it is to run with the options of the run that queued it
            self._terms = self._terms.continuing(turn_start.last_turn(self._log))
        if (prompt := await self._controls.accept(message)) is None:
            self.status = "blocked"
            return
        await self._prepare()
        if (step := self._log.open_step()).paused or step.delegated:
            answered = await prompting.replies(self.window, prompt.text, step.pending())
            if answered is None:
                self._announce()
                self.status = "paused"
                return
            unrun = [it.name for it in step.to_run() if it.id not in answered]
            unrun += [
                it.name for it in self._log.pending() if it.subagent in step.delegated.values()
            ]
            if names := ", ".join(unrun):
                self._ctx.notify(f"The new prompt denies what had not run: {names}.")
            await self._gate(step).dismiss(_SUPERSEDED, answered)
            self._start = len(self._log.tree)
        if not self._job:  # before the prompt, since a model answers what it read last
            await self._receive()
            await self._family.bill()
        if message not in self._controls.queue:
            await self._clear_recovered()
        with self._controls.storing(message):
            await self._open(prompt.entry(**self._terms.stored(), **self._controls.marks(message)))
            self._feed.emit(prompt.event(Prompted, self._log.id))

    async def _clear_recovered(self) -> None:
        """Before a new prompt, deal with the messages that a killed run has left queued."""
        for text in self._controls.drop_recovered_follow_ups():
            self._ctx.notify(f"The new prompt replaces a follow-up that never ran: {text:.200}")
        if any(message.recovered for message in self._controls.queue):
            await self._steer()

    async def resume(self) -> None:
        """Take up the last turn, unless it has its answer or can only go on waiting."""
        self._before = turn_start.last_turn(self._log)
        await self._controls.attach(self.window)
        has_new_terms = self._terms.budget or self._terms.output or self._terms.waits is False
        # Appending first fences a holder that only stalled.
        drafts = [entry_format.resumed(**self._terms.stored())]
        self._terms = self._terms.continuing(self._before)
        if answer := turn_start.last_answer(self._before):
            drafts += self._take_up(answer)
        if self.status and not (self._log.open_subagents() or self._controls.queue):
            return
        if self._terms.has_context is None:
            turn_start.check_context(self._before)
        if not self._terms.workspace_chosen:
            root, confined = self._ctx.workspace.root, self._terms.confinement
            turn_start.check_workspace(root, confined, self._before, self._log.open_step())
        if (lingers := await self._resume_subagents()) and self.status:
            self.status, self._has_answer = None, True
        if self.status:
            return
        if self._log.waits() and not (self._terms.approve or lingers):
            if has_new_terms:
                await self._log.append(*drafts)
            self._announce()
            self.status = "paused"
            return
        if (step := self._log.open_step()).to_run():
            known, offered = await self.window.offer()
            turn_start.check_tools({*known, *offered}, step)
        await self._prepare()
        await self._open(*drafts)

    async def _resume_subagents(self) -> bool:
        """Set them to work, and say whether the turn has to wait for any."""
        if not self._log.open_subagents():
            return False
        await self._prepare()
        busy = await self._family.tend()
        return bool(self._terms.waits) and (busy or self._family.unsettled)

    def _take_up(self, answer: Json) -> list[Json]:
        """Return the prompt that a stored answer calls for, if any."""
        text = "" if qi_fields(answer).get("empty") else as_text(answer.get("content"))
        if qi_fields(answer).get("interrupted"):
            prompt = _AGAIN if self._terms.output else _GO_ON
            return [entry_format.user_message(prompt, injected_by="qi_core.resume")] if text else []
        if qi_fields(answer).get("finish_reason") == "length":
            prompt = _AGAIN if self._terms.output else _SMALLER
            return [entry_format.user_message(prompt, injected_by="qi_core.resume")]
        self.text = text
        if qi_fields(answer).get("finish_reason") == "content_filter":
            self._end("blocked", why_cut(qi_fields(answer)))
            return []
        if retry := self._check_output():
            return [retry]
        self._has_answer = turn_start.awaits_plugins(answer, self._before)
        self.status = None if self._has_answer else "completed"
        return []

    async def loop(self) -> None:
        """Take steps until there is a status. Cancel this to abort, and then call `close`."""
        async with during_turn(self._hooks, self._ctx), self._meter.deadline():
            await self.window.instruct()
            await self._steps()
            await self.window.tell_news()
            if self.status == "completed" and not (self._job or self._meter.spent()):
                await self._compactor.after_turn()
            if self._terms.waits and self.status in _LINGERING:
                await self._family.settle()
            self._announce()
        if not self.status:
            self._end("limit", self._meter.out_of_time())

    async def close(self, error: Exception | None = None) -> None:
        """Store what the model had said and how the turn ended, unless it has its answer."""
        if self._is_open and self.status != "completed":
            await self._keep_partial()
            if error or self.status != "paused":
                await self._log.append(self._ending(error))
        if self._family.parent is self._log:
            await self._family.bill()

    async def _keep_partial(self) -> None:
        step = self._log.open_step()
        if not (step.held() or step.delegated):  # only a decision or a new prompt may end those
            reply, own = self._replies.partial(), BranchTotals.of(unbilled(self._unanswered()))
            if reply.text or reply.thinking or own.counts["steps"]:
                await self._answer(reply)

    def _ending(self, error: Exception | None) -> Json:
        status, why = self.status or "aborted", {"reason": self._reason or "Its host stopped it."}
        if error:
            why = {"reason": _why_failed(error), "error": _public_class(error)}
        why["reason"] = shorten(self._ctx.mask(why["reason"]), _REASON_CHARS)
        return entry_format.turn_end("failed" if error else status, self._meter.elapsed, **why)

    async def _steps(self) -> None:
        output = self._terms.output
        facts: Mapping[str, str] = {_output.FACT: output.fact if output else ""}
        if (step := self._log.open_step()).calls:
            if reason := self._meter.out_of_time():
                return self._end("limit", reason)
            await self.window.refresh()
            await self._run_calls(step)
        elif self._has_answer:
            await self._after_answer()
        while not self.status and await self._may_go_on():
            await self._receive()
            await self._steer()
            await self.window.refresh()
            await self.window.tell_facts(facts)
            await self.window.tell_news()
            facts = {}
            count = len(self._log.tree)
            await self._compactor.before_request()
            if len(self._log.tree) > count:
                await self._controls.collect()
            if self._controls.steering():
                continue  # it came during a summary, and is still in time for this request
            reply = await self._replies.reply()
            await self._store(reply, self.window.tools)
            if reply.calls:
                await self._run_calls(OpenStep(reply.calls))
            elif status := CUT_ENDINGS.get(reply.finish_reason):
                self._end(status, why_cut(entry_format.step(reply, self.window.history.model)))
            else:
                await self._after_answer()
        return None

    async def _may_go_on(self) -> bool:
        if self._feed.full:
            await self._feed.room()
        if reason := self._meter.spent():
            self._end("limit", reason)
            return False
        for guard in self._hooks["qi_check_step"]:
            if isinstance(answer := await guard(ctx=self._ctx), Stop):
                self._end("blocked", answer.reason)
                return False
        return True

    async def _run_calls(self, step: OpenStep) -> None:
        """A decision from the callback is stored and read back, as one from elsewhere would be."""
        while True:
            await (gate := self._gate(step)).run()
            if gate.stop:
                self._end("blocked", gate.stop.reason)
            if not gate.held:
                return None
            attended = [it.id for it in gate.held if it.id in gate.delegated]
            if gate.asked or (attended and not step.paused):
                await self._log.append(
                    entry_format.paused(gate.asked, self._meter.elapsed, attended)
                )
            if attended and not self._log.waits():  # decided while a call beside it ran
                step = self._log.open_step()
                continue
            first, decision = next(iter(self._announce()), None), None
            # A subagent has put its own calls to the callback.
            if self._terms.approve and first and first.subagent == self._log.owner_key:
                with self._meter.stopped(), self._holding_up():
                    decision = await consult(self._terms.approve, first, self._ctx)
            if not decision:
                return self._end("paused")
            self._check_abort()
            await self._log.append(decision)
            step = self._log.open_step()

    async def _after_answer(self) -> None:
        """End the turn, unless the user, the type of the output or a plugin has more to say."""
        if await self._steer() or await self._hear_out():
            return None
        if retry := self._check_output():
            return await self._log.append(retry)
        for hook in self._hooks["qi_turn_end"]:
            if isinstance(prompt := await hook(text=self.text, ctx=self._ctx), Stop):
                self._end("blocked", prompt.reason)
                break
            if prompt:
                return await self._log.append(
                    entry_format.user_message(prompt, injected_by=hook.plugin)
                )
        self.status = self.status or "completed"
        if self.status == "completed" and (self._has_answer or self._hooks["qi_turn_end"]):
            await self._log.append(entry_format.turn_end(self.status, self._meter.elapsed))
        return None

    async def _receive(self) -> bool:
        """Store what other agents have said, and say whether there was anything."""
        return await (self._job.receive(self._feed) if self._job else self._family.receive())

    async def _hear_out(self) -> bool:
        """Say whether an answer does not end the turn, as there is news or a subagent waits."""
        if not self._terms.waits:
            return bool(self._job) and await self._receive()
        if await self._family.listen(self._steer):
            return True
        if self._announce():
            self._end("paused")
        return bool(self.status)

    def _holding_up(self) -> AbstractContextManager[None]:
        """While a foreground subagent waits for a decision, so does its parent."""
        job = self._job
        return job.above().stopped() if job and job.foreground else nullcontext()

    async def _steer(self) -> bool:
        """Store the steering messages, and say whether there were any."""
        steered = False
        await self._controls.collect()
        while message := self._controls.steering():
            prompt = await self._controls.accept(message)
            with self._controls.storing(message):
                if prompt is not None:
                    marks = self._controls.marks(message)
                    await self._log.append(prompt.entry(steers=True, **marks))
                    self._feed.emit(prompt.event(Steered, self._log.id))
                    steered = True
        return steered

    def _check_output(self) -> Json | None:
        """Take the output from the answer, or return the prompt that asks for another try."""
        if not (output := self._terms.output):
            return None
        try:
            self.output = output.parse(self.text)
        except ValueError as problem:
            tries = 1 + sum(data.get("injected_by") == _output.RETRY for data in self.entries())
            if tries >= self._ctx.limits.output_tries:
                raise NoOutput(
                    f"No answer fitted output= in {tries} tries. The last one: {problem}. "
                    "Send a new prompt, with a simpler type or another model, or raise "
                    "Limits.output_tries."
                ) from None
            self._ctx.notify(f"The answer does not fit output=, and is asked for again: {problem}.")
            return entry_format.user_message(output.retry(problem), injected_by=_output.RETRY)
        return None

    async def _prepare(self) -> None:
        if self._is_prepared:
            return
        job, entries, self._is_prepared = self._job, self._log.tree.data, True
        budget = overlay(None if job else self.window.agent.budget, self._terms.budget)
        if binding := job.above().budget if job else budget:
            await check_priced(self.window, binding)
        self._meter = Meter(budget, self._before, entries, self._start, job.above if job else None)
        if job:
            job.meter = self._meter
        patron = Patron(self.window, self._feed, self._meter, self._terms, bool(self._before))
        self._family.enter(patron)
        self._controls.on_add = self._family.stirred.set
        self._check_abort()
        if self._ctx.session.cwd is None:
            await self._log.update({"cwd": self._ctx.workspace.root}, only_if={"cwd": None})

    async def _open(self, *drafts: Json) -> None:
        """Store the entries that begin or resume the turn, and with them a reserved session."""
        ctx, terms = self._ctx, self._terms
        settings = changes(
            ctx.session,
            ctx.model,
            ctx.thinking,
            chosen=terms.level_chosen,
            model_given=terms.model_given,
        )
        self._is_open = True
        try:
            await self._log.append(*([] if terms.model else settings), *drafts)
        finally:  # also after an abort, for which the append has waited
            if not self._log.failure:
                await self._log.save()

    def _end(self, status: TurnStatus, reason: str | None = None) -> None:
        self.status = status
        if reason:
            self._reason = reason
            self._ctx.notify(reason)

    def _check_abort(self) -> None:
        self._controls.check_abort()
        if self._meter.expired:
            raise asyncio.CancelledError

    def _gate(self, step: OpenStep) -> Gate:
        return Gate(step, self.window, self._check_abort, self._meter, self._family)

    def _announce(self) -> list[PendingCall]:
        """Return the calls that wait, having reported each once."""
        pending = self._log.pending()
        for call in pending:
            fields = attrs.asdict(call, recurse=False)
            id = fields.pop("id")
            self._feed.announce(ToolPending(session_id=self._log.id, call_id=id, **fields))
        return pending

    async def _store(self, reply: Reply, tools: Mapping[str, Tool]) -> None:
        if reply.calls:
            model = self.window.history.model
            reply.notes["elapsed"] = self._meter.elapsed
            unrecorded = [name for name, it in tools.items() if it.read_only and not it.approval]
            step = entry_format.narration(reply, model, unrecorded)
            await self._log.append(*entry_format.thinking(reply, model), step)
        else:
            await self._answer(reply)
        self._feed.emit(self._replies.step_end(reply))
        if reply.calls or reply.finish_reason in CUT_ENDINGS:
            return
        if not reply.text.strip():
            self._ctx.notify("The model ended its turn without any text.")
        elif notice := notice_of_call_in(reply.text, tools):
            self._ctx.notify(notice)

    async def _answer(self, reply: Reply) -> None:
        model = self.window.history.model
        reply.notes["elapsed"] = self._meter.elapsed
        if self._hooks["qi_turn_end"]:
            reply.notes["provisional"] = True
        answer = with_turn_usage(entry_format.answer(reply, model), self._unanswered())
        self.text = reply.text
        await self._log.append(*entry_format.thinking(reply, model), answer)

    def _unanswered(self) -> list[Json]:
        """Return the entries whose usage no answer carries yet."""
        entries = self.entries()
        answers = [place for place, data in enumerate(entries) if turn_start.is_answer(data)]
        return entries[answers[-1] + 1 :] if answers else entries


def _public_class(error: Exception) -> str:
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == QiError.__module__)
    return next(kinds, type(error)).__name__


def _why_failed(error: Exception) -> str:
    """Return an error's message for the log, without the text of an error in someone's own code.

    Such a text may hold a key that no masker knows. The caller still gets all of it.
    """
    if not isinstance(error, QiError):
        return f"An unexpected {type(error).__name__} ended the turn."
    cause = error.__cause__
    while isinstance(cause, QiError):
        cause = cause.__cause__
    return str(error).replace(describe(cause), type(cause).__name__) if cause else str(error)
