"""What gives an actor's messages their places in a line."""

from functools import partial
from typing import NamedTuple

from dramatiq import MessageProxy

from .._config.keys import printable
from .._config.options import Options
from .._config.parameters import Reader
from .._config.values import PRIORITY_BOUND, priority, weight


class Standing(NamedTuple):
    """One message's terms in a line. ``None`` leaves a term at its default."""

    priority: int | None = None
    weight: float | None = None
    #: The value of its ``fair_key``. Messages whose callable returns ``None`` are one tenant, with no name.
    tenant: str | None = None


def standing_reader(options: Options) -> Reader[Standing]:
    priority_of = options.reader("wait_priority", lambda value: None if value is None else priority(value))
    weight_of = options.reader("fair_weight", lambda value: None if value is None else weight(value))
    key_of = options["fair_key"] and options.compiled("fair_key", partial(options.key, "fair_key"))

    def read(message: MessageProxy) -> Standing:
        return Standing(priority_of(message), weight_of(message), key_of and printable(key_of(message) or ""))

    return read


def default_priority(options: Options) -> int:
    return max(-PRIORITY_BOUND, min(int(options.actor.priority), PRIORITY_BOUND))
