"""The page's addresses, and what each answers."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from dramatiq import Broker
from dramatiq.errors import DramatiqError
from werkzeug import Request, Response
from werkzeug.exceptions import HTTPException
from werkzeug.routing import Map, MapAdapter, Rule
from werkzeug.utils import redirect, send_from_directory

from ..._config.errors import ConfigurationError, StoreError
from ..._guards.kinds import KINDS
from ..._store.connection import REDIS_ERRORS
from .. import wording
from ..control import Control
from ..overrides import SETTABLE_KINDS
from .access import SECURITY_HEADERS, Visitor, check_may_steer, check_may_view
from .actions import ACTIONS, Form
from .readings import Readings
from .views import VIEWS

logger = logging.getLogger("dramatiq_guards")

_FOLDER = Path(__file__).parent
#: Resuming a limiter may resume thousands of its keys.
_MOST_OUTCOMES = 5

# Keys go in the query, because servers and proxies rewrite slashes and dots in a path.
_ROUTES = Map(
    [
        Rule("/", endpoint="overview", methods=["GET"]),
        Rule("/key", endpoint="key", methods=["GET"]),
        Rule("/message", endpoint="message", methods=["GET"]),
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
    "guard_names": [kind.guard for kind in KINDS.values()],
    "settable_guard_names": [KINDS[kind].guard for kind in SETTABLE_KINDS],
}
_TEMPLATES.filters["number"] = "{:,}".format
_TEMPLATES.filters["time"] = lambda milliseconds: wording.time_text(milliseconds).replace(" ", "\N{NO-BREAK SPACE}")


class Page:
    def __init__(self, broker: Broker) -> None:
        self._control = Control(broker)
        self._readings = Readings()
        self._store_address = self._control.check().settings["store"].value

    def respond(self, request: Request, visitor: Visitor) -> Response:
        routes = _ROUTES.bind("", request.root_path or "/")
        try:
            check_may_view(visitor)
            endpoint, parts = routes.match(request.path, request.method)
            if endpoint == "static":
                response = send_from_directory(_FOLDER / "static", parts["name"], request.environ)
            elif endpoint == "change":
                response = self._change(parts["action"], request, visitor)
            else:
                response = self._show(endpoint, request, routes, visitor)
        except (HTTPException, ConfigurationError, StoreError, DramatiqError, *REDIS_ERRORS) as error:
            response = self._problem(error, request, routes, visitor)
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _show(self, view: str, request: Request, routes: MapAdapter, visitor: Visitor) -> Response:
        reading = self._readings.get(request.full_path, partial(VIEWS[view], self._control, request.args))
        if found_id := reading.values.get("found_id"):
            return redirect(_url(routes, "message", id=found_id))
        return self._render(f"{view}.html", request, routes, visitor, **reading.values)

    def _change(self, name: str, request: Request, visitor: Visitor) -> Response:
        check_may_steer(visitor, request)
        action, form = ACTIONS[name], Form(request.form)
        if action.question and "confirmed" not in request.form:
            return _json(question=action.question(self._control, form))
        outcome = "It did not finish."
        try:
            outcome = " ".join(action.perform(self._control, form)[:_MOST_OUTCOMES]) or "Nothing changed."
        finally:
            # A purge that stops halfway has changed something too.
            logger.warning("%r used the page to %s %r: %r", visitor.name, name, form.subject, outcome)
            self._readings.forget()
        return _json(done=outcome)

    def _problem(self, error: Exception, request: Request, routes: MapAdapter, visitor: Visitor) -> Response:
        if isinstance(error, HTTPException):
            status, title, text = error.code or 500, error.name, error.description or ""
        elif isinstance(error, ConfigurationError):
            status, title, text = 400 if request.method == "POST" else 404, "Not found", str(error)
        elif isinstance(error, StoreError):
            status, title, text = 503, "The store is unavailable", str(error)
        else:
            status, title, text = 503, "The broker is unavailable", f"No message was lost. {error!r}"
        if request.method == "POST":
            return _json(status, error=f"{title}. {text}" if status == 503 else text)
        if visitor.role is None:
            return Response(text, status)
        response = self._render("problem.html", request, routes, visitor, title=title, text=text, status=status)
        response.status_code = status
        return response

    def _render(self, template: str, request: Request, routes: MapAdapter, visitor: Visitor, **values: Any) -> Response:
        html = _TEMPLATES.get_template(template).render(
            url=partial(_url, routes),
            query=request.args.get("q", "").strip(),
            may_steer=visitor.role == "steer",
            store_address=self._store_address,
            **values,
        )
        return Response(html, mimetype="text/html")


def _url(routes: MapAdapter, endpoint: str, **parts: str | None) -> str:
    return routes.build(endpoint, parts)


def _json(status: int = 200, **fields: str) -> Response:
    return Response(json.dumps(fields), status, mimetype="application/json")
