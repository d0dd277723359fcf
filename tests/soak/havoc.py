"""Deals the script's blows. Each verb of the script is a method here."""

import os
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

from dra_driver.cli.admin_client import AdminClient
from dra_driver.model import commands
from dra_driver.model.errors import TransientError
from dra_driver.sim.control import Simulation
from tests.soak.script import FIRST_RULES, RULES, Blow, config_of
from tests.support.driver import Driver, children
from tests.support.waiting import eventually


class Havoc:
    def __init__(self, driver: Driver, sim: Simulation) -> None:
        self.kills: Counter[str] = Counter()
        self.dealt: Counter[str] = Counter()
        self.driver_pid = driver.pid
        self._driver = driver
        self._sim = sim
        self._admin = AdminClient(driver.plugin_dir.parent, driver.name)
        self._rules = list(FIRST_RULES)

    def deal(self, blow: Blow) -> None:
        getattr(self, blow.verb)(*blow.arguments)
        self.dealt[blow.verb] += 1

    def kill(self, victim: str) -> None:
        if victim == "driver":
            self._restart_driver()
        elif victim == "worker":
            eventually(self._kill_worker, 60, "an NVML worker to kill")
        else:
            self._driver.node.stop("kubelet")
            self._driver.node.start("kubelet")
        self.kills[victim] += 1

    def ask_for_drain(self, gpu: int) -> None:
        self._sim.recovery_action(gpu, "drain-p2p")

    def end_drain(self, gpu: int) -> None:
        self._sim.recovery_action(gpu, "none")

    def raise_xid(self, gpu: int) -> None:
        self._sim.xid(gpu, 48)

    def order_reset(self, gpu: int) -> None:
        def ordered() -> str | None:
            with suppress(TransientError):
                return self._admin.ask(commands.Reset(str(gpu)), str)
            return None

        eventually(ordered, 60, "the driver to take an order")

    def refuse_calls(self, gpu: int) -> None:
        self._sim.fail(gpu, "nvmlGpuInstanceDestroy", "IN_USE", times=3)
        self._sim.fail(gpu, "nvmlGpuInstanceCreateComputeInstance", "INSUFFICIENT_RESOURCES", times=1)

    def allow_calls(self, gpu: int) -> None:
        self._sim.clear_failures(gpu)

    def edit_config(self, gpu: int, step: int) -> None:
        self._rules[gpu] = (self._rules[gpu] + step) % len(RULES[gpu])
        self._driver.configure(config_of(tuple(self._rules)))

    def restore_config(self) -> None:
        self._driver.configure(config_of(FIRST_RULES))

    def repeat_failed_resets(self) -> None:
        """As an admin would, after a kill has made one fail."""
        for gpu in self._admin.status().gpus:
            if any(fault.kind == "xid" for fault in gpu.faults) and not gpu.holds:
                self.deal(Blow(0, "order_reset", (gpu.index,)))

    def rules_are_applied(self) -> bool:
        """And published."""
        gpus = self._admin.status().gpus
        offered = {device.name for gpu in gpus for device in gpu.devices if device.offered}
        settled = all(gpu.layout_state == "applied" and not gpu.faults and not gpu.holds for gpu in gpus)
        return settled and offered == self._driver.node.offered()

    def worker_pid(self) -> int | None:
        return next(filter(_is_worker, children(self.driver_pid)), None)

    def _kill_worker(self) -> bool:
        with suppress(ProcessLookupError):
            if pid := self.worker_pid():
                os.kill(pid, signal.SIGKILL)
                return True
        return False

    def _restart_driver(self) -> None:
        assert self._driver.running, "the driver has exited by itself"
        self._driver.kill()
        # The kubelet's log, which the harness would wait on, grows too long to be read again and again.
        with self._driver.log_file.open("rb") as log:
            start = log.seek(0, os.SEEK_END)
            self.driver_pid = self._driver.start().pid

            def registered() -> bool:
                log.seek(start)
                return b"registered with the kubelet" in log.read()

            eventually(registered, 60, "the driver to register")


def _is_worker(pid: int) -> bool:
    with suppress(OSError):
        return b"nvml.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False
