"""What goes on beside the conversation: the plugins' own tasks, and their calls to the model."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import attrs

from qi_core._context import Context
from qi_core._hooks.dispatch import Hook, Hooks
from qi_core._messages import Reply, Request, ThinkingLevel
from qi_core._protocols import Model
from qi_core._runtime.agent import Agent
from qi_core._session import entry_format
from qi_core._session.usage import step_usage
from qi_core._util.aio import uninterrupted
from qi_core._util.json import Json
from qi_core.errors import QiError
from qi_core.events import Event, SideCall
from qi_core.models._exchange import Exchange, Listener
from qi_core.models._profile import full_name


@asynccontextmanager
async def during_turn(hooks: Hooks, ctx: Context) -> AsyncIterator[None]:
    """Run each `qi_during_turn` hook in a task, until it or the block ends."""

    async def run(hook: Hook) -> None:
        try:
            await hook(ctx=ctx)
        except QiError as error:
            ctx.notify(str(error))

    tasks = [asyncio.create_task(run(hook), name=hook.name) for hook in hooks["qi_during_turn"]]
    try:
        yield
    finally:
        if left := [task for task in tasks if task.cancel()]:
            await uninterrupted(asyncio.wait(left, timeout=ctx.limits.hook_timeout))


async def send(
    agent: Agent,
    ctx: Context,
    purpose: str,
    model: Model,
    request: Request,
    listener: Listener | None = None,
) -> Reply:
    """Return the reply to a request that is no step, with its cost."""
    # The host's plugins see all that leaves for the provider, since one may be redacting it.
    request = await agent.hooks.transform("qi_request", "request", request=request, ctx=ctx)
    return await complete(agent, ctx, purpose, model, request, listener, ctx._emit)


async def complete(
    agent: Agent,
    ctx: Context,
    purpose: str,
    model: Model,
    request: Request,
    listener: Listener | None,
    emit: Callable[[Event], None],
) -> Reply:
    """Do the same for a request that has passed the hooks already."""
    profile, began = await agent.models.profile(model), time.monotonic()
    reply = await Exchange(model, profile, agent.retry, listener or Listener()).complete(request)
    profile.record_cost(reply)
    emit(event_for(reply, ctx, purpose, model, time.monotonic() - began))
    return reply


async def least_thinking(agent: Agent, ctx: Context, model: Model) -> ThinkingLevel | None:
    """Return the level for a side call. With no level, some models would think unasked."""
    return "off" if ctx.thinking or (await agent.models.profile(model)).reasons else None


def event_for(reply: Reply, ctx: Context, purpose: str, model: Model, seconds: float) -> SideCall:
    return SideCall(
        session_id=ctx.session.id,
        purpose=purpose,
        model=full_name(model),
        usage=attrs.evolve(step_usage(reply), steps=0),
        duration_ms=round(seconds * 1000),
    )


async def ask(agent: Agent, ctx: Context, messages: list[Json]) -> str:
    """Return the model's answer to a plugin's question, once its usage is in the session."""
    request = Request(messages=messages, thinking=await least_thinking(agent, ctx, ctx.model))
    reply = await send(agent, ctx, "plugin", ctx.model, request)
    await ctx.session._log.append(entry_format.side_call(reply, full_name(ctx.model), "plugin"))
    return reply.text
