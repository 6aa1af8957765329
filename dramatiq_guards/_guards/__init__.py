"""One folder a guard: the claims that its options make, and the Lua that takes them."""

from typing import NamedTuple

from dramatiq import MessageProxy

from .._config import Options
from .._config.events import EventKind
from .._config.keys import KeyPattern
from .._config.parameters import Reader
from .._config.policies import DROP, WAIT, Policy, policy
from .._lines.claims import Claim


class Kind(NamedTuple):
    #: How its keys start.
    name: str
    #: The guard's class name, as events and ``status`` show it.
    guard: str
    #: What else an operator may call it.
    spellings: tuple[str, ...] = ()
    #: The event for a message that it blocks.
    blocked_event: EventKind | None = None
    #: Whether its keys are locks.
    has_holders: bool = False
    #: What operators read, after its guard's name, of a message that it keeps for a fixed time.
    asleep_text: str = "has released it for a fixed time"

    def key(self, name: str) -> str:
        return f"{self.name}:{name}"


RATE = Kind("rate", "RateLimited", ("ratelimit", "limit", "quota"), "limit_exceeded")
CIRCUIT = Kind("circuit", "ThrottlesExceptions", ("exception", "exceptions"))
LOCK = Kind("lock", "WithoutOverlapping", ("overlap",), "overlap", has_holders=True)
UNIQUE = Kind("unique", "Unique", ("debounce",), has_holders=True, asleep_text="holds it until its sends have paused")
KINDS = {kind.name: kind for kind in (RATE, CIRCUIT, LOCK, UNIQUE)}
#: Messages also wait under kinds of key that belong to no guard.
SLEEP, UNREADABLE, THREADS = Kind("sleep", "RetryAfter"), Kind("unreadable", "Unreadable"), Kind("threads", "Threads")


def split_key(key: str) -> tuple[Kind | None, str]:
    """A key's kind, if it is a guard's, and the name that operators see."""
    kind, _, name = key.partition(":")
    return KINDS.get(kind), name


class ActorGuard:
    """One guard on one actor: it reads the actor's options once, and then gives each message's claims."""

    kind: Kind
    #: The actor option that turns it on.
    option: str
    #: Whether a message may wait for it with no attempt left.
    spares_last_attempt = False

    def __init__(self, options: Options, release: str | None = None) -> None:
        self.policy: Reader[Policy] = options.reader(release, policy) if release else lambda message: WAIT
        #: The keys that it may claim, as far as is known before a message comes.
        self.key_patterns: set[KeyPattern] = set()
        #: The same keys' limits, where no callable chooses them. Operators change these with ``set``.
        self.declared: dict[KeyPattern, Claim] = {}
        self.always_waits = not release or options[release] is WAIT
        self.always_drops = bool(release and options[release] is DROP)
        self.may_wait = self.always_waits or callable(options[release or ""])

    def claims(self, message: MessageProxy) -> list[Claim]:
        raise NotImplementedError
