"""The thread that renews leases, and delivers the requests that must reach the store in the end."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._errors import StoreError
from .._store import Claim, Reply, Store
from .background import Background

_RETRY_SECONDS = 0.2
_RENEWALS_A_SCRIPT = 100


class Keeper(Background):
    def __init__(self, store: Store) -> None:
        super().__init__("keeper")
        self._store = store
        self._leases: dict[str, tuple[list[str], Callable[[str], None]]] = {}
        self._owed: deque[Callable[[], Reply]] = deque()
        self._renewed = 0.0

    def renew(self, token: str, keys: list[str], on_lost: Callable[[str], None]) -> None:
        self._leases[token] = keys, on_lost

    def stop_renewing(self, token: str) -> None:
        self._leases.pop(token, None)

    def soon(self, name: str, claims: Sequence[Claim] = (), **fields: Any) -> None:
        self._owed.append(partial(self._store.ask, name, claims, **fields))
        self.wake()

    def insist(self, name: str, claims: Sequence[Claim] = (), **fields: Any) -> Reply | None:
        """Ask the store now. If it is down, keep asking in the background and return ``None``."""
        if not self._store.error:
            try:
                return self._store.ask(name, claims, **fields)
            except StoreError:
                pass
        self.soon(name, claims, **fields)
        return None

    def step(self) -> float:
        interval = self._store.lease / 3000
        try:
            if not 0 <= time.monotonic() - self._renewed < interval * 0.9:
                self._renew_all()
                self._renewed = time.monotonic()
            # Only as many as there are now, so that renewals keep their pace.
            for _ in range(min(len(self._owed), 100)):
                self._owed[0]()
                self._owed.popleft()
        except StoreError:
            time.sleep(min(_RETRY_SECONDS, interval))
            return 0
        return 0 if self._owed else self._renewed + interval - time.monotonic()

    def _renew_all(self) -> None:
        leases = [{"token": token, "key": key} for token, (keys, _) in self._leases.copy().items() for key in keys]
        for first in range(0, len(leases), _RENEWALS_A_SCRIPT):
            batch = leases[first : first + _RENEWALS_A_SCRIPT]
            for number in self._store.ask("running.renew", leases=batch)["lost"]:
                lost = batch[int(number) - 1]
                # It is not lost if its actor has ended in the meantime.
                if held := self._leases.get(lost["token"]):
                    held[1](lost["key"])
