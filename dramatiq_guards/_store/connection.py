"""Connections to the store, made with the user's client settings but kept out of its pool.

Dramatiq interrupts threads at any instruction. A pooled connection could then go to the broker
with our reply unread. Ours is reused only after a whole exchange.
"""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import redis
from redis.exceptions import MovedError, NoScriptError, RedisClusterException

from .clients import Client, inspect, is_refusal
from .failover import TIMEOUT_SECONDS, Replicas, SentinelPrimary, Server, primary_of, server_of
from .scripts import Script

T = TypeVar("T")

REDIS_ERRORS = (redis.RedisError, RedisClusterException, OSError)
_WORTH_REPEATING = (redis.ConnectionError, redis.ReadOnlyError, MovedError)
#: A proxy or a NAT may drop a connection that is idle for a minute, and tell neither end.
_LONGEST_IDLE_SECONDS = 30
#: The command in Redis's protocol. redis-py would take ten times as long to pack it.
_EVALSHA = b"*%d\r\n$7\r\nEVALSHA\r\n$40\r\n%b\r\n$1\r\n1\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n"


class Sender:
    """One connection. It numbers its requests, so that the store can tell a repeat."""

    def __init__(self) -> None:
        self.connection: Any = None
        self.name = secrets.token_urlsafe(9).encode()
        #: The number of its request, and that of the last one that it sent.
        self.number = self.sent = 0
        self.used_at = 0.0

    def is_healthy(self) -> bool:
        try:
            self.connection.check_health()
        except REDIS_ERRORS:
            return False
        return True

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.disconnect()


class Connections:
    def __init__(self, client: Client, prefix: str, renewal_seconds: float) -> None:
        # A frozen store must be noticed before leases lapse.
        self.primary = primary_of(client, prefix, max(renewal_seconds, TIMEOUT_SECONDS))
        #: The server that requests went to last.
        self.server: Server | None = None
        #: Whether a message is acknowledged to a broker elsewhere once the store has it.
        self.has_only_copies = False
        #: Whether the broker is on the same Redis, and may go on writing to a primary that has been replaced.
        self.moves_with_broker = False
        #: Told of each thing about the server that weakens a guarantee.
        self.on_problem: Callable[[str], None] = lambda problem: None
        self._prefix = prefix.encode()
        self._has_sentinel = isinstance(self.primary, SentinelPrimary)
        self._replicas: dict[Server, Replicas] = {}
        self._is_inspected = False
        self._idle: list[Sender] = []
        self._pid = os.getpid()

    def share_with(self, broker_client: Any) -> None:
        """The store is the Redis of a broker that has this client."""
        if isinstance(self.primary, SentinelPrimary):
            self.primary.broker_pool, self.moves_with_broker = broker_client.connection_pool, True

    def use(self, exchange: Callable[[Sender, T], Any], request: T) -> Any:
        """Lend ``exchange`` an idle connection, or a new one, for one request and its reply."""
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            sender = self._idle.pop()
        except IndexError:
            sender = Sender()
        sender.number += 1
        try:
            try:
                reply = exchange(sender, request)
            except _WORTH_REPEATING:
                # An idle connection may have been closed, a reply lost, or the primary replaced. A repeat is safe.
                if not sender.connection:
                    raise
                sender.disconnect()
                self._doubt()
                reply = exchange(sender, request)
        except BaseException as error:
            if isinstance(error, redis.ResponseError) and is_refusal(str(error)) and self._is_inspected:
                # The exchange is whole, and a new connection would be refused the same.
                self._idle.append(sender)
                raise
            sender.disconnect()
            if isinstance(error, REDIS_ERRORS):
                self._doubt()
            raise
        self._idle.append(sender)
        return reply

    def evaluate(self, sender: Sender, call: tuple[Script, bytes, bytes, Sequence[bytes]]) -> Any:
        """A script, and what request.lua reads: the process's settings, the JSON and the encoded messages."""
        (script, process, request, bodies), prefix, now = call, self._prefix, time.monotonic()
        connection, is_stale = sender.connection, now - sender.used_at > _LONGEST_IDLE_SECONDS
        if connection and (is_stale or (connection.health_check_interval and not sender.is_healthy())):
            # The others have been idle for longer.
            sender.disconnect()
            self._drop_idle()
        connection = sender.connection or self._connect(sender)
        header = b"%b %d %d %b" % (sender.name, sender.number, sender.number == sender.sent, process)
        sender.sent, sender.used_at = sender.number, now
        words = (6 + len(bodies), script.sha, len(prefix), prefix, len(request), request, len(header), header)
        packed = _EVALSHA % words
        if bodies:
            packed += b"".join([b"$%d\r\n%b\r\n" % (len(body), body) for body in bodies])
        try:
            connection.send_packed_command([packed], check_health=False)
            reply = connection.read_response(disable_decoding=True)
        except NoScriptError:
            connection.send_command(b"EVAL", script.source, b"1", prefix, request, header, *bodies)
            reply = connection.read_response(disable_decoding=True)
        if self._has_sentinel or self.has_only_copies:
            server = server_of(connection)
            replicas = self._replicas.get(server) or self._replicas.setdefault(server, Replicas(self.primary))
            replicas.confirm(connection, waits=self._has_sentinel or any(bodies))
        return reply

    def read(self, sender: Sender, commands: Sequence[Sequence[object]]) -> list[Any]:
        connection = sender.connection or self._connect(sender)
        connection.send_packed_command(connection.pack_commands(commands))
        return [connection.read_response(disable_decoding=True) for _ in commands]

    def _connect(self, sender: Sender) -> Any:
        sender.connection = connection = self.primary.connect()
        self.server = server_of(connection)
        if not self._is_inspected:
            for problem in inspect(connection, needs_replicas=self._has_sentinel or self.has_only_copies):
                self.on_problem(problem)
            self._is_inspected = True
        return connection

    def _doubt(self) -> None:
        """The other connections may lead to a former primary too."""
        self.primary.doubt()
        self.close()

    def close(self) -> None:
        self._is_inspected = False
        self._drop_idle()

    def _drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for sender in idle:
            sender.disconnect()
