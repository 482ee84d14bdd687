"""The runtime options and plugins that carry out Codex's flags."""

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from qi_cli._protocols import common_runtime_options
from qi_core import Deny, Tool, ToolCall, hookimpl
from qi_core.config import Config
from qi_core.stores import MemoryStore

_UNCONFINED = (
    "Commands are denied, because this machine has no sandbox for them. To let them run "
    "unconfined, the user can set sandbox.required to false."
)


class Offer:
    """The plugin that withholds the tools that `--config` rules out."""

    def __init__(self, arguments: Namespace) -> None:
        # "untrusted" requires approval for all other tools, and nobody is present to give it.
        self._read_only_tools = arguments.approval == "untrusted"
        self._withheld = ("web_search",) if arguments.web_search == "disabled" else ()

    @hookimpl(trylast=True)
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        if self._read_only_tools:
            tools = [tool for tool in tools if tool.read_only]
        return [tool for tool in tools if tool.name not in self._withheld]


class NoUnconfinedCommands:
    """The guard that denies commands if `-s` asked for a sandbox and this machine has none.

    The file tools confine themselves to the workspace, so they still work.
    """

    def __init__(self, arguments: Namespace) -> None:
        wants_sandbox = arguments.sandbox == "workspace-write"
        self.enabled = wants_sandbox and not _has_required_setting(arguments)

    @hookimpl
    def qi_notices(self) -> list[str]:
        return [_UNCONFINED] if self.enabled else []

    @hookimpl
    def qi_check_tool(self, call: ToolCall) -> Deny | None:
        return Deny(_UNCONFINED) if self.enabled and call.name == "bash" else None


def runtime_options(arguments: Namespace) -> dict[str, Any]:
    """Return the arguments of `load_runtime`."""
    cwd = arguments.cd or "."
    resumes = arguments.thread is not None or arguments.last
    settings = {
        "sandbox": _sandbox_settings(arguments, cwd),
        "additionalDirectories": arguments.add_dir,
    }
    if arguments.output_schema:  # A plan would not fit the schema.
        settings["plan"] = {"intent": "off"}
    variables = {
        "OPENAI_API_KEY": os.environ.get("CODEX_API_KEY"),
        "OPENAI_BASE_URL": arguments.base_url,
    }
    options = common_runtime_options(arguments, **settings)
    options["cwd"] = cwd
    options["variables"] = {name: value for name, value in variables.items() if value}
    if arguments.base_url and (arguments.model or not resumes):
        options["provider"] = "openai"
    if arguments.ephemeral:
        options["auto_title"] = False
        if not resumes:  # A resumed session must be read from the real store.
            options["store"] = MemoryStore()
    return options


def _has_required_setting(arguments: Namespace) -> bool:
    """Return whether `sandbox.required` says what to do on a machine without a sandbox."""
    return bool(Config(arguments.cd or ".", trust=arguments.trust).layers("sandbox", "required"))


def _sandbox_settings(arguments: Namespace, cwd: str) -> dict[str, bool]:
    """Return the settings of the sandbox that the flags imply."""
    if not arguments.sandbox and arguments.network is None:
        return {}
    config = Config(cwd, trust=arguments.trust)
    sandbox = {}
    if arguments.sandbox and not _has_required_setting(arguments):
        sandbox["required"] = False
    mode = arguments.sandbox or config.read(object, "sandbox", "mode")
    # Codex's key is sandbox_workspace_write.network_access, so it opens nothing in read-only mode.
    if not (arguments.network and mode == "read-only"):
        sandbox["network"] = arguments.network
    return sandbox
