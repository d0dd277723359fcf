"""Prepares, unprepares, config edits, kills and reboots in any order: nothing leaks, nothing in use goes."""

import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.model.samples import fits_counters
from tests.node.rig import Rig

# GPU 0 switches its MIG mode freely, and GPU 1 only with a reset.
GPUS = "1xH100-80GB,1xA100-80GB"
ON_DEMAND = {"mig-enabled": "on-demand"}
RULES = [
    ON_DEMAND,
    ON_DEMAND | {"mig-profiles": ["1g.10gb", "2g.20gb"]},
    {"mig-enabled": True, "mig-devices": {"3g.40gb": 2}},
    {"mig-enabled": True, "mig-devices": {"3g.40gb": 1, "2g.20gb": 1, "1g.10gb": 1}},
    {"mig-enabled": True, "mig-devices": {"1c.3g.40gb": 3}},
    {"mig-enabled": False},
]
LAYOUT = {"1g.10gb": 1, "2g.20gb": 1}

rules = st.sampled_from(RULES)
kills = st.none() | st.integers(0, 8)
picks = st.integers(0, 100)


def gpu_of(device):
    return int(device.split("-")[1])


def start_of(device):
    return int(re.search(r"gb(?:-me)?-\d+-(\d+)", device)[1])


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.rules = [ON_DEMAND, ON_DEMAND]
        self.rig = Rig(Path(self.scratch.name), GPUS, ON_DEMAND)
        self.rig.after_change = self.nothing_in_use_is_gone
        self.reboots_left = 1
        """A reboot starts a new NVML worker, which takes longer than all other steps together."""
        self.claims = []
        self.needs = {}
        """By claim UID and device: the profiles that it stands for, and its start if it has one."""
        self.running = {}
        """By claim UID and GPU: the MIG mode and the partitions that its container was started with."""

    @initialize(first=rules, second=rules, tenants=st.lists(picks, min_size=2, max_size=3))
    def start(self, first, second, tenants):
        self.edit_config(0, first, None)
        self.edit_config(1, second, None)
        self.rig.settle()
        for pick in tenants:
            self.schedule([pick], False, True, None)

    @rule(gpu=st.integers(0, 1), new=rules, kill=kills)
    def edit_config(self, gpu, new, kill):
        self.rules[gpu] = new
        self.rig.configure(*({"devices": [i], **each} for i, each in enumerate(self.rules)))
        self.run_loops(kill)

    @rule(kill=kills)
    def run_loops(self, kill):
        with self.rig.killed_after(kill):
            self.rig.turn()
            self.rig.turn()

    @rule(
        choices=st.lists(picks, min_size=1, max_size=2),
        whole=st.booleans(),
        at_once=st.booleans(),
        kill=kills,
    )
    def schedule(self, choices, whole, at_once, kill):
        """Like the scheduler, it knows only the slices and its own allocations."""
        listed, taken, chosen = self.rig.listed, [d for claim in self.claims for d in claim.devices], []
        for pick in choices:
            free = [
                name
                for name in listed
                if name not in taken + chosen and fits_counters(self.rig.slices, [*taken, *chosen, name])
            ]
            free = [name for name in free if whole and "mig" not in name] or free
            chosen += [free[pick % len(free)]] if free else []
        if not chosen:
            return
        attributes = {name: listed[name]["attributes"] for name in chosen}
        cut = choices[0] % 2 and all(
            each["migOnDemand"]["bool"] for each in attributes.values() if "profile" not in each
        )
        claim = self.rig.allocate(*chosen, layouts=[{"mig-devices": LAYOUT}] if cut else None)
        self.claims.append(claim)
        self.needs[claim.ref.uid] = {
            name: ([each["profile"]["string"]], start_of(name))
            if "profile" in each
            else (list(LAYOUT) if cut else [], None)
            for name, each in attributes.items()
        }
        if at_once:
            self.prepare(len(self.claims) - 1, kill)

    @precondition(lambda self: self.claims)
    @rule(pick=picks, kill=kills)
    def prepare(self, pick, kill):
        """A device that was allocated must work, whatever the config has come to say since."""
        claim = self.claims[pick % len(self.claims)]
        with self.rig.killed_after(kill):
            self.rig.prepare(claim)
            self.running[claim.ref.uid] = self.given_to(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks, kill=kills, unseen=st.booleans())
    def end_pod(self, pick, kill, unseen):
        claim = self.claims.pop(pick % len(self.claims))
        self.running.pop(claim.ref.uid, None)
        with self.rig.killed_after(kill) as outcome:
            self.rig.unprepare(claim)
        # The kubelet repeats a call that failed, unless it has lost the claim.
        if outcome.killed and not unseen:
            self.rig.unprepare(claim)
        self.rig.delete(claim)

    @precondition(lambda self: self.reboots_left)
    @rule(kill=kills)
    def reboot(self, kill):
        self.reboots_left -= 1
        were_running, self.running = self.running, {}
        self.rig.reboot()
        self.run_loops(kill)
        self.rig.settle()
        # Nobody prepares them again: the kubelet believes that they still are.
        self.running = {c.ref.uid: self.given_to(c) for c in self.claims if c.ref.uid in were_running}

    def given_to(self, claim):
        hardware, given = self.rig.hardware(), []
        for device, (profiles, start) in self.needs[claim.ref.uid].items():
            mig, partitions = hardware[gpu_of(device)]
            own = [each for each in partitions if start in (None, each[1])]
            assert mig == bool(profiles), device
            assert {profile for profile, _ in own} == set(profiles), device
            given.append((gpu_of(device), mig, own))
        return given

    @invariant()
    def nothing_in_use_is_gone(self):
        """Also checked after each change to a GPU, so a partition cannot go and come back unnoticed."""
        hardware = self.rig.hardware()
        for given in self.running.values():
            for gpu, mig, partitions in given:
                assert hardware[gpu][0] == mig
                assert Counter(partitions) <= Counter(hardware[gpu][1])

    @invariant()
    def running_claims_keep_their_specs(self):
        assert self.running.keys() <= self.rig.specs()

    def nothing_is_left_once_all_pods_have_ended(self):
        while self.claims:
            self.end_pod(0, None, False)
        self.rig.settle()
        assert not self.rig.records() and not self.rig.specs()
        for gpu, ((mig, partitions), wanted) in enumerate(zip(self.rig.hardware(), self.rules, strict=True)):
            assert Counter(profile for profile, _ in partitions) == wanted.get("mig-devices", {})
            if wanted["mig-enabled"] != "on-demand" or gpu == 1:
                assert mig == bool(wanted["mig-enabled"])

    def teardown(self):
        try:
            # Hypothesis also tears down after a failure, which a second one would hide.
            if sys.exception() is None:
                self.nothing_is_left_once_all_pods_have_ended()
        finally:
            self.rig.close()
            self.scratch.cleanup()


def test_no_partition_leaks_and_none_in_use_is_destroyed():
    # Each example starts NVML workers, so there are few, and a failing one is not shrunk.
    few = settings(max_examples=settings().max_examples // 4, stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(Node, settings=few)
