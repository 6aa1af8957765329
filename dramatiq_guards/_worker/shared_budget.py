from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dramatiq import Actor

from .attempts import max_retries, retries_of
from .outcomes import Fail

if TYPE_CHECKING:
    from .delivery import Delivery


class SharedBudget:
    """The actor's ``retry_when``, so that ``Retries`` counts releases without their lengthening its backoff."""

    def __init__(self, actor: Actor[..., Any], current: Callable[[], "Delivery | None"]) -> None:
        self._actor, self._current = actor, current
        self.original: Callable[[int, BaseException], object] | None = _own_retry_when(actor)

    def __call__(self, retries: int, exception: BaseException) -> bool:
        delivery = self._current()
        job = delivery.job if delivery else None
        if delivery is None or job is None:
            return would_retry(self._actor, delivery.message.options if delivery else {}, retries, exception)
        if isinstance(delivery.outcome, Fail):
            return False
        again = self.original(retries, exception) if self.original else not job.attempts.used_up()
        if again and not job.attempts.past_deadline():
            delivery.retrying = True
        else:
            delivery.give_up(job, Fail(None, exception))
        return delivery.retrying


def _own_retry_when(actor: Actor[..., Any]) -> Callable[[int, BaseException], object] | None:
    retry_when = actor.options.get("retry_when", getattr(retries_of(actor), "retry_when", None))
    return retry_when.original if isinstance(retry_when, SharedBudget) else retry_when


def would_retry(actor: Actor[..., Any], options: Mapping[str, Any], retries: int, exception: BaseException) -> bool:
    """What Dramatiq alone would decide for a message with these options."""
    retry_when, limit = _own_retry_when(actor), max_retries(actor, options)
    return bool(retry_when(retries, exception)) if retry_when else limit is None or retries < limit
