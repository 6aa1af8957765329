"""Sync products with shops that each allow a leaky bucket of 40 calls, draining at 2 a second.

SHOP_API=http://... dramatiq shop_sync        # needs httpx
"""

import os

import dramatiq
import httpx
from dramatiq.brokers.redis import RedisBroker

from dramatiq_guards import Limit, RetryAfter, install

broker = RedisBroker(url=os.environ.get("REDIS_URL"))
install(broker, limiters={"shop": Limit("2/s", by="{shop}", burst=40)})
dramatiq.set_broker(broker)

api = httpx.Client(base_url=os.environ["SHOP_API"])


@dramatiq.actor(rate_limit="shop", overlap_key="{shop}:{product_id}", max_retries=3)
def sync_product(shop, product_id):
    response = api.post("/sync", json={"shop": shop, "product_id": product_id})
    if response.status_code == 429:
        raise RetryAfter.from_headers(response.headers)
    response.raise_for_status()
