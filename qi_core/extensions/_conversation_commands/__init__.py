"""The plugin with the commands that show and change how a conversation is run."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast, get_args

import attrs

from qi_core import CacheMode, Preview, ThinkingLevel, hookimpl
from qi_core.commands import Choice, Command, Invocation, Outcome
from qi_core.errors import InvalidInput
from qi_core.extensions._conversation_commands import decisions, reports
from qi_core.extensions._shared.commands import require_session

_DEFAULT_THINKING = "as the provider chooses"


def _require_no_arguments(call: Invocation) -> None:
    if call.arguments:
        raise InvalidInput(f"This command takes no arguments. Leave out {call.arguments!r:.60}.")


async def _preview(call: Invocation) -> Preview:
    return await call.runtime.preview(call.session, workspace=call.workspace, context=call.context)


async def _compact_command(call: Invocation) -> Outcome:
    result = await call.runtime.compact(
        require_session(call),
        focus=call.arguments or None,
        workspace=call.workspace,
        context=call.context,
    )
    text = f"Compacted from about {result.tokens_before:,} tokens to {result.tokens_after:,}."
    return Outcome(text=f"{text} The session keeps the originals.", data=attrs.asdict(result))


async def _context_command(call: Invocation) -> Outcome:
    _require_no_arguments(call)
    return reports.context_report(await _preview(call))


async def _usage_command(call: Invocation) -> Outcome:
    _require_no_arguments(call)
    return reports.usage_report(call.session or call.sessions.reserve())


async def _cache_command(call: Invocation) -> Outcome:
    if call.arguments not in ("", "status"):
        await call.runtime.configure(require_session(call), cache=cast(CacheMode, call.arguments))
    return reports.cache_report(call.session or call.sessions.reserve(), await _preview(call))


async def _model_command(call: Invocation) -> Outcome:
    """Run `/model [NAME[:THINKING_LEVEL]]`."""
    if call.arguments:
        session = require_session(call)
        name, _, level = call.arguments.rpartition(":")
        if level in get_args(ThinkingLevel):
            await call.runtime.configure(session, model=name, thinking=cast(ThinkingLevel, level))
        else:  # Any colon is part of the model's name.
            await call.runtime.configure(session, model=call.arguments)
    await call.runtime.model_for(call.session)  # This raises the reason if no model can be used.
    preview = await _preview(call)
    notices = []
    if call.arguments and not preview.window:
        notices.append(
            "Nothing is known of this model. Check its spelling, or give its contextWindow."
        )
    thinking = preview.thinking or _DEFAULT_THINKING
    window = f"{preview.window:,} tokens" if preview.window else "unknown"
    return Outcome(
        notices=notices,
        text=f"Model: {preview.model}. Thinking: {thinking}. Window: {window}.",
        data={"model": preview.model, "thinking": preview.thinking, "window": preview.window},
    )


async def _thinking_command(call: Invocation) -> Outcome:
    if call.arguments:
        requested = cast(ThinkingLevel, call.arguments)
        await call.runtime.configure(require_session(call), thinking=requested)
    current = (await _preview(call)).thinking
    text = f"Thinking: {current or _DEFAULT_THINKING}."
    if call.arguments:
        return Outcome(text=text, data={"thinking": current})
    levels = get_args(ThinkingLevel)
    return Outcome(
        text=f"{text} The levels are {', '.join(levels)}.",
        choices=[Choice(label=level, command=f"/thinking {level}") for level in levels],
        data={"thinking": current},
    )


async def _pending_command(call: Invocation) -> Outcome:
    _require_no_arguments(call)
    return decisions.list_pending(require_session(call))


async def _continue_command(call: Invocation) -> Outcome:
    _require_no_arguments(call)
    require_session(call)
    return Outcome(resume=True)


_COMMANDS: dict[str, tuple[str, Callable[[Invocation], Awaitable[Outcome]]]] = {
    "compact": ("Summarise the older history now; give a focus if you like", _compact_command),
    "context": ("Show what fills the model's window", _context_command),
    "usage": ("Show tokens, cost and what the cache saved", _usage_command),
    "cost": ("The same as /usage", _usage_command),
    "cache": ("Show how the prompt cache does, or set it to auto, on or off", _cache_command),
    "model": ("Show this session's model, or set it", _model_command),
    "thinking": ("Show this session's thinking level, or set it", _thinking_command),
    "pending": ("Show the calls that wait for a decision", _pending_command),
    "approve": ("Allow a waiting call, or all, and resume", decisions.approve_command),
    "deny": (
        "Deny a waiting call, or all, and resume; give a reason if you like",
        decisions.deny_command,
    ),
    "answer": (
        "Answer the model's question or external call, and resume",
        decisions.answer_command,
    ),
    "continue": ("Resume a turn that was cut short", _continue_command),
}
"""The description and the function of each command, by its name."""


class ConversationCommands:
    """The plugin that provides the commands in `_COMMANDS`."""

    __name__ = "conversation_commands"

    def __init__(self, mask: Callable[[str], str]) -> None:
        """`mask` removes keys from a command's arguments, since the arguments may be stored."""
        self._mask = mask

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return [
            Command(
                name=name,
                description=description,
                function=partial(self._run_masked, function),
                is_setting=name in ("cache", "model", "thinking"),
            )
            for name, (description, function) in _COMMANDS.items()
        ]

    async def _run_masked(
        self, function: Callable[[Invocation], Awaitable[Outcome]], call: Invocation
    ) -> Outcome:
        return await function(attrs.evolve(call, arguments=self._mask(call.arguments)))


def conversation_commands() -> object:
    """Return the plugin with the commands that show and change how a conversation is run.

    The commands are `/compact`, `/context`, `/usage`, `/cost`, `/cache`, `/model` and `/thinking`.
    For a turn that has paused or was cut short, there are also `/pending`, `/approve`, `/deny`,
    `/answer` and `/continue`.
    """
    return ConversationCommands(mask=str)  # `str` masks nothing.
