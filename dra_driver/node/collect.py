"""Cleans up what no call of the kubelet will: claims that ended unseen, damaged records, stray files."""

import time

import structlog

from dra_driver.model.claims import ClaimRecord, Unreadable
from dra_driver.model.errors import DriverError
from dra_driver.model.granting import grant
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.converge import across
from dra_driver.node.ledger import Ledger
from dra_driver.node.loops import Notices, until_tick
from dra_driver.node.release import Releaser
from dra_driver.node.specs import Specs
from dra_driver.node.workloads import Workloads
from dra_driver.store import files

log = structlog.get_logger()

_SWEEP = 60.0
_SOONEST_RETRY = 0.5
_TIMEOUT = 30.0


class Collector:
    def __init__(
        self,
        pool: Pool,
        board: Board,
        ledger: Ledger,
        releaser: Releaser,
        specs: Specs,
        workloads: Workloads,
        poll: float,
    ) -> None:
        self._pool = pool
        self._board = board
        self._ledger = ledger
        self._releaser = releaser
        self._specs = specs
        self._workloads = workloads
        self._poll = poll
        self._notices = Notices()
        self._next_sweep = 0.0
        self._pods_seen: set[str] = set()
        self._orphans: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._swept: set[str] = set()
        self._began = time.time()

    def step(self) -> float | None:
        node = self._board.node
        if not node.looked or node.held("rival"):
            return None
        if time.monotonic() >= self._next_sweep and node.tenancies is not None:
            self._sweep()
            self._next_sweep = time.monotonic() + _SWEEP
        # A claim whose pod has just gone without an unprepare need not wait for the sweep.
        used = {tenancy.claim.metadata.uid for tenancy in node.tenancies or ()}
        if node.tenancies is not None:
            self._orphans |= self._pods_seen - used
            self._pods_seen = used
        unreadable = {record.uid for facts in self._board.gpus.values() for record in facts.claims.unreadable}
        due = self._ledger.claims.past_prepared() | unreadable | (self._orphans - used)
        self._orphans = set()
        outcomes = self._collect_all(sorted(due))
        left = {uid for uid, done in outcomes.items() if done is not True}
        # What stays for long, like a claim that its second pod keeps, is looked at ever less often.
        now = time.monotonic()
        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in left}
        self._orphans = {uid for uid in left if now - self._first_seen[uid] < _SWEEP}
        waits = [
            min(max((now - since) / 4, _SOONEST_RETRY), _SWEEP / 2) for since in self._first_seen.values()
        ]
        asked = [getattr(outcome, "retry_after", 0) for outcome in outcomes.values()]
        return max([min(waits, default=until_tick(self._poll)), *asked])

    def _collect_all(self, uids: list[str]) -> dict[str, bool | DriverError]:
        """Side by side, so that a claim on a slow GPU delays no other."""
        outcomes: dict[str, bool | DriverError] = {}
        for i in range(0, len(uids), 8):
            outcomes |= across(uids[i : i + 8], self._collect)
        return outcomes

    def _collect(self, uid: str) -> bool:
        stored = self._ledger.claims.find(uid)
        if stored and isinstance(stored.record, Unreadable):
            return self._mend(stored.record)
        return self._releaser.collect(uid, time.monotonic() + _TIMEOUT)

    def _sweep(self) -> None:
        specs = self._specs.files.claims()
        stored = self._ledger.claims.all()
        used = {tenancy.claim.metadata.uid for tenancy in self._board.node.tenancies or ()}
        doubtful = {
            each.uid for each in stored if each.uid not in used or isinstance(each.record, Unreadable)
        }
        # One that is new here may only be waiting for its container to stop, so it is tried again soon.
        self._orphans |= doubtful - self._swept
        self._collect_all(sorted((doubtful & self._swept) | (doubtful & used)))
        self._swept = doubtful
        # A record is written before its spec, so a spec that was listed first and has none is a stray.
        for uid in specs - {each.uid for each in stored}:
            if not self._ledger.claims.has(uid) and not self._releaser.container_runs(uid):
                log.info("removed a stray CDI spec", claim=uid)
                self._specs.files.remove(uid)
        # At worst this fails a peer's write, which is then tried again.
        long_ago = max(time.time() - _SWEEP, self._began)
        self._specs.files.remove_temporaries(long_ago)
        for folder in self._ledger.folders:
            files.remove_temporaries(folder, long_ago)

    def _mend(self, unreadable: Unreadable) -> bool:
        """Rebuilds a damaged record from its allocation, or drops it once nothing can be using it."""
        uid = unreadable.uid
        self._notices.say(uid, f"the record {unreadable.cause}; its GPUs are left unchanged", claim=uid)
        if unreadable.is_newer:
            return False
        claims = [each.claim for each in self._workloads.fetch() if each.claim.metadata.uid == uid]
        if not claims and self._releaser.container_runs(uid):
            return False
        with self._releaser.locked(uid, time.monotonic() + _TIMEOUT) as current:
            if current is None or isinstance(current.record, ClaimRecord):
                return True
            uuids = self._ledger.claims.gpus_of(current, self._board.gpus)
            gpus = {uuid: self._ledger.view(uuid) for uuid in uuids}
            record = claims and grant(claims[0], self._pool, gpus, self._specs.sharing.terms)
            copy = self._ledger.claims.set_aside(current)
            if isinstance(record, ClaimRecord):
                self._ledger.claims.write(record, current.stage, replacing=current)
                self._specs.refresh(record)
            else:
                self._specs.remove(uid)
                self._ledger.claims.remove(current)
            for uuid in uuids:
                self._board.post_gpu(uuid, claims=self._ledger.claims.of_gpu(uuid))
        log.warning(
            "rebuilt a damaged record" if claims else "dropped a damaged record", claim=uid, copy=copy
        )
        return True
