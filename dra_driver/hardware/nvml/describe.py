"""Reads what a GPU is: the part that holds for as long as its handle does."""

import pynvml

from dra_driver.hardware.nvml.calls import Handle, if_it_can_tell, listed, optional
from dra_driver.model.gpu import NVSWITCH, Gpu, Profile
from dra_driver.model.profiles import profile_name
from dra_driver.model.slots import Sighting

_BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
# By NVML_GPU_INSTANCE_PROFILE_ value, which is not the profile's id.
_SUFFIXES = {
    **dict.fromkeys((0x7, 0x8), "+me"),
    **dict.fromkeys((0xA, 0xB, 0xC, 0x11), "+gfx"),
    **dict.fromkeys((0xD, 0xE), "-me"),
    **dict.fromkeys((0xF, 0x10), "+me.all"),
}
_MAX_PLACEMENTS = 16


def sight(index: int) -> Sighting:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return Sighting(
        pynvml.nvmlDeviceGetUUID(handle),
        index,
        pynvml.nvmlDeviceGetMinorNumber(handle),
        _address(pynvml.nvmlDeviceGetPciInfo(handle)),
        pynvml.nvmlDeviceGetName(handle),
        optional("nvmlDeviceGetSerial", handle),
    )


def describe(handle: Handle, uuid: str, *, has_mig: bool) -> Gpu:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    memory = optional("nvmlDeviceGetMemoryInfo", handle)
    return Gpu(
        uuid=uuid,
        minor=pynvml.nvmlDeviceGetMinorNumber(handle),
        pci_bus_id=_address(pci),
        pci_device_id=pci.pciDeviceId,
        pci_subsystem_id=pci.pciSubSystemId,
        product=pynvml.nvmlDeviceGetName(handle),
        brand=_BRANDS.get(optional("nvmlDeviceGetBrand", handle), "Unknown"),
        architecture=_ARCHITECTURES.get(optional("nvmlDeviceGetArchitecture", handle), "Unknown"),
        compute_capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        memory_bytes=memory.total if memory else None,
        addressing_mode=_ADDRESSING_MODES.get(optional("nvmlDeviceGetAddressingMode", handle)),
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
        cuda_version=pynvml.nvmlSystemGetCudaDriverVersion(),
        nvlink_peers=_nvlink_peers(handle),
        profiles=_profiles(handle, memory.total) if has_mig and memory else (),
    )


def _address(pci: Handle) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _nvlink_peers(handle: Handle) -> tuple[str, ...]:
    peers = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional("nvmlDeviceGetNvLinkState", handle, link):
            continue
        kind = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            peers.add(NVSWITCH)
        elif kind == pynvml.NVML_NVLINK_DEVICE_TYPE_GPU and (
            remote := optional("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
        ):
            peers.add(_address(remote))
    return tuple(sorted(peers))


def _profiles(handle: Handle, total_bytes: int) -> tuple[Profile, ...]:
    profiles = []
    for kind in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        info = optional("nvmlDeviceGetGpuInstanceProfileInfo", handle, kind)
        if info is None:
            continue
        placements = if_it_can_tell(
            listed,
            pynvml.nvmlDeviceGetGpuInstancePossiblePlacements,
            pynvml.c_nvmlGpuInstancePlacement_t,
            _MAX_PLACEMENTS,
            handle,
            info.id,
        )
        if placements:
            profiles.append(
                Profile(
                    name=profile_name(
                        info.sliceCount, info.memorySizeMB, total_bytes, _SUFFIXES.get(kind, "")
                    ),
                    id=info.id,
                    slices=info.sliceCount,
                    max_instances=info.instanceCount,
                    memory_mib=info.memorySizeMB,
                    sms=info.multiprocessorCount,
                    copy_engines=info.copyEngineCount,
                    decoders=info.decoderCount,
                    encoders=info.encoderCount,
                    jpeg=info.jpegCount,
                    ofa=info.ofaCount,
                    starts=tuple(sorted(placement.start for placement in placements)),
                    size=placements[0].size,
                )
            )
    return tuple(sorted(profiles, key=lambda profile: (profile.slices, profile.size, profile.name)))
