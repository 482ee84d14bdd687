"""The plugin with the commands that show and change how a conversation is run."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast, get_args

import attrs

from qi_core import CacheMode, ThinkingLevel, hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome
from qi_core.errors import InvalidInput
from qi_core.extensions._conversation_commands import decisions, reports
from qi_core.extensions._shared.commands import require_session


def _no_arguments(call: Invocation) -> None:
    if call.arguments:
        raise InvalidInput(f"This command takes no arguments. Leave out {call.arguments!r:.60}.")


async def _compact(call: Invocation) -> Outcome:
    done = await call.runtime.compact(
        require_session(call),
        focus=call.arguments or None,
        workspace=call.workspace,
        context=call.context,
    )
    text = f"Compacted from about {done.tokens_before:,} tokens to {done.tokens_after:,}."
    return Outcome(text=f"{text} The session keeps the originals.", data=attrs.asdict(done))


async def _context(call: Invocation) -> Outcome:
    _no_arguments(call)
    return reports.context(await reports.preview(call))


async def _usage(call: Invocation) -> Outcome:
    _no_arguments(call)
    return reports.usage(call.session or call.sessions.reserve())


async def _cache(call: Invocation) -> Outcome:
    if call.arguments not in ("", "status"):
        await call.runtime.configure(require_session(call), cache=cast(CacheMode, call.arguments))
    return reports.cache(call.session or call.sessions.reserve(), await reports.preview(call))


async def _model(call: Invocation) -> Outcome:
    if call.arguments:
        name, _, level = call.arguments.rpartition(":")
        if level in get_args(ThinkingLevel):
            thinking = cast(ThinkingLevel, level)
            await call.runtime.configure(require_session(call), model=name, thinking=thinking)
        else:
            await call.runtime.configure(require_session(call), model=call.arguments)
    await call.runtime.model_for(call.session)  # to say why, if there is none
    now = await reports.preview(call)
    data = {"model": now.model, "thinking": now.thinking, "window": now.window}
    window = f"{now.window:,} tokens" if now.window else "unknown"
    thinking_now = now.thinking or "as the provider chooses"
    doubt = "Nothing is known of this model. Check its spelling, or give its contextWindow."
    return Outcome(
        notices=[doubt] if call.arguments and not now.window else [],
        text=f"Model: {now.model}. Thinking: {thinking_now}. Window: {window}.",
        data=data,
    )


async def _thinking(call: Invocation) -> Outcome:
    if call.arguments:
        await call.runtime.configure(
            require_session(call), thinking=cast(ThinkingLevel, call.arguments)
        )
    level, levels = (await reports.preview(call)).thinking, get_args(ThinkingLevel)
    text = f"Thinking: {level or 'as the provider chooses'}."
    if call.arguments:
        return Outcome(text=text, data={"thinking": level})
    return Outcome(
        text=f"{text} The levels are {', '.join(levels)}.",
        choices=[Choice(label=it, command=f"/thinking {it}") for it in levels],
        data={"thinking": level},
    )


async def _pending(call: Invocation) -> Outcome:
    _no_arguments(call)
    return decisions.pending(require_session(call))


async def _approve(call: Invocation) -> Outcome:
    return await decisions.approve(require_session(call), call.arguments)


async def _deny(call: Invocation) -> Outcome:
    return await decisions.deny(require_session(call), call.arguments)


async def _answer(call: Invocation) -> Outcome:
    return await decisions.answer(require_session(call), call.arguments)


async def _continue(call: Invocation) -> Outcome:
    _no_arguments(call)
    require_session(call)
    return Outcome(resume=True)


_COMMANDS = {
    "compact": ("Summarise the older history now; give a focus if you like", _compact),
    "context": ("Show what fills the model's window", _context),
    "usage": ("Show tokens, cost and what the cache saved", _usage),
    "cost": ("The same as /usage", _usage),
    "cache": ("Show how the prompt cache does, or set it to auto, on or off", _cache),
    "model": ("Show this session's model, or set it", _model),
    "thinking": ("Show this session's thinking level, or set it", _thinking),
    "pending": ("Show the calls that wait for a decision", _pending),
    "approve": ("Allow a waiting call, or all, and go on", _approve),
    "deny": ("Deny a waiting call, or all, and go on; give a reason if you like", _deny),
    "answer": ("Answer the model's question, and go on", _answer),
    "continue": ("Go on with a turn that was cut short", _continue),
}


class ConversationCommands:
    """`mask` takes keys out of what the user gives a command, which may be stored."""

    __name__ = "conversation_commands"

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return [
            Command(name=name, description=description, function=partial(self._run, function))
            for name, (description, function) in _COMMANDS.items()
        ]

    async def _run(
        self, function: Callable[[Invocation], Awaitable[Outcome]], call: Invocation
    ) -> Outcome:
        return await function(attrs.evolve(call, arguments=self._mask(call.arguments)))


def conversation_commands() -> object:
    """Return the plugin with the commands that show and change how a conversation is run.

    They are `/compact`, `/context`, `/usage`, `/cost`, `/cache`, `/model` and `/thinking`; and for
    a turn that has paused or was cut short, `/pending`, `/approve`, `/deny`, `/answer` and
    `/continue`.
    """
    return ConversationCommands(str)
