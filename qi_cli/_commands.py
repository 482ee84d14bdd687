"""Subcommands and `qi --export`: have the library run one, and draw what it returns."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qi_cli import _output
from qi_cli._flags import find_session
from qi_cli._stores import LoadedConfig, check_store_exists
from qi_core import Runtime, load_runtime, run_subcommand
from qi_core.commands import Outcome, join_arguments
from qi_core.errors import InvalidInput

_HELP = """
Every action takes --json, and --store URL for another store than the one in the settings.
"""


def run(arguments: Namespace) -> int:
    """Run the command, and return the exit code."""
    if arguments.subcommand and arguments.sessions is None:
        return _subcommand(arguments)
    loaded = LoadedConfig()
    runtime = load_runtime(
        store=arguments.store, extensions=[loaded], provision=False, **arguments.loading
    )
    if _reads_the_store(arguments.sessions or []):
        check_store_exists(runtime.sessions.store, loaded.config)
    if arguments.export is not None:
        return asyncio.run(_export(runtime, arguments))
    return asyncio.run(_sessions(runtime, arguments.sessions, arguments.json))


def _reads_the_store(words: list[str]) -> bool:
    return words[:1] not in (["new"], ["import"]) and not {"-h", "--help"} & {*words}


def _subcommand(arguments: Namespace) -> int:
    words = arguments.subcommand
    if (outcome := run_subcommand(words, _output.Console(), **arguments.loading)) is None:
        raise InvalidInput(
            f"{words[0]:.40} is no subcommand. To ask the model, give -p, or put -- before a "
            'prompt or quotes around it: qi "What does this project do?"'
        )
    if arguments.json and not outcome.is_help:
        _show_data(outcome)
    else:
        _output.show_outcome(outcome)
    return int(outcome.failed)


async def _export(runtime: Runtime, arguments: Namespace) -> int:
    words = ["export", f"--out={arguments.export}", *["--force"] * arguments.force]
    if Path(arguments.export).suffix.lower() not in (".html", ".htm", ".md", ".markdown", ".json"):
        words.append("--format=jsonl")
    async with runtime:
        session = None
        if arguments.session is not None:
            session = await find_session(runtime.sessions, arguments.session)
        elif arguments.session_id is not None:
            session = await runtime.sessions.open(arguments.session_id)
        _draw(await runtime.command(_line(words), session=session), as_json=False)
    return 0


async def _sessions(runtime: Runtime, words: list[str], as_json: bool) -> int:
    line = _line(words)
    async with runtime:
        while True:
            with _progress_bar() as progress:
                outcome = await runtime.command(line, progress=progress)
            _draw(outcome, as_json=as_json)
            if outcome.confirm is None:
                return int(outcome.failed)
            if as_json or not _output.confirm(outcome.confirm.label):
                _output.say("Nothing was changed. To go ahead without the question, add --yes.")
                return 0
            line = outcome.confirm.command


def _line(words: list[str]) -> str:
    return f"/sessions {join_arguments(words)}"


def _draw(outcome: Outcome, *, as_json: bool) -> None:
    if outcome.is_help:
        _output.show(outcome.text.replace("usage: ", "usage: qi ", 1) + _HELP)
    elif as_json:
        _show_data(outcome)
    else:
        _output.show_outcome(outcome)


def _show_data(outcome: Outcome) -> None:
    for notice in outcome.notices:
        _output.say(notice)
    _output.show_json(outcome.data, indent=2)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int | None], None] | None]:
    """Show a bar on a terminal, once the work has taken half a second."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit=" sessions", delay=0.5, leave=False) as bar:

        def progress(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield progress
