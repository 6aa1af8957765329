"""Reading values as people type them. A parser raises ``ValueError`` with the fix."""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any, TypeVar

import pytimeparse2
from dateutil.parser import isoparse

from .errors import ConfigurationError

T = TypeVar("T")

Duration = timedelta | str | int | float

#: Durations are in milliseconds.
MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
#: The longest month, so that a rolling monthly quota is kept in every calendar month.
MONTH = 31 * DAY
YEAR = 365 * DAY
LONGEST_DURATION = 10 * YEAR
LONGEST_TEXT = 500
PRIORITY_BOUND = 2**31 - 1
LIGHTEST, HEAVIEST = 0.001, 1_000_000

FLAGS = dict.fromkeys(("true", "yes", "y", "on", "1", "t", "enabled"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0", "f", "disabled"), False
)
#: Digits, or groups of three. A first group of 0 would be a decimal comma.
DIGITS = r"(?!0)\d{1,3}(?:[,_ ]\d{3})+|\d+"
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([a-z]+)(?:,? and |, ?| )?", re.IGNORECASE)


def explained(parse: Callable[[Any], T], value: object, where: str) -> T:
    """Parse a value, or raise an error that says where it is, what it is and how to mend it."""
    try:
        return parse(value)
    except ValueError as error:
        raise ConfigurationError(f"{where} is {shown(value)}: {error}") from None


def shown(value: object) -> str:
    written = repr(value)
    return written if len(written) <= 120 else written[:117] + "..."


def suggestion(name: str, names: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(names), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_length(text: str) -> None:
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"use at most {LONGEST_TEXT} characters.")


def single_spaced(text: str) -> str:
    check_length(text)
    return " ".join(text.split())


def clean(text: str) -> str:
    return single_spaced(text).lower()


def plain(value: Any) -> Any:
    """What an enum's member stands for: its value if it is text or a number, and otherwise its name."""
    if not isinstance(value, Enum) or is_our_constant(value):
        return value
    # A combination of flags has no name before Python 3.11.
    return value.value if isinstance(value, str | int | float) or not value.name else value.name


def is_our_constant(value: object) -> bool:
    """Whether it is one like ``DROP``, which never stands for a key or a name."""
    return isinstance(value, Enum) and type(value).__module__.startswith(f"{__package__}.")


def ordinary_function(function: Callable[..., T]) -> Callable[..., T]:
    """Refuse a function whose body a call would not run."""
    for each in (function, type(function).__call__):
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) or inspect.isgeneratorfunction(each):
            raise ValueError("use a plain function, not a coroutine function or a generator.")
    return function


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def delay(value: Any) -> int:
    """A duration in milliseconds, which may be zero."""
    if isinstance(value, str):
        value = _milliseconds(single_spaced(value))
    elif isinstance(value, timedelta):
        value = value / timedelta(milliseconds=1)
    elif not is_number(value):
        raise ValueError("use a timedelta, text such as '30s', or a number of milliseconds.")
    if not 0 <= value <= LONGEST_DURATION:
        raise ValueError("use a duration between zero and 10 years, such as '30s'.")
    return int(math.ceil(round(value, 6)))


def _milliseconds(text: str) -> float:
    if text == "0":
        return 0
    text = text.rstrip(".")
    # The library reads "600" as seconds and "1:30" as minutes, where others mean otherwise.
    if not text[-1:].isalpha():
        raise ValueError("it has no unit. Write one, as in '500ms', '30s' or '10 minutes'.")
    parts = _DURATION_PART.findall(text)
    seconds = pytimeparse2.parse(text.lower().replace(" and ", " "))
    # The library skips a number such as "1.2.3", and adds up "1d/2h".
    if not isinstance(seconds, int | float) or _DURATION_PART.sub("", text).strip() not in ("", "+", "-"):
        raise ValueError("write a number and a unit, as in '30s', '10 minutes' or '1h30m'.")
    units = [unit for _, unit in parts]
    if "M" in units and not any(unit[0] in "hHsS" for unit in units):
        raise ValueError("'M' could be minutes or months. Write 'min' or 'month'.")
    # The library's month has 30 days.
    months = sum(float(number) for number, unit in parts if unit.lower().startswith(("mo", "mt")))
    return seconds * 1000 + months * (MONTH - 30 * DAY)


def duration(value: Any) -> int:
    """A duration in milliseconds, above zero."""
    milliseconds = delay(value)
    if not milliseconds:
        raise ValueError("use a duration above zero, such as '30s'.")
    return milliseconds


def duration_text(milliseconds: float) -> str:
    """A duration in its two largest units, such as ``1h30m``."""
    parts: list[str] = []
    left = round(milliseconds)
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", 1000), ("ms", 1)):
        if left >= size or parts:
            parts.append(f"{left // size}{unit}" if left >= size else "")
            left %= size
    return "".join(parts[:2]) or "0s"


def iso_datetime(text: str) -> datetime:
    """A point in time as ISO 8601 writes it, in any letter case, and with or without a space before its offset."""
    try:
        return isoparse(re.sub(r" (?=[-+Z])", "", single_spaced(text).upper()))
    except ValueError:
        raise ValueError("write a time as in '2027-01-31T09:00+01:00', or give a datetime.") from None


def flag(value: Any) -> bool:
    answer = FLAGS.get(clean(str(plain(value))))
    if answer is None:
        raise ValueError("use true or false.")
    return answer


def whole_number(value: Any, most: int, least: int = 1) -> int:
    if isinstance(value, str) and re.fullmatch(rf"[-+]?(?:{DIGITS})", text := clean(value)):
        value = int(re.sub(r"[,_ ]", "", text))
    if not is_number(value) or not least <= value <= most or value != int(value):
        raise ValueError(f"use a whole number from {least:,} to {most:,}.")
    return int(value)


def share(value: Any) -> float:
    """A part of a whole, above 0 and up to 1. A bare 1 or 30 is refused, since it may or may not be a percentage."""
    written = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) ?(%|per ?cent)?", clean(value)) if isinstance(value, str) else None
    is_percentage = bool(written and written[2])
    if written:
        value = float(written[1]) / (100 if is_percentage else 1)
    if not is_number(value) or not (0 < value < 1 or (is_percentage and value == 1)):
        raise ValueError("use a percentage above 0 and up to 100, with its sign, such as '30%'.")
    return float(value)


def priority(value: Any) -> int:
    return whole_number(value, PRIORITY_BOUND, least=-PRIORITY_BOUND)


def weight(value: Any) -> float:
    advice = f"use a number from {LIGHTEST} to {HEAVIEST:,}. To stop a tenant, pause its key."
    if isinstance(value, bool) or not isinstance(value, Real | Decimal | str):
        raise ValueError(advice)
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise ValueError(advice) from None
    if not LIGHTEST <= number <= HEAVIEST:
        raise ValueError(advice)
    return int(number) if number.is_integer() else number


def or_callable(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: value if callable(value) else parse(value)


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (choice := clean(str(plain(value)))) not in choices:
            raise ValueError(f"use {' or '.join(map(repr, choices))}.")
        return choice

    return parse
