"""Running a command's script: a request goes as JSON, and a typed reply comes back."""

import itertools
import os
import re
import secrets
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import redis

from .._config.errors import ScriptError, StoreError
from .clients import Client, what_is_refused
from .connection import REDIS_ERRORS, Connections
from .health import Health
from .scripts import Script, script

T = TypeVar("T")

#: The version of what is stored. It is part of the keys' names and of each message's note.
FORMAT = 3


#: What Redis says when it is the server, and not the script, that is at fault.
_SERVER_FAULT = re.compile(
    r"OOM|maxmemory|READONLY|read.only|NOREPLICAS|MISCONF|LOADING|BUSY|CLUSTERDOWN|MASTERDOWN|non local key"
)

encode = msgspec.json.Encoder().encode


def _decoded(answer: bytes, kind: type[T]) -> T:
    # Lua has one kind of number, so a whole one may come as a float.
    return msgspec.json.decode(answer, type=kind, strict=False)


class Runner:
    def __init__(self, client: Client, prefix: str, lease: int, warm_up: int) -> None:
        self.prefix, self._lease, self._warm_up = f"{{{prefix}}}:", lease, warm_up
        self.connections = Connections(client, self.prefix, lease / 3000)
        self.health = Health(lease / 3000, probe=lambda: self.run("confirm_writes", {}, object))
        self._token_numbers = itertools.count()
        self.take_new_name()

    def take_new_name(self) -> None:
        """Take a new name in the store. A worker does so when it boots, which may be after a fork."""
        self.worker = f"{os.getpid():x}{secrets.token_urlsafe(6)}"
        self._process = f"{self.worker} {self._lease} {self._warm_up}".encode()

    def new_token(self) -> str:
        """Names one execution, which is what a lease belongs to."""
        return f"{self.worker}.{next(self._token_numbers)}"

    def run(self, command: str, request: object, kind: type[T], *bodies: bytes) -> T:
        """The script reads each encoded message as ``request.body(n)``."""
        return _decoded(self._evaluate(command, request, bodies), kind)

    def run_for_messages(self, command: str, request: object, kind: type[T], *bodies: bytes) -> tuple[T, list[bytes]]:
        """For a command that may return a list, of its reply and some encoded messages."""
        answer = self._evaluate(command, request, bodies)
        return (_decoded(answer[0], kind), answer[1:]) if type(answer) is list else (_decoded(answer, kind), [])

    def read(self, commands: Sequence[Sequence[object]]) -> list[Any]:
        """Plain commands in one round trip, with their replies undecoded. Others may write between them."""
        try:
            return self.connections.read(commands) if commands else []
        except REDIS_ERRORS as cause:
            raise self._explained(cause, Script(b"", b"", ())) from cause

    def _evaluate(self, command: str, request: object, bodies: tuple[bytes, ...]) -> Any:
        phase, source = self.health.phase, script(command)
        try:
            answer = self.connections.evaluate(source, self._process, encode(request), bodies)
        except REDIS_ERRORS as cause:
            error = self._explained(cause, source)
            if not isinstance(error, ScriptError):
                self.health.failed(phase, error)
            raise error from cause
        self.health.answered(phase)
        return answer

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
