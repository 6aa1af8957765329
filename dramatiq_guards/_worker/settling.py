"""``settle()``, by which a running actor gives its real cost."""

from contextvars import ContextVar

from .._config import values
from .._config.events import logger
from .._config.limits import cost as parse_cost
from .._guards.rate.claim import rules_of
from .holding import Holding
from .job import Job

#: The execution of this thread. An async actor's task inherits it.
running: ContextVar[Holding | None] = ContextVar("dramatiq_guards_running", default=None)


def settle(cost: float) -> None:
    """Replace the estimated cost of this message's limits that have a ``cost`` with the real one.

    It does nothing when the actor is called directly, as a function.
    """
    real = values.explained(parse_cost, cost, "The cost given to settle()")
    if holding := running.get():
        _warn_if_nothing_has_a_cost(holding.job)
        holding.settle(real)


def _warn_if_nothing_has_a_cost(job: Job) -> None:
    if not job.plan.enabled or any(rule.weighted for _, _, rule in rules_of(job.claims)):
        return
    # The actor's work is done by now, so an exception would only have it done again.
    if job.runtime.is_first_report(f"settle {job.message.actor_name}"):
        logger.warning(
            "Actor %r called settle(), but none of its limits has a cost, so nothing changed. "
            "Give the Limit an estimate, as in cost=1.",
            job.message.actor_name,
        )
