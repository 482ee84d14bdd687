"""Assembling the runtime that `qi` runs, from the user's files and environment."""

import os
from collections.abc import Iterable
from pathlib import Path

from qi_core._limits import Budget, Limits
from qi_core._model import Model
from qi_core._runtime._runtime import Runtime
from qi_core._runtime._terms import Approve, overlay
from qi_core._store import SessionStore
from qi_core._tools import Tool
from qi_core._workspace import SandboxMode
from qi_core.stores import JsonlStore, open_store
from qi_core.workspaces import LocalWorkspace


def load_runtime(
    *,
    cwd: str | os.PathLike[str] = ".",
    model: Model | str | None = None,
    provider: str | None = None,
    api_key: str | None = None,
    store: SessionStore | str | os.PathLike[str] | None = None,
    auto_title: bool | None = None,
    system_prompt: str | None = None,
    context_files: bool = True,
    instructions: str | None = None,
    tools: Iterable[Tool] = (),
    extensions: Iterable[object] = (),
    builtin_tools: bool = True,
    only_tools: Iterable[str] | None = None,
    exclude_tools: Iterable[str] = (),
    sandbox: SandboxMode | None = None,
    limits: Limits | None = None,
    budget: Budget | None = None,
    approve: Approve | None = None,
) -> Runtime:
    """Return a coding `Runtime` set up by the user's settings.json, models.json and auth.json.

    Outside a sandbox its commands get the whole environment, and the keys that it knows are taken
    out of tool results. A bad file raises `ConfigError`; a missing model or key shows at first use.

    Args:
        model, provider: Win over the settings and over a session's own model. A name may leave
            out its provider if `provider`, models.json or the settings tell which it is.
        api_key: For the provider of that model, or of the default one.
        store: A store, or what `open_store` takes. By default, the one in the settings.
        auto_title: Whether the model names unnamed sessions. By default, as the settings say.
        system_prompt: Replaces the prompt of `coding()`, as SYSTEM.md does otherwise.
        context_files: False leaves out AGENTS.md and its kin.
        builtin_tools: False leaves out the tools of `coding()`.
        sandbox: Wins over `sandbox.mode`. With "danger-full-access" there is none.

    The other arguments are those of `Runtime`.
    """
    # These load pydantic, which `import qi_core` must not pay for.
    from qi_core import extensions as built_in
    from qi_core._load import _confinement, _options, _prompts
    from qi_core._load._keys import Keys
    from qi_core._load._providers import Providers
    from qi_core._settings import UserFiles
    from qi_core.extensions._masking import Masking
    from qi_core.extensions._model_list import ModelList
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
        builtin = [name for name in settings.default_tools if name != "powershell"]

    root = Path(LocalWorkspace(cwd).root)
    mode = _confinement.mode(sandbox, settings)
    confined = mode != "danger-full-access"
    if system_prompt is None:
        system_prompt = _prompts.system_md(root, files.folder, confined)
    plugins = [built_in.coding(prompt=system_prompt, tools=builtin), built_in.environment()]
    if context_files:
        context = settings.context
        sizes = _options.given(max_chars=context.file_chars, rule_chars=context.file_rule_chars)
        plugins.append(built_in.context_files(user_folder=files.folder, **sizes))
    if settings.loop_detection:
        plugins.append(built_in.loop_guard())
    extensions = list(extensions)
    plugins += built_in.session_commands(extensions=extensions), built_in.conversation_commands()
    plugins += ModelList(providers.available), *_confinement.policy(files), *extensions
    if settings.auto_title if auto_title is None else auto_title:
        plugins.append(built_in.titles())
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

    readable = _prompts.readable(root, files.folder, confined) if context_files else ()
    runtime = Runtime(
        model=default,
        resolve_model=providers.model,
        restore_model=settings.restore_model and not model and not provider,
        thinking=settings.default_thinking_level,
        model_thinking=settings.model_thinking_levels,
        thinking_budgets=settings.thinking_budgets,
        instructions=instructions,
        tools=tools,
        only_tools=only_tools,
        exclude_tools=exclude_tools,
        extensions=plugins,
        store=opened,
        workspace=_confinement.workspace(root, mode, files, environ, readable, opened),
        budget=overlay(_options.budget(settings), budget),
        approve=approve,
        retry=_options.retry(settings.retry),
        limits=_options.limits(settings, limits),
        compaction=_options.compaction(settings, providers.summary_name()),
        cache=settings.cache.mode,
        keepalive=_options.keepalive(settings),
        tool_history=settings.context.tool_history,
    )
    if opened is not store and hasattr(opened, "aclose"):
        runtime._engine.owned.push_async_callback(opened.aclose)
    return runtime
