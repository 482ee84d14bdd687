"""Model requests that are not steps of the conversation: summaries, keepalives and `ctx.ask`."""

import time
from collections.abc import Callable

import attrs

from qi_core._context import Context
from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Specs
from qi_core._limits import Retry
from qi_core._messages import Reply, Request, ThinkingLevel
from qi_core._protocols import Model
from qi_core._runtime.model_choice import ModelChooser
from qi_core._session import entry_format
from qi_core._session.usage import step_usage
from qi_core._util.text_and_json import Json
from qi_core.events import Event, SideCall
from qi_core.models._exchange import Exchange, Listener
from qi_core.models._profile import full_name


@attrs.frozen(eq=False, repr=False)
class SideCaller:
    """Sends side requests, prices them, and emits a `SideCall` event for each."""

    hooks: Hooks
    models: ModelChooser
    retry: Retry

    async def ask(self, ctx: Context, messages: list[Json]) -> str:
        """Return the model's answer to a plugin's question, once its usage is in the session."""
        request = Request(messages=messages, thinking=await self.least_thinking(ctx, ctx.model))
        reply = await self.send(ctx, "plugin", ctx.model, request, Listener())
        await ctx.session._log.append(entry_format.side_call(reply, full_name(ctx.model), "plugin"))
        return reply.text

    async def send(
        self, ctx: Context, purpose: str, model: Model, request: Request, listener: Listener
    ) -> Reply:
        """Pass a request through the hooks, and return the reply."""
        # The hooks see everything that leaves for the provider, because one may be redacting it.
        request = await self.hooks.transform(Specs.qi_request, request=request, ctx=ctx)
        return await self.complete(ctx, purpose, model, request, listener, ctx._emit)

    async def complete(
        self,
        ctx: Context,
        purpose: str,
        model: Model,
        request: Request,
        listener: Listener,
        emit: Callable[[Event], None],
    ) -> Reply:
        """Return the reply to a request that has already passed the hooks."""
        profile = await self.models.profile(model)
        started_at = time.monotonic()
        reply = await Exchange(model, profile, self.retry, listener).complete(request)
        profile.record_cost(reply)
        emit(side_call_event(ctx, purpose, model, reply, time.monotonic() - started_at))
        return reply

    async def least_thinking(self, ctx: Context, model: Model) -> ThinkingLevel | None:
        """Return the level for a side request. With no level, some models would think unasked."""
        return "off" if ctx.thinking or (await self.models.profile(model)).reasons else None


def side_call_event(
    ctx: Context, purpose: str, model: Model, reply: Reply, seconds: float
) -> SideCall:
    return SideCall(
        session_id=ctx.session.id,
        purpose=purpose,
        model=full_name(model),
        usage=attrs.evolve(step_usage(reply), steps=0),
        duration_ms=round(seconds * 1000),
    )
