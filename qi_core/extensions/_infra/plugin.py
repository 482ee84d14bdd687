"""A sync, what is remembered of it, and /infra."""

import asyncio
import hashlib
import json
import threading
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime

from filelock import FileLock

from qi_core import ToolError, hookimpl
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._infra import Settings
from qi_core.extensions._infra.project import Project
from qi_core.extensions._infra.server import Package, Server, Skill
from qi_core.extensions._infra.state import State
from qi_core.extensions._shared import http
from qi_core.workspaces import replace_file

_LOCK_SECONDS = 30
_DOWNLOADS_AT_ONCE = 8
_TIMEOUTS_IN_ALL = 12
"""A whole sync may take as long as this many requests."""


class Infra:
    def __init__(self, config: Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        # Not in the project, where a clone could forge it and each start would dirty the tree.
        self._folder = config.user_folder / "infra"
        name = hashlib.sha256(bytes(config.project)).hexdigest()[:16]
        self._file = self._folder / f"{name}.json"
        try:
            self._state = Root(self._file).read_json(self._file, State)
        except ConfigError:  # it is only a record, which the next sync writes anew
            self._state = State()

    @hookimpl
    def qi_provision(self) -> bool:
        if not self._settings.sync:
            return False
        # The caller may be on any loop, that of `sync` too, so this gets one of its own.
        changed: Future[bool] = Future()

        def work() -> None:
            try:
                changed.set_result(asyncio.run(self._sync(afresh=False)))
            except Exception as error:
                changed.set_exception(error)

        threading.Thread(target=work, name="qi infra", daemon=True).start()
        return changed.result()

    @hookimpl
    def qi_notices(self) -> list[str]:
        state = self._state
        if not state.error:
            return [*state.notes]
        last = "" if state.package_id is None else " The last good one stays."
        return [f"The organisation's configuration was not synced. {state.error}{last}"]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        about = "Show your organisation's configuration; or `sync` it"
        return [Command(name="infra", description=about, function=self._run, fallback=True)]

    async def _run(self, call: Invocation) -> Outcome:
        if call.arguments not in ("", "status", "sync"):
            raise InvalidInput("/infra takes status or sync.")
        changed = call.arguments == "sync" and await self._sync(afresh=True)
        data = {"status": self._state.status, **self._state.as_json()}
        shown = {k: ", ".join(it) if isinstance(it, list) else it for k, it in data.items()}
        return Outcome(
            text="\n".join(f"{name}: {value}" for name, value in shown.items()),
            failed=call.arguments == "sync" and bool(self._state.error),
            reload=changed,
            data=data,
        )

    async def _sync(self, *, afresh: bool) -> bool:
        """Return whether the project's files have changed. A failure goes into the state.

        `afresh` takes nothing for up to date, and so repairs what was changed by hand.
        """
        last, changed = self._state, False
        try:
            self._state, changed = await self._attempt(last, afresh)
        except (ToolError, ConfigError) as error:
            self._state = last.after(error=self._config.mask(str(error)))
        except OSError as error:
            self._state = last.after(error=_unwritable(error))
        try:
            text = json.dumps(self._state.as_json(), indent=2)
            await asyncio.to_thread(replace_file, self._file, text.encode())
        except OSError as error:
            self._state = self._state.after(error=self._state.error or _unwritable(error))
        return changed

    async def _attempt(self, last: State, afresh: bool) -> tuple[State, bool]:
        if self._config.project_folder is None:
            return State(unmatched="The home folder is no project."), False
        server, project = await asyncio.to_thread(self._server), Project(self._config.project)
        # A server that is told of the package may answer with none, as there is no news.
        is_whole = (
            not afresh
            and last.package_id
            and await asyncio.to_thread(project.still_has, last.paths)
        )
        current = {"packageId": last.package_id, "version": last.version, "checksum": last.checksum}
        seconds = self._settings.timeout_ms / 1000 * _TIMEOUTS_IN_ALL
        try:
            async with asyncio.timeout(seconds):
                found = await server.resolve(project.root, current if is_whole else None)
                if not found.matched:
                    return last.after(unmatched=found.match_reason or "None is for it."), False
                if (package := found.config_package) is None:
                    return last.after(), False
                downloads = await _download(server, project.lacking(package, afresh=afresh))
        except TimeoutError:
            raise ToolError(f"It took over {seconds:g} s. Raise infra.timeoutMs.") from None
        changed = await asyncio.to_thread(self._apply, project, package, downloads)
        facts = {
            **package.model_dump(by_alias=True),
            "domain": found.domain.name or found.domain.id,
            "matchReason": found.match_reason,
            "syncedAt": datetime.now(UTC).replace(microsecond=0),
            "mcpServers": [*package.mcp_servers],
            "skills": [it.name for it in package.skills],
            "paths": [*map(str, project.paths(package))],
            "notes": project.notes,
        }
        return State.model_validate(facts), changed

    def _server(self) -> Server:
        settings = self._settings
        if not http.url_origin(settings.base_url.strip()):
            raise ConfigError("Set infra.baseUrl to an https or http URL with no user.")
        if not http.is_header_value(settings.token.strip()):
            raise ConfigError("Set infra.token, or QI_INFRA_TOKEN, to one line of ASCII.")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (id := settings.client_id):
            if not (file := self._folder / "client-id").exists():
                replace_file(file, str(uuid.uuid4()).encode())
            id = Root(file).read_text(file).strip()
        if not http.is_header_value(id):
            raise ConfigError("Set infra.clientId to one line of ASCII.")
        return Server(settings, id)

    def _apply(
        self, project: Project, package: Package, downloads: Mapping[str, Mapping[str, bytes]]
    ) -> bool:
        with FileLock(self._file.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            return project.apply(package, downloads)


async def _download(server: Server, skills: Iterable[Skill]) -> dict[str, Mapping[str, bytes]]:
    wanted = await asyncio.to_thread(list, skills)
    downloads: dict[str, Mapping[str, bytes]] = {}

    async def work() -> None:
        while wanted:
            skill = wanted.pop()
            downloads[skill.name] = await server.download(skill)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_DOWNLOADS_AT_ONCE):
                group.create_task(work())
    except* ToolError as errors:
        raise errors.exceptions[0] from None
    return downloads


def _unwritable(error: OSError) -> str:
    return f"Cannot write {error.filename}: {error.strerror or 'it is locked'}."
