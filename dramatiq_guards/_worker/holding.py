"""The claims of a running message: renewing its leases, correcting its charges, and freeing its locks."""

import time
from contextlib import suppress
from functools import partial
from typing import Literal

from .._config.errors import StoreError
from .._config.keys import one_line, printable
from .._guards.rate.charges import Charges
from .._lines.replies import Finished, Grant
from .._lines.requests import Ending, Execution
from .job import Job
from .needs import time_limit_for
from .work_queue import finish_and_take

#: A success clears a circuit's count. A run shorter than this trusts the count that it saw at its
#: start, and saves the round trip if that was zero.
BRIEF_RUN_SECONDS = 0.02

EndedAs = Literal["success", "failure"] | None


class Holding:
    #: What the store gave the message.
    grant: Grant | None = None
    #: Whether the store may have a lock or a probe under the job's token.
    _may_hold = False
    _asked_at = 0.0
    _began_at: float | None = None
    _lost = _finishing = _was_slow = False
    _ended_as: EndedAs = None

    def __init__(self, job: Job) -> None:
        self.job = job
        self.charges = Charges(job.runtime.corrections, job.message.actor_name)

    @property
    def has_begun(self) -> bool:
        return self._began_at is not None

    @property
    def ended_as_success(self) -> bool:
        """What the store was told. A slow run succeeds, but does not end as a success."""
        return self._ended_as == "success"

    @property
    def run_time(self) -> int:
        return 0 if self._began_at is None else int((time.perf_counter() - self._began_at) * 1000)

    def note_request(self) -> None:
        """Until the store's answer is read, assume that it gave us the locks."""
        self._may_hold, self._asked_at = True, time.perf_counter()

    def note_refusal(self) -> None:
        self._may_hold = False

    def accept(self, grant: Grant, asked_at: float) -> None:
        """A taken waiter's grant comes here directly, and an admission's through ``accept_answer``."""
        self._may_hold, self._asked_at, self.grant = True, asked_at, grant
        self.job.attempts.sync(grant.now)

    def accept_answer(self, grant: Grant) -> None:
        runtime = self.job.runtime
        if grant.leased and (error := runtime.store.health.error) and runtime.on_store_error == "hold":
            # The request was on its way during the outage, and may have overtaken a holder whose lease lapsed.
            raise StoreError(*error.args)
        self.accept(grant, self._asked_at)

    def begin(self) -> None:
        """The actor starts now."""
        job, grant = self.job, self.grant
        if grant and grant.leased:
            leased = [claim for claim in job.claims if claim.key in grant.leased]
            execution = Execution(job.token, grant.now, time_limit_for(job.plan, job.options), leased)
            job.runtime.heartbeat.start_renewing(execution, self._hear_not_renewed)
        if job.taken:
            job.taken.has_run = True
            if job.taken.waiter.waited is not None:
                job.runtime.observe_wait(job.message.actor_name, job.taken.waiter.waited)
        self._began_at = time.perf_counter()
        if job.plan.enabled:
            self.charges.begin(job.claims, grant, lag=(self._began_at - self._asked_at) * 1000)

    def _hear_not_renewed(self, key: str) -> None:
        # A renewal may come after the finish, whose own reply says whether the lease was lost.
        if not self._finishing:
            self._report_lost(key)

    def _report_lost(self, key: str) -> None:
        if not self._lost:
            self._lost = True
            self.job.report("lease_lost", key)

    def finish(self, ended_as: EndedAs = None) -> None:
        """Free the locks and tell the circuit. It may be called again, if an interrupt cut it short."""
        if not self._may_hold:
            return
        job, runtime = self.job, self.job.runtime
        if job.plan.slow_run and self._ended_as is None and ended_as != "failure" and self.run_time > job.plan.slow_run:
            self._ended_as, self._was_slow = "failure", True
            job.report("slow_run", next(claim.key for claim in job.claims if claim.counts_runs))
        self._ended_as = self._ended_as or ended_as
        if ending := self._ending():
            is_repeat, self._finishing = self._finishing, True
            finished = self._send(ending)
            # The lease is renewed until the store has freed it. After a stall, it could otherwise lapse first.
            runtime.heartbeat.stop_renewing(job.token)
            if not self.grant:
                # The admission's answer was never read. It went on another connection, and may reach the store
                # after this request, so the locks are freed once more.
                runtime.heartbeat.soon(partial(runtime.store.finish, ending))
            self._may_hold = False
            if finished.lost and self.grant and not is_repeat:
                self._report_lost(finished.lost)
            if finished.opened:
                job.report("circuit_opened", finished.opened, delay=finished.open_for)
            if finished.closed:
                job.report("circuit_closed", finished.closed)
        self._may_hold = False

    def _ending(self) -> Ending | None:
        job, grant, tells_circuit = self.job, self.grant, self._circuit_must_hear()
        claims = [
            claim
            for claim in job.claims
            if claim.needs_finish
            and (grant is None or claim.key in grant.leased or (claim.counts_runs and tells_circuit))
        ]
        if not claims:
            return None
        ending = Ending(job.token, claims, self._ended_as, bool(grant and grant.probe))
        if self._ended_as == "failure":
            ending.message_id, ending.actor = printable(str(job.message.message_id)), printable(job.message.actor_name)
            ending.error = "The run was slow." if self._was_slow else one_line(job.note.get("error", ""))
        return ending

    def _circuit_must_hear(self) -> bool:
        if self._ended_as != "success" or self.grant is None or self._began_at is None:
            return self._ended_as is not None
        return self.grant.counts_success or time.perf_counter() - self._began_at > BRIEF_RUN_SECONDS

    def _send(self, ending: Ending) -> Finished:
        runtime = self.job.runtime
        if not runtime.store.health.error:
            with suppress(StoreError):
                return finish_and_take(ending) or runtime.store.finish(ending)
        runtime.heartbeat.soon(partial(runtime.store.finish, ending))
        return Finished()
