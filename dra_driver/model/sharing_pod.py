"""The pod of an MPS control daemon. Its clients die with it, so it is not part of the driver's pod."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dra_driver.model.sharing_plan import Daemon
from dra_driver.model.slices import Pool

DAEMON_LABEL = "gpu-dra/daemon"
DRIVER_LABEL = "gpu-dra/driver"
OWN_PIPES = "sockets"
"""In a daemon's folder."""

_ROOT = "/driver-root"
# A folder that every root has, so that no mount point is left in the NVIDIA driver's.
_OWN = "/mnt"


class Launch(Struct, frozen=True):
    """How to start nvidia-cuda-mps-control."""

    root: str
    """The host's folder that holds it."""
    program: str
    """Its path below that."""
    chroot: bool


def daemon_pod(
    daemon: Daemon,
    launch: Launch,
    folder: str,
    image: str,
    pool: Pool,
    node_uid: str | None,
    pull_secrets: Sequence[str] = (),
) -> dict[str, Any]:
    inside = _ROOT if launch.chroot else ""
    command = ["chroot", _ROOT, launch.program] if launch.chroot else [f"{_ROOT}{launch.program}"]
    env = {
        "CUDA_VISIBLE_DEVICES": ",".join(daemon.uuids),
        "CUDA_MPS_PIPE_DIRECTORY": f"{_OWN}/{OWN_PIPES}",
        "CUDA_MPS_LOG_DIRECTORY": f"{_OWN}/log",
        "NVIDIA_VISIBLE_DEVICES": "void",
    }
    volumes = {"driver-root": launch.root, "daemon": folder, "shm": f"{folder}/shm"}
    # With a controller, `kubectl drain` evicts the pod without --force.
    owner = {"apiVersion": "v1", "kind": "Node", "name": pool.node, "uid": node_uid, "controller": True}
    container = {
        "name": "mps",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [*command, "-f", *(["-M"] if daemon.multi_user else [])],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            # Kubernetes makes submounts read-only only where no mounts propagate.
            {"name": "driver-root", "mountPath": _ROOT, "readOnly": True, "recursiveReadOnly": "IfPossible"},
            {"name": "daemon", "mountPath": f"{inside}{_OWN}"},
            {"name": "shm", "mountPath": f"{inside}/dev/shm"},
        ],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": daemon.name,
            "labels": {
                "app.kubernetes.io/managed-by": "gpu-dra",
                "app.kubernetes.io/component": "mps-daemon",
                DAEMON_LABEL: daemon.name,
                DRIVER_LABEL: pool.driver,
            },
            "ownerReferences": [owner] if node_uid else [],
        },
        "spec": {
            "nodeName": pool.node,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": [{"name": name} for name in pull_secrets],
            "hostPID": True,
            # A daemon that the kubelet restarted would serve without its limits.
            "restartPolicy": "Never",
            "priorityClassName": "system-node-critical",
            "terminationGracePeriodSeconds": 5,
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [
                {"name": name, "hostPath": {"path": path, "type": "Directory"}}
                for name, path in volumes.items()
            ],
        },
    }
