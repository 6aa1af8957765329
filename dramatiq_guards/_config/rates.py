"""Reading rates such as ``"100/min"``."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from . import values

LARGEST_COUNT = 10**12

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
