"""Configurations that are valid, but probably not what was meant. ``check`` shows them, and a worker logs them."""

from collections.abc import Iterator, Sequence

from dramatiq import Broker

from .._config import Settings, values
from .._dramatiq.libraries import LONG_WAIT, callbacks_of, expiring_records
from .._guards.rate import RateGuard
from .attempts import max_retries
from .plan import Plan

#: Below these, a number of milliseconds was probably meant as seconds.
_LIKELY_SECONDS = {
    "overlap_expire_after": 1000,
    "exception_decay": 1000,
    "exception_slow": 100,
    "exception_probe_after": 100,
    "debounce": 100,
    "retry_until": 10_000,
}


def likely_mistakes(broker: Broker, settings: Settings, plans: Sequence[Plan], callers_limiters: set[str]) -> list[str]:
    guarded = [plan for plan in plans if plan.guarded]
    return [
        *_unused_variables(settings, plans, callers_limiters),
        *(warning for plan in guarded for warning in _mistakes_of_actor(plan)),
        *(warning for plan in guarded for warning in _expiry_before_a_probe(plan)),
        *_records_that_expire_in_a_wait(broker, guarded),
    ]


def _unused_variables(settings: Settings, plans: Sequence[Plan], callers_limiters: set[str]) -> Iterator[str]:
    rates = [guard for plan in plans for guard in plan.guards.values() if isinstance(guard, RateGuard)]
    used = {name for rate in rates for name in rate.limiter_names}
    for name, variable in settings.limit_variables.items():
        if name not in used | callers_limiters and name not in settings.limiters:
            nearest = values.suggestion(name, settings.limiters)
            yield f"{variable.source} defines the limiter {name!r}, which no actor names.{nearest}"


def _mistakes_of_actor(plan: Plan) -> Iterator[str]:
    actor, options = plan.actor, plan.options
    for name, least in _LIKELY_SECONDS.items():
        if values.is_number(given := actor.options.get(name)) and 0 < (options[name] or 0) < least:
            yield f"{options.where(name)} is {given} milliseconds. If you mean seconds, write '{given}s'."
    if plan.unique and (callbacks := callbacks_of(actor.options)):
        yield (
            f"Actor {actor.actor_name!r} has {callbacks[0]}, and a message with a callback is never "
            "collapsed or debounced. Give the callback to just the messages that need it."
        )
    needs_attempt = any(not (each.always_drops or each.spares_last_attempt) for each in plan.guards.values())
    if needs_attempt and max_retries(actor, {}) == 0 and options["count_releases"] and not plan.has_deadline:
        yield (
            f"Actor {actor.actor_name!r} has max_retries=0, so a message that has to wait is dead-lettered. "
            "Raise max_retries, or set count_releases=False."
        )


def _expiry_before_a_probe(plan: Plan) -> Iterator[str]:
    options = plan.options
    if not options.is_on("exception_threshold"):
        return
    pause = min(options["exception_probe_after"] or options["exception_decay"], options["exception_decay"])
    for name, life in (("max_age", plan.actor.options.get("max_age")), ("retry_until", options["retry_until"])):
        if isinstance(life, int | float) and life <= pause:
            yield (
                f"{options.where(name)} is {values.duration_text(life)}, but its circuit opens for "
                f"{values.duration_text(pause)}, so messages expire before it is probed. "
                "Give it a shorter exception_probe_after."
            )


def _longest_wait(plan: Plan) -> int:
    if all(guard.always_drops for guard in plan.guards.values()):
        return 0
    until = plan.options["retry_until"]
    return min(until, LONG_WAIT) if type(until) is int else LONG_WAIT


def _records_that_expire_in_a_wait(broker: Broker, plans: Sequence[Plan]) -> Iterator[str]:
    for record in expiring_records(broker):
        waits = {plan.actor.actor_name: _longest_wait(plan) for plan in plans if record.applies_to(plan.actor)}
        if (longest := max(waits.values(), default=0)) > record.lasts:
            yield (
                f"{record.name} lasts {values.duration_text(record.lasts)}. If a message of actor "
                f"{max(waits, key=waits.__getitem__)!r} waits longer, {record.harm}. "
                f"Raise {record.setting} to {longest:_} ({values.duration_text(longest)})."
            )
