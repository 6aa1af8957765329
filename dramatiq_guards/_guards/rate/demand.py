"""The guard for quotas. rate_claims.py works out its claims."""

from functools import partial

from dramatiq import MessageProxy

from ..._config.keys import actor_scope
from ..._config.options import Options
from ..._lines.claims import Claim
from ..demand import Demand
from .limits import KIND, RateClaims


class RateDemand(Demand):
    kind = KIND

    def __init__(self, options: Options) -> None:
        super().__init__(options, "rate_limit_release")
        name, read_key = options.actor.actor_name, partial(options.key, "rate_limit")
        where = f"the rate_limit of actor {name!r}"
        claims = RateClaims(options.parameters, options.settings, where, read_key, waits=self.may_wait)
        options.compiled("rate_limit", lambda value: claims.compile(value, actor_scope(name)))
        self._claims, self.key_patterns, self.limiter_names = claims.of, claims.key_patterns, claims.limiter_names
        self.declared = claims.declared

    def claims(self, message: MessageProxy) -> list[Claim]:
        return self._claims(message)
