"""What ``rate_limit`` and ``limiters`` accept, and how ``DRAMATIQ_GUARDS_LIMIT_<NAME>`` retunes a limiter."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from . import values
from .calendar import Resets, resets_option
from .keys import Key, key_option

LARGEST_COUNT = 10**12
MOST_LIMITS = 32

# Any other word after a count could change its size, as "mil", "bn", "dozen" and "MB" do.
_COUNTED_THING = (
    r"(?:(?:api|http) )?(?P<unit>(?:(?:input|output) )?(?:quer(?:y|ies)|(?:search|fetch|batch|push)(?:es)?|sms|"
    r"(?:req|request|call|hit|job|task|run|start|time|attempt|msg|message|e?-?mail|text|notification|event|webhook"
    r"|token|point|credit|unit|op|operation|transaction|read|write|update|lookup|upload|download|send|post"
    r"|item|record|row|page|file|image|order|char|character|byte|cent|dollar)s?))"
)
_RATE = re.compile(
    rf"(?P<count>{values.DIGITS}|\d*\.\d+) ?(?P<thousands>k)? ?(?:{_COUNTED_THING})?"
    r"(?: ?/ ?| (?:per|every|each|in|an?) )(?P<period>.+)",
    re.IGNORECASE,
)
# A comma after a digit marks thousands.
_SEPARATOR = re.compile(r"[;\n]|(?<!\d),")
#: Such as the "rpm" of "100 rpm": requests, queries or tokens, per second, minute, hour or day.
_SHORTHAND = re.compile(r" ?([rqt])p([smhd])$", re.IGNORECASE)

#: Such as "crm api" or "3dsecure". A name that starts with a digit has no spaces, or it might be "3 a day".
_NAME = re.compile(r"\d*[^\W\d][\w.:-]*|[^\W\d][\w .:-]*")
#: Such as "100rpm", which would also pass for a name.
_SHORT_RATE = re.compile(r"\d+k?[rqt]p[smhd]")


class Rate(NamedTuple):
    starts: int
    period: int

    def __str__(self) -> str:
        return f"{self.starts:,}/{re.sub(r'^1(?=[a-z]+$)', '', values.duration_text(self.period))}"


def _period(text: str) -> int:
    try:
        return values.duration("1" + text if text.rstrip(".").isalpha() else text)
    except ValueError as error:
        raise ValueError(f"a rate is written like '100/min' or '5/2s'. As for its period, {error}") from None


def _spelled_out(shorthand: re.Match[str]) -> str:
    # "tps" is mostly transactions.
    return f"{' tokens' * (shorthand[0].strip().lower() in ('tpm', 'tpd'))}/{shorthand[2].lower()}"


def _rate(match: re.Match[str]) -> Rate:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["count"]):
        raise ValueError("that dot could be a decimal point or mark thousands. Leave it out.")
    count = Fraction(re.sub("[,_ ]", "", match["count"])) * (1000 if match["thousands"] else 1)
    period = _period(match["period"])
    if 0 < count < 1:
        return Rate(1, values.duration(float(period / count)))
    if count.denominator > 1:
        whole = Rate(count.numerator, period * count.denominator)
        raise ValueError(f"a count is a whole number. Write '{whole}' if that is what you mean.")
    if not 1 <= count <= LARGEST_COUNT:
        raise ValueError(f"use a count from 1 to {LARGEST_COUNT:,}.")
    return Rate(int(count), period)


@lru_cache(maxsize=1024)
def _read(text: str) -> tuple[tuple[Rate, ...], tuple[str | None, ...]]:
    values.check_length(text)
    parts = [values.single_spaced(part) for part in _SEPARATOR.split(text) if part.strip()] or [""]
    matches = [match for part in parts if (match := _RATE.fullmatch(_SHORTHAND.sub(_spelled_out, part)))]
    if len(matches) < len(parts):
        raise ValueError("write a count in digits and a period, such as '100/min', '5/2s' or '2,000,000 per day'.")
    return tuple(map(_rate, matches)), tuple(match["unit"] and unit_name(match["unit"]) for match in matches)


def rates(value: Any) -> tuple[Rate, ...]:
    if not isinstance(value, str):
        raise ValueError("write a rate with its period, such as '100/min'.")
    return _read(value)[0]


def nouns(text: str) -> tuple[str | None, ...]:
    """For each rate in a text, the unit that it names."""
    return _read(text)[1]


def unit_name(value: Any) -> str:
    """A unit as ``settle()`` takes it for a keyword."""
    name = re.sub("[ -]", "_", values.clean(value)) if isinstance(value := values.plain(value), str) else ""
    if not name.isidentifier() or name == "cost":
        raise ValueError("use a word for what a cost counts, such as 'tokens' or 'cents'.")
    return name


@lru_cache(maxsize=1024)
def singular(unit: str) -> str:
    """The one spelling by which units are compared."""
    return re.sub("(?:(?<=[cs]h)e)?s$", "", re.sub("ies$", "y", unit.lower()))


def cost(value: Any) -> float:
    """A cost found at run time. Unlike a fixed one, it may be zero."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or not _in_range(value):
        raise ValueError("use a number that is not negative.")
    return float(value)


def _in_range(number: Real | Decimal) -> bool:
    try:
        return 0 <= float(number) <= 1e15
    except OverflowError:
        return False


def _cost_option(value: Any) -> float | Callable[..., float]:
    if callable(value):
        return value  # type: ignore[no-any-return]
    if not values.is_number(value) or not value > 0:
        raise ValueError("use a number above zero, or a callable.")
    return cost(value)


class Limit:
    """A quota for ``rate_limit``.

    Parameters:
      rate: Such as ``"100/min"``, or several, as in ``"1/s; 30/min"``.
      by: A key. Each of its values has a quota of its own.
      cost: What one message spends: a number, or a callable over the actor's parameters. The default is 1.
      unit: What a cost counts, such as ``"tokens"``, for ``settle()`` and ``observe()``. A rate's noun does the same.
      burst: Makes the limit a leaky bucket of this size, in place of a rolling window.
      resets: Makes the limit refill as each minute, hour, day, week or month begins. It is a time zone, the aware
        datetime of any one reset, or a callable over the actor's parameters.
    """

    def __init__(
        self,
        rate: str,
        *,
        by: Key | None = None,
        cost: float | Callable[..., float] | None = None,
        unit: str | Enum | None = None,
        burst: int | None = None,
        resets: Resets | None = None,
    ) -> None:
        self.rate: str = values.plain(rate)
        self.rates = values.explained(rates, rate, "A Limit's rate")
        self.by = None if by is None else values.explained(key_option, by, "A Limit's by")
        #: Whether a cost was given, even if it is 1.
        self.weighted = cost is not None
        self.cost = 1.0 if cost is None else values.explained(_cost_option, cost, "A Limit's cost")
        self.unit = None if unit is None else values.explained(self._unit, unit, "A Limit's unit")
        #: The unit of each rate, if it has one.
        self.units = tuple(self.unit or noun for noun in nouns(self.rate))
        self.burst = None if burst is None else values.explained(self._burst, burst, "A Limit's burst")
        self.resets = None if resets is None else values.explained(self._resets, resets, "A Limit's resets")

    def _unit(self, value: Any) -> str:
        unit = unit_name(value)
        for noun in nouns(self.rate):
            if noun and singular(noun) != singular(unit):
                raise ValueError(f"its rate counts {noun}. Leave one of them out.")
        return unit

    def _resets(self, value: Any) -> Resets:
        if self.burst:
            raise ValueError("a bucket drains all the time, and never resets. Give the burst a Limit of its own.")
        return resets_option(value, [rate.period for rate in self.rates])

    def _burst(self, value: Any) -> int:
        if len(self.rates) > 1:
            raise ValueError("a burst belongs to one rate. Give each rate a Limit of its own.")
        return values.whole_number(value, LARGEST_COUNT)

    def with_rate(self, rate: Rate, unit: str | None) -> "Limit":
        limit = copy.copy(self)
        limit.rate, limit.rates, limit.units = str(rate), (rate,), (unit,)
        if self.resets is not None:
            # This refuses a period that no calendar has.
            resets_option(self.resets, [rate.period])
        return limit

    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that this limit was given, read back from the attributes of the same names."""
        keywords = {name: getattr(self, name) for name in LIMIT_KEYWORDS if name != "cost" or self.weighted}
        return {name: value for name, value in keywords.items() if value is not None}

    def __repr__(self) -> str:
        return f"Limit({self.rate!r}{''.join(f', {name}={value!r}' for name, value in self.keywords().items())})"


LIMIT_KEYWORDS = list(inspect.signature(Limit).parameters)[1:]

#: What ``rate_limit`` accepts. Text is a rate or a limiter's name.
RateLimit = str | Enum | Limit | Sequence[str | Enum | Limit] | Callable[..., Any] | None


class LimiterName(str):
    """A limiter's name, in the one spelling that code and variables share."""

    @classmethod
    def of(cls, text: str | Enum) -> "LimiterName":
        return cls(re.sub(r"\W", "_", values.clean(str(values.plain(text)))))


Limits = tuple[Limit | LimiterName, ...]


def limits(value: Any) -> Limits:
    if value is None or value is False:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MOST_LIMITS:
        raise ValueError(f"use at most {MOST_LIMITS} limits.")
    return tuple(map(_limit, items))


def _limit(value: Any) -> Limit | LimiterName:
    if isinstance(value, Limit):
        return value
    value = values.plain(value)
    if not isinstance(value, str):
        raise ValueError("use a rate such as '100/min', a Limit, a list of them, a limiter's name or a callable.")
    # Anything that might be a rate is read as one, so that a typo in it is never taken for a name.
    text = values.clean(value)
    if _NAME.fullmatch(text) and not _SHORT_RATE.fullmatch(text):
        return LimiterName.of(value)
    # Read here first, so that an error names the option, and not a Limit that the user never wrote.
    rates(value)
    return Limit(value)


def limiter_name(value: Any) -> LimiterName:
    name = _limit(value) if isinstance(values.plain(value), str) else None
    if not isinstance(name, LimiterName):
        problem = "that is a rate" if name or isinstance(value, Limit) else "a name is text"
        raise ValueError(f"{problem}. Give the limiter a name, as in install(broker, limiters={{'crm': '5/s'}}).")
    return name


def optional_limiter(value: Any) -> LimiterName | None:
    return None if value is None else values.explained(limiter_name, value, "The limiter")


def limits_or_callable(value: Any) -> Limits | Callable[..., Any]:
    return value if callable(value) else limits(value)


def limits_option(value: Any) -> Limits | Callable[..., Any]:
    check_costs_fit(parsed := limits_or_callable(value))
    return parsed


def check_costs_fit(value: Limits | Callable[..., Any]) -> None:
    for limit in () if callable(value) else value:
        if isinstance(limit, Limit) and not callable(limit.cost):
            room = limit.burst or min(rate.starts for rate in limit.rates)
            if limit.cost > room:
                raise ValueError(f"a cost of {limit.cost:g} never fits in {room:,}. Lower it, or raise the limit.")


def limiters_keyword(value: Any) -> dict[LimiterName, Limits | Callable[..., Any]]:
    if not isinstance(value, Mapping):
        raise ValueError("use a dict such as {'geocoding': '100/min'}.")
    limiters = {}
    for text, definition in value.items():
        name = values.explained(limiter_name, text, "A limiter's name")
        if name in limiters:
            raise ValueError(f"two limiters are called {name!r}, apart from case and punctuation. Rename one.")
        limiters[name] = values.explained(limits_or_callable, definition, f"Limiter {text!r}")
    return limiters


def retuned(original: tuple[Limit, ...], text: str, variable: str) -> tuple[Limit, ...]:
    """The same limits with the rates in ``text``. ``variable`` says in an error where the text came from."""
    return values.explained(lambda text: _retuned(original, text), text, variable)


def _retuned(original: tuple[Limit, ...], text: str) -> tuple[Limit, ...]:
    new = rates(text)
    if not original:
        return (Limit(text),)
    owners = [(limit, unit) for limit in original for unit in limit.units]
    matched = matched_rates([rate for limit in original for rate in limit.rates], new)
    changed = tuple(limit.with_rate(rate, unit) for (limit, unit), rate in zip(owners, matched, strict=True))
    check_costs_fit(changed)
    return changed


def matched_rates(old: list[Rate], new: tuple[Rate, ...]) -> list[Rate]:
    """A rate for each old one: the new one with its period, or itself."""
    old_periods, new_periods = Counter(rate.period for rate in old), Counter(rate.period for rate in new)
    if len(old) == len(new) and len(old_periods) == len(new_periods) == 1:
        # With only one period, there is no doubt which limits are meant.
        return list(new)
    for period, count in new_periods.items():
        if old_periods[period] != count:
            per = f"per {values.duration_text(period)}"
            fix = (
                f"Give {old_periods[period]} rate(s) {per}, in that order and separated by ';'."
                if period in old_periods
                else f"It has no rate {per}. Use the period of the rate that you want to change."
            )
            raise ValueError(f"the limiter is '{'; '.join(map(str, old))}'. {fix}")
    replacements = {period: iter([rate for rate in new if rate.period == period]) for period in new_periods}
    return [next(replacements[rate.period]) if rate.period in replacements else rate for rate in old]
