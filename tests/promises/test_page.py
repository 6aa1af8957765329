"""The page over HTTP. tests/promises/test_browser.py uses it in a browser."""

import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import dramatiq
import httpx
import pytest
from support import wait_until
from support.on_call import SECRET, troubled_app
from support.servers import free_port
from werkzeug.test import Client

from dramatiq_guards import ConfigurationError, Control, Limit, Overlap, RetryAfter, observe, web

FROM_THE_PAGE = {"Sec-Fetch-Site": "same-origin"}


def client(app, role="steer"):
    return Client(web.app(app.broker, authorize=lambda request: role))


@pytest.fixture
def app(on_redis):
    app = on_redis(limiters={"crm": "1/s"})
    dramatiq.actor(lambda: None, actor_name="job", rate_limit="crm")
    return app


def test_authorize_is_required_and_must_give_a_role(app):
    with pytest.raises(TypeError, match="authorize"):
        web.app(app.broker)
    with pytest.raises(ConfigurationError, match="authorize"):
        web.app(app.broker, authorize=None)
    with pytest.raises(TypeError, match="'view', 'steer' or None"):
        client(app, True).get("/")


@pytest.mark.parametrize("path", ["/", "/key?key=crm&guard=rate", "/static/page.js", "/metrics", "/nowhere"])
def test_without_a_role_nothing_is_shown(app, path):
    response = client(app, None).get(path)
    assert (response.status_code, response.text) == (403, "You have no access to this page.")


@pytest.mark.parametrize(
    "role, headers, allowed",
    [
        ("steer", FROM_THE_PAGE, True),
        ("steer", {"Origin": "http://localhost"}, True),
        ("steer", {"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, False),
        ("steer", {"Sec-Fetch-Site": "cross-site"}, False),
        ("steer", {"Origin": "http://localhost:81"}, False),
        ("steer", {"Origin": "null"}, False),
        ("steer", {"Origin": "http://["}, False),
        ("steer", {}, False),
        ("view", FROM_THE_PAGE, False),
        (None, FROM_THE_PAGE, False),
    ],
)
def test_a_change_needs_the_role_and_must_come_from_the_page(app, caplog, role, headers, allowed):
    response = client(app, role).post(
        "/do/pause", data={"key": "crm"}, headers=headers, environ_base={"REMOTE_USER": "ada"}
    )
    assert response.status_code == (200 if allowed else 403)
    assert [row.paused for row in app.control.status()] == [True] * allowed
    assert ("'ada' used the page to pause 'crm'" in caplog.text) == allowed


@pytest.mark.parametrize(
    "method, path, status",
    [
        ("GET", "/do/pause?key=crm", 405),
        ("POST", "/do/pause", 400),
        ("POST", "/do/purge", 400),
        ("GET", "/message?id=nobody", 404),
        ("POST", "/do/explode", 404),
        ("GET", "/key", 400),
        ("GET", "/key?key=crm&guard=nonsense", 404),
        ("GET", "/static/..%2Froutes.py", 404),
        ("GET", "/static/%00", 404),
    ],
)
def test_a_bad_request_changes_nothing(app, method, path, status):
    assert client(app).open(path, method=method, headers=FROM_THE_PAGE).status_code == status
    assert app.control.status() == []


def test_no_page_shows_arguments(on_redis, cleanup):
    app = troubled_app(on_redis, cleanup)
    page, waiting = client(app), next(app.control.list("crm:acme"))
    for path in ("/", "/key?key=crm:acme&guard=rate", "/key?key=crm&guard=rate", f"/message?id={waiting.id}"):
        html = page.get(path).text
        assert "crm:acme" in html and SECRET not in html


def test_every_sort_of_key_and_message_has_a_page(start):
    guards = start()

    @dramatiq.actor
    def refused():
        raise RetryAfter("1h")

    @dramatiq.actor(debounce="1h")
    def debounced(): ...

    @dramatiq.actor(
        rate_limit=Limit("1/day", resets="UTC"), overlap_key=[Overlap("all", limit=3)], exception_threshold=9
    )
    def limited(): ...

    guards.control.pause("@limited", guard="rate")
    sent = [actor.send() for actor in (refused, debounced, limited)]
    guards.run_due()
    page = client(guards)
    for message in sent:
        shown = page.get("/", query_string={"q": message.message_id}, follow_redirects=True)
        assert message.actor_name in shown.text and "Should start in" in shown.text
        for row in guards.control.why(message.message_id).needs:
            html = page.get("/key", query_string={"key": row.key, "guard": row.guard}).text
            assert message.message_id in html
            assert ("Change the limit" in html) == (row.guard in ("RateLimited", "WithoutOverlapping"))


def test_open_pages_share_one_reading_until_something_is_changed(app, redis_server, monkeypatch):
    page = client(app)
    monkeypatch.setattr("dramatiq_guards._ops.page.views._SHORTEST_LIFE", 30)
    assert "Nothing is waiting" in page.get("/").text
    redis_server.client.config_resetstat()
    assert all(page.get("/").status_code == 200 for _ in range(9))
    assert "cmdstat_evalsha" not in redis_server.client.info("commandstats")
    page.post("/do/pause", data={"key": "crm"}, headers=FROM_THE_PAGE)
    assert "is paused until it is resumed" in page.get("/").text


def press(page, action, **fields):
    return page.post(f"/do/{action}", data=fields, headers=FROM_THE_PAGE)


def form_of(html, action):
    form = re.search(rf'<form[^>]*/do/{action}".*?</form>', html, re.S)[0]
    return dict(re.findall(r'name="(\w+)" value="(.*?)"', form))


@pytest.fixture
def tenants(start):
    """``send`` gives each tenant one message."""
    guards = start(limiters={"crm": Limit("1/hour", by="{tenant}")})
    sync = dramatiq.actor(lambda tenant: None, actor_name="sync", rate_limit="crm")
    guards.send = lambda *tenants: [(sync.send(tenant), guards.run_due()) for tenant in tenants]
    return guards


def test_a_request_that_is_sent_again_does_nothing_in_any_process(tenants):
    tenants.send(*"aaaa")
    answers = []
    for _ in range(2):
        answers.append(press(client(tenants), "reset", key="crm:a", confirmed="yes", token="1").json)
        tenants.run_due()
    assert tenants.control.count() == 2 and answers == [{"done": "Reset RateLimited crm:a."}] * 2


def test_a_purge_works_on_a_store_that_is_full(on_redis, cleanup, redis_server):
    app = troubled_app(on_redis, cleanup)
    redis_server.client.config_set("maxmemory", 1)
    cleanup.callback(redis_server.client.config_set, "maxmemory", 0)
    (step,) = press(client(app), "purge", key="crm:acme").json["steps"]
    assert press(client(app), "purge", key="crm:acme", confirmed="yes").status_code == 400
    answer = press(client(app), "purge", key="crm:acme", confirmed="yes", token="1", **step)
    assert answer.json["done"] == "Purged 5 messages."


@pytest.mark.parametrize(
    "action, seen, since",
    [
        ("resume", ("pause", "crm:a", "5m"), ("pause", "crm:a")),
        ("resume", ("pause", "crm:a", "5m"), ("pause", "crm:a", "1h")),
        ("unset", ("set", "crm:a", "5/h"), ("set", "crm:a", "2/h")),
    ],
)
def test_a_button_does_not_end_what_someone_else_began_since(tenants, action, seen, since):
    def after(method, *arguments):
        getattr(tenants.control, method)(*arguments)
        return form_of(client(tenants).get("/").text, action)

    stale, fresh = after(*seen), after(*since)
    assert press(client(tenants), action, **stale).status_code == 409 and tenants.control.summary().unusual
    assert press(client(tenants), action, **fresh).status_code == 200 and not tenants.control.summary().unusual


def test_a_change_just_before_a_buttons_own_is_noticed(tenants, monkeypatch):
    tenants.control.set("crm:a", "5/h")
    form, unset = form_of(client(tenants).get("/").text, "unset"), Control.unset

    def after_another(control, *arguments, **keywords):
        control.set("crm:a", "2/h")
        return unset(control, *arguments, **keywords)

    monkeypatch.setattr(Control, "unset", after_another)
    assert press(client(tenants), "unset", **form).status_code == 409
    assert tenants.control.describe("crm:a")[0].override.value == "2/h"


@pytest.mark.parametrize("shown", [1, 11])
def test_a_locks_reset_frees_only_the_holders_that_were_shown(on_redis, cleanup, shown):
    app, began, may_end = on_redis(), [], threading.Event()
    job = dramatiq.actor(
        lambda: (began.append(1), may_end.wait()), actor_name="job", overlap_key=True, overlap_limit=20
    )
    app.work(shown + 1)
    cleanup.callback(may_end.set)
    for _ in range(shown):
        job.send()
    wait_until(lambda: len(began) == shown)
    form = form_of(client(app).get("/key?guard=lock&key=@job").text, "reset")
    wait_until(lambda: app.control.describe("@job")[0].read_at > int(form["seen"]))
    job.send()
    wait_until(lambda: len(began) > shown)
    assert press(client(app), "reset", confirmed="yes", **form).status_code == 200
    assert app.control.describe("@job")[0].holders == 1


def test_an_ordered_message_shows_which_earlier_one_it_waits_for(start):
    guards = start()
    post = dramatiq.actor(lambda: 1 / 0, actor_name="post", overlap_key=True, overlap_ordered=True, min_backoff=60_000)
    first, second = post.send(), post.send()
    guards.run_due()
    html = client(guards).get(f"/message?id={second.message_id}").text
    assert f"behind message {first.message_id} at the lock @post. That one waits for a fixed time" in html


def test_what_a_service_says_is_left_shows_for_the_key_and_its_messages(start):
    guards = start(limiters={"crm": "9/s"})
    headers = {"X-RateLimit-Limit": "60", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "300"}
    sync = dramatiq.actor(lambda: observe(headers), actor_name="sync", rate_limit="crm")
    for _ in range(2):
        message = sync.send()
        guards.run_due()
    for address in ("/", "/key?guard=rate&key=crm", f"/message?id={message.message_id}"):
        assert "the service allows 0 of 60" in client(guards).get(address).text


def test_a_limiters_total_says_when_it_is_only_of_the_longest_lines(tenants, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._ops.page.views._MOST_KEYS", 1)
    tenants.send(*"aaaabbbcc")
    assert "<span>6</span>" in client(tenants).get("/key?guard=rate&key=crm").text
    monkeypatch.setattr("dramatiq_guards._ops._MOST_SUMMED", 2)
    assert "<span>≥ 5</span>" in client(tenants).get("/key?guard=rate&key=crm").text


def test_resuming_a_limiter_leaves_a_tenants_own_pause(tenants):
    tenants.control.pause("crm")
    tenants.control.pause("crm:a", "1h")
    press(client(tenants), "resume", **form_of(client(tenants).get("/key?guard=rate&key=crm").text, "resume"))
    assert [row.key for row in tenants.control.summary().unusual] == ["crm:a"]


def test_an_address_means_one_key(tenants):
    tenants.send("acme", "acme")
    page = client(tenants)
    html = page.get("/key", query_string={"guard": "RateLimited", "key": "crm:acme "}).text
    assert "No message waits" in html and "&#34;crm:acme &#34;" in html
    press(page, "pause", **form_of(html, "pause"))
    assert [row.key for row in tenants.control.summary().unusual] == ["crm:acme "]


@pytest.mark.parametrize("text, key", [("CR", "crm"), ("idle", "crm:idle"), ("crm:idle", "crm:idle")])
def test_a_search_finds_an_idle_limiter_or_tenant(tenants, text, key):
    assert re.findall(r'class="key"[^>]*>(.*?)<', client(tenants).get("/", query_string={"q": text}).text) == [key]


def test_a_limiter_whose_keys_are_in_use_is_not_called_idle(tenants):
    tenants.send("a", "a")
    html = client(tenants).get("/?q=crm").text
    assert "crm:a" in html and "Idle" not in html


def test_a_shortened_name_shows_its_end(tenants):
    tenants.send(*["x" * 130 + "/north", "x" * 130 + "/south"] * 2)
    assert sorted(re.findall(r"ends in …x+/(\w+)", client(tenants).get("/").text)) == ["north", "south"]


def test_a_limiters_total_counts_the_keys_that_are_not_listed(tenants):
    tenants.control.pause("crm")
    tenants.send(*range(53))
    assert "all its keys</dt><dd><span>53<" in client(tenants).get("/key?guard=rate&key=crm").text


def test_what_is_left_out_of_the_alerts_is_counted_and_can_be_shown(tenants):
    for tenant in range(14):
        tenants.control.pause(f"crm:{tenant}")
    few, every = (client(tenants).get(path).text for path in ("/", "/?all=1"))
    assert (few.count(">Resume<"), every.count(">Resume<")) == (10, 14)
    assert "4 more paused" in few and "more paused" not in every


def test_the_gauges_say_with_no_worker_when_one_is_needed(on_redis):
    app = on_redis()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour")

    def waiting_and_due():
        return re.findall(r'messages_\w+\{actor_name="job"\} (\d+)', client(app, "view").get("/metrics").text)

    assert waiting_and_due() == ["0", "0"]
    for _ in range(4):
        job.send()
    app.work()
    wait_until(lambda: waiting_and_due() == ["3", "0"])
    app.stop()
    app.control.set("@job", "1/s")
    wait_until(lambda: waiting_and_due() == ["3", "1"])


@pytest.mark.newest_only
def test_a_killed_workers_gauges_do_not_outlast_a_restart(fleet, tmp_path, cleanup):
    source = """
        from dramatiq.middleware.prometheus import Prometheus

        broker = make_broker()
        broker.add_middleware(Prometheus())
        job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour")
    """
    port, http = free_port(), cleanup.enter_context(httpx.Client(trust_env=False))
    workers = fleet(
        source, dramatiq_prom_host="127.0.0.1", dramatiq_prom_port=str(port), dramatiq_prom_db=str(tmp_path / "metrics")
    )

    def serves(count):
        with suppress(httpx.TransportError):
            return f'messages_waiting{{actor_name="job"}} {count}.0' in http.get(f"http://127.0.0.1:{port}").text

    group = workers.start(1, 1)
    workers.run("for _ in range(6): job.send()")
    wait_until(lambda: serves(5), interval=0.3)
    workers.kill(group)
    workers.run("Control(broker).purge()")
    workers.start(1, 1)
    wait_until(lambda: serves(0), interval=0.3)


def test_a_store_that_is_down_is_one_plain_message(on_redis):
    page = client(on_redis(url=f"redis://:hunter2@127.0.0.1:{free_port()}"))
    response = page.get("/")
    assert response.status_code == 503 and "The store is unavailable" in response.text
    assert "hunter2" not in response.text


def serve(cleanup, *arguments, **options):
    server = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, **options)
    cleanup.enter_context(server)
    cleanup.callback(server.kill)
    return server.stdout.readline().split()[-1], cleanup.enter_context(httpx.Client(trust_env=False))


def test_the_command_serves_on_loopback_behind_a_token(fleet, cleanup):
    workers, port = fleet('make_broker()\ndramatiq.actor(print, rate_limit="1/s")'), free_port()
    command = ("-m", "dramatiq_guards", "web", "app")
    address, http = serve(cleanup, *command, "--port", str(port), env=workers.environment)
    assert urlsplit(address).netloc == f"127.0.0.1:{port}"
    assert "Nothing is waiting" in http.get(address).text
    assert "Nothing is waiting" in http.get(address.rstrip("/")).text
    for wrong in (f"http://127.0.0.1:{port}/", address[:-2] + "/", f"http://127.0.0.1:{port}/static/page.js"):
        assert http.get(wrong).status_code == 403

    view_only, _ = serve(cleanup, *command, "--view-only", env=workers.environment)
    assert urlsplit(view_only).path != urlsplit(address).path
    answers = [
        http.post(each + "do/pause", data={"key": "@print"}, headers=FROM_THE_PAGE) for each in (address, view_only)
    ]
    assert [answer.status_code for answer in answers] == [200, 403]

    taken = workers.python(*command, "--port", str(port))
    assert taken.returncode == 1 and "in use" in taken.stderr and "Traceback" not in taken.stderr


def test_without_the_extra_the_page_says_how_to_install_it(fleet):
    workers = fleet("import sys; sys.modules['werkzeug'] = None; make_broker()")
    for arguments in (("-m", "dramatiq_guards", "web", "app"), ("-c", "import app, dramatiq_guards.web")):
        assert "dramatiq-guards[web]" in workers.python(*arguments).stderr


@pytest.mark.newest_only
def test_the_example_has_tenants_a_backlog_and_an_outage(fleet, cleanup):
    example = Path(__file__).parents[2] / "examples/on_call.py"
    address, http = serve(cleanup, example, env=fleet("").environment)
    expected = ("crm:acme", "crm:globex", "Circuit open", "Paused", "Override")
    wait_until(lambda: all(words in http.get(address).text for words in expected), 60, 0.5)
