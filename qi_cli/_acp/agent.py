"""The protocol's methods."""

import asyncio
import functools
import os
from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import acp
from acp import RequestError, schema

from qi_cli import __version__
from qi_cli._acp.conversation import Answers, Conversation
from qi_cli._acp.updates import Updates
from qi_cli._crash import report_bug
from qi_cli._driven import Targets, load_options
from qi_core import Runtime, load_runtime
from qi_core.errors import (
    AuthenticationFailed,
    InvalidInput,
    QiError,
    SessionNotFound,
)

P = ParamSpec("P")
T = TypeVar("T")

_CODES = {SessionNotFound: -32002, AuthenticationFailed: -32000, InvalidInput: -32602}
_INTERNAL = -32603


def _method(function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """The SDK would send the text of any exception, and only ours are known to hold no key."""

    @functools.wraps(function)
    async def method(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return await function(*arguments, **options)
        except QiError as error:
            code = next((it for kind, it in _CODES.items() if isinstance(error, kind)), _INTERNAL)
            raise RequestError(code, str(error)) from None
        except Exception as error:
            report_bug(error)
            raise RequestError(_INTERNAL, f"qi failed with {type(error).__name__}.") from None

    return method


class Agent:
    """Each session has a runtime of its own, since its folder and MCP servers are its own."""

    _client: acp.Client

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._open: dict[str, Conversation] = {}
        self._takes_notices = False

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def aclose(self) -> None:
        while self._open:
            closing, self._open = self._open.values(), {}
            await asyncio.gather(*(it.aclose() for it in closing), return_exceptions=True)

    @_method
    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        session = client_capabilities and client_capabilities.session
        self._takes_notices = getattr(session, "notices", None) is not None
        has_mcp = find_spec("mcp") is not None
        return schema.InitializeResponse(
            protocol_version=1,
            agent_info=schema.Implementation(name="qi", version=__version__),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=has_mcp, sse=has_mcp),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                    additional_directories=schema.SessionAdditionalDirectoriesCapabilities(),
                ),
            ),
        )

    @_method
    async def new_session(self, **given: Any) -> schema.NewSessionResponse:
        conversation = await self._start(None, **given)
        modes = await conversation.mode.describe()
        conversation.greet()
        return schema.NewSessionResponse(session_id=conversation.session.id, modes=modes)

    @_method
    async def load_session(self, session_id: str, **given: Any) -> schema.LoadSessionResponse:
        conversation = await self._start(session_id, **given)
        await conversation.replay()
        modes = await conversation.mode.describe()
        conversation.greet()
        return schema.LoadSessionResponse(modes=modes)

    @_method
    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        self._check_scope(cwd)
        runtime = await self._load(cwd if cwd and os.path.isdir(cwd) else self._arguments.cd or ".")
        try:
            page = await runtime.sessions.list(cwd=cwd, cursor=cursor)
        finally:
            await runtime.aclose()
        sessions = [
            schema.SessionInfo(
                session_id=it.id,
                cwd=it.cwd or runtime.workspace.root,
                title=it.label or None,
                updated_at=it.updated.isoformat() if it.updated else None,
            )
            for it in page.items
            if self._is_in_scope(it.cwd)
        ]
        return schema.ListSessionsResponse(sessions=sessions, next_cursor=page.cursor)

    @_method
    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        self._find(session_id)
        await self._open.pop(session_id).aclose()
        return schema.CloseSessionResponse()

    @_method
    async def set_session_mode(
        self, session_id: str, mode_id: str, **_: Any
    ) -> schema.SetSessionModeResponse:
        await self._find(session_id).set_mode(mode_id)
        return schema.SetSessionModeResponse()

    @_method
    async def prompt(
        self, session_id: str, prompt: Sequence[Any], **_: Any
    ) -> schema.PromptResponse:
        return schema.PromptResponse(stop_reason=await self._find(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if conversation := self._open.get(session_id):
            conversation.cancel()

    def _find(self, id: str) -> Conversation:
        if id not in self._open:
            raise SessionNotFound(f"The session {id!r:.60} is not open. Load it first.")
        return self._open[id]

    async def _load(self, cwd: str, *plugins: object, **settings: Any) -> Runtime:
        options = load_options(self._arguments, **settings)
        extensions = [self._arguments.guard.witness, *plugins]
        return await asyncio.to_thread(load_runtime, cwd=cwd, extensions=extensions, **options)

    async def _start(
        self,
        id: str | None,
        *,
        cwd: str,
        mcp_servers: Sequence[Any] = (),
        additional_directories: Sequence[str] | None = None,
        **_: Any,
    ) -> Conversation:
        folders = [*(additional_directories or ())]
        for folder in (cwd, *folders):
            self._check_folder(folder)
        servers = {it.name: _declaration(it, cwd) for it in mcp_servers or ()} or None
        plugins = (targets := Targets()), Answers()
        runtime = await self._load(cwd, *plugins, mcpServers=servers, additionalDirectories=folders)
        try:
            # Before it is read, so that what its turn has said is stored, and is replayed.
            if before := self._open.pop(id or "", None):
                await before.aclose()
            if id is None or (before and not before.session.stored):
                session = runtime.sessions.reserve(id=id)
            else:
                session = await runtime.sessions.open(id)
                self._check_scope(session.cwd)
            updates = Updates(self._client, runtime, session, targets, self._takes_notices)
            conversation = Conversation(self._client, runtime, session, updates)
            mode = before.mode.shown if before and not session.stored else None
            if await conversation.mode.describe() and mode:
                await conversation.set_mode(mode)
        except BaseException:
            await runtime.aclose()
            raise
        rival, self._open[session.id] = self._open.get(session.id), conversation
        if rival:  # of a load that ran at the same time
            await rival.aclose()
        return conversation

    def _check_folder(self, cwd: str) -> None:
        if not (os.path.isabs(cwd) and os.path.isdir(cwd)):
            raise InvalidInput(f"{cwd!r:.200} is not the absolute path of a folder.")
        self._check_scope(cwd)

    def _check_scope(self, cwd: str | None) -> None:
        if not self._is_in_scope(cwd):
            only = self._arguments.cd
            raise InvalidInput(f"This agent was started with --cd {only}, and works only there.")

    def _is_in_scope(self, cwd: str | None) -> bool:
        only = self._arguments.cd
        return not only or not cwd or Path(cwd).resolve().is_relative_to(Path(only).resolve())


def _declaration(server: Any, cwd: str) -> dict[str, Any]:
    """Return a client's MCP server as it would stand in the settings."""
    if isinstance(server, schema.McpServerStdio):
        env = {it.name: _literal(it.value) for it in server.env}
        return {
            "command": server.command,
            "args": [*map(_literal, server.args)],
            "env": env,
            "cwd": cwd,
        }
    if not isinstance(server, schema.HttpMcpServer | schema.SseMcpServer):
        raise InvalidInput(f"The MCP server {server.name!r:.60} must use stdio, http or sse.")
    headers = {it.name: _literal(it.value) for it in server.headers}
    return {"type": server.type, "url": server.url, "headers": headers}


def _literal(value: str) -> str:
    """The settings fill in variables, and a default is their only way to write a plain `$`."""
    return value.replace("$", "${QI_NO_SUCH_VARIABLE:-$}")
