"""The docs' samples run, their links lead somewhere, and they leave nothing public out."""

import inspect
import re
import shlex
import typing
from pathlib import Path
from types import SimpleNamespace

import dramatiq
import httpx
import pytest
from click.testing import CliRunner
from support import wait_until
from werkzeug.test import Client

import dramatiq_guards
from dramatiq_guards import Control
from dramatiq_guards._cli import cli
from dramatiq_guards._config.schema import OPTIONS, SETTINGS

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


# The samples of these two pages are whole projects, which run below and in test_django.py.
SAMPLES = {
    f"{page} {number}": code
    for page in PAGES
    if page not in ("testing.md", "django.md")
    for number, code in enumerate(blocks(page, "python"))
}
#: For the parameters of the samples' actors that cannot be just any text.
ARGUMENTS = {"plan": "pro", "zone": "Asia/Tokyo", "accounts": [1, 2], "order": {"id": 1}}


class Outcomes(dramatiq.Middleware):
    def __init__(self):
        self.by_actor = {}

    def after_process_message(self, broker, message, *, result=None, exception=None):
        self.by_actor[message.actor_name] = exception


@pytest.fixture
def run_sample(on_redis, redis_server, monkeypatch):
    """Runs a sample on this test's Redis, with stand-ins for the services that it calls. Returns its names."""
    answer = SimpleNamespace(tokens=500, points=9500, text="found", status_code=200, headers={})
    service = SimpleNamespace(complete=lambda text: answer, search=lambda query: answer)
    monkeypatch.setattr(httpx, "get", lambda url: answer)

    def run_sample(code):
        on_redis()
        names = {"dramatiq": dramatiq, "__name__": "sample", "model": service, "client": service}
        exec(re.sub(r"RedisBroker\(.*?\)", f"RedisBroker(url={redis_server.url!r})", code), names)
        return names

    return run_sample


def run_actors(actors):
    """Sends each actor one message. Returns the exception that each ended with, or None."""
    broker, outcomes = dramatiq.get_broker(), Outcomes()
    broker.add_middleware(outcomes)
    for actor in actors:
        actor.send(*(ARGUMENTS.get(name, name) for name in inspect.signature(actor.fn).parameters))
    worker = dramatiq.Worker(broker, worker_threads=2, worker_timeout=20)
    worker.start()
    try:
        debounced = sum("debounce" in actor.options for actor in actors)
        wait_until(lambda: len(outcomes.by_actor) + min(debounced, Control(broker).count()) >= len(actors))
    finally:
        worker.stop()
    return outcomes.by_actor


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs_and_so_do_its_actors(run_sample, name):
    names = run_sample(SAMPLES[name])
    assert Control(dramatiq.get_broker()).check().warnings == []
    if actors := [each for each in names.values() if isinstance(each, dramatiq.Actor)]:
        assert set(run_actors(actors).values()) == {None}


def test_the_view_answers_429_once_its_quota_is_spent(run_sample):
    search = run_sample(*blocks("acquire.md", "python"))["search"]
    assert search("acme", "shoes") == ("found", 200)
    assert search("acme", "shoes")[1] == 429
    assert search("beta", "shoes") == ("found", 200)


def test_the_mounted_page_wants_its_secret(run_sample, monkeypatch):
    monkeypatch.setenv("ON_CALL_SECRET", "right")
    visitor = Client(run_sample(*blocks("page.md", "python"))["site"])
    for secret, status in (("wrong", 403), ("right", 200)):
        visitor.set_cookie("on_call", secret)
        assert visitor.get("/guards/").status_code == status


def test_the_testing_page_passes(pytester):
    conftest, tests, app = blocks("testing.md", "python")
    pytester.makeconftest(conftest)
    pytester.makepyfile(tests)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
    pytester.makepyfile(tasks=app, test_app="import tasks\ndef test(guards): assert guards.broker is tasks.broker")
    pytester.runpytest_subprocess("test_app.py").assert_outcomes(passed=1)


def test_the_readmes_app(fleet, redis_server):
    workers = fleet("from tasks import *\nfrom support.app import Recorder\nbroker.add_middleware(Recorder())")
    (source,) = blocks("README.md", "python")
    (workers.folder / "tasks.py").write_text(source.replace("redis://localhost:6379/0", redis_server.url))

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        done = workers.python(*({"python": [], "dramatiq-guards": ["-m", "dramatiq_guards"]}[program]), *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    send, _, status = blocks("README.md", "sh")[1].splitlines()
    run(send)
    workers.start()
    wait_until(lambda: workers.log.count("Geocoded") == 100 and re.search(r"100 of 100/m\S* +50 ", run(status)))


def test_the_commands_work_on_their_pages_app(run_sample):
    sync = run_sample(blocks("command.md", "python")[0])["sync"]
    control = Control(sync.broker)
    control.pause("crm")
    message = sync.send("acme", 120)
    worker = dramatiq.Worker(sync.broker, worker_threads=1, worker_timeout=20)
    worker.start()
    wait_until(control.count)
    worker.stop()

    def run(line):
        _, command, _, *arguments = shlex.split(line, comments=True)
        # The sample's broker is the global one already, so any module will do for the app.
        result = CliRunner().invoke(cli, [command, "support", *arguments], input="y\n")
        assert result.exit_code == 0, result.output
        return result.output

    output = "".join(map(run, "".join(blocks("command.md", "sh")).splitlines()))
    for words in (message.message_id, "crm:acme is set to 200/m", "Would purge 1 message", "Purged 1 message"):
        assert words in output


def anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"(\w[\w-]*\.md)\)", PAGES["README.md"].read_text())) == PAGES.keys() - {"README.md"}


def missing(page, form, names):
    return [name for name in names if form.format(name) not in PAGES[page].read_text()]


def test_everything_public_is_documented():
    manual = "".join(PAGES[page].read_text() for page in PAGES if page != "CHANGELOG.md")
    tables = re.findall(r"\| Option \| Value \| Default \|\n(.*?)\n\n", manual, re.DOTALL)
    assert sorted(re.findall(r"(?m)^\| `(\w+)` ", "\n".join(tables))) == sorted(OPTIONS)
    assert [name for name in dramatiq_guards.__all__ if not re.search(rf"`{name}\b", manual)] == []
    assert missing("options.md", "`{}`", SETTINGS) == []
    kinds = typing.get_args(typing.get_type_hints(dramatiq_guards.GuardEvent)["kind"])
    assert kinds and missing("monitoring.md", "\n| `{}` |", kinds) == []
    assert missing("command.md", "\n| `{} APP", cli.commands) == []
    flags = {name for command in cli.commands.values() for each in command.params for name in each.opts}
    assert [flag for flag in flags if flag.startswith("--") and not re.search(rf"{flag}\b", manual)] == []
