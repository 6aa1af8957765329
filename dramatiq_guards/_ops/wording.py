"""Numbers, times and states in the words that the command and the page share."""

from .._config.rates import Rate
from .keys import kind_for
from .messages import MessageStatus
from .status import KeyStatus, Override, Quota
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


def hold_text(message: MessageStatus) -> str:
    """One sentence for what holds a message."""
    row = message.held_by
    if message.state == "running":
        return "It has left the line, and a worker is running it."
    if message.reason or not row:
        return message.reason or "It waits for a free worker thread."
    if message.state == "released":
        return f"{row.guard} {kind_for(row.guard).asleep_text}, on {row.key}."
    if row.paused:
        return f"{row.key} is {pause_text(row)}."
    if row.circuit in ("open", "probing"):
        return f"The circuit {row.key} has been {circuit_text(row)}."
    if message.starts_in == 0 and not row.circuit:
        return f"{row.key} has room for it, so it waits for a free worker thread."
    if row.holders is not None:
        return f"It waits for the lock {row.key}, which has {counted(row.holders, 'holder')}."
    if row.quotas and not row.circuit:
        return f"It waits for the quota {row.key}, which has used {', '.join(map(quota_text, row.quotas))}."
    return f"It waits for its turn on {row.key}."


def start_text(message: MessageStatus) -> str:
    if message.starts_in is None:
        return "-" if message.state == "running" else "not known"
    return f"in about {time_text(message.starts_in)}" if message.starts_in else "with the next free thread"
