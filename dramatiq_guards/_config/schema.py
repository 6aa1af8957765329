"""Every actor option and setting: how it is read, and its default."""

import inspect
import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from . import values
from .keys import PER_MESSAGE, Key, named_key
from .limits import RateLimit, limiters_keyword, limits_option
from .locks import OverlapKey, holder_count, overlap_option
from .policies import DOUBLING, WAIT, Action, Backoff, Jitter, policy, timed
from .values import Duration, or_callable, priority, weight


class Field(NamedTuple):
    parse: Callable[[Any], Any]
    default: Any = None
    #: The option that must be on for this one to mean anything.
    requires: str | None = None
    #: Whether a variable can express it.
    from_text: bool = True


def _count(value: Any) -> int:
    return values.whole_number(value, 1_000_000)


def _is_word(value: Any) -> bool:
    """Such as "off", and unlike "0", which may be a number."""
    return isinstance(value, str) and value.strip().isalpha()


def _threshold(value: Any) -> int | bool:
    if isinstance(value, bool) or _is_word(value):
        return values.flag(value)
    return _count(value)


def _or_off(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Also accepts ``False`` or "off", so that one actor can do without a default that all others have."""

    def parse_unless_off(value: Any) -> Any:
        is_off = value is False or (_is_word(value) and values.FLAGS.get(values.clean(value)) is False)
        return None if is_off else parse(value)

    return parse_unless_off


def _exception_key(value: Any) -> Any:
    return value if value is PER_MESSAGE else named_key(value)


def _unique_key(value: Any) -> Any:
    return value if isinstance(value, bool) else named_key(value)


def _debounce(value: Any) -> int:
    return 0 if value is False else values.delay(value)


def _exception_test(value: Any) -> Any:
    classes = tuple(value) if isinstance(value, tuple | list | set | frozenset) else get_args(value) or (value,)
    if all(isinstance(item, type) and issubclass(item, BaseException) for item in classes):
        return classes
    if isinstance(value, type) or not callable(value):
        raise ValueError("use an exception class, a tuple of them, or a function that takes the exception.")
    return _takes_one(value, "exception")


def _takes_one(function: Callable[..., Any], argument: str) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise ValueError(f"the function must take one argument, the {argument}.") from None
    return values.ordinary_function(function)


def _or_exception_function(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_unless_function(value: Any) -> Any:
        # A class is callable, but it is not a function of the exception.
        return _takes_one(value, "exception") if callable(value) and not isinstance(value, type) else parse(value)

    return parse_unless_function


def deadline(value: Any) -> int | datetime:
    """A duration from when the message was first due, or a point in time."""
    if isinstance(value, str) and re.match(r"\s*\d{4}-\d\d-\d\d", value):
        value = values.iso_datetime(value)
    if values.is_number(value) and _is_unix_time(value):
        raise ValueError("a number counts milliseconds, but this looks like a Unix time. Give an aware datetime.")
    if not isinstance(value, datetime):
        return values.duration(value)
    if value.utcoffset() is None:
        raise ValueError("it has no time zone. Give it one, as in datetime.now(timezone.utc).")
    return value


def _is_unix_time(number: float) -> bool:
    """As milliseconds, the coming month's Unix times are about three weeks, and almost never whole hours."""
    now = time.time()
    return now - values.DAY / 1000 < number < now + values.MONTH / 1000 and number % values.HOUR != 0


def _url(value: Any) -> str:
    if not isinstance(value, str) or not re.match(r"(rediss?|unix|memory)://", value.strip(), re.IGNORECASE):
        raise ValueError("use a URL that starts with redis://, rediss://, unix:// or memory://.")
    scheme, rest = value.strip().split("://", 1)
    return f"{scheme.lower()}://{rest}"


def _prefix(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^{}]{1,200}", value.strip()):
        raise ValueError("use 1 to 200 characters, with no braces.")
    return value.strip()


def _lease(value: Any) -> int:
    if (lease := values.duration(value)) < 100:
        raise ValueError("use 100 ms or more, such as '30s'. A bare number counts milliseconds.")
    return lease


def _listener(value: Any) -> Any:
    if not callable(value):
        raise ValueError("use a function that takes a GuardEvent.")
    return _takes_one(value, "GuardEvent")


OPTIONS = {
    "rate_limit": Field(limits_option),
    "rate_limit_release": Field(or_callable(policy), WAIT, "rate_limit"),
    "overlap_key": Field(overlap_option),
    "overlap_shared": Field(values.flag, False, "overlap_key"),
    "overlap_ordered": Field(values.flag, False, "overlap_key", from_text=False),
    "overlap_limit": Field(or_callable(holder_count), 1, "overlap_key"),
    "overlap_expire_after": Field(values.duration, None, "overlap_key"),
    "overlap_release": Field(or_callable(policy), WAIT, "overlap_key"),
    "exception_threshold": Field(_threshold, 10),
    "exception_decay": Field(values.duration, 10 * values.MINUTE, "exception_threshold"),
    "exception_rate": Field(_or_off(values.share), None, "exception_threshold"),
    "exception_slow": Field(_or_off(values.duration), None, "exception_threshold"),
    "exception_probe_after": Field(_or_off(values.duration), None, "exception_threshold"),
    "exception_key": Field(_exception_key, None, "exception_threshold"),
    "exception_backoff": Field(_or_exception_function(timed), DOUBLING, "exception_threshold"),
    "exception_when": Field(_exception_test, None, "exception_threshold", from_text=False),
    "exception_delete_when": Field(_exception_test, None, "exception_threshold", from_text=False),
    "exception_fail_when": Field(_exception_test, None, "exception_threshold", from_text=False),
    "exception_report": Field(_or_exception_function(values.flag), True, "exception_threshold"),
    "unique_key": Field(_unique_key),
    "unique_until": Field(values.one_of("start", "end"), "start", "unique_key"),
    "debounce": Field(_debounce, None, "unique_key"),
    "debounce_max_wait": Field(values.duration, None, "debounce"),
    "wait_priority": Field(or_callable(priority)),
    "fair_key": Field(named_key),
    "fair_weight": Field(or_callable(weight)),
    "retry_until": Field(or_callable(deadline)),
    "max_exceptions": Field(_count),
    "count_releases": Field(values.flag, True),
}


def details_of(option: str) -> list[str]:
    """The options that mean something only if this one is on."""
    direct = [name for name, field in OPTIONS.items() if field.requires == option]
    return [each for name in direct for each in (name, *details_of(name))]


#: The options that every guard has in common.
ATTEMPT_OPTIONS = {"retry_until", "max_exceptions", "count_releases"}
#: The options that decide who goes next in a line. One that is left as ``None`` costs a message no time.
ORDER_OPTIONS = {"wait_priority", "fair_key", "fair_weight"}
#: The options that one message may have.
MESSAGE_OPTIONS = frozenset(
    {
        "rate_limit",
        "rate_limit_release",
        "overlap_key",
        "overlap_release",
        "exception_key",
        "wait_priority",
        "retry_until",
    }
)
#: The message option in which the guards keep what has happened to a message.
HISTORY = "guards"

#: The keywords that are not defaults of options.
SETTINGS = {
    "url": Field(_url),
    "client": Field(lambda client: client, from_text=False),
    "prefix": Field(_prefix),
    "broker_name": Field(_prefix),
    "limiters": Field(limiters_keyword, from_text=False),
    "unknown_limiter": Field(values.one_of("error", "run"), "error"),
    "waiting": Field(values.one_of("store", "broker")),
    "lease": Field(_lease, 30_000),
    "on_store_error": Field(values.one_of("hold", "run"), "hold"),
    "enabled": Field(values.flag, True),
    "on_event": Field(_listener, from_text=False),
}

FIELDS = OPTIONS | SETTINGS


_Delay = Duration | Jitter | Backoff
_Release = Action | _Delay | Callable[..., Action | _Delay]
_ExceptionTest = type[BaseException] | Sequence[type[BaseException]] | Callable[[Any], object]


class GuardSettings(TypedDict, total=False):
    """The keywords of ``install()`` and the guards, for type checkers. ``None`` is the same as leaving one out."""

    url: str | None
    client: Any
    prefix: str | None
    broker_name: str | None
    # A mapping's key type must match exactly, so `str | Enum` would refuse a `dict[str, ...]`.
    limiters: Mapping[Any, RateLimit] | None
    unknown_limiter: Literal["error", "run"] | None
    waiting: Literal["store", "broker"] | None
    lease: Duration | None
    on_store_error: Literal["hold", "run"] | None
    enabled: bool | None
    on_event: Callable[[Any], object] | None

    # The defaults of the actors' options.
    rate_limit: RateLimit
    rate_limit_release: _Release | None
    overlap_key: OverlapKey | None
    overlap_shared: bool | None
    overlap_ordered: bool | None
    overlap_limit: int | Callable[..., int] | None
    overlap_expire_after: Duration | None
    overlap_release: _Release | None
    exception_threshold: int | None
    exception_decay: Duration | None
    exception_rate: str | float | None
    exception_slow: Duration | None
    exception_probe_after: Duration | None
    exception_key: Key | None
    exception_backoff: _Delay | Callable[[Any], _Delay] | None
    exception_when: _ExceptionTest | None
    exception_delete_when: _ExceptionTest | None
    exception_fail_when: _ExceptionTest | None
    exception_report: bool | Callable[[Any], object] | None
    wait_priority: int | Callable[..., int | None] | None
    fair_key: Key | None
    fair_weight: float | Callable[..., float | None] | None
    unique_key: Key | None
    unique_until: Literal["start", "end"] | None
    debounce: Duration | None
    debounce_max_wait: Duration | None
    retry_until: Duration | datetime | Callable[..., Duration | datetime | None] | None
    max_exceptions: int | None
    count_releases: bool | None
