"""The kinds of claim. Each guard registers its own, so that no other file has to list them."""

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

    def register(self) -> "Kind":
        KINDS[self.name] = self
        return self

    def key(self, name: str) -> str:
        return f"{self.name}:{name}"


KINDS: dict[str, Kind] = {}


def split_key(key: str) -> tuple[Kind | None, str]:
    """A key's kind, if it is a guard's, and the name that operators see."""
    kind, _, name = key.partition(":")
    return KINDS.get(kind), name


#: Messages also wait under two kinds of key that belong to no guard.
SLEEP, UNREADABLE = Kind("sleep", "RetryAfter"), Kind("unreadable", "Unreadable")
