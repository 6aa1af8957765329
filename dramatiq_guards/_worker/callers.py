"""The clock that callers of ``acquire`` sleep by. The tester puts its own in its place."""

import asyncio
import time

#: Dramatiq cannot interrupt a thread while it sleeps, so a long sleep is made of short ones.
_NAP_SECONDS = 0.25


class Callers:
    def now(self) -> float:
        return time.monotonic()

    def deadline(self, timeout: float) -> float:
        return self.now() + timeout

    def sleep_until(self, end: float) -> None:
        while (left := end - self.now()) > 0:
            time.sleep(min(left, _NAP_SECONDS))

    async def sleep_until_async(self, end: float) -> None:
        await asyncio.sleep(end - self.now())
