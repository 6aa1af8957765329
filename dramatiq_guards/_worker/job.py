"""The facts about one delivery of a guarded message."""

import base64
import hashlib
import os
from functools import cached_property
from typing import Any

from dramatiq import Message, MessageProxy

from .._config.events import EventKind, GuardEvent
from .._config.schema import NOTE
from .._dramatiq.note import Note, note_of, with_note
from .._guards.kinds import split_key
from .._lines.claims import Claim
from .._lines.requests import Arrival, Needs
from .._lines.routes import Route
from .._store.runner import FORMAT
from .attempts import Attempts
from .line import TakenMessage
from .needs import arrival_of, claims_of, needs_of
from .order import Standing
from .plan import Plan
from .runtime import Runtime


class Job:
    claims: list[Claim] = []
    standing: Standing | None = None

    def __init__(self, runtime: Runtime, plan: Plan, message: MessageProxy) -> None:
        self.runtime, self.plan, self.message = runtime, plan, message
        self.options = options = message.options
        self.attempts = Attempts(plan.actor, options)
        # What belongs to this wait is taken off the note, so that a later retry does not inherit it.
        self.note = note = note_of(options)
        self.ticket, self._origin = note.pop("ticket", None), note.pop("id", None)
        self.remaining, self.has_paid = note.pop("remaining", 0), note.pop("paid", False)
        self.taken = message if isinstance(message, TakenMessage) else None
        if self.taken:
            self.token, self.ticket, self._origin = self.taken.token, self.taken.waiter.ticket, self.taken.waiter.origin
            self.attempts.sync(self.taken.waiter.grant.now)
        else:
            self.token = runtime.new_token()

    def work_out_claims(self) -> None:
        """This runs the user's callables, which may raise."""
        self.plan = plan = self.plan.for_message(self.options)
        if plan.has_deadline:
            self.attempts.deadline = plan.deadline(self.message)
        self.claims = claims_of(plan, self.message)
        if plan.standing:
            self.standing = plan.standing(self.message)

    @cached_property
    def route(self) -> Route:
        return self.runtime.placement.route(self.message.queue_name, self.message.actor_name)

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.plan, self.message, self.claims, self.route, self.attempts.deadline, self.standing)

    @cached_property
    def origin(self) -> str:
        if self._origin:
            return self._origin
        # A Redis broker names each enqueue, so one that is delivered twice takes only one place.
        enqueue_id = self.options.get("redis_message_id")
        unique = hashlib.blake2b(enqueue_id.encode(), digest_size=9).digest() if enqueue_id else os.urandom(9)
        return base64.b64encode(unique).decode()

    def arrival(self) -> Arrival:
        arrival = arrival_of(self.message, self.origin, self.route)
        arrival.ticket = self.ticket
        arrival.copied = self.taken.waiter.copied if self.taken else self.runtime.waits_in_broker
        return arrival

    def next_message(self, note: Note, *, costs_attempt: bool) -> Message[Any]:
        """The message as it will come back after a wait or a release, with these additions to its note."""
        counted = costs_attempt and self.plan.options["count_releases"]
        return with_note(self.message, self.note | note, attempts=self.attempts.number + counted)

    def remember(self, note: Note) -> None:
        """Keep something for later attempts."""
        self.note.update(note | Note(v=FORMAT))
        self.options[NOTE] = self.note

    def report(self, kind: EventKind, key: str | None = None, *, as_error: bool = False, **details: Any) -> None:
        claim_kind, name = split_key(key) if key else (None, None)
        guard, message = claim_kind.guard if claim_kind else None, self.message
        event = GuardEvent(kind, guard, message.actor_name, name, message.message_id, self.attempts.number, **details)
        self.runtime.reporter.report(event, as_error=as_error)
