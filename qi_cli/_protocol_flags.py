"""The flags of `qi exec`, which are Codex's, and of `qi acp` and `qi worker`."""

import argparse
import math
import os
import tomllib
from contextlib import suppress
from typing import Any

from qi_cli._arguments import LEVELS, SANDBOX_MODES, Parser, add_sandbox, add_trust

_EFFORTS = {"none": "off", "ultra": "max", "persistent": "max"}
_CONFIG: dict[str, tuple[str, type | tuple[str, ...]]] = {
    "model": ("model", str),
    "model_reasoning_effort": ("thinking", (*LEVELS, *_EFFORTS)),
    "openai_base_url": ("base_url", str),
    "sandbox_mode": ("sandbox", SANDBOX_MODES),
    "sandbox_workspace_write.network_access": ("network", bool),
    "web_search": ("web_search", ("disabled", "live")),
    "approval_policy": ("approval", ("never", "on-request", "on-failure", "untrusted")),
}
"""For each key of --config: the argument that it stands for, and what it takes."""


def _parser(name: str, usage: str, description: str) -> Parser:
    parser = Parser(prog=f"qi {name}", usage=usage, description=description)
    parser.set_defaults(module=name)
    add = parser.add_argument
    add("-C", "--cd", metavar="DIR", help="work in this folder")
    add("-m", "--model", metavar="PROVIDER/NAME")
    add_sandbox(add, "-s")
    add("--store", metavar="DIR|URL", help="keep sessions there")
    add_trust(add, short=False)  # in Codex, -a means something else
    return parser


def parse_acp(words: list[str]) -> argparse.Namespace:
    about = "Be an editor's agent: the Agent Client Protocol, on standard input and output."
    return _parser("acp", "qi acp [options]", about).parse_args(words)


def parse_worker(words: list[str]) -> argparse.Namespace:
    about = "Run the turns that a Fleet has queued in PostgreSQL. SIGTERM or Ctrl+C drains."
    parser = _parser("worker", "qi worker [options] [MODULE:FUNCTION]", about)
    add = parser.add_argument
    about = "builds the Runtime of each job; by default, all share the one that qi uses"
    add("function", nargs="?", metavar="MODULE:FUNCTION", help=about)
    add("--queue", default="default", metavar="NAME", help="take the jobs of this queue")
    add("--concurrency", type=int, default=16, metavar="N", help="turns at once (16)")
    add("--tries", type=int, default=3, metavar="N", help="for a turn that kills its worker (3)")
    add("--drain", type=float, default=25, metavar="SECONDS", help="time left after a signal (25)")
    arguments = parser.parse_args(words)
    if not 0 <= arguments.drain <= math.inf:
        parser.error("--drain takes a number of seconds")
    if arguments.function and (arguments.model or arguments.sandbox):
        parser.error("with MODULE:FUNCTION, the function chooses the model and the sandbox")
    return arguments


def parse_exec(words: list[str]) -> argparse.Namespace:
    usage = "qi exec [options] [PROMPT|-]\n       qi exec [options] resume ID|--last [PROMPT|-]"
    parser = _parser(
        "exec", usage, "Run one turn as `codex exec` does. Piped input joins the prompt."
    )
    parser.set_defaults(thinking=None, base_url=None, network=None, web_search=None, approval=None)
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("--json", "--experimental-json", action="store_true", help="print Codex's events")
    add("--last", action="store_true", help="resume the folder's newest session")
    paths: dict[str, Any] = {"type": os.path.abspath, "action": "append", "default": []}
    add("-i", "--image", metavar="FILE", help="attach it; may be repeated", **paths)
    add("--add-dir", metavar="DIR", help="let the tools write there too", **paths)
    add("-o", "--output-last-message", metavar="FILE", help="write the answer there too")
    add("--output-schema", metavar="FILE", help="a JSON schema that the answer must fit")
    add("--ephemeral", action="store_true", help="store nothing")
    add("-c", "--config", action="append", default=[], metavar="KEY=VALUE", help=", ".join(_CONFIG))
    add = parser.add_argument_group("accepted, with no effect").add_argument
    add("--full-auto", action="store_true")
    add("--skip-git-repo-check", action="store_true")
    add("--color", choices=("always", "never", "auto"))
    add("--thread-source", metavar="NAME")

    split = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_intermixed_args(words[:split])
    for word in unknown:
        parser.error(f"{word.partition('=')[0]:.60} is not supported")
    if (path := arguments.output_last_message) in ("/dev/stdout", "/dev/fd/1"):
        if arguments.json:
            parser.error(f"with --json, {path} is for the events. Give -o a file")
        arguments.output_last_message = None  # the answer is printed there anyway
    flags = dict(vars(arguments))
    for pair in arguments.config:
        name, value = _setting(parser, pair)
        if flags[name] is None:
            setattr(arguments, name, value)
    _read_words(parser, arguments, words[split + 1 :])
    return arguments


def _setting(parser: Parser, pair: str) -> tuple[str, object]:
    key, _, text = map(str.strip, pair.partition("="))
    if key not in _CONFIG:
        parser.error(f"--config {key:.60} is not supported. Those that are: {', '.join(_CONFIG)}")
    value: object = text  # as in Codex, what is not TOML is a string
    with suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {text}")["value"]
    name, takes = _CONFIG[key]
    if isinstance(takes, tuple) and value not in takes:
        parser.error(f"--config {key}={text:.40} is not supported. Use {', '.join(takes)}")
    if isinstance(takes, type) and not isinstance(value, takes):
        parser.error(f"--config {key} takes {'true or false' if takes is bool else 'a string'}")
    return name, _EFFORTS.get(str(value), value) if name == "thinking" else value


def _read_words(parser: Parser, arguments: argparse.Namespace, literal: list[str]) -> None:
    """Set `thread` and `prompt`. `literal` are the words after a `--`."""
    resumes, words = arguments.words[:1] == ["resume"], [*arguments.words, *literal]
    arguments.thread = None
    if arguments.words[:1] in (["fork"], ["review"]):
        parser.error(f"{words[0]} is not supported. For a prompt that starts so, put -- before it")
    if arguments.last and not resumes:
        parser.error("--last goes with resume")
    if resumes and not arguments.last:
        if not words[1:]:
            parser.error("resume takes a session's id, or --last")
        arguments.thread = words.pop(1)
    arguments.prompt = " ".join(words[resumes:])
    arguments.prompt = "" if arguments.prompt == "-" else arguments.prompt
