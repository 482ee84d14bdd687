"""The client for the organisation's server, and the shapes of the server's responses."""

import asyncio
import base64
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, TypeVar
from urllib.parse import urljoin

import pydantic
from pydantic import Field

from qi_core import ToolError
from qi_core._util.text_and_json import Json, as_object
from qi_core.config import Section
from qi_core.errors import WorkspaceError
from qi_core.extensions._infra import Settings
from qi_core.extensions._shared import http
from qi_core.extensions._shared.git import Git, origin_remote
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_MAX_REDIRECTS = 5
_CONCURRENT_DOWNLOADS = 8

Downloads = Mapping[str, Mapping[str, bytes]]
"""The content of downloaded files, by the skill's name and then by the path in its folder."""


class _ResponseModel(Section):
    """An object that the server sends. A null counts as a missing key, and a number may be text."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return _without_nulls(data) if isinstance(data, dict) else data


_Model = TypeVar("_Model", bound=_ResponseModel)


class Skill(_ResponseModel):
    """A skill that a package lists. Its files are downloaded separately."""

    name: Annotated[str, Field(pattern=r"^[^\W_][\w.-]{0,63}$")]
    version: str = ""
    checksum: str = ""
    download_url: str


class Package(_ResponseModel):
    """The rules, MCP servers and skills that a project should have."""

    package_id: str
    version: str = ""
    checksum: str = ""
    agent_rules: str = ""
    mcp_servers: dict[str, Json] = Field(default_factory=dict)
    skills: Annotated[list[Skill], Field(max_length=200)] = Field(default_factory=list)
    expires_at: datetime | None = None

    @pydantic.field_validator("expires_at", mode="before")
    @classmethod
    def _empty_means_never(cls, value: object) -> object:
        return value or None


class _Domain(_ResponseModel):
    """The part of the organisation that a project belongs to."""

    id: str = ""
    name: str = ""


class Resolution(_ResponseModel):
    """The server's answer to which package a project should have."""

    matched: bool
    match_reason: str = ""
    domain: _Domain = Field(default_factory=_Domain)
    config_package: Package | None = None


class _SkillFile(_ResponseModel):
    """One file of a skill."""

    path: str
    encoding: Literal["utf-8", "utf8", "base64"] = "utf-8"
    content: str = ""

    @pydantic.field_validator("path")
    @classmethod
    def _check_path(cls, path: str) -> str:
        path = path.removeprefix("./")
        # With a .git, the folder would be a repository, whose settings can name programs to run.
        has_bad_part = any(part.lower() in ("", ".", "..", ".git") for part in path.split("/"))
        if has_bad_part or re.search(r"[\\:\0]", path):
            raise ValueError("a path should stay inside the skill's folder")
        return path

    def decode(self) -> bytes:
        """Return the file's bytes, or raise ValueError."""
        if self.encoding == "base64":
            return base64.b64decode(self.content)
        return self.content.encode()


class _SkillDownload(_ResponseModel):
    """What a skill's `download_url` serves."""

    checksum: str = ""
    files: Annotated[list[_SkillFile], Field(min_length=1, max_length=1000)]


class Client:
    """Makes requests to the organisation's server. Each method raises ToolError if it fails."""

    def __init__(self, settings: Settings, client_id: str) -> None:
        self._settings = settings
        self._base_url = settings.base_url.strip().rstrip("/") + "/"
        self._timeout = settings.timeout_ms / 1000
        self._client_id = client_id
        self._version = importlib.metadata.version("qi-core")

    async def resolve(self, project: Path, installed: Json | None) -> Resolution:
        """Ask which package a project should have. `installed` describes the one it has now."""
        request: Json = {
            "client": {
                "id": self._client_id,
                "version": self._version,
                "platform": sys.platform,
                "shell": os.path.basename(os.environ.get("SHELL", "")),
            },
            "user": _without_nulls(
                {"id": self._settings.user_id, "groups": self._settings.user_groups}
            ),
            "repo": {"cwd": str(project), **await self._describe_repository(project)},
        }
        if installed is not None:
            request["currentState"] = installed
        url = f"{self._base_url}api/v1/client/config:resolve"
        response = await self._request("POST", url, request)
        return self._parse(Resolution, response, "The server")

    async def download_skills(self, skills: Iterable[Skill]) -> Downloads:
        """Download the files of these skills, several skills at a time."""
        waiting = list(skills)
        downloads: dict[str, dict[str, bytes]] = {}

        async def download_waiting() -> None:
            while waiting:
                skill = waiting.pop()
                downloads[skill.name] = await self._download_skill(skill)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_CONCURRENT_DOWNLOADS):
                    group.create_task(download_waiting())
        except* ToolError as errors:
            raise errors.exceptions[0] from None
        return downloads

    async def _download_skill(self, skill: Skill) -> dict[str, bytes]:
        """Return a skill's files, by path."""
        subject = f"The download of the skill {skill.name}"
        try:
            response = await self._get_following_redirects(skill.download_url)
            download = self._parse(_SkillDownload, response, subject)
            if skill.checksum and download.checksum != skill.checksum:
                raise ToolError(f"{subject} does not match the checksum in the package.")
            return {file.path: file.decode() for file in download.files}
        except ValueError:
            raise ToolError(f"{subject} has a URL or a file that cannot be decoded.") from None

    async def _get_following_redirects(self, url: str) -> http.JsonResponse:
        """Request a URL, which may be relative to the server's, and return the last response."""
        url = urljoin(self._base_url, url)
        response = await self._request("GET", url)
        for _ in range(_MAX_REDIRECTS):
            location = response.headers.get("Location")
            if not (location and 300 <= response.status < 400):
                break
            url = urljoin(url, location)
            response = await self._request("GET", url)
        return response

    async def _request(self, method: str, url: str, body: object = None) -> http.JsonResponse:
        """Make one request. Only the server's own origin gets the token and the client's id."""
        origin = http.url_origin(url)
        if not origin:
            raise ToolError("The server gave an address that is not http or https.")
        headers = {}
        if origin == http.url_origin(self._base_url):
            headers = {
                "Authorization": f"Bearer {self._settings.token.strip()}",
                "X-Q-Code-Version": self._version,
                "X-Q-Code-Client-Id": self._client_id,
            }
        return await http.request_json(method, url, headers, seconds=self._timeout, body=body)

    def _parse(self, model: type[_Model], response: http.JsonResponse, subject: str) -> _Model:
        """Return the data in a response, or raise a ToolError that starts with `subject`."""
        envelope = as_object(response.body)
        if response.status != 200 or envelope.get("success") is False:
            detail = Masker([self._settings.token]).mask(_error_detail(envelope))
            message = f"{subject} answered {response.status} {detail:.300}".rstrip(" .")
            remedy = " Check infra.token." if response.status in (401, 403) else ""
            raise ToolError(f"{message}.{remedy}")
        try:
            # A skill may come from a plain file server, which puts no envelope around the data.
            return model.model_validate(envelope.get("data", envelope))
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the top"
            reason = first["msg"].removeprefix("Value error, ")
            raise ToolError(
                f"{subject} gave an answer that is wrong at {place:.100}: {reason}."
            ) from None

    async def _describe_repository(self, project: Path) -> Json:
        """Return the project's remote, branch and status, or as much as git reports in time."""
        facts: Json = {}
        with suppress(WorkspaceError, TimeoutError):
            async with asyncio.timeout(self._timeout):
                git = await Git.at(LocalWorkspace(project))
                if remote := await origin_remote(git):
                    group, _, name = remote.path.rpartition("/")
                    facts |= {"remoteUrl": remote.url, "remoteHost": remote.host}
                    facts |= {"group": group, "name": name}
                # In a submodule, git would run the programs that the submodule's settings name.
                flags = ("--porcelain=v2", "--branch", "--ignore-submodules=all")
                status = (await git("status", *flags)).checked()
                # A value in brackets, "(detached)" or "(initial)", means that there is none.
                heads = dict(re.findall(r"^# branch\.(oid|head) ([^(].*)", status, re.M))
                facts |= _without_nulls({"branch": heads.get("head"), "commit": heads.get("oid")})
                facts["isDirty"] = bool(re.search(r"^[^#]", status, re.M))
        return facts


def _error_detail(envelope: Json) -> str:
    """Return the code, message and request id of a failure, or those that the server gave."""
    error = as_object(envelope.get("error"))
    detail = " ".join(str(error[key]) for key in ("code", "message") if error.get(key))
    if error.get("requestId"):
        detail += f" (request {error['requestId']})"
    return detail


def _without_nulls(data: Json) -> Json:
    return {key: value for key, value in data.items() if value is not None}
