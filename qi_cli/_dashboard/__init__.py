"""`qi dashboard`: read-only pages about sessions, audit events and evals, for this machine.

`server` listens, `app` routes a request, `pages` gathers the data for each page, and `renderer`
turns that data into HTML that contains no key and no absolute path.
"""

import asyncio
from argparse import ArgumentTypeError, Namespace
from importlib.util import find_spec
from pathlib import Path

from qi_cli._arguments import Parser
from qi_core.errors import ConfigError

HOSTS = ("127.0.0.1", "localhost", "::1")
DEFAULT_PORTS = range(48888, 48908)


def run(arguments: Namespace) -> int:
    """Serve until a signal says to stop, and return the exit code."""
    flags = _parser().parse_args(arguments.words)
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise ConfigError("qi dashboard needs the extra web. In a clone: pip install '.[web]'")
    from qi_cli._dashboard.server import serve

    asyncio.run(serve(flags, DEFAULT_PORTS if flags.port is None else [flags.port]))
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="qi dashboard",
        description="Look at sessions, audit events and evals in a browser. It changes nothing.",
        epilog="There is no login: every user of this machine can open the pages.",
    )
    add = parser.add_argument
    add("--open", action="store_true", help="open it in a browser")
    add("--text", action="store_true", help="show prompts, answers, and tools' input and output")
    add("--store", metavar="DIR|URL", help="by default, the one in the settings")
    add(
        "--audit-dir", type=_parse_folder, metavar="DIR", help="by default, the one in the settings"
    )
    add("--host", choices=HOSTS, default=HOSTS[0], help="only a loopback address")
    add(
        "--port",
        type=_parse_port,
        help=f"by default the first free one from {DEFAULT_PORTS[0]}; 0 is any",
    )
    return parser


def _parse_port(word: str) -> int:
    if not (word.isdecimal() and int(word) < 2**16):
        raise ArgumentTypeError("give a number from 0 to 65535")
    return int(word)


def _parse_folder(word: str) -> Path:
    folder = Path(word).expanduser()
    if not folder.is_dir():
        raise ArgumentTypeError(f"there is no folder {word}")
    return folder
