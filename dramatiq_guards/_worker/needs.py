"""Working out what one message needs, by the running code."""

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from dramatiq import Message, MessageProxy

from .._config.keys import printable
from .._dramatiq.neighbours import time_limit_of
from .._guards.rate.claim import RateClaim
from .._lines.claims import Claim
from .._lines.requests import Arrival, Needs
from .._lines.routes import Route
from .order import Standing, default_priority
from .plan import Plan


def claims_of(plan: Plan, message: MessageProxy) -> list[Claim]:
    return [claim for demand in plan.demands.values() for claim in demand.claims(message)]


def tenant_of(claims: Sequence[Claim], standing: Standing | None = None) -> str | None:
    """With no ``fair_key``, messages take turns by the values of their limits' ``by`` keys."""
    if standing and standing.tenant is not None:
        return standing.tenant
    values = [claim.by for claim in claims if isinstance(claim, RateClaim) and claim.by is not None]
    return ", ".join(dict.fromkeys(values)) if values else None


def time_limit_for(plan: Plan, options: dict[str, Any]) -> int:
    return time_limit_of(plan.actor, options["time_limit"]) if "time_limit" in options else plan.time_limit


def digest_of(claims: Sequence[Claim]) -> str:
    return base64.b64encode(hashlib.blake2b(msgspec.json.encode(claims), digest_size=6).digest()).decode()


def needs_of(
    plan: Plan,
    message: MessageProxy,
    claims: Sequence[Claim],
    route: Route,
    deadline: int | None,
    standing: Standing | None = None,
) -> Needs:
    """``standing`` is given if it has been read already."""
    standing = standing or (plan.standing(message) if plan.standing else Standing())
    return Needs(
        claims=claims,
        address=route.address,
        priority=default_priority(plan.options) if standing.priority is None else standing.priority,
        weight=standing.weight or 1,
        time_limit=time_limit_for(plan, message.options),
        digest=digest_of(claims),
        tenant=tenant_of(claims, standing),
        fair=standing.tenant is not None,
        deadline=deadline,
    )


def unknown_needs(route: Route) -> Needs:
    """For a waiter whose needs cannot be worked out here. It is taken at once, and asks like a newcomer."""
    return Needs(claims=(), address=route.address, priority=0, weight=1, time_limit=0, digest="")


def arrival_of(message: Message[Any] | MessageProxy, origin: str, route: Route) -> Arrival:
    return Arrival(printable(str(message.message_id)), origin, route.address, route.text)
