"""The routes, and what holds for every response."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from qi_cli._dashboard.pages import Pages, explain
from qi_cli._dashboard.showing import Screen
from qi_core.errors import InvalidInput, SessionNotFound, StoreError

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_FAILURES = (
    (SessionNotFound, 404, "No such session"),
    (InvalidInput, 400, "This address is not right"),
    (StoreError, 503, "The store cannot be read"),
    (Exception, 500, "This page cannot be shown"),
)


def site(pages: Pages, screen: Screen) -> Starlette:
    """Return the application. It answers GET and HEAD, to a loopback name only."""
    style = (files(__package__) / "templates" / "style.css").read_bytes()

    def failure(status: int, heading: str, message: str) -> Response:
        html = screen.render("failure", heading=heading, message=message)
        return HTMLResponse(html, status, _HEADERS)

    def route(path: str, page: Callable[[Request], Awaitable[str]]) -> Route:
        async def respond(request: Request) -> Response:
            try:
                return HTMLResponse(await page(request), headers=_HEADERS)
            except Exception as error:  # anyone may have written the files behind a page
                _, status, heading = next(it for it in _FAILURES if isinstance(error, it[0]))
                return failure(status, heading, explain(error))

        return Route(path, respond)

    async def stylesheet(request: Request) -> Response:
        return Response(style, headers=_HEADERS, media_type="text/css")

    async def not_found(request: Request, error: Exception) -> Response:
        return failure(404, "No such page", "Choose one of those above.")

    return Starlette(
        routes=[
            route("/", pages.overview),
            route("/sessions", pages.sessions),
            route("/sessions/{id}", pages.session),
            route("/audit", pages.audit),
            route("/evals", pages.evals),
            Route("/style.css", stylesheet),
        ],
        exception_handlers={404: not_found},
        # Or a web page could read these, by pointing a name of its own at 127.0.0.1.
        middleware=[Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost", "[::1]"])],
    )
