"""The web application: its routes, security headers and error pages."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from qi_cli._dashboard.pages import Pages, describe_error
from qi_cli._dashboard.renderer import Renderer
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
)


def _classify(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the heading of the page for an error."""
    for kind, status, heading in _FAILURES:
        if isinstance(error, kind):
            return status, heading
    return 500, "This page cannot be shown"


def create_app(pages: Pages, renderer: Renderer) -> Starlette:
    """Return the application. It answers only GET and HEAD, and only for a loopback host name."""
    style = (files(__package__) / "templates" / "style.css").read_bytes()

    def failure(status: int, heading: str, message: str) -> Response:
        html = renderer.render("failure", heading=heading, message=message)
        return HTMLResponse(html, status, _HEADERS)

    def route(path: str, page: Callable[[Request], Awaitable[str]]) -> Route:
        async def respond(request: Request) -> Response:
            try:
                return HTMLResponse(await page(request), headers=_HEADERS)
            except Exception as error:  # Anyone may have written the files behind a page.
                status, heading = _classify(error)
                return failure(status, heading, describe_error(error))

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
        # Otherwise a website could read the pages, by pointing its own name at 127.0.0.1.
        middleware=[Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost", "[::1]"])],
    )
