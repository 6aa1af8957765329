"""The guard for circuits: which circuit a message needs, and what its exceptions mean for it."""

from functools import partial
from typing import Any, Literal, NamedTuple

from dramatiq import MessageProxy, RateLimitExceeded
from dramatiq.middleware import TimeLimitExceeded

from ..._config import Options, values
from ..._config.keys import PER_MESSAGE, KeyPattern, actor_scope, scoped_key, shared_key
from ..._config.policies import DOUBLING, Timed, timed
from ..._dramatiq.history import history_of
from ..._lines.claims import Claim
from .. import CIRCUIT, ActorGuard


class CircuitClaim(Claim, frozen=True, tag="circuit"):
    kind = "circuit"

    threshold: int
    decay: int
    #: Whether a circuit has counted an exception of this message before.
    failed: bool = False
    #: The share of runs that must fail as well, from 0 to 1.
    share: float | None = None
    probe_after: int | None = None

    def has_failed(self) -> bool:
        return self.failed


class Judgement(NamedTuple):
    """What a circuit makes of an actor's exception."""

    action: Literal["count", "drop", "fail"]
    key: str
    backoff: Timed = 0
    report: bool = False


class CircuitGuard(ActorGuard):
    kind, option = CIRCUIT, "exception_threshold"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._options = options
        self._scope = actor_scope(options.actor.actor_name)
        self._threshold, self._decay = options["exception_threshold"], options["exception_decay"]
        self._rate = options["exception_rate"]
        self._probe_after = options.compiled("exception_probe_after", self._within_decay)
        #: A run that lasts longer than this counts as a failure.
        self.slow_run: int | None = options["exception_slow"]
        self.spares_last_attempt = options["exception_backoff"] is DOUBLING
        key = options["exception_key"]
        self._per_message = key is PER_MESSAGE
        read_key = partial(options.key, "exception_key")
        self._key = None if key in (None, PER_MESSAGE) else options.compiled("exception_key", read_key)
        own = KeyPattern(self._scope + ":", True) if self._per_message else KeyPattern(self._scope)
        self.key_patterns = {KeyPattern.of(key, None) if self._key else own}

    def _within_decay(self, probe_after: int | None) -> int | None:
        """A default for all actors may be longer than one actor's decay, which then applies."""
        if "exception_probe_after" in self._options.given and probe_after and probe_after > self._decay:
            raise ValueError(f"it doubles up to exception_decay, so use at most {values.duration_text(self._decay)}.")
        return probe_after

    def claims(self, message: MessageProxy) -> list[Claim]:
        if self._per_message:
            name = scoped_key(self._scope, message.message_id)
        else:
            value = self._key(message) if self._key else None
            name = self._scope if value is None else shared_key(value)
        has_failed = "failing_since" in history_of(message.options)
        return [
            CircuitClaim(
                CIRCUIT.key(name), True, self._threshold, self._decay, has_failed, self._rate, self._probe_after
            )
        ]

    def judge(self, message: MessageProxy, claim: Claim, exception: BaseException) -> Judgement | None:
        options = self._options
        if _matches(options["exception_delete_when"], exception):
            return Judgement("drop", claim.key)
        if _matches(options["exception_fail_when"], exception):
            return Judgement("fail", claim.key)
        expected = message.options.get("throws") or options.actor.options.get("throws") or ()
        if isinstance(exception, expected) or not _is_counted(options["exception_when"], exception):
            return None
        backoff, report = options["exception_backoff"], options["exception_report"]
        if callable(backoff):
            where = f"What the exception_backoff of actor {options.actor.actor_name!r} returned"
            backoff = values.explained(timed, backoff(exception), where)
        return Judgement("count", claim.key, backoff, bool(report(exception) if callable(report) else report))


def _is_counted(test: Any, exception: BaseException) -> bool:
    if isinstance(exception, RateLimitExceeded):
        # Dramatiq's own limiters turn a message away like `Retry`, and say nothing of the service.
        test = tuple(each for each in test if issubclass(each, RateLimitExceeded)) if isinstance(test, tuple) else ()
    return _matches((Exception, TimeLimitExceeded) if test is None else test, exception)


def _matches(test: Any, exception: BaseException) -> bool:
    return bool(test(exception)) if callable(test) else isinstance(exception, test or ())
