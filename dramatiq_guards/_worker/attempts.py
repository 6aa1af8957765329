"""A message's budget of attempts, which releases and failures share."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from dramatiq import Actor
from dramatiq.middleware.retries import DEFAULT_MAX_BACKOFF, DEFAULT_MIN_BACKOFF, Retries

DEFAULT_MAX_RETRIES = 20
#: Dramatiq's backoff stops growing after this many retries.
_LAST_DOUBLING = 32


def retries_of(actor: Actor[..., Any]) -> Retries | None:
    return next((each for each in actor.broker.middleware if isinstance(each, Retries)), None)


def _retry_option(actor: Actor[..., Any], message_options: Mapping[str, Any], name: str, default: int) -> Any:
    return message_options.get(name, actor.options.get(name, getattr(retries_of(actor), name, default)))


def max_retries(actor: Actor[..., Any], message_options: Mapping[str, Any]) -> int | None:
    limit: int | None = _retry_option(actor, message_options, "max_retries", DEFAULT_MAX_RETRIES)
    return limit


def min_backoff(actor: Actor[..., Any], message_options: Mapping[str, Any]) -> int:
    return int(_retry_option(actor, message_options, "min_backoff", DEFAULT_MIN_BACKOFF))


def max_backoff(actor: Actor[..., Any], message_options: Mapping[str, Any]) -> int:
    return int(min(_retry_option(actor, message_options, "max_backoff", DEFAULT_MAX_BACKOFF), DEFAULT_MAX_BACKOFF))


def plain_retry_after(
    actor: Actor[..., Any], message_options: Mapping[str, Any], elapsed: int, run_time: int
) -> tuple[int, int]:
    """The retry that Dramatiq alone, at its slowest, would have yet to end this long after a first failure.

    Returns how many retries come before that one, and the time left.
    """
    least, most, left = min_backoff(actor, message_options), max_backoff(actor, message_options), -elapsed
    for retries in range(_LAST_DOUBLING + 1):
        # Its jitter can double each backoff.
        step = max(int(min(2 * least * 2**retries, most)) + run_time, 1)
        left += step
        if left > 0:
            return retries, left
    more = -left // step + 1
    return _LAST_DOUBLING + more, left + more * step


class SharedBudget:
    """The actor's ``retry_when``, so that ``Retries`` counts releases without their lengthening its backoff."""

    def __init__(self, actor: Actor[..., Any], decide: Callable[["SharedBudget", int, BaseException], bool]) -> None:
        self.actor, self._decide = actor, decide
        self.original: Callable[[int, BaseException], object] | None = _own_retry_when(actor)

    def __call__(self, retries: int, exception: BaseException) -> bool:
        return self._decide(self, retries, exception)


def _own_retry_when(actor: Actor[..., Any]) -> Callable[[int, BaseException], object] | None:
    retry_when = actor.options.get("retry_when", getattr(retries_of(actor), "retry_when", None))
    return retry_when.original if isinstance(retry_when, SharedBudget) else retry_when


def would_retry(actor: Actor[..., Any], options: Mapping[str, Any], retries: int, exception: BaseException) -> bool:
    """What Dramatiq alone would decide for a message with these options."""
    retry_when, limit = _own_retry_when(actor), max_retries(actor, options)
    return bool(retry_when(retries, exception)) if retry_when else limit is None or retries < limit


class Attempts:
    deadline: int | None = None
    #: The store's time when it last answered, and the monotonic time of that answer.
    _synced: tuple[float, float] | None = None

    def __init__(self, actor: Actor[..., Any], message_options: dict[str, Any]) -> None:
        self._actor, self._options = actor, message_options
        # A message may have failed before its actor had guards, or on a worker without them.
        number, retries = message_options.get("attempts"), message_options.get("retries")
        self.number: int = max(number if type(number) is int else 1, retries + 1 if type(retries) is int else 1)
        message_options["attempts"] = self.number

    def sync(self, store_time: float) -> None:
        self._synced = store_time, time.monotonic()

    def now(self) -> int:
        """The store's time, if it has answered."""
        return int(
            self._synced[0] + (time.monotonic() - self._synced[1]) * 1000 if self._synced else time.time() * 1000
        )

    def past_deadline(self, delay: int = 0) -> bool:
        return self.deadline is not None and self.now() + delay >= self.deadline

    def used_up(self) -> bool:
        """Whether this is the last attempt by count. A deadline replaces the count."""
        limit = max_retries(self._actor, self._options)
        return self.deadline is None and limit is not None and self.number > limit
