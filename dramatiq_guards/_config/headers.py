"""What a response's headers say of a service's quotas, and how long it wants its client to wait.

Each service has names of its own, so a name is read by its words. ``x-ratelimit-reset-tokens`` and
``x-ratelimit-remaining-tokens`` give two facts of one quota, which the word that is left names.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta, timezone
from email.utils import parsedate_to_datetime
from enum import Enum
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from dateutil.parser import isoparse
from dramatiq import Retry

from . import values
from .errors import ConfigurationError
from .limits import optional_limiter

Headers = Mapping[Any, Any] | Iterable[tuple[Any, Any]] | Any

DEFAULT_SECONDS = 60
LONGEST_SECONDS = values.MONTH / 1000
#: A header with a longer name or value is not read.
_LONGEST_NAME, _LONGEST_VALUE = 100, 1000
#: As a Unix time, this is the year 5138 in seconds and 1973 in milliseconds.
_FIRST_IN_MILLISECONDS = 10**11

_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d+)?")
_QUOTA_WORDS = {"ratelimit", "limit", "quota"}
_MILLISECONDS = {"ms", "msec", "millis", "milliseconds"}
_FACTS = {"retry": "retry", "reset": "reset", "resets": "reset", "remaining": "left", "left": "left"}
#: The words that do not tell one quota from another.
_PLAIN_WORDS = {"x", "rate", "requests", "max", "time", "after", "at", "in", "date", "sec", "seconds"}
_PLAIN_WORDS |= _QUOTA_WORDS | _MILLISECONDS | set(_FACTS)


class Quota(NamedTuple):
    """One of a service's quotas. What the headers do not say is ``None``."""

    #: Such as "input tokens". A service's only quota has an empty name.
    name: str
    limit: float | None
    left: float | None
    #: Until it resets.
    seconds: float | None


class _Name(NamedTuple):
    #: "retry", "reset", "left" or "limit".
    fact: str
    quota: str
    is_in_milliseconds: bool


def seconds_to_wait(headers: Headers) -> float:
    found = _by_name(headers)
    retries = {text: name for text in found if (name := _name(text)) and name.fact == "retry"}
    for text in sorted(retries, key=lambda text: (not retries[text].is_in_milliseconds, text != "retry-after")):
        if waits := [each for each in _waits(found[text], retries[text], found) if each is not None]:
            return max(waits)
    return _until_reset(_quotas(found))


def quotas_in(headers: Headers) -> list[Quota]:
    return _quotas(_by_name(headers))


def _until_reset(quotas: list[Quota]) -> float:
    # Services send their reset times with every response. One applies only once its quota is spent.
    counted = [(quota.left, quota.seconds, quota.name) for quota in quotas if quota.left is not None]
    waits = [seconds for left, seconds, _ in counted if left < 1 and seconds is not None]
    if not waits:
        # A reset that does not say what is left may be that of a quota with plenty, or be in another unit.
        is_alone = all(seconds is not None for _, seconds, _ in counted)
        resets = [quota.seconds for quota in quotas if quota.left is None and quota.seconds is not None]
        waits = [each for each in resets if each <= (values.DAY / 1000 if is_alone else DEFAULT_SECONDS)]
    if not waits:
        # A request takes many tokens, so it can be refused while some remain.
        tokens = sorted((left, seconds) for left, seconds, name in counted if "token" in name and seconds is not None)
        waits = [seconds for _, seconds in tokens[:1] if seconds <= values.HOUR / 1000]
    # A reset "in 0 seconds" has been rounded down.
    return max((seconds or 1 for seconds in waits), default=DEFAULT_SECONDS)


def _by_name(headers: Headers) -> dict[str, str]:
    """The headers by lower-case name. As in HTTP, a repeated header is one list."""
    headers = getattr(headers, "headers", headers)
    found: dict[str, list[str]] = {}
    try:
        for name, value in headers.items() if hasattr(headers, "items") else headers or ():
            found.setdefault(_text(name).lower(), []).append(_text(value))
    except (TypeError, ValueError):
        # The value is not shown, because headers may hold secrets.
        problem = f"A {type(headers).__name__} was given as headers: use a response, or its headers."
        raise ConfigurationError(problem) from None
    # A date has a comma of its own, so dates cannot be listed.
    joined = {name: texts[-1] if texts[-1].endswith("GMT") else ", ".join(texts) for name, texts in found.items()}
    return {name: text for name, text in joined.items() if len(name) <= _LONGEST_NAME and len(text) <= _LONGEST_VALUE}


def _text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


def _words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", text)


@lru_cache(maxsize=1024)
def _name(text: str) -> _Name | None:
    """Returns nothing for a header that is not about a quota."""
    words = _words(text)
    fact = next((_FACTS[word] for word in words if word in _FACTS), "limit")
    quota = " ".join(word for word in words if word not in _PLAIN_WORDS)
    if fact == "retry":
        # A word after these could be a unit that we do not know.
        is_known = "after" in words and words[-1] in _PLAIN_WORDS
    else:
        is_known = not _QUOTA_WORDS.isdisjoint(words) and words != ["ratelimit"]
    # The "ms" of "x-ms-" is Microsoft.
    return _Name(fact, quota, not _MILLISECONDS.isdisjoint(words[2:])) if is_known else None


def _quotas(headers: dict[str, str]) -> list[Quota]:
    facts: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    in_doubt = set()
    # Of two resets for one quota, the one that ends in "-after" needs no clock. It comes last, and so it stays.
    for text in sorted(headers, key=lambda text: text.endswith("after")):
        if name := _name(text):
            numbers: list[Any] = _numbers(headers[text])
            if name.fact == "reset":
                numbers = _waits(headers[text], name, headers)
            elif name.fact == "left" and not numbers:
                in_doubt.add(name.quota)
            if name.fact == "reset" and _words(text)[-1] not in _PLAIN_WORDS:
                in_doubt.add(name.quota)
            facts[name.quota][name.fact] = numbers or facts[name.quota].get(name.fact, [])
    quotas = list(_standard_quotas(headers))
    for label, known in facts.items():
        rows = zip_longest(known.get("limit", ()), known.get("left", ()), known.get("reset", ()))
        for place, (limit, left, seconds) in enumerate(rows):
            # With no count to go with it, the last word of a name such as "reset-micros" may well be a unit.
            if left is not None or label not in in_doubt or (seconds or 0) <= DEFAULT_SECONDS:
                quotas.append(Quota(f"{label} {place + 1}".strip() if place else label, limit, left, seconds))
    # A limit of 0 or -1 means that there is none. Azure OpenAI sends -1 and 0 when it has nothing to say.
    return [each for each in quotas if (each.limit is None or each.limit > 0) and (each.left, each.seconds) != (-1, 0)]


def _standard_quotas(headers: dict[str, str]) -> Iterator[Quota]:
    """The IETF's drafts write ``"name";r=0;t=7, "other";r=5;t=60``, and earlier ``limit=9, remaining=0, reset=7``."""
    text = re.sub(r'"(?:[^"\\]|\\.)*"', lambda name: " ".join(_words(name[0])), headers.get("ratelimit", "").lower())
    for item in re.split(r",(?!\s*\w+=)", text) if text else ():
        fields = {name: float(number) for name, number in re.findall(rf"\b(\w+)=({_NUMBER.pattern})", item)}
        label = " ".join(_words(item.partition(";")[0])) if ";" in item else ""
        reset = fields.get("t", fields.get("reset"))
        seconds = None if reset is None else _sensible(_seconds_in(reset, headers))
        yield Quota(label[:_LONGEST_NAME], fields.get("limit"), fields.get("r", fields.get("remaining")), seconds)


def _numbers(text: str) -> list[float]:
    items = [item.partition(";")[0].strip() for item in text.split(",")]
    return [float(item) for item in items] if all(map(_NUMBER.fullmatch, items)) else []


def _waits(text: str, name: _Name, headers: dict[str, str]) -> list[float | None]:
    """The seconds until each time in a header: numbers, a duration such as "6m0s", or a date."""
    if numbers := _numbers(text):
        return [_sensible(_seconds_in(each / (1000 if name.is_in_milliseconds else 1), headers)) for each in numbers]
    with suppress(ValueError):
        return [_sensible(values.delay(text) / 1000)]
    with suppress(ValueError, OverflowError):
        return [_sensible(_seconds_until(_timestamp(text), headers))]
    return []


def _seconds_in(number: float, headers: dict[str, str]) -> float:
    """A number is seconds, or else a Unix time."""
    if number <= LONGEST_SECONDS:
        return number
    return _seconds_until(number / 1000 if number >= _FIRST_IN_MILLISECONDS else number, headers)


def _timestamp(text: str) -> float:
    date = isoparse(text) if re.match(r"\d{4}-", text) else parsedate_to_datetime(text)
    return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()


def _seconds_until(timestamp: float, headers: dict[str, str]) -> float:
    # The service's own clock is the one that its times are meant for.
    try:
        seconds = timestamp - _timestamp(headers["date"])
    except (KeyError, ValueError, OverflowError):
        seconds = timestamp - time.time()
    # A time that has only just passed is clock skew, not nonsense.
    return 1 if -DEFAULT_SECONDS < seconds <= 0 else seconds


def _sensible(seconds: float) -> float | None:
    return seconds if 0 <= seconds <= LONGEST_SECONDS else None


def delay_with_unit(value: Any) -> int:
    if values.is_number(value):
        raise ValueError(f"HTTP counts seconds and Dramatiq milliseconds. Write the unit, as in '{value}s'.")
    return values.delay(value)


class RetryAfter(Retry):
    """Raise this in an actor to release its message and pause its limits on every worker.

    Parameters:
      limiter: Pauses only this limiter, for a message that has several.
      refund: Gives back what the message was charged, for a service that does not count a refused call.
    """

    delay: int

    def __init__(self, delay: timedelta | str, *, limiter: str | Enum | None = None, refund: bool = False) -> None:
        milliseconds = values.explained(delay_with_unit, delay, "RetryAfter's delay")
        super().__init__(f"Retry after {values.duration_text(milliseconds)}.", milliseconds)
        self.limiter = optional_limiter(limiter)
        self.refund = values.explained(values.flag, refund, "RetryAfter's refund")

    @classmethod
    def from_headers(cls, headers: Headers, *, limiter: str | Enum | None = None, refund: bool = False) -> "RetryAfter":
        """Wait as long as a response's headers ask. With nothing sensible in them, wait a minute."""
        return cls(timedelta(seconds=seconds_to_wait(headers)), limiter=limiter, refund=refund)
