"""The plugin with /models, which lists what the user's files and keys give access to."""

import asyncio
from collections.abc import Callable, Mapping

import attrs

from qi_core import hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome, Table
from qi_core.models import Price

Listing = Mapping[str, tuple[int | None, Price | None]]
"""The window and the price of each model, by name."""


class ModelList:
    """`available` returns the models by name, given the one in use. It blocks."""

    def __init__(self, available: Callable[[str | None], Listing]) -> None:
        self._available = available

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "List the models that are configured or have a key; give a word to narrow it"
        return [Command(name="models", description=description, function=self._run)]

    async def _run(self, call: Invocation) -> Outcome:
        current = (await call.runtime.preview(call.session, context=call.context)).model
        word = "" if call.arguments == "list" else call.arguments.lower()
        everything = await asyncio.to_thread(self._available, current)
        models = {name: it for name, it in everything.items() if word in name.lower()}
        if not models:
            remedy = "Try another word." if everything else "Set a key, or add one to models.json."
            return Outcome(text=f"No model was found. {remedy}", data=[])
        rows, data = [], []
        for name, (size, price) in models.items():
            rates = [f"${price.input:g}", f"${price.output:g}"] if price else ["unknown"] * 2
            window = f"{size:,}" if size else "unknown"
            rows.append(["*" * (name == current), name, window, *rates])
            facts = {"window": size, "price": price and attrs.asdict(price)}
            data.append({"model": name, "current": name == current, **facts})
        return Outcome(
            table=Table(columns=["", "Model", "Window", "Input", "Output"], rows=rows),
            text="Prices are for a million tokens. To switch: /model NAME",
            choices=[Choice(label=name, command=f"/model {name}") for name in models],
            data=data,
        )
