"""The log lines for overrides. The store hands each to one worker."""

from .._config.events import logger
from .._config.values import duration_text
from .._guards.kinds import split_key
from .._lines.replies import Notice


def log_override(notice: Notice) -> None:
    name, original = split_key(notice.key)[1], notice.original or "the code's limit"
    if notice.event == "set":
        how_long = f"for {duration_text(notice.duration)}" if notice.duration else "until it is unset"
        logger.warning("Override started: %r has %s in place of %s, %s.", name, notice.value, original, how_long)
    else:
        cause = "Its time was up" if notice.event == "expired" else "It was unset"
        logger.warning("Override ended: %r has %s again, in place of %s. %s.", name, original, notice.value, cause)
