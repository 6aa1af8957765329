"""When a calendar quota refills."""

import random
from bisect import bisect
from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil import tz

from dramatiq_guards import ConfigurationError, Limit
from dramatiq_guards._config.calendar import calendar_of

LA = "America/Los_Angeles"


def period(unit):
    return Limit(f"1/{unit}").rates[0].period


def at(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize(
    "unit, resets, after, first, second",
    [
        # A day of 23 hours, and one of 25.
        ("day", LA, "2027-03-13 12:00-08:00", "2027-03-14 00:00-08:00", "2027-03-15 00:00-07:00"),
        ("day", LA, "2027-11-06 12:00-07:00", "2027-11-07 00:00-07:00", "2027-11-08 00:00-08:00"),
        # A reset is not after itself.
        ("day", "UTC", "2027-01-01 00:00+00:00", "2027-01-02 00:00+00:00", "2027-01-03 00:00+00:00"),
        ("day", "UTC", "2026-12-31 23:59:59.999+00:00", "2027-01-01 00:00+00:00", "2027-01-02 00:00+00:00"),
        # Havana skips one midnight and repeats another. Samoa skipped a day.
        ("day", "America/Havana", "2024-03-09 12:00-05:00", "2024-03-10 01:00-04:00", "2024-03-11 00:00-04:00"),
        ("day", "America/Havana", "2024-11-02 12:00-04:00", "2024-11-03 00:00-04:00", "2024-11-04 00:00-05:00"),
        ("day", "Pacific/Apia", "2011-12-29 12:00-10:00", "2011-12-31 00:00+14:00", "2012-01-01 00:00+14:00"),
        ("hour", LA, "2027-11-07 01:30-07:00", "2027-11-07 01:00-08:00", "2027-11-07 02:00-08:00"),
        ("hour", LA, "2027-03-14 01:30-08:00", "2027-03-14 03:00-07:00", "2027-03-14 04:00-07:00"),
        ("hour", "Asia/Kathmandu", "2027-01-01 00:00+00:00", "2027-01-01 06:00+05:45", "2027-01-01 07:00+05:45"),
        ("minute", LA, "2027-11-07 01:59:30-07:00", "2027-11-07 01:00-08:00", "2027-11-07 01:01-08:00"),
        ("week", LA, "2027-03-07 23:00-08:00", "2027-03-08 00:00-08:00", "2027-03-15 00:00-07:00"),
        ("month", LA, "2028-02-29 23:00-08:00", "2028-03-01 00:00-08:00", "2028-04-01 00:00-07:00"),
        # A billing day that some months lack, before and after its anchor.
        ("month", "2026-08-31T09:00Z", "2027-02-01 00:00+00:00", "2027-02-28 09:00+00:00", "2027-03-31 09:00+00:00"),
        ("month", "2040-08-31T09:00Z", "2028-02-01 00:00+00:00", "2028-02-29 09:00+00:00", "2028-03-31 09:00+00:00"),
        (
            "minute",
            "2040-01-01T00:00:20Z",
            "2027-01-01 00:00+00:00",
            "2027-01-01 00:00:20+00:00",
            "2027-01-01 00:01:20+00:00",
        ),
    ],
)
def test_the_next_two_resets(unit, resets, after, first, second):
    assert calendar_of(resets, period(unit)).resets_around(at(after))[1:] == (at(first), at(second))


@pytest.mark.parametrize(
    "anchor",
    [
        datetime(2026, 7, 1, 2, 30, tzinfo=ZoneInfo(LA)),
        datetime(2026, 7, 1, 2, 30, tzinfo=tz.gettz(LA)),
        pytz.timezone(LA).localize(datetime(2026, 7, 1, 2, 30)),
    ],
    ids=["zoneinfo", "dateutil", "pytz"],
)
def test_a_datetime_keeps_its_time_of_day_and_a_skipped_time_moves_forward(anchor):
    resets = calendar_of(anchor, period("day")).resets_around(at("2027-03-13 00:00-08:00"))[1:]
    assert resets == (at("2027-03-13 02:30-08:00"), at("2027-03-14 03:30-07:00"))


@pytest.mark.parametrize(
    "zone", [LA, LA.upper(), " america/los angeles ", "us/pacific", ZoneInfo(LA), pytz.timezone(LA)]
)
def test_a_zone_as_people_give_it(zone):
    assert calendar_of(zone, period("day")).resets_around(at("2027-07-01 12:00-07:00"))[1] == at(
        "2027-07-02 00:00-07:00"
    )


@pytest.mark.parametrize(
    "value, unit, words",
    [
        ("America/Los_Angelos", "day", "Did you mean 'America/Los_Angeles'"),
        *[(name, "day", "by its place") for name in ("PST", "EST", "localtime", "", "UTC+2")],
        (datetime(2027, 1, 1), "day", "no time zone"),
        ("2027-01-31", "month", "no time zone"),
        (date(2027, 1, 1), "day", "aware datetime"),
        ("2027-13-45T00:00Z", "month", "write a time as in"),
        ("2027-01-31T09:00[Mars/Olympus]", "month", "by its place"),
        (15, "month", "aware datetime"),
        *[("UTC", unit, "no calendar has") for unit in ("s", "10min", "2d", "30d", "year")],
        (lambda tenant: "UTC", "10min", "no calendar has"),
    ],
)
def test_a_bad_value_names_the_fix(value, unit, words):
    with pytest.raises(ConfigurationError, match=words):
        Limit(f"1/{unit}", resets=value)


@pytest.mark.parametrize("name", [LA, "America/Havana", "America/Santiago", "Australia/Lord_Howe", "Antarctica/Troll"])
def test_the_resets_are_where_the_local_date_or_hour_changes(name):
    """Walks through the clock changes of a leap year, a quarter of an hour at a time."""
    zone, chance, quarter = ZoneInfo(name), random.Random(name), timedelta(minutes=15)
    start = datetime(2024, 1, 1, tzinfo=timezone.utc)
    times = [start + quarter * count for count in range(366 * 96)]
    local = [time.astimezone(zone) for time in times]
    stamps = [round(time.timestamp() * 1000) for time in times]
    changes = [index for index in range(1, len(local)) if local[index].utcoffset() != local[index - 1].utcoffset()]
    assert len(changes) == 2
    begins = {
        "hour": lambda old, new: new.minute == 0 or new.hour != old.hour,
        "day": lambda old, new: new.date() > old.date(),
        "week": lambda old, new: new.date() > old.date() and new.weekday() == 0,
        "month": lambda old, new: new.date() > old.date() and new.day == 1,
    }
    for unit, is_start in begins.items():
        calendar = calendar_of(name, period(unit))
        resets = [stamps[index] for index in range(1, len(local)) if is_start(local[index - 1], local[index])]
        near_changes = [stamps[index + offset] for index in changes for offset in range(-16, 17)]
        for after in [*near_changes, *(chance.randrange(stamps[0], resets[-2]) for _ in range(30))]:
            if 0 < (index := bisect(resets, after)) < len(resets) - 1:
                assert list(calendar.resets_around(after)) == resets[index - 1 : index + 2], (unit, after)
