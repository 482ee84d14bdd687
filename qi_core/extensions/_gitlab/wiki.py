"""A client for the pages in one folder of a project's wiki, through GitLab's REST API."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import attrs

from qi_core import ToolError, Workspace
from qi_core._util.text_and_json import as_object
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions._shared import http
from qi_core.extensions._shared.git import Git, origin_remote
from qi_core.masking import Masker

_API_PATH = "/api/v4"
_MAX_SLUG_CHARS = 1000
_RATE_LIMIT_RETRIES = 2
_MAX_RETRY_WAIT_SECONDS = 10
_REMEDIES = {
    401: "Check that the token is right and has not expired.",
    403: "Check that the wiki is on, and that the token has the role and the scope for this.",
    404: "Check the URL and the project, and that the token may see it.",
}


class Page(NamedTuple):
    """A page of the wiki. The slug includes the prefix, and the content is Markdown."""

    slug: str
    content: str

    @property
    def title(self) -> str:
        """The page's heading, or else the end of its slug, which is all that GitLab's title is."""
        heading = re.match(r"\s*# +(.+)", self.content)
        return heading[1].strip() if heading else self.slug.rpartition("/")[2]


@attrs.frozen
class Site:
    """A GitLab instance, and the options for using a wiki on it."""

    url: str
    """The root of the instance, without a project or the API's path."""
    token: str = attrs.field(repr=False)
    project: str | None
    """None means the project of each workspace's git remote."""
    prefix: str
    timeout: float

    @classmethod
    def from_options(
        cls, url: str, token: str, project: int | str | None, prefix: str, timeout: float
    ) -> "Site":
        """Return the site that the options of `gitlab_kb` describe, or raise ConfigError."""
        url = url.strip()
        token = token.strip()
        prefix = "-".join(prefix.strip("/").split())
        if not http.url_origin(url):
            raise ConfigError("The URL should start with https:// or http://, and have no user.")
        if not http.is_header_value(token):
            raise ConfigError("The token should be one line of ASCII. Copy it again.")
        if not _is_safe_path(prefix):
            raise ConfigError("The prefix should name a folder of the wiki, such as qi-kb.")
        if timeout <= 0:
            raise ConfigError("The timeout should be positive.")
        parts = urlsplit(url)
        path = parts.path.partition("/-/")[0].strip("/").removesuffix(".git")
        # A project's path has at least two parts. A single part is where the instance is mounted.
        if "/" in path and not f"/{path}".endswith(_API_PATH):
            project = project or path
            path = ""
        project_name = unquote(str(project)).strip("/") if project else None
        if project_name is not None and not _is_safe_path(project_name):
            raise ConfigError("The project should be an id, or a path such as group/project.")
        root = f"{parts.scheme}://{parts.netloc}/{path}".removesuffix(_API_PATH).rstrip("/")
        return cls(root, token, project_name, prefix, timeout)

    def is_under_prefix(self, slug: str) -> bool:
        """Return True if a slug is in the prefix's folder. Case is ignored, as GitLab does."""
        return slug.lower().startswith(f"{self.prefix.lower()}/")

    def full_slug(self, name: str) -> str:
        """Return the slug for a page's name, which may already have the prefix.

        Raises ToolError if the name is too long, or could lead outside the prefix.
        """
        relative = "-".join(name.split()).strip("/")
        if self.is_under_prefix(relative):
            relative = relative[len(self.prefix) + 1 :]
        if not _is_safe_path(relative) or len(relative) > _MAX_SLUG_CHARS:
            raise ToolError(f"{name!r:.100} cannot name a page. Use one such as build/flaky-tests.")
        return f"{self.prefix}/{relative}"

    async def find_wiki(self, workspace: Workspace) -> "Wiki":
        """Return the wiki of the configured project, or else that of the workspace's git remote.

        Raises ToolError if no project is configured, and the remote is not on this site's host.
        """
        if self.project:
            return Wiki(self, self.project)
        site_url = urlsplit(self.url)
        remote = None
        with suppress(WorkspaceError, TimeoutError):
            async with asyncio.timeout(self.timeout):
                remote = await origin_remote(await Git.at(workspace))
        # If the remote is on another host, the same path on this one may be a stranger's project.
        if not (remote and remote.host == site_url.hostname and _is_safe_path(remote.path)):
            raise ToolError(
                f"There is no git remote origin on {site_url.hostname} here. Name the project, in "
                "gitlabKb.url or gitlabKb.project."
            )
        # Only an HTTP remote includes the path at which the instance is mounted.
        mount = f"{site_url.path[1:]}/" if remote.url.startswith("http") else ""
        return Wiki(self, remote.path.removeprefix(mount))


@attrs.frozen
class Wiki:
    """The wiki of one project. A request that fails raises ToolError with GitLab's reason."""

    site: Site
    project: str

    async def list_pages(self) -> Sequence[Page]:
        """Return the pages under the prefix, sorted by slug."""
        response = await self._request("GET", "?with_content=1")  # GitLab does not paginate this.
        pages = [self._parse_page(item) for item in self._checked_body(response, list)]
        return sorted(page for page in pages if page)

    async def get_page(self, slug: str) -> Page | None:
        """Return a page, or None if there is no such page under the prefix."""
        response = await self._request("GET", f"/{quote(slug, safe='')}")
        if response.status == 404 and "Wiki Page" in _error_message(response.body):
            return None
        return self._parse_page(self._checked_body(response, dict))

    async def save_page(self, page: Page, *, is_new: bool) -> Page:
        """Create or replace a page, and return it as GitLab has stored it."""
        # GitLab makes a page's slug from its title, so the slug is sent as the title.
        body = {"title": page.slug, "content": page.content, "format": "markdown"}
        if is_new:
            response = await self._request("POST", "", body)
        else:
            response = await self._request("PUT", f"/{quote(page.slug, safe='')}", body)
        return self._parse_page(self._checked_body(response, dict)) or page

    def _parse_page(self, item: Any) -> Page | None:
        """Return the page in GitLab's JSON, or None if it is malformed or outside the prefix."""
        slug = as_object(item).get("slug")
        if isinstance(slug, str) and self.site.is_under_prefix(slug):
            return Page(slug, str(item.get("content") or "").replace("\r\n", "\n"))
        return None

    async def _request(self, method: str, path: str, body: object = None) -> http.JsonResponse:
        """Make a request to the wiki's API, and retry it after a short rate limit."""
        site = self.site
        url = f"{site.url}{_API_PATH}/projects/{quote(self.project, safe='')}/wikis{path}"
        headers = {"PRIVATE-TOKEN": site.token}
        retries_left = _RATE_LIMIT_RETRIES
        while True:
            try:
                response = await http.request_json(
                    method, url, headers, seconds=site.timeout, body=body
                )
            except ToolError as error:
                if method == "GET":
                    raise
                raise ToolError(f"{error} The page may have been saved all the same.") from None
            wait = _retry_after(response)
            if response.status != 429 or not retries_left or wait > _MAX_RETRY_WAIT_SECONDS:
                return response
            retries_left -= 1
            await asyncio.sleep(wait)

    def _checked_body(self, response: http.JsonResponse, expected_type: type) -> Any:
        """Return the body of a successful response, or raise ToolError with a remedy."""
        status = response.status
        if status < 300 and isinstance(response.body, expected_type):
            return response.body
        if status < 400:
            remedy = f"Check that {self.site.url} is GitLab, and that the project has not moved."
        elif status == 429:
            remedy = f"That is its rate limit. Try again in {_retry_after(response)} s."
        elif status >= 500:
            remedy = "Try again later."
        else:
            remedy = _REMEDIES.get(status, "")
        message = Masker([self.site.token]).mask(_error_message(response.body))
        detail = f": {message.rstrip('.'):.300}" if message else ""
        raise ToolError(f"GitLab answered {status} for {self.project}{detail}. {remedy}".strip())


def _is_safe_path(text: str) -> bool:
    """Return True if a path is printable, with no backslash and no part that is empty or dots.

    A `..` in a URL is resolved before the request is sent, and git resolves one in a page's name.
    """
    return (
        text.isprintable()
        and "\\" not in text
        and all(part.strip(". ") for part in text.split("/"))
    )


def _retry_after(response: http.JsonResponse) -> int:
    """Return the seconds in the Retry-After header, or 1 if it has no whole number."""
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if re.fullmatch(r"[0-9]{1,9}", seconds) else 1


def _error_message(body: object) -> str:
    """Return GitLab's explanation from the body of an error, or an empty string."""
    fields = as_object(body)
    message = fields.get("message") or fields.get("error_description") or fields.get("error") or ""
    if not isinstance(message, dict):
        return str(message)
    # A failed validation has a list of errors for each field.
    lines = []
    for field, errors in message.items():
        for error in errors if isinstance(errors, list) else [errors]:
            lines.append(f"{field} {error}")
    return "; ".join(lines)
