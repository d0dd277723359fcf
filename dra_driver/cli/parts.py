"""Builds the parts that every instance of the daemon has, leader or not."""

import time
from pathlib import Path

from dra_driver.cli.run import RunFlags
from dra_driver.cluster.api import Api
from dra_driver.cluster.claims import Claims
from dra_driver.cluster.helper_pods import HelperPods
from dra_driver.cluster.node import OwnNode
from dra_driver.cluster.pods import Pods
from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.converge import Converger
from dra_driver.node.detach import Detacher
from dra_driver.node.handback import Handback
from dra_driver.node.ledger import Ledger
from dra_driver.node.loops import Loop, Loops, Step
from dra_driver.node.metrics import Metrics
from dra_driver.node.offers import Offers
from dra_driver.node.prepare import Preparer
from dra_driver.node.release import Releaser
from dra_driver.node.sharing import Sharing
from dra_driver.node.sharing_daemons import Daemons
from dra_driver.node.specs import Specs
from dra_driver.node.workloads import Workloads
from dra_driver.store.cdi import CdiFiles

# Containers are real even where the GPUs are not, so this is never a simulated host's.
_PROCESSES = Path("/proc")


class Parts:
    def __init__(self, flags: RunFlags, host: Host, nvml: Nvml) -> None:
        self.flags = flags
        self.host = host
        self.nvml = nvml
        self.pool = pool = Pool(flags.driver_name, flags.node_name)
        self.board = board = Board()
        self.api = Api(flags.kubeconfig)
        self.claims = Claims(self.api)
        self.pods = Pods(self.api, pool.node)
        self.node = OwnNode(self.api, pool.node)
        self.ledger = ledger = Ledger(str(flags.state), board, host, time.time)
        # Containers write to these folders, so they are beside the driver's state and not in it.
        beside, helpers = flags.state.parent, HelperPods(self.api, pool.node, flags.namespace or "")
        self.daemons = Daemons(
            pool,
            board,
            ledger.locks,
            host.roots,
            beside,
            helpers,
            flags.image_name or "",
            flags.image_pull_secrets,
        )
        self.sharing = sharing = Sharing(
            board, ledger, host.roots, flags.host_root, beside, self.daemons, flags.consumable_shares
        )
        cdi_files = CdiFiles(str(flags.cdi_root.absolute()), pool.driver)
        self.specs = specs = Specs(pool.driver, host.roots, flags.host_root, cdi_files, ledger, sharing)
        self.converger = converger = Converger(board, ledger, nvml, sharing)
        self.releaser = Releaser(pool, board, ledger, converger, specs, self.claims, _PROCESSES)
        self.preparer = Preparer(pool, board, ledger, converger, specs, self.releaser, self.claims, sharing)
        self.workloads = Workloads(pool, board, self.pods, self.claims)
        self.offers = Offers(board)
        self.metrics = Metrics(pool, board, self.offers)
        self.detacher = Detacher(board, nvml)
        self.handback = Handback(board, ledger)

    def loop(self, loops: Loops, name: str, step: Step, *facts: str, delay: float = 0) -> Loop:
        """Starts a loop that also runs whenever one of the named facts changes."""
        loop = Loop(name, step, delay=delay)
        self.board.listen(loop.wake, facts)
        loops.start(loop)
        return loop
