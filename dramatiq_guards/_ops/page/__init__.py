"""The web page: its addresses, and who may use them. Like the command, it is a layer over ``Control``."""

import json
from contextlib import suppress
from functools import lru_cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import jinja2
from dramatiq import Broker
from dramatiq.errors import DramatiqError
from werkzeug import Request, Response
from werkzeug.exceptions import Conflict, Forbidden, HTTPException, NotFound
from werkzeug.routing import Map, Rule
from werkzeug.utils import send_from_directory

from ..._config.errors import ConfigurationError, StoreError
from ..._config.events import logger
from ..._config.keys import printable
from ..._guards import KINDS
from ..._store.connection import REDIS_ERRORS
from ..._worker import gate_of
from ..._worker.metrics import Gauges
from .. import Control, wording
from ..operator import ChangedError, operator_of
from ..overrides import SETTABLE_KINDS
from .actions import ACTIONS, ASK_FIRST, Action, state_of
from .views import VIEWS, Reading, Readings

Role = Literal["view", "steer"]

_FOLDER = Path(__file__).parent

#: Sent with every response. The page loads only its own files, and no other site can frame it.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

# Keys go in the query, because servers and proxies rewrite slashes and dots in a path.
_ROUTES = Map(
    [
        Rule("/", endpoint="overview", methods=["GET"]),
        Rule("/key", endpoint="key", methods=["GET"]),
        Rule("/message", endpoint="message", methods=["GET"]),
        Rule("/metrics", endpoint="metrics", methods=["GET"]),
        Rule(f"/do/<any({', '.join(ACTIONS)}):action>", endpoint="change", methods=["POST"]),
        Rule("/static/<name>", endpoint="static", methods=["GET"]),
    ]
)

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "wording": wording,
    "state_of": state_of,
    "guard_names": [kind.guard for kind in KINDS.values()],
    "settable_guard_names": [KINDS[kind].guard for kind in SETTABLE_KINDS],
}
_TEMPLATES.filters["key"] = wording.key_text
_TEMPLATES.filters["number"] = "{:,}".format
_TEMPLATES.filters["unbroken"] = _unbroken = methodcaller("replace", " ", "\N{NO-BREAK SPACE}")
_TEMPLATES.filters["time"] = lambda milliseconds: _unbroken(wording.time_text(milliseconds))


class Visitor(NamedTuple):
    role: Role | None
    #: A user name or an address, for the log.
    name: str


class Page:
    def __init__(self, broker: Broker) -> None:
        self._control, self._gate = Control(broker), gate_of(broker)
        self._readings = Readings()
        self._store_address = self._control.check().settings["store"].value

    def respond(self, request: Request, visitor: Visitor) -> Response:
        try:
            if visitor.role is None:
                raise Forbidden("You have no access to this page.")
            if visitor.role not in ("view", "steer"):
                raise TypeError(f"authorize must return 'view', 'steer' or None, not a value like {visitor.role!r}.")
            endpoint, parts = _ROUTES.bind("").match(request.path, request.method)
            if endpoint == "static":
                response = send_from_directory(_FOLDER / "static", parts["name"], request.environ)
            elif endpoint == "metrics":
                response = self._metrics()
            elif endpoint == "change":
                response = self._change(parts["action"], request, visitor)
            else:
                reading = self._readings.get(request.full_path, partial(VIEWS[endpoint], self._control, request.args))
                response = self._render(reading, request, visitor)
        except (HTTPException, ConfigurationError, StoreError, DramatiqError, *REDIS_ERRORS) as error:
            response = self._problem(error, request, visitor)
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _metrics(self) -> Response:
        try:
            from prometheus_client import generate_latest
        except ImportError:
            raise NotFound(
                "The gauges need the extra 'prometheus': pip install 'dramatiq-guards[prometheus]'"
            ) from None
        actors = [printable(plan.actor.actor_name) for plan in self._gate.plans() if plan.guarded]
        text = generate_latest(Gauges(self._gate.runtime.store, actors))
        return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    def _change(self, name: str, request: Request, visitor: Visitor) -> Response:
        if visitor.role != "steer":
            raise Forbidden("You may view this page, but not change anything.")
        if not _comes_from_the_page(request):
            raise Forbidden("The request did not come from this page. Behind a proxy, pass on the Host header.")
        action, token = Action(self._control, name, request.form), request.form.get("token", "")[:64]
        if name in ASK_FIRST and "confirmed" not in request.form:
            return _json(action.question())
        # A browser or a proxy may send a request again if it got no answer.
        if (earlier := self._note_press(token)) == "":
            raise Conflict("The request came twice. Only the first counts, and it has not finished or has failed.")
        if earlier:
            return _json(json.loads(earlier))
        answer = {"done": "It did not finish."}
        try:
            answer = action.perform()
        finally:
            # A purge that stops halfway has changed something too.
            logger.warning("%r used the page to %s %r: %r", visitor.name, name, action.subject, answer["done"])
            self._readings.forget()
        with suppress(StoreError):
            self._note_press(token, answer=json.dumps(answer))
        return _json(answer)

    def _note_press(self, token: str, **fields: str) -> str | None:
        return next(iter(operator_of(self._gate).steer("note_press", [token] if token else [], **fields)), None)

    def _problem(self, error: Exception, request: Request, visitor: Visitor) -> Response:
        if isinstance(error, HTTPException):
            status, title, text = error.code or 500, error.name, error.description or ""
        elif isinstance(error, ChangedError):
            status, title, text = 409, "Conflict", str(error)
        elif isinstance(error, ConfigurationError):
            status, title, text = 400 if request.method == "POST" else 404, "Not found", str(error)
        elif isinstance(error, StoreError):
            status, title, text = 503, "The store is unavailable", str(error)
        else:
            status, title, text = 503, "The broker is unavailable", f"No message was lost. {error!r}"
        if request.method == "POST":
            return _json({"error": f"{title}. {text}" if status == 503 else text}, status)
        if visitor.role is None:
            return Response(text, status)
        return self._render(Reading("problem.html", {"title": title, "text": text}, status=status), request, visitor)

    def _render(self, reading: Reading, request: Request, visitor: Visitor) -> Response:
        html = _TEMPLATES.get_template(reading.template).render(
            reading.values,
            status=reading.status,
            ending=self._control.ending,
            url=partial(_url, request.root_path or "/"),
            query=request.args.get("q", "").strip(),
            may_steer=visitor.role == "steer",
            store_address=self._store_address,
        )
        return Response(html, reading.status, mimetype="text/html")


@lru_cache(maxsize=1000)
def _url(root: str, endpoint: str, **parts: object) -> str:
    """A page has much the same links each time that it refreshes."""
    return _ROUTES.bind("", root).build(endpoint, parts)


def _comes_from_the_page(request: Request) -> bool:
    """Browsers set these two headers themselves, and a script on another site cannot change them."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    # Over plain HTTP, a browser sends only the origin.
    try:
        return bool(request.origin) and urlsplit(request.origin).netloc == request.host
    except ValueError:
        return False


def _json(fields: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(fields), status, mimetype="application/json")
