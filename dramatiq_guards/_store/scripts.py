"""Each script is a few Lua files joined in order. A file may use what earlier ones define."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_RATES = ("window", "bucket", "rate")
_CLAIMS = ("core", "state", *_RATES, "lock", "circuit")
_WAITERS = ("timers", "records", "waiter")
_LINES = (*_WAITERS, "call", "lane", "lock_line")

# Lua sets up each function on every run, so "start" and "finish" return before the files that they can do without.
_PARTS = {
    "admit": (*_CLAIMS, "start", *_LINES, "join", "booking", "admit"),
    "finish": ("core", "state", "lock", "timers", "finish", *_RATES, "failure"),
    "running": ("core", "state", *_RATES, "lock", "timers", "refund", "running"),
    "dispatch": (*_CLAIMS, *_LINES, "dispatch"),
    "inspect": ("core", "state", *_RATES, "lock", *_WAITERS, "inspect"),
    "steer": ("core", "state", "window", "lock", *_WAITERS, "call", "steer"),
}


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(name: str) -> Script:
    folder = files(__package__) / "lua"
    source = b"\n".join((folder / f"{part}.lua").read_bytes() for part in _PARTS[name])
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
