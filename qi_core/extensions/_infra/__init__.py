"""The plugin that syncs MCP servers, skills and rules from an organisation's server.

`plugin` runs a sync: `client` fetches the project's package, and `project` writes it to the
project's files. Those three modules are imported only if the plugin is enabled.
"""

import pydantic
from pydantic import PositiveInt

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Section


class Settings(Section):
    """The settings under `infra`."""

    enabled: bool = False
    base_url: str = ""
    token: str = pydantic.Field(default="", repr=False)
    client_id: str | None = None
    sync: bool = True
    timeout_ms: PositiveInt = 5000
    user_id: str | None = None
    user_groups: list[str] = pydantic.Field(default_factory=list)

    @pydantic.field_validator("user_groups", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> object:
        if isinstance(value, str):
            return [group.strip() for group in value.split(",") if group.strip()]
        return value


class _Disabled:
    """The plugin when it is off. Its command says how to turn it on."""

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Your organisation's configuration, which is off"
        return [
            Command(
                name="infra", description=description, function=self._run_command, fallback=True
            )
        ]

    async def _run_command(self, call: Invocation) -> Outcome:
        return Outcome(
            text="status: disabled\nSet infra.enabled, infra.baseUrl and infra.token.",
            failed=call.arguments not in ("", "status"),
            data={"status": "disabled"},
        )


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings, "infra")
    if not settings.enabled:
        return [_Disabled()]
    from qi_core.extensions._infra.plugin import Infra

    return [Infra(config, settings)]
