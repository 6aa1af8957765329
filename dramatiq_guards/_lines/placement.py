"""Which store a broker's guards use, and where its messages wait."""

from typing import Any

from dramatiq import Actor, Broker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker

from .._config import Settings
from .._config.errors import ConfigurationError
from .._dramatiq.brokers import rabbitmq_address, why_no_copies
from .._store import Store
from .._store.clients import address_of, check_client, client_for
from .claims import Route

#: How much later than their start the first requests on an idle key may reach the service.
WARM_UP = 250


def check_store(broker: Broker, settings: Settings) -> None:
    name = type(broker).__name__
    if not (settings["url"] or settings["client"]):
        if isinstance(broker, RedisBroker):
            check_client(broker.client, "The broker's client, which the guards would use too,")
        elif not isinstance(broker, StubBroker):
            raise ConfigurationError(
                f"The guards need a Redis for their state, and a {name} has none. "
                "Set DRAMATIQ_GUARDS_REDIS_URL, or give a guard url='redis://...'."
            )
    if settings["waiting"] != "store" and (reason := why_no_copies(broker)):
        raise ConfigurationError(
            f"This {name} cannot keep safety copies of waiting messages: {reason}. Set DRAMATIQ_GUARDS_WAITING=store, "
            "or give a guard waiting='store', and use a Redis that is as durable as your queue."
        )


class Placement:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        check_store(broker, settings)
        own: Any = broker.client if isinstance(broker, RedisBroker) else None
        url = None if settings["client"] else settings["url"] or (None if own else "memory://")
        client = settings["client"] or (client_for(url) if url else own)
        in_process = bool(url and url.startswith("memory://"))
        self.address = "in-process" if in_process else address_of(client)
        self.shares_redis = own is not None and address_of(own) == self.address
        # The store may have the only copy by default only if it is as durable as the queue.
        self.waiting: str = settings["waiting"] or ("store" if self.shares_redis else "broker")
        namespace = str(getattr(broker, "namespace", "dramatiq")).replace("{", "(").replace("}", ")")
        self.prefix: str = settings["prefix"] or f"{namespace}-guards"
        #: Tells this broker's waiters from those of other brokers that share the store.
        self.broker_name: str = settings["broker_name"] or self._name_of(broker, own)
        self.store = Store(client, prefix=self.prefix, lease=settings["lease"], warm_up=0 if in_process else WARM_UP)
        if self.shares_redis:
            self.store.connections.share_with(own)
        elif self.waiting == "store" and not in_process:
            self.store.connections.has_only_copies = True

    def _name_of(self, broker: Any, own: Any) -> str:
        if own is None:
            address = rabbitmq_address(broker)
            return f"RabbitMQ at {address}" if address else type(broker).__name__
        # The store's own Redis is the same one under any host name.
        return f"Redis namespace {broker.namespace}" + ("" if self.shares_redis else f" at {address_of(own)}")

    def route(self, queue_name: str, actor: Actor[..., Any]) -> Route:
        return Route(self.broker_name, queue_name, actor.actor_name, int(actor.priority))
