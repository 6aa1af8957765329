"""The configuration in force, with where each value came from."""

import re
from enum import Enum
from typing import Any, NamedTuple

from .._config import Setting, values
from .._config.keys import printable
from .._config.limits import Limit
from .._config.schema import ATTEMPT_OPTIONS, OPTIONS, ORDER_OPTIONS, details_of
from .._worker.gate import Gate

_DURATIONS = {
    "lease",
    "overlap_expire_after",
    "exception_decay",
    "exception_slow",
    "exception_probe_after",
    "exception_backoff",
    "debounce",
    "debounce_max_wait",
    "retry_until",
    "rate_limit_release",
    "overlap_release",
}


class Explanation(NamedTuple):
    """Each value is text for people to read."""

    settings: dict[str, Setting]
    limiters: dict[str, Setting]
    #: For each guarded actor, its options.
    actors: dict[str, dict[str, Setting]]
    warnings: list[str]


def _written(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_written(name, item) for item in value)}]"
    if isinstance(value, tuple):
        return ", ".join(_written(name, item) for item in value) or "unlimited"
    if isinstance(value, Limit) and repr(value) == f"Limit({value.rate!r})":
        return printable(value.rate)
    if name in _DURATIONS and type(value) is int:
        return values.duration_text(value)
    if name == "exception_rate":
        return f"{value * 100:g}%"
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    text = repr(value) if isinstance(value, Enum) else str(value)
    return printable(re.sub(r"<function (?:\S+\.)?(\S+) at \w+>", r"\1", text))


def _shown(name: str, setting: Setting) -> Setting:
    return Setting(_written(name, setting.value), setting.source)


def explain(gate: Gate) -> Explanation:
    settings, plans, placement = gate.settings, gate.plans(), gate.runtime.placement
    store_source = settings.lookup("client" if settings["client"] else "url").source
    shown = {
        "store": Setting(placement.address, store_source),
        "prefix": Setting(printable(placement.prefix), settings.lookup("prefix").source),
        "broker_name": Setting(printable(placement.broker_name), settings.lookup("broker_name").source),
        "waiting": Setting(placement.waiting, settings.lookup("waiting").source),
    }
    for name in ("lease", "on_store_error", "unknown_limiter", "enabled"):
        shown[name] = _shown(name, settings.lookup(name))

    limiters: dict[str, Setting] = {
        name: _shown(name, Setting(value, "keyword")) for name, value in settings.limiters.items()
    }
    for name, variable in settings.limit_variables.items():
        retunes = f" (retunes {limiters[name].value})" if name in limiters else ""
        limiters[name] = Setting(printable(variable.value) + retunes, variable.source)

    actors = {}
    for plan in plans:
        options = plan.options
        on = {guard.option for guard in gate.planner.installed if options.is_on(guard.option)}
        in_force = {*on, *ATTEMPT_OPTIONS, *ORDER_OPTIONS, *(name for option in on for name in details_of(option))}
        if on or options.given:
            actors[plan.actor.actor_name] = {
                name: _shown(name, options.lookup(name))
                for name in OPTIONS
                if options[name] is not None and name in in_force
            }

    return Explanation(shown, limiters, actors, gate.warnings())
