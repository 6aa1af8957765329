"""The totals over all waiters and circuits, for metrics and for operators. Times are in milliseconds."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec

from .._store import Store
from .claims import BROKER_LENGTH


class Totals(NamedTuple):
    now: int
    open_circuits: int
    waiting_by_actor: Counter[str]
    #: The timers that are due for each actor's queue. A line has one, however long it is.
    due_by_actor: Counter[str]
    #: How long each actor's oldest waiter has waited, and its longest open circuit has been open.
    oldest_by_actor: dict[str, int]
    open_for_by_actor: dict[str, int]


def pairs(reply: Any) -> list[tuple[str, float]]:
    """The fields of a hash of numbers, or the members of a sorted set, in any shape that Redis gives them."""
    if isinstance(reply, dict):
        reply = reply.items()
    elif reply and not isinstance(reply[0], list):
        reply = zip(reply[::2], reply[1::2], strict=True)
    return [(name.decode(), float(number)) for name, number in reply]


def milliseconds(time: list[bytes]) -> int:
    """For the answer to TIME."""
    return int(time[0]) * 1000 + int(time[1]) // 1000


def time_of_ticket(ticket: float) -> int:
    """The reverse of `ranks.ticket_at`."""
    return 1_735_689_600_000 + int(ticket // 100)


def read_totals(store: Store) -> Totals:
    v1, v3 = store.prefix + "v1:", store.prefix + "v3:"
    # Waiters of formats 1 and 2 are counted in `v1:actors` until they have been migrated.
    time, counted, old = store.read([("TIME",), ("HGETALL", v3 + "actors"), ("HGETALL", v1 + "actors")])
    now, counts = milliseconds(time), pairs(counted)
    open_circuits, *firsts = store.read(
        [("ZCOUNT", v1 + "open", now, "+inf")]
        + [("ZRANGE", f"{v3}ages:{actor}", 0, 0, "WITHSCORES") for actor, _ in counts]
    )
    waiting = Counter({actor: int(count) for actor, count in pairs(old)})
    oldest: dict[str, int] = {}
    oldest_waiters = []
    for (field, count), first in zip(counts, firsts, strict=True):
        actor = field[BROKER_LENGTH:]
        waiting[actor] += int(count)
        for name, ticket in pairs(first):
            oldest[actor] = max(oldest.get(actor, 0), now - time_of_ticket(ticket))
            oldest_waiters.append((name, actor))
    addresses = _field_of(store, "needs", _field_of(store, "waiters", oldest_waiters, "needs"), "address")
    timers = store.read([("ZCOUNT", f"{v3}due:{address}", "-inf", now) for address, _ in addresses])
    due: Counter[str] = Counter()
    for (_, actor), count in zip(addresses, timers, strict=True):
        due[actor] += min(count, waiting[actor])
    return Totals(now, open_circuits, waiting, due, oldest, _open_for(store, now))


def _field_of(store: Store, hash: str, named: list[tuple[str, str]], field: str) -> list[tuple[str, str]]:
    """Puts a field of its record in the place of each pair's name."""
    records = store.read([("HGET", f"{store.prefix}v3:{hash}", name) for name, _ in named])
    return [(msgspec.json.decode(text)[field], actor) for text, (_, actor) in zip(records, named, strict=True) if text]


def _open_for(store: Store, now: int) -> dict[str, int]:
    """By actor, how long the oldest of its open circuits has been open.

    An entry is an actor, a time and a key. One whose state was deleted is passed over, or an alert would never end.
    """
    open_for, start = {}, b"-"
    while entries := store.read([("ZRANGEBYLEX", store.prefix + "v2:openings", start, "+", "LIMIT", 0, 1)])[0]:
        actor, _, rest = entries[0].decode().partition("\n")
        since, key, start = int(rest[:14]), rest[14:], b"(" + entries[0]
        if b"%d" % since in (store.read([("MGET", f"{store.prefix}v1:state:{key}")])[0][0] or b""):
            # On to the next actor's first entry: a colon sorts after every digit.
            open_for[actor], start = max(0, now - since), f"({actor}\n:".encode()
    return open_for
