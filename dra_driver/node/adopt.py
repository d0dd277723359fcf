"""Takes over the claims that NVIDIA's DRA driver prepared. Its checkpoint is read, never changed."""

import time
from pathlib import Path

import structlog

from dra_driver.hardware.host import Host
from dra_driver.model.errors import DriverError
from dra_driver.model.nvidia_checkpoint import InheritedClaim, adopt, inherited_claims
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.store import files
from dra_driver.store.records import Records

log = structlog.get_logger()

_KEY = "adopted"
_TIMEOUT = 30


class Adopter:
    def __init__(self, pool: Pool, board: Board, ledger: Ledger, host: Host, checkpoint: Path) -> None:
        self._pool = pool
        self._board = board
        self._ledger = ledger
        self._host = host
        self._path = checkpoint
        # Without this list, each start would adopt again the claims that have ended since.
        self._adopted = Records(ledger.folder, frozenset[str])
        self._finished_with: bytes | None = None

    def adopt(self) -> str:
        """Returns what keeps the driver from serving, if anything does."""
        try:
            return self._adopt_all()
        except DriverError as error:
            return f"the claims of NVIDIA's driver cannot be adopted: {error}"

    def _adopt_all(self) -> str:
        content = files.read(str(self._path))
        if content is None or content == self._finished_with:
            return ""
        try:
            claims = inherited_claims(content, self._host.boot_id())
        except ValueError as error:
            return (
                f"{self._path} cannot be read ({error}); move it away once no pod of NVIDIA's driver is left"
            )
        done = self._adopted.read_if_whole(_KEY) or frozenset()
        waiting = {uid: claim for uid, claim in claims.items() if uid not in done}
        node = self._board.node
        if waiting and not (
            node.leading and node.looked and node.entries is not None and not node.held("no-nvml")
        ):
            return "the claims of NVIDIA's driver are being adopted"
        for uid, claim in waiting.items():
            if self._adopt(uid, claim):
                done |= {uid}
                self._adopted.write(_KEY, done)
        if done >= claims.keys():
            self._finished_with = content
        return ""

    def _adopt(self, uid: str, claim: InheritedClaim) -> bool:
        try:
            if self._ledger.claims.find(uid):
                return True
            record = adopt(uid, claim, self._pool, self._board.gpus)
        except files.DiskError:
            raise
        except (DriverError, ValueError) as error:
            log.warning("cannot adopt a claim of NVIDIA's driver", claim=uid, error=str(error))
            return True
        if record is None:
            return False
        with self._ledger.locks.gpus(record.gpus, time.monotonic() + _TIMEOUT):
            self._ledger.claims.write(record)
            for uuid in record.gpus:
                self._board.post_gpu(uuid, claims=self._ledger.claims.of_gpu(uuid))
        log.info("adopted a claim of NVIDIA's driver", claim=uid, devices=record.devices)
        return True
