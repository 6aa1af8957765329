"""Import listings through a geocoder that has a quota and an outage. It needs no server.

python examples/listing_import.py
"""

import logging
import sys
import threading
import time
from collections import Counter

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Retries

from dramatiq_guards import install

LISTINGS, QUOTA = 60, 20

events = []
broker = StubBroker(middleware=[Retries()])
install(broker, limiters={"geocoding": f"{QUOTA}/s"}, waiting="store", on_event=events.append)
dramatiq.set_broker(broker)


@dramatiq.actor(
    rate_limit="geocoding",
    overlap_key="{listing_id}",
    exception_threshold=3,
    exception_decay="1s",
    exception_backoff="200ms",
    exception_key="geocoder",
    max_retries=8,
)
def geocode(listing_id):
    geocoder.look_up(listing_id)


class FakeGeocoder:
    """Counts what a real service would object to. It goes down for 2.5 s after 30 look-ups."""

    def __init__(self):
        self.lock, self.calls, self.busy = threading.Lock(), [], set()
        self.done = self.over_quota = self.collisions = self.calls_while_down = 0
        self.down_until = None

    def is_down(self):
        return self.down_until is not None and time.monotonic() < self.down_until

    def look_up(self, listing_id):
        with self.lock:
            now = time.monotonic()
            self.calls.append(now)
            self.over_quota += sum(now - call < 1 for call in self.calls) > QUOTA
            if self.down_until is None and self.done >= 30:
                self.down_until = now + 2.5
            if self.is_down():
                self.calls_while_down += 1
                raise ConnectionError("the geocoder is down")
            self.collisions += listing_id in self.busy
            self.busy.add(listing_id)
        time.sleep(0.05)
        with self.lock:
            self.busy.discard(listing_id)
            self.done += 1


geocoder = FakeGeocoder()


def show_progress(total):
    shown = None
    while (done := geocoder.done) + len(broker.dead_letters) < total:
        line = f"[{'#' * (30 * done // total):30}] {done}/{total} {'geocoder down' if geocoder.is_down() else '':13}"
        if sys.stdout.isatty():
            print(line, end="\r", flush=True)
        elif (step := (done // 15, geocoder.is_down())) != shown:
            print(line.rstrip(), flush=True)
            shown = step
        time.sleep(0.1)
    print(f"[{'#' * 30}] {geocoder.done}/{total} {'':13}\n")


def main():
    # The summary tells the story. A real worker would log each exception.
    logging.getLogger("dramatiq_guards").setLevel(logging.CRITICAL)
    # Every tenth listing was saved twice.
    listing_ids = sorted([*range(LISTINGS), *range(0, LISTINGS, 10)])
    print(f"Geocoding {len(listing_ids)} listings, with a quota of {QUOTA} a second.")
    for listing_id in listing_ids:
        geocode.send(listing_id)
    worker = dramatiq.Worker(broker, worker_threads=4, worker_timeout=50)
    worker.start()
    show_progress(len(listing_ids))
    worker.stop()

    seen = Counter(event.kind for event in events)
    print(f"RateLimited          held back {seen['limit_exceeded']}; calls over the quota: {geocoder.over_quota}")
    print(f"WithoutOverlapping   held back {seen['overlap']}; collisions on a listing: {geocoder.collisions}")
    print(
        f"ThrottlesExceptions  opened {seen['circuit_opened']} times; calls in the outage: {geocoder.calls_while_down}"
    )
    print(f"\n{geocoder.done} of {len(listing_ids)} geocoded, {len(broker.dead_letters)} dead-lettered.")


if __name__ == "__main__":
    main()
