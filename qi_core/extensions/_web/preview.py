"""The `start_preview` tool, which serves a folder of the workspace to the user's browser."""

import mimetypes
import socket
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from qi_core import Context, SessionStore, Tool, ToolError, Workspace, tool
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.background import preload
from qi_core.extensions._shared.paths import kind_at

if TYPE_CHECKING:
    from aiohttp import web

_MAX_SERVERS = 20
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class _Preview(NamedTuple):
    """A running server for one folder."""

    url: str
    runner: "web.ServerRunner"
    store: SessionStore
    """Kept alive here, so that no other store can get its `id()` while the server runs."""


class PreviewServers:
    """A server for each folder that a session previews. Past a limit, the oldest is stopped."""

    def __init__(self) -> None:
        self._previews: dict[tuple[int, str, str, str], _Preview] = {}

    async def close(self) -> None:
        """Stop every server."""
        while self._previews:
            await self._stop_oldest()

    def reset_after_fork(self) -> None:
        """In a forked child, leave the servers to the parent that runs them."""
        self._previews = {}

    def tool(self) -> Tool:
        """Return the `start_preview` tool."""

        @tool
        async def start_preview(ctx: Context, path: str = ".") -> str:
            """Serve a static folder to the user's browser, and return its URL."""
            await preload("aiohttp.web")
            await ctx.workspace.list(path)  # This raises if the path is not a folder.
            folder = await ctx.workspace.resolve(path)
            if folder != "." and _is_hidden(folder):
                raise ToolError(f"{path} is a hidden folder, and those are not served.")
            # The store is in the key, since two tenants may have the same session id and root.
            key = (id(ctx.session.store), ctx.session.id, ctx.workspace.root, folder)
            if key not in self._previews:
                self._previews[key] = await _start_server(ctx, folder)
            url = self._previews[key].url
            if len(self._previews) > _MAX_SERVERS:
                await self._stop_oldest()
            return f"{path} is served at {url} until this program ends."

        return start_preview

    async def _stop_oldest(self) -> None:
        oldest = self._previews.pop(next(iter(self._previews)))
        await oldest.runner.cleanup()


async def _start_server(ctx: Context, folder: str) -> _Preview:
    from aiohttp import web

    handler = partial(_serve_file, ctx.workspace, folder, ctx.limits.file_bytes)
    runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=1)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    return _Preview(f"http://127.0.0.1:{listener.getsockname()[1]}/", runner, ctx.session.store)


async def _serve_file(
    workspace: Workspace, folder: str, max_bytes: int, request: "web.BaseRequest"
) -> "web.Response":
    """Answer a request with a file of the folder. A hidden file, or one outside, is a 404."""
    from aiohttp import web

    # Without this check, another site could read the files by pointing its name at this address.
    if request.host.rpartition(":")[0] not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden
    if request.method not in ("GET", "HEAD"):
        raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"])
    path = request.path.lstrip("/")
    if request.path.endswith("/"):
        path += "index.html"
    prefix = "" if folder == "." else f"{folder}/"
    try:
        resolved = await workspace.resolve(f"./{prefix}{path}")
        is_inside = resolved.startswith(prefix)
        if not is_inside or _is_hidden(path) or _is_hidden(resolved.removeprefix(prefix)):
            raise web.HTTPNotFound
        if await kind_at(workspace, resolved) == "folder":
            raise web.HTTPFound(f"./{request.rel_url.raw_name}/")
        data = await workspace.read(f"./{resolved}", limit=max_bytes)
    except WorkspaceError:
        raise web.HTTPNotFound from None
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    charset = "utf-8" if media_type.startswith("text/") else None
    return web.Response(body=data, content_type=media_type, charset=charset, headers=_HEADERS)


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))
