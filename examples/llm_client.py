"""Two async actors share a model's requests and tokens a minute, and leave room for the key's other clients.

LLM_API=http://... dramatiq llm_client        # needs httpx
"""

import os

import dramatiq
import httpx
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO

from dramatiq_guards import Limit, RetryAfter, install, observe, settle

LONGEST_ANSWER = 40


def estimate(text):
    """Err high: settle() gives back what was not used."""
    return len(text) // 3 + LONGEST_ANSWER


broker = RedisBroker(url=os.environ.get("REDIS_URL"))
broker.add_middleware(AsyncIO())
install(broker, limiters={"llm": ["500/min", Limit("30k tokens/min", cost=estimate)]})
dramatiq.set_broker(broker)

api = httpx.AsyncClient(base_url=os.environ["LLM_API"])


async def complete(task, text):
    response = await api.post("/complete", json={"task": task, "text": text, "max_tokens": LONGEST_ANSWER})
    observe(response.headers)
    if response.status_code == 429:
        raise RetryAfter.from_headers(response.headers, refund=True)
    settle(tokens=response.raise_for_status().json()["tokens"])


@dramatiq.actor(rate_limit="llm", max_retries=3)
async def summarise(text):
    await complete("summarise", text)


@dramatiq.actor(rate_limit="llm", max_retries=3)
async def translate(text, language="fr"):
    await complete(f"translate to {language}", text)
