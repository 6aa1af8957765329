"""Prometheus metrics, written where Dramatiq's own exporter reads them."""

from functools import partial

from .._config.errors import StoreError
from .._config.events import GuardEvent
from .._lines.operator import Operator
from .._store.background import Background

REFRESH_SECONDS = 2

_COUNTERS = {
    "released": ("releases", "Messages released, each at the cost of an attempt."),
    "dropped": ("drops", "Messages acknowledged without running."),
    "collapsed": ("collapsed", "Messages that gave way to a newer one of their unique key."),
    "exception": ("exceptions", "Exceptions that a circuit counted."),
    "slow_run": ("slow_runs", "Slow runs that a circuit counted."),
    "exhausted": ("exhausted", "Messages that a guard dead-lettered."),
    "lease_lost": ("leases_lost", "Leases that ended while their actor ran."),
}


class Metrics(Background):
    def __init__(self, operator: Operator) -> None:
        # The library picks its storage when it is imported, so Dramatiq must have set that up first.
        import prometheus_client as prometheus

        super().__init__("metrics")
        self._operator = operator
        self._actors: set[str] = set()
        registry = prometheus.CollectorRegistry()
        self._counters = {
            kind: prometheus.Counter(f"dramatiq_guards_{name}_total", text, ["actor_name", "guard"], registry=registry)
            for kind, (name, text) in _COUNTERS.items()
        }
        self.waited = prometheus.Histogram(
            "dramatiq_guards_wait_seconds",
            "Time from joining a line to starting.",
            ["actor_name"],
            buckets=(0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21_600, 86_400),
            registry=registry,
        )
        # Every process reads the same totals from the store, so they must not be summed.
        gauge = partial(prometheus.Gauge, registry=registry, multiprocess_mode="livemostrecent")
        self._open_circuits = gauge("dramatiq_guards_open_circuits", "Circuits that are open or probing.")
        self._waiting, self._oldest, self._open_for = (
            gauge(f"dramatiq_guards_{name}", text, ["actor_name"])
            for name, text in (
                ("messages_waiting", "Messages that wait for a guard."),
                ("oldest_waiting_seconds", "How long the oldest waiting message has waited."),
                ("circuit_open_seconds", "How long a circuit that this actor failed on has been open."),
            )
        )

    def count(self, event: GuardEvent) -> None:
        if event.kind in self._counters:
            self._counters[event.kind].labels(event.actor, event.guard or "").inc()

    def step(self) -> float:
        try:
            totals = self._operator.totals()
        except StoreError:
            return REFRESH_SECONDS
        self._actors |= totals.waiting_by_actor.keys() | totals.open_for_by_actor.keys()
        for actor_name in self._actors:
            self._waiting.labels(actor_name).set(totals.waiting_by_actor.get(actor_name, 0))
            self._oldest.labels(actor_name).set(totals.oldest_by_actor.get(actor_name, 0) / 1000)
            self._open_for.labels(actor_name).set(totals.open_for_by_actor.get(actor_name, 0) / 1000)
        self._open_circuits.set(totals.open_circuits)
        return REFRESH_SECONDS
