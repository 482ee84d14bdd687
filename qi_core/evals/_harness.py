"""Building the agent, the judge and the sandbox of a run from the user's settings."""

import functools
from collections.abc import Callable
from pathlib import Path

from qi_core import Runtime, Workspace
from qi_core._load.builder import RuntimeBuilder
from qi_core._load.settings import EvalSettings
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.evals._langfuse import export_to_langfuse
from qi_core.evals._results import Report
from qi_core.extensions import Langfuse
from qi_core.models import ChatCompletions, Model
from qi_core.workspaces import SandboxMode


class _LangfuseSwitches(Section):
    """The `langfuse` settings that say whether to export a run, and whether to send its text."""

    enabled: bool = False
    record_io: bool = False


class Harness:
    """Builds the arguments of `run` from the user's settings, as `qi eval` does.

    Invalid settings or a missing key raise `ConfigError` here, before any case has run. The only
    plugins of the user's that are used are those that provide models. So no MCP server or hook
    starts, and no session, memory note or job is stored.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._builder = RuntimeBuilder(config)
        self._settings = config.read(EvalSettings, "evals")
        # Reading the providers registers the user's keys with `config.mask`.
        self._builder.configured_providers()

    @property
    def notices(self) -> list[str]:
        """Warnings about settings that are ignored because the project is not trusted."""
        return self._builder.trust_notices()

    def agent(self, *, model: str | None = None) -> Callable[[Workspace], Runtime]:
        """Return an `agent=` for `run`: the coding agent, with `model` or else the default model.

        The agent has the file tools and `bash`. It follows context files and the user's
        permissions.
        """
        name = self._builder.providers.resolve_name(model, None)
        # This reports a missing key now. Otherwise every case would fail with the same error.
        self._builder.resolve_model(name)
        return functools.partial(self._builder.build_basic_agent, name)

    def judge(self, *, model: str | None = None) -> Runtime:
        """Return a `judge=` for `run`. You must close it.

        The judge uses the first of these that is set: `model`, the setting `evals.judgeModel`, the
        summary model and the default model.
        """
        settings, providers = self._settings, self._builder.providers
        resolve: Callable[[str], Model] = self._builder.resolve_model
        name = model or settings.judge_model
        if not name:
            if settings.judge_base_url or settings.judge_api_key:
                raise ConfigError(
                    "The judge has its own server or key, but no model. Set evals.judgeModel."
                )
            name = providers.summary_model_name() or providers.resolve_name(None, None)
        elif url := settings.judge_base_url:
            resolve = functools.partial(ChatCompletions, base_url=url, api_key=self._judge_key())
        else:
            name = providers.resolve_name(name, None)
            if settings.judge_api_key:
                resolve = functools.partial(providers.make_model, key=self._judge_key())
        resolve(name)  # This reports a missing key before any case has run.
        return self._builder.build_without_tools(name, resolve)

    def workspace(
        self, *, sandbox: SandboxMode | None = None
    ) -> Callable[[Path], Workspace] | None:
        """Return a `workspace=` for `run` that gives each attempt a sandbox.

        The mode is `sandbox`, or else the setting `sandbox.mode`. For "danger-full-access" the
        result is None, which `run` also accepts.
        """
        return self._builder.sandbox_factory(sandbox)

    async def export(
        self, report: Report, *, enabled: bool | None = None, datasets: bool = False
    ) -> None:
        """Send a run to the Langfuse project in the settings, as `export_to_langfuse` does.

        Args:
            enabled: Whether to send anything. By default, the setting `langfuse.enabled` decides.
            datasets: Also add the cases to the dataset that `evals.langfuseDataset` names.
        """
        switches = self._config.read(_LangfuseSwitches, "langfuse")
        if enabled is None:
            enabled = switches.enabled
        if enabled:
            langfuse = Langfuse.from_config(self._config)
            dataset = self._settings.langfuse_dataset if datasets else None
            await export_to_langfuse(
                report, langfuse, dataset=dataset, record_io=switches.record_io
            )

    def _judge_key(self) -> str | None:
        """Return the key that `evals.judgeApiKey` gives, and register it with `Config.mask`.

        The setting takes the same forms as an `apiKey` in models.json.
        """
        setting = self._settings.judge_api_key
        if not setting:
            return None
        folder = self._config.layers("evals", "judgeApiKey")[-1].folder
        return self._builder.providers.credentials.resolve(setting, folder, "evals.judgeApiKey")
