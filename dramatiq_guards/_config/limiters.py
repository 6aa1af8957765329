"""Named limiters: those in the code, as retuned by ``DRAMATIQ_GUARDS_LIMIT_<NAME>``."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from . import values
from .limits import Limit, LimiterName, Limits, check_costs_fit, limiter_name, limits_or_callable
from .rates import Rate, rates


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
