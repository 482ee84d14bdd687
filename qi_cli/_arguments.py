"""The flags, which are qi-coding-agent's."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any, NoReturn

from qi_cli import __version__

LEVELS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
SANDBOX_MODES = ("read-only", "workspace-write", "danger-full-access")
_TRUST = (
    ("-a", "--approve", True, "trust this project for this run; it approves no call"),
    ("-na", "--no-approve", False, "do not, whatever was decided"),
)
_FILE_BYTES = 1_000_000
_HEADLESS = ("-p", "--print", "--mode", "--dump-system-prompt", "--list-models", "--export")

_NO_TERMINAL = (
    "there is no terminal to talk in. For one answer, give -p and a prompt, as in: "
    'qi -p "What does this project do?". To read lines from a pipe, give --classic'
)

_USAGE = """qi [options] ["PROMPT"]      (talk in this terminal)
       qi -p [options] [PROMPT ...]
       qi -p [-c] /COMMAND         (/context, /usage, /compact, /approve, ...)
       qi --export FILE [--session PATH|ID]
       qi --list-models [WORD]
       qi exec | acp | worker      (for other programs to drive)
       qi audit | dashboard | eval (what it did, and how well)
       qi init | config | auth | sessions | list | doctor | update    (each takes --help)"""

_EPILOG = """\
To choose a model, run qi init. Or pass --model provider/name and set the provider's key
(ANTHROPIC_API_KEY, OPENAI_API_KEY, ...), or set OPENAI_BASE_URL and OPENAI_MODEL.

exit codes: 0 done; 1 failed, or no such session; 2 usage or configuration;
3 paused for approval; 128+N signal N"""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allow_abbrev = False  # one that works today would break when a flag is added

    def error(self, message: str) -> NoReturn:
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        self.exit(2, f"qi: {shown}. See {self.prog} --help.\n")


def _parser() -> Parser:
    parser = Parser(
        prog="qi",
        usage=_USAGE,
        description="A coding agent for this folder. With -p, piped input joins the prompt.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="put -- before one that starts with a dash")
    add("-p", "--print", action="store_true", help="print the answer, and exit")
    add("--mode", choices=("text", "json"), help="json prints one event on each line")
    add("--plan", action="store_true", help="change nothing until a plan is approved")
    add("--agent-teams", action="store_true", help="let the model form a team of subagents")
    add("--verbose", action="store_true", help="show tool calls and usage on standard error")
    add("-v", "--version", action="version", version=f"qi {__version__}")

    add = parser.add_argument_group("interface").add_argument
    add("--tui-mode", choices=("fullscreen", "regular"), help="regular scrolls with the terminal")
    add("--classic", action="store_true", help="plain lines")
    add("--no-color", action="store_true", help="as NO_COLOR=1")
    add("--debug", action="store_true", help="time the start; list the prompt's parts and tools")

    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="PROVIDER/NAME[:LEVEL]")
    add("--provider", metavar="NAME")
    add("--api-key", metavar="KEY", help="for that model's provider")
    add("--thinking", choices=LEVELS, metavar="LEVEL", help=", ".join(LEVELS))
    add("--models", type=as_names, metavar="LIST", help="those that ctrl+p goes through")
    add("--list-models", nargs="?", const="", metavar="WORD", help="those that can be used; exit")

    add = parser.add_argument_group("session").add_argument
    add("-c", "--continue", dest="latest", action="store_true", help="this folder's newest")
    add("-r", "--resume", action="store_true", help="choose one from a list")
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
    names = {"type": as_names, "action": "extend", "metavar": "LIST"}
    add("-t", "--tools", help="only these tools", **names)  # type: ignore[arg-type]
    add("-xt", "--exclude-tools", help="all tools but these", **names)  # type: ignore[arg-type]
    add("-nt", "--no-tools", action="store_true", help="no tools at all")
    add("-nbt", "--no-builtin-tools", action="store_true", help="none of the built-in tools")
    add_sandbox(add)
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
    _add_loading(parser.add_argument_group("trust, plugins and skills").add_argument)
    return parser


def add_sandbox(add: Callable[..., object], *short: str) -> None:
    about = f"{', '.join(SANDBOX_MODES)} (none)"
    add(*short, "--sandbox", choices=SANDBOX_MODES, metavar="MODE", help=about)


def add_trust(add: Callable[..., object], *, short: bool = True) -> None:
    for brief, flag, trust, about in _TRUST:
        add(*[brief] * short, flag, dest="trust", action="store_const", const=trust, help=about)


def _add_loading(add: Callable[..., object]) -> None:
    add_trust(add)
    paths = {"type": os.path.abspath, "action": "append", "metavar": "PATH"}
    add("-e", "--extension", help="load a plugin's folder or .py file", **paths)
    add("-ne", "--no-extensions", action="store_true", help="load no other plugins but our own")
    add("--skill", help="load a skill, or a folder of them", **paths)
    add("-ns", "--no-skills", action="store_true", help="load no other skills")


def parse() -> argparse.Namespace:
    """Return the arguments of this process, or exit with 2.

    `module` names the one that runs them. `loading` has those that `load_runtime` and
    `run_subcommand` share.
    """
    if sys.argv[1:] in (["help"], ["version"]):
        _parser().parse_args([f"--{sys.argv[1]}"])
    if sys.argv[1:2] in (["exec"], ["acp"], ["worker"]):
        from qi_cli._protocol_flags import parse_acp, parse_exec, parse_worker

        parsers = {"exec": parse_exec, "acp": parse_acp, "worker": parse_worker}
        return parsers[sys.argv[1]](sys.argv[2:])
    if sys.argv[1:2] in (["audit"], ["eval"], ["dashboard"]):  # each reads its own flags
        return argparse.Namespace(module=sys.argv[1], words=sys.argv[2:])
    arguments = _parse_subcommand(sys.argv[1:]) or _parse_turn()
    arguments.module = "interactive" if arguments.interactive else "headless"
    if arguments.subcommand or arguments.export is not None:
        arguments.module = "commands"
    settings = {
        "extensions": arguments.extension,
        "extensionsEnabled": False if arguments.no_extensions else None,
        "skills": arguments.skill,
        "skillsEnabled": False if arguments.no_skills else None,
    }
    if getattr(arguments, "agent_teams", False):
        settings["agentTeams"] = True
    if getattr(arguments, "no_session", False):  # nothing could find such a job again
        settings["shell"] = {"killBackgroundOnExit": True}
    if arguments.interactive:
        settings |= {"tuiMode": arguments.tui_mode, "enabledModels": arguments.models}
        settings["startupTrace"] = arguments.debug or None
    arguments.loading = {"trust": arguments.trust, "settings": settings}
    return arguments


def _parse_subcommand(words: list[str]) -> argparse.Namespace | None:
    """Take our own options out of `qi NAME ...`. The library reads the rest."""
    options = list(takewhile("--".__ne__, words))
    flags = ["--approve", "-na", "--no-approve", "-ne", "--no-extensions", "--json"]
    valued = ["--extension", *["--store", "--session-dir"] * ("sessions" in options)]
    # By hand, since argparse would take a subcommand's -n for the start of our -na.
    ours, rest, remaining = list[str](), list[str](), iter(options)
    for word in remaining:
        # After the name, -a is more likely meant as "all" than as a grant of trust.
        short = [] if rest else ["-a", "-e"]
        is_ours = word.partition("=")[0] in (*flags, *valued, *short)
        (ours if is_ours else rest).append(word)
        ours += islice(remaining, int(is_ours and word in (*valued, "-e")))
    rest += words[len(options) :]
    if not (rest and re.fullmatch(r"[a-z][a-z0-9-]*", rest[0])):
        return None
    if rest[0] != "sessions" and any(it.partition("=")[0] in _HEADLESS for it in options):
        return None  # the first word of a prompt
    parser = Parser(prog="qi", add_help=False)
    _add_loading(parser.add_argument)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--store", "--session-dir")
    arguments = parser.parse_args(ours)
    arguments.sessions = rest[1:] if rest[0] == "sessions" else None
    arguments.subcommand, arguments.export, arguments.interactive = rest, None, False
    return arguments


def _parse_turn() -> argparse.Namespace:
    parser = _parser()
    parser.set_defaults(sessions=None, subcommand=None)
    for word in takewhile("--".__ne__, sys.argv[1:]):
        # argparse would read qi's other flags, such as -np, as a name for the session.
        if word.startswith("-n") and word not in ("-n", "-nt", "-nbt", "-nc", "-na", "-ne", "-ns"):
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
    if arguments.list_models is not None:
        arguments.print, arguments.prompt = True, ["/models", arguments.list_models]
    _choose_interface(parser, arguments)
    arguments.verbose |= arguments.debug and not arguments.interactive

    def exclusive(*flags: str) -> None:
        values = {**vars(arguments), "continue": arguments.latest}
        given = [flag for flag in flags if values[flag.replace("-", "_")] not in (None, False)]
        if len(given) > 1:
            parser.error(f"--{given[0]} and --{given[1]} cannot be used together")

    exclusive("continue", "resume", "session", "fork", "no-session")
    exclusive("continue", "resume", "session", "session-id")
    exclusive("export", "fork", "no-session")
    exclusive("export", "dump-system-prompt")
    exclusive("tools", "no-tools")
    exclusive("tools", "no-builtin-tools")
    model, _, level = (arguments.model or "").rpartition(":")
    if model and level in LEVELS:
        arguments.model, arguments.thinking = model, arguments.thinking or level
    return arguments


def _choose_interface(parser: Parser, arguments: argparse.Namespace) -> None:
    headless = arguments.print or arguments.mode == "json" or arguments.dump_system_prompt
    arguments.interactive = not headless and arguments.export is None
    if arguments.resume and not arguments.interactive:
        parser.error("-r shows a list, so it cannot go with -p or --export. Use -c or --session")
    if arguments.interactive and not (arguments.classic or (os.isatty(0) and os.isatty(1))):
        parser.error(_NO_TERMINAL)


def as_names(text: str) -> list[str]:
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
