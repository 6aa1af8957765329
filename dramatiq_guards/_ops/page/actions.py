"""What the page's buttons do. Each carries what the operator saw, and reaches no further than that."""

from typing import Any

from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import BadRequest

from .. import Control, wording
from ..keys import ExactKey
from ..records import NEVER
from ..status import KeyStatus
from ..wording import counted, key_text

ACTIONS = ("pause", "resume", "set", "unset", "reset", "release", "purge")
#: These cannot be undone.
ASK_FIRST = ("reset", "release", "purge")
#: The browser sends back the ids that were counted, so many in each request. Servers limit a form's size and time.
_IDS_AT_ONCE = 2000


def state_of(row: KeyStatus, action: str) -> str:
    """What the action would end or replace. A form sends it back as ``seen``, and steer.lua compares it."""
    if action == "resume":
        return str(row.read_at + row.paused_for if row.paused_for else NEVER)
    if action == "reset" and not row.circuit:
        return str(row.read_at)
    if action == "reset":
        return "open" if row.circuit in ("open", "probing") else ""
    return row.override.value if row.override and action in ("set", "unset") else ""


class Action:
    """One press of a button, on a key or on a message."""

    def __init__(self, control: Control, name: str, form: MultiDict[str, str]) -> None:
        self._control, self._name, self._form = control, name, form
        self._key, self._guard = ExactKey(form.get("key", "")), form.get("guard") or None
        self._id = form.get("id") if name in ("release", "purge") else None
        self._duration = form.get("duration", "").strip() or None
        self.subject = self._id or self._key
        if not self.subject:
            raise BadRequest("The request names no key.")

    def question(self) -> dict[str, Any]:
        """What to ask, and the fields to add to the form for each request that follows a yes."""
        if self._name == "reset":
            row, *below = self._control.describe(self._key, guard=self._guard, limit=1)
            text = f"Reset {'all the keys of ' if below else ''}{key_text(self._key)}? {wording.reset_text(row)}"
            return {"question": f"{text} Waiting messages may start at once.", "steps": [{}]}
        ids = self._control.find(None if self._id else self._key, guard=self._guard, ids=self._id)
        if not ids:
            return {"done": f"There is no waiting message to {self._name}."}
        what = f"the message {self._id}" if self._id else f"{counted(len(ids), 'message')} of {key_text(self._key)}"
        text = f"Delete {what} for good?" if self._name == "purge" else f"Send {what} back to the broker?"
        note = "" if self._id else " This includes any that another key holds now, and none that come later."
        batches = (ids[first : first + _IDS_AT_ONCE] for first in range(0, len(ids), _IDS_AT_ONCE))
        return {"question": text + note, "steps": [{"found": "\n".join(batch)} for batch in batches]}

    def perform(self) -> dict[str, Any]:
        if self._name in ("release", "purge"):
            return self._remove()
        return {"done": " ".join(self._steer()) or "Nothing changed."}

    def _steer(self) -> list[str]:
        control, key, guard, seen = self._control, self._key, self._guard, self._form.get("seen")
        match self._name:
            case "pause":
                return wording.pause_outcomes(control.pause(key, self._duration, guard=guard))
            case "resume":
                # A tenant's own pause has its own button.
                return wording.resume_outcomes(key, control.resume(key, guard=guard, its_keys_too=False, seen=seen))
            case "set":
                value = self._form.get("value", "")
                return wording.set_outcomes(control.set(key, value, self._duration, guard=guard, seen=seen))
            case "unset":
                return wording.unset_outcomes(key, control.unset(key, guard=guard, seen=seen))
        return wording.reset_outcomes(control.reset(key, guard=guard, seen=seen))

    def _remove(self) -> dict[str, Any]:
        """``taken`` and ``gone`` add up over the requests of one press."""
        if not (ids := self._form.get("found", "").splitlines()):
            raise BadRequest("The request does not say which messages were counted. Reload the page.")
        count = (self._control.purge if self._name == "purge" else self._control.release)(found=ids)
        taken = self._form.get("taken", 0, int) + count
        gone = self._form.get("gone", 0, int) + len(ids) - count
        text = ("Purged {}." if self._name == "purge" else "Released {} to the broker.").format(
            counted(taken, "message")
        )
        text += f" {gone:,} of those counted no longer waited." if gone else ""
        return {"done": text, "totals": {"taken": taken, "gone": gone}}
