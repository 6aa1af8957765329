"""A named limiter's quota, for code that is not a message."""

from datetime import timedelta
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, cast

import dramatiq
from dramatiq import Broker, MessageProxy
from msgspec.structs import replace

from .._config import values
from .._config.errors import ConfigurationError, StoreError
from .._config.headers import delay_with_unit
from .._config.limits import LimiterName, limiter_name
from .._config.limits import cost as parse_cost
from .._config.parameters import Call
from .._config.values import Duration
from .._guards import split_key
from .._guards.rate import RateClaims
from .._guards.rate.charges import Charges, Correct, Corrections
from .._guards.rate.claim import RateClaim, Rule, keys_to_pause, never_fitting, rules_of, units_of
from .._lines.claims import Claim
from .._worker import gate_of, guards_of
from .._worker.gate import Gate
from .acquisition import Acquisition, Grant


class Limiter:
    """A named limiter's quota for a web view, a script or a loop, on the same counters as the actors.

    Parameters:
      name: One of the ``limiters`` that the guards were given.
      broker: By default, the global broker at the time of each call.
    """

    def __init__(self, name: str | Enum, *, broker: Broker | None = None) -> None:
        self._name, self._broker = values.explained(limiter_name, name, "A Limiter's name"), broker
        self._arguments: dict[str, Any] = {}
        #: The binding to the broker of the last call. It is in a list so that the copies that ``by`` makes share it.
        self._bound: list[_Binding | None] = [None]
        known = broker or dramatiq.broker.global_broker
        # A module may be imported before the global broker is set up.
        if broker or (known and guards_of(known)):
            self._binding()

    def __repr__(self) -> str:
        return f"Limiter({self._name!r})"

    def by(self, /, **parameters: Any) -> "Limiter":
        """The same limiter, with the parameters that its keys and callables read."""
        # This is on the path of every call, and several times quicker than copy.copy().
        limiter = object.__new__(type(self))
        vars(limiter).update(vars(self), _arguments=self._arguments | parameters)
        return limiter

    def acquire(self, cost: float | None = None, timeout: Duration = "30s") -> Grant:
        """Take quota, and sleep until there is some. Raise ``LimitExceeded`` at once if it cannot come in time.

        Parameters:
          cost: Replaces the cost of each limit that has one, or of all if none has.
          timeout: The longest wait. With 0 it tries once.
        """
        acquisition = self._acquisition(cost, timeout)
        return acquisition.wait() if acquisition else Grant()

    async def acquire_async(self, cost: float | None = None, timeout: Duration = "30s") -> Grant:
        """Like ``acquire``, but it does not block the event loop."""
        acquisition = self._acquisition(cost, timeout)
        return await acquisition.wait_async() if acquisition else Grant()

    def pause(self, duration: timedelta | str) -> None:
        """Let no message or caller start for this long, as ``RetryAfter`` does."""
        milliseconds = values.explained(delay_with_unit, duration, "The duration of a pause")
        binding = self._binding()
        if keys := keys_to_pause(binding.claims(self._arguments, reads_costs=False), milliseconds):
            runtime = binding.gate.runtime
            try:
                runtime.store.health.ask(Correct(paused=keys, pause_for=milliseconds).run, runtime.store)
            except StoreError:
                if runtime.on_store_error == "hold":
                    raise

    def _acquisition(self, cost: float | None, timeout: Duration) -> Acquisition | None:
        """Returns nothing if no limit applies."""
        patience = values.explained(_timeout, timeout, "The timeout of acquire()")
        binding = self._binding()
        claims = binding.claims(self._arguments, reads_costs=cost is None)
        if cost is not None:
            claims = _at_cost(claims, values.explained(parse_cost, cost, "The cost given to acquire()"))
        if found := never_fitting(claims):
            key, rule = found
            raise ConfigurationError(
                f"A cost of {rule.cost:g} can never fit the {rule.capacity:,} that {split_key(key)[1]!r} "
                "allows. Split the work or raise the limit."
            )
        if not claims:
            return None
        return Acquisition(binding.gate.runtime, claims, patience, Charges(binding.corrections, self._name))

    def _binding(self) -> "_Binding":
        # Dramatiq's get_broker() would make up a broker if there is none.
        broker, binding = self._broker or dramatiq.broker.global_broker, self._bound[0]
        if broker is None:
            raise ConfigurationError(f"{self!r} has no broker. Call dramatiq.set_broker() first, or give it broker=...")
        if binding is None or binding.gate.broker is not broker or binding.settings is not binding.gate.settings:
            binding = self._bound[0] = _Binding(gate_of(broker), self._name)
        return binding


class _Binding:
    """A limiter as one broker's settings define it."""

    def __init__(self, gate: Gate, name: LimiterName) -> None:
        self.gate, self.settings = gate, gate.settings
        self._with_costs = RateClaims.for_callers(name, self.settings, reads_costs=True)
        self._without_costs = RateClaims.for_callers(name, self.settings, reads_costs=False)
        gate.callers_limiters |= self._with_costs.limiter_names

    @cached_property
    def corrections(self) -> Corrections:
        return Corrections(self.gate.runtime.store)

    def claims(self, arguments: dict[str, Any], *, reads_costs: bool) -> list[Claim]:
        if not self.settings["enabled"]:
            return []
        return (self._with_costs if reads_costs else self._without_costs).of(cast(MessageProxy, Call(arguments)))


def _at_cost(claims: list[Claim], cost: float) -> list[Claim]:
    weighted = [rule for _, _, rule in rules_of(claims) if rule.weighted]
    if len(units_of(weighted)) > 1:
        units = " and ".join(sorted({rule.unit for rule in weighted if rule.unit}))
        raise ConfigurationError(
            f"One cost given to acquire() cannot stand for {units}. "
            "Leave it out, give each Limit a callable as its cost, and pass their parameters to by()."
        )

    def priced(rule: Rule) -> Rule:
        return replace(rule, cost=cost, weighted=True) if rule.weighted or not weighted else rule

    return [replace(claim, rules=tuple(map(priced, claim.rules))) for claim in claims if isinstance(claim, RateClaim)]


_text_timeout = lru_cache(maxsize=64)(values.delay)


def _timeout(value: Any) -> int:
    if values.is_number(value) and value:
        raise ValueError(f"Python counts seconds and Dramatiq milliseconds. Write the unit, as in '{value}s'.")
    return _text_timeout(value) if isinstance(value, str) else values.delay(value)
