"""The arguments of `/sessions`. Its messages say "sessions", to suit `qi sessions` as well."""

import argparse
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from qi_core.commands import split_arguments
from qi_core.extensions._shared.parser import HelpRequested, Parser

FORMATS = ("md", "html", "json", "jsonl")

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_ID = "an id, or the start of one"
_ALL = "every project's, not only this one's"


def parse(arguments: str) -> dict[str, Any] | str:
    """Return the options, with a method of `Actions` under "do"; or else the help."""
    words = split_arguments(arguments)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "list")
    try:
        return vars(_parser().parse_args(words))
    except HelpRequested as help:
        return str(help)


def _parser() -> Parser:
    parser = Parser(prog="sessions", description="Manage the stored sessions.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, help: str, do: str = "") -> Callable[..., object]:
        sub = actions.add_parser(name, help=help, description=help)
        sub.set_defaults(do=do or name)
        return sub.add_argument

    def paged(add: Callable[..., object]) -> None:
        add("--all", dest="everywhere", action="store_true", help=_ALL)
        add("--limit", type=int, default=20, metavar="N", help="the size of a page (20)")
        add("--cursor", help="where the page before said that the next starts")

    add = action("list", "show this project's sessions, newest first", "listing")
    paged(add)
    add("--trash", action="store_true", help="those in the trash")

    add = action("info", "describe a session")
    add("id", nargs="?", type=_id, metavar="ID", help=f"{_ID} (the current or newest)")

    add = action("switch", "go on in another session")
    add("id", type=_id, metavar="ID", help=_ID)

    add = action("new", "start a session")
    add("name", nargs="*", metavar="NAME")

    add = action("rename", "set a session's title")
    add("id", type=_id, metavar="ID", help=_ID)
    add("name", nargs="+", metavar="NAME")

    add = action("delete", "move sessions to the trash")
    add("ids", nargs="+", type=_id, metavar="ID", help=_ID)
    add("--force", action="store_true", help="delete them for good; needs their whole ids")

    add = action("restore", "take sessions out of the trash")
    add("ids", nargs="+", type=_id, metavar="ID", help=_ID)

    add = action("purge", "delete what has long been in the trash, after a preview")
    add("ids", nargs="*", type=_id, metavar="ID", help="no more than these, by their whole ids")
    add("--older-than", type=_age, default="30d", metavar="AGE", help="as 0, 12h or 2w (30d)")
    add("--all", dest="everywhere", action="store_true", help=_ALL)
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--dry-run", action="store_true", help="only show the preview")

    add = action("search", "find sessions by what was said in them")
    add("text", nargs="+", metavar="TEXT", help="put -- before text that starts with a dash")
    paged(add)

    add = action("export", "write a session to a file")
    add("id", nargs="?", type=_id, metavar="ID", help=f"{_ID} (the current or newest)")
    add("--format", choices=FORMATS, help="by default as the file's name says, else md")
    add("--out", metavar="PATH", help="a file, a folder, or - to show it (exports/ID.FORMAT)")
    add("--force", action="store_true", help="replace the file that --out names")

    add = action(
        "import", "add JSON or JSONL exports, or files of qi, pi or q-code", "import_files"
    )
    add("files", nargs="+", type=_file, metavar="FILE")
    add("--id", type=_id, help="a new id, if the session's own is taken")
    add("--here", action="store_true", help="put it in this project, not its own")

    add = action("copy", "copy sessions to another store, or bring their copies up to date")
    add("ids", nargs="*", type=_id, metavar="ID", help=f"{_ID} (this project's, with its trash)")
    add("--to", required=True, metavar="URL", help="a folder, sqlite:///... or postgresql://...")
    add("--all", dest="everywhere", action="store_true", help=_ALL)
    return parser


def _id(word: str) -> str:
    if ":" in word or "=" in word:
        raise argparse.ArgumentTypeError("give a session's id, not a store's address")
    return word


def _file(word: str) -> str:
    if "://" in word or "\0" in word:
        raise argparse.ArgumentTypeError("give the path of a file")
    return word


def _age(word: str) -> timedelta:
    if word == "0":
        return timedelta()
    if found := re.fullmatch(r"([0-9]{1,8})([smhdw])", word):
        return timedelta(**{_UNITS[found[2]]: int(found[1])})
    raise argparse.ArgumentTypeError("give a number and s, m, h, d or w, such as 30d")
