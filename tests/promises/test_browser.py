"""The page in a real browser, mounted under a path."""

import re
import shutil
import threading
import time
from types import SimpleNamespace

import dramatiq
import pytest
from support import wait_until
from support.on_call import ODD_TENANT, troubled_app
from support.servers import RabbitServer
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from dramatiq_guards import Control, Limit, install, web

pytestmark = pytest.mark.browser


def expect(locator):
    # Only this file's tox environment has Playwright, and the others still collect the file.
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "chromium is not installed"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def app(on_redis, cleanup):
    app = troubled_app(on_redis, cleanup)
    return mount(app, cleanup)


def mount(app, cleanup):
    """Each reply is held back for ``app.delay`` seconds, and ``app.posts`` has the action of each post."""
    app.role, app.delay, app.posts = "steer", 0, []
    guards = web.app(app.broker, authorize=lambda request: app.role)

    def site(environ, start_response):
        if app.role == "signed out":
            return Response(status=302, headers={"Location": "/ops/guards/sign-in"})(environ, start_response)
        if environ["REQUEST_METHOD"] == "POST":
            app.posts.append(environ["PATH_INFO"].removeprefix("/do/"))
        reply = guards(environ, start_response)
        time.sleep(app.delay)
        return reply

    app.address = serve(cleanup, DispatcherMiddleware(Response(status=404), {"/ops/guards": site})) + "/ops/guards/"
    return app


def serve(cleanup, site):
    server = make_server("127.0.0.1", 0, site, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture
def page(browser, app):
    """The overview. A script error, a pop-up, or a request outside the page's path fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(app.address) or faults.append(request.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(app.address)
        yield page
    assert faults == []


def row(page, key):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=key, exact=True))


def open_key(page, key):
    row(page, key).get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(key)
    page.wait_for_load_state()


def press(page, name, within="main"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def notice(page):
    return expect(page.locator("#notice"))


def test_the_overview_puts_the_most_blocked_first_and_follows_the_lines(app, page):
    expect(page.locator("tbody .key")).to_have_text(["crm:acme", "report", f"crm:{ODD_TENANT}", "mailer"])
    expect(row(page, "crm:acme").get_by_role("progressbar", name="2 of 2/h")).to_have_js_property("position", 1)
    expect(page.locator(".alert")).to_contain_text(
        re.compile("mailer\\s+has been open for .*ConnectionError: <b>no route", re.S)
    )
    for _ in range(3):
        app.report.send()
    expect(page.locator("tbody .key").first).to_have_text("report")
    expect(row(page, "report").get_by_role("img", name="Trend: growing")).to_be_visible()
    expect(row(page, "crm:acme").get_by_role("img", name="Trend: steady")).to_be_visible()


def test_pause_and_resume(app, page):
    open_key(page, "crm:acme")
    page.get_by_label("Pause for").fill("10")
    press(page, "Pause")
    notice(page).to_contain_text("it has no unit")
    assert not any(each.paused for each in app.control.status())
    expect(page.get_by_label("Pause for")).to_have_value("10")
    page.get_by_label("Pause for").fill("10 min")
    press(page, "Pause")
    expect(page.locator(".alert")).to_contain_text("is paused for another")
    assert app.control.status(key="acme")[0].paused_for == pytest.approx(600_000, abs=60_000)
    press(page, "Resume")
    expect(page.locator(".alert")).to_have_count(0)
    assert not app.control.status(key="acme")[0].paused


def test_purge_asks_first_and_a_key_that_is_html_stays_text(app, page):
    key = f"crm:{ODD_TENANT}"
    open_key(page, key)
    press(page, "Purge")
    expect(page.get_by_role("dialog")).to_contain_text(f"Delete 2 messages of {key} for good?")
    press(page, "Cancel", "dialog")
    press(page, "Pause")
    notice(page).to_contain_text(f"Paused RateLimited {key}:")
    assert app.control.count(key) == 2
    press(page, "Purge")
    press(page, "Purge", "dialog")
    notice(page).to_have_text("Purged 2 messages.")
    assert (app.control.count(key), app.control.count()) == (0, 9)
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_reset_and_release(app, page):
    press(page, "Close circuit")
    press(page, "Close circuit", "dialog")
    wait_until(lambda: app.ran.count("mail") == 2)
    open_key(page, "crm:acme")
    press(page, "Reset")
    press(page, "Reset", "dialog")
    wait_until(lambda: app.ran.count("acme") == 4)
    wait_until(lambda: app.control.count("crm:acme") == 3)
    press(page, "Release")
    press(page, "Release", "dialog")
    notice(page).to_have_text("Released 3 messages to the broker.")


def test_set_a_whole_limiter_and_end_that_from_the_overview(app, page):
    open_key(page, "crm:acme")
    page.get_by_role("link", name="All of crm").click()
    expect(page.locator(".keys .key")).to_have_text(["crm:acme", f"crm:{ODD_TENANT}"])
    expect(page.locator(".tile", has_text="Waiting on all its keys").locator("dd")).to_have_text("7")
    page.wait_for_load_state()
    page.get_by_label("New limit").fill("lots")
    press(page, "Set")
    notice(page).to_contain_text("write a count")
    page.get_by_label("New limit").fill("3 per hour")
    page.get_by_label("Set for").fill("2h")
    press(page, "Set")
    notice(page).to_contain_text("crm is set to 3/h in place of 2/h, for another 2h")
    wait_until(lambda: app.ran.count("acme") == app.ran.count(ODD_TENANT) == 3)
    page.get_by_role("link", name="All keys").click()
    expect(row(page, "crm:acme")).to_contain_text("3 of 3/h")
    page.wait_for_load_state()
    press(page, "End override")
    expect(row(page, "crm:acme")).to_contain_text("3 of 2/h")


def test_a_key_leads_to_its_messages_and_a_search_finds_one(app, page):
    first, second, *_, last = app.control.list("crm:acme")
    open_key(page, "crm:acme")
    expect(page.locator(".messages tbody tr")).to_have_count(5)
    page.get_by_role("link", name=first.id).click()
    expect(page.locator(".lead")).to_contain_text("It waits for the quota crm:acme")
    page.get_by_role("searchbox").fill(f" {last.id.upper()} ")
    page.keyboard.press("Enter")
    expect(page.locator(".tile", has_text="Ahead of it").locator("dd")).to_have_text("4")
    page.wait_for_load_state()
    press(page, "Purge")
    press(page, "Purge", "dialog")
    expect(page.locator("main")).to_contain_text("waits for a guard. It may be in its queue")
    expect(page.get_by_role("heading", level=1)).to_have_text("This message is not waiting now")
    assert app.control.count("crm:acme") == 4 and app.control.why(second.id).ahead == 1


def test_a_viewer_has_no_buttons_and_a_stranger_no_page(app, page):
    app.role = "view"
    page.reload()
    open_key(page, "mailer")
    expect(page.get_by_text("View only")).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)
    app.role = None
    expect(page.get_by_role("alert")).to_contain_text("You no longer have access")
    assert page.reload().status == 403


def test_another_site_cannot_post(app, browser, cleanup):
    form = f"""<form method=post action="{app.address}do/purge">
        <input name=key value=crm:acme><input name=confirmed value=yes><button>Go</button></form>"""
    page = cleanup.enter_context(browser.new_context()).new_page()
    page.goto(serve(cleanup, Response(form, mimetype="text/html")))
    with page.expect_response(f"{app.address}do/purge") as answer:
        page.get_by_role("button").click()
    assert answer.value.status == 403 and app.control.count("crm:acme") == 5


def test_it_works_by_keyboard_and_a_refresh_keeps_the_focus_and_what_is_typed(app, page):
    page.keyboard.press("/")
    page.keyboard.type("ACME\n")
    expect(page.locator("tbody .key")).to_have_text(["crm:acme"])
    while page.evaluate("document.activeElement.textContent") != "crm:acme":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.get_by_label("Pause for").focus()
    page.keyboard.type("1")
    app.control.pause("crm:acme", "1m")
    expect(page.locator(".alert")).to_contain_text("Paused")
    page.keyboard.type("h\n")
    notice(page).to_contain_text("Paused RateLimited crm:acme")
    assert app.control.status(key="acme")[0].paused_for > 3_000_000


def test_an_outage_of_the_store_is_said_plainly_and_keeps_what_is_typed(page, redis_server):
    open_key(page, "crm:acme")
    page.get_by_label("Pause for").fill("5m")
    redis_server.kill()
    expect(page.get_by_role("alert")).to_contain_text("The store is unavailable")
    redis_server.start()
    expect(page.locator("#freshness")).to_have_text("Live")
    expect(page.get_by_label("Pause for")).to_have_value("5m")


def test_a_phone_in_dark_mode(app, page):
    key = "crm:" + "long" * 25
    app.control.pause(key)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.reload()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    for each in (key, "crm:acme"):
        open_key(page, each)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.go_back()
    page.goto(f"{app.address}?q={next(app.control.list(actor='mail')).id}")
    expect(page.get_by_text("Last exception: ConnectionError: <b>no route</b>")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def settled(page):
    """Waits until the page has shown what the last action did."""
    notice(page).not_to_contain_text("Working")
    expect(page.locator("main[aria-disabled]")).to_have_count(0)


def click_twice(page, name, between=lambda: None):
    """A double click, whose second half lands on whatever is there by then."""
    page.get_by_role("button", name=name, exact=True).first.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        between()


def test_purge_deletes_only_what_it_counted(app, page):
    open_key(page, "crm:acme")
    press(page, "Purge")
    expect(page.get_by_role("dialog")).to_contain_text("Delete 5 messages")
    later = {app.sync.send("acme").message_id for _ in range(4)}
    wait_until(lambda: app.control.count("crm:acme") == 9)
    press(page, "Purge", "dialog")
    notice(page).to_have_text("Purged 5 messages.")
    assert {each.id for each in app.control.list("crm:acme")} == later


def test_a_long_line_is_purged_in_several_requests(app, page, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._ops.page.actions._IDS_AT_ONCE", 2)
    open_key(page, "crm:acme")
    press(page, "Purge")
    expect(page.get_by_role("dialog")).to_contain_text("Delete 5 messages")
    app.control.purge(ids=next(app.control.list("crm:acme")).id)
    press(page, "Purge", "dialog")
    notice(page).to_have_text("Purged 4 messages. 1 of those counted no longer waited.")
    assert len(app.posts) == 4


def test_a_double_click_on_a_tenants_button_leaves_its_limiter_alone(app, page):
    def the_limiters_button_appears():
        expect(page.locator(".alert").first).to_contain_text("for all")
        settled(page)

    app.control.set("crm", "1/h")
    app.control.set("crm:acme", "2/h")
    open_key(page, "crm:acme")
    click_twice(page, "End override", the_limiters_button_appears)
    assert app.posts == ["unset"] and app.control.summary().overrides == 1
    app.control.pause("crm", "1h")
    app.control.pause("crm:acme")
    expect(page.locator(".alert").first).to_contain_text("until it is resumed")
    click_twice(page, "Resume", the_limiters_button_appears)
    assert app.posts == ["unset", "resume"] and app.control.describe("crm")[0].paused


def test_the_focus_stays_in_the_page_when_its_button_goes(app, page):
    app.control.pause("crm:acme")
    page.get_by_role("button", name="Resume").focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    expect(page.locator("main")).to_be_focused()


@pytest.mark.parametrize("delay", [0, 0.5])
def test_enter_twice_makes_one_timed_pause(app, page, delay):
    open_key(page, "crm:acme")
    app.delay = delay
    page.get_by_label("Pause for").fill("10m")
    page.keyboard.press("Enter")
    if not delay:
        notice(page).to_contain_text("Paused")
        settled(page)
    page.keyboard.press("Enter")
    expect(page.locator(".alert")).to_contain_text("Paused")
    settled(page)
    assert app.posts == ["pause"] and app.control.describe("crm:acme")[0].paused_for


def test_a_button_after_signing_out_says_so(app, page):
    open_key(page, "crm:acme")
    app.role = "signed out"
    press(page, "Pause")
    notice(page).to_contain_text("Nothing was done. You no longer have access")


@pytest.mark.parametrize("store_is_down", [False, True])
def test_a_search_for_an_id_shows_the_message_once_it_waits(app, page, redis_server, store_is_down):
    message = app.sync.message("acme")
    if store_is_down:
        redis_server.kill()
    assert page.goto(f"{app.address}?q={message.message_id}").status == (503 if store_is_down else 200)
    if store_is_down:
        redis_server.start()
    app.control.pause("crm:acme")
    app.broker.enqueue(message)
    expect(page.locator(".lead")).to_contain_text("crm:acme is paused")
    assert page.url == f"{app.address}message?id={message.message_id}"
    page.keyboard.type("/new")
    expect(page.get_by_role("searchbox")).to_have_value("new")


def test_the_trend_is_the_recent_one(app, page):
    chart = row(page, "crm:acme").get_by_role("img")
    for _ in range(30):
        app.sync.send("acme")
    expect(row(page, "crm:acme").locator("[data-label=Waiting]")).to_have_text("35")
    expect(chart).to_have_accessible_name("Trend: growing")
    app.control.purge(ids=[each.id for each in app.control.list("crm:acme", limit=29)])
    expect(chart).to_have_accessible_name("Trend: shrinking")


class TestOnRabbitMQ:
    """Two worker processes, and every reply takes half a second."""

    @pytest.fixture
    def app(self, fleet, redis_server, cleanup):
        from dramatiq.brokers.rabbitmq import RabbitmqBroker

        source = """
            broker = make_broker(limiters={"crm": Limit("2/hour", by="{tenant}")})

            @dramatiq.actor(rate_limit="crm")
            def sync(tenant, number):
                record("run", number=number)
        """
        rabbit = cleanup.enter_context(RabbitServer())
        workers = fleet(source, rabbit.url, DRAMATIQ_GUARDS_REDIS_URL=redis_server.url)
        workers.start(2, 2)
        broker = RabbitmqBroker(url=rabbit.url)
        cleanup.callback(broker.close)
        install(broker, url=redis_server.url, limiters={"crm": Limit("2/hour", by="{tenant}")})
        sync = dramatiq.actor(lambda tenant, number: None, actor_name="sync", rate_limit="crm", broker=broker)
        app = mount(SimpleNamespace(broker=broker, sync=sync, workers=workers, control=Control(broker)), cleanup)
        for number in range(12):
            sync.send("acme", number)
        wait_until(lambda: app.control.count() == 10)
        app.delay = 0.5
        return app

    def test_each_button_does_once_what_it_showed(self, app, page):
        open_key(page, "crm:acme")
        click_twice(page, "Pause")
        expect(page.locator(".alert")).to_contain_text("until it is resumed")
        settled(page)
        page.get_by_label("New limit").fill("3/h")
        click_twice(page, "Set")
        notice(page).to_contain_text("is set to 3/h")
        settled(page)
        click_twice(page, "Resume")
        app.workers.wait_for("run", 3)
        settled(page)
        click_twice(page, "End override")
        notice(page).to_contain_text("Ended the override")
        press(page, "Reset")
        expect(page.get_by_role("dialog")).to_contain_text("Reset crm:acme?")
        page.locator("dialog").get_by_role("button", name="Reset").dblclick()
        app.workers.wait_for("run", 5)

        press(page, "Release")
        press(page, "Release", "dialog")
        notice(page).to_have_text("Released 7 messages to the broker.")
        wait_until(lambda: app.control.count() == 7)
        settled(page)

        click_twice(page, "Purge")
        page.locator("main").get_by_role("button", name="Reset").dispatch_event("click")
        expect(page.get_by_role("dialog")).to_contain_text("Delete 7 messages of crm:acme")
        for number in (100, 101):
            app.sync.send("acme", number)
        wait_until(lambda: app.control.count() == 9)
        press(page, "Purge", "dialog")
        notice(page).to_have_text("Purged 7 messages.")
        assert app.posts == ["pause", "set", "resume", "unset", *["reset"] * 2, *["release"] * 2, *["purge"] * 2]
        app.control.set("crm", "99/h")
        runs = app.workers.wait_for("run", 7)
        assert sorted(run["number"] for run in runs[5:]) == [100, 101] and app.control.count() == 0
