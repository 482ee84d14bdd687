"""The plugin with /models, which lists what the user's files and keys give access to."""

import asyncio
from collections.abc import Callable, Mapping

import attrs

from qi_core._hooks import hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome, Table
from qi_core.models._catalog import Profile


class ModelList:
    """`available` returns the models by name, given the one in use. It blocks."""

    def __init__(self, available: Callable[[str | None], Mapping[str, Profile]]) -> None:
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
        for name, profile in models.items():
            price = profile.prices[0][1] if profile.prices else None
            rates = [f"${price.input:g}", f"${price.output:g}"] if price else ["unknown"] * 2
            window = f"{profile.window:,}" if profile.window else "unknown"
            rows.append(["*" * (name == current), name, window, *rates])
            facts = {"window": profile.window, "price": price and attrs.asdict(price)}
            data.append({"model": name, "current": name == current, **facts})
        return Outcome(
            table=Table(columns=["", "Model", "Window", "Input", "Output"], rows=rows),
            text="Prices are for a million tokens. To switch: /model NAME",
            choices=[Choice(label=name, command=f"/model {name}") for name in models],
            data=data,
        )
