"""The guard for quotas: turning limits into the rate claims of a message, or of a caller."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from dramatiq import MessageProxy
from msgspec.structs import replace

from ..._config import Options, Settings, values
from ..._config.calendar import Calendar, Resets, calendar_of
from ..._config.errors import ConfigurationError
from ..._config.keys import KeyPattern, actor_scope, fields_of, is_literal, literal, printable, scoped_key
from ..._config.limits import Limit, LimiterName, Limits, cost, limits, retuned
from ..._config.parameters import CallParameters, Parameters, Reader, checked
from ..._lines.claims import Claim
from .. import RATE, ActorGuard
from .claim import RateClaim, Rule

Claims = Reader[list[Claim]]


class _Quota(NamedTuple):
    """Whose quota a limit is, for one message."""

    key: str
    #: The value of its ``by``, if it has one. Messages take turns by it.
    tenant: str | None = None

    @classmethod
    def of(cls, scope: str, value: str | None, label: str = "") -> "_Quota":
        """That of a limit whose ``by`` gave this value."""
        if value is None:
            # Messages with no key share a quota, apart from any limit that has no `by`.
            return cls(RATE.key(f"{scope}~none"), "")
        return cls(RATE.key(scoped_key(scope, f"{label}={value}" if label else value)), printable(value))


class RateClaims:
    """Compiles a ``rate_limit`` or a limiter into a function that gives each message's claims.

    Parameters:
      scope: How its keys start: with the actor's name, or the limiter's.
      where: Names the option or limiter in errors.
      read_key: Compiles a ``by`` that is known at start-up, with the checks that suit code as it is written.
      waits: Whether the release policy may be to wait.
      reads_costs: Without it, no cost's callable is called.
    """

    def __init__(
        self,
        value: Limits | Callable[..., Any],
        scope: str,
        parameters: Parameters,
        settings: Settings,
        where: str,
        read_key: Callable[[Any], Reader[str | None]],
        *,
        waits: bool = True,
        reads_costs: bool = True,
    ) -> None:
        self._parameters, self._settings, self._where, self._read_key = parameters, settings, where, read_key
        self._waits, self._reads_costs = waits, reads_costs
        self._limiters: dict[LimiterName, Claims] = {}
        self.key_patterns: set[KeyPattern] = set()
        self.declared: dict[KeyPattern, Claim] = {}
        self.limiter_names: set[str] = set()
        self._is_past_start_up = False
        self.of = self._compile(value, scope, ())
        # From here on, only a limiter that a callable names is still compiled.
        self._is_past_start_up = True

    @classmethod
    def for_callers(cls, name: LimiterName, settings: Settings, *, reads_costs: bool = True) -> "RateClaims":
        parameters = CallParameters(name)

        def compile(name: LimiterName) -> RateClaims:
            return cls((name,), name, parameters, settings, parameters.owner, parameters.key, reads_costs=reads_costs)

        return values.explained(compile, name, "A Limiter's name")

    def _compile(self, value: Limits | Callable[..., Any], scope: str, path: tuple[str, ...]) -> Claims:
        """``path`` is the limiters that led here, of which the last owns these limits."""
        if callable(value):
            self.key_patterns |= {KeyPattern(scope), KeyPattern.of(value, scope)}
            return self._chosen_at_run_time(self._parameters.bind(value), scope, path)
        parts = self._named_limiters(value, path)
        groups: dict[Any, list[Limit]] = {}
        for limit in self._own_limits(value, path):
            groups.setdefault(limit.by, []).append(limit)
        # Two templates may give the same text, as a user's id and a team's do, so each has a scope of its own.
        # Literal keys are told apart by their text alone, and share one.
        places = list(dict.fromkeys(None if is_literal(by) else by for by in groups if by is not None))
        for by, group in groups.items():
            place = 0 if by is None else places.index(None if is_literal(by) else by)
            parts.append(self._fixed_group(group, f"{scope}~{place + 1}" if place else scope))
        return _together(parts)

    def _own_limits(self, value: Limits, path: tuple[str, ...]) -> tuple[Limit, ...]:
        """Those that are not limiters' names, as their limiter's variable retunes them."""
        own = tuple(item for item in value if isinstance(item, Limit))
        variable = self._settings.limit_variables.get(LimiterName(path[-1])) if path and value else None
        return retuned(own, *variable) if variable else own

    def _named_limiters(self, value: Limits, path: tuple[str, ...]) -> list[Claims]:
        return [self._limiter(name, path) for name in dict.fromkeys(value) if isinstance(name, LimiterName)]

    def _limiter(self, name: LimiterName, path: tuple[str, ...]) -> Claims:
        if name in path:
            raise ValueError(f"limiter {name!r} names itself. Give it a rate.")
        if name not in self._limiters:
            settings = self._settings
            value = settings.limiters.get(name)
            if not value and name in settings.limit_variables:
                value = limits(settings.limit_variables[name].value)
            if value is None and settings["unknown_limiter"] == "error":
                raise ValueError(
                    f"no limiter has the name {name!r}."
                    f"{values.suggestion(name, [*settings.limiters, *settings.limit_variables])} Add it to "
                    f"the keyword limiters, or set DRAMATIQ_GUARDS_LIMIT_{name.upper()}."
                )
            if value is None:
                return lambda message: []
            self._limiters[name] = self._compile(value, name, (*path, name))
            self.limiter_names.add(name)
        claims = self._limiters[name]
        return (lambda message: [_within(claim, path[-1]) for claim in claims(message)]) if path else claims

    def _fixed_group(self, group: list[Limit], scope: str) -> Claims:
        """The limits that share a ``by`` are one claim, with one line and a counter each."""
        by, waits, (rules, readers) = group[0].by, self._waits, self._rules(group)
        whole_scope = _Quota(RATE.key(scope))
        constant: list[Claim] = [RateClaim(whole_scope.key, waits, rules)]
        if not self._is_past_start_up:
            self.key_patterns.add(pattern := KeyPattern(scope) if by is None else KeyPattern.of(by, scope))
            self.declared[pattern] = constant[0]
        if by is None and not any(readers):
            return lambda message: constant
        read_key = self._parameters.key if self._is_past_start_up else self._read_key
        value_of = None if by is None else read_key(by)

        def claims(message: MessageProxy) -> list[Claim]:
            key, tenant = _Quota.of(scope, value_of(message)) if value_of else whole_scope
            return [RateClaim(key, waits, _for_message(rules, readers, message), tenant)]

        return claims

    def _chosen_at_run_time(self, choose: Reader[Any], scope: str, path: tuple[str, ...]) -> Claims:
        where = f"What {self._where} returned"

        def claims(message: MessageProxy) -> list[Claim]:
            def compile(answer: Any) -> Claims:
                value = limits(answer)
                groups: dict[str, tuple[_Quota, list[Limit]]] = {}
                for limit in self._own_limits(value, path):
                    quota = self._chosen_quota(limit, scope, message)
                    groups.setdefault(quota.key, (quota, []))[1].append(limit)
                own = [self._chosen_group(*group) for group in groups.values()]
                return _together(self._named_limiters(value, path) + own)

            return checked(compile, choose(message), where, message)(message)

        return claims

    def _chosen_quota(self, limit: Limit, scope: str, message: MessageProxy) -> _Quota:
        """A callable's list may differ for each message, so a limit's place in it cannot name its quota.

        The parameters that its ``by`` reads do that, as in ``crm:tenant=acme``.
        """
        by = limit.by
        if by is None:
            return _Quota(RATE.key(scope))
        # `Limit(by=customer)` passes an argument, whose braces are not a template's.
        if isinstance(by, str) and by in (*message.args, *message.kwargs.values()):
            by = literal(by)
        names = ",".join(inspect.signature(by).parameters if callable(by) else fields_of(by))
        return _Quota.of(scope, self._parameters.key(by)(message), names)

    def _chosen_group(self, quota: _Quota, group: list[Limit]) -> Claims:
        rules, readers = self._rules(group)
        return lambda message: [RateClaim(quota.key, self._waits, _for_message(rules, readers, message), quota.tenant)]

    def _rules(self, group: list[Limit]) -> tuple[tuple[Rule, ...], list[Reader[Rule] | None]]:
        """A rule for each rate, and for each rule its reader, if it has one."""
        rules: list[Rule] = []
        readers: list[Reader[Rule] | None] = []
        for limit in group:
            for (starts, period), unit in zip(limit.rates, limit.units, strict=True):
                # A counter's name leaves the count out, so that retuning a limit keeps its history.
                kind = "bucket" if limit.burst else str(period)
                rule_id = f"{kind}.{sum(rule.id.startswith(kind + '.') for rule in rules)}"
                fixed = 1 if callable(limit.cost) else limit.cost
                rule = Rule.of(rule_id, starts, period, limit.burst, fixed, limit.weighted, unit)
                # Which calendar it has is known only for each message.
                rules.append(rule if limit.resets is None else replace(rule, calendar=""))
                readers.append(self._rule_reader(limit, rules[-1]))
        return tuple(rules), readers

    def _rule_reader(self, limit: Limit, rule: Rule) -> Reader[Rule] | None:
        """Returns nothing if the rule is the same for every message, at any time."""
        dated = None if limit.resets is None else self._with_calendar(rule, limit.resets)
        if not (callable(limit.cost) and self._reads_costs):
            return dated
        estimate = self._parameters.bind(limit.cost)
        return lambda message: replace(dated(message) if dated else rule, cost=self._cost(estimate(message)))

    def _with_calendar(self, rule: Rule, resets: Resets) -> Reader[Rule]:
        def with_resets(calendar: Calendar) -> Rule:
            return replace(rule, calendar=calendar.name, resets=calendar.resets_around(int(time.time() * 1000)))

        parse = partial(calendar_of, period=rule.period)
        if not callable(resets):
            fixed = parse(resets)
            return lambda message: with_resets(fixed)
        choose = self._parameters.bind_checked(resets, parse, f"What a resets in {self._where} returned")
        return lambda message: with_resets(choose(message))

    def _cost(self, value: Any) -> float:
        try:
            return cost(value)
        except ValueError as error:
            # The value may be one of the message's arguments, which are never shown.
            shown = repr(value) if values.is_number(value) else f"a {type(value).__name__}"
            raise ConfigurationError(f"A cost in {self._where} is {shown}: {error}") from None


def _for_message(
    rules: tuple[Rule, ...], readers: list[Reader[Rule] | None], message: MessageProxy
) -> tuple[Rule, ...]:
    return tuple(read(message) if read else rule for rule, read in zip(rules, readers, strict=True))


def _within(claim: Claim, limiter: str) -> Claim:
    return replace(claim, within=(*claim.within, str(limiter))) if isinstance(claim, RateClaim) else claim


def _together(parts: list[Claims]) -> Claims:
    """A limiter that two parts lead to is claimed once."""
    if len(parts) == 1:
        return parts[0]
    return lambda message: list({claim.key: claim for part in parts for claim in part(message)}.values())


class RateGuard(ActorGuard):
    kind, option = RATE, "rate_limit"

    def __init__(self, options: Options) -> None:
        super().__init__(options, "rate_limit_release")
        name, read_key = options.actor.actor_name, partial(options.key, "rate_limit")

        def compile(value: Limits | Callable[..., Any]) -> RateClaims:
            scope, where = actor_scope(name), f"the rate_limit of actor {name!r}"
            return RateClaims(value, scope, options.parameters, options.settings, where, read_key, waits=self.may_wait)

        claims = options.compiled("rate_limit", compile)
        self._claims, self.key_patterns, self.declared = claims.of, claims.key_patterns, claims.declared
        self.limiter_names = claims.limiter_names

    def claims(self, message: MessageProxy) -> list[Claim]:
        return self._claims(message)
