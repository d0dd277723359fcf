"""Device plugins that hand out NVIDIA GPUs, and what they have handed out."""

import re
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from dra_driver.kubelet.sockets import answers, sockets_in
from dra_driver.kubelet.stubs import device_plugin_pb2

GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-|vgpu).*|tencent\.com/vcuda-core")
# `nvidia.com_<resource>.sock` is the SR-IOV plugin, which serves network cards.
_GPU_SOCKET = re.compile(r"nvidia(?!\.com_)|hami|vcore|vmemory|vcuda", re.IGNORECASE)
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NODE = re.compile(r"/dev/nvidia(\d+)\b")


class Holding(Struct, frozen=True):
    """The GPUs that a device plugin gave a pod. If all three are empty, they cannot be told."""

    pod_uid: str
    uuids: frozenset[str]
    minors: frozenset[int]
    indexes: frozenset[int]


class _Entry(Struct):
    pod_uid: str = field(default="", name="PodUID")
    resource: str = field(default="", name="ResourceName")
    ids: dict[str, list[str] | None] | list[str] | None = field(default=None, name="DeviceIDs")
    response: bytes | None = field(default=None, name="AllocResp")


class _Data(Struct):
    entries: list[_Entry] | None = field(default=None, name="PodDeviceEntries")


class _Checkpoint(Struct):
    data: _Data = field(name="Data")


def answering_plugin(folder: Path, *, gpus_advertised: bool) -> Path | None:
    """A socket does not say what it serves, so any counts while the Node advertises a plugin's GPUs."""
    for path in sockets_in(folder):
        if (
            path.name != "kubelet.sock"
            and (gpus_advertised or _GPU_SOCKET.search(path.name))
            and answers(path)
        ):
            return path
    return None


def holdings(checkpoint: bytes) -> list[Holding]:
    """From `kubelet_internal_checkpoint`, whose entries outlive their pods. Raises ValueError if damaged."""
    try:
        entries = msgspec.json.decode(checkpoint, type=_Checkpoint).data.entries or []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(str(error)) from None
    return [_holding(entry) for entry in entries if GPU_RESOURCE.fullmatch(entry.resource)]


def _holding(entry: _Entry) -> Holding:
    try:
        response = device_plugin_pb2.ContainerAllocateResponse.FromString(entry.response or b"")
    except DecodeError:
        response = device_plugin_pb2.ContainerAllocateResponse()
    visible = response.envs.get("NVIDIA_VISIBLE_DEVICES", "")
    cdi_names = [*(device.name for device in response.cdi_devices), *response.annotations.values()]
    paths = [each.container_path for each in response.mounts] + [each.host_path for each in response.devices]
    text = " ".join([visible, *cdi_names, *paths])
    listed = [*visible.split(","), *re.findall(r"(?:/gpu=|nvidia-container-devices/)([\d:]+)(?![\w-])", text)]
    holding = Holding(
        entry.pod_uid,
        frozenset(_UUID.findall(text)),
        frozenset(int(minor) for minor in _NODE.findall(text)),
        frozenset(int(index) for item in listed if (index := item.partition(":")[0].strip()).isdecimal()),
    )
    if holding.uuids or holding.minors or holding.indexes:
        return holding
    # With HAMi the kubelet's ids, which end in -<n>, need not name the pod's GPU.
    ids = entry.ids.values() if isinstance(entry.ids, dict) else [entry.ids]
    plain = [each.partition("::")[0] for group in ids for each in group or ()]
    trusted = frozenset(plain) if all(_UUID.fullmatch(each) for each in plain) else frozenset[str]()
    return Holding(entry.pod_uid, trusted, frozenset(), frozenset())
