"""One start: the settings that hold in a folder, and the plugins and the store that they name."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from qi_core import extensions as built_in
from qi_core._hooks.dispatch import Hooks, Plugin
from qi_core._load import confinement, options, prompts
from qi_core._load.discovery import Plugins
from qi_core._load.providers import Providers
from qi_core._load.settings import Settings
from qi_core._load.trusting import Trusting, ignored
from qi_core._protocols import SandboxMode
from qi_core._store import SessionStore
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.extensions import (
    _audit,
    _code_search,
    _command_hooks,
    _gitlab,
    _infra,
    _mcp,
    _memory,
    _mentions,
    _plan,
    _rewind,
    _skills,
    _styles,
    _subagents,
    _tool_folders,
    _tracing,
    _user_commands,
    _web,
)
from qi_core.extensions._conversation_commands import ConversationCommands
from qi_core.extensions._model_list import ModelList
from qi_core.extensions._shared.tool_names import Q_CODE_TOOLS
from qi_core.stores import JsonlStore, open_store
from qi_core.workspaces import LocalWorkspace

SELF_CONFIGURED = {
    "mentions": _mentions,
    "code_search": _code_search,
    "web": _web,
    "memory": _memory,
    "rewind": _rewind,
    "plan_mode": _plan,
    "subagents": _subagents,
    "user_commands": _user_commands,
    "skills": _skills,
    "output_styles": _styles,
    "tool_folders": _tool_folders,
    "mcp": _mcp,
    "command_hooks": _command_hooks,
    "gitlab_kb": _gitlab,
    "infra": _infra,
    "audit": _audit,
    "tracing": _tracing,
}
"""Modules with a `qi_setup`, just as an installed plugin may be."""

BUILT_IN_TOOLS = {
    "coding": "read ls find grep write edit bash clarify job_status job_tail job_kill job_list",
    "tasks": "task_create task_update task_get task_list todo_write",
    "code_search": "code_search",
    "web": "web_fetch web_search start_preview",
    "memory": "memory_write memory_read",
    "plan_mode": "enter_plan_mode",
    "subagents": "agent team_create send_message team_delete",
}
"""What `defaultTools` chooses from, by plugin. Plan mode keeps the tools that lead out of it."""
EVERY_TOOL = " ".join(BUILT_IN_TOOLS.values()).split()


def with_flags(
    settings: Mapping[str, Any] | None, *, sandbox: SandboxMode | None, auto_title: bool | None
) -> Mapping[str, Any]:
    """Return the top layer, with the arguments that stand for a setting."""
    if sandbox not in (None, *(modes := get_args(SandboxMode))):
        raise ConfigError(f"{sandbox!r:.60} is not a sandbox mode. Use {', '.join(modes)}.")
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"settings= takes a dict, not {type(settings).__name__}.")
    flags = {**(settings or {}), **options.given(autoTitle=auto_title)}
    if sandbox:
        flags["sandbox"] = {**flags.get("sandbox", {}), "mode": sandbox}
    return flags


def real_folder(cwd: str | os.PathLike[str]) -> str:
    """Raises ConfigError if it is no folder."""
    return LocalWorkspace(cwd).root


class Start:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings = self.config.read(Settings)
        self.sandboxed = self.settings.sandbox.mode != "danger-full-access"
        self.plugins = Plugins(self.config)

    def assemble(
        self,
        *,
        prompt: str | None = None,
        tools: Iterable[str] | None = None,
        context_files: bool = True,
        given: Sequence[object] = (),
    ) -> tuple[list[Plugin], Providers]:
        """Return every plugin, in the order in which they are called, and the providers.

        `tools` are the built-in ones to offer; by default, those in `defaultTools`.
        """
        config, settings, plugins = self.config, self.settings, self.plugins
        others = plugins.discover(beside=given)
        others += [plugin for hooks in given for plugin in plugins.given(hooks)]
        providers = Providers(config, settings, Hooks(others).by_name("qi_models"))
        if prompt is None:
            prompt = prompts.system_md(config, self.sandboxed)
        context = settings.context
        sizes = options.given(file_chars=context.file_chars, rule_chars=context.file_rule_chars)
        makers: dict[str, Callable[[], object]] = {
            "coding": partial(built_in.coding, prompt=prompt, shell=self._shell()),
            "tasks": built_in.tasks,
            "environment": built_in.environment,
            "context_files": partial(
                built_in.context_files, user_folder=config.user_folder, **sizes
            ),
            "loop_guard": built_in.loop_guard,
            "session_commands": partial(built_in.session_commands, extensions=others),
            "conversation_commands": partial(ConversationCommands, config.mask),
            "models": partial(ModelList, providers.available),
            "trust": partial(Trusting, config, plugins.notices),
            "permissions": partial(confinement.policy, config, settings),
            "titles": built_in.titles,
        }
        sources = {
            **{name: partial(_alone, make) for name, make in makers.items()},
            **{name: partial(it.qi_setup, config) for name, it in SELF_CONFIGURED.items()},
        }
        wanted = {
            "context_files": context_files,
            "loop_guard": settings.loop_detection,
            "permissions": settings.permissions is not None,
            "titles": settings.auto_title,
            **dict.fromkeys(["web", "gitlab_kb"], not self.sandboxed or settings.sandbox.network),
        }
        own = [
            plugin
            for name, make in sources.items()
            for plugin in plugins.built_in(name, make, wanted=wanted.get(name, True))
        ]
        plugins.check_disabled()
        tools = settings.default_tools if tools is None else tools
        withheld = set() if tools is None else _all_but(tools)
        if settings.sandbox.mode == "read-only":  # its notes would reach sessions with no sandbox
            withheld.add("memory_write")
        for plugin in (it for it in own if it.name in BUILT_IN_TOOLS):
            plugin.withheld = withheld
        # Commands get the user's environment, so `env` would put the keys in the session.
        return [*own, *others, Plugin(built_in.masking(config.masker), "masking")], providers

    def provision(self, plugins: Iterable[Plugin]) -> bool:
        """Let the plugins bring the files up to date, and return whether any has changed."""
        able = [it for it in plugins if hasattr(it.hooks, "qi_provision")]
        if not able or self.settings.sandbox.mode == "read-only":
            return False
        answers = [hook.now() for hook in Hooks(able)["qi_provision"]]
        return any(answers)

    def notices(self, plugins: Iterable[Plugin]) -> list[str]:
        """Return what was passed over on the way to these plugins."""
        problems = [it.problem for it in plugins if it.problem]
        return [*ignored(self.config), *self.plugins.notices(), *problems]

    def store(self, plugins: Iterable[object]) -> SessionStore:
        """Open the store that the highest layer names. Within one, `sessionStore` wins."""
        config, folder = self.config, self.config.user_folder / "sessions"
        layers = config._layers([("sessionDir",), ("sessionStore",)])
        for layer in reversed(layers):
            if url := layer.data.get("sessionStore"):
                return open_store(url, extensions=plugins, relative_to=layer.folder)
            if layer.data.get("sessionDir"):
                return JsonlStore(config.path("sessionDir") or folder)
        return JsonlStore(folder)

    def _shell(self) -> built_in.Shell:
        given = self.settings.shell
        return built_in.Shell(
            program=self.shell_program(),
            timeout=given.timeout_ms / 1000,
            max_timeout=given.max_timeout_ms / 1000,
            buffer_chars=given.max_buffer,
            any_cwd=given.allow_absolute_cwd,
            folder=self.config.user_folder / "jobs",
            keep_jobs=not given.kill_background_on_exit,
            masker=self.config.masker,
        )

    def shell_program(self) -> str | None:
        if not (given := self.settings.shell_path):
            return None
        path = str(self.config.path("shellPath")) if os.sep in given else given
        if not (program := shutil.which(path)):
            source = self.config.layers("shellPath")[-1].source
            raise ConfigError(f"{source} is wrong at shellPath: there is no program {path}.")
        return program


def _all_but(names: Iterable[str]) -> set[str]:
    known, wanted = EVERY_TOOL, {Q_CODE_TOOLS.get(it, it) for it in names} - {"powershell"}
    if unknown := wanted - {*known}:
        raise ConfigError(
            f"defaultTools has {min(unknown)!r}, which is no built-in tool. "
            f"Choose from {', '.join(known)}."
        )
    jobs = {name for name in known if name.startswith("job_") and "bash" in wanted}
    teams = BUILT_IN_TOOLS["subagents"].split() if "agent" in wanted else []
    return {*known} - wanted - jobs - {*teams}


def _alone(make: Callable[[], object]) -> list[object]:
    return [make()]
