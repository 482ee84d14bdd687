"""Assembling the runtime that `qi` runs, from the user's files and environment."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qi_core._hooks.dispatch import Plugin
from qi_core._limits import Budget, Limits
from qi_core._protocols import Model, SandboxMode
from qi_core._runtime.internal import configure_loaded
from qi_core._runtime.runtime import Runtime
from qi_core._runtime.terms import Approve
from qi_core._store import SessionStore
from qi_core._tools import Tool
from qi_core.commands import Outcome, Terminal
from qi_core.stores import open_store


def load_runtime(
    *,
    cwd: str | os.PathLike[str] = ".",
    trust: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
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
    provision: bool = True,
    limits: Limits | None = None,
    budget: Budget | None = None,
    approve: Approve | None = None,
    model_fallback: bool = False,
) -> Runtime:
    """Return a coding `Runtime` set up by the user's and the project's settings and plugins.

    Outside a sandbox its commands get the environment without the models' keys. The keys that it
    knows are taken out of prompts and tool results. A bad file raises `ConfigError`; a missing
    model or key shows at first use.

    Args:
        trust: Whether the project may run code and change any setting. By default, as the user
            has decided; a host that opens other people's projects should pass False.
        settings: Keys of settings.json that win over every other source.
        variables: Read as if they were in the environment, but commands do not get them. A
            provider's key among them wins over auth.json.
        model, provider: Win over the settings and over a session's own model. A name may leave
            out its provider if `provider`, models.json or the settings tell which it is.
        api_key: For the provider of that model, or of the default one.
        store: A store, or what `open_store` takes. By default, the one in the settings.
        auto_title: Whether the model names unnamed sessions. By default, as the settings say.
        system_prompt: Replaces the prompt of `coding()`, as SYSTEM.md does otherwise.
        context_files: False leaves out AGENTS.md and its kin.
        builtin_tools: False leaves out the tools that `defaultTools` chooses from.
        only_tools, exclude_tools: Also take q-code's name for a tool, if no tool has that name.
        sandbox: Wins over `sandbox.mode`. With "danger-full-access" there is none.
        provision: Whether plugins may first bring the files up to date, as the sync with an
            organisation's server does. That blocks. A read-only sandbox turns it off.
        model_fallback: Whether the default model may take over a session whose last run was given
            another with `model=`, as it does in `qi`. Otherwise that is a `ConfigError`.

    The other arguments are those of `Runtime`.
    """
    # These load pydantic, which `import qi_core` must not pay for.
    from qi_core._load import confinement, options, prompts
    from qi_core._load.builder import EVERY_TOOL, Start, real_folder, with_flags
    from qi_core._load.providers import Providers
    from qi_core.config import Config
    from qi_core.extensions._shared.tool_names import Q_CODE_TOOLS

    flags = with_flags(settings, sandbox=sandbox, auto_title=auto_title)
    given = [*extensions]

    def assemble() -> tuple[Start, list[Plugin], Providers]:
        start = Start(Config(real_folder(cwd), trust=trust, settings=flags, variables=variables))
        builtin = () if not builtin_tools else None if only_tools is None else EVERY_TOOL
        return start, *start.assemble(
            prompt=system_prompt, tools=builtin, context_files=context_files, given=given
        )

    start, plugins, providers = assemble()
    if provision and start.provision(plugins):
        start, plugins, providers = assemble()
    config, values = start.config, start.settings
    default = providers.name(model, provider) if model is None or isinstance(model, str) else model
    if api_key:
        providers.keys.give(default, api_key)

    if store is None:
        opened = start.store(plugins)
    elif isinstance(store, str | os.PathLike):
        config.masker.learn(str(store))
        opened = open_store(store, extensions=plugins)
    else:
        opened = store

    readable = prompts.readable(config, start.sandboxed) if context_files else ()
    models = [default, providers.summary_name()]
    env = providers.keys.environment_for_commands(values.shell.pass_env, models)
    workspace, stand_ins = confinement.workspace(config, values, readable, opened, env)
    runtime = Runtime(
        model=default,
        resolve_model=providers.model,
        restore_model=values.restore_model and not model and not provider,
        instructions=instructions,
        tools=tools,
        only_tools=only_tools,
        exclude_tools=exclude_tools,
        defer_tools=values.deferred_tools,
        extensions=[*plugins, *stand_ins],
        store=opened,
        workspace=workspace,
        approve=approve,
        **options.for_runtime(values, providers.summary_name(), budget=budget, limits=limits),
    )
    configure_loaded(
        runtime,
        tool_aliases=Q_CODE_TOOLS,
        keep_given_model=values.restore_model,
        model_fallback=model_fallback,
        announce_model_change=not (model or provider),
        on_close=None if opened is store else getattr(opened, "aclose", None),
    )
    return runtime


def run_subcommand(
    words: Sequence[str],
    terminal: Terminal,
    *,
    cwd: str | os.PathLike[str] = ".",
    trust: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Outcome | None:
    """Run `qi WORDS...`: config, init, auth, list, doctor, update, or a plugin's.

    Returns None if there is none of that name. It blocks, and may start an event loop.
    The other arguments are those of `load_runtime`.
    """
    from qi_core._subcommands import run

    return run(words, terminal, cwd, trust, settings)
