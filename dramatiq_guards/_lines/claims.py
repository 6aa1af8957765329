"""Claims, as the store's scripts read them. Each guard has a subclass, and a Lua module of its kind's name."""

from typing import ClassVar

from msgspec import Struct


class Claim(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    """What a guard needs for one message."""

    kind: ClassVar[str]
    #: Whether the store may have to hear when the actor ends.
    needs_finish: ClassVar[bool] = True
    #: Whether it counts the actor's successes and failures.
    counts_runs: ClassVar[bool] = False

    #: The kind, a colon, and the name that operators see.
    key: str
    #: Whether the message's release policy may be to wait for it.
    waits: bool
