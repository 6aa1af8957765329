"""What workers ask of the store. Each method runs one Lua file."""

from collections.abc import Iterable, Sequence

from .._config.keys import printable
from .._store.clients import Client
from .._store.runner import Runner
from .._store.scripts import script
from .claims import StoredNeeds, broker_prefix
from .protocol import (
    Admission,
    AllJoined,
    Arrival,
    Beat,
    Copy,
    Execution,
    Fate,
    Fates,
    Grant,
    Joined,
    Nothing,
    Renewal,
    Request,
    Reviews,
    Revision,
    Start,
    Started,
    Step,
    Stepped,
)


class Store:
    def __init__(self, client: Client, *, prefix: str, lease: int, warm_up: int = 0) -> None:
        self.runner = Runner(client, prefix, lease, warm_up)
        self.lease, self.health = lease, self.runner.health
        self._run = self.runner.run

    def link_scripts(self) -> None:
        """Otherwise each thread would do it with its first message, while that has a lock or a place in a window."""
        for command in ("start", "admit", "join", "step", "unlock"):
            script(command)

    def start(self, start: Start) -> Grant | None:
        return self._run("start", start, Started).grant

    def admit(
        self,
        token: str,
        arrival: Arrival,
        needs: StoredNeeds,
        addresses: Sequence[str],
        wait_for: Sequence[str],
        body: bytes,
        unique: Request | None = None,
    ) -> Admission:
        request = {"token": token, "arrival": arrival, "needs": dict([needs]), "addresses": addresses}
        request["wait_for"] = wait_for
        return self._run("admit", request | {"unique": unique} if unique else request, Admission, body)

    def join(
        self,
        arrivals: Sequence[Arrival],
        needs: Iterable[StoredNeeds],
        bodies: Sequence[bytes],
        addresses: Sequence[str] = (),
    ) -> list[Joined]:
        request = {"arrivals": arrivals, "needs": dict(needs), "addresses": addresses}
        return self._run("join", request, AllJoined, *bodies).joined

    def step(self, step: Step) -> Stepped:
        reply, bodies = self.runner.run_for_messages("unlock" if step.only_unlocks() else "step", step, Stepped)
        for taken, body in zip(reply.taken, bodies, strict=False):
            taken.body = body
        return reply

    def pause(self, keys: Sequence[str], duration: int | None) -> None:
        """With no duration, until they are resumed."""
        self._run("pause", {"keys": keys} | ({} if duration is None else {"duration": duration}), Nothing)

    def renew(self, executions: Sequence[Execution], after_outage: bool) -> list[tuple[str, str]]:
        return self._run("renew", {"executions": executions, "after_outage": after_outage}, Renewal).lost

    def beat(self, addresses: Sequence[str], renewed_since: int = 0) -> Beat:
        return self._run("beat", {"addresses": addresses, "renewed_since": renewed_since}, Beat)

    def review(
        self,
        address: str,
        age: int,
        most: int,
        revisions: Sequence[Revision] = (),
        needs: Iterable[StoredNeeds] = (),
        addresses: Sequence[str] = (),
    ) -> Reviews:
        request = {"address": address, "age": age, "most": most, "revisions": revisions, "needs": dict(needs)}
        reply, bodies = self.runner.run_for_messages("review", request | {"addresses": addresses}, Reviews)
        for review, body in zip(reply.reviews, bodies, strict=True):
            review.body = body
        return reply

    def keep(self, broker: str, kept: Sequence[Copy], discarded: Sequence[str]) -> list[Fate]:
        names = {"broker": broker_prefix(broker), "broker_name": printable(broker)}
        return self._run("keep", names | {"kept": kept, "discarded": discarded}, Fates).fates

    def restore_spent(self, origins: Sequence[str]) -> None:
        self._run("keep", {"spent": origins}, Nothing)

    def confirm_writes(self) -> None:
        self._run("confirm_writes", {}, Nothing)

    def close(self) -> None:
        self.runner.connections.close()
