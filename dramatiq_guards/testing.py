"""Test guarded actors with no server and no waiting.

Put ``pytest_plugins = ["dramatiq_guards.testing"]`` in ``conftest.py`` and ask for ``guards``.
"""

from collections.abc import Iterator

import dramatiq
import pytest
from dramatiq import Broker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import default_middleware

from ._config.errors import ConfigurationError
from ._testing.tester import GuardTester
from ._worker.guard import guards_of, install

__all__ = ["GuardTester", "guarded_broker", "guards"]


@pytest.fixture
def guarded_broker() -> Iterator[Broker]:
    """The global ``StubBroker`` if it has guards, or else a new one for this test."""
    previous = dramatiq.broker.global_broker
    if previous and guards_of(previous):
        if not isinstance(previous, StubBroker):
            raise ConfigurationError(
                f"The app's actors would send to a real {type(previous).__name__}. Give them a StubBroker in tests."
            )
        yield previous
        return
    # Dramatiq 1 has Prometheus among its defaults, and that works only under the dramatiq command.
    broker = StubBroker(middleware=[kind() for kind in default_middleware if kind.__name__ != "Prometheus"])
    install(broker)
    dramatiq.set_broker(broker)
    yield broker
    dramatiq.broker.global_broker = previous


@pytest.fixture
def guards(guarded_broker: Broker) -> Iterator[GuardTester]:
    """A running ``GuardTester`` on ``guarded_broker``."""
    with GuardTester(guarded_broker) as tester:
        yield tester
