"""The guard for unique jobs: sends of one key collapse into one run.

docs/unique.md tells how, sends.lua describes what the store keeps, and collapsing.lua decides.
"""

import hashlib
import inspect
import pickle
import string
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from dramatiq import Message, MessageProxy
from msgspec import Struct

from ..._config import Options, values
from ..._config.errors import ConfigurationError
from ..._config.events import logger
from ..._config.keys import KeyPattern, actor_scope, printable, scoped_key
from ..._config.parameters import Parameters, Reader
from ..._dramatiq import is_composing
from ..._dramatiq.history import History, add_history, has_run, history_of
from ..._dramatiq.libraries import callbacks_of
from ..._lines.claims import Claim
from ..._store import Request, Store
from .. import UNIQUE, ActorGuard
from ..lock import LockClaim

#: The default of ``debounce_max_wait``, in quiet periods.
_QUIET_PERIODS = 10
#: What ``compare`` writes on a delivery: the key at which it gives way, or how many have given way to it.
_GIVES_WAY_AT, _REPLACES = "guards_gives_way_at", "guards_replaces"
#: In seconds. Under a flood there is always a newer send, so now and then one must go on to the store.
_LONGEST_COMPARISON = 0.1


class Send(Struct, frozen=True, omit_defaults=True):
    """A send's place among those of its key."""

    number: int
    #: Only the numbers of one series are sure to be in order.
    series: int = msgspec.field(name="era")
    #: By the store's clock: when it is due if it has a delay, and otherwise when its burst began.
    since: int
    #: Whether its message was enqueued again, and so has the number of its first send.
    again: bool = False


class Numbered(Struct):
    """The store's reply to a send. The defaults stand if the key's state is damaged or the store is down."""

    send: Send | None = None
    during_run: bool = False


class SendRecord(Struct, array_like=True, omit_defaults=True):
    """What the store said of a send, as its message's history has it. If the store was down, there is only the key."""

    key: str
    send: Send | None = None
    #: With ``unique_until="end"``, whether a run of its key had started and not ended.
    during_run: bool = False

    @classmethod
    def of(cls, message: Message[object] | MessageProxy) -> "SendRecord | None":
        written = history_of(message.options).get("send")
        return msgspec.convert(written, cls) if written else None


class Unique(Request):
    """What collapsing.lua is told of a message that asks to start."""

    key: str
    send: Send | None = None
    debounce: int | None = None
    max_wait: int | None = None
    #: Whether the message should have a number, but the store was down or its key has changed.
    unnumbered: bool = False
    #: How many older sends have given way to it in its worker. They end with no request of their own.
    replaces: int = 0


class NumberSend(Request):
    key: str
    delay: int
    debounce: int
    #: Whether sends during a run are dropped.
    until_end: bool
    #: If a running job sends the message, that job's token.
    token: str | None = None
    #: For a message that is enqueued again.
    first_number: int | None = None


class FollowSend(Request):
    """What became of a message. With neither ``back_in`` nor ``origin``, it has ended for good."""

    key: str
    id: str
    send: Send | None = None
    back_in: int | None = None
    #: That of its waiter, if it is back in line.
    origin: str | None = None


class UniqueClaim(LockClaim, frozen=True, tag="lock"):
    """To the store's lines, it is a lock like any other."""

    kind = "unique"


class UniqueGuard(ActorGuard):
    kind, option = UNIQUE, "unique_key"
    spares_last_attempt = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._actor, self._scope = options.actor, actor_scope(options.actor.actor_name)
        self._until_end = options["unique_until"] == "end"
        self._debounce: int | None = options["debounce"] or None
        self._max_wait = _max_wait(options)
        self._key = options.compiled("unique_key", partial(_key_reader, options))
        self._has_fixed_priority = not callable(options["wait_priority"])
        #: The newest send of each key among those that were fetched lately.
        self._newest: list[MessageProxy] = []
        self._compared_since = 0.0
        key = options["unique_key"]
        self.key_patterns = {KeyPattern(self._scope + ":", True) if key is True else KeyPattern.of(key, self._scope)}

    def _key_of(self, message: MessageProxy) -> str | None:
        value = self._key(message)
        return None if value is None else UNIQUE.key(scoped_key(self._scope, value))

    def claims(self, message: MessageProxy) -> list[Claim]:
        key = self._key_of(message)
        return [UniqueClaim(key, True, 1)] if key else []

    def before_send(self, message: Message[Any], store: Store, delay: int, token: str | None, is_again: bool) -> None:
        """Have the store number a new send, and write its answer in the message.

        Parameters:
          token: If a running job sends the message, that job's token.
          is_again: Whether the user's code enqueues a message that has been sent before, such as a dead letter.
        """
        key = self._key_to_number(message)
        # A message that is sent again keeps its number, or its old arguments would replace those of later sends.
        first = _send_of(message, key) if key and is_again else None
        if key and (first or not is_again):
            request = NumberSend(key, max(delay, 0), self._debounce or 0, self._until_end, token)
            request.first_number = first.number if first else None
            reply = store.health.ask_unless_down(store.run, "number_send", request, Numbered) or Numbered()
            add_history(
                message.options, History(send=msgspec.to_builtins(SendRecord(key, reply.send, reply.during_run)))
            )
        else:
            history_of(message.options).pop("send", None)

    def _key_to_number(self, message: Message[Any]) -> str | None:
        """A message that others go on from has none, since it must not give way."""
        if is_composing() or callbacks_of(message.options) or callbacks_of(self._actor.options):
            return None
        try:
            # The key must be the one that a worker will work out, from the arguments as they arrive.
            return self._key_of(MessageProxy(Message.decode(message.encode())))
        except Exception as error:
            # The worker meets the same error, where it counts as the actor's.
            logger.debug("Message %r has no unique key: %s", message.message_id, type(error).__name__)
            return None

    def compare(self, batch: list[MessageProxy]) -> None:
        """Note which give way to a newer one in this worker. Otherwise each would go round the queue to wait for it.

        The store must hear from a retry, and from one that may have a more urgent priority to pass on.
        """
        if time.monotonic() > self._compared_since + _LONGEST_COMPARISON:
            self._newest, self._compared_since = [], time.monotonic()
        alike: dict[tuple[str, int, str], dict[int, MessageProxy]] = {}
        for message in self._newest + batch if self._has_fixed_priority else ():
            record, options = SendRecord.of(message), message.options
            is_fresh = not (has_run(options) or _GIVES_WAY_AT in vars(message))
            if is_fresh and record and (send := record.send) and not (send.again or record.during_run):
                urgency = f"{options.get('wait_priority')} {options.get('broker_priority')}"
                alike.setdefault((record.key, send.series, urgency), {})[send.number] = message
        self._newest = []
        for (key, _, _), by_number in alike.items():
            self._newest.append(newest := by_number.pop(max(by_number)))
            replaces = vars(newest).get(_REPLACES, 0)
            for older in map(vars, by_number.values()):
                # A thread may have come for it since, and written an empty key.
                if older.setdefault(_GIVES_WAY_AT, key):
                    replaces += 1 + older.get(_REPLACES, 0)
            vars(newest)[_REPLACES] = replaces

    def gives_way(self, message: MessageProxy, claim: Claim) -> bool:
        return bool(vars(message).setdefault(_GIVES_WAY_AT, "") == claim.key)

    def turn_away(self, message: MessageProxy) -> str | None:
        """The key whose run was going on when the message was sent, if it is to be dropped for that."""
        record = SendRecord.of(message)
        return record.key if record and record.during_run else None

    def unique(self, message: MessageProxy, claim: Claim) -> Unique:
        send = _send_of(message, claim.key)
        unnumbered = send is None and "send" in history_of(message.options)
        return Unique(claim.key, send, self._debounce, self._max_wait, unnumbered, vars(message).pop(_REPLACES, 0))

    def after_delivery(
        self, message: MessageProxy, claim: Claim, store: Store, back_in: int | None, origin: str | None
    ) -> None:
        id, send = printable(str(message.message_id)), _send_of(message, claim.key)
        store.run("follow_send", FollowSend(claim.key, id, send, back_in, origin), object)


def _send_of(message: Message[Any] | MessageProxy, key: str) -> Send | None:
    """A deploy may have changed the key since the send, and then its number says nothing."""
    record = SendRecord.of(message)
    return record.send if record and record.key == key else None


def _key_reader(options: Options, key: Any) -> Reader[str | None]:
    if key is True:
        return _all_arguments(options.parameters)
    read = options.key("unique_key", key)
    return read if callable(key) else _unambiguous(key, read, options.parameters.key)


def _max_wait(options: Options) -> int | None:
    debounce, longest = options["debounce"], options["debounce_max_wait"]
    if not debounce:
        return None
    if longest and longest < debounce and "debounce_max_wait" in options.given:
        raise ConfigurationError(
            f"{options.where('debounce_max_wait')} is {values.duration_text(longest)}, which is shorter than its "
            f"debounce of {values.duration_text(debounce)}. Make it at least as long, or leave it out."
        )
    return int(max(longest or debounce * _QUIET_PERIODS, debounce))


# Keys that different arguments never share by accident.


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


def _normal(value: Any) -> str:
    """Text that equal values share. JSON makes a list of a tuple, so those are equal here."""
    value = values.plain(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return ascii(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_normal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{_normal(name)}:{_normal(item)}" for name, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return f"<{','.join(sorted(map(_normal, value)))}>"
    # Another encoder may carry any object, and an object's text need not tell it from others.
    return f"({pickle.dumps(value, 4).hex()})"


def _all_arguments(parameters: Parameters) -> Reader[str]:
    """The key is a digest, because keys are shown to operators and arguments are not."""
    signature, defaults = inspect.Signature(list(parameters.declared.values())), {}
    for name, parameter in parameters.declared.items():
        if parameter.default is not parameter.empty:
            # No message can carry a default that cannot be pickled.
            with suppress(Exception):
                defaults[name] = _normal(parameter.default)

    def read(message: MessageProxy) -> str:
        given = signature.bind(*message.args, **message.kwargs).arguments
        # Defaults are left out, so a new parameter that has one changes no key.
        return _digest(sorted({name: _normal(value) for name, value in given.items()}.items() - defaults.items()))

    return read


def _unambiguous(template: str, render: Reader[Any], read_field: Callable[[str], Reader[Any]]) -> Reader[Any]:
    """Where the text between two fields does not show which of them is which, a digest of the fields follows."""
    fields: list[Reader[Any]] = []
    # A separator is the set of characters between two fields. It is clear if it has one that no field has.
    separators, between = [], ""
    for text, name, spec, conversion in string.Formatter().parse(template):
        between += text
        if name is not None:
            separators += [set(between)] if fields else []
            converted = f"{name}!{conversion}" if conversion else name
            fields.append(read_field(f"{{{converted}:{spec}}}"))
            between = ""

    def read(message: MessageProxy) -> Any:
        key, texts = render(message), [field(message) for field in fields]
        characters = set("".join(texts))
        return key if all(separator - characters for separator in separators) else f"{key}#{_digest(texts)}"

    return read if separators else render
