"""What `qi eval` takes from the settings."""

import functools
from collections.abc import Callable
from pathlib import Path

from qi_core import Runtime, Workspace
from qi_core._load.builder import RuntimeBuilder
from qi_core._load.settings import EvalSettings
from qi_core._protocols import Model, SandboxMode
from qi_core.config import Config, Section
from qi_core.errors import ConfigError
from qi_core.evals._langfuse import export_to_langfuse
from qi_core.evals._results import Report
from qi_core.extensions import Langfuse
from qi_core.models import ChatCompletions


class _LangfuseSwitches(Section):
    """The `langfuse` settings that say whether a run is exported, and whether with its text."""

    enabled: bool = False
    record_io: bool = False


class Harness:
    """Makes the arguments of `run` from the user's settings, as `qi eval` does.

    Wrong settings or a missing key raise `ConfigError` here, before any case has run. Of the
    user's plugins only the providers of models are used. So no MCP server or hook starts, and no
    session, note or job is stored.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._builder = RuntimeBuilder(config)
        self._settings = config.read(EvalSettings, "evals")
        self._builder.configured_providers()  # which tells `config.mask` the user's keys

    @property
    def notices(self) -> list[str]:
        """What to tell the user of settings that are ignored because the project is not trusted."""
        return self._builder.trust_notices()

    def agent(self, *, model: str | None = None) -> Callable[[Workspace], Runtime]:
        """Return an `agent=` for `run`: the coding agent, on this model or else the default one.

        It has the file tools and `bash`, and follows context files and the user's permissions.
        """
        name = self._builder.providers.resolve_name(model, None)
        self._builder.resolve_model(name)  # now, or every case would fail for want of a key
        return functools.partial(self._builder.build_basic_agent, name)

    def judge(self, *, model: str | None = None) -> Runtime:
        """Return a `judge=` for `run`, which is yours to close.

        Its model is this one, else `evals.judgeModel`, else the summary model, else the default.
        """
        own, providers = self._settings, self._builder.providers
        resolve: Callable[[str], Model] = self._builder.resolve_model
        if not (name := model or own.judge_model):
            if own.judge_base_url or own.judge_api_key:
                raise ConfigError("The judge has a server or a key alone. Set evals.judgeModel.")
            name = providers.summary_model_name() or providers.resolve_name(None, None)
        elif url := own.judge_base_url:
            resolve = functools.partial(ChatCompletions, base_url=url, api_key=self._judge_key())
        else:
            name = providers.resolve_name(name, None)
            if own.judge_api_key:
                resolve = functools.partial(providers.make_model, key=self._judge_key())
        resolve(name)
        return self._builder.build_without_tools(name, resolve)

    def workspace(
        self, *, sandbox: SandboxMode | None = None
    ) -> Callable[[Path], Workspace] | None:
        """Return a `workspace=` for `run` that gives each attempt a sandbox.

        The mode is `sandbox`, else the setting `sandbox.mode`. For "danger-full-access" it returns
        None, which `run` also takes.
        """
        return self._builder.sandbox_factory(sandbox)

    async def export(
        self, report: Report, *, enabled: bool | None = None, datasets: bool = False
    ) -> None:
        """Do as `export_to_langfuse` does, with the Langfuse project of the settings.

        Args:
            enabled: Whether to send anything. By default, the setting `langfuse.enabled` says.
            datasets: Also add the cases to the dataset that `evals.langfuseDataset` names.
        """
        switches = self._config.read(_LangfuseSwitches, "langfuse")
        if switches.enabled if enabled is None else enabled:
            langfuse = Langfuse.from_config(self._config)
            dataset = self._settings.langfuse_dataset if datasets else None
            await export_to_langfuse(
                report, langfuse, dataset=dataset, record_io=switches.record_io
            )

    def _judge_key(self) -> str | None:
        """It has the forms of an `apiKey` in models.json. `Config.mask` gets to know it."""
        if not (given := self._settings.judge_api_key):
            return None
        folder = self._config.layers("evals", "judgeApiKey")[-1].folder
        return self._builder.providers.credentials.resolve(given, folder, "evals.judgeApiKey")
