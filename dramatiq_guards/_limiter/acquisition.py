"""One call of ``acquire``: asking for quota, sleeping until its turn, and what it gets."""

import asyncio
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from .._config import values
from .._config.errors import LimitExceeded, ScriptError, StoreError
from .._config.events import GuardEvent, logger
from .._config.limits import cost as parse_cost
from .._guards.kinds import split_key
from .._guards.rate.charges import full_refund, late_charges, settlement
from .._guards.rate.claim import Change, rules_of
from .._lines import replies
from .._lines.claims import Claim
from .._lines.replies import Acquired
from .._worker.runtime import Runtime

#: How often a caller tries a store that is down.
_RETRY_SECONDS = 0.2
#: What a caller is told to wait if a key is paused until someone resumes it.
_UNKNOWN_WAIT = 60_000


class Grant:
    """Quota that ``acquire`` has taken."""

    def __init__(
        self, runtime: Runtime | None = None, claims: Sequence[Claim] = (), taken: replies.Grant | None = None
    ) -> None:
        self._runtime, self._claims, self._taken = runtime, claims, taken
        self._settled: float | None = None

    def settle(self, cost: float) -> None:
        """Replace the estimated cost with the real one. An outage of the store is logged, and not raised."""
        real = values.explained(parse_cost, cost, "The cost given to settle()")
        if not self._runtime:
            return
        if not any(rule.weighted for _, _, rule in rules_of(self._claims)):
            if self._runtime.is_first_report("settle by a caller"):
                logger.warning("settle() changed nothing, because no limit has a cost. Give acquire() an estimate.")
            return
        charges, refunds = settlement(self._claims, self._taken, self._settled, real)
        if _correct(self._runtime, charges + refunds):
            self._settled = real


def _correct(runtime: Runtime, changes: Sequence[Change]) -> bool:
    """Returns false if the store is down."""
    try:
        if changes:
            runtime.callers.ask(runtime.store.correct, changes)
    except StoreError:
        return False
    return True


class Acquisition:
    #: The store's last answer.
    _reply = Acquired()
    #: The caller's place among those that sleep, once it has a reservation.
    _ticket: int | None = None

    def __init__(self, runtime: Runtime, claims: Sequence[Claim], timeout: int) -> None:
        self._runtime, self._callers, self._claims = runtime, runtime.callers, claims
        self._deadline = self._callers.now() + timeout / 1000

    def wait(self) -> Grant:
        try:
            while (wake_at := self._ask()) is not None:
                self._callers.sleep_until(wake_at)
            if late := self._late_charges():
                _correct(self._runtime, late)
        except BaseException:
            self._give_up()
            raise
        return Grant(self._runtime, self._claims, self._reply.grant)

    async def wait_async(self) -> Grant:
        loop, one_request_at_a_time, has_left = asyncio.get_running_loop(), threading.Lock(), False

        def ask() -> float | None:
            with one_request_at_a_time:
                return None if has_left else self._ask()

        def give_up() -> None:
            # A request that is on its way may yet reserve or take something.
            with one_request_at_a_time:
                self._give_up()

        try:
            while (wake_at := await loop.run_in_executor(None, ask)) is not None:
                await self._callers.sleep_until_async(wake_at)
            if late := self._late_charges():
                await loop.run_in_executor(None, _correct, self._runtime, late)
        except (Exception, asyncio.CancelledError):
            has_left = True
            # Some frameworks cancel a task again at each await.
            await asyncio.shield(loop.run_in_executor(None, give_up))
            raise
        return Grant(self._runtime, self._claims, self._reply.grant)

    def _ask(self) -> float | None:
        """Returns when to ask again, or nothing if the caller may go ahead."""
        callers, self._asked_at = self._callers, time.perf_counter()
        patience = max(round((self._deadline - callers.now()) * 1000), 0)
        try:
            self._reply = reply = callers.ask(self._runtime.store.acquire, self._claims, patience, self._ticket)
        except ScriptError:
            raise
        except StoreError:
            if self._runtime.on_store_error == "run":
                return None
            if callers.now() >= self._deadline:
                raise
            return min(callers.now() + _RETRY_SECONDS, self._deadline)
        if reply.grant:
            return None
        kind, name = split_key(reply.key)
        if self._ticket is None:
            self._runtime.reporter.report(GuardEvent("limit_exceeded", kind and kind.guard, key=name, delay=reply.wait))
        if reply.ticket is None:
            state = f"has no quota for {values.duration_text(reply.wait)}" if reply.wait else "is paused"
            raise LimitExceeded(f"The limit {name!r} {state}.", reply.wait or _UNKNOWN_WAIT, name)
        self._ticket = reply.ticket
        return callers.now() + reply.sleep / 1000

    def _late_charges(self) -> list[Change]:
        """What to charge again if the reply was so slow that the call starts well after it was counted."""
        # Much of a round trip is over before the store charges, so only half of the time counts.
        lag, grant = (time.perf_counter() - self._asked_at) * 1000 / 2, self._reply.grant
        return late_charges(self._claims, grant, lag) if grant and lag > 2 else []

    def _give_up(self) -> None:
        if self._reply.grant:
            _correct(self._runtime, full_refund(self._claims, self._reply.grant))
        elif self._ticket is not None:
            with suppress(StoreError):
                self._callers.ask(self._runtime.store.withdraw, [claim.key for claim in self._claims], self._ticket)
