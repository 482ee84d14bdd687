"""The loop: ask the model, run its calls, and ask again, storing each thing before acting on it."""

from collections.abc import Awaitable, Callable, Mapping

import attrs

from qi_core import _entries
from qi_core._context import Context
from qi_core._entries import Tally
from qi_core._history import History
from qi_core._hooks import Hooks, Stop
from qi_core._json import Json, clean
from qi_core._limits import Retry
from qi_core._messages import Reply, Request, Status, Usage
from qi_core._model import full_name
from qi_core._runtime._feed import Feed
from qi_core._runtime._gate import Gate
from qi_core._runtime._side import during_turn
from qi_core._tools import Tool, index_tools
from qi_core.errors import ModelError
from qi_core.events import Retrying, StepEnd, TextDelta, ThinkingDelta
from qi_core.models._exchange import Exchange

_CUT_SHORT = {
    "length": "The reply was cut off by the model's output limit or context window.",
    "content_filter": "The reply was cut off by the provider's content filter.",
}


@attrs.frozen(kw_only=True)
class Agent:
    """What all the turns of a runtime share."""

    tools: Mapping[str, Tool]
    allows: Callable[[str], bool]
    """The host's choice of tools by name, which binds the plugins too."""
    hooks: Hooks
    instructions: str | None
    retry: Retry


class Turn:
    """One prompt and all that follows from it. The caller holds the session's lease."""

    def __init__(
        self,
        agent: Agent,
        ctx: Context,
        history: History,
        feed: Feed,
        check_abort: Callable[[], None],
    ) -> None:
        self._check_abort = check_abort
        self._agent = agent
        self._hooks = agent.hooks
        self._ctx = ctx
        self._log = ctx.session._log
        self._history = history
        self._feed = feed
        self._model = full_name(ctx.model)
        self._exchange = Exchange(ctx.model, agent.retry, self)
        self._start = len(self._log.tree)
        self._unanswered = self._start
        """Where the entries begin whose usage no answer carries yet."""
        self.text = ""
        """The model's latest answer, whole or not."""

    def usage(self) -> Usage:
        return Tally.of(self._log.tree.data[self._start :]).usage()

    async def begin(self, prompt: str) -> bool:
        """Store the prompt. Returns False, with nothing stored, if a hook refuses it."""
        ctx, session = self._ctx, self._ctx.session
        final = await self._hooks.transform("qi_input", "prompt", prompt=prompt, ctx=ctx)
        if isinstance(final, Stop):
            ctx.notify(final.reason)
            return False
        self._check_abort()
        if session.cwd is None:
            await self._log.update({"cwd": ctx.workspace.root}, only_if={"cwd": None})
        drafts: list[Json] = []
        if session.model != self._model:
            drafts.append(_entries.model_change(self._model))
        if ctx.thinking and session.thinking != ctx.thinking:
            drafts.append(_entries.thinking_level_change(ctx.thinking))
        await self._log.append(*drafts, _entries.user_message(final))
        return True

    async def loop(self) -> Status:
        """Take steps until the model answers. Cancel this to abort, and then call `salvage`."""
        async with during_turn(self._hooks, self._ctx):
            return await self._steps()

    async def _steps(self) -> Status:
        parts = await self._hooks.collect("qi_instructions", ctx=self._ctx)
        instructions = "\n\n".join(filter(None, [*parts, self._agent.instructions]))
        system = [{"role": "system", "content": instructions}] if instructions.strip() else []
        while True:
            if self._feed.full:
                await self._feed.room()
            tools = await self._offer()
            request = await self._request(system, tools)
            self._check_abort()
            reply = await self._exchange.complete(request)
            await self._store(reply, tools)
            if reply.calls:
                gate = Gate(tools, self._hooks, self._ctx, self._check_abort)
                if stop := await gate.run(reply.calls):
                    self._ctx.notify(stop.reason)
                    return "blocked"
            elif not await self._goes_on():
                return "completed"

    async def salvage(self) -> None:
        """Close a turn that ended without an answer, keeping what the model had said."""
        reply = self._exchange.partial()
        steps = Tally.of(self._log.tree.data[self._unanswered :]).usage().steps
        if reply.text or reply.thinking or steps:
            await self._answer(reply)

    async def _offer(self) -> Mapping[str, Tool]:
        tools = self._agent.tools
        if not self._hooks["qi_offer_tools"]:
            return tools
        offered = await self._hooks.transform(
            "qi_offer_tools", "tools", tools=tuple(tools.values()), ctx=self._ctx
        )
        return {name: it for name, it in index_tools(offered).items() if self._agent.allows(name)}

    async def _request(self, system: list[dict[str, str]], tools: Mapping[str, Tool]) -> Request:
        ctx, history = self._ctx, self._history
        messages = await history.messages(self._log, ctx.notify)
        changed = {
            name: text
            for facts in await self._hooks.collect("qi_context", ctx=ctx)
            for name, text in facts.items()
            if history.facts.get(name, "") != clean(text)
        }
        if changed:
            await self._log.append(_entries.facts(changed))
            messages = await history.messages(self._log, ctx.notify)
        request = Request(
            messages=[*system, *messages],
            tools=[tool._wire for tool in tools.values()],
            thinking=ctx.thinking,
        )
        final: Request = await self._hooks.transform(
            "qi_request", "request", request=request, ctx=ctx
        )
        return final

    async def _store(self, reply: Reply, tools: Mapping[str, Tool]) -> None:
        if reply.calls:
            read_only = [name for name, tool in tools.items() if tool.read_only]
            step = _entries.narration(reply, self._model, read_only)
            await self._log.append(*_entries.thinking(reply, self._model), step)
        else:
            await self._answer(reply)
        self._feed.emit(
            StepEnd(
                session_id=self._log.id,
                text=reply.text,
                finish_reason=reply.finish_reason,
                usage=_entries.step_usage(reply),
            )
        )
        if reply.finish_reason in _CUT_SHORT:
            self._ctx.notify(_CUT_SHORT[reply.finish_reason])
        elif not reply.calls and not reply.text.strip():
            self._ctx.notify("The model ended its turn without any text.")

    async def _answer(self, reply: Reply) -> None:
        answer = _entries.answer(reply, self._model, self._log.tree.data[self._unanswered :])
        self.text = reply.text
        try:
            await self._log.append(*_entries.thinking(reply, self._model), answer)
        finally:
            self._unanswered = len(self._log.tree)
            await self._log.save()

    async def _goes_on(self) -> bool:
        for hook in self._hooks["qi_turn_end"]:
            if prompt := await hook(text=self.text, ctx=self._ctx):
                await self._log.append(_entries.user_message(prompt, injected_by=hook.plugin))
                return True
        return False

    def output(self, thinking: str, text: str) -> Awaitable[None] | None:
        if not self._log.stored:
            return self._first_output(thinking, text)
        if thinking:
            self._feed.emit(ThinkingDelta(session_id=self._log.id, text=thinking))
        if text:
            self._feed.emit(TextDelta(session_id=self._log.id, text=text))
        return self._feed.room() if self._feed.full else None

    async def _first_output(self, thinking: str, text: str) -> None:
        await self._log.save()
        if pause := self.output(thinking, text):
            await pause

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        self._feed.emit(
            Retrying(session_id=self._log.id, attempt=attempt, delay=delay, reason=str(error))
        )
