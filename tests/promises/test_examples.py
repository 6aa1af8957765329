"""The examples, on real workers, against HTTP services that enforce their own rules.

The periods are about the shortest that have the same safety margin as the examples' own.
"""

import json
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import most_at_once, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """A worker that the test kills resets its connections."""


@pytest.fixture
def serve(cleanup):
    """Serves ``answer(path, body, now) -> (status, headers, body)`` and returns the URL."""

    def serve(answer):
        class Handler(BaseHTTPRequestHandler):
            protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

            def do_POST(self):
                now = time.monotonic()
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, headers, body = answer(self.path, request, now)
                body = json.dumps(body).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        server = Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    return serve


@pytest.fixture
def example(fleet, redis_server):
    def example(name, **variables):
        source = f"""
            import sys
            sys.path.insert(0, {str(EXAMPLES)!r})
            from support.app import Recorder
            from {name} import *
            broker.add_middleware(Recorder())
        """
        return fleet(source, REDIS_URL=redis_server.url, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", **variables)

    return example


class Window:
    def __init__(self, limit, period):
        self.limit, self.period, self.calls, self.refused = limit, period, [], 0

    def admits(self, now, cost=1):
        if sum(spent for at, spent in self.calls if now - at < self.period) + cost > self.limit:
            self.refused += 1
            return False
        self.calls.append((now, cost))
        return True

    def share_used(self):
        """The time that the calls would take with every window full, over the time that they took."""
        calls, earliest = sorted(self.calls), []
        for last, (_, cost) in enumerate(calls):
            first = last
            while first and cost + calls[first - 1][1] <= self.limit:
                first, cost = first - 1, cost + calls[first - 1][1]
            earliest.append(earliest[first - 1] + self.period if first else calls[last][0])
        return (max(earliest) - calls[0][0]) / (calls[-1][0] - calls[0][0])


def test_the_listing_import_needs_no_server(tmp_path):
    command = [sys.executable, str(EXAMPLES / "listing_import.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    for words in ("over the quota: 0", "on a listing: 0", "geocoder down", "66 of 66 geocoded, 0 dead-lettered"):
        assert words in done.stdout
    assert done.stderr == ""


def test_the_opening_example_runs_across_processes(example):
    workers = example("geocode", DRAMATIQ_GUARDS_LIMIT_GEOCODING="50/s")
    workers.start()
    assert workers.python(str(EXAMPLES / "geocode.py")).returncode == 0
    wait_until(lambda: workers.log.count("Geocoded listing") == 150)
    assert len({record["pid"] for record in workers.records("pickup")}) == 2
    assert "WARNING" not in workers.log


def test_shop_sync(example, serve):
    lock, full_until, refused = threading.Lock(), defaultdict(float), []
    calls, spans = defaultdict(list), defaultdict(list)

    def answer(path, body, now):
        shop = body["shop"]
        with lock:
            level = max(full_until[shop], now) + 1 / 10
            if level - now > 40 / 10 + 1e-6:
                refused.append(shop)
                return 429, {"Retry-After": "1"}, {}
            full_until[shop] = level
            calls[shop].append(now)
        time.sleep(0.01)
        spans[shop, body["product_id"]].append((now, time.monotonic()))
        return 200, {}, {}

    workers = example("shop_sync", SHOP_API=serve(answer), DRAMATIQ_GUARDS_LIMIT_SHOP="10/s")
    workers.start()
    workers.run("""
        for shop, count in [("large", 120), ("small", 10), ("tiny", 4)]:
            for number in range(count):
                sync_product.send(shop, number // 2)
    """)
    wait_until(lambda: sum(map(len, list(spans.values()))) == 134, 60)
    assert refused == []
    assert {most_at_once(each) for each in spans.values()} == {1}
    assert max(calls["small"] + calls["tiny"]) < calls["large"][80]
    assert (120 - 40) / 10 / (calls["large"][-1] - calls["large"][0]) >= 0.9


def test_llm_client(example, serve):
    lock, requests, tokens = threading.Lock(), Window(120, 6), Window(3600, 6)

    def answer(path, body, now):
        used = len(body["text"]) // 4 + 10 + len(body["text"]) % 20
        with lock:
            if not (requests.admits(now) and tokens.admits(now, used)):
                return 429, {"Retry-After": "1"}, {}
        return 200, {}, {"tokens": used}

    workers = example("llm_client", LLM_API=serve(answer), DRAMATIQ_GUARDS_LIMIT_LLM="120/6s; 3600/6s")
    workers.start()
    workers.run("for number in range(280): (summarise, translate)[number % 2].send('x' * (40 + number * 7 % 60))")
    wait_until(lambda: len(tokens.calls) == 280, 60)
    assert (requests.refused, tokens.refused, workers.records("dead")) == (0, 0, [])
    # The estimates are nearly twice the real cost, so without settle() half the quota would go unused.
    assert tokens.share_used() >= 0.9


def test_llm_client_follows_a_service_that_allows_less(example, serve):
    calls = []

    def answer(path, body, now):
        calls.append(now)
        return 200, {"x-ratelimit-remaining-tokens": 0, "x-ratelimit-reset-tokens": "2s"}, {"tokens": 9}

    workers = example("llm_client", LLM_API=serve(answer))
    workers.start()
    workers.run("""
        from dramatiq_guards import Control
        summarise.send("first")
        while not any(quota.used == 9 for row in Control(broker).status() for quota in row.quotas):
            time.sleep(0.01)
        summarise.send("second")
    """)
    wait_until(lambda: len(calls) == 2)
    assert calls[1] - calls[0] >= 2


def test_webhooks(example, serve):
    lock, windows, calls = threading.Lock(), defaultdict(lambda: Window(50, 5)), defaultdict(list)

    events = defaultdict(list)

    def answer(path, body, now):
        with lock:
            calls[path].append(now)
            events[path].append(body)
            if path == "/busy" and len(calls[path]) == 1:
                return 429, {"Retry-After": "3"}, {}
            status = {"/dead": 503, "/gone": 410}.get(path) or (200 if windows[path].admits(now) else 429)
        return status, {}, {}

    url = serve(answer)
    workers = example("webhooks", DRAMATIQ_GUARDS_LIMIT_ENDPOINT="50/5s")
    workers.start()
    workers.run(f"""
        from dramatiq_guards import Control
        deliver.send("busy", "{url}/busy", 0)
        while not Control(broker).count():
            time.sleep(0.01)
        for name, count in [("busy", 4), ("dead", 100), ("gone", 5), ("good", 150)]:
            for number in range(count):
                deliver.send(name, f"{url}/{{name}}", number)
    """)
    wait_until(lambda: len(windows["/good"].calls) == 150 and len(windows["/busy"].calls) == 5, 60)
    assert [window.refused for window in windows.values()] == [0, 0]
    assert calls["/busy"][1] - calls["/busy"][0] >= 3
    assert events["/good"] == list(range(150))
    # The first keeps the front, and opens the circuit by itself.
    assert events["/dead"] in ([0], [0, 0], [0, 0, 0])
    assert (len(calls["/gone"]), workers.records("dead")) == (5, [])
    assert windows["/good"].share_used() >= 0.9


def test_mailer(example, serve):
    lock, window, sent = threading.Lock(), Window(100, 2), []

    def answer(path, body, now):
        with lock:
            if not window.admits(now, len(body["to"])):
                return 429, {"Retry-After": "1"}, {}
            sent.append(body)
        return 200, {}, {}

    workers = example("mailer", MAIL_API=serve(answer), DRAMATIQ_GUARDS_LIMIT_MAIL="100/2s")
    workers.start(1)
    workers.run("""
        from dramatiq_guards import Control
        from werkzeug.test import Client

        control = Control(broker)
        control.pause("mail")
        for tenant, plan, size in [("first", "free", 5), ("second", "free", 2), ("third", "pro", 4)]:
            for _ in range(60):
                send_campaign.send(tenant, plan, ["reader@example.com"] * size, "News")
        send_password_reset.send("first", ["ada@example.com"])
        while control.count() < 181:
            time.sleep(0.01)
        control.resume("mail")
        while control.count() > 160:
            time.sleep(0.01)
        form = {"tenant": "first", "to": "ada@example.com", "subject": "Preview"}
        assert Client(preview).post("/preview", data=form).status_code == 200
    """)
    wait_until(lambda: sum(cost for _, cost in window.calls) >= 290)
    assert window.refused == 0
    subjects = [mail["subject"] for mail in sent]
    # Eight threads send side by side.
    assert subjects.index("Reset your password") < 8 and "Preview" in subjects
    recipients = Counter(mail["tenant"] for mail in sent if mail["subject"] == "News" for _ in mail["to"])
    shares = {tenant: count / recipients.total() for tenant, count in recipients.items()}
    assert shares == pytest.approx({"first": 0.25, "second": 0.25, "third": 0.5}, abs=0.05)
