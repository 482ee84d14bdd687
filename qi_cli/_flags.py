"""What the flags ask for: the options of a runtime, and a session."""

import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qi_cli._plans import run_mode_command
from qi_core import Runtime, Session, Sessions
from qi_core.errors import ConfigError, SessionNotFound
from qi_core.stores import MemoryStore


def load_options(arguments: Namespace, *plugins: object) -> dict[str, Any]:
    return dict(
        model=arguments.model,
        provider=arguments.provider,
        api_key=arguments.api_key,
        store=MemoryStore() if arguments.no_session else arguments.store,
        auto_title=False if arguments.no_session else None,
        system_prompt=arguments.system_prompt,
        context_files=not arguments.no_context_files,
        instructions="\n\n".join(arguments.append_system_prompt or ()),
        builtin_tools=not arguments.no_builtin_tools,
        only_tools=() if arguments.no_tools else arguments.tools,
        exclude_tools=arguments.exclude_tools or (),
        sandbox=arguments.sandbox,
        model_fallback=True,
        provision=arguments.list_models is None and not arguments.dump_system_prompt,
        extensions=[arguments.guard.witness, *plugins],
        **arguments.loading,
    )


async def set_up(arguments: Namespace, runtime: Runtime, session: Session) -> None:
    if arguments.thinking:
        await runtime.configure(session, thinking=arguments.thinking)
    await set_mode(arguments, runtime, session)


async def set_mode(arguments: Namespace, runtime: Runtime, session: Session) -> None:
    if arguments.plan and await run_mode_command(runtime, session, "plan") != "plan":
        raise ConfigError("--plan needs plan_mode. Take it out of disabledPlugins.")


async def choose_session(
    arguments: Namespace, runtime: Runtime, say: Callable[[str], None], *, needs_model: bool = True
) -> Session:
    sessions, session = runtime.sessions, None
    wanted = arguments.fork if arguments.session is None else arguments.session
    if wanted is not None:
        advice = "" if arguments.fork else " To start a session with it, give --session-id instead."
        session = await find_session(sessions, wanted, advice)
    elif arguments.latest:
        session = await sessions.latest(cwd=".")
        if session is None:
            say("This folder has no session to continue, so a new one starts.")
    elif arguments.session_id is not None:
        with suppress(SessionNotFound):
            session = await sessions.open(arguments.session_id)

    if arguments.api_key and session and not (arguments.model or arguments.provider):
        await _check_whose_key(runtime, session)
    if needs_model:
        await runtime.model_for(session)  # a turn that cannot start must leave no session behind
    if session and arguments.fork:
        return await sessions.fork(session, id=arguments.session_id, title=arguments.name, cwd=".")
    if session is None:
        if (
            (arguments.latest and not arguments.interactive)
            or arguments.session_id
            or arguments.name
        ):
            return await sessions.new(id=arguments.session_id, title=arguments.name or "")
        return sessions.reserve()
    if arguments.name is not None:
        await Sessions(session.store).rename(session, arguments.name)
    return session


async def find_session(sessions: Sessions, wanted: str, advice: str = "") -> Session:
    """Open what `--session` names: a file, or else an id or the start of one."""
    if os.path.isfile(wanted) or os.sep in wanted:
        return await sessions.open_file(wanted)
    try:
        return await sessions.resolve(wanted)
    except SessionNotFound as error:
        if not wanted.endswith(".jsonl"):
            raise SessionNotFound(f"{error}{advice}") from None
        raise SessionNotFound(f"There is no file {wanted} here. {error}") from None


async def _check_whose_key(runtime: Runtime, session: Session) -> None:
    """Refuse to guess between two providers, since a wrong guess hands one the other's key."""
    default = await runtime.model_for()
    if session.model and not session.model.startswith(f"{default.provider}/"):
        raise ConfigError(
            f"--api-key could be for {default.provider}, or for the session's {session.model}. "
            "Add --model."
        )
