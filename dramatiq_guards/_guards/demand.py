"""What one guard asks of one actor. Each guard has a subclass of ``Demand``."""

from typing import NamedTuple

from dramatiq import MessageProxy

from .._config.keys import KeyPattern
from .._config.options import Options
from .._config.parameters import Reader
from .._config.policies import DROP, WAIT, Policy, policy
from .._lines.claims import Claim
from .._lines.store import Store
from .kinds import Kind


class Sending(NamedTuple):
    """The circumstances of a new send."""

    store: Store
    delay: int
    #: Whether the message is part of a pipeline or a group.
    is_composed: bool
    #: That of the execution that sends it, if any.
    token: str | None
    #: Whether the user's code enqueues a message that has been sent before, such as a dead letter.
    is_again: bool


class Return(NamedTuple):
    """How a message will come back: after a delay, or from a line, where it has this id."""

    delay: int | None = None
    waiter: str | None = None


class Demand:
    """What one guard asks of one actor's messages."""

    kind: Kind
    #: Whether a message may wait for it with no attempt left.
    spares_last_attempt = False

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
