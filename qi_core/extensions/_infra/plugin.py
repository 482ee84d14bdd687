"""Syncing a project with the organisation's server, the stored result, and the /infra command."""

import asyncio
import hashlib
import json
import uuid
from datetime import UTC, datetime
from typing import Self

from filelock import FileLock

from qi_core import ToolError, hookimpl
from qi_core._util.aio import start_thread
from qi_core._util.text_and_json import Json
from qi_core.commands import Command, Invocation, Outcome
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._infra import Settings
from qi_core.extensions._infra.client import Client, Downloads, Package
from qi_core.extensions._infra.project import Project
from qi_core.extensions._shared import http
from qi_core.workspaces import replace_file

_LOCK_SECONDS = 30
_SYNC_TIMEOUT_FACTOR = 12
"""A whole sync may take this many times the timeout of one request."""


class _SyncState(Section):
    """What is stored about a project's syncs, and what `/infra` shows."""

    # These fields describe the last package that was applied.
    domain: str = ""
    match_reason: str = ""
    package_id: str | None = None
    version: str = ""
    checksum: str = ""
    expires_at: datetime | None = None
    synced_at: datetime | None = None
    mcp_servers: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """A notice for each part of the package that is not in effect."""

    # These fields describe the last attempt to sync.
    unmatched: str = ""
    """Why the attempt found no package."""
    error: str = ""
    """Why the attempt failed."""

    @property
    def status(self) -> str:
        if self.package_id is None:
            return "failed" if self.error else "never_synced"
        return "stale" if self.error or self.unmatched or self._has_expired() else "applied"

    def _has_expired(self) -> bool:
        if self.expires_at is None:
            return False
        return self.expires_at.replace(tzinfo=self.expires_at.tzinfo or UTC) < datetime.now(UTC)

    def after_attempt(self, *, unmatched: str = "", error: str = "") -> Self:
        """Return the state after an attempt that brought no new package."""
        return self.model_copy(update={"unmatched": unmatched, "error": error})

    def as_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Infra:
    """The plugin when it is enabled. It syncs at start-up, and on `/infra sync`."""

    def __init__(self, config: Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        # The state is not kept in the project, where a clone could forge it and each start would
        # leave the working tree dirty.
        self._folder = config.user_folder / "infra"
        project_digest = hashlib.sha256(bytes(config.project)).hexdigest()[:16]
        self._state_file = self._folder / f"{project_digest}.json"
        try:
            self._state = Root(self._state_file).read_json(self._state_file, _SyncState)
        except ConfigError:  # The file is missing or damaged. The next sync writes it again.
            self._state = _SyncState()

    @hookimpl
    def qi_provision(self) -> bool:
        if not self._settings.sync:
            return False
        # This hook blocks, and its caller may be on any event loop, even that of `qi_core.sync`.
        # So the sync gets a thread and a loop of its own.
        changed, error = start_thread(lambda: asyncio.run(self._sync(force=False))).result()
        if error is not None:
            raise error
        return bool(changed)

    @hookimpl
    def qi_notices(self) -> list[str]:
        state = self._state
        if not state.error:
            return list(state.notes)
        notice = f"The organisation's configuration was not synced. {state.error}"
        if state.package_id is not None:
            notice += " The last good configuration stays in use."
        return [notice]

    @hookimpl
    def qi_commands(self) -> list[Command]:
        description = "Show your organisation's configuration; or `sync` it"
        return [
            Command(
                name="infra", description=description, function=self._run_command, fallback=True
            )
        ]

    async def _run_command(self, call: Invocation) -> Outcome:
        if call.arguments not in ("", "status", "sync"):
            raise InvalidInput("/infra takes status or sync.")
        changed = failed = False
        if call.arguments == "sync":
            changed = await self._sync(force=True)
            failed = bool(self._state.error)
        data = {"status": self._state.status, **self._state.as_json()}
        lines = [
            f"{name}: {', '.join(value) if isinstance(value, list) else value}"
            for name, value in data.items()
        ]
        return Outcome(text="\n".join(lines), failed=failed, reload=changed, data=data)

    async def _sync(self, *, force: bool) -> bool:
        """Sync, store the state, and return True if the project's files changed.

        A failure is recorded in the state, not raised. With `force`, nothing is assumed to be up to
        date, so the sync also repairs files that were changed by hand.
        """
        previous = self._state
        changed = False
        try:
            self._state, changed = await self._fetch_and_apply(previous, force)
        except (ToolError, ConfigError) as error:
            self._state = previous.after_attempt(error=self._config.mask(str(error)))
        except OSError as error:
            self._state = previous.after_attempt(error=_describe_write_error(error))
        try:
            text = json.dumps(self._state.as_json(), indent=2)
            await asyncio.to_thread(replace_file, self._state_file, text.encode())
        except OSError as error:
            message = self._state.error or _describe_write_error(error)
            self._state = self._state.after_attempt(error=message)
        return changed

    async def _fetch_and_apply(self, previous: _SyncState, force: bool) -> tuple[_SyncState, bool]:
        """Return the new state, and whether the project's files changed."""
        if self._config.project_folder is None:
            return _SyncState(unmatched="The home folder is not a project."), False
        client = await asyncio.to_thread(self._create_client)
        project = Project(self._config.project)
        installed = None if force else await _installed_package(previous, project)
        seconds = self._settings.timeout_ms / 1000 * _SYNC_TIMEOUT_FACTOR
        try:
            async with asyncio.timeout(seconds):
                resolution = await client.resolve(project.root, installed)
                if not resolution.matched:
                    reason = resolution.match_reason or "No package matches this project."
                    return previous.after_attempt(unmatched=reason), False
                package = resolution.config_package
                if package is None:  # The installed package is up to date.
                    return previous.after_attempt(), False
                skills = await asyncio.to_thread(project.skills_to_download, package, force=force)
                downloads = await client.download_skills(skills)
        except TimeoutError:
            raise ToolError(f"It took over {seconds:g} s. Raise infra.timeoutMs.") from None
        changed = await asyncio.to_thread(self._apply_under_lock, project, package, downloads)
        fields = {
            **package.model_dump(by_alias=True),
            "domain": resolution.domain.name or resolution.domain.id,
            "matchReason": resolution.match_reason,
            "syncedAt": datetime.now(UTC).replace(microsecond=0),
            "mcpServers": list(package.mcp_servers),
            "skills": [skill.name for skill in package.skills],
            "paths": [str(path) for path in project.managed_paths(package)],
            "notes": project.notes,
        }
        return _SyncState.model_validate(fields), changed

    def _create_client(self) -> Client:
        """Check the settings and return a client. This blocks, and raises ConfigError."""
        settings = self._settings
        if not http.url_origin(settings.base_url.strip()):
            raise ConfigError("Set infra.baseUrl to an https or http URL with no user.")
        if not http.is_header_value(settings.token.strip()):
            raise ConfigError("Set infra.token, or QI_INFRA_TOKEN, to one line of ASCII.")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        client_id = settings.client_id or self._stored_client_id()
        if not http.is_header_value(client_id):
            raise ConfigError("Set infra.clientId to one line of ASCII.")
        return Client(settings, client_id)

    def _stored_client_id(self) -> str:
        """Return this installation's random id, which is created at first use."""
        file = self._folder / "client-id"
        if not file.exists():
            replace_file(file, str(uuid.uuid4()).encode())
        return Root(file).read_text(file).strip()

    def _apply_under_lock(self, project: Project, package: Package, downloads: Downloads) -> bool:
        with FileLock(self._state_file.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            return project.apply(package, downloads)


async def _installed_package(state: _SyncState, project: Project) -> Json | None:
    """Describe the last applied package for the server, if the project still has all of it.

    A server that gets this description may send no package, to say that nothing has changed.
    """
    if not state.package_id:
        return None
    if not await asyncio.to_thread(project.are_still_managed, state.paths):
        return None
    return {"packageId": state.package_id, "version": state.version, "checksum": state.checksum}


def _describe_write_error(error: OSError) -> str:
    # The timeout of a lock is an OSError with no `strerror`.
    return f"Cannot write {error.filename}: {error.strerror or 'it is locked'}."
