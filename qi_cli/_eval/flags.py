"""The flags of `qi eval`."""

import argparse
from collections.abc import Callable

from qi_cli._arguments import Parser, add_sandbox_flag, add_trust_flags, split_names

_RUN_HELP = "a baseline's name, a run's id or folder, or latest"


def parse(words: list[str]) -> argparse.Namespace:
    """Return the arguments, or exit with code 2."""
    parser = Parser(
        prog="qi eval",
        description="Run cases that tell whether an agent does its job, and follow the results.",
        epilog="exit codes: 0 done; 1 a case failed or regressed; 2 usage or configuration",
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add_action(name: str, purpose: str) -> Parser:
        subparser = actions.add_parser(name, help=purpose, description=purpose)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        if name != "list":
            subparser.add_argument(
                "--folder", metavar="DIR", help="where results are kept (.qi/evals)"
            )
        return subparser

    _add_case_filters(add_action("list", "check the cases, and show them"))
    run = add_action("run", "run the cases, and write their reports")
    _add_case_filters(run)
    _add_run_flags(run)
    add = add_action("compare", "show which cases got better or worse in a run").add_argument
    add("baseline", help=_RUN_HELP)
    add("candidate", nargs="?", default="latest", help=f"{_RUN_HELP} (the default)")
    add = add_action("promote", "keep a run as a baseline").add_argument
    add("run", help=_RUN_HELP)
    add("--as", dest="name", required=True, help="the baseline's name")
    add = add_action("trend", "show the newest runs, and write them to trends/").add_argument
    add("--limit", type=_positive(int), default=30, metavar="N", help="how many runs (30)")
    return parser.parse_args(words)


def _add_case_filters(parser: Parser) -> None:
    purpose = "files or folders of cases; by default, evals"
    parser.add_argument("paths", nargs="*", default=["evals"], metavar="PATH", help=purpose)
    add = parser.add_argument_group("choosing cases").add_argument
    add("--grep", metavar="REGEX", help="those whose id or name matches")
    for flag, purpose in {
        "--tag": "those with one of these tags",
        "--exclude-tag": "those with none of these",
        "--difficulty": "easy, medium, hard",
        "--mode": "scripted, subprocess, real",
    }.items():
        add(flag, type=_nonempty_names, action="extend", default=[], metavar="LIST", help=purpose)


def _add_run_flags(parser: Parser) -> None:
    count = _positive(int)
    add = parser.add_argument_group("running").add_argument
    add("--repeat", type=count, default=1, metavar="N", help="attempts at each case (1)")
    add("--concurrency", type=count, default=1, metavar="N", help="attempts at once (1)")
    add("--allow-real-model", action="store_true", help="run real cases, which may cost money")
    add("--model", metavar="PROVIDER/NAME", help="for real cases")
    add("--judge", action="store_true", help="have a model grade the cases with a rubric")
    add("--judge-model", metavar="PROVIDER/NAME", help="the judge's model; this implies --judge")
    add_sandbox_flag(add)
    add_trust_flags(add)

    add = parser.add_argument_group("limits of the whole run, past which it fails").add_argument
    for flag in ("--max-cases", "--max-duration-ms", "--max-total-tokens"):
        add(flag, type=count, metavar="N")
    add("--max-cost-usd", type=_positive(float), metavar="USD")

    add = parser.add_argument_group("reports").add_argument
    add("--name", help="the run's id; by default, the time")
    add(
        "--report",
        type=split_names,
        default=["md", "junit"],
        metavar="LIST",
        help="json, md, junit",
    )
    add("--langfuse", action=argparse.BooleanOptionalAction, help="send the run to Langfuse")
    add("--langfuse-datasets", action="store_true", help="send a dataset and scores too")


def _nonempty_names(text: str) -> list[str]:
    """Split a list, and refuse an empty one, or an unset `--tag "$TAG"` would choose every case."""
    if not (names := split_names(text)):
        raise argparse.ArgumentTypeError("give a name, or leave the flag out")
    return names


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """Return an argparse type that accepts only positive numbers of a kind."""

    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < 1e15:
            raise argparse.ArgumentTypeError("give a number above 0, of up to 15 digits")
        return value

    return number
