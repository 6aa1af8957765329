"""The middleware that does the guards' work. The first guard to meet a broker adds it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from dramatiq import Actor, Broker, Message, MessageProxy, Middleware, Worker

from .._config.errors import ConfigurationError
from .._config.events import logger
from .._config.keys import KeyPattern
from .._config.message_options import encode_for_sending, prepare_for_sending
from .._config.schema import NOTE
from .._config.settings import Settings
from .._dramatiq.actors import hide_releases_from_failure_handlers, is_composing, wrap_function
from .._dramatiq.adapters import adapt_neighbours
from .._dramatiq.consumers import LineMessage
from .._dramatiq.note import Note
from .._dramatiq.sending import restore_if_resent
from .._dramatiq.worker import check_shape, filter_worker_log, is_consumer_thread
from .._guards.demand import Sending
from .._lines.placement import check_store
from .._store.runner import FORMAT
from .delivery import Delivery, call_guarded, current, is_worth_logging, was_sent_away, will_come_back
from .mistakes import likely_mistakes
from .plan import AnyGuard, Plan
from .runtime import Runtime


class Gate(Middleware):
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.guards: Sequence[AnyGuard] = ()
        #: The named limiters that a ``Limiter`` uses.
        self.callers_limiters: set[str] = set()

    def configure(self, guards: Sequence[AnyGuard]) -> None:
        if len({guard.option for guard in guards}) < len(guards):
            raise ConfigurationError("The broker has the same guard twice. Add each once, or only call install().")
        self.settings = Settings([guard.keywords for guard in guards], guards[-1].environment)
        self.guards = guards
        self._plans: dict[str, Plan] = {}

    def override(self, **values: Any) -> None:
        """For tests: settings that beat all others. With none, the real ones apply again."""
        self.settings.overrides = values
        self._plans = {}

    def forget_runtime(self) -> None:
        """For tests: the next worker gets a new connection to the store, or a new in-process store."""
        vars(self).pop("runtime", None)

    @cached_property
    def runtime(self) -> Runtime:
        # Callers' threads may race to this, and must all get the same in-process store.
        return cast(Runtime, vars(self).setdefault("runtime", Runtime(self.broker, self.settings, self.plan_for)))

    def plan_for(self, actor: Actor[..., Any]) -> Plan:
        plan = self._plans.get(actor.actor_name)
        if plan is None or plan.actor is not actor:
            plan = self._plans[actor.actor_name] = Plan(actor, self.guards, self.settings)
        return plan

    def plans(self) -> list[Plan]:
        return [self.plan_for(actor) for actor in list(self.broker.actors.values())]

    def warnings(self) -> list[str]:
        return likely_mistakes(self.broker, self.settings, self.plans(), self.callers_limiters)

    def key_patterns(self, kinds: Sequence[str]) -> set[tuple[str, KeyPattern]]:
        demands = [demand for plan in self.plans() for kind, demand in plan.demands.items() if kind in kinds]
        own = {each for guard in self.guards for each in guard.own_key_patterns(self.settings) if each[0] in kinds}
        return own | {(demand.kind.name, pattern) for demand in demands for pattern in demand.key_patterns}

    def before_declare_actor(self, broker: Broker, actor: Actor[..., Any]) -> None:
        with _stopping_the_program():
            if self.plan_for(actor).guarded:
                check_store(broker, self.settings)

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        with _stopping_the_program():
            check_shape(worker)
            for warning in self.warnings():
                logger.warning("%s", warning)
            filter_worker_log(is_worth_logging)
            hide_releases_from_failure_handlers(broker, was_sent_away)
            adapt_neighbours(broker, will_come_back)
            self.runtime.add_worker(worker)

    def before_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        self.runtime.wind_down(worker)

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        self.runtime.remove_worker(worker)

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        options, delivery = message.options, current.get()
        if delivery and isinstance(delivery.message, LineMessage):
            delivery.message.note_send()
        if restore_if_resent(options):
            return
        # A message that a worker passes on would be lost if it were refused.
        if (delivery and not delivery.actor_is_running) or is_consumer_thread():
            encode_for_sending(options)
        else:
            prepare_for_sending(options, broker.actor_options)
        if delivery and delivery.is_retried_as(message):
            options["attempts"], delivery.retry_delay = options["attempts"] + 1, delay
        elif NOTE not in options and "retries" not in options:
            self._note_when_first_due(message, delay)
        actor = broker.actors.get(message.actor_name)
        if actor and (trackers := self.plan_for(actor).trackers) and not _is_passed_on(message, delivery):
            token = delivery.job.token if delivery and delivery.job else None
            sending = Sending(self.runtime.store, int(delay or 0), is_composing(), token)
            for demand in trackers.values():
                demand.before_send(message, sending)

    def _note_when_first_due(self, message: Message[Any], delay: int | None) -> None:
        """A ``retry_until`` counts from then. A delay, or a pipeline's earlier steps, must not use it up."""
        plan = self._plans.get(message.actor_name)
        if "retry_until" in message.options or (plan and plan.has_deadline):
            due = int(time.time() * 1000) + (delay or 0)
            if due > message.message_timestamp + 1000:
                message.options[NOTE] = Note(v=FORMAT, first_due=due)

    def after_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        delivery = current.get()
        if delivery and delivery.is_retried_as(message):
            delivery.retrying, delivery.was_retried = False, True

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        actor = broker.get_actor(message.actor_name)
        wrap_function(actor, call_guarded)
        current.set(Delivery(message, actor, self))

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        # No time limit or shutdown interrupts this hook.
        delivery = current.get()
        if delivery and delivery.message is message:
            delivery.close()
        current.set(None)

    before_nack = before_ack


def _is_passed_on(message: Message[Any], delivery: Delivery | None) -> bool:
    """Whether it is a retry or a delayed message that is due, as opposed to a new send."""
    if delivery and not delivery.actor_is_running:
        return bool(message.message_id == delivery.message.message_id)
    return is_consumer_thread()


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
