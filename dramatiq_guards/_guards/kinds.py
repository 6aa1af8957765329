"""The kinds of key."""

from typing import NamedTuple

from .._config.events import EventKind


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
