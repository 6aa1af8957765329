"""A page that shows and steers the guards of a broker. It needs the extra ``web``."""

import secrets
import threading
import webbrowser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dramatiq import Broker

from ._config.errors import ConfigurationError

try:
    from werkzeug import Request, Response
    from werkzeug.middleware.dispatcher import DispatcherMiddleware
    from werkzeug.serving import WSGIRequestHandler, make_server

    from ._ops.page import Page, Role, Visitor
except ImportError:
    raise ImportError("The page needs the extra 'web': pip install 'dramatiq-guards[web]'") from None

if TYPE_CHECKING:
    from _typeshed.wsgi import WSGIApplication

__all__ = ["Role", "app", "serve"]

_LOOPBACK = "127.0.0.1"


def app(broker: Broker, *, authorize: Callable[[Request], Role | None]) -> "WSGIApplication":
    """The page, as a WSGI app to mount under any path.

    ``authorize`` gets each request, a ``werkzeug.Request``, and returns ``"view"``, ``"steer"`` or ``None``.
    """
    if not callable(authorize):
        raise ConfigurationError("authorize must be a function that returns 'view', 'steer' or None for a request.")
    page = Page(broker)

    @Request.application
    def application(request: Request) -> Response:
        role = authorize(request)
        return page.respond(request, Visitor(role, request.remote_user or request.remote_addr or "unknown"))

    return application


def serve(broker: Broker, *, port: int = 0, role: Role = "steer", open_browser: bool = False) -> None:
    """Serve the page on loopback until Ctrl-C, and print its address. The address holds a random token."""
    # A browser would send a cookie to every other port on this host, so the token stays in the path.
    path = "/" + secrets.token_urlsafe(24)
    refusal = Response("Open the whole address that was printed, with its token.\n", 403)
    guarded = DispatcherMiddleware(refusal, {path: app(broker, authorize=lambda request: role)})
    server = make_server(_LOOPBACK, port, guarded, threaded=True, request_handler=_UnloggedRequests)
    address = f"http://{_LOOPBACK}:{server.port}{path}/"
    print(f"The page is at {address}\nPress Ctrl-C to stop.", flush=True)
    if open_browser:
        # A browser that runs in the terminal would keep the server from starting.
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    server.serve_forever()


class _UnloggedRequests(WSGIRequestHandler):
    """An open page asks every few seconds, and each line would hold the token."""

    def log_request(self, *details: Any, **named: Any) -> None:
        pass
