"""Taking waiting messages out of the store: for good, or back to the broker."""

import secrets
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from .._config.errors import ScriptError
from .._config.events import logger
from .._dramatiq.brokers import resend
from .._dramatiq.history import History, decoded, with_more_history
from .._dramatiq.libraries import show_as_purged
from .._lines import Done, Step, Taken
from .._lines.claims import broker_prefix
from .._store.clients import pattern_for
from .._worker.gate import Gate
from .operator import Operator, batches, operator_of
from .records import name_for
from .selection import Progress, Selection

#: How many one script removes, so that it stays short.
_AT_ONCE = 10


class _Released(Struct):
    name: str
    #: Nothing if there is nothing to send, as when it has a safety copy.
    taken: Taken | None = None


def _names(operator: Operator, ids: list[str]) -> list[str]:
    """One waiter for each time that an id is given. A message that was delivered twice may have two."""
    if not operator.read([("EXISTS", operator.lines + "twins")])[0]:
        return list(map(name_for, ids))
    waiting = {id: [each.name for each in operator.find(id) if each.state != "taken"] for id in ids}
    return [waiting[id].pop(0) for id in ids if waiting[id]]


def find(gate: Gate, selection: Selection, progress: Progress | None) -> list[str]:
    """All are found before any is removed, because a released message may be back in line at once."""
    # A selection cannot see waiters of formats 1 and 2.
    gate.runtime.review.upgrade()
    operator, salvaged = operator_of(gate), _salvaged(gate)
    waiters = (match.waiter for match in selection.oldest_first(None if selection.is_everything else progress))
    found = {each.name: each.id for each in waiters}
    if selection.is_everything:
        lost = salvaged.names_in("bodies") + (operator.names_in("bodies") if _is_damaged(operator) else [])
        # A message whose record is lost goes by its name.
        found |= {name: name for name in lost if name not in found}
    return list(found.values())


def purge(gate: Gate, ids: Sequence[str], progress: Progress | None) -> int:
    operator, count, done = operator_of(gate), 0, 0
    for batch in batches(ids, _AT_ONCE):
        purged = operator.steer("purge", _names(operator, batch))
        show_as_purged(gate.broker, purged)
        count, done = count + len(purged), done + len(batch)
        if progress:
            progress(done, len(ids))
    return count


def release(gate: Gate, ids: Sequence[str], progress: Progress | None) -> int:
    operator, count, done = operator_of(gate), 0, 0
    is_damaged = _is_damaged(operator)
    try:
        for batch in batches([] if is_damaged else ids, _AT_ONCE):
            count, done = count + _release_some(gate, operator, _names(operator, batch)), done + len(batch)
            if progress:
                progress(done, len(ids))
    except ScriptError:
        is_damaged = True
    if is_damaged:
        logger.warning("The guards' lines are damaged, so every waiting message goes back to its broker.")
        operator.steer("salvage", [""], pattern=pattern_for(operator.lines))
    return count + _release_salvaged(gate)


def _release_some(gate: Gate, operator: Operator, names: list[str]) -> int:
    answers = operator.steer("release", names, token=secrets.token_urlsafe(9), keeps_order=gate.settings["enabled"])
    released = msgspec.convert(answers, list[_Released], strict=False)
    taken = {each.name: each.taken for each in released if each.taken}
    done = []
    try:
        for waiter, body in zip(taken.values(), operator.bodies(list(taken)), strict=True):
            if _send(gate, body, waiter.ticket, waiter.first_waited, is_free=waiter.free):
                done.append(Done(waiter.token, waiter.id, waiter.origin, copied=False, unused=False))
    finally:
        unsent = {waiter.token for waiter in taken.values()} - {each.token for each in done}
        Step(done=done, returned=list(unsent)).run(gate.runtime.store)
    return len(released) - len(unsent)


def _send(gate: Gate, body: bytes | None, ticket: int | None, first_waited: int | None, *, is_free: bool) -> bool:
    if message := decoded(body or b"", counts_attempt=not is_free):
        history = History(early=True)
        if ticket:
            history["ticket"] = ticket
        if first_waited:
            history["first_waited"] = first_waited
        resend(gate.broker, with_more_history(message, history))
    return message is not None


def _is_damaged(operator: Operator) -> bool:
    return bool(operator.steer("find_damage", ["lines"]))


def _salvaged(gate: Gate) -> Operator:
    return Operator(gate.runtime.store, salvaged=True)


def _release_salvaged(gate: Gate) -> int:
    """Another broker that shares the store keeps its messages here until its own ``release``."""
    salvaged, own, count = _salvaged(gate), broker_prefix(gate.runtime.placement.broker_name), 0
    names = salvaged.names_in("bodies")
    waiters = {waiter.name: waiter for waiter in salvaged.waiters(names)}
    names.sort(key=lambda name: waiters[name].ticket if name in waiters else 0)
    for name, body in zip(names, salvaged.bodies(names), strict=True):
        waiter, message = waiters.get(name), decoded(body or b"")
        if waiter.address.startswith(own) if waiter else message and message.actor_name in gate.broker.actors:
            # Workers send their safety copies again when they find that the lines have gone.
            if not (waiter and waiter.copied):
                _send(gate, body, waiter.ticket if waiter else None, None, is_free=not waiter or waiter.free)
            salvaged.steer("forget_salvaged", [name])
            count += 1
    return count
