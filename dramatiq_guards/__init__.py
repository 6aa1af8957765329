"""Rate limits, overlap locks, circuits and unique jobs for Dramatiq actors."""

from ._config.errors import ConfigurationError, LimitExceeded, MaxAttemptsExceeded, StoreError
from ._config.events import GuardEvent
from ._config.headers import RetryAfter
from ._config.keys import PER_MESSAGE
from ._config.limits import Limit
from ._config.locks import Overlap
from ._config.policies import DROP, WAIT, Backoff, Jitter
from ._guards.rate.charges import observe, settle
from ._limiter import Limiter
from ._limiter.acquisition import Grant
from ._ops import Control
from ._ops.messages import MessageStatus, WaitingMessage
from ._ops.status import KeyStatus
from ._worker import RateLimited, ThrottlesExceptions, Unique, WithoutOverlapping, install

__all__ = [
    "DROP",
    "PER_MESSAGE",
    "WAIT",
    "Backoff",
    "ConfigurationError",
    "Control",
    "Grant",
    "GuardEvent",
    "Jitter",
    "KeyStatus",
    "Limit",
    "LimitExceeded",
    "Limiter",
    "MaxAttemptsExceeded",
    "MessageStatus",
    "Overlap",
    "RateLimited",
    "RetryAfter",
    "StoreError",
    "ThrottlesExceptions",
    "Unique",
    "WaitingMessage",
    "WithoutOverlapping",
    "install",
    "observe",
    "settle",
]
