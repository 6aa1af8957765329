"""Taking waiting messages out of the store: for good, or back to the broker."""

from collections.abc import Sequence

from dramatiq import Message
from dramatiq.errors import DecodeError

from .._dramatiq.neighbours import show_as_purged
from .._dramatiq.note import Note, note_of, with_note
from .._dramatiq.sending import resend
from .._lines.requests import Done
from .._worker.gate import Gate
from .selection import Progress, Selection

#: How many one script deletes, so that it stays short.
_PURGED_AT_ONCE = 10


def purge(gate: Gate, ids: Sequence[str], progress: Progress | None) -> int:
    count = 0
    for first in range(0, len(ids), _PURGED_AT_ONCE):
        batch = ids[first : first + _PURGED_AT_ONCE]
        purged = gate.runtime.operator.purge(batch)
        show_as_purged(gate.broker, purged)
        count += len(purged)
        if progress:
            progress(first + len(batch), len(ids))
    return count


def release(gate: Gate, ids: Sequence[str], progress: Progress | None) -> int:
    count = 0
    for done, id in enumerate(ids, 1):
        count += _release_one(gate, id)
        if progress:
            progress(done, len(ids))
    return count


def find(gate: Gate, selection: Selection, progress: Progress | None) -> list[str]:
    """All are found before any is removed, because a released message may be back in line at once."""
    # A selection cannot see waiters of format 1.
    gate.runtime.review.upgrade()
    ids = [match.waiter.id for match in selection.oldest_first(None if selection.is_everything else progress)]
    if selection.is_everything:
        ids += gate.runtime.operator.list_strays()
    return list(dict.fromkeys(ids))


def _release_one(gate: Gate, id: str) -> bool:
    store, operator, token = gate.runtime.store, gate.runtime.operator, gate.runtime.new_token()
    reply = operator.release(id, token)
    taken, is_stray = reply.taken, not reply.has_record
    if not reply.body or not (taken or is_stray):
        # Either its safety copy stands for it now, or it has gone, or a worker has it.
        return reply.forgotten
    try:
        message = Message.decode(reply.body)
        place = Note(ticket=taken.ticket) if taken and taken.ticket else Note()
        message = with_note(message, note_of(message.options) | place | Note(early=True))
        resend(gate.broker, message)
    except Exception as error:
        store.give_back(token)
        if isinstance(error, DecodeError):
            return False
        raise
    if taken:
        store.acknowledge(Done(token, taken.id, taken.origin, copied=False, unused=False))
    else:
        operator.remove_stray(id)
    return True
