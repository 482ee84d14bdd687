"""The commands that choose a model and a thinking level."""

import asyncio
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from qi_core._load.builder import RuntimeBuilder
from qi_core._messages import THINKING_LEVELS
from qi_core.chat._desk import Desk
from qi_core.chat._view import Answer, Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput
from qi_core.models._catalog import COMPATIBLE_SUFFIX

_STEPS = {"next": 1, "previous": -1}


async def available(desk: Desk) -> dict[str, str]:
    """Return what is known of each model, by name."""
    found = {}
    for it in (await desk.command("/models")).data:
        window, price = it["window"], it["price"]
        facts = (
            window and f"{window:,} tokens",
            price and "${input:g} in, ${output:g} out".format(**price),
        )
        found[it["model"]] = " · ".join(filter(None, facts))
    return found


async def _save(desk: Desk, values: Mapping[str, Any]) -> None:
    await asyncio.to_thread(RuntimeBuilder(desk.config).save_user_settings, values)


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name.partition("/")[2], pattern)


async def model(desk: Desk, arguments: str) -> str | None:
    if arguments in _STEPS:
        return f"/model {await _neighbour(desk, _STEPS[arguments])}"
    if arguments or not (models := await available(desk)):
        await desk.command(f"/model {arguments}")
        return None  # the footer and the transcript tell the rest
    now = desk.status.model
    options = [
        Option(name, name, detail=facts, current=name == now) for name, facts in models.items()
    ]
    keys = {"ctrl+s": "use and save as the default"}
    dialog = Dialog(title="Model", options=options, field="Search", ranked=True, keys=keys)
    if not (answer := await desk.ask(dialog)) or not answer.value:
        return None
    if answer.key == "ctrl+s":
        provider, _, name = answer.value.partition("/")
        await _save(
            desk,
            {"defaultProvider": provider.removesuffix(COMPATIBLE_SUFFIX), "defaultModel": name},
        )
        desk.say(f"{answer.value} is the default from the next start or /reload.")
    return f"/model {answer.value}"


async def _neighbour(desk: Desk, step: int) -> str:
    configured = RuntimeBuilder(desk.config).configured_models()
    usable = sorted(await available(desk))
    patterns = desk.settings.enabled_models or configured or ["*"]
    names = [*dict.fromkeys(name for it in patterns for name in usable if _covers(it, name))]
    if not {*names} - {now := desk.status.model}:
        raise InvalidInput("There is no other model to go to. Choose some with /scoped-models.")
    return names[(names.index(now) + step) % len(names) if now in names else 0]


async def scoped_models(desk: Desk, arguments: str) -> None:
    models, answer = await available(desk), Answer()
    while True:
        patterns = desk.settings.enabled_models
        ticked = [name for it in patterns for name in models if _covers(it, name)]
        gone = [it for it in patterns if not any(_covers(it, name) for name in models)]
        options = [Option(f"☑ {it}", it, detail="[unavailable]", gone=True) for it in gone]
        options += [
            Option(f"{'☑' if it in ticked else '☐'} {it}", it, detail=models[it])
            for it in sorted(models)
        ]
        dialog = Dialog(
            title="The models to go through. Choose one to tick or untick it",
            options=options,
            selected=answer.value,
            field="Search",
            text=answer.text,
            escape="done",
        )
        if not (given := await desk.ask(dialog)):
            return
        answer, chosen = given, [*dict.fromkeys([*ticked, *gone])]
        (chosen.remove if answer.value in chosen else chosen.append)(answer.value)
        await _save(desk, {"enabledModels": chosen})
        desk.settings = desk.settings.model_copy(update={"enabled_models": chosen})


async def thinking(desk: Desk, arguments: str) -> Outcome | str:
    if arguments != "next":
        return await desk.command(f"/thinking {arguments}")
    if (now := desk.status.thinking) not in THINKING_LEVELS:
        raise InvalidInput(
            'This model takes no thinking level. To correct that, set "reasoning" in models.json.'
        )
    return f"/thinking {THINKING_LEVELS[(THINKING_LEVELS.index(now) + 1) % len(THINKING_LEVELS)]}"
