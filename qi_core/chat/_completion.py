"""Completes a command's name, a command's first argument, or a path after an `@`."""

import re
from collections.abc import Iterable

from qi_core.chat._commands import available_models
from qi_core.chat._state import ChatState
from qi_core.chat._view import Option, fuzzy_scorer

_MENTION = re.compile(
    r'(?<![A-Za-z0-9_.+@/\\-])@(?P<kind>image:)?(?:"(?P<quoted>[^"\n]*)|(?P<bare>[^\s"@]*))$'
)
_MAX_MENTION_CHARS = 300


async def complete(state: ChatState, text: str) -> tuple[int, list[Option]]:
    """Return the index from which the text is to be replaced, and the options for that."""
    if re.fullmatch(r"/[^\s/]*", text):
        return 0, await _complete_name(state, text[1:])
    if match := re.fullmatch(r"/(\S+) (\S+)", text):
        name, typed = match.groups()
        if words := [word for word in await _first_arguments(state, name) if typed in word]:
            return match.start(2), [Option(word, f"{word} ") for word in words]
    if match := _MENTION.search(text, max(len(text) - _MAX_MENTION_CHARS, 0)):
        paths = await state.files.matching(match["quoted"] or match["bare"] or "")
        prefix = "@" + (match["kind"] or "")
        options = [
            Option(path, f"{prefix}{_quote_path(path)} ") for path in paths if path.isprintable()
        ]
        return match.start(), options
    return len(text), []


async def _complete_name(state: ChatState, typed: str) -> list[Option]:
    commands = await state.commands()
    scorer = fuzzy_scorer(typed.lower())
    scores = {name: score for name in commands if (score := scorer(name.lower())) is not None}
    names = list(scores)
    if typed:  # With only a slash, the commands stay in alphabetical order.
        names.sort(key=lambda name: (scores[name], len(name)))
    return [Option(f"/{name}", f"/{name} ", detail=commands[name].description) for name in names]


async def _first_arguments(state: ChatState, command_name: str) -> Iterable[str]:
    if command_name == "model":
        return await available_models(state)
    if command_name in state.builtins:
        return state.builtins[command_name].completions
    return state.plugins.completions.get(command_name, ())


def _quote_path(path: str) -> str:
    return path if re.fullmatch(r"[\w./-]+", path) else f'"{path}"'
