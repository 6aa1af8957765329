"""The guard for locks: which ones a message needs, and how many may hold each."""

from functools import partial
from typing import Any

from dramatiq import MessageProxy

from ..._config import Options
from ..._config.errors import ConfigurationError
from ..._config.keys import KeyPattern, actor_scope, scoped_key, shared_key
from ..._config.locks import Overlap, check_lock_count, holder_count_from_callable
from ..._config.parameters import Reader
from ..._config.policies import WAIT
from ..._lines.claims import Claim
from .. import LOCK, ActorGuard


class LockClaim(Claim, frozen=True, tag="lock"):
    kind = "lock"

    limit: int
    expire_after: int | None = None

    def has_order(self) -> bool:
        """A lock for several is waited for like a quota, so that a waiter that cannot start wastes no room in it.

        If its policy turns messages away, though, it must count the ones that wait.
        """
        return self.limit <= 1 or not self.waits


Locks = Reader[list[LockClaim]]


class LockGuard(ActorGuard):
    kind, option = LOCK, "overlap_key"

    def __init__(self, options: Options) -> None:
        super().__init__(options, "overlap_release")
        self._options, self._actor_name = options, options.actor.actor_name
        self._scope = actor_scope(self._actor_name)
        self._expire_after = options["overlap_expire_after"]
        self._limit = options.reader("overlap_limit", holder_count_from_callable)
        if options["overlap_key"] is True and options["overlap_shared"] and "overlap_shared" in options.given:
            raise ConfigurationError(
                f"Actor {self._actor_name!r} has overlap_shared=True, but overlap_key=True is "
                "the actor itself. Give the key a name that the other actors use too."
            )
        self._is_ordered = options["overlap_ordered"]
        if self._is_ordered:
            self._check_ordered()
        self._parts = options.compiled("overlap_key", lambda value: [self._compile(item) for item in _listed(value)])

    def claims(self, message: MessageProxy) -> list[Claim]:
        locks = [lock for part in self._parts for lock in part(message)]
        if self._is_ordered and any(lock.limit > 1 for lock in locks):
            raise self._not_with("a limit above 1, which lets messages run side by side")
        return [*self._each_once(locks)] if len(locks) > 1 else [*locks]

    def _check_ordered(self) -> None:
        options = self._options
        own_limits = [each.limit for each in _listed(options["overlap_key"]) if isinstance(each, Overlap)]
        if any(not callable(limit) and limit > 1 for limit in (options["overlap_limit"], *own_limits)):
            raise self._not_with("a limit above 1, which lets messages run side by side")
        for name, guard in (("overlap_release", "overlap_key"), ("rate_limit_release", "rate_limit")):
            if options.is_on(guard) and options[name] is not WAIT:
                raise self._not_with(f"a {name} other than WAIT, which takes a message out of its place")
        if options.is_on("unique_key"):
            raise self._not_with("unique_key, which lets a later message replace an earlier one")

    def _not_with(self, what: str) -> ConfigurationError:
        return ConfigurationError(f"{self._options.where('overlap_ordered')} cannot go with {what}. Remove one.")

    def _each_once(self, locks: list[LockClaim]) -> list[LockClaim]:
        """A lock that is named twice has the lower of its limits."""
        by_key: dict[str, LockClaim] = {}
        for lock in locks:
            if lock.key not in by_key or lock.limit < by_key[lock.key].limit:
                by_key[lock.key] = lock
        try:
            check_lock_count(len(by_key))
        except ValueError as error:
            raise ConfigurationError(f"{self._options.where('overlap_key')} gives {len(by_key):,}: {error}") from None
        # A callable that walks a set may give another order in each process.
        return [by_key[key] for key in sorted(by_key)]

    def _compile(self, item: Any) -> Locks:
        key, limit, shared = self._unpacked(item, self._limit, self._options["overlap_shared"])
        if key is True:
            if isinstance(item, Overlap) and shared:
                raise ValueError("the key True is the actor itself. Give a shared lock a name.")
            self._declare(KeyPattern(self._scope), item)
            return lambda message: [self._claim(self._scope, limit(message))]
        text_of = self._options.key("overlap_key", key)
        self._declare(KeyPattern.of(key, None if shared else self._scope), item)
        if callable(key):
            return partial(self._chosen_at_run_time, self._options.parameters.bind(key), limit, shared)
        return lambda message: [self._claim(self._name(text_of(message) or "", shared), limit(message))]

    def _declare(self, pattern: KeyPattern, item: Any) -> None:
        self.key_patterns.add(pattern)
        limit = item.limit if isinstance(item, Overlap) else self._options["overlap_limit"]
        if not callable(limit):
            self.declared[pattern] = self._claim(pattern.start, limit)

    def _chosen_at_run_time(
        self, choose: Reader[Any], usual_limit: Reader[int], usually_shared: bool, message: MessageProxy
    ) -> list[LockClaim]:
        locks = []
        for item in _listed(choose(message)):
            key, limit, shared = self._unpacked(item, usual_limit, usually_shared)
            if (text := self._options.parameters.key_text(key)) is not None:
                locks.append(self._claim(self._name(text, shared), limit(message)))
        return locks

    def _unpacked(self, item: Any, usual_limit: Reader[int], usually_shared: bool) -> tuple[Any, Reader[int], bool]:
        """A lock's key, its limit, and whether it is shared. Only an ``Overlap`` says the last two itself."""
        if not isinstance(item, Overlap):
            return item, usual_limit, usually_shared
        if not callable(limit := item.limit):
            return item.key, lambda message: limit, item.shared
        where = f"What the limit of an Overlap of actor {self._actor_name!r} returned"
        return item.key, self._options.parameters.bind_checked(limit, holder_count_from_callable, where), item.shared

    def _name(self, text: str, shared: bool) -> str:
        return shared_key(text) if shared else scoped_key(self._scope, text)

    def _claim(self, name: str, limit: int) -> LockClaim:
        return LockClaim(LOCK.key(name), self.may_wait, limit, self._expire_after)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
