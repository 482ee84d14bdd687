"""The plugin that keeps a team's knowledge in the wiki of its GitLab project."""

from collections.abc import Awaitable, Callable

from pydantic import PositiveInt

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Section
from qi_core.errors import ConfigError

TOOL_NAMES = ("gitlab_kb_search", "gitlab_kb_read", "gitlab_kb_publish")
PREFIX = "qi-kb"


class Settings(Section):
    enabled: bool = True
    url: str | None = None
    token: str | None = None
    project: int | str | None = None
    prefix: str = PREFIX
    timeout_ms: PositiveInt = 10_000


def commands(about: str, run: Callable[[Invocation], Awaitable[Outcome]]) -> list[Command]:
    return [
        Command(name=name, description=about, function=run, fallback=True)
        for name in ("gitlab-kb", "kb")
    ]


class _Off:
    def __init__(self, why: str) -> None:
        self._why = why

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return commands("The GitLab knowledge base, which is off", self._run)

    async def _run(self, call: Invocation) -> Outcome:
        text = f"The GitLab knowledge base is off. {self._why}"
        return Outcome(text=text, failed=bool(call.arguments), data={"enabled": False})


class _Incomplete(_Off):
    @hookimpl
    def qi_notices(self) -> list[str]:
        return [f"The GitLab knowledge base is off. {self._why}"]


def gitlab_kb(
    url: str,
    *,
    token: str,
    project: int | str | None = None,
    prefix: str = PREFIX,
    timeout: float = 10,
) -> object:
    """Return the plugin with `/kb`, and deferred tools that search, read and publish wiki pages.

    Publishing waits for approval. Requests use this process's network, not the workspace's.

    Args:
        url: Of a project, or of the instance. The token goes to no other host.
        project: An id or a path. By default that in `url`, or else the workspace's git remote's.
        prefix: The wiki's folder for these pages. No page outside it is shown or changed.
        timeout: The seconds that one request may take.
    """
    from qi_core.extensions._gitlab.plugin import KnowledgeBase
    from qi_core.extensions._gitlab.wiki import Site

    return KnowledgeBase(Site.at(url, token, project, prefix, timeout))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    given = config.read(Settings, "gitlabKb")
    if not given.enabled:
        return [_Off("gitlabKb.enabled is false.")]
    if not given.url:
        return [_Off("Set gitlabKb.url and gitlabKb.token, or run qi init.")]
    if not given.token:
        return [_Incomplete("Set gitlabKb.token, or QI_GITLAB_KB_TOKEN.")]
    try:
        plugin = gitlab_kb(
            given.url,
            token=given.token,
            project=given.project,
            prefix=given.prefix,
            timeout=given.timeout_ms / 1000,
        )
    except ConfigError as error:
        sources = " or ".join(dict.fromkeys(it.source for it in config.layers("gitlabKb")))
        raise ConfigError(f"{sources or 'A variable'} is wrong at gitlabKb: {error}") from None
    return [plugin]
