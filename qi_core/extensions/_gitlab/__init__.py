"""The plugin that keeps a team's knowledge in the wiki of its GitLab project.

`knowledge_base` has the tools and the command, and `wiki` is the client for GitLab's API. Both are
imported only if a wiki is configured.
"""

from collections.abc import Awaitable, Callable

from pydantic import PositiveInt

from qi_core import hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Section
from qi_core.errors import ConfigError

TOOL_NAMES = ("gitlab_kb_search", "gitlab_kb_read", "gitlab_kb_publish")
PREFIX = "qi-kb"
"""The default folder of the wiki for the knowledge base's pages."""


class Settings(Section):
    """The settings under `gitlabKb`."""

    enabled: bool = True
    url: str | None = None
    token: str | None = None
    project: int | str | None = None
    prefix: str = PREFIX
    timeout_ms: PositiveInt = 10_000


def kb_commands(
    description: str, function: Callable[[Invocation], Awaitable[Outcome]]
) -> list[Command]:
    """Return the plugin's command under both of its names."""
    return [
        Command(name=name, description=description, function=function, fallback=True)
        for name in ("gitlab-kb", "kb")
    ]


class _Disabled:
    """The plugin when the knowledge base is off. Its command says why."""

    def __init__(self, reason: str) -> None:
        self._message = f"The GitLab knowledge base is off. {reason}"

    @hookimpl
    def qi_commands(self) -> list[Command]:
        return kb_commands("The GitLab knowledge base, which is off", self._run_command)

    async def _run_command(self, call: Invocation) -> Outcome:
        return Outcome(text=self._message, failed=bool(call.arguments), data={"enabled": False})


class _Incomplete(_Disabled):
    """The plugin when the user has set up only part of it, which also deserves a notice."""

    @hookimpl
    def qi_notices(self) -> list[str]:
        return [self._message]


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
        url: The URL of a project, or of the GitLab instance.
        token: An access token. It is sent only to the host in `url`.
        project: The project's id or path. By default it is the project in `url`, or else that of
            the workspace's git remote.
        prefix: The wiki's folder for these pages. No page outside it is shown or changed.
        timeout: The seconds that one request may take.
    """
    from qi_core.extensions._gitlab.knowledge_base import KnowledgeBase
    from qi_core.extensions._gitlab.wiki import Site

    return KnowledgeBase(Site.from_options(url, token, project, prefix, timeout))


@hookimpl
def qi_setup(config: Config) -> list[object]:
    settings = config.read(Settings, "gitlabKb")
    if not settings.enabled:
        return [_Disabled("gitlabKb.enabled is false.")]
    if not settings.url:
        return [_Disabled("Set gitlabKb.url and gitlabKb.token, or run qi init.")]
    if not settings.token:
        return [_Incomplete("Set gitlabKb.token, or QI_GITLAB_KB_TOKEN.")]
    try:
        plugin = gitlab_kb(
            settings.url,
            token=settings.token,
            project=settings.project,
            prefix=settings.prefix,
            timeout=settings.timeout_ms / 1000,
        )
    except ConfigError as error:
        sources = " or ".join(dict.fromkeys(layer.source for layer in config.layers("gitlabKb")))
        raise ConfigError(f"{sources or 'A variable'} is wrong at gitlabKb: {error}") from None
    return [plugin]
