"""Asking the organisation's server what a project should have."""

import asyncio
import base64
import importlib.metadata
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urljoin

import pydantic
from pydantic import Field

from qi_core import ToolError
from qi_core.config import Section
from qi_core.errors import WorkspaceError
from qi_core.extensions._infra import Settings
from qi_core.extensions._shared import http
from qi_core.extensions._shared.git import Git, origin_remote
from qi_core.masking import Masker
from qi_core.workspaces import LocalWorkspace

_REDIRECTS = 5


class Reply(Section):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


R = TypeVar("R", bound=Reply)


class Skill(Reply):
    name: Annotated[str, Field(pattern=r"^[^\W_][\w.-]{0,63}$")]
    version: str = ""
    checksum: str = ""
    download_url: str


class Package(Reply):
    package_id: str
    version: str = ""
    checksum: str = ""
    agent_rules: str = ""
    mcp_servers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    skills: Annotated[list[Skill], Field(max_length=200)] = Field(default_factory=list)
    expires_at: Annotated[datetime | None, pydantic.BeforeValidator(lambda it: it or None)] = None


class _Domain(Reply):
    id: str = ""
    name: str = ""


class Resolution(Reply):
    matched: bool
    match_reason: str = ""
    domain: _Domain = Field(default_factory=_Domain)
    config_package: Package | None = None


class _File(Reply):
    path: str
    encoding: Literal["utf-8", "utf8", "base64"] = "utf-8"
    content: str = ""

    @pydantic.field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        parts = (path := path.removeprefix("./")).split("/")
        # With a .git, the folder would be a repository whose settings name programs to run.
        if re.search(r"[\\:\0]", path) or any(
            it.lower() in ("", ".", "..", ".git") for it in parts
        ):
            raise ValueError("a path should stay inside the skill's folder")
        return path


class _Download(Reply):
    checksum: str = ""
    files: Annotated[list[_File], Field(min_length=1, max_length=1000)]


class Server:
    """Each method raises ToolError."""

    def __init__(self, settings: Settings, client_id: str) -> None:
        self._settings = settings
        self._url = settings.base_url.strip().rstrip("/") + "/"
        self._seconds = settings.timeout_ms / 1000
        self._client = {
            "id": client_id,
            "version": importlib.metadata.version("qi-core"),
            "platform": sys.platform,
            "shell": os.path.basename(os.environ.get("SHELL", "")),
        }

    async def resolve(self, project: Path, current: Mapping[str, object] | None) -> Resolution:
        settings = self._settings
        request = {
            "client": self._client,
            "user": _given(id=settings.user_id, groups=settings.user_groups),
            "repo": {"cwd": str(project), **await self._repository(project)},
            **_given(currentState=current),
        }
        answer = await self._call("POST", f"{self._url}api/v1/client/config:resolve", request)
        return self._read(Resolution, answer, "The server")

    async def download(self, skill: Skill) -> dict[str, bytes]:
        """Return its files by path."""
        url, what = self._url, f"The download of the skill {skill.name}"
        place: str | None = skill.download_url
        try:
            for _ in range(_REDIRECTS + 1):
                answer = await self._call("GET", url := urljoin(url, place))
                if not (place := answer.headers.get("Location")) or answer.status // 100 != 3:
                    break
            found = self._read(_Download, answer, what)
            if skill.checksum and found.checksum != skill.checksum:
                raise ToolError(f"{what} has another checksum than the package gives.")
            return {
                it.path: base64.b64decode(it.content)
                if it.encoding == "base64"
                else it.content.encode()
                for it in found.files
            }
        except ValueError:
            raise ToolError(f"{what} has a URL or a file that cannot be decoded.") from None

    async def _call(self, method: str, url: str, body: object = None) -> http.JsonResponse:
        if not (origin := http.url_origin(url)):
            raise ToolError("The server gave an address that is not http or https.")
        own = {
            "Authorization": f"Bearer {self._settings.token.strip()}",
            "X-Q-Code-Version": self._client["version"],
            "X-Q-Code-Client-Id": self._client["id"],
        }
        headers = own if origin == http.url_origin(self._url) else {}
        return await http.request_json(method, url, headers, seconds=self._seconds, body=body)

    def _read(self, kind: type[R], answer: http.JsonResponse, what: str) -> R:
        envelope = answer.body if isinstance(answer.body, dict) else {}
        if answer.status != 200 or envelope.get("success") is False:
            error = found if isinstance(found := envelope.get("error"), dict) else {}
            said = " ".join(str(error[it]) for it in ("code", "message") if error.get(it))
            said += f" (request {error['requestId']})" if error.get("requestId") else ""
            said = Masker([self._settings.token]).mask(said)
            remedy = " Check infra.token." if answer.status in (401, 403) else ""
            raise ToolError(
                f"{what} answered {answer.status} {said:.300}".rstrip(" .") + f".{remedy}"
            )
        try:
            # A skill may lie on a host that only serves files, and knows of no envelope.
            return kind.model_validate(envelope.get("data", envelope))
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the top"
            why = first["msg"].removeprefix("Value error, ")
            raise ToolError(
                f"{what} gave an answer that is wrong at {place:.100}: {why}."
            ) from None

    async def _repository(self, project: Path) -> dict[str, Any]:
        """Return as much as git tells in time."""
        facts: dict[str, Any] = {}
        with suppress(WorkspaceError, TimeoutError):
            async with asyncio.timeout(self._seconds):
                git = await Git.at(LocalWorkspace(project))
                if remote := await origin_remote(git):
                    group, _, name = remote.path.rpartition("/")
                    facts |= {"remoteUrl": remote.url, "remoteHost": remote.host}
                    facts |= {"group": group, "name": name}
                # In a submodule, git would run the programs that its settings name.
                flags = ("--porcelain=v2", "--branch", "--ignore-submodules=all")
                status = (await git("status", *flags)).checked()
                heads = dict(re.findall(r"^# branch\.(oid|head) ([^(].*)", status, re.M))
                facts |= _given(branch=heads.get("head"), commit=heads.get("oid"))
                facts["isDirty"] = bool(re.search(r"^[^#]", status, re.M))
        return facts


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}
