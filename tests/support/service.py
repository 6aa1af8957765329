"""A service's quota, as the service keeps it, and another client that shares it. Times are in seconds."""

import math
import random


class ServiceQuota:
    """A fixed window, or with ``is_steady`` a bucket that refills all the time. It is full at time 0."""

    def __init__(self, limit, period, unit, *, is_steady, others=0.0, cost=1, seed=0):
        """The other client asks for the share ``others`` of it, at random times, ``cost`` at a time.

        It makes a refused call again as soon as there is room, so what it misses in one window it takes from the next.
        """
        self.limit, self.period, self.unit, self.is_steady = limit, period, unit, is_steady
        self.left, self.time = limit, 0
        self.calls = self.refused = self.used_by_us = self.used_by_others = self._others_waiting = 0
        self._chance, self._cost, self._pace = random.Random(seed), cost, others * limit / period / cost
        self._others_next = self._chance.expovariate(self._pace) if others else math.inf

    def call(self, now, cost):
        """Returns whether the call is admitted, and the headers of its response."""
        self.advance(now)
        is_admitted = cost <= self.left
        self.calls, self.refused = self.calls + 1, self.refused + (not is_admitted)
        if is_admitted:
            self.left, self.used_by_us = self.left - cost, self.used_by_us + cost
        if self.is_steady:
            reset = (self.limit - self.left) / self.limit * self.period
        else:
            reset = self.period - self.time % self.period
        facts = {"limit": self.limit, "remaining": math.floor(self.left), "reset": f"{math.ceil(reset * 1000)}ms"}
        return is_admitted, {f"x-ratelimit-{name}-{self.unit}": str(value) for name, value in facts.items()}

    def advance(self, now):
        while self._others_next <= now:
            self._others_waiting += 1
            self._refill(self._others_next)
            self._others_next += self._chance.expovariate(self._pace)
        self._refill(max(now, self.time))

    def share_used(self):
        """Of what it could have given so far. What a bucket still holds has not been lost."""
        periods = self.time / self.period
        given = self.limit * (periods + 1) - self.left if self.is_steady else self.limit * math.ceil(periods)
        return (self.used_by_us + self.used_by_others) / given

    def _refill(self, now):
        if self.is_steady:
            self.left = min(self.limit, self.left + (now - self.time) * self.limit / self.period)
        elif now // self.period > self.time // self.period:
            self.left = self.limit
        self.time = now
        while self._others_waiting and self._cost <= self.left:
            self._others_waiting -= 1
            self.left, self.used_by_others = self.left - self._cost, self.used_by_others + self._cost
