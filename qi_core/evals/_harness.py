"""What `qi eval` takes from the settings."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import get_args

from qi_core import Runtime, Workspace, extensions
from qi_core._hooks.dispatch import Hooks
from qi_core._load import confinement, options
from qi_core._load.builder import Start
from qi_core._load.providers import Providers
from qi_core._load.settings import EvalSettings
from qi_core._load.trusting import ignored
from qi_core._protocols import Model, SandboxMode
from qi_core._runtime.model_choice import with_providers
from qi_core.config import Config
from qi_core.errors import ConfigError
from qi_core.evals._langfuse import export_to_langfuse
from qi_core.evals._results import Report
from qi_core.extensions._tracing import settings as tracing
from qi_core.models import ChatCompletions
from qi_core.workspaces import SandboxWorkspace

_TOOLS = ("read", "ls", "find", "grep", "write", "edit", "bash")


class Harness:
    """Makes the arguments of `run` from the user's settings, as `qi eval` does.

    Wrong settings or a missing key raise `ConfigError` here, before any case has run. Of the
    user's plugins only the providers of models are used. So no MCP server or hook starts, and no
    session, note or job is stored.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._start = Start(config)
        self._settings = config.read(EvalSettings, "evals")
        Providers(config, self._start.settings)  # which tells `config.mask` the user's keys

    @property
    def notices(self) -> list[str]:
        """What to tell the user of settings that are ignored because the project is not trusted."""
        return ignored(self._config)

    def agent(self, *, model: str | None = None) -> Callable[[Workspace], Runtime]:
        """Return an `agent=` for `run`: the coding agent, on this model or else the default one.

        It has the file tools and `bash`, and follows context files and the user's permissions.
        """
        config, settings = self._config, self._start.settings
        name, resolve = self._providers.name(model, None), self._resolve
        resolve(name)  # now, or every case would fail for want of a key

        def build(workspace: Workspace) -> Runtime:
            shell = extensions.Shell(program=self._start.shell_program())
            return Runtime(
                model=name,
                resolve_model=resolve,
                extensions=[
                    extensions.coding(tools=_TOOLS, shell=shell),
                    extensions.context_files(),
                    *([extensions.loop_guard()] if settings.loop_detection else []),
                    *([confinement.policy(config, settings)] if settings.permissions else []),
                    extensions.masking(config.masker),
                ],
                workspace=workspace,
                **options.for_runtime(settings, self._providers.summary_name()),
            )

        return build

    def judge(self, *, model: str | None = None) -> Runtime:
        """Return a `judge=` for `run`, which is yours to close.

        Its model is this one, else `evals.judgeModel`, else the summary model, else the default.
        """
        own, providers, resolve = self._settings, self._providers, self._resolve
        if not (name := model or own.judge_model):
            if own.judge_base_url or own.judge_api_key:
                raise ConfigError("The judge has a server or a key alone. Set evals.judgeModel.")
            name = providers.summary_name() or providers.name(None, None)
        elif url := own.judge_base_url:
            resolve = functools.partial(ChatCompletions, base_url=url, api_key=self._judge_key())
        else:
            name = providers.name(name, None)
            if own.judge_api_key:
                resolve = functools.partial(providers.model, key=self._judge_key())
        resolve(name)
        retry = options.retry(self._start.settings.retry)
        return Runtime(model=name, resolve_model=resolve, retry=retry, cwd=self._config.cwd)

    def workspace(
        self, *, sandbox: SandboxMode | None = None
    ) -> Callable[[Path], Workspace] | None:
        """Return a `workspace=` for `run` that gives each attempt a sandbox.

        The mode is `sandbox`, else the setting `sandbox.mode`. For "danger-full-access" it returns
        None, which `run` also takes.
        """
        if (mode := sandbox or self._start.settings.sandbox.mode) not in get_args(SandboxMode):
            modes = ", ".join(get_args(SandboxMode))
            raise ConfigError(f"{mode!r:.60} is not a sandbox mode. Use {modes}.")
        if mode == "danger-full-access":
            return None
        return functools.partial(
            SandboxWorkspace,
            read_only=mode == "read-only",
            network=self._start.settings.sandbox.network,
            readable=confinement.readable_in_sandbox(self._config),
            hidden=[self._config.user_folder],
        )

    async def export(
        self, report: Report, *, enabled: bool | None = None, datasets: bool = False
    ) -> None:
        """Do as `export_to_langfuse` does, with the Langfuse project of the settings.

        Args:
            enabled: Whether to send anything. By default, the setting `langfuse.enabled` says.
            datasets: Also add the cases to the dataset that `evals.langfuseDataset` names.
        """
        given = self._config.read(tracing.Settings).langfuse
        if given.enabled if enabled is None else enabled:
            langfuse = tracing.langfuse_in(self._config)
            dataset = self._settings.langfuse_dataset if datasets else None
            await export_to_langfuse(report, langfuse, dataset=dataset, record_io=given.record_io)

    def _judge_key(self) -> str | None:
        """It has the forms of an `apiKey` in models.json. `Config.mask` gets to know it."""
        if not (given := self._settings.judge_api_key):
            return None
        folder = self._config.layers("evals", "judgeApiKey")[-1].folder
        return self._providers.keys.resolve(given, folder, "evals.judgeApiKey")

    @functools.cached_property
    def _provided(self) -> Mapping[str, Callable[[str], Model]]:
        return Hooks(self._start.plugins.discover()).by_name("qi_models")

    @functools.cached_property
    def _providers(self) -> Providers:
        return Providers(self._config, self._start.settings, self._provided)

    @property
    def _resolve(self) -> Callable[[str], Model]:
        return with_providers(self._provided, self._providers.model)
