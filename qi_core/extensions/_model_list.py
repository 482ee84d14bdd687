"""The plugin with `/models`, which lists the models that are configured or have an API key."""

import asyncio
from collections.abc import Callable, Mapping

import attrs

from qi_core import hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome, Table
from qi_core.models import Price

AvailableModels = Mapping[str, tuple[int | None, Price | None]]
"""The context window and the price of each model, by the model's name."""


class ModelList:
    """The plugin that provides `/models`."""

    def __init__(self, list_models: Callable[[str | None], AvailableModels]) -> None:
        """`list_models` takes the name of the model in use. It may block, and runs in a thread."""
        self._list_models = list_models

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the models that are configured or have a key; give a word to narrow it"
        return [Command(name="models", description=description, function=self._models_command)]

    async def _models_command(self, call: Invocation) -> Outcome:
        current = (await call.runtime.preview(call.session, context=call.context)).model
        query = "" if call.arguments == "list" else call.arguments.lower()
        available = await asyncio.to_thread(self._list_models, current)
        names = [name for name in available if query in name.lower()]
        if not names:
            remedy = "Try another word." if available else "Set a key, or add one to models.json."
            return Outcome(text=f"No model was found. {remedy}", data=[])
        rows, data = [], []
        for name in names:
            window, price = available[name]
            rows.append(
                [
                    "*" if name == current else "",
                    name,
                    f"{window:,}" if window else "unknown",
                    f"${price.input:g}" if price else "unknown",
                    f"${price.output:g}" if price else "unknown",
                ]
            )
            data.append(
                {
                    "model": name,
                    "current": name == current,
                    "window": window,
                    "price": attrs.asdict(price) if price else None,
                }
            )
        return Outcome(
            table=Table(columns=["", "Model", "Window", "Input", "Output"], rows=rows),
            text="Prices are for a million tokens. To switch: /model NAME",
            choices=[Choice(label=name, command=f"/model {name}") for name in names],
            data=data,
        )
