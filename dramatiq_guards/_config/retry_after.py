"""The exception with which an actor passes on a service's request to wait."""

from datetime import timedelta
from enum import Enum
from typing import Any

from dramatiq import Retry

from . import values
from .headers import Headers, seconds_to_wait
from .limits import optional_limiter


def delay_with_unit(value: Any) -> int:
    if values.is_number(value):
        raise ValueError(f"HTTP counts seconds and Dramatiq milliseconds. Write the unit, as in '{value}s'.")
    return values.delay(value)


class RetryAfter(Retry):
    """Raise this in an actor to release its message and pause its limits on every worker.

    Parameters:
      limiter: Pauses only this limiter, for a message that has several.
      refund: Gives back what the message was charged, for a service that does not count a refused call.
    """

    delay: int

    def __init__(self, delay: timedelta | str, *, limiter: str | Enum | None = None, refund: bool = False) -> None:
        milliseconds = values.explained(delay_with_unit, delay, "RetryAfter's delay")
        super().__init__(f"Retry after {values.duration_text(milliseconds)}.", milliseconds)
        self.limiter = optional_limiter(limiter)
        self.refund = values.explained(values.flag, refund, "RetryAfter's refund")

    @classmethod
    def from_headers(cls, headers: Headers, *, limiter: str | Enum | None = None, refund: bool = False) -> "RetryAfter":
        """Wait as long as a response's headers ask. With nothing sensible in them, wait a minute."""
        return cls(timedelta(seconds=seconds_to_wait(headers)), limiter=limiter, refund=refund)
