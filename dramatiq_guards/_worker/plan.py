"""What the guards ask of one actor, worked out once."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from dramatiq import Actor, MessageProxy

from .._config import Options, Settings
from .._config.errors import ConfigurationError
from .._config.keys import printable
from .._config.parameters import Parameters
from .._config.policies import DROP
from .._config.schema import ATTEMPT_OPTIONS, MESSAGE_OPTIONS, ORDER_OPTIONS, deadline
from .._config.values import PRIORITY_BOUND, priority, weight
from .._dramatiq.history import has_run, history_of
from .._dramatiq.libraries import time_limit_of
from .._guards import ActorGuard
from .._guards.circuit import CircuitGuard
from .._guards.rate.claim import RateClaim
from .._guards.unique import UniqueGuard
from .._lines.claims import Claim, Needs, Route


class Plan:
    def __init__(
        self,
        actor: Actor[..., Any],
        installed: Sequence[type[ActorGuard]],
        settings: Settings,
        parameters: Parameters | None = None,
        message_options: Mapping[str, Any] = {},
    ) -> None:
        self.actor, self._installed = actor, installed
        parameters = parameters or Parameters(actor.actor_name, actor.fn)
        self.options = options = Options(actor, parameters, settings, message_options)
        for name in options.given.keys() - actor.broker.actor_options:
            raise ConfigurationError(f"{options.where(name)} needs its guard. Add it with install(broker).")
        guards = [guard(options) for guard in installed if options.is_on(guard.option)]
        self.enabled: bool = settings["enabled"]
        # A default from the settings is only for actors that have a guard.
        has_line = self.enabled and bool(guards or actor.options.get("fair_key"))
        self.is_fair = has_line and options.is_on("fair_key")
        if not (guards or "fair_key" in actor.options or any(guard.option in actor.options for guard in installed)):
            for name in ORDER_OPTIONS & options.given.keys() & actor.options.keys():
                raise ConfigurationError(
                    f"{options.where(name)} orders a line, but the actor has no guard to wait for. "
                    f"Add one, such as rate_limit or fair_key, or remove {name}."
                )
        #: Whether any option gives a message's place in a line.
        self.is_ranked = has_line and any(options[name] is not None for name in ORDER_OPTIONS)
        if self.is_ranked:
            self._priority = options.reader("wait_priority", lambda value: None if value is None else priority(value))
            self._weight = options.reader("fair_weight", lambda value: None if value is None else weight(value))
        if self.is_fair:
            self._fair_key = options.compiled("fair_key", partial(options.key, "fair_key"))
        self.is_ordered = self.enabled and options.is_on("overlap_key") and options["overlap_ordered"]
        self._retry_until = options.reader("retry_until", lambda value: None if value is None else deadline(value))
        self.guards = {guard.kind.name: guard for guard in guards if self.enabled}
        self.unique = next((each for each in self.guards.values() if isinstance(each, UniqueGuard)), None)
        self.circuit = next((each for each in self.guards.values() if isinstance(each, CircuitGuard)), None)
        #: Whether a message may hold a lock, or a circuit's probe.
        self.may_hold = bool(self.guards.keys() - {RateClaim.kind})
        self._drops_at_quota = options["rate_limit_release"] is DROP
        self.guarded = self.enabled and bool(guards or self.is_fair or ATTEMPT_OPTIONS & options.given.keys())
        self._time_limit = time_limit_of(actor)
        declared = [(guard.kind, pattern) for guard in guards for pattern in guard.declared]
        #: The keys that all its messages need.
        self._fixed = {kind.key(pattern.start) for kind, pattern in declared if not pattern.open_ended}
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
        return Plan(self.actor, self._installed, self.options.settings, self.options.parameters, message_options)

    def claims(self, message: MessageProxy) -> list[Claim]:
        return [claim for guard in self.guards.values() for claim in guard.claims(message)]

    def time_limit_of(self, options: Mapping[str, Any]) -> int:
        return time_limit_of(self.actor, options["time_limit"]) if "time_limit" in options else self._time_limit

    def needs(self, message: MessageProxy, claims: Sequence[Claim], route: Route) -> Needs:
        first, share, tenant = None, None, tenant_of(claims)
        if self.is_ranked:
            first, share = self._priority(message), self._weight(message)
        if self.is_fair:
            # Messages whose callable returns None are one tenant, with no name.
            tenant = printable(self._fair_key(message) or "")
        if first is None:
            # RabbitMQ delivers a higher `broker_priority` first.
            urgency = message.options.get("broker_priority")
            first = max(-PRIORITY_BOUND, min(route.priority - (urgency if type(urgency) is int else 0), PRIORITY_BOUND))
        rates = [claim for claim in claims if isinstance(claim, RateClaim)]
        whole_quotas = [claim.key for claim in rates if claim.by is None]
        fixed = tuple(claim.key for claim in claims if claim.key in self._fixed or claim.key in whole_quotas)
        # A pause that stops every message of a lock leaves nobody to give way to.
        shares_lock = any(claim.has_order() and not claim.key.partition(":")[2].startswith("@") for claim in claims)
        yields = tuple(claim.key for claim in rates if shares_lock or claim.key not in self._fixed)
        time_limit = self.time_limit_of(message.options)
        return Needs(
            route, tuple(claims), first, time_limit, tenant, share or 1, self.is_fair, self.is_ordered, fixed, yields
        )

    def deadline(self, message: MessageProxy) -> int | None:
        until = self._retry_until(message) if self.has_deadline else None
        if isinstance(until, datetime):
            return int(until.timestamp() * 1000)
        return until and history_of(message.options).get("first_due", message.message_timestamp) + until


class Planner:
    """Keeps each actor's plan."""

    has_fair_actor = False

    def start_over(self, installed: Sequence[type[ActorGuard]], settings: Settings) -> None:
        self.installed, self._settings = installed, settings
        self._plans: dict[str, Plan] = {}

    def plan_for(self, actor: Actor[..., Any]) -> Plan:
        plan = self._plans.get(actor.actor_name)
        if plan is None or plan.actor is not actor:
            plan = self._plans[actor.actor_name] = Plan(actor, self.installed, self._settings)
            self.has_fair_actor |= plan.is_fair
        return plan


def tenant_of(claims: Sequence[Claim]) -> str | None:
    """With no ``fair_key``, messages take turns by the values of their limits' ``by`` keys."""
    values = [claim.by for claim in claims if isinstance(claim, RateClaim) and claim.by is not None]
    return ", ".join(dict.fromkeys(values)) if values else None
