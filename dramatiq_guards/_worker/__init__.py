"""The middleware classes that users add. Each names the classes that read its options from an actor.

The rest of this folder is a message's way through a worker. docs/architecture.md walks through it.
"""

from typing import Any

from dramatiq import Actor, Broker, Message, Middleware, Worker
from typing_extensions import Unpack

from .._config import LIMIT_PREFIX, VARIABLES, Environment, Settings, read_keywords, values
from .._config.errors import ConfigurationError
from .._config.events import logger
from .._config.schema import ATTEMPT_OPTIONS, ORDER_OPTIONS, GuardSettings, details_of
from .._dramatiq.libraries import lengthen_default_lives
from .._guards import ActorGuard
from .._guards.circuit import CircuitGuard
from .._guards.lock import LockGuard
from .._guards.rate import RateGuard
from .._guards.unique import UniqueGuard
from .._store.clients import check_client, check_url
from .gate import Gate, find_gate
from .sending import prepare, wrap_enqueue

# Every guard reads the environment, but one warning a variable is enough.
_warned_by: dict[str, type] = {}


class Guard(Middleware):
    for_actor: list[type[ActorGuard]]
    #: The actor option that turns this guard on.
    option: str

    def __init__(self, **settings: Unpack[GuardSettings]) -> None:
        self.keywords = read_keywords(settings, type(self).__name__)
        self.environment = Environment()
        if "client" in self.keywords:
            check_client(self.keywords["client"], "The keyword client")
        if "url" in self.keywords:
            check_url(self.keywords["url"], "The keyword url")
        if "url" in self.environment.settings:
            check_url(*self.environment.settings["url"])
        for variable in self.environment.unknown:
            if _warned_by.setdefault(variable, type(self)) is type(self):
                nearest = values.suggestion(variable.upper(), [*VARIABLES, LIMIT_PREFIX + "<NAME>"])
                logger.warning("The variable %r is unknown and has no effect.%s", variable, nearest)

    @property
    def actor_options(self) -> set[str]:
        own = (name for guard in self.for_actor for name in (guard.option, *details_of(guard.option)))
        return {*own, *ATTEMPT_OPTIONS, *ORDER_OPTIONS}

    # A middleware first meets its broker in one of these hooks. The gate goes to the end of the
    # list that the broker is walking, so it gets the same hook next.

    def before_declare_actor(self, broker: Broker, actor: Actor[..., Any]) -> None:
        self.attach(broker)

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        if wrap_enqueue(broker, _gate_for_sending):
            # This first send is past that point already.
            prepare(self.attach(broker), message, int(delay or 0))
        self.attach(broker)

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        self.attach(broker)

    def attach(self, broker: Broker) -> Gate:
        gate = find_gate(broker)
        if gate is None or self not in gate.added_by:
            gate, guards = gate or Gate(broker), guards_of(broker)
            installed = [each for guard in guards for each in guard.for_actor]
            if len(set(installed)) < len(installed):
                raise ConfigurationError("The broker has the same guard twice. Add each once, or only call install().")
            gate.configure(installed, Settings([guard.keywords for guard in guards], guards[-1].environment))
            gate.added_by = guards
            if gate not in broker.middleware:
                broker.add_middleware(gate)
                wrap_enqueue(broker, _gate_for_sending)
        return gate


class RateLimited(Guard):
    """Keeps the starts of actors with a ``rate_limit`` within their quota.

    Parameters:
      limiters: Limits by name, each shared by all the actors that name it.
    """

    for_actor, option = [RateGuard], RateGuard.option


class WithoutOverlapping(Guard):
    """Keeps messages with the same ``overlap_key`` from running at the same time."""

    for_actor, option = [LockGuard], LockGuard.option


class ThrottlesExceptions(Guard):
    """Holds messages back once ``exception_threshold`` exceptions show that a service is down."""

    for_actor, option = [CircuitGuard], CircuitGuard.option


class Unique(Guard):
    """Collapses the sends of one ``unique_key`` into one run, with the newest arguments."""

    for_actor, option = [UniqueGuard], UniqueGuard.option


class AllGuards(RateLimited, WithoutOverlapping, ThrottlesExceptions, Unique):
    """One middleware in place of four, because Dramatiq calls four hooks of each for every message."""

    for_actor = [RateGuard, LockGuard, CircuitGuard, UniqueGuard]


def install(broker: Broker, **settings: Unpack[GuardSettings]) -> None:
    """Add all four guards to a broker. It takes the keywords that they take."""
    read_keywords(settings, "install()")
    broker.add_middleware(AllGuards(**settings))
    # A process may send or abort messages without declaring any actor.
    wrap_enqueue(broker, _gate_for_sending)
    lengthen_default_lives(broker)


def guards_of(broker: Broker) -> list[Guard]:
    return [each for each in broker.middleware if isinstance(each, Guard)]


def _gate_for_sending(broker: Broker) -> Gate | None:
    return find_gate(broker) or (gate_of(broker) if guards_of(broker) else None)


def gate_of(broker: Broker) -> Gate:
    gates = [guard.attach(broker) for guard in guards_of(broker)]
    if not gates:
        raise ConfigurationError("This broker has no guards. Add them with dramatiq_guards.install(broker).")
    return gates[0]
