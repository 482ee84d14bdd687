"""Serving a folder of the workspace to the user's browser."""

import mimetypes
import socket
from typing import TYPE_CHECKING, NamedTuple

from qi_core import Context, SessionStore, Tool, ToolError, Workspace, tool
from qi_core.errors import WorkspaceError
from qi_core.extensions._shared.background import preload
from qi_core.extensions._shared.paths import kind_at

if TYPE_CHECKING:
    from aiohttp import web

_MOST_SERVERS = 20
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


async def _answer(
    request: "web.BaseRequest", workspace: Workspace, folder: str, limit: int
) -> "web.Response":
    from aiohttp import web

    # Or a page from elsewhere could read these files, by pointing its own name at this address.
    if request.host.rpartition(":")[0] not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden
    if request.method not in ("GET", "HEAD"):
        raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"])
    path = request.path.lstrip("/") + "index.html" * request.path.endswith("/")
    prefix = "" if folder == "." else f"{folder}/"
    try:
        real = await workspace.resolve(f"./{prefix}{path}")
        if _is_hidden(path) or not real.startswith(prefix) or _is_hidden(real.removeprefix(prefix)):
            raise web.HTTPNotFound
        if await kind_at(workspace, real) == "folder":
            raise web.HTTPFound(f"./{request.rel_url.raw_name}/")
        data = await workspace.read(f"./{real}", limit=limit)
    except WorkspaceError:
        raise web.HTTPNotFound from None
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    charset = "utf-8" if kind.startswith("text/") else None
    return web.Response(body=data, content_type=kind, charset=charset, headers=_HEADERS)


class _Preview(NamedTuple):
    url: str
    runner: "web.ServerRunner"
    store: SessionStore
    """Held, so that no other store can get its `id()` while this is served."""


class Previews:
    """One server for each folder of a session, until `close`."""

    def __init__(self) -> None:
        self._servers: dict[tuple[int, str, str, str], _Preview] = {}

    async def close(self) -> None:
        while self._servers:
            await self._stop_oldest()

    def forget(self) -> None:
        """In a forked child, leave the servers to the parent that runs them."""
        self._servers = {}

    async def _stop_oldest(self) -> None:
        await self._servers.pop(next(iter(self._servers))).runner.cleanup()

    async def _start(self, ctx: Context, folder: str) -> _Preview:
        from aiohttp import web

        workspace, limit = ctx.workspace, ctx.limits.file_bytes
        server = web.Server(lambda it: _answer(it, workspace, folder, limit), access_log=None)
        await (runner := web.ServerRunner(server, shutdown_timeout=1)).setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        return _Preview(f"http://127.0.0.1:{listener.getsockname()[1]}/", runner, ctx.session.store)

    def tool(self) -> Tool:
        @tool
        async def start_preview(ctx: Context, path: str = ".") -> str:
            """Serve a folder of static files to the user's browser, and return its URL."""
            await preload("aiohttp.web")
            await ctx.workspace.list(path)  # to say so if it is not a folder
            folder = await ctx.workspace.resolve(path)
            if folder != "." and _is_hidden(folder):
                raise ToolError(f"{path} is a hidden folder, and those are not served.")
            # Two tenants may well have workspaces with one root, and sessions with one id.
            key = id(ctx.session.store), ctx.session.id, ctx.workspace.root, folder
            if key not in self._servers:
                self._servers[key] = await self._start(ctx, folder)
            url = self._servers[key].url
            if len(self._servers) > _MOST_SERVERS:
                await self._stop_oldest()
            return f"{path} is served at {url} until this program ends."

        return start_preview
