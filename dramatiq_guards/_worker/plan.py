"""What the guards ask of one actor, worked out once."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

from dramatiq import Actor, MessageProxy

from .._config.errors import ConfigurationError
from .._config.keys import KeyPattern
from .._config.options import Options
from .._config.parameters import Parameters
from .._config.policies import DROP
from .._config.schema import ATTEMPT_OPTIONS, MESSAGE_OPTIONS, ORDER_OPTIONS, deadline
from .._config.settings import Environment, Settings
from .._dramatiq.neighbours import time_limit_of
from .._dramatiq.note import has_run, note_of
from .._guards.circuit.demand import CircuitDemand
from .._guards.demand import Demand
from .._guards.unique.demand import UniqueDemand
from .order import standing_reader


class AnyGuard(Protocol):
    option: str
    keywords: dict[str, Any]
    environment: Environment

    def demand(self, options: Options) -> Demand: ...

    def own_key_patterns(self, settings: Settings) -> set[tuple[str, KeyPattern]]: ...


class Plan:
    def __init__(
        self,
        actor: Actor[..., Any],
        guards: Sequence[AnyGuard],
        settings: Settings,
        parameters: Parameters | None = None,
        message_options: Mapping[str, Any] = {},
    ) -> None:
        self.actor, self._guards = actor, guards
        parameters = parameters or Parameters(actor.actor_name, actor.fn)
        self.options = options = Options(actor, parameters, settings, message_options)
        for name in options.given.keys() - actor.broker.actor_options:
            raise ConfigurationError(f"{options.where(name)} needs its guard. Add it with install(broker).")
        demands = [guard.demand(options) for guard in guards if options.is_on(guard.option)]
        if not (demands or any(guard.option in actor.options for guard in guards)):
            for name in ORDER_OPTIONS & options.given.keys() & actor.options.keys():
                raise ConfigurationError(
                    f"{options.where(name)} orders a line, but the actor has no guard to wait for. "
                    f"Add one, such as rate_limit, or remove {name}."
                )
        is_ordered = demands and any(options[name] is not None for name in ORDER_OPTIONS)
        #: Reads a message's terms in a line, if any option sets them.
        self.standing = standing_reader(options) if is_ordered and settings["enabled"] else None
        self._retry_until = options.reader("retry_until", lambda value: None if value is None else deadline(value))
        self.enabled: bool = settings["enabled"]
        self.demands = {demand.kind.name: demand for demand in demands if self.enabled}
        self.unique = next((each for each in self.demands.values() if isinstance(each, UniqueDemand)), None)
        self.circuit = next((each for each in self.demands.values() if isinstance(each, CircuitDemand)), None)
        self._drops_at_quota = options["rate_limit_release"] is DROP
        self.guarded = self.enabled and bool(demands or ATTEMPT_OPTIONS & options.given.keys())
        self.time_limit = time_limit_of(actor)
        #: Whether its last message had to wait, in which case the next probably will.
        self.is_crowded = False
        self.has_deadline = self.guarded and options.is_on("retry_until")

    def for_message(self, message_options: Mapping[str, Any]) -> "Plan":
        plan = self if MESSAGE_OPTIONS.isdisjoint(message_options) else self._with(message_options)
        if plan._drops_at_quota and has_run(message_options):
            # Its own run may have spent the quota, and a failure must not vanish with no dead letter.
            return self._with({**message_options, "rate_limit_release": "wait"})
        return plan

    def _with(self, message_options: Mapping[str, Any]) -> "Plan":
        if not self.enabled:
            return self
        return Plan(self.actor, self._guards, self.options.settings, self.options.parameters, message_options)

    def deadline(self, message: MessageProxy) -> int | None:
        until = self._retry_until(message) if self.has_deadline else None
        if isinstance(until, datetime):
            return int(until.timestamp() * 1000)
        return until and note_of(message.options).get("first_due", message.message_timestamp) + until
