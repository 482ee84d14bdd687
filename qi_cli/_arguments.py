"""The flags, which are qi-coding-agent's."""

import argparse
import os
import sys
from itertools import takewhile
from typing import NoReturn

from qi_cli import __version__

_LEVELS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
_FILE_BYTES = 1_000_000

_USAGE = """qi -p [options] [PROMPT ...]
       qi -p [-c] /COMMAND         (/context, /usage, /compact, /approve, ...)
       qi --export FILE [--session PATH|ID]
       qi sessions [ACTION ...]    (see qi sessions --help)"""

_EPILOG = """\
To choose a model, pass --model provider/name and set the provider's key (ANTHROPIC_API_KEY,
OPENAI_API_KEY, ...), or set OPENAI_BASE_URL and OPENAI_MODEL for a compatible server, or
put defaultProvider and defaultModel in ~/.qi/agent/settings.json.

exit codes: 0 done; 1 failed, or no such session; 2 usage or configuration;
3 paused for approval; 128+N signal N"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        self.exit(2, f"qi: {shown}. See qi --help.\n")


def _parser() -> _Parser:
    parser = _Parser(
        prog="qi",
        usage=_USAGE,
        description="Run a turn of a coding agent in this folder. Piped input joins the prompt.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="put -- before one that starts with a dash")
    add("-p", "--print", action="store_true", help="print the answer, and exit")
    add("--mode", choices=("text", "json"), help="json prints one event on each line")
    add("--verbose", action="store_true", help="show tool calls and usage on standard error")
    add("-v", "--version", action="version", version=f"qi {__version__}")

    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="PROVIDER/NAME[:LEVEL]")
    add("--provider", metavar="NAME")
    add("--api-key", metavar="KEY", help="for that model's provider")
    add("--thinking", choices=_LEVELS, metavar="LEVEL", help=", ".join(_LEVELS))

    add = parser.add_argument_group("session").add_argument
    add("-c", "--continue", dest="latest", action="store_true", help="this folder's newest")
    add("--session", metavar="PATH|ID", help="a session file, an id, or the start of one")
    add("--session-id", metavar="ID", help="this exact id, created if it is new")
    add("--fork", metavar="PATH|ID", help="go on in a copy of a session")
    add(
        "--store",
        "--session-dir",
        metavar="DIR|URL",
        help="a folder, sqlite:///... or postgresql://...",
    )
    add("--no-session", action="store_true", help="store nothing")
    add("-n", "--name", help="the session's title")
    add("--export", metavar="FILE", help="write a session as .html, .md, .json, or else JSONL")
    add("--force", action="store_true", help="let --export replace a file")

    add = parser.add_argument_group("tools and prompt").add_argument
    names = {"type": _names, "action": "extend", "metavar": "LIST"}
    add("-t", "--tools", help="only these tools", **names)  # type: ignore[arg-type]
    add("-xt", "--exclude-tools", help="all tools but these", **names)  # type: ignore[arg-type]
    add("-nt", "--no-tools", action="store_true", help="no tools at all")
    add("-nbt", "--no-builtin-tools", action="store_true", help="none of the built-in tools")
    modes = ("read-only", "workspace-write", "danger-full-access")
    add("--sandbox", choices=modes, metavar="MODE", help=", ".join(modes) + " (none)")
    add("--system-prompt", type=_text, metavar="TEXT|FILE", help="replace the system prompt")
    add(
        "--append-system-prompt",
        type=_text,
        action="append",
        metavar="TEXT|FILE",
        help="add to the system prompt; may be repeated",
    )
    add("-nc", "--no-context-files", action="store_true", help="leave out AGENTS.md and its kin")
    add("--dump-system-prompt", action="store_true", help="print the system prompt, and exit")
    return parser


def parse() -> argparse.Namespace:
    """Return the arguments of this process, or exit with 2."""
    return _parse_sessions(sys.argv[1:]) or _parse_turn()


def _parse_sessions(words: list[str]) -> argparse.Namespace | None:
    """Take our own options out of `qi sessions ...`. The library reads the rest."""
    if "sessions" not in words:
        return None
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--store", "--session-dir")
    parser.add_argument("--json", action="store_true")
    options = list(takewhile("--".__ne__, words))
    arguments, rest = parser.parse_known_args(options)
    if rest[:1] != ["sessions"]:
        return None
    arguments.sessions, arguments.export = rest[1:] + words[len(options) :], None
    return arguments


def _parse_turn() -> argparse.Namespace:
    parser = _parser()
    parser.set_defaults(sessions=None)
    for word in takewhile("--".__ne__, sys.argv[1:]):
        # argparse would read qi's other flags, such as -ns, as a name for the session.
        if word.startswith("-n") and word not in ("-n", "-nt", "-nbt", "-nc"):
            parser.error(f"{word} is not an option")
    arguments, unknown = parser.parse_known_args()
    # argparse takes one run of words as the prompt; those after a later option are left over.
    if flags := [word for word in unknown if word.startswith("-")]:
        parser.error(f"{flags[0].partition('=')[0]} is not an option")
    arguments.prompt += unknown
    if arguments.export is not None and arguments.prompt:
        parser.error("--export runs no turn, so it takes no prompt")
    if arguments.force and arguments.export is None:
        parser.error("--force goes with --export")
    headless = arguments.print or arguments.mode == "json" or arguments.dump_system_prompt
    if not headless and arguments.export is None:
        parser.error('give -p and a prompt, as in: qi -p "What does this project do?"')

    def exclusive(*flags: str) -> None:
        values = {**vars(arguments), "continue": arguments.latest}
        given = [flag for flag in flags if values[flag.replace("-", "_")] not in (None, False)]
        if len(given) > 1:
            parser.error(f"--{given[0]} and --{given[1]} cannot be used together")

    exclusive("continue", "session", "fork", "no-session")
    exclusive("continue", "session", "session-id")
    exclusive("export", "fork", "no-session")
    exclusive("export", "dump-system-prompt")
    exclusive("tools", "no-tools")
    exclusive("tools", "no-builtin-tools")
    model, _, level = (arguments.model or "").rpartition(":")
    if model and level in _LEVELS:
        arguments.model, arguments.thinking = model, arguments.thinking or level
    return arguments


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _text(value: str) -> str:
    """Return the content of the file that the value names, or else the value."""
    if not os.path.exists(value) or os.path.isdir(value):
        return value
    try:
        with open(value, "rb") as file:
            data = file.read(_FILE_BYTES + 1)
        if len(data) > _FILE_BYTES:
            raise argparse.ArgumentTypeError(f"{value} is past the limit of {_FILE_BYTES:,} bytes")
        return data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{value} must be saved as UTF-8") from None
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {value}: {error.strerror}") from None
