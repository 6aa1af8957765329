"""The options of one message: checked and encoded by its sender, and decoded by the worker."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

from . import values
from .calendar import calendar_of
from .errors import ConfigurationError
from .keys import PER_MESSAGE, literal
from .limits import LIMIT_KEYWORDS, Limit
from .locks import Overlap
from .policies import Action, Backoff, Jitter
from .schema import HISTORY, MESSAGE_OPTIONS, OPTIONS

#: How alike two names must be. One slip in "rate_limit" is above this, and "rate_limit_group" is below.
_NEAR_MISS = 0.88
_NEXT_STEP, _GROUP_CALLBACKS = "pipe_target", "group_completion_callbacks"
_LIMIT_FIELDS = {"rate", "weighted", *LIMIT_KEYWORDS}


def prepare_for_sending(options: dict[str, Any], other_options: Collection[str]) -> None:
    """Check and encode a new message's options in place, and those of the messages that it carries.

    A name in ``other_options`` belongs to some middleware, so it is never taken for a misspelling.
    """
    if not any(map(_may_concern_guards, options)):
        return
    if HISTORY in options or "retries" in options:
        # A worker has had this message, so there is no sender left to mend it.
        return encode_for_sending(options)
    for each in _with_carried(options):
        for name, value in each.items():
            if name in MESSAGE_OPTIONS:
                each[name] = values.explained(partial(_checked, name), value, f"The option {name} of a message")
            elif name in OPTIONS:
                if value is not None:
                    raise ConfigurationError(f"The option {name} cannot be given for one message. Put it on the actor.")
            elif (meant := _resembled(name)) and name not in other_options:
                raise ConfigurationError(
                    f"A message has the unknown option {name!r}. Did you mean {meant!r}? "
                    "If the option is your own, list it in a middleware's actor_options."
                )


def encode_for_sending(options: dict[str, Any]) -> None:
    """Encode in place and refuse nothing, for a message that a worker passes on."""
    if any(map(_may_concern_guards, options)):
        for each in _with_carried(options):
            for name in MESSAGE_OPTIONS.intersection(each):
                with suppress(ConfigurationError):
                    each[name] = encodable(each[name])


@lru_cache(maxsize=1024)
def _may_concern_guards(name: str) -> bool:
    """Whether it is one of our options, a misspelling of one, or carries other messages."""
    return name in (_NEXT_STEP, _GROUP_CALLBACKS) or _resembled(name) is not None


@lru_cache(maxsize=1024)
def _resembled(name: str) -> str | None:
    """The option of ours that this name is, or nearly is."""
    ours = {_letters(option): option for option in OPTIONS}
    nearest = difflib.get_close_matches(_letters(str(name)), ours, n=1, cutoff=_NEAR_MISS)
    return ours[nearest[0]] if nearest else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _with_carried(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """These options, and those of each later step of a pipeline and each callback of a group."""
    left = [options]
    while left:
        yield (each := left.pop())
        for message in (each.get(_NEXT_STEP), *(each.get(_GROUP_CALLBACKS) or ())):
            if isinstance(message, dict) and isinstance(message.get("options"), dict):
                left.append(message["options"])


def _checked(name: str, value: Any) -> Any:
    """The encoded value, once it has been read as the worker will read it."""
    encoded = encodable(value)
    if encoded is not None:
        # Encoded, a constant such as DROP would pass for a key or a limiter's name, and a tuple for several locks.
        as_given = values.is_our_constant(value) or (name == "overlap_key" and isinstance(value, tuple))
        OPTIONS[name].parse(value if as_given else decoded(name, encoded))
    return encoded


def encodable(value: Any) -> Any:
    """A message's option, in a form that JSON can carry. Encoding it again changes nothing."""
    if isinstance(value, timedelta):
        return f"{value / timedelta(milliseconds=1):.3f}ms"
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Limit):
        keywords = value.keywords() | ({} if value.resets is None else {"resets": _resets_text(value)})
        fields = {"rate": value.rate} | {name: encodable(each) for name, each in keywords.items()}
        return fields | {"weighted": True} if value.weighted else fields
    if isinstance(value, Overlap):
        return {"key": encodable(value.key), "limit": encodable(value.limit), "shared": value.shared}
    if isinstance(value, list | tuple):
        return [encodable(item) for item in value]
    if isinstance(value, Action):
        return value.value
    if isinstance(value, Jitter):
        return f"jitter({value.low}ms, {value.high}ms)"
    if isinstance(value, Backoff):
        return f"backoff({value.base}ms, {value.rate})"
    if value is PER_MESSAGE:
        return {"per_message": True}
    if callable(value):
        raise ConfigurationError("a message cannot carry a callable. Give its result, or put it on the actor.")
    return str(value) if isinstance(value, UUID) else values.plain(value)


def _resets_text(limit: Limit) -> Any:
    if isinstance(limit.resets, str) or callable(limit.resets):
        return encodable(limit.resets)
    calendar = calendar_of(limit.resets, limit.rates[0].period)
    if not calendar.is_named_in_full:
        raise ConfigurationError("a message cannot carry a time zone that has no name. Use a ZoneInfo.")
    return calendar.name


def decoded(name: str, value: Any) -> Any:
    """A message's option as it would be written on an actor."""
    return _DECODERS[name](value) if name in _DECODERS else value


def _key(value: Any) -> Any:
    if value == {"per_message": True}:
        return PER_MESSAGE
    return literal(value) if isinstance(value := values.plain(value), str) else value


def _locks(value: Any) -> Any:
    if isinstance(value, list):
        return [_locks(item) for item in value]
    if isinstance(value, dict) and value.keys() == {"key", "limit", "shared"}:
        return Overlap(_key(value["key"]), limit=value["limit"], shared=value["shared"])
    return _key(value)


def _limits(value: Any) -> Any:
    if isinstance(value, list):
        return [_limits(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "rate" not in value or value.keys() - _LIMIT_FIELDS:
        raise ValueError("use a rate such as '100/min', a Limit, a list of them or a limiter's name.")
    keywords = value | {"by": _key(value.get("by"))}
    # 0.2.0 wrote a cost of 1 where none was given.
    if not keywords.pop("weighted", False) and keywords.get("cost") == 1:
        del keywords["cost"]
    return Limit(**keywords)


_DECODERS: dict[str, Callable[[Any], Any]] = {"rate_limit": _limits, "overlap_key": _locks, "exception_key": _key}
