"""The pages in one folder of a project's wiki, through GitLab's REST API."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import attrs

from qi_core import ToolError, Workspace
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared import http
from qi_core.extensions._shared.git import Git, origin_remote
from qi_core.masking import Masker

_API = "/api/v4"
_RETRIES = 2
_LONGEST_WAIT = 10
_REMEDIES = {
    401: "Check that the token is right and has not expired.",
    403: "Check that the wiki is on, and that the token has the role and the scope for this.",
    404: "Check the URL and the project, and that the token may see it.",
}


class Page(NamedTuple):
    slug: str
    content: str

    @property
    def title(self) -> str:
        """GitLab's own is only the end of the slug, so a page's heading says more."""
        heading = re.match(r"\s*# +(.+)", self.content)
        return heading[1].strip() if heading else self.slug.rpartition("/")[2]


def _is_path(text: str) -> bool:
    """A URL's `..` is resolved before it is sent, and git would resolve one in a page's name."""
    parts = text.split("/")
    return text.isprintable() and "\\" not in text and all(it.strip(". ") for it in parts)


@attrs.frozen
class Site:
    """A GitLab instance, and what the host has said of the wiki on it."""

    url: str
    token: str = attrs.field(repr=False)
    project: str | None
    prefix: str
    seconds: float

    @classmethod
    def at(
        cls, url: str, token: str, project: int | str | None, prefix: str, seconds: float
    ) -> "Site":
        """Raises ConfigError if a part will not do."""
        if not http.url_origin(url := url.strip()):
            raise ConfigError("The URL should start with https:// or http://, and have no user.")
        if not http.is_header_value(token := token.strip()):
            raise ConfigError("The token should be one line of ASCII. Copy it again.")
        if not _is_path(prefix := "-".join(prefix.strip("/").split())):
            raise ConfigError("The prefix should name a folder of the wiki, such as qi-kb.")
        if seconds <= 0:
            raise ConfigError("The timeout should be positive.")
        parts = urlsplit(url)
        path = parts.path.partition("/-/")[0].strip("/").removesuffix(".git")
        # A project's path has two parts at least, so one part is where the instance is mounted.
        if "/" in path and not f"/{path}".endswith(_API):
            project, path = project or path, ""
        named = unquote(str(project)).strip("/") if project else None
        if named is not None and not _is_path(named):
            raise ConfigError("The project should be an id, or a path such as group/project.")
        root = f"{parts.scheme}://{parts.netloc}/{path}".removesuffix(_API).rstrip("/")
        return cls(root, token, named, prefix, seconds)

    def has(self, slug: str) -> bool:
        """GitLab finds a page in any letter case."""
        return slug.lower().startswith(f"{self.prefix.lower()}/")

    def slug(self, given: str) -> str:
        """Return the whole slug of a page under the prefix, or raise ToolError."""
        name = "-".join(given.split()).strip("/")
        name = name[len(self.prefix) + 1 :] if self.has(name) else name
        if not _is_path(name) or len(name) > 1000:
            raise ToolError(
                f"{given!r:.100} cannot name a page. Use one such as build/flaky-tests."
            )
        return f"{self.prefix}/{name}"

    async def wiki(self, workspace: Workspace) -> "Wiki":
        """Raises ToolError if no project is named, and the workspace's is not on this host."""
        if self.project:
            return Wiki(self, self.project)
        remote, site = None, urlsplit(self.url)
        with suppress(WorkspaceError, TimeoutError):
            async with asyncio.timeout(self.seconds):
                remote = await origin_remote(await Git.at(workspace))
        # On another host, the same path may be a stranger's project.
        if not (remote and remote.host == site.hostname and _is_path(remote.path)):
            raise ToolError(
                f"There is no git remote origin on {site.hostname} here. Name the project, in "
                "gitlabKb.url or gitlabKb.project."
            )
        mount = f"{site.path[1:]}/" if remote.url.startswith("http") else ""
        return Wiki(self, remote.path.removeprefix(mount))


@attrs.frozen
class Wiki:
    """Each method raises ToolError with GitLab's reason."""

    site: Site
    project: str

    async def pages(self) -> Sequence[Page]:
        # GitLab gives this list whole, in no pages.
        listed = self._accepted(await self._call("GET", "?with_content=1"), list)
        return sorted(page for it in listed if (page := self._ours(it)))

    async def page(self, slug: str) -> Page | None:
        answer = await self._call("GET", f"/{quote(slug, safe='')}")
        if answer.status == 404 and "Wiki Page" in _reason(answer.body):
            return None
        return self._ours(self._accepted(answer, dict))

    async def save(self, page: Page, *, is_new: bool) -> Page:
        """Return the page as GitLab has it."""
        method, path = ("POST", "") if is_new else ("PUT", f"/{quote(page.slug, safe='')}")
        # The title is what gives a page its place.
        body = {"title": page.slug, "content": page.content, "format": "markdown"}
        return self._ours(self._accepted(await self._call(method, path, body), dict)) or page

    def _ours(self, given: Any) -> Page | None:
        slug = given.get("slug") if isinstance(given, dict) else None
        if isinstance(slug, str) and self.site.has(slug):
            return Page(slug, str(given.get("content") or "").replace("\r\n", "\n"))
        return None

    async def _call(self, method: str, path: str, body: object = None) -> http.JsonResponse:
        site, retries = self.site, _RETRIES
        url = f"{site.url}{_API}/projects/{quote(self.project, safe='')}/wikis{path}"
        headers = {"PRIVATE-TOKEN": site.token}
        while True:
            try:
                answer = await http.request_json(
                    method, url, headers, seconds=site.seconds, body=body
                )
            except ToolError as error:
                if method == "GET":
                    raise
                raise ToolError(f"{error} The page may have been saved all the same.") from None
            if answer.status != 429 or not retries or _wait(answer) > _LONGEST_WAIT:
                return answer
            retries -= 1
            await asyncio.sleep(_wait(answer))

    def _accepted(self, answer: http.JsonResponse, kind: type) -> Any:
        status = answer.status
        if status < 300 and isinstance(answer.body, kind):
            return answer.body
        remedy = _REMEDIES.get(status, "Try again later." if status >= 500 else "")
        if status < 400:
            remedy = f"Check that {self.site.url} is GitLab, and that the project has not moved."
        elif status == 429:
            remedy = f"That is its rate limit. Try again in {_wait(answer)} s."
        said = Masker([self.site.token]).mask(_reason(answer.body))
        said = f": {said.rstrip('.'):.300}" if said else ""
        raise ToolError(f"GitLab answered {status} for {self.project}{said}. {remedy}".strip())


def _wait(answer: http.JsonResponse) -> int:
    seconds = answer.headers.get("Retry-After", "")
    return int(seconds) if re.fullmatch(r"[0-9]{1,9}", seconds) else 1


def _reason(body: object) -> str:
    """A failed validation has a list of complaints for each field, where others have text."""
    found = body if isinstance(body, dict) else {}
    said = found.get("message") or found.get("error_description") or found.get("error") or ""
    if isinstance(said, dict):
        every = {name: it if isinstance(it, list) else [it] for name, it in said.items()}
        return "; ".join(f"{name} {it}" for name, texts in every.items() for it in texts)
    return str(said)
