"""The page, which staff may view and superusers may steer.

Mount it with ``path("guards/", include("dramatiq_guards.django.urls"))``.
"""

from functools import cache
from typing import Any

import dramatiq
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, path, reverse
from django.utils.encoding import escape_uri_path
from django.views.decorators.csrf import csrf_exempt
from werkzeug import Request

from .. import web
from .._dramatiq.libraries import import_django_actors
from .._ops.page import Page, Visitor


@cache
def _page_of(broker: dramatiq.Broker) -> Page:
    import_django_actors()
    return Page(broker)


def _role_of(user: Any) -> web.Role | None:
    if not user.is_active:
        return None
    return "steer" if getattr(user, "is_superuser", False) else "view" if getattr(user, "is_staff", False) else None


def _login_url() -> str | None:
    """The admin's, or with no admin, ``None`` for the project's ``LOGIN_URL``."""
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None


# The page refuses posts from other sites by itself, wherever it is mounted.
@csrf_exempt
def page(request: HttpRequest, rest: str = "") -> HttpResponse:
    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _login_url())
    # Under ASGI there is no WSGI environment to pass on.
    translated = Request.from_values(
        base_url=f"{request.scheme}://{request.get_host()}{escape_uri_path(request.path.removesuffix(rest))}",
        path="/" + escape_uri_path(rest),
        query_string=request.GET.urlencode(),
        method=request.method,
        headers={name: request.headers[name] for name in ("Origin", "Sec-Fetch-Site") if name in request.headers},
        data=request.POST.dict(),
    )
    visitor = Visitor(_role_of(request.user), request.user.get_username())
    response = _page_of(dramatiq.get_broker()).respond(translated, visitor)
    # Django reads a file to its end, and closes it.
    return HttpResponse(response.response, status=response.status_code, headers=dict(response.headers))


app_name = "dramatiq_guards"
urlpatterns = [path("", page, name="page"), path("<path:rest>", page)]
