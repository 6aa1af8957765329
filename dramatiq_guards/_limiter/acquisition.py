"""One call of ``acquire``: asking for quota, sleeping until its turn, and what it gets."""

import asyncio
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum

from msgspec import Struct

from .._config import values
from .._config.errors import LimitExceeded, ScriptError, StoreError
from .._config.events import GuardEvent
from .._config.headers import Headers, quotas_in
from .._config.limits import optional_limiter
from .._guards import split_key
from .._guards.rate.charges import Charges, Correct, real_costs
from .._lines import Grant as StoreGrant
from .._lines.claims import Claim
from .._store import Request, Store
from .._worker.runtime import Runtime

#: How often a caller tries a store that is down.
_RETRY_SECONDS = 0.2
#: What a caller is told to wait if a key is paused until someone resumes it.
_UNKNOWN_WAIT = 60_000


class Acquired(Struct):
    grant: StoreGrant | None = None
    #: What holds the caller back, and for how long. A pause with no end has no wait.
    key: str = ""
    wait: int | None = None
    #: If it can wait so long: its place among the callers, and how soon it must ask again.
    ticket: int | None = None
    sleep: int = 0


class Acquire(Request):
    claims: Sequence[Claim]
    #: How long the caller can wait, and its ticket if it has waited already.
    patience: int
    ticket: int | None = None

    def run(self, store: Store) -> Acquired:
        return store.run("acquire", self, Acquired)


class Grant:
    """Quota that ``acquire`` has taken."""

    def __init__(self, charges: Charges | None = None) -> None:
        self._charges = charges

    def settle(self, cost: float | None = None, **by_unit: float) -> None:
        """Replace the estimated costs with the real ones. An outage of the store is logged, and not raised."""
        costs = real_costs(cost, by_unit)
        if self._charges:
            self._charges.settle(*costs)

    def observe(self, headers: Headers, *, limiter: str | Enum | None = None) -> None:
        """Keep all starts on these limits within what a response's headers say is left."""
        quotas, name = quotas_in(headers), optional_limiter(limiter)
        if self._charges:
            self._charges.observe(quotas, name)


class Acquisition:
    #: The store's last answer.
    _reply = Acquired()
    #: The caller's place among those that sleep, once it has a reservation.
    _ticket: int | None = None

    def __init__(self, runtime: Runtime, claims: Sequence[Claim], timeout: int, charges: Charges) -> None:
        self._charges, self._store = charges, runtime.store
        self._runtime, self._callers, self._claims = runtime, runtime.callers, claims
        self._deadline = self._callers.deadline(timeout / 1000)

    def wait(self) -> Grant:
        try:
            while (wake_at := self._ask()) is not None:
                self._callers.sleep_until(wake_at)
        except BaseException:
            self._give_up()
            raise
        return Grant(self._charges)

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
        except (Exception, asyncio.CancelledError):
            has_left = True
            # Some frameworks cancel a task again at each await.
            await asyncio.shield(loop.run_in_executor(None, give_up))
            raise
        return Grant(self._charges)

    def _ask(self) -> float | None:
        """Returns when to ask again, or nothing if the caller may go ahead."""
        callers, asked_at = self._callers, time.perf_counter()
        patience = max(round((self._deadline - callers.now()) * 1000), 0)
        request = Acquire(self._claims, patience, self._ticket)
        try:
            self._reply = reply = self._store.health.ask(request.run, self._store)
        except ScriptError:
            raise
        except StoreError:
            if self._runtime.on_store_error == "run":
                self._charges.accept(self._claims, None, lag=0)
                return None
            if callers.now() >= self._deadline:
                raise
            return min(callers.now() + _RETRY_SECONDS, self._deadline)
        if reply.grant:
            # Much of a round trip is over before the store charges, so only half of the time counts.
            self._charges.accept(self._claims, reply.grant, lag=(time.perf_counter() - asked_at) * 1000 / 2)
            return None
        kind, name = split_key(reply.key)
        if self._ticket is None:
            self._runtime.reporter.report(GuardEvent("limit_exceeded", kind and kind.guard, key=name, delay=reply.wait))
        if reply.ticket is None:
            state = f"has no quota for {values.duration_text(reply.wait)}" if reply.wait else "is paused"
            raise LimitExceeded(f"The limit {name!r} {state}.", reply.wait or _UNKNOWN_WAIT, name)
        self._ticket = reply.ticket
        return callers.now() + reply.sleep / 1000

    def _give_up(self) -> None:
        if self._reply.grant:
            self._charges.refund()
        elif self._ticket is not None:
            request = Correct(withdrawn=[claim.key for claim in self._claims], ticket=self._ticket)
            with suppress(StoreError):
                self._store.health.ask(request.run, self._store)
