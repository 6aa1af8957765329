"""Prometheus metrics. Workers write them where Dramatiq's own exporter reads them, and the page serves the gauges."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from .._config.errors import StoreError
from .._config.events import GuardEvent
from .._lines.totals import read_totals
from .._store import Store
from .._store.background import Background

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

REFRESH_SECONDS = 2
_PREFIX = "dramatiq_guards_"

_COUNTERS = {
    "released": ("releases", "Messages released, each at the cost of an attempt."),
    "dropped": ("drops", "Messages acknowledged without running."),
    "collapsed": ("collapsed", "Messages that gave way to a newer one of their unique key."),
    "exception": ("exceptions", "Exceptions that a circuit counted."),
    "slow_run": ("slow_runs", "Slow runs that a circuit counted."),
    "exhausted": ("exhausted", "Messages that a guard dead-lettered."),
    "lease_lost": ("leases_lost", "Leases that ended while their actor ran."),
}


class Gauges:
    """The store's totals. It is a collector, as prometheus_client calls it."""

    def __init__(self, store: Store, actors: Iterable[str]) -> None:
        self._store = store
        #: Each gets a 0 when the store has nothing of it.
        self._actors = set(actors)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.metrics_core import GaugeMetricFamily

        totals = read_totals(self._store)
        self._actors |= {*totals.waiting_by_actor, *totals.due_by_actor, *totals.open_for_by_actor}
        yield GaugeMetricFamily(f"{_PREFIX}open_circuits", "Circuits that are open or probing.", totals.open_circuits)
        for name, text, figures, per_unit in (
            ("messages_waiting", "Messages that wait for a guard.", totals.waiting_by_actor, 1),
            ("messages_due", "Waiting messages that need a worker now. A line counts once.", totals.due_by_actor, 1),
            ("oldest_waiting_seconds", "How long the oldest message has waited.", totals.oldest_by_actor, 1000),
            ("circuit_open_seconds", "How long the actor's circuit has been open.", totals.open_for_by_actor, 1000),
        ):
            gauge = GaugeMetricFamily(_PREFIX + name, text, labels=["actor_name"])
            for actor in sorted(self._actors):
                gauge.add_metric([actor], figures.get(actor, 0) / per_unit)
            yield gauge


class Metrics(Background):
    def __init__(self, store: Store) -> None:
        # The library picks its storage when it is imported, so Dramatiq must have set that up first.
        import prometheus_client as prometheus
        from prometheus_client.multiprocess import MultiProcessCollector

        super().__init__("metrics")
        # The figures of a worker that was killed are served until another writes over them.
        left_behind = MultiProcessCollector(None).collect()
        samples = [sample for each in left_behind if each.name.startswith(_PREFIX) for sample in each.samples]
        self._totals = Gauges(store, {each.labels["actor_name"] for each in samples if "actor_name" in each.labels})
        registry = prometheus.CollectorRegistry()
        self._counters = {
            kind: prometheus.Counter(f"{_PREFIX}{name}_total", text, ["actor_name", "guard"], registry=registry)
            for kind, (name, text) in _COUNTERS.items()
        }
        self.waited = prometheus.Histogram(
            f"{_PREFIX}wait_seconds",
            "Time from joining a line to starting.",
            ["actor_name"],
            buckets=(0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21_600, 86_400),
            registry=registry,
        )
        # Every process reads the same totals from the store, so they must not be summed.
        self._new_gauge = partial(prometheus.Gauge, registry=registry, multiprocess_mode="livemostrecent")
        self._gauges: dict[str, prometheus.Gauge] = {}

    def count(self, event: GuardEvent) -> None:
        if event.kind in self._counters:
            self._counters[event.kind].labels(event.actor, event.guard or "").inc()

    def step(self) -> float:
        with suppress(StoreError):
            for family in self._totals.collect():
                for sample in family.samples:
                    if family.name not in self._gauges:
                        self._gauges[family.name] = self._new_gauge(family.name, family.documentation, [*sample.labels])
                    gauge = self._gauges[family.name]
                    (gauge.labels(**sample.labels) if sample.labels else gauge).set(sample.value)
        return REFRESH_SECONDS
