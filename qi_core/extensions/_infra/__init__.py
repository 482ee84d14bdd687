"""The plugin that takes MCP servers, skills and rules from an organisation's server."""

import pydantic
from pydantic import PositiveInt

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Section


class Settings(Section):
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
    def _from_text(cls, given: object) -> object:
        if isinstance(given, str):
            return [it.strip() for it in given.split(",") if it.strip()]
        return given


class _Off:
    @hookimpl
    def qi_commands(self) -> list[Command]:
        about = "Your organisation's configuration, which is off"
        return [Command(name="infra", description=about, function=self._run, fallback=True)]

    async def _run(self, call: Invocation) -> Outcome:
        return Outcome(
            text="status: disabled\nSet infra.enabled, infra.baseUrl and infra.token.",
            failed=call.arguments not in ("", "status"),
            data={"status": "disabled"},
        )


@hookimpl
def qi_setup(config: Config) -> list[object]:
    if not (settings := config.read(Settings, "infra")).enabled:
        return [_Off()]
    from qi_core.extensions._infra.plugin import Infra

    return [Infra(config, settings)]
