"""What one guard asks of one actor. Each guard has a subclass of ``Demand``, and the gate calls only that."""

from typing import Any, Literal, NamedTuple

from dramatiq import Message, MessageProxy

from .._config.events import EventKind
from .._config.keys import KeyPattern
from .._config.options import Options
from .._config.parameters import Reader
from .._config.policies import DROP, WAIT, Policy, Timed, policy
from .._lines.claims import Claim
from .._lines.requests import Request
from .._lines.store import Store
from .kinds import Kind


class Judgement(NamedTuple):
    """What a guard makes of an actor's exception."""

    action: Literal["count", "drop", "fail"]
    #: The key that it is counted on.
    key: str
    backoff: Timed = 0
    report: bool = False


class Sending(NamedTuple):
    """The circumstances of a new send."""

    store: Store
    delay: int
    #: Whether the message is part of a pipeline or a group.
    is_composed: bool
    #: That of the execution that sends it, if any.
    token: str | None


class Return(NamedTuple):
    """How a message will come back: after a delay, or from a line, where it has this id."""

    delay: int | None = None
    waiter: str | None = None


class Demand:
    """What one guard asks of one actor's messages."""

    kind: Kind
    #: Whether a message may wait for it with no attempt left.
    spares_last_attempt = False
    #: A run that lasts longer than this counts against its claim.
    slow_run: int | None = None
    #: Whether it has the hooks that track a message from its send to its end. Otherwise they are never called.
    tracks_messages = False

    def __init__(self, options: Options, release: str | None = None) -> None:
        self.policy: Reader[Policy] = options.reader(release, policy) if release else lambda message: WAIT
        #: The keys that it may claim, as far as is known before a message comes.
        self.key_patterns: set[KeyPattern] = set()
        #: The same keys' limits, where no callable chooses them. Operators change these with ``set``.
        self.declared: dict[KeyPattern, Claim] = {}
        #: The named limiters that it uses.
        self.limiter_names: set[str] = set()
        #: Likely mistakes in its options.
        self.warnings: list[str] = []
        self.always_waits = not release or options[release] is WAIT
        self.always_drops = bool(release and options[release] is DROP)
        self.may_wait = self.always_waits or callable(options[release or ""])

    def claims(self, message: MessageProxy) -> list[Claim]:
        raise NotImplementedError

    def judge(self, message: MessageProxy, claim: Claim, exception: BaseException) -> Judgement | None:
        return None

    def before_send(self, message: Message[Any], sending: Sending) -> None:
        """A new message is about to be enqueued. This may write in its note."""

    def turn_away(self, message: MessageProxy) -> tuple[str, EventKind] | None:
        """To drop a delivered message before its claims are worked out: the key and the event to report."""
        return None

    def unique(self, message: MessageProxy, claim: Claim) -> Request:
        """What the store looks at before the message's claims. Waiting for this claim costs no attempt."""
        raise NotImplementedError

    def after_delivery(self, message: MessageProxy, claim: Claim, back: Return | None, store: Store) -> None:
        """A delivery has ended in a way that the store has not seen. With no ``back``, it has ended for good."""
