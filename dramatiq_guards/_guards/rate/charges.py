"""What a message or a caller does to its quotas after it has started: settling, observing and pausing."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ..._config import values
from ..._config.errors import ScriptError, StoreError
from ..._config.events import logger
from ..._config.headers import Headers, Quota, RetryAfter, quotas_in
from ..._config.limits import LimiterName, optional_limiter, singular
from ..._config.limits import cost as parse_cost
from ..._lines import Grant
from ..._lines.claims import Claim
from ..._store import Request, Store
from .claim import RateClaim, Rule, keys_to_pause, limits_for, rules_of, units_of

Call = Callable[[], object]

#: This keeps a script short.
_MOST_CHANGES = 200
_MOST_QUOTAS = 8


class Change(Struct):
    """A correction to what a start was charged under one rule."""

    key: str
    rule: Rule
    receipt: float
    refund: float
    charge: float
    #: What all the rule's starts had cost, with this one. It tells which starts came later.
    total: float = 0


class Correct(Request):
    changes: Sequence[Change] = ()
    #: What a response's headers say of each quota, and when the call that got the response started.
    readings: Sequence[dict[str, object]] = ()
    started: int | None = None
    #: The keys at which a caller has stopped waiting, and its ticket.
    withdrawn: Sequence[str] = ()
    ticket: int | None = None
    #: The keys to pause, and for how many milliseconds.
    paused: Sequence[str] = ()
    pause_for: int | None = None

    def run(self, store: Store) -> None:
        store.run("correct", self, object)


class Corrections:
    """How one process sends its corrections to the store.

    A worker gives its heartbeat's ``insist`` and ``soon``, which outlast an outage. A caller's process may have
    no background thread, so there a correction has one chance.
    """

    def __init__(
        self,
        store: Store,
        insist: Callable[[Call], bool] | None = None,
        soon: Callable[[Call], None] | None = None,
    ) -> None:
        self.store, self._insist, self._soon = store, insist, soon
        self._logged: set[str] = set()
        #: The late charges that have yet to go. There is no lock, because an interrupt could leave it held.
        self._late: deque[Change] = deque()

    def attempt(self, request: Call) -> bool:
        """Make a request once, and return whether it got through."""
        with suppress(StoreError):
            self.store.health.ask(request)
            return True
        return False

    def send(self, changes: list[Change]) -> bool:
        """Returns false if they were given up."""

        def request() -> None:
            nonlocal changes
            # After an outage a change may apply twice, which is safe for a charge but not for a refund.
            sent, changes = changes, [change for change in changes if not change.refund]
            if sent:
                Correct(sent).run(self.store)

        if changes and self._insist:
            self._insist(request)
        elif changes:
            return self.attempt(request)
        return True

    def send_late(self, changes: list[Change]) -> None:
        if not self._soon:
            self.send(changes)
            return
        self._late.extend(changes)
        self._soon(self._send_together)

    def _send_together(self) -> None:
        count, merged = min(len(self._late), _MOST_CHANGES), dict[tuple[str, str, float], Change]()
        for change in (self._late[index] for index in range(count)):
            total = merged.setdefault((change.key, change.rule.id, change.receipt), replace(change, charge=0))
            total.refund = total.charge = total.charge + change.charge
        # They stay if the store is down, and go if its script fails on them, which is logged.
        with suppress(ScriptError):
            if merged:
                Correct(list(merged.values())).run(self.store)
        for _ in range(count):
            self._late.popleft()

    def pause(self, keys: list[str], duration: int) -> bool:
        return (self._insist or self.attempt)(partial(Correct(paused=keys, pause_for=duration).run, self.store))

    def log_once(self, problem: str) -> None:
        """The work is done by the time that these come to light, so an exception would only have it done again."""
        if problem not in self._logged:
            self._logged.add(problem)
            logger.error("%s", problem)


class Charges:
    """What one start was charged. ``owner`` names the actor or the limiter in the log."""

    _claims: Sequence[Claim] = ()
    _grant: Grant | None = None
    #: The thread that runs the message, until it has ended.
    _thread: int | None = None
    #: Those of the last message that this process began.
    _workers_corrections: Corrections | None = None

    def __init__(self, corrections: Corrections, owner: str) -> None:
        self._corrections, self._owner = corrections, owner
        #: The costs that have replaced the estimates, by key and rule.
        self._settled: dict[tuple[str, str], float] = {}

    def accept(self, claims: Sequence[Claim], grant: Grant | None, lag: float) -> None:
        """The work starts now, ``lag`` milliseconds after the store was asked. With no grant, the store was down."""
        self._claims, self._grant = claims, grant
        # The store dated the start when it granted it. A later start must count from now, or it would free quota early.
        if lag > 2 and (late := [each for each in self._changes() if lag > each.rule.margin / 2]):
            for change in late:
                change.refund = change.charge = change.rule.cost
            self._corrections.send_late(late)

    def begin(self, claims: Sequence[Claim], grant: Grant | None, lag: float) -> None:
        """Like ``accept``, for a message: its actor finds these charges until ``end``."""
        self.accept(claims, grant, lag)
        self._thread = threading.get_ident()
        if Charges._workers_corrections is not self._corrections:
            Charges._workers_corrections = self._corrections
        _running.set(self)

    def end(self) -> None:
        """It may be called again, or with no ``begin``."""
        self._thread = None
        _running.set(None)

    def settle(self, cost: float | None, by_unit: Mapping[str, float]) -> None:
        rules = [rule for _, _, rule in rules_of(self._claims)]
        units = {singular(rule.unit): rule.unit for rule in rules if rule.unit}
        costs: dict[str | None, float] = {singular(unit): real for unit, real in by_unit.items()}
        # Where a callable chooses the limits, some messages may have none.
        for unit in [unit for unit in by_unit if rules and singular(unit) not in units]:
            fix = values.suggestion(unit, units.values()) or f" Give one unit={unit!r}."
            self._log(f"settle({unit}=...)", f"none of its limits counts {unit}.{fix}")
        others = [rule for rule in rules if rule.weighted and not (rule.unit and singular(rule.unit) in costs)]
        if cost is not None and not others:
            fix = "Give the Limit, or acquire(), an estimate, as in cost=1."
            self._log("settle()", f"none of its limits has a cost. {fix}")
        elif cost is not None and (len({rule.cost for rule in others}) > 1 or len(units_of(others)) > 1):
            fix = "Give each Limit a unit, and name it, as in settle(tokens=6000, cents=3)."
            self._log("settle()", f"its limits count different things. {fix}")
            cost = None

        def real_cost(rule: Rule) -> float | None:
            return costs.get(rule.unit and singular(rule.unit), cost if rule.weighted else None)

        self._replace_costs(real_cost)

    def refund(self) -> None:
        self._replace_costs(lambda rule: 0)

    def _replace_costs(self, real_cost: Callable[[Rule], float | None]) -> None:
        changes, settled = [], self._settled.copy()
        for change in self._changes():
            name, real = (change.key, change.rule.id), real_cost(change.rule)
            if real is not None and (extra := real - settled.get(name, change.rule.cost)):
                change.refund, change.charge, settled[name] = max(-extra, 0), max(extra, 0), real
                changes.append(change)
        if self._corrections.send(changes):
            self._settled = settled

    def observe(self, quotas: list[Quota], limiter: LimiterName | None) -> None:
        claims = self._claims_of(limiter, "observe()")
        known = [quota for quota in quotas if quota.left is not None and quota.seconds is not None][:_MOST_QUOTAS]
        if not (claims and known and self._grant):
            return
        totals = {(each.key, each.rule.id): each.total for each in self._changes()}
        readings: list[dict[str, object]] = []
        for quota, key, rule in limits_for(claims, known):
            # A reset "in 0 seconds" has been rounded down.
            reading = {"name": quota.name, "limit": quota.limit, "left": quota.left, "resets_in": quota.seconds or 1}
            reading |= {"key": key, "rule": rule.id, "unit": rule.unit, "total": totals[key, rule.id]}
            readings.append({name: value for name, value in reading.items() if value is not None})
        if not readings:
            fix = "Tokens go to a Limit with unit='tokens', and requests to one with no cost."
            self._log("observe()", f"none of its limits counts what the headers do. {fix}")
            return
        # It is not repeated after an outage, by when it would be out of date.
        request = Correct(readings=readings, started=self._grant.now)
        self._corrections.attempt(partial(request.run, self._corrections.store))

    def pause(self, retry: RetryAfter) -> tuple[list[str], bool]:
        """Do what the exception asks. Returns the keys that it pauses, and whether the store has heard yet."""
        keys = keys_to_pause(self._claims_of(retry.limiter, "RetryAfter"), retry.delay)
        is_paused = bool(keys) and self._corrections.pause(keys, retry.delay)
        # This comes second, or what it frees could start before the pause.
        if retry.refund:
            self.refund()
        return keys, is_paused

    def _claims_of(self, limiter: LimiterName | None, call: str) -> list[RateClaim]:
        claims = [claim for claim in self._claims if isinstance(claim, RateClaim)]
        chosen = [claim for claim in claims if limiter is None or limiter in claim.limiters]
        if claims and not chosen:
            hint = values.suggestion(str(limiter), {name for claim in claims for name in claim.limiters})
            self._log(call, f"none of its limits comes from the limiter {limiter!r}.{hint}")
        return chosen

    def _changes(self) -> Iterator[Change]:
        """A change for each rule, which so far changes nothing."""
        if self._grant:
            for key, index, rule in rules_of(self._claims):
                # The receipts are followed by the totals.
                receipts = self._grant.receipts[key]
                yield Change(key, rule, receipts[index], 0, 0, receipts[len(receipts) // 2 + index])

    def _log(self, call: str, reason: str) -> None:
        self._corrections.log_once(f"{call} changed nothing for {self._owner!r}, because {reason}")

    @classmethod
    def running(cls, call: str) -> "Charges | None":
        """Those of the message whose actor makes this call, if it is one's."""
        charges = _running.get()
        if charges and charges._thread == threading.get_ident():
            return charges
        thread = threading.current_thread()
        if charges and charges._thread and not _has_only_inherited(thread):
            return charges
        # Dramatiq's threads also run actors that have no guards, and a program may call an actor directly.
        runs_actors = thread is threading.main_thread() or type(thread).__module__.startswith("dramatiq.")
        if cls._workers_corrections and (charges or not runs_actors):
            cls._workers_corrections.log_once(
                f"{call} changed nothing, because it was called on a thread or in a task that is not a running "
                "message's. Call it in the actor itself, or pass the work on with contextvars.copy_context().run."
            )
        return None


#: The charges of the message that this thread runs. An async actor's task inherits them.
_running: ContextVar[Charges | None] = ContextVar("dramatiq_guards_charges", default=None)
_mark: ContextVar[object] = ContextVar("dramatiq_guards_mark")


def _has_only_inherited(thread: threading.Thread) -> bool:
    """From Python 3.14, a pool's thread may keep the context of the message that made it, whoever it works for."""
    _mark.set(mark := object())
    return (getattr(thread, "_context", None) or {}).get(_mark) is mark


def real_costs(cost: float | None, by_unit: dict[str, float]) -> tuple[float | None, dict[str, float]]:
    """The arguments of ``settle()``, checked."""
    if cost is not None or not by_unit:
        cost = values.explained(parse_cost, cost, "The cost given to settle()")
    return cost, {unit: values.explained(parse_cost, each, f"settle()'s {unit}") for unit, each in by_unit.items()}


def settle(cost: float | None = None, **by_unit: float) -> None:
    """Replace this message's estimated costs with the real ones, as in ``settle(tokens=6000, cents=3)``.

    A bare cost is for the limits that have a ``cost``. It does nothing when the actor is called directly.
    """
    costs = real_costs(cost, by_unit)
    if charges := Charges.running("settle()"):
        charges.settle(*costs)


def observe(headers: Headers, *, limiter: str | Enum | None = None) -> None:
    """Keep all starts on this message's limits within what a response's headers say is left.

    It does nothing when the actor is called directly.
    """
    quotas, name = quotas_in(headers), optional_limiter(limiter)
    if charges := Charges.running("observe()"):
        charges.observe(quotas, name)
