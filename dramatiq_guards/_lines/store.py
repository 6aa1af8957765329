"""What workers ask of the store. Each method runs the command of its name, which lua/commands describes."""

from collections.abc import Sequence

from msgspec.structs import asdict

from .._store.clients import Client
from .._store.runner import Runner
from .._store.scripts import script
from .claims import Claim
from .replies import (
    Admission,
    Beat,
    Fate,
    Fates,
    Finished,
    Grant,
    Nothing,
    Offer,
    Renewal,
    Reviews,
    Revised,
    Started,
    Waiter,
)
from .requests import Arrival, Copy, Done, Ending, Execution, Needs, Request, Revision, Wish


class _Start(Request):
    token: str
    claims: Sequence[Claim]
    time_limit: int
    tenant: str | None = None
    deadline: int | None = None


class _Sleep(Request):
    arrival: Arrival
    key: str
    duration: int
    unused_token: str | None = None


class Store:
    def __init__(self, client: Client, *, prefix: str, lease: int, warm_up: int = 0) -> None:
        self.runner = Runner(client, prefix, lease, warm_up)
        self.lease, self.health = lease, self.runner.health
        self._run = self.runner.run

    def link_scripts(self) -> None:
        """Otherwise each thread would do it with its first message, while that has a lock or a place in a window."""
        for command in ("start", "admit", "take", "finish", "finish_and_take", "acknowledge", "acknowledge_and_take"):
            script(command)

    def start(
        self, token: str, claims: Sequence[Claim], time_limit: int, tenant: str | None, deadline: int | None
    ) -> Grant | None:
        return self._run("start", _Start(token, claims, time_limit, tenant, deadline), Started).grant

    def admit(
        self,
        token: str,
        needs: Needs,
        arrival: Arrival,
        addresses: Sequence[str],
        wait_for: Sequence[str],
        body: bytes,
        unique: Request | None = None,
    ) -> Admission:
        request = {"token": token, "needs": needs, "arrival": arrival, "addresses": addresses, "wait_for": wait_for}
        return self._run("admit", request | {"unique": unique} if unique else request, Admission, body)

    def join(self, needs: Needs, arrival: Arrival, body: bytes) -> Waiter:
        return self._run("join", {"needs": needs, "arrival": arrival}, Waiter, body)

    def sleep(self, arrival: Arrival, key: str, duration: int, body: bytes, unused_token: str | None = None) -> Waiter:
        return self._run("sleep", _Sleep(arrival, key, duration, unused_token), Waiter, body)

    def take(self, wish: Wish) -> Offer:
        return self._offer("take", wish)

    def finish(self, ending: Ending) -> Finished:
        return self._run("finish", ending, Finished)

    def finish_and_take(self, ending: Ending, wish: Wish) -> Offer:
        return self._offer("finish_and_take", {**asdict(wish), "ending": ending})

    def acknowledge(self, done: Done) -> None:
        self._run("acknowledge", done, Nothing)

    def acknowledge_and_take(self, done: Done, wish: Wish) -> Offer:
        return self._offer("acknowledge_and_take", {**asdict(wish), "done": done})

    def give_back(self, token: str) -> None:
        self._run("give_back", {"token": token}, Nothing)

    def pause(self, keys: Sequence[str], duration: int | None) -> None:
        """With no duration, until they are resumed."""
        self._run("pause", {"keys": keys} | ({} if duration is None else {"duration": duration}), Nothing)

    def renew(self, executions: Sequence[Execution], after_outage: bool) -> list[tuple[str, str]]:
        return self._run("renew", {"executions": executions, "after_outage": after_outage}, Renewal).lost

    def beat(self, addresses: Sequence[str], renewed_since: int = 0) -> Beat:
        return self._run("beat", {"addresses": addresses, "renewed_since": renewed_since}, Beat)

    def review(self, address: str, age: int, most: int) -> Reviews:
        reply, bodies = self.runner.run_for_messages("review", {"address": address, "age": age, "most": most}, Reviews)
        for review, body in zip(reply.reviews, bodies, strict=True):
            review.body = body
        return reply

    def revise(self, revisions: Sequence[Revision], addresses: Sequence[str]) -> int:
        return self._run("revise", {"revisions": revisions, "addresses": addresses}, Revised).moved

    def keep(self, broker: str, kept: Sequence[Copy], discarded: Sequence[str]) -> list[Fate]:
        return self._run("keep", {"broker": broker, "kept": kept, "discarded": discarded}, Fates).fates

    def restore_spent(self, origins: Sequence[str]) -> None:
        self._run("restore_spent", {"origins": origins}, Nothing)

    def confirm_writes(self) -> None:
        self._run("confirm_writes", {}, Nothing)

    def close(self) -> None:
        self.runner.connections.close()

    def _offer(self, command: str, request: object) -> Offer:
        offer, (body,) = self.runner.run_for_messages(command, request, Offer)
        if offer.taken:
            offer.taken.body = body
        return offer
