"""What a runtime does to a session outside a turn: compact, move, configure, preview and emit."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from qi_core._messages import CacheMode, ThinkingLevel
from qi_core._runtime.model_choice import NoModel, setting_changes
from qi_core._runtime.request import Preview, RequestBuilder
from qi_core._runtime.state import RuntimeState
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._util.text_and_json import valid_unicode
from qi_core.agents import Subagents
from qi_core.errors import ConfigError
from qi_core.events import Compacted, PluginEvent

_Options = Mapping[str, Any]


async def compact(
    runtime: RuntimeState,
    session: Session,
    subagents: Subagents,
    options: _Options,
    focus: str | None,
) -> Compacted:
    from qi_core._runtime.compaction import Compactor  # most processes never need it

    async with _with_lease(runtime, session, subagents, options) as request:
        return await Compactor(request).compact_now(
            focus and request.state.mask(valid_unicode(focus))
        )


async def move_with_summary(
    runtime: RuntimeState,
    session: Session,
    subagents: Subagents,
    options: _Options,
    entry_id: str | None,
    focus: str | None,
) -> str | None:
    """Start a branch with a summary of the current one. With no summary, this does not move."""
    from qi_core._runtime.summarizer import summarize_branch  # most processes never need it

    async with _with_lease(runtime, session, subagents, options) as request:
        log = request.state.log
        if entry_id is not None:
            log.check_entry(entry_id)
        left_at = str(log.current)
        focus = focus and request.state.mask(valid_unicode(focus))
        summary = await summarize_branch(request, entry_id, focus)
        if not summary:
            return None
        drafts = [summary.with_usage(entry_format.branch_summary(summary.text, left_at))]
        # The summary repeats the conversation, so the new branch is bound to the same model.
        if model_given := log.totals.settings.model_given:
            drafts.insert(0, entry_format.model_change(str(session.model), model_given))
        await log.branch_off(entry_id, *drafts)
        return summary.text


async def configure(
    runtime: RuntimeState,
    session: Session,
    model_name: str | None,
    thinking: ThinkingLevel | None,
    cache: CacheMode | None,
) -> None:
    models, log = runtime.models, session._log
    model = None if model_name is None else await models.switch(model_name)
    async with log.hold():
        # A session that a run has bound to its model is then bound to the new one.
        stays_bound = model_name != "default" and models.is_bound(session)
        drafts = setting_changes(
            log,
            model,
            models.thinking(thinking, session, model) if model else thinking,
            thinking_chosen=thinking is not None,
            model_given=models.describe_given(model_name, session) if stays_bound else None,
        )
        if cache:
            drafts.append(entry_format.cache_mode(cache))
        if drafts:
            await log.append(*drafts)
    if model:
        models.note_switch(session)


async def preview(
    runtime: RuntimeState, session: Session, subagents: Subagents, options: _Options
) -> Preview:
    request = RequestBuilder(await runtime.state_without_lease(session, options, subagents))
    await request.build_system_prompt()
    await request.refresh()
    return request.preview()


async def emit(
    runtime: RuntimeState, session: Session, subagents: Subagents, event: PluginEvent
) -> None:
    await runtime.start()
    events = runtime.new_events()
    model = NoModel(ConfigError("There is no model to ask outside a turn."))
    async with events.observing(runtime.context(session, model, events, {}, subagents)):
        events.emit(event)


@asynccontextmanager
async def _with_lease(
    runtime: RuntimeState, session: Session, subagents: Subagents, options: _Options
) -> AsyncIterator[RequestBuilder]:
    """Hold a session, and give its next request. Only the `qi_event` hooks get the events."""
    events, settings = runtime.new_events(), runtime.turn_settings(options)
    async with session._log.hold():
        model, _ = await runtime.models.choose(options.get("model"), session)
        state = await runtime.turn_state(session, model, events, options, settings, subagents)
        request = RequestBuilder(state)
        async with events.observing(state.ctx):
            await request.build_system_prompt()
            await request.refresh()
            yield request
