"""A sync, what is remembered of it, and /infra."""

import asyncio
import hashlib
import json
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from filelock import FileLock

from qi_core import ToolError, hookimpl, sync
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions import _http
from qi_core.extensions._atomic import replace
from qi_core.extensions._infra import Settings
from qi_core.extensions._infra._project import Project
from qi_core.extensions._infra._server import Package, Server

_LOCK_SECONDS = 30
_DOWNLOADS_AT_ONCE = 8
_IDENTITY = ("packageId", "version", "checksum")

State = dict[str, Any]


class Infra:
    def __init__(self, config: Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        # Not in the project, where a clone could forge it and each start would dirty the tree.
        self._folder = config.user_folder / "infra"
        name = hashlib.sha256(bytes(config.project)).hexdigest()[:16]
        self._file = self._folder / f"{name}.json"
        self._state: State | None = None

    @hookimpl
    def qi_provision(self) -> bool:
        return self._settings.sync and sync(self._sync())

    @hookimpl
    def qi_notices(self) -> list[str]:
        state = self._known()
        notices = [f"The project keeps {it} of its own." for it in state.get("kept", ())]
        if error := state.get("error"):
            last = " The last good one stays." * ("packageId" in state)
            notices.append(f"The organisation's configuration was not synced. {error}{last}")
        return notices

    @hookimpl
    def qi_commands(self) -> list[Command]:
        about = "Show your organisation's configuration; or `sync` it"
        return [Command(name="infra", description=about, function=self._run, fallback=True)]

    async def _run(self, call: Invocation) -> Outcome:
        if call.arguments not in ("", "status", "sync"):
            raise InvalidInput("/infra takes status or sync.")
        changed = call.arguments == "sync" and await self._sync()
        data = {"status": _status(self._known()), **self._known()}
        shown = {k: ", ".join(it) if isinstance(it, list) else it for k, it in data.items() if it}
        return Outcome(
            text="\n".join(f"{name}: {value}" for name, value in shown.items()),
            failed=call.arguments == "sync" and "error" in data,
            reload=changed,
            data=data,
        )

    def _known(self) -> State:
        if self._state is None:
            try:
                self._state = Root(self._file).read_json(self._file, State)
            except ConfigError:  # it is only a record, which the next sync writes anew
                self._state = {}
        return self._state

    async def _sync(self) -> bool:
        """Return whether the project's files may have changed. A failure goes into the state."""
        good = {k: it for k, it in self._known().items() if k not in ("error", "unmatched")}
        try:
            state, changed = await self._attempt(good)
        except (ToolError, ConfigError) as error:
            state, changed = {**good, "error": self._config.mask(str(error))}, False
        except OSError as error:
            problem = f"Cannot write {error.filename}: {error.strerror or 'it is locked'}."
            state, changed = {**good, "error": problem}, False
        self._state = state
        try:
            await asyncio.to_thread(replace, self._file, json.dumps(state, indent=2).encode())
        except OSError as error:
            state.setdefault("error", f"Cannot write {self._file}: {error.strerror}.")
        return changed

    async def _attempt(self, good: State) -> tuple[State, bool]:
        config = self._config
        if config.project_folder is None:
            return {"unmatched": "The home folder is no project."}, False
        server = await asyncio.to_thread(self._server)
        current = {name: good.get(name, "") for name in _IDENTITY} if good else None
        found = await server.resolve(config.project, current)
        if not found.matched:
            return {**good, "unmatched": found.match_reason or "No package is for it."}, False
        if (package := found.config_package) is None:
            return good, False
        project = Project(config.project)
        downloads = await _download(server, project, package)
        changed = await asyncio.to_thread(self._apply, project, package, downloads)
        return {
            "domain": found.domain.name or found.domain.id,
            "matchReason": found.match_reason,
            **package.model_dump(
                mode="json",
                by_alias=True,
                exclude_none=True,
                include={"package_id", "version", "checksum", "expires_at"},
            ),
            "syncedAt": datetime.now(UTC).isoformat(timespec="seconds"),
            "mcpServers": [*package.mcp_servers],
            "skills": [it.name for it in package.skills],
            "paths": [
                *[str(project.rules)] * bool(package.agent_rules),
                *[str(project.settings)] * bool(package.mcp_servers),
                *[str(project.skills)] * bool(package.skills),
            ],
            "kept": project.kept,
        }, changed

    def _server(self) -> Server:
        settings = self._settings
        if not _http.origin(settings.base_url.strip()):
            raise ConfigError("Set infra.baseUrl to an https URL with no user or password.")
        if not _http.fits_a_header(settings.token.strip()):
            raise ConfigError("Set infra.token, or QI_INFRA_TOKEN, to one line of ASCII.")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (id := settings.client_id):
            if not (file := self._folder / "client-id").exists():
                replace(file, str(uuid.uuid4()).encode())
            id = Root(file).read_text(file).strip()
        if not _http.fits_a_header(id):
            raise ConfigError("Set infra.clientId to one line of ASCII.")
        return Server(settings, id)

    def _apply(
        self, project: Project, package: Package, downloads: Mapping[str, Mapping[str, bytes]]
    ) -> bool:
        with FileLock(self._file.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            return project.apply(package, downloads)


async def _download(
    server: Server, project: Project, package: Package
) -> dict[str, Mapping[str, bytes]]:
    wanted = await asyncio.to_thread(list, filter(project.lacks, package.skills))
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


def _status(state: State) -> str:
    if "packageId" not in state:
        return "failed" if "error" in state else "never_synced"
    ends = datetime.fromisoformat(state.get("expiresAt", "9000-01-01"))
    expired = ends.replace(tzinfo=ends.tzinfo or UTC) < datetime.now(UTC)
    return "stale" if expired or state.keys() & {"error", "unmatched"} else "applied"
