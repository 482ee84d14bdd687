"""The plugin that says what a start passed over, and has /trust."""

from collections.abc import Callable
from pathlib import Path

from qi_core._hooks.specs import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, _trust
from qi_core.errors import InvalidInput

_DECISIONS = {"": True, "yes": True, "no": False, "forget": None}


def trust_notices(config: Config) -> list[str]:
    """Return the notices on what the project may not set."""
    notices = []
    if config._ignored:
        remedy = "run /trust (as in: qi -p /trust), or pass -a for one run"
        if config._confined:
            remedy = "pass -a. Nothing else counts in a sandbox that can write to the project"
        notices.append(
            f"The project {config.project} is not trusted, so this is ignored: "
            f"{'; '.join(config._ignored)}. To trust it, {remedy}."
        )
    for layer in config.layers("defaultProjectTrust"):
        if layer.scope == "project":
            notices.append(f"{layer.source} sets defaultProjectTrust, which a project cannot.")
    return notices


class TrustPlugin:
    """`others` returns further notices on the settings."""

    def __init__(self, config: Config, others: Callable[[], list[str]]) -> None:
        self._config = config
        self._others = others

    @hookimpl
    def qi_notices(self) -> list[str]:
        return [*trust_notices(self._config), *self._others()]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Let this project's settings and code apply: yes, no or forget"
        return [Command(name="trust", description=description, function=self._decide)]

    def _decide(self, call: Invocation) -> Outcome:
        config = self._config
        if call.arguments not in _DECISIONS:
            raise InvalidInput("/trust takes yes, no or forget.")
        decision = _DECISIONS[call.arguments]
        if decision and Path.home().resolve().is_relative_to(config.project):
            raise InvalidInput(
                f"That would trust every project under {config.project}. Run it in one of them, "
                "or set defaultProjectTrust to always."
            )
        _trust.record(config.user_folder, config.project, decision)
        config._ignored.clear()  # the user has answered that notice
        trusted = Config(config.cwd).trusted
        state = "trusted, with the folders in it" if trusted else "not trusted"
        return Outcome(
            text=f"From the next start, {config.project} is {state}.",
            data={"project": str(config.project), "trusted": trusted},
        )
