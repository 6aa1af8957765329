"""Each script is a few Lua files joined in order. A file may use what earlier ones define."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_CLAIMS = ("core", "state", "window", "bucket", "rate", "lock", "circuit")
_WAITERS = ("records", "waiter", "call")
_LINES = (*_WAITERS, "lane", "lock_line")

_PARTS = {
    "admit": (*_CLAIMS, "start", *_LINES, "join", "booking", "admit"),
    "finish": (*_CLAIMS, "finish"),
    "running": (*_CLAIMS, "running"),
    "dispatch": (*_CLAIMS, *_LINES, "dispatch"),
    "inspect": (*_CLAIMS, *_WAITERS, "inspect"),
    "steer": (*_CLAIMS, *_WAITERS, "steer"),
}


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(name: str) -> Script:
    folder = files(__package__) / "lua"
    source = b"\n".join((folder / f"{part}.lua").read_bytes() for part in _PARTS[name])
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
