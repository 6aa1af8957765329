"""``observe()`` against a service on loopback that enforces its limit, alone and beside another client."""

import asyncio
import itertools
import json
import multiprocessing
import random
import socket
import socketserver
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO, Retries
from support import wait_until
from support.servers import RedisServer
from support.service import ServiceQuota

from dramatiq_guards import Control, Limit, Limiter, LimitExceeded, RetryAfter, install, observe, settle

PERIOD, PERIODS, CALLS_A_PERIOD, IN_FLIGHT, LATENCY = 6, 4, 100, 16, 0.3
#: A call takes 40 to 100 tokens.
USUAL_TOKENS, ESTIMATE = 70, 100
REQUEST = b"GET / HTTP/1.0\r\n\r\n"
#: The cases mostly sleep, so several run at once.
AT_ONCE = 4


@contextmanager
def serving(quota):
    """Gives the address, and an event for the end of the run. The quota's clock starts with the first call."""
    lock, chance, began, has_ended = threading.Lock(), random.Random(1), [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            cost = chance.randint(40, ESTIMATE) if quota.unit == "tokens" else 1
            with lock:
                if not began:
                    began.append(time.monotonic())
                    threading.Timer(PERIOD * PERIODS, has_ended.set).start()
                now = time.monotonic() - began[0]
                is_admitted, headers = quota.call(now, cost) if now < PERIOD * PERIODS else (True, {})
            time.sleep(LATENCY * chance.uniform(0.5, 1.5))
            self.send_response(200 if is_admitted else 429)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(cost).encode())

        def log_message(self, *arguments):
            pass

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size, daemon_threads = 128, True

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address, has_ended
        server.shutdown()


def parsed(response):
    """Whether the call was refused, its headers and its tokens."""
    head, _, body = response.decode().partition("\r\n\r\n")
    status, *lines = head.splitlines()
    return " 429 " in status, [line.split(": ", 1) for line in lines], int(body)


def call(address):
    with socket.create_connection(address) as connection:
        connection.sendall(REQUEST)
        return parsed(connection.makefile("rb").read())


async def call_async(address):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(REQUEST)
    response = await reader.read()
    writer.close()
    return parsed(response)


def run_actors(broker, address, has_ended, hear, is_async):
    def job():
        hear(*call(address), observe, settle)

    async def job_async():
        hear(*await call_async(address), observe, settle)

    actor = dramatiq.actor(job_async if is_async else job, broker=broker, rate_limit="api")
    control, backlog = Control(broker), CALLS_A_PERIOD * (PERIODS + 2)
    # The run begins once the backlog is in line.
    control.pause("api")
    for _ in range(backlog):
        actor.send()
    worker = dramatiq.Worker(broker, worker_threads=IN_FLIGHT, worker_timeout=100)
    worker.start()
    wait_until(lambda: control.count() == backlog, timeout=120, interval=0.2)
    control.resume("api")
    has_ended.wait()
    worker.stop()


def run_callers(broker, address, has_ended, hear):
    limiter = Limiter("api", broker=broker)

    def keep_calling():
        while not has_ended.is_set():
            with suppress(LimitExceeded):
                grant = limiter.acquire()
                try:
                    hear(*call(address), grant.observe, grant.settle)
                except RetryAfter as retry:
                    limiter.pause(f"{retry.delay}ms")

    threads = [threading.Thread(target=keep_calling) for _ in range(IN_FLIGHT)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def measure(url, number, is_steady, unit, interface, others, observes):
    """Returns the share of our calls that were refused, and the shares of the quota used by all and by the other."""
    cost = USUAL_TOKENS if unit == "tokens" else 1
    count = CALLS_A_PERIOD * cost
    quota = ServiceQuota(count, PERIOD, unit, is_steady=is_steady, others=others, cost=cost, seed=number)
    limit = Limit(f"{count} {unit}/{PERIOD}s", cost=ESTIMATE if cost > 1 else None, burst=count if is_steady else None)
    broker = RedisBroker(url=url, namespace=f"case{number}", middleware=[AsyncIO(), Retries()])
    install(broker, limiters={"api": limit}, prefix=f"case{number}")

    def hear(is_refused, headers, tokens, observe, settle):
        if observes:
            observe(headers)
        if unit == "tokens":
            settle(tokens=0 if is_refused else tokens)
        if is_refused:
            raise RetryAfter.from_headers(headers)

    with serving(quota) as (address, has_ended):
        if interface == "Limiter":
            run_callers(broker, address, has_ended, hear)
        else:
            run_actors(broker, address, has_ended, hear, is_async=interface == "Async actor")
    quota.advance(PERIOD * PERIODS - 1e-6)
    return quota.refused / quota.calls, quota.share_used(), quota.used_by_others / count / PERIODS


def report(show):
    cases = list(itertools.product((False, True), ("requests", "tokens"), ("Actor", "Async actor", "Limiter")))
    numbers, rows = itertools.count(), []
    with RedisServer() as server, ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        ways = ((0.4, False), (0.4, True), (0, False), (0, True))
        runs = [[pool.submit(measure, server.url, next(numbers), *case, *way) for way in ways] for case in cases]
        for (is_steady, unit, interface), each in zip(cases, runs, strict=True):
            blind, shared, alone_blind, alone = (run.result() for run in each)
            figures = (blind[0], *shared, alone_blind[1], alone[1])
            rows.append(["Steady" if is_steady else "Window", unit, interface, *(f"{each:.1%}" for each in figures)])
    columns = ["Refill", "Unit", "From", "429s, no observe", "429s", "Used by both", "By the other"]
    show("Observed limits", [*columns, "Used alone, no observe", "Used alone"], rows)
