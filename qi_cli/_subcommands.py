"""Subcommands and `qi --export`. The library runs them, and this module prints the outcome."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qi_cli import _output
from qi_cli._startup import LoadedConfig, check_store_exists, find_session
from qi_core import Runtime, load_runtime, run_subcommand
from qi_core.commands import Outcome, join_arguments
from qi_core.errors import InvalidInput

_SESSIONS_HELP_FOOTER = """
Every action takes --json, and --store URL to override the store in the settings.
"""


def run(arguments: Namespace) -> int:
    """Run the command, and return the exit code."""
    if arguments.subcommand and arguments.sessions is None:
        return _run_library_subcommand(arguments)
    # `qi sessions` and `--export` are both served by the slash command /sessions.
    loaded = LoadedConfig()
    runtime = load_runtime(
        store=arguments.store, extensions=[loaded], provision=False, **arguments.loading
    )
    if _needs_existing_store(arguments.sessions or []):
        check_store_exists(runtime.sessions.store, loaded.config)
    if arguments.export is not None:
        return asyncio.run(_export(runtime, arguments))
    return asyncio.run(_run_sessions(runtime, arguments.sessions, as_json=arguments.json))


def _needs_existing_store(words: list[str]) -> bool:
    creates_sessions = words[:1] in (["new"], ["import"])
    return not (creates_sessions or "-h" in words or "--help" in words)


def _run_library_subcommand(arguments: Namespace) -> int:
    words = arguments.subcommand
    outcome = run_subcommand(words, _output.Console(), **arguments.loading)
    if outcome is None:
        raise InvalidInput(
            f"{words[0]:.40} is not a subcommand. To ask the model, give -p, or put -- before a "
            'prompt or quotes around it: qi "What does this project do?"'
        )
    _print_outcome(outcome, as_json=arguments.json and not outcome.is_help)
    return int(outcome.failed)


async def _export(runtime: Runtime, arguments: Namespace) -> int:
    words = ["export", f"--out={arguments.export}"]
    if arguments.force:
        words.append("--force")
    if Path(arguments.export).suffix.lower() not in (".html", ".htm", ".md", ".markdown", ".json"):
        words.append("--format=jsonl")
    async with runtime:
        session = None
        if arguments.session is not None:
            session = await find_session(runtime.sessions, arguments.session)
        elif arguments.session_id is not None:
            session = await runtime.sessions.open(arguments.session_id)
        outcome = await runtime.command(f"/sessions {join_arguments(words)}", session=session)
        _output.print_outcome(outcome)
    return 0


async def _run_sessions(runtime: Runtime, words: list[str], *, as_json: bool) -> int:
    """Run `qi sessions`, and then any follow-up command that the user confirms."""
    line = f"/sessions {join_arguments(words)}"
    async with runtime:
        while True:
            with _progress_bar() as progress:
                outcome = await runtime.command(line, progress=progress)
            if outcome.is_help:
                help_text = outcome.text.replace("usage: ", "usage: qi ", 1)
                _output.print_result(help_text + _SESSIONS_HELP_FOOTER)
            else:
                _print_outcome(outcome, as_json=as_json)
            if outcome.confirm is None:
                return int(outcome.failed)
            if as_json or not _output.confirm(outcome.confirm.label):
                _output.print_notice(
                    "Nothing was changed. To go ahead without the question, add --yes."
                )
                return 0
            line = outcome.confirm.command


def _print_outcome(outcome: Outcome, *, as_json: bool) -> None:
    if as_json:
        for notice in outcome.notices:
            _output.print_notice(notice)
        _output.print_json(outcome.data, indent=2)
    else:
        _output.print_outcome(outcome)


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
