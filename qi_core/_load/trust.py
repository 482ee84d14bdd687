"""The plugin that reports what loading has ignored, and provides the command /trust."""

from collections.abc import Callable
from pathlib import Path

from qi_core._hooks.specs import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config
from qi_core.config._config import trust_state_of
from qi_core.config._trust import save_decision
from qi_core.errors import InvalidInput

_DECISIONS = {"": True, "yes": True, "no": False, "forget": None}


def trust_notices(config: Config) -> list[str]:
    """Return notices about what the project has, but is not allowed to set."""
    notices = []
    if config.ignored:
        remedy = "run /trust (as in: qi -p /trust), or pass -a for one run"
        if trust_state_of(config).in_writable_sandbox:
            remedy = "pass -a. Nothing else counts in a sandbox that can write to the project"
        notices.append(
            f"The project {config.project} is not trusted, so this is ignored: "
            f"{'; '.join(config.ignored)}. To trust it, {remedy}."
        )
    for layer in config.layers("defaultProjectTrust"):
        if layer.scope == "project":
            notices.append(f"{layer.source} sets defaultProjectTrust, which a project cannot set.")
    return notices


class TrustPlugin:
    """Reports the notices about trust and those of `loader_notices`, and provides /trust."""

    def __init__(self, config: Config, loader_notices: Callable[[], list[str]]) -> None:
        self._config = config
        self._loader_notices = loader_notices

    @hookimpl
    def qi_notices(self) -> list[str]:
        return [*trust_notices(self._config), *self._loader_notices()]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Let this project's settings and code apply: yes, no or forget"
        return [Command(name="trust", description=description, function=self._save_decision)]

    def _save_decision(self, call: Invocation) -> Outcome:
        config = self._config
        if call.arguments not in _DECISIONS:
            raise InvalidInput("/trust takes yes, no or forget.")
        decision = _DECISIONS[call.arguments]
        if decision and Path.home().resolve().is_relative_to(config.project):
            raise InvalidInput(
                f"That would trust every project under {config.project}. Run it in one of them, "
                "or set defaultProjectTrust to always."
            )
        save_decision(config.user_folder, config.project, decision)
        trust_state_of(config).ignored.clear()  # the user has now answered that notice
        trusted = Config(config.cwd).trusted
        state = "trusted, with the folders in it" if trusted else "not trusted"
        return Outcome(
            text=f"From the next start, {config.project} is {state}.",
            data={"project": str(config.project), "trusted": trusted},
        )
