"""A message's budget of attempts, which releases and failures share."""

import time
from collections.abc import Mapping
from typing import Any

from dramatiq import Actor
from dramatiq.middleware import Retries

DEFAULT_MAX_RETRIES = 20


def retries_of(actor: Actor[..., Any]) -> Retries | None:
    return next((each for each in actor.broker.middleware if isinstance(each, Retries)), None)


def max_retries(actor: Actor[..., Any], message_options: Mapping[str, Any]) -> int | None:
    default = getattr(retries_of(actor), "max_retries", DEFAULT_MAX_RETRIES)
    limit: int | None = message_options.get("max_retries", actor.options.get("max_retries", default))
    return limit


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

    def past_deadline(self, delay: int = 0) -> bool:
        if self.deadline is None:
            return False
        now = self._synced[0] + (time.monotonic() - self._synced[1]) * 1000 if self._synced else time.time() * 1000
        return now + delay >= self.deadline

    def used_up(self) -> bool:
        """Whether this is the last attempt by count. A deadline replaces the count."""
        limit = max_retries(self._actor, self._options)
        return self.deadline is None and limit is not None and self.number > limit
