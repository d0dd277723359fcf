"""What the driver says on its Node: the condition GPUNeedsReboot, and the state of the MIG layout."""

import time

from dra_driver.cluster.node import OwnNode
from dra_driver.model.objects import Node
from dra_driver.model.recovery import reboot_reasons
from dra_driver.model.status import timestamp
from dra_driver.node.board import Board
from dra_driver.node.configure import LAYOUT_LABEL

CONDITION = "GPUNeedsReboot"
STATE_LABEL = f"{LAYOUT_LABEL}.state"


class NodeReporter:
    def __init__(self, board: Board, node: OwnNode, *, follow_label: bool) -> None:
        self._board = board
        self._node = node
        self._follow_label = follow_label

    def step(self) -> None:
        facts = self._board.node
        if facts.node and facts.looked and not facts.held("rival"):
            self._report_condition(facts.node)
            if self._follow_label and not facts.held("mig-manager"):
                self._report_layout(facts.node)

    def _report_condition(self, node: Node) -> None:
        present = next((each for each in node.status.conditions if each.type == CONDITION), None)
        if self._board.node.held("handback"):
            if present:
                self._node.remove_condition(CONDITION)
            return
        message = "; ".join(reboot_reasons(self._board.gpus.values()))[:1000]
        status = "True" if message else "False"
        # A node that has never had the condition is not given one that says no.
        if (present.status, present.message or "") == (status, message) if present else not message:
            return
        now = timestamp(time.time())
        condition = {"type": CONDITION, "status": status, "message": message, "lastHeartbeatTime": now}
        condition["reason"] = "GPUFault" if message else "NoRebootNeeded"
        if not present or present.status != status:
            condition["lastTransitionTime"] = now
        self._node.set_condition(condition)

    def _report_layout(self, node: Node) -> None:
        facts, labels = self._board.node, node.metadata.labels
        state = None if facts.held("handback") else self._layout_state()
        follows_label = facts.layout_name and labels.get(LAYOUT_LABEL) == facts.layout_name
        if (state is None or follows_label) and labels.get(STATE_LABEL) != state:
            self._node.label({STATE_LABEL: state})

    def _layout_state(self) -> str:
        gpus = [facts for facts in self._board.gpus.values() if facts.gpu]
        if self._board.node.config_error or any(
            f.verdict.error or f.progress.state == "failed" for f in gpus
        ):
            return "failed"
        return "success" if gpus and all(facts.follows_rule for facts in gpus) else "pending"
