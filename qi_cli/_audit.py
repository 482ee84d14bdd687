"""`qi audit verify` and `qi audit tail`, which read the audit log."""

import json
import os
import select
import threading
from argparse import ArgumentTypeError, Namespace
from datetime import date

from qi_cli import _output
from qi_cli._arguments import Parser
from qi_core.config import Config
from qi_core.errors import InvalidInput
from qi_core.extensions import AuditLog


def run(arguments: Namespace) -> int:
    """Run the action, and return the exit code."""
    options = _parser().parse_args(arguments.words)
    log = AuditLog(options.dir) if options.dir else AuditLog.from_config(Config())
    if not os.path.exists(log.folder) and not getattr(options, "follow", False):
        raise InvalidInput(f"There is no audit log in {log.folder}. Run a turn, or give --dir.")
    return _verify(log, options) if options.action == "verify" else _tail(log, options)


def _parser() -> Parser:
    parser = Parser(prog="qi audit", description="Read the log of what qi has done.")
    actions = parser.add_subparsers(dest="action", required=True)

    about = "check that every line is whole, and that none is missing"
    verify = actions.add_parser("verify", help=about, description=about)
    day = "a day in UTC, such as 2026-05-25"
    add = verify.add_argument
    add("--from", dest="since", type=_parse_day, default=date.min, metavar="DAY", help=day)
    add("--to", dest="until", type=_parse_day, default=date.max, metavar="DAY", help="the last day")
    add("--json", action="store_true", help="print the result as JSON")

    about = "print the last events, as JSON lines"
    tail = actions.add_parser("tail", help=about, description=about)
    add = tail.add_argument
    add("-n", "--lines", type=_parse_count, default=20, metavar="N", help="how many events (20)")
    add("--session", metavar="ID", help="only the events of this session and its subagents")
    add("--event", metavar="NAME", help="such as tool.result, or 'tool.*'")
    add("-f", "--follow", action="store_true", help="keep printing new events, until Ctrl+C")

    for action in (verify, tail):
        action.add_argument(
            "--dir", "--audit-dir", help="the log's folder, if not the configured one"
        )
    return parser


def _parse_day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text:.40} is not a day. Write it as 2026-05-25") from None


def _parse_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ArgumentTypeError(f"{text:.40} is not a count. Give 0 or more")
    return int(text)


def _verify(log: AuditLog, options: Namespace) -> int:
    report = log.verify(since=options.since, until=options.until)
    if not report["files"]:
        raise InvalidInput(f"{log.folder} has no file to verify. Check --from, --to and --dir.")
    if options.json:
        _output.print_json(report, indent=2)
    else:
        counts = (f"{key}: {report[key]:,}" for key in ("files", "events", "dropped", "faults"))
        _output.print_result("\n".join([*report["problems"], ", ".join(counts)]))
    return 1 if report["faults"] or report["dropped"] else 0


def _tail(log: AuditLog, options: Namespace) -> int:
    filters = {"last": options.lines, "session": options.session, "event": options.event}
    if options.follow and hasattr(select, "poll"):
        threading.Thread(target=_exit_when_reader_closes, daemon=True).start()
    records = log.follow(**filters) if options.follow else log.read(**filters)
    for record in records:
        _output.print_result(json.dumps(record, separators=(",", ":")))
    if options.lines and not records:
        _output.print_notice("No event matches.")
    return 0


def _exit_when_reader_closes() -> None:
    """Exit once standard output is closed, so that `qi audit tail -f | head -1` ends."""
    watch = select.poll()
    watch.register(1, 0)
    watch.poll()
    os._exit(0)
