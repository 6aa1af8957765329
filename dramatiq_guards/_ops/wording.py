"""Numbers, times and states in the words that the command and the page share."""

from .._config.limits import Rate
from .._guards import SLEEP, THREADS
from .keys import kind_for
from .messages import MessageStatus
from .status import KeyStatus, Observed, Override, Quota
from .status import time_text as time_text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def key_text(key: str) -> str:
    """Without quotes, nobody would see a space at the end."""
    return key if key == key.strip() else f'"{key}"'


def quota_text(quota: Quota) -> str:
    rate = Rate(quota.limit, quota.period)
    text = f"{round(quota.used):,} of " + (f"{quota.burst:,}, {rate}" if quota.burst else str(rate))
    return text if quota.resets_in is None else f"{text}, resets in {time_text(quota.resets_in)}"


def closed_circuit_text(row: KeyStatus) -> str:
    parts = [f"restarting, {row.restart_limit} at once"] if row.restart_limit else []
    if row.runs:
        failed = round(sum(quota.used for quota in row.quotas))
        parts.append(f"{failed:,} of {counted(row.runs, 'run')} failed ({failed / row.runs:.0%})")
    else:
        parts += [f"{quota.used:g} of {quota.limit} exceptions" for quota in row.quotas]
    return "; ".join(parts) or "closed"


def pause_text(row: KeyStatus) -> str:
    how_long = f"for another {time_text(row.paused_for)}" if row.paused_for else "until it is resumed"
    return f"paused {how_long}" if row.paused_by == row.key else f"paused with all of {row.paused_by}, {how_long}"


def override_text(override: Override, key: str) -> str:
    whose = "" if override.key == key else f" with all of {override.key}"
    how_long = "until it is unset" if override.ends_in is None else f"for another {time_text(override.ends_in)}"
    original = override.original or "the code's limit"
    return f"set to {override.value}{whose} in place of {original}, {how_long}"


def circuit_text(row: KeyStatus) -> str:
    """For a circuit that is not closed."""
    since = f"open for {time_text(row.opening.age)}" if row.opening else "open"
    if row.circuit == "probing":
        return f"{since}, probing"
    return f"{since}, probes " + (f"in {time_text(row.open_for)}" if row.open_for else "with the next message")


def failure_text(row: KeyStatus) -> str | None:
    return f"{row.opening.actor}: {row.opening.error}" if row.opening and row.opening.error else None


def pause_outcomes(rows: list[KeyStatus]) -> list[str]:
    return [f"Paused {row.guard} {row.key}: it is {pause_text(row)}." for row in rows if row.paused]


def resume_outcomes(key: str, rows: list[KeyStatus]) -> list[str]:
    outcomes = [
        f"{row.key} is still {pause_text(row)}." if row.paused else f"Resumed {row.guard} {row.key}." for row in rows
    ]
    return outcomes or [f"{key!r} was not paused."]


def reset_text(row: KeyStatus) -> str:
    if row.circuit:
        return "This closes the circuit."
    if row.holders is None:
        return "This forgets the quota that was used."
    return "This takes the lock from its holders, who go on running."


def reset_outcomes(rows: list[KeyStatus]) -> list[str]:
    return [f"Reset {row.guard} {row.key}." for row in rows]


def set_outcomes(rows: list[KeyStatus]) -> list[str]:
    return [f"{row.key} is {override_text(row.override, row.key)}." for row in rows if row.override]


def unset_outcomes(key: str, rows: list[KeyStatus]) -> list[str]:
    ended = [f"Ended the override of {row.key}." for row in rows] + set_outcomes(rows)
    return ended or [f"{key!r} has no override of its own. 'status' shows the ones in force."]


def observed_text(quota: Observed) -> str:
    of = "" if quota.limit is None else f" of {quota.limit:,.0f}"
    left = f"{quota.left:,.0f}{of} {quota.unit or 'calls'}"
    return f"the service allows {left} more for the next {time_text(quota.resets_in)}"


def holders_text(row: KeyStatus) -> str | None:
    """Who has held a lock for longest."""
    if not row.running:
        return None
    first, others = row.running[0], (row.holders or 1) - 1
    who = f"message {first.id} of {first.actor}" if first.id else "a message"
    return f"held by {who} for {time_text(first.held_for)} so far" + (f", and by {others:,} more" if others else "")


def drain_text(row: KeyStatus) -> str:
    return f"≥ {time_text(row.drains_not_before)}" if row.drains_not_before else time_text(row.time_to_drain)


def hold_text(message: MessageStatus) -> str:
    """What holds a message, or else the one that it is behind."""
    if message.state == "running":
        return "It has left the line, and a worker is running it."
    behind = f"It is behind message {message.behind} at the lock {message.behind_at}. " if message.behind else ""
    if message.state == "released" and (row := message.held_by) and not message.reason:
        released = f"{row.guard} {kind_for(row.guard).asleep_text}, on {row.key}, for another "
        stops = filter(None, map(_stop_text, message.needs))
        return " ".join([f"{released}{time_text(message.wakes_in)}.", *stops])
    return behind + (message.reason or _cause_text(message, "That one" if behind else "It"))


def _stop_text(row: KeyStatus) -> str | None:
    if row.paused:
        return f"{row.key} is {pause_text(row)}."
    return f"The circuit {row.key} has been {circuit_text(row)}." if row.circuit in ("open", "probing") else None


def _cause_text(message: MessageStatus, who: str) -> str:
    row = message.held_by
    if not row or row.guard == THREADS.guard:
        return f"{who} waits for its turn at a free worker thread."
    if stop := _stop_text(row):
        return stop
    if row.guard == SLEEP.guard or (message.behind and row.note):
        return f"{who} waits for a fixed time, on {row.key}."
    if row.holders and row.holders >= (row.holder_limit or 0):
        return f"{who} waits for the lock {row.key}, which is {holders_text(row) or 'held'}."
    if (message.starts_in == 0 or message.not_before == 0 or row.holders == 0) and not (row.circuit or row.reason):
        return f"{row.key} has room, so {who.lower()} waits for a free worker thread."
    if (row.quotas or row.observed) and not row.circuit:
        used = [f"which has used {', '.join(map(quota_text, row.quotas))}"] if row.quotas else []
        return f"{who} waits for the quota {row.key}, {'; '.join([*used, *map(observed_text, row.observed)])}."
    return f"{who} waits for its turn on {row.key}." + (f" {row.reason}" if row.reason else "")


def ahead_text(message: MessageStatus) -> str | None:
    return None if message.ahead is None else f"{message.ahead:,}{' or more' if message.doubt else ''}"


def start_text(message: MessageStatus) -> str:
    if message.state == "running":
        return "-"
    if message.starts_in is not None:
        return f"in about {time_text(message.starts_in)}" if message.starts_in else "with the next free thread"
    when = f"not before {time_text(message.not_before)} from now" if message.not_before else "not known"
    return f"{when}: {message.doubt}" if message.doubt else when
