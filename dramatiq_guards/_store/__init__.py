"""Talking to Redis. A request goes to a script as JSON, and a typed reply comes back."""

import itertools
import os
import re
import secrets
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, TypeVar

import msgspec
import redis

from .._config.errors import ScriptError, StoreError
from .clients import Client, what_is_refused
from .connection import REDIS_ERRORS, Connections
from .health import Health
from .scripts import Script, script

T = TypeVar("T")

#: What Redis says when it is the server, and not the script, that is at fault.
_SERVER_FAULT = re.compile(
    r"OOM|maxmemory|READONLY|read.only|NOREPLICAS|MISCONF|LOADING|BUSY|CLUSTERDOWN|MASTERDOWN|non local key"
)

_encode = msgspec.json.Encoder().encode


class Request(msgspec.Struct, omit_defaults=True):
    """A script's input, or a part of it. A field that has its default is left out, so Lua finds nil there."""


# Lua has one kind of number, so a whole one may come as a float.
_decoder: Any = cache(partial(msgspec.json.Decoder, strict=False))


class Store:
    def __init__(self, client: Client, *, prefix: str, lease: int, warm_up: int = 0) -> None:
        self.prefix, self.lease, self._warm_up = f"{{{prefix}}}:", lease, warm_up
        self.connections = Connections(client, self.prefix, lease / 3000)
        self.health = Health(lease / 3000, probe=self.confirm_writes)
        self._token_numbers = itertools.count()
        self.take_new_name()

    def take_new_name(self) -> None:
        """Take a new name in the store. A worker does so when it boots, which may be after a fork."""
        self.worker = f"{os.getpid():x}{secrets.token_urlsafe(6)}"
        self._process = f"{self.worker} {self.lease} {self._warm_up}".encode()

    def new_token(self) -> str:
        """Names one run of a message, which is what a lease belongs to."""
        return f"{self.worker}.{next(self._token_numbers)}"

    def run(self, name: str, request: object, reply: type[T], *bodies: bytes) -> T:
        """Run the Lua file of this name. It reads each encoded message as ``request.body(n)``.

        A script may answer with a list, of its JSON and some encoded messages. Those become the reply's ``bodies``.
        """
        connections, phase, source = self.connections, self.health.phase, script(name)
        try:
            answer = connections.use(connections.evaluate, (source, self._process, _encode(request), bodies))
        except REDIS_ERRORS as cause:
            error = self._explained(cause, source)
            if not isinstance(error, ScriptError):
                self.health.failed(phase, error)
            raise error from cause
        self.health.answered(phase)
        has_bodies = type(answer) is list
        decoded = _decoder(reply).decode(answer[0] if has_bodies else answer)
        if has_bodies:
            decoded.bodies = answer[1:]
        return decoded  # type: ignore[no-any-return]

    def read(self, commands: Sequence[Sequence[object]]) -> list[Any]:
        """Plain commands in one round trip, with their replies undecoded. Others may write between them."""
        try:
            return self.connections.use(self.connections.read, commands) if commands else []
        except REDIS_ERRORS as cause:
            raise self._explained(cause, Script(b"", b"", ())) from cause

    def confirm_writes(self) -> None:
        self.run("confirm_writes", {}, object)

    def _explained(self, cause: Exception, source: Script) -> StoreError:
        text = source.located(str(cause))
        if refusal := what_is_refused(text, self.prefix, source.failed_line(str(cause))):
            return StoreError(refusal)
        if type(cause) is redis.ResponseError and text != str(cause) and not _SERVER_FAULT.search(text):
            self.connections.on_problem(f"A script of the guards failed: {text}")
            return ScriptError(text)
        error = StoreError(f"{type(cause).__name__}: {text}")
        error.unreachable = not isinstance(cause, redis.ResponseError)
        return error
