"""Gets a summary of part of a history, from a plugin or else from a model."""

import asyncio
import functools
import math
from collections.abc import Sequence

import attrs

from qi_core._conversation import summary as summary_text
from qi_core._conversation.history import History, Item, estimate_tokens
from qi_core._hooks.specs import Deny, Specs
from qi_core._messages import CUT_ENDINGS, CompactionReason, Reply
from qi_core._protocols import Model
from qi_core._runtime.request import RequestBuilder
from qi_core._runtime.sender import Listener, Sender
from qi_core._runtime.state import TurnState
from qi_core._session import entry_format
from qi_core._util.text_and_json import Json
from qi_core.errors import ContextOverflow, HookError, ModelError, QiError, RequestBlocked
from qi_core.events import Compacting
from qi_core.models._profile import full_name

UNKNOWN_WINDOW = 128_000
"""The window that is assumed for a model until the model refuses a request."""
_OVERFLOW_TRIES = 3
_INSTRUCTION_TOKENS = 300


@attrs.frozen
class Summary:
    """A summary that is not stored yet. One from a plugin has no reply and no model."""

    text: str
    reply: Reply | None = None
    model: str = ""

    def with_usage(self, entry: Json) -> Json:
        """Return the entry that holds this summary, with what the summary cost."""
        if not self.reply:
            return entry
        return entry_format.with_summary_usage(entry, self.reply, self.model)


@attrs.frozen(kw_only=True)
class SummaryBrief:
    """What a summary is for, and how long it may be."""

    reason: CompactionReason
    focus: str | None
    output_limit: int | None
    """The output limit, if there is less room than the settings allow."""
    max_useful_tokens: float = math.inf
    """The estimate past which the summary would save nothing."""
    window: int | None = None
    """The window that the session's model has turned out to have."""


async def summarize(
    request: RequestBuilder, items: Sequence[Item], brief: SummaryBrief
) -> Summary | Deny:
    """Return a summary for the caller to store, or a plugin's refusal.

    Raises `ModelError` if the model fails or its summary is unusable, `RequestBlocked` if a guard
    stops the request, and `ConfigError` if the summary model has no key.
    """
    state, runtime = request.state, request.state.runtime
    answer = await _ask_plugins(state, items, brief)
    if isinstance(answer, Deny):
        return answer
    if answer is not None:
        if estimate_tokens(answer) > brief.max_useful_tokens:
            raise ModelError("A plugin's summary was longer than what it stands for.")
        return Summary(answer)

    is_bound = runtime.models.is_bound_to_object(state.ctx.session)
    summary_model = None if is_bound else runtime.compaction.model
    model, _ = await runtime.models.choose(summary_model or state.ctx.model, None)
    state.events.emit(
        Compacting(session_id=state.log.id, reason=brief.reason, tokens=request.size())
    )
    sender = _new_sender(state, brief)
    for terse in (False, True):
        ask = functools.partial(_ask_model, state, sender, items=items, brief=brief, terse=terse)
        reply, name = await sender.side_call(model, ask), sender.model_name
        text = reply.text.rpartition("</think>")[2].strip()
        if reply.finish_reason in CUT_ENDINGS:
            flaw = "cut off"
        elif not text:
            flaw = "blank"
        elif estimate_tokens(text) > brief.max_useful_tokens:
            flaw = "longer than what it stands for"
        else:
            return Summary(text, reply, name)
        await state.log.append(entry_format.side_call(reply, name, "summary"))
        if reply.finish_reason != "length":
            break
    raise ModelError(f"The summary from {name} was {flaw}.")


async def summarize_branch(
    request: RequestBuilder, target: str | None, focus: str | None
) -> Summary | None:
    """Return a summary of what a move to `target` would leave, if anything was said there."""
    state, log = request.state, request.state.log
    shared = {entry.id for entry in log.tree.ancestors(target)}
    left = [entry for entry in log.tree.branch(log.current) if entry.id not in shared]
    history = History(state.history.model, tool_history=state.runtime.tool_history)
    await history.extend(log, left, state.notify)
    items = [item for item in history.items if item.entry_id]
    if not items:
        return None
    limit = request.thresholds.window // 8 if request.thresholds else None
    brief = SummaryBrief(reason="branch", focus=focus, output_limit=limit)
    summary = await summarize(request, items, brief)
    return None if isinstance(summary, Deny) else summary


async def _ask_plugins(
    state: TurnState, items: Sequence[Item], brief: SummaryBrief
) -> str | Deny | None:
    hooks, timeout = state.runtime.hooks[Specs.qi_compact], state.ctx.limits.tool_timeout
    if not hooks:
        return None
    room = (state.profile.window or UNKNOWN_WINDOW) * 2 // 3
    transcript = await asyncio.to_thread(summary_text.transcript, items, room)
    for hook in hooks:
        try:
            async with asyncio.timeout(timeout):  # a tool's, because the hook may ask a model
                answer = await hook(
                    transcript=transcript, reason=brief.reason, focus=brief.focus, ctx=state.ctx
                )
        except TimeoutError:
            raise ModelError(f"{hook.name} took over {timeout:g} s.") from None
        except HookError as error:
            if isinstance(error.__cause__, RequestBlocked):
                raise error.__cause__ from None
            if isinstance(error.__cause__, ModelError):  # the plugin's model failed, not its code
                raise ModelError(str(error)) from error
            raise
        if answer is not None:
            return answer
    return None


def _new_sender(state: TurnState, brief: SummaryBrief) -> Sender:
    retry = state.runtime.retry
    has_answer = brief.reason == "turn_end"  # which is waiting, and the next turn can try again
    return Sender(
        hooks=state.runtime.hooks,
        ctx=state.ctx,
        purpose="summary",
        retry=attrs.evolve(retry, max_retries=0, stream_retries=0) if has_answer else retry,
        listener=_WaitNotifier(state),
        is_optional=has_answer,
    )


async def _ask_model(
    state: TurnState,
    sender: Sender,
    model: Model,
    must_fit: bool,
    *,
    items: Sequence[Item],
    brief: SummaryBrief,
    terse: bool,
) -> Reply:
    """Ask with a transcript that should fit the model, and with a shorter one if it does not."""
    settings, caller = state.runtime.compaction, state.runtime.side_calls
    profile = await state.runtime.models.profile(model)
    known_window = (brief.window if model is state.model_ctx.model else None) or profile.window
    reserve = (settings.branch_reserve_tokens or 0) if brief.reason == "branch" else 0
    # The member that the summary makes room for cannot be expected to have room for all of it.
    must_fit = must_fit and model is not state.model_ctx.model
    tries = 0
    while True:
        window = known_window or UNKNOWN_WINDOW
        limits = (settings.summary_tokens, brief.output_limit, profile.max_tokens, window // 4)
        limit = min(filter(None, limits))
        free = window - max(limit, min(reserve, window * 3 // 4))
        # A fifth is left over, in case the estimate is low.
        room = int(free * 0.8) - _INSTRUCTION_TOKENS - estimate_tokens(brief.focus or "")
        if must_fit and known_window and sum(item.tokens for item in items) > room:
            raise ContextOverflow(f"The conversation is too long for {full_name(model)}.")
        transcript = await asyncio.to_thread(summary_text.transcript, items, max(room, 100))
        messages = summary_text.messages(transcript, brief.focus, limit, terse=terse)
        max_tokens = limit if known_window else None  # a server of unknown size might refuse it
        try:
            return await caller.send(sender, model, messages, max_tokens)
        except ContextOverflow as overflow:
            tries += 1
            if must_fit or tries == _OVERFLOW_TRIES:
                raise
            if overflow.window and overflow.window < window:
                known_window = overflow.window
            else:
                known_window = max(min(estimate_tokens(transcript), window) * 2 // 3, 1000)


class _WaitNotifier(Listener):
    """Tells the user about waits for a summary, and passes on none of the summary's text."""

    def __init__(self, state: TurnState) -> None:
        self._state = state

    def retrying(self, attempt: int, delay: float, error: QiError) -> None:
        self._state.notify(f"The summary is asked for again in {delay:.0f} s. {error}")

    def waiting(self, seconds: float) -> None:
        self._state.notify(f"Still waiting for the summary: no first token after {seconds:g} s.")
