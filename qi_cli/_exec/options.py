"""What Codex's flags mean for a runtime."""

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from qi_cli._driven import load_options
from qi_core import Deny, Tool, ToolCall, hookimpl
from qi_core.config import Config
from qi_core.stores import MemoryStore

_UNCONFINED = (
    "Commands are denied, because this machine has no sandbox for them. To let them run "
    "unconfined, the user can set sandbox.required to false."
)


class Offer:
    """The plugin that withholds what `--config` rules out."""

    def __init__(self, arguments: Namespace) -> None:
        self._only_looks = arguments.approval == "untrusted"  # nobody could approve the rest
        self._withheld = ("web_search",) if arguments.web_search == "disabled" else ()

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        allowed = (it for it in tools if it.read_only or not self._only_looks)
        return [it for it in allowed if it.name not in self._withheld]


class NoUnconfinedCommands:
    """The guard that denies commands if `-s` asked for a sandbox and this machine has none.

    The file tools keep to the workspace by themselves, so they go on working.
    """

    def __init__(self, arguments: Namespace) -> None:
        wants_sandbox = arguments.sandbox == "workspace-write"
        self.applies = wants_sandbox and not _has_set_required(arguments)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return [_UNCONFINED] if self.applies else []

    @hookimpl
    def qi_check_tool(self, call: ToolCall) -> Deny | None:
        return Deny(_UNCONFINED) if self.applies and call.name == "bash" else None


def for_runtime(arguments: Namespace) -> dict[str, Any]:
    """Return those for `load_runtime`."""
    cwd, resumes = arguments.cd or ".", arguments.thread is not None or arguments.last
    settings = {"sandbox": _sandbox(arguments, cwd), "additionalDirectories": arguments.add_dir}
    if arguments.output_schema:  # a plan would not fit it
        settings["plan"] = {"intent": "off"}
    given = {
        "OPENAI_API_KEY": os.environ.get("CODEX_API_KEY"),
        "OPENAI_BASE_URL": arguments.base_url,
    }
    options = load_options(arguments, **settings)
    options |= {"cwd": cwd, "variables": {name: it for name, it in given.items() if it}}
    if arguments.base_url and (arguments.model or not resumes):
        options["provider"] = "openai"
    if arguments.ephemeral:
        options["auto_title"] = False
        if not resumes:  # or the store is still needed, to read the session from
            options["store"] = MemoryStore()
    return options


def _has_set_required(arguments: Namespace) -> bool:
    """Whether the user has said what is to happen on a machine without a sandbox."""
    return bool(Config(arguments.cd or ".", trust=arguments.trust).layers("sandbox", "required"))


def _sandbox(arguments: Namespace, cwd: str) -> dict[str, bool]:
    """Return the settings of the sandbox that the flags imply."""
    if not arguments.sandbox and arguments.network is None:
        return {}
    config, sandbox = Config(cwd, trust=arguments.trust), {}
    if arguments.sandbox and not _has_set_required(arguments):
        sandbox["required"] = False
    mode = arguments.sandbox or config.read(object, "sandbox", "mode")
    if not (arguments.network and mode == "read-only"):  # as the key's name says
        sandbox["network"] = arguments.network
    return sandbox
