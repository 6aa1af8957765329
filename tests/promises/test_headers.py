"""``RetryAfter.from_headers`` waits as long as each kind of service asks."""

import random
import time

import httpx
import pytest

from dramatiq_guards import ConfigurationError, RetryAfter

NOW = "Fri, 01 Jan 2027 12:00:00 GMT"
NOW_SECONDS = 1_798_804_800


def openai(requests, tokens):
    return {
        "x-ratelimit-remaining-requests": requests,
        "x-ratelimit-reset-requests": "1.25s",
        "x-ratelimit-remaining-tokens": tokens,
        "x-ratelimit-reset-tokens": "6m0s",
    }


def anthropic(requests, input_tokens):
    return {
        "anthropic-ratelimit-requests-remaining": requests,
        "anthropic-ratelimit-requests-reset": "2027-01-01T12:00:03Z",
        "anthropic-ratelimit-input-tokens-remaining": input_tokens,
        "anthropic-ratelimit-input-tokens-reset": "2027-01-01T12:00:20.5Z",
        "anthropic-ratelimit-output-tokens-remaining": "8000",
        "anthropic-ratelimit-output-tokens-reset": "2027-01-01T12:00:40Z",
    }


def bigcommerce(left):
    return {
        "X-Rate-Limit-Requests-Left": left,
        "X-Rate-Limit-Requests-Quota": "150",
        "X-Rate-Limit-Time-Reset-Ms": "15000",
        "X-Rate-Limit-Time-Window-Ms": "30000",
    }


def posts(left):
    return {"x-app-limit-24hour-remaining": left, "x-app-limit-24hour-reset": NOW_SECONDS + 40_000}


MONTH_AND_MINUTE = {"x-rate-limit-reset": "2027-01-06T00:00:00Z", "x-rate-limit-remaining-minute": "0"}

CASES = [
    ({"Retry-After": "30"}, 30),
    ({"retry-after": " 1.5 "}, 1.5),
    ({"Retry-After": "30, 30"}, 30),
    ({"Retry-After": "0"}, 0),
    ({"Retry-After": "Fri, 01 Jan 2027 12:02:00 GMT"}, 120),
    ({"Retry-After": "Friday, 01-Jan-27 11:59:59 GMT"}, 1),
    ({"retry-after-ms": "1250", "Retry-After": "2"}, 1.25),
    ({"x-ms-retry-after-ms": "100"}, 0.1),
    ({"retry-after-ms": "soon", "Retry-After": "2"}, 2),
    ({"X-RateLimit-Reset": NOW_SECONDS + 90, "X-RateLimit-Remaining": "0"}, 90),
    ({"x-ratelimit-reset": NOW_SECONDS + 90, "retry-after": "5"}, 5),
    ({"x-ratelimit-reset": NOW_SECONDS + 900, "x-ratelimit-remaining": "40"}, 60),
    ({"x-ratelimit-reset": "412", "x-ratelimit-remaining": "0.0"}, 412),
    ({"x-ratelimit-reset": "412", "x-ratelimit-remaining": "-2"}, 412),
    ({"x-ratelimit-reset": "0", "x-ratelimit-remaining": "0"}, 1),
    ({"x-ratelimit-reset": "2, 9000", "x-ratelimit-remaining": "0, 14"}, 2),
    ({"X-RateLimit-Reset": "2027-01-01T12:05Z"}, 300),
    ({"X-RateLimit-Reset": "2027-01-01T13:00:09+01:00"}, 9),
    ({"X-RateLimit-Reset": "Fri, 01 Jan 2027 12:02:00 GMT"}, 120),
    ({"X-RateLimit-Reset": NOW_SECONDS * 1000 + 7500}, 7.5),
    ({"X-RateLimit-Requests-Reset": NOW_SECONDS * 1000 + 7500, "X-RateLimit-Requests-Remaining": "0"}, 7.5),
    ({"x-rate-limit-reset": NOW_SECONDS + 900, "x-rate-limit-remaining": "0"}, 900),
    ({"x-rate-limit-reset": NOW_SECONDS + 900, "x-rate-limit-remaining": "1999"}, 60),
    ({"X-RateLimit-Reset": NOW_SECONDS + 5, "X-RateLimit-Reset-After": "4.25", "X-RateLimit-Remaining": "0"}, 4.25),
    ({"X-RateLimit-Reset-After": "4.25", "X-RateLimit-Remaining": "3"}, 60),
    ({"RateLimit-Reset": "7", "RateLimit-Remaining": "0"}, 7),
    ({"RateLimit-Reset": NOW_SECONDS + 7}, 7),
    ({"RateLimit": '"default";r=0;t=7', "RateLimit-Policy": '"default";q=100;w=30'}, 7),
    ({"RateLimit": '"day";r=900;t=5000, "a, b;t=99";r=0;t=7;pk=:dD05OQ==:, "second";r=0;t=1'}, 7),
    ({"RateLimit": '"default";r=50;t=7'}, 60),
    ({"RateLimit": "limit=100, remaining=0, reset=7"}, 7),
    ({"RateLimit": "limit=100, remaining=9, reset=7"}, 60),
    (openai(requests=0, tokens=9000), 1.25),
    (openai(requests=59, tokens=0), 360),
    (openai(requests=0, tokens=0), 360),
    (openai(requests=59, tokens=120), 360),
    ({"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "12ms"}, 0.012),
    ({"x-ratelimit-remaining-tokens": "-1", "x-ratelimit-reset-tokens": "0"}, 60),
    (anthropic(requests=0, input_tokens=9000), 3),
    (anthropic(requests=9, input_tokens=0), 20.5),
    (anthropic(requests=9, input_tokens=1000), 20.5),
    (anthropic(requests=0, input_tokens=0) | {"retry-after": "4"}, 4),
    *[({"Retry-After": text}, 60) for text in ("", "soon", "-5", "nan", "inf", "1e30", "Thu, 01 Jan 1970 00:00 GMT")],
    ({}, 60),
    # BigCommerce
    ({"X-Rate-Limit-Time-Reset-Ms": "15000"}, 15),
    (bigcommerce(left=0), 15),
    (bigcommerce(left=35), 60),
    # Brave Search, where a limit of 0 means none.
    ({"X-RateLimit-Limit": "50, 0", "X-RateLimit-Remaining": "0, 0", "X-RateLimit-Reset": "1, 432000"}, 1),
    ({"X-RateLimit-Limit": "1, 15000", "X-RateLimit-Remaining": "1, 0", "X-RateLimit-Reset": "1, 1419704"}, 1419704),
    (MONTH_AND_MINUTE | {"x-rate-limit-retry-after-seconds": "12"}, 12),
    (MONTH_AND_MINUTE, 60),
    ({"X-RateLimit-Retry-After": "9"}, 9),
    # X and Brevo
    ({"x-app-limit-24hour-reset": NOW_SECONDS + 40_000}, 40_000),
    (posts(left=0) | {"x-rate-limit-remaining": "7", "x-rate-limit-reset": NOW_SECONDS + 900}, 40_000),
    (posts(left=3) | {"x-rate-limit-remaining": "0", "x-rate-limit-reset": NOW_SECONDS + 900}, 900),
    ({"x-sib-ratelimit-reset": "233", "x-sib-ratelimit-remaining": "0"}, 233),
    ({"X_RATELIMIT_RESET": "8"}, 8),
    ({"Retry-After": 16 * 86_400}, 16 * 86_400),
    ({"Retry-After": 32 * 86_400}, 60),
    # What is not understood gives no long pause.
    ({"X-RateLimit-Reset-Micros": "15000"}, 60),
    ({"Retry-After-Micros": "15000"}, 60),
    ({"X-RateLimit-Reset": "400000"}, 60),
    ({"X-RateLimit-Reset": "40000", "X-RateLimit-Remaining": "lots"}, 60),
    ({"X-Password-Reset": "40000", "X-Retry-Count": "40000"}, 60),
    ({"x-ratelimit-remaining-tokens-day": "900000", "x-ratelimit-reset-tokens-day": "40000"}, 60),
]


@pytest.mark.parametrize("headers, seconds", CASES)
def test_the_wait_is_what_the_headers_say(headers, seconds):
    pairs = [(name.upper().encode(), str(value).encode()) for name, value in {**headers, "Date": NOW}.items()]
    response = httpx.Response(429, headers=pairs)
    for form in ({**headers, "Date": NOW}, pairs, response.headers, response):
        assert RetryAfter.from_headers(form).delay == seconds * 1000


def test_a_repeated_header_is_one_list():
    pairs = [("RateLimit", '"minute";r=0;t=7'), ("RateLimit", '"day";r=5;t=900')]
    assert RetryAfter.from_headers(pairs).delay == 7000


def test_with_no_date_header_our_own_clock_counts(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW_SECONDS)
    assert RetryAfter.from_headers({"X-RateLimit-Reset": "2027-01-01T12:05:00Z"}).delay == 300_000


def test_no_header_however_garbled_raises():
    chance = random.Random(1)
    for _ in range(3000):
        headers = {**chance.choice(CASES)[0], "Date": NOW}
        name = chance.choice(list(headers))
        text = str(headers[name])
        cut = chance.randint(0, len(text))
        junk = chance.choice(["", "9" * 400, "9999", "-", ",", ".", '"', "\u0663", "\u00b2", "\0", "+99:99", " "])
        headers[name] = text[:cut] + junk + text[cut + chance.randint(0, 3) :]
        assert 0 <= RetryAfter.from_headers(headers).delay <= 31 * 86_400_000


def test_a_header_of_over_1000_characters_is_not_read():
    assert RetryAfter.from_headers({"RateLimit": f'"{"a" * 990}";r=0;t=7'}).delay == 7000
    assert RetryAfter.from_headers({"RateLimit": f'"{"a" * 991}";r=0;t=7'}).delay == 60_000
    began = time.process_time()
    assert RetryAfter.from_headers({"RateLimit": '\\"' * 30_000, "X-RateLimit-Reset": "5"}).delay == 5000
    assert time.process_time() - began < 1


@pytest.mark.parametrize("headers", [429, "Retry-After: 5", object()])
def test_what_is_not_headers_is_refused(headers):
    with pytest.raises(ConfigurationError, match="use a response, or its headers"):
        RetryAfter.from_headers(headers)
