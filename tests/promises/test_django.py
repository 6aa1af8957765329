"""A real Django project, made of the files that docs/django.md shows."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import wait_until

PAGE = (Path(__file__).parents[2] / "docs/django.md").read_text()

#: What `django-admin startproject` gives.
USUAL_SETTINGS = """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "only for tests", "urls", ["*"]
INSTALLED_APPS = [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions", "messages")]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
SILENCED_SYSTEM_CHECKS = ["admin.E402", "admin.E404", "admin.W411"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        "TEST": {"NAME": "test.db"},
    }
}
EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
"""

PAGE_TESTS = """
import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client
from django.urls import reverse

pytestmark = pytest.mark.django_db(transaction=True)
FROM_THE_PAGE = {"Sec-Fetch-Site": "same-origin"}


@pytest.fixture(params=["wsgi", "asgi"])
def visit(request, django_user_model):
    def visit(method, path, data=None, headers=None, **rights):
        client = (Client if request.param == "wsgi" else AsyncClient)(enforce_csrf_checks=True)
        if rights:
            client.force_login(django_user_model.objects.update_or_create(username="ada", defaults=rights)[0])
        send = getattr(client, method)

        async def send_async():
            return await send(path, data, headers=headers)

        return send(path, data, headers=headers) if request.param == "wsgi" else async_to_sync(send_async)()

    return visit


def test_roles(guards, visit, caplog):
    assert reverse("dramatiq_guards:page") == "/guards/"
    assert visit("get", "/guards/").url == "/admin/login/?next=/guards/"
    assert visit("get", "/guards/", is_staff=False).status_code == 403
    pause = ("post", "/guards/do/pause", {"key": "mail:é/7"})
    assert visit(*pause, FROM_THE_PAGE, is_staff=True).status_code == 403
    assert visit(*pause, {"Origin": "http://other.test"}, is_superuser=True).status_code == 403
    assert guards.control.status() == []

    assert "mail:é/7" in visit(*pause, {"Origin": "http://testserver"}, is_superuser=True).json()["done"]
    assert "'ada' used the page to pause" in caplog.text
    page = visit("get", "/guards/", is_superuser=False).content.decode()
    assert "mail:é/7" in page and "View only" in page and 'href="/guards/static/page.css"' in page
    key = visit("get", "/guards/key", {"key": "mail:é/7", "guard": "rate"}, is_superuser=True)
    assert "Resume" in key.content.decode() and "frame-ancestors" in key["Content-Security-Policy"]
    style = visit("get", "/guards/static/page.css", is_staff=True)
    assert style["Content-Type"].startswith("text/css") and b":root" in style.content


def test_call_command():
    from io import StringIO
    from django.core.management import CommandError, call_command

    call_command("guards", "check", stdout=(output := StringIO()))
    assert "valid: 1 guarded actor(s)" in output.getvalue()
    with pytest.raises(CommandError, match="No such option"):
        call_command("guards", "status", "--nonsense")
"""


@pytest.fixture
def project(fleet, redis_server):
    project = fleet("", DJANGO_SETTINGS_MODULE="settings", COLUMNS="120")
    (project.folder / "shop").mkdir()
    project.touch("shop/__init__.py")
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        source = source.replace("redis://localhost:6379/0", redis_server.url)
        (project.folder / name).write_text(USUAL_SETTINGS * (name == "settings.py") + source)
    (project.folder / "manage.py").write_text(
        "from django.core.management import execute_from_command_line\nexecute_from_command_line()"
    )
    return project


def add_settings(project, source):
    with open(project.folder / "settings.py", "a") as file:
        file.write(source + "\n")


def manage(project, *arguments, fails=False):
    done = project.python("manage.py", *arguments)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


@pytest.mark.newest_only
def test_manage_py_guards_steers_real_workers(project):
    add_settings(project, 'DRAMATIQ_BROKER["MIDDLEWARE"].append("support.app.Recorder")')
    add_settings(project, 'DRAMATIQ_GUARDS["ON_EVENT"] = "support.app.record_event"')
    manage(project, "migrate")
    send = "from shop.tasks import *; get_user_model().objects.create(pk=7); [remind.send(7) for _ in range(3)]"
    manage(project, "shell", "-c", send)
    project.start(1, 1, app="django_dramatiq.setup shop.tasks")
    project.wait_for("released", 2)

    lines = re.findall(r"^python manage.py (.*)", PAGE, re.MULTILINE)
    check, status, pause = (manage(project, *shlex.split(line)) for line in lines)
    assert "valid: 1 guarded actor(s)" in check and "mail:7" in status and "Paused" in pause
    (row,) = json.loads(manage(project, "guards", "status", "--json", "--settings", "settings"))
    assert (row["waiting"], row["paused"]) == (2, True)
    assert "Did you mean" in manage(project, "guards", "pause", "mial:7", fails=True)

    def statuses():
        code = "from django_dramatiq.models import Task; print(*sorted(task.status for task in Task.tasks.all()))"
        return manage(project, "shell", "-c", code).splitlines()[-1]

    wait_until(lambda: statuses() == "delayed delayed done")
    first, _ = json.loads(manage(project, "guards", "list", "mail", "--arg", "user_id=7", "--json"))
    assert "Purged 1" in manage(project, "guards", "purge", "--id", first["id"], "--yes")
    assert statuses() == "delayed done skipped"


SAVE_TEST = """
import pytest
import shop.signals
from django.db import transaction


@pytest.mark.django_db(transaction=True)
def test_saves(guards, django_user_model, mailoutbox):
    user = django_user_model.objects.create(username="ada", email="ada@example.com")
    for number in range(20):
        user.first_name = f"Ada {number}"
        user.save()
    with transaction.atomic():
        django_user_model.objects.create(username="never")
        transaction.set_rollback(True)
    guards.travel("5s")
    guards.join()
    assert [mail.body for mail in mailoutbox] == ["Your name is now Ada 19."]
"""


@pytest.mark.newest_only
def test_the_post_save_recipe_runs_once_after_the_last_commit(project):
    (project.folder / "test_saves.py").write_text(SAVE_TEST)
    done = project.python("-m", "pytest", "--ds", "settings_for_tests", "test_saves.py")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_command_finds_the_actors_of_django_dramatiq(project):
    done = project.python("-m", "dramatiq_guards", "check", "django_dramatiq.setup")
    assert "Actor remind" in done.stdout and "valid: 1 guarded actor(s)" in done.stdout
    add_settings(project, 'DRAMATIQ_IGNORED_MODULES = ["shop.tasks"]')
    assert "No guarded actor was found" in manage(project, "guards", "check", fails=True)


def test_pytest_django_runs_the_documented_test_and_the_page(project):
    (project.folder / "test_page.py").write_text(PAGE_TESTS)
    (line,) = re.findall(r"^pytest .*", PAGE, re.MULTILINE)
    done = project.python("-m", *shlex.split(line))
    assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "order",
    [("dramatiq_guards.django", "django_dramatiq", "shop"), ("django_dramatiq", "shop", "dramatiq_guards.django")],
)
@pytest.mark.newest_only
def test_models_may_import_actors_wherever_the_app_is_listed(project, order):
    (project.folder / "shop/models.py").write_text("from . import tasks")
    add_settings(project, f"INSTALLED_APPS[-3:] = {order}")
    assert "valid: 1 guarded actor(s)" in manage(project, "guards", "check")


@pytest.mark.parametrize(
    "source, words",
    [
        ('DRAMATIQ_GUARDS["limitters"] = {}', "Did you mean 'limiters'"),
        ('DRAMATIQ_GUARDS["LIMITERS"] = {}', "twice"),
        ('DRAMATIQ_GUARDS = ["crm"]', "must be a dict"),
        ('DRAMATIQ_BROKER["MIDDLEWARE"].append("dramatiq_guards.RateLimited")', "Remove them from the MIDDLEWARE"),
        ('INSTALLED_APPS.remove("django_dramatiq")', "found no broker"),
    ],
)
@pytest.mark.newest_only
def test_a_bad_setting_stops_the_project(project, source, words):
    add_settings(project, source)
    assert words in manage(project, "check", fails=True)
