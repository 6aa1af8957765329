"""The middleware that does the guards' work. The first guard to meet a broker adds it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from dramatiq import Actor, Broker, Message, MessageProxy, Middleware, Worker

from .._config import Settings
from .._config.errors import ConfigurationError
from .._config.events import logger
from .._config.keys import KeyPattern
from .._config.message_options import encode_for_sending
from .._dramatiq import check_shape, filter_worker_log, wrap_function
from .._dramatiq.brokers import restore_if_resent
from .._dramatiq.libraries import lengthen_default_lives
from .._guards import RATE, ActorGuard
from .._guards.rate import RateClaims, RateGuard
from .._lines.placement import check_store
from .consumer import wrap_consumers
from .delivery import Delivery, call_guarded, current, free_locks_left, is_worth_logging
from .hooks import wrap_hooks
from .mistakes import likely_mistakes
from .plan import Plan, Planner
from .runtime import Runtime


class Gate(Middleware):
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        #: The guard middleware that this gate was configured from. A guard that is not here was added later.
        self.added_by: Sequence[Middleware] = ()
        self.planner = Planner()
        self.plan_for = self.planner.plan_for
        #: The named limiters that a ``Limiter`` uses.
        self.callers_limiters: set[str] = set()
        self._neighbours: list[Middleware] = []
        self._has_worker = False

    def configure(self, installed: Sequence[type[ActorGuard]], settings: Settings) -> None:
        self.settings = settings
        self.planner.start_over(installed, settings)

    def override(self, **values: Any) -> None:
        """For tests: settings that beat all others. With none, the real ones apply again."""
        self.settings.overrides = values
        self.planner.start_over(self.planner.installed, self.settings)

    def forget_runtime(self) -> None:
        """For tests: the next worker gets a new connection to the store, or a new in-process store."""
        vars(self).pop("runtime", None)

    @cached_property
    def runtime(self) -> Runtime:
        # Callers' threads may race to this, and must all get the same in-process store.
        return cast(Runtime, vars(self).setdefault("runtime", Runtime(self.broker, self.settings, self.planner)))

    def plans(self) -> list[Plan]:
        return [self.plan_for(actor) for actor in list(self.broker.actors.values())]

    def warnings(self) -> list[str]:
        self.meet_neighbours()
        return likely_mistakes(self.broker, self.settings, self.plans(), self.callers_limiters)

    def key_patterns(self, kinds: Sequence[str]) -> set[tuple[str, KeyPattern]]:
        guards = [guard for plan in self.plans() for kind, guard in plan.guards.items() if kind in kinds]
        patterns = {(guard.kind.name, pattern) for guard in guards for pattern in guard.key_patterns}
        if RATE.name in kinds and RateGuard in self.planner.installed:
            # Callers may use a limiter that no actor names.
            for name in {*self.settings.limiters, *self.settings.limit_variables}:
                patterns |= {(RATE.name, each) for each in RateClaims.for_callers(name, self.settings).key_patterns}
        return patterns

    def meet_neighbours(self) -> None:
        """Dramatiq has no hook for a middleware that is added, and that can happen at any time."""
        if self._neighbours != self.broker.middleware:
            lengthen_default_lives(self.broker)
            if self._has_worker:
                wrap_hooks(self.broker)
            self._neighbours = list(self.broker.middleware)

    def before_declare_actor(self, broker: Broker, actor: Actor[..., Any]) -> None:
        with _stopping_the_program():
            self.meet_neighbours()
            if self.plan_for(actor).guarded:
                check_store(broker, self.settings)

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        with _stopping_the_program():
            check_shape(worker)
            for warning in self.warnings():
                logger.warning("%s", warning)
            filter_worker_log(is_worth_logging)
            self._has_worker, self._neighbours = True, []
            self.meet_neighbours()
            if not self.runtime.work_queues:
                self._unwrap_consumers = wrap_consumers(self.runtime)
            self.runtime.add_worker(worker, free_locks_left)

    def before_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        self.runtime.wind_down(worker)

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if self.runtime.remove_worker(worker):
            self._unwrap_consumers()

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        # sending.py has done the rest. Other middleware may have changed the options since.
        if not restore_if_resent(message.options):
            encode_for_sending(message.options)

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        actor = broker.get_actor(message.actor_name)
        self.meet_neighbours()
        wrap_function(actor, call_guarded)
        current.set(Delivery(message, actor, self.runtime))

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        # Every other middleware has ended its work on the message, and no time limit or shutdown interrupts this hook.
        delivery = current.get()
        if delivery and delivery.message is message:
            delivery.close()
        current.set(None)

    before_nack = before_ack


def find_gate(broker: Broker) -> Gate | None:
    for middleware in reversed(broker.middleware):
        if type(middleware) is Gate:
            return middleware
    return None


@contextmanager
def _stopping_the_program() -> Iterator[None]:
    """Dramatiq would log any other error and carry on without the guards."""
    try:
        yield
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(f"The guards could not be set up: {error!r}") from error
