"""Claims, as the store's scripts read them."""

from collections.abc import Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
from typing import NamedTuple


class Rule(NamedTuple):
    """One rate of a rate claim, with what this message costs."""

    id: str
    starts: int
    period: int
    burst: int | None
    cost: float
    weighted: bool

    @property
    def capacity(self) -> int:
        return self.burst or self.starts

    @property
    def margin(self) -> int:
        """Added to the window, because an actor's request follows its start by a few uneven milliseconds.

        A longer window frees more starts at once, and their requests queue up in the worker.
        """
        span = self.period * self.capacity / self.starts
        return round(min(max(span / 20 - 30, 20), 250, span / 10))

    def encode(self) -> str:
        burst = f',"burst":{self.burst}' if self.burst else ""
        return (
            f'{{"id":"{self.id}","count":{self.starts},"period":{self.period},'
            f'"margin":{self.margin},"cost":{self.cost}{burst}}}'
        )


class Claim:
    """What a guard needs for one message. Its ``key`` starts with its ``kind``."""

    __slots__ = ("encoded", "has_by", "key", "kind", "rules")

    def __init__(
        self, kind: str, name: str, waits: bool, terms: str, rules: Sequence[Rule] = (), has_by: bool = False
    ) -> None:
        self.kind, self.key, self.rules, self.has_by = kind, f"{kind}:{name}", rules, has_by
        self.encoded = f'{{"kind":"{kind}","key":{quote(self.key)},"waits":{"true" if waits else "false"},{terms}}}'


def rate_claim(name: str, rules: Sequence[Rule], *, waits: bool, has_by: bool) -> Claim:
    return Claim("rate", name, waits, f'"rules":[{",".join([rule.encode() for rule in rules])}]', rules, has_by)


def lock_claim(name: str, limit: int, expire_after: int | None, *, waits: bool) -> Claim:
    return Claim("lock", name, waits, f'"limit":{limit}' + (f',"expire_after":{expire_after}' if expire_after else ""))


@lru_cache(maxsize=1024)
def circuit_claim(name: str, threshold: int, decay: int) -> Claim:
    return Claim("circuit", name, True, f'"threshold":{threshold},"decay":{decay}')
