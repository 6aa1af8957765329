"""Deliver webhooks, in the order sent, with a quota and a circuit for each endpoint.

dramatiq webhooks        # needs httpx
"""

import os

import dramatiq
import httpx
from dramatiq.brokers.redis import RedisBroker

from dramatiq_guards import Limit, RetryAfter, install

broker = RedisBroker(url=os.environ.get("REDIS_URL"))
install(broker, limiters={"endpoint": Limit("600/min", by="{endpoint_id}")})
dramatiq.set_broker(broker)

client = httpx.Client(timeout=5)


def is_gone(exception):
    return isinstance(exception, httpx.HTTPStatusError) and exception.response.status_code == 410


# Keys appear in logs, so they use the endpoint's id: its URL may hold a secret.
@dramatiq.actor(
    rate_limit="endpoint",
    overlap_key="{endpoint_id}",
    overlap_ordered=True,
    exception_threshold=3,
    exception_key="endpoint:{endpoint_id}",
    exception_when=httpx.HTTPError,
    exception_delete_when=is_gone,
    retry_until="3 days",
)
def deliver(endpoint_id, url, event):
    response = client.post(url, json=event)
    if response.status_code == 429:
        raise RetryAfter.from_headers(response.headers)
    response.raise_for_status()
