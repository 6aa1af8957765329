"""The store: requests to the Lua scripts, and whether they are getting through."""

import json
import time
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any, NamedTuple, TypeVar

import redis

from .._errors import StoreError
from .claims import Claim
from .connection import REDIS_ERRORS, Client, Connections, Sender
from .scripts import script

T = TypeVar("T")

#: The version of everything that is stored: it is part of each key's name and each message's note.
FORMAT = 1

#: A store that refuses writes still answers reads, so its outage ends only after this long without a refusal.
_QUIET_SECONDS = 10
#: After an outage in which leases may have ended, their holders get this long to take them again.
_HEAD_START_SECONDS = 1

Reply = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


class Call(NamedTuple):
    """A message whose turn has come. The store keeps it until it gets the receipt."""

    id: str
    call: int
    ticket: int | None
    message: bytes

    def receipt(self, outcome: str) -> dict[str, Any]:
        return {"id": self.id, "call": self.call, "outcome": outcome}


class Totals(NamedTuple):
    waiting_by_actor: dict[str, int]
    open_circuits: int
    #: In how many milliseconds the dispatcher next has work.
    next_timer: float | None


class Store:
    def __init__(self, client: Client, *, prefix: str, lease: int, lead: int, warm_up: int = 0) -> None:
        self.prefix = f"{{{prefix}}}:v{FORMAT}:"
        self._encoded_prefix, self.lease = self.prefix.encode(), lease
        self._connections = Connections(client, self.prefix)
        self._constants = f'"lease":{lease},"lead":{lead},"warm_up":{warm_up}'
        #: What the last request failed with, until the store is fit for admissions again.
        self.error: StoreError | None = None
        self.failures = 0
        self._back_since: float | None = None
        self.outage_began: float | None = None
        self._outage_lasts_until = 0.0
        #: Told when an outage begins, and with ``None`` when it ends.
        self.on_outage: Callable[[StoreError | None], None] = lambda error: None
        #: Told in how many milliseconds the dispatcher will have work.
        self.on_due: Callable[[float], None] = lambda due_in: None

    def ask(self, name: str, claims: Sequence[Claim] = (), message: bytes = b"", **fields: Any) -> Reply:
        """Run a script. A name is ``script`` or ``script.operation``. A field that is ``None`` is left out."""
        name, _, operation = name.partition(".")
        request = f'{self._constants},"claims":[{",".join([claim.encoded for claim in claims])}]'
        if operation:
            fields["operation"] = operation
        for field, value in fields.items():
            if value is not None:
                request += f',"{field}":{quote(value) if type(value) is str else _encode(value)}'
        raw = self._send(Sender.evaluate, script(name), self._encoded_prefix, request, message)
        reply: Reply = _decode((raw if isinstance(raw, bytes) else raw[0]).decode())[0]
        if "calls" in reply:
            reply["calls"] = [
                Call(call["id"], int(call["call"]), call.get("ticket") and int(call["ticket"]), stored)
                for call, stored in zip(reply["calls"], raw[1:], strict=True)
            ]
        if "due_in" in reply:
            self.on_due(reply["due_in"])
        return reply

    def listen(self, waiter_id: str, milliseconds: int) -> None:
        """Block until the lock that this waiter is next for comes free, or the time is up."""
        bell = f"{self.prefix}bell:{waiter_id}"
        self._send(Sender.command, b"BLPOP", bell.encode(), b"%.3f" % (milliseconds / 1000))

    def totals(self) -> Totals:
        reply = self.ask("inspect.totals")
        pairs = list(reply["actors"])
        waiting = dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))
        return Totals(waiting, int(reply["open_circuits"]), reply.get("next_timer"))

    def close(self) -> None:
        self._connections.close()

    def _send(self, exchange: Callable[..., T], *arguments: Any) -> T:
        try:
            reply = self._connections.use(exchange, *arguments)
        except REDIS_ERRORS as cause:
            self.error = error = StoreError(f"{type(cause).__name__}: {cause}")
            self.failures, self._back_since = self.failures + 1, None
            error.unreachable = not isinstance(cause, redis.ResponseError)
            if not error.unreachable:
                self._outage_lasts_until = time.monotonic() + _QUIET_SECONDS
            if self.outage_began is None:
                self.outage_began = time.monotonic()
                self.on_outage(error)
            raise error from cause
        if (began := self.outage_began) is not None:
            self._recover(began, time.monotonic())
        return reply

    def _recover(self, began: float, now: float) -> None:
        back_since = self._back_since = self._back_since or now
        if back_since - began > self.lease / 3000 and now < back_since + _HEAD_START_SECONDS:
            return
        self.error = None
        if now >= self._outage_lasts_until:
            self.outage_began = None
            self.on_outage(None)
