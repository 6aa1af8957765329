"""Finding the server that has the store now, for each kind of client, and waiting for its replicas."""

import time
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool

from .clients import info

TIMEOUT_SECONDS = 2
_SHORTEST_TIMEOUT = 0.5
#: Sentinel takes up to a second to see that the replica it promoted has obeyed.
_SWITCH_SECONDS = 2

_WAIT_MILLISECONDS = 250
_RECOUNT_SECONDS = 1
#: In this long, a replica may have come and been promoted unseen.
_UNSEEN_SECONDS = 5
#: A replica reports every second. One that has been silent for longer than this is gone.
_SILENT_SECONDS = 2
#: With no Sentinel to ask, a primary that has lost a replica is trusted if it is still the primary after this long.
DOUBT_SECONDS = 15

Server = tuple[str, int]


def server_of(connection: Any) -> Server:
    return getattr(connection, "host", ""), getattr(connection, "port", 0)


def _own_settings(settings: dict[str, Any], longest_timeout: float) -> dict[str, Any]:
    timeouts = {
        name: min(max(settings.get(name) or TIMEOUT_SECONDS, _SHORTEST_TIMEOUT), longest_timeout)
        for name in ("socket_timeout", "socket_connect_timeout")
    }
    # hiredis decodes what it reads ahead, even if the next read asks for bytes.
    return settings | timeouts | {"retry": Retry(NoBackoff(), 0), "decode_responses": False, "encoding": "utf-8"}


class Primary:
    """The server at the client's own address."""

    def __init__(self, client: Any, key: str, longest_timeout: float) -> None:
        self._client, self._key, self._longest_timeout = client, key, longest_timeout

    def connect(self) -> Any:
        connection = self._unconnected(self._client)
        connection.connect()
        return connection

    def doubt(self) -> None:
        """A request has failed, so the store may have moved."""

    def _unconnected(self, client: Any) -> Any:
        pool = client.connection_pool
        return pool.connection_class(**_own_settings(pool.connection_kwargs, self._longest_timeout))


class ClusterPrimary(Primary):
    """The node that has the store's slot."""

    _is_in_doubt = False

    def connect(self) -> Any:
        cluster = self._client
        if self._is_in_doubt:
            # A client that reads from replicas is never redirected, so it does not learn of a failover by itself.
            cluster.nodes_manager.initialize()
            self._is_in_doubt = False
        connection = self._unconnected(cluster.get_redis_connection(cluster.get_node_from_key(self._key)))
        connection.connect()
        return connection

    def doubt(self) -> None:
        self._is_in_doubt = True


class _Opinion(NamedTuple):
    """One Sentinel's."""

    #: Sentinel's ``config-epoch``, which each failover raises.
    version: int
    primary: Server
    #: The server that it is replacing.
    outgoing: Server | None


class SentinelPrimary(Primary):
    """The server that the Sentinels name.

    redis-py believes the first that answers. But a planned failover is known at first only to the one that runs it.
    """

    #: The pool of a broker on the same Redis. The store moves only when that does.
    broker_pool: Any = None

    def connect(self) -> Any:
        give_up_at = time.monotonic() + _SWITCH_SECONDS
        while not ((server := self.server()) and self._has_broker(server)):
            if time.monotonic() > give_up_at:
                raise MasterNotFoundError("Sentinel is replacing the primary.")
            time.sleep(0.05)
        connection = self._unconnected(self._client)
        connection.connect_to(server)
        return connection

    def _has_broker(self, server: Server) -> bool:
        # Asking the pool also makes it drop its connections to a former primary.
        return self.broker_pool is None or self.broker_pool.get_master_address() == server

    def server(self) -> Server | None:
        """Nothing while a failover has begun and has no new primary yet."""
        pool, opinions, failure = self._client.connection_pool, [], ""
        for sentinel in list(pool.sentinel_manager.sentinels):
            try:
                opinions += self._ask(sentinel.connection_pool.connection_kwargs)
            except (redis.RedisError, OSError) as error:
                failure = f" {error}"
        if not opinions:
            raise MasterNotFoundError(f"No Sentinel names a primary for {pool.service_name!r}.{failure}")
        primary = max(opinions, key=lambda opinion: opinion.version).primary
        if any(opinion.outgoing == primary for opinion in opinions):
            return None
        return getattr(pool.sentinel_manager, "_force_master_ip", None) or primary[0], primary[1]

    def _ask(self, address: dict[str, Any]) -> list[_Opinion]:
        pool = self._client.connection_pool
        manager = pool.sentinel_manager
        sentinel: Any = redis.Redis(address["host"], address["port"], **_own_settings(manager.sentinel_kwargs, 1))
        with sentinel:
            state = sentinel.sentinel_masters().get(pool.service_name)
            if not state or state["num-other-sentinels"] < manager.min_other_sentinels:
                return []
            primary = listed = (state["ip"], int(state["port"]))
            if "failover_in_progress" not in state["flags"]:
                return [_Opinion(int(state["config-epoch"]), primary, None)]
            # The list has the former primary until every other replica has followed the new one.
            with suppress(redis.ResponseError):
                host, port = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", pool.service_name)
                primary = (host.decode(), int(port))
            return [_Opinion(int(state["config-epoch"]), primary, listed)]


def primary_of(client: Any, key: str, longest_timeout: float) -> Primary:
    if isinstance(client, redis.RedisCluster):
        return ClusterPrimary(client, key, longest_timeout)
    has_sentinel = isinstance(client.connection_pool, SentinelConnectionPool)
    return (SentinelPrimary if has_sentinel else Primary)(client, key, longest_timeout)


class Replicas:
    """Makes sure that a request to one server will outlive a failover.

    Sentinel promotes a replica without telling the primary, which goes on accepting writes for ten seconds and then
    forgets them. The promoted replica has stopped confirming by then. So a request that every replica has confirmed
    is safe, and one that some have not is safe only if the primary is staying.
    """

    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._expected = 0
        self._counted_at = -inf
        self._missing_since: float | None = None

    def confirm(self, connection: Any, *, waits: bool) -> None:
        """Follow a request. Raises ``ConnectionError`` if it must be repeated on another server."""
        if not 0 <= time.monotonic() - self._counted_at < _RECOUNT_SECONDS:
            self._recount(connection)
        while waits and not self._all_confirm(connection):
            # A replica that is still there is only slow: one that is promoted closes its link.
            if self._recount(connection):
                return

    def _all_confirm(self, connection: Any) -> bool:
        if not (expected := self._expected):
            return True
        connection.send_command("WAIT", expected, _WAIT_MILLISECONDS)
        try:
            return bool(connection.read_response() >= expected)
        except redis.ResponseError:
            # Either the server has become a replica, or it does not allow WAIT.
            self._recount(connection)
            return True

    def _recount(self, connection: Any) -> bool:
        """Returns false while a replica is missing, and it is too soon to tell why."""
        now, fields = time.monotonic(), info(connection, "replication")
        if fields.get("role") == "slave":
            raise redis.ConnectionError("The server is a replica.")
        replicas = [each for each in fields.values() if isinstance(each, dict) and each.get("state") == "online"]
        count = sum(each.get("lag", 0) <= _SILENT_SECONDS for each in replicas)
        is_missing = count < self._expected
        if isinstance(self._primary, SentinelPrimary):
            # Sentinel is asked after the count, so it knows of any failover that the count shows.
            if (is_missing or now - self._counted_at > _UNSEEN_SECONDS) and self._primary.server() != server_of(
                connection
            ):
                self._counted_at = -inf
                raise redis.ConnectionError("Sentinel is replacing the primary.")
        elif is_missing:
            self._missing_since = missing_since = self._missing_since or now
            if now - missing_since < DOUBT_SECONDS:
                self._counted_at = now
                return False
        self._expected, self._counted_at, self._missing_since = count, now, None
        return True
