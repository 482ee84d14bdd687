"""Model requests that are not steps of the conversation, such as for summaries and `ctx.ask`."""

import attrs

from qi_core._context import Context
from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Specs
from qi_core._limits import Retry
from qi_core._messages import Reply, Request
from qi_core._protocols import Model
from qi_core._runtime.model_choice import ModelChooser
from qi_core._runtime.sender import Sender
from qi_core._session import entry_format
from qi_core._util.text_and_json import Json


@attrs.frozen(eq=False, repr=False)
class SideCaller:
    """Builds side requests for the model that gets them, and passes them through the hooks."""

    hooks: Hooks
    models: ModelChooser
    retry: Retry

    async def ask(self, ctx: Context, messages: list[Json]) -> str:
        """Return the model's answer to a plugin's question, once its usage is in the session."""
        sender = Sender(hooks=self.hooks, ctx=ctx, purpose="plugin", retry=self.retry)
        reply = await sender.side_call(
            ctx.model, lambda model, _: self.send(sender, model, messages)
        )
        await sender.append(entry_format.side_call(reply, sender.model_name, "plugin"))
        return reply.text

    async def send(
        self, sender: Sender, model: Model, messages: list[Json], max_tokens: int | None = None
    ) -> Reply:
        """Return one model's reply to some messages, with as little thinking as it allows."""
        ctx, profile = sender.ctx, await self.models.profile(model)
        request = Request(
            messages=[*messages],
            # With no level, some models would think unasked.
            thinking="off" if ctx.thinking or profile.reasons else None,
            max_tokens=max_tokens,
        )
        if model is not ctx.model:
            ctx = attrs.evolve(ctx, model=model)
        # The hooks see everything that leaves for the provider, because one may be redacting it.
        request = await self.hooks.transform(Specs.qi_request, request=request, ctx=ctx)
        return await sender.send(model, profile, request)
