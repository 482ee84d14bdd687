"""Getting a summary, from a plugin or else from a model."""

import asyncio
import math
from collections.abc import Sequence

import attrs

from qi_core._context import Context
from qi_core._conversation import summary as _summary
from qi_core._conversation.history import History, Item
from qi_core._conversation.tokens import estimate
from qi_core._hooks.specs import Deny
from qi_core._messages import CUT_ENDINGS, CompactionReason, Reply, Request
from qi_core._protocols import Model
from qi_core._runtime import side_calls
from qi_core._runtime.request import Window
from qi_core._session import entry_format
from qi_core._util.json import Json
from qi_core.errors import ContextOverflow, HookError, ModelError
from qi_core.events import Compacting
from qi_core.models._exchange import Listener
from qi_core.models._profile import full_name

UNKNOWN_WINDOW = 128_000
"""What is assumed of a model that has yet to refuse anything."""
_TRIES = 3
_ASKING_TOKENS = 300


@attrs.frozen
class Summary:
    text: str
    reply: Reply | None = None
    model: str = ""

    def on(self, entry: Json) -> Json:
        """Return the entry that holds this summary, with what it cost."""
        return entry_format.paid(entry, self.reply, self.model) if self.reply else entry


@attrs.frozen(kw_only=True)
class Brief:
    """What a summary is for, and how long it may be."""

    reason: CompactionReason
    focus: str | None
    tokens: int | None
    """The output limit, if the room is less than the settings allow."""
    longest: float = math.inf
    """The estimate past which it would be of no use."""
    window: int | None = None
    """All that the session's model has turned out to take."""


async def summarize(window: Window, items: Sequence[Item], brief: Brief) -> Summary | Deny:
    """Return a summary for the caller to store, or a plugin's refusal.

    Raises `ModelError` if the model fails or its summary is unfit, and `ConfigError` if it has
    no key.
    """
    agent, ctx = window.agent, window.ctx
    if (answer := await _from_plugins(window, items, brief)) is not None:
        if isinstance(answer, str) and estimate(answer) > brief.longest:
            raise ModelError("A plugin's summary was longer than what it stands for.")
        return answer if isinstance(answer, Deny) else Summary(answer)
    writer = None if agent.models.is_bound_to_object(ctx.session) else agent.compaction.model
    model, _ = await agent.models.choose(writer or ctx.model, None)
    ctx._emit(Compacting(session_id=ctx.session.id, reason=brief.reason, tokens=window.size()))
    name = full_name(model)
    for terse in (False, True):
        reply = await _ask(window, model, items, brief, terse=terse)
        text = reply.text.rpartition("</think>")[2].strip()
        if reply.finish_reason in CUT_ENDINGS:
            flaw = "cut off"
        elif not text or estimate(text) > brief.longest:
            flaw = "longer than what it stands for" if text else "blank"
        else:
            return Summary(text, reply, name)
        await ctx.session._log.append(entry_format.side_call(reply, name, "summary"))
        if reply.finish_reason != "length":
            break
    raise ModelError(f"The summary from {name} was {flaw}.")


async def _from_plugins(window: Window, items: Sequence[Item], brief: Brief) -> str | Deny | None:
    ctx, hooks = window.ctx, window.agent.hooks["qi_compact"]
    if not hooks:
        return None
    room = (window.profile.window or UNKNOWN_WINDOW) * 2 // 3
    text = await asyncio.to_thread(_summary.transcript, items, room)
    for hook in hooks:
        try:
            async with asyncio.timeout(ctx.limits.tool_timeout):  # it may be asking a model
                answer: str | Deny | None = await hook(
                    transcript=text, reason=brief.reason, focus=brief.focus, ctx=ctx
                )
        except TimeoutError:
            raise ModelError(f"{hook.name} took over {ctx.limits.tool_timeout:g} s.") from None
        except HookError as error:
            if isinstance(error.__cause__, ModelError):  # its summariser failed, not the plugin
                raise ModelError(str(error)) from error
            raise
        if answer is not None:
            return answer
    return None


class _Notifier(Listener):
    """Tells the user of the waits for a summary, and nothing of its text."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def retrying(self, attempt: int, delay: float, error: ModelError) -> None:
        self._ctx.notify(f"The summary is asked for again in {delay:.0f} s. {error}")

    def waiting(self, seconds: float) -> None:
        self._ctx.notify(f"Still waiting for the summary: no first token after {seconds:g} s.")


async def _ask(
    window: Window, model: Model, items: Sequence[Item], brief: Brief, *, terse: bool
) -> Reply:
    """Ask with a transcript that fits the model, and a shorter one if it says otherwise."""
    agent, ctx, settings = window.agent, window.ctx, window.agent.compaction
    profile = await agent.models.profile(model)
    known = (brief.window if model is ctx.model else None) or profile.window
    size, tries = known or UNKNOWN_WINDOW, 0
    reserve = settings.branch_reserve_tokens if brief.reason == "branch" else None
    if brief.reason == "turn_end":  # the next turn can try again, and an answer is waiting
        agent = attrs.evolve(
            agent, retry=attrs.evolve(agent.retry, max_retries=0, stream_retries=0)
        )
    while True:
        limits = (settings.summary_tokens, brief.tokens, profile.max_tokens, size // 4)
        limit = min(filter(None, limits))
        free = size - max(limit, min(reserve or 0, size * 3 // 4))
        # A fifth is left over, in case the estimate is low.
        room = int(free * 0.8) - _ASKING_TOKENS - estimate(brief.focus or "")
        transcript = await asyncio.to_thread(_summary.transcript, items, max(room, 100))
        request = Request(
            messages=_summary.messages(transcript, brief.focus, limit, terse=terse),
            thinking=await side_calls.least_thinking(agent, ctx, model),
            max_tokens=limit if known else None,  # a server of unknown size might refuse it
        )
        try:
            return await side_calls.send(agent, ctx, "summary", model, request, _Notifier(ctx))
        except ContextOverflow as overflow:
            if (tries := tries + 1) == _TRIES:
                raise
            named = overflow.window if overflow.window and overflow.window < size else None
            size = known = named or max(min(estimate(transcript), size) * 2 // 3, 1000)


async def summarize_branch(window: Window, target: str | None, focus: str | None) -> Summary | None:
    """Return a summary of what a move to `target` would leave, if that has anything to tell."""
    ctx, log = window.ctx, window.ctx.session._log
    shared = {entry.id for entry in log.tree.ancestors(target)}
    left = [entry for entry in log.tree.branch(log.current) if entry.id not in shared]
    history = History(window.history.model, tool_history=window.agent.tool_history)
    await history.extend(log, left, ctx.notify)
    if not (items := [item for item in history.items if item.entry]):
        return None
    tokens = window.thresholds.window // 8 if window.thresholds else None
    summary = await summarize(window, items, Brief(reason="branch", focus=focus, tokens=tokens))
    return None if isinstance(summary, Deny) else summary
