"""Rate limits, overlap locks and circuits for Dramatiq actors."""

from ._control import Control
from ._errors import ConfigurationError, MaxAttemptsExceeded, StoreError
from ._events import GuardEvent
from ._gate import settle
from ._guards import RateLimited, ThrottlesExceptions, WithoutOverlapping, install
from ._keys import PER_MESSAGE
from ._limits import Limit
from ._policies import DROP, WAIT, Backoff, Jitter
from ._retry_after import RetryAfter
from ._status import KeyStatus

__all__ = [
    "DROP",
    "PER_MESSAGE",
    "WAIT",
    "Backoff",
    "ConfigurationError",
    "Control",
    "GuardEvent",
    "Jitter",
    "KeyStatus",
    "Limit",
    "MaxAttemptsExceeded",
    "RateLimited",
    "RetryAfter",
    "StoreError",
    "ThrottlesExceptions",
    "WithoutOverlapping",
    "install",
    "settle",
]
