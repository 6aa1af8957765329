"""What the store needs of its client, its server and its user, and what to say when something is missing."""

import re
from typing import Any
from urllib.parse import urlsplit

import redis

from .._config.errors import ConfigurationError

Client = redis.Redis | redis.RedisCluster

OLDEST_VERSION = (6, 2)

_DENIED = re.compile(r"NOPERM|no permissions|can't run this command|can't access|ACL failure", re.IGNORECASE)
_UNKNOWN = re.compile(r"unknown (?:redis |valkey |sub)?command(?: ['`](\w+))?", re.IGNORECASE)
_NAMED_COMMAND = re.compile(r"run the '([\w|]+)' command")
_CALLED_COMMAND = re.compile(r"redis\.call\('(\w+)'")
_parse_info = redis.Redis().response_callbacks["INFO"]


def check_client(client: object, where: str) -> None:
    if not isinstance(client, Client):
        raise ConfigurationError(
            f"{where} is not usable: use a redis.Redis or a redis.RedisCluster, which speak to Valkey too. "
            "Or give the guards a Redis by its URL, with the keyword url."
        )
    if not getattr(getattr(client, "connection_pool", None), "is_master", True):
        raise ConfigurationError(f"{where} is not usable: it leads to a replica. Use Sentinel's master_for().")


def check_url(url: str, where: str) -> None:
    """The error leaves the URL out, because it may hold a password."""
    try:
        parts = urlsplit(url)
        # A "/", "?" or "#" in a password ends the host early, and part of the password would be logged as one.
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        if parts.scheme != "memory":
            # This does not connect. An unknown name in the query is a TypeError.
            redis.ConnectionPool.from_url(url).make_connection()
    except (ValueError, TypeError, redis.RedisError):
        raise ConfigurationError(
            f"{where} is not usable: check its port and its query, and percent-encode the password."
        ) from None


def client_for(url: str) -> Client:
    if not url.startswith("memory://"):
        return redis.Redis.from_url(url)
    try:
        import fakeredis
        import lupa  # noqa: F401
    except ImportError:
        raise ConfigurationError(
            "The in-process store needs the extra 'memory': pip install 'dramatiq-guards[memory]'"
        ) from None
    client = fakeredis.FakeRedis(server=fakeredis.FakeServer())
    # The first connection makes the database. Threads that raced to it could each get their own.
    client.ping()
    return client


def address_of(client: Client) -> str:
    """Which server and database a client uses, with no credentials."""
    if isinstance(client, redis.RedisCluster):
        return f"Redis Cluster at {min(client.nodes_manager.startup_nodes)}"
    pool = client.connection_pool
    settings = pool.connection_kwargs
    host = str(settings.get("host", "localhost")).replace("localhost", "127.0.0.1")
    place = getattr(pool, "service_name", None) or settings.get("path") or f"{host}:{settings.get('port', 6379)}"
    return f"{place}/{settings.get('db', 0)}"


class UnfitServer(redis.ResponseError):
    pass


def info(connection: Any, section: str) -> dict[str, Any]:
    """It is empty if the server does not say."""
    connection.send_command("INFO", section)
    try:
        return dict(_parse_info(connection.read_response()))
    except redis.ResponseError:
        return {}


def inspect(connection: Any, *, needs_replicas: bool) -> list[str]:
    """Refuses a server that cannot run the scripts, and returns whatever weakens the guarantees on one that can."""
    fields = info(connection, "default")
    version, policy = str(fields.get("redis_version", "")), str(fields.get("maxmemory_policy"))
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VERSION:
        raise UnfitServer("The guards need Redis {}.{} or later, and this is {}.".format(*OLDEST_VERSION, version))
    problems = []
    if policy.startswith("allkeys") and fields.get("maxmemory") != 0:
        problems.append(
            f"The guards' store has maxmemory-policy {policy}. When it is full, it will forget quotas, locks and "
            "waiting messages. Set it to noeviction or to a volatile-* policy."
        )
    if needs_replicas and not (fields and _may_wait(connection)):
        problems.append(
            "The guards' store does not allow INFO or WAIT, so a failover can lose what it has just accepted. "
            "Give its user the rights +info +wait."
        )
    return problems


def _may_wait(connection: Any) -> bool:
    connection.send_command("WAIT", 0, 1)
    try:
        connection.read_response()
    except redis.ResponseError as error:
        return "replica" in str(error)
    return True


def pattern_for(prefix: str) -> str:
    """The ACL pattern of all the store's keys and channels."""
    return re.sub(r"[*?\[\]\\]", r"\\\g<0>", prefix) + "*"


def is_refusal(error: str) -> bool:
    return bool(_UNKNOWN.search(error) or _DENIED.search(error))


def what_is_refused(error: str, prefix: str, failed_line: str = "") -> str | None:
    """A sentence that names a missing right or command. Often only a script's line tells which command it is."""
    called = _CALLED_COMMAND.findall(failed_line)
    if unknown := _UNKNOWN.search(error):
        # The error itself may quote a message's arguments.
        return f"The guards' store has the command {(unknown[1] or ' or '.join(called)).upper()} disabled."
    if not _DENIED.search(error):
        return None
    if command := _NAMED_COMMAND.search(error):
        right = f"+{command[1].lower()}"
    elif "channel" in error or "key" in error:
        right = ("&" if "channel" in error else "~") + pattern_for(prefix)
    else:
        right = " ".join(f"+{each.lower()}" for each in called)
    return f"The user of the guards' store lacks the ACL right {right}. Redis says: {error}." if right else None
