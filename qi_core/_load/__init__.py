"""Assembling the runtime that `qi` runs, from the user's files and environment."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from qi_core._limits import Limits, Retry
from qi_core._model import Model
from qi_core._runtime._runtime import Runtime
from qi_core._store import SessionStore
from qi_core._tools import Tool
from qi_core.stores import JsonlStore, open_store

if TYPE_CHECKING:
    from qi_core._settings import RetrySettings

_ONLY_IN_QI = ("clarify", "powershell")


def load_runtime(
    *,
    cwd: str | os.PathLike[str] = ".",
    model: Model | str | None = None,
    provider: str | None = None,
    api_key: str | None = None,
    store: SessionStore | str | os.PathLike[str] | None = None,
    auto_title: bool | None = None,
    system_prompt: str | None = None,
    instructions: str | None = None,
    tools: Iterable[Tool] = (),
    extensions: Iterable[object] = (),
    builtin_tools: bool = True,
    only_tools: Iterable[str] | None = None,
    exclude_tools: Iterable[str] = (),
    limits: Limits | None = None,
) -> Runtime:
    """Return a coding `Runtime` set up by the user's settings.json, models.json and auth.json.

    Its commands get the whole environment, and the keys that it knows are taken out of tool
    results. It raises `ConfigError` for a bad file; a missing model or key shows at first use.

    Args:
        model, provider: Win over the settings and over a session's own model. A name may leave
            out its provider if `provider`, models.json or the settings tell which it is.
        api_key: For the provider of that model, or of the default one.
        store: A store, or what `open_store` takes. By default, the one in the settings.
        auto_title: Whether the model names unnamed sessions. By default, as the settings say.
        system_prompt: Replaces the prompt of `coding()`.
        builtin_tools: False leaves out the tools of `coding()`.

    The other arguments are those of `Runtime`.
    """
    # These load pydantic, which `import qi_core` must not pay for.
    from qi_core._load._keys import Keys
    from qi_core._load._providers import Providers
    from qi_core._settings import UserFiles
    from qi_core.extensions import coding, session_commands, titles
    from qi_core.extensions._masking import Masking
    from qi_core.models._failures import REDACTED

    environ = dict(os.environ)
    files = UserFiles(environ)
    settings, keys = files.settings, Keys(files, environ)
    providers = Providers(files, keys, environ)
    default = providers.name(model, provider) if model is None or isinstance(model, str) else model
    if api_key:
        keys.give(default, api_key)

    builtin: Iterable[str] | None = None
    if not builtin_tools:
        builtin = ()
    elif only_tools is None and settings.default_tools is not None:
        builtin = [name for name in settings.default_tools if name not in _ONLY_IN_QI]

    plugins = list(extensions)
    plugins[:0] = coding(prompt=system_prompt, tools=builtin), session_commands(extensions=plugins)
    if settings.auto_title if auto_title is None else auto_title:
        plugins.append(titles())
    # Commands get the user's environment, so `env` would put the keys in the session.
    plugins.append(Masking(keys.mask, REDACTED))

    if store is None and settings.session_store:
        opened = open_store(settings.session_store, extensions=plugins, relative_to=files.folder)
    elif store is None:
        opened = JsonlStore(files.folder / os.path.expanduser(settings.session_dir or "sessions"))
    elif isinstance(store, str | os.PathLike):
        keys.learn_from_url(str(store))
        opened = open_store(store, extensions=plugins)
    else:
        opened = store

    runtime = Runtime(
        model=default,
        resolve_model=providers.model,
        restore_model=settings.restore_model and not model and not provider,
        thinking=settings.default_thinking_level,
        instructions=instructions,
        tools=tools,
        only_tools=only_tools,
        exclude_tools=exclude_tools,
        extensions=plugins,
        store=opened,
        cwd=cwd,
        env=environ,
        retry=_retry(settings.retry),
        limits=limits,
        tool_history=settings.context.tool_history,
    )
    if opened is not store and hasattr(opened, "aclose"):
        runtime._owned.push_async_callback(opened.aclose)
    return runtime


def _retry(settings: "RetrySettings") -> Retry:
    usual, provider = Retry(), settings.provider
    tries = (provider.max_retries, settings.max_retries if settings.enabled else 0)
    delay = settings.base_delay_ms
    return Retry(
        max_retries=next((count for count in tries if count is not None), usual.max_retries),
        base_delay=usual.base_delay if delay is None else delay / 1000,
        idle_timeout=provider.timeout_ms / 1000 if provider.timeout_ms else usual.idle_timeout,
    )
