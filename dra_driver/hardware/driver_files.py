"""Finds the NVIDIA driver's files under its root, and says where each goes in a container."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from dra_driver.hardware import elf
from dra_driver.hardware.ldcache import ldcache_edits as ldcache_edits
from dra_driver.hardware.lookup import (
    LIBRARY_FOLDERS,
    TRIPLET,
    find_files,
    find_libraries,
    find_program,
    resolve,
)
from dra_driver.hardware.roots import Roots
from dra_driver.model.cdi import READ_WRITE, Edits, Mount
from dra_driver.model.errors import DriverError

# The image is unknown at prepare. Without a cache entry, a Debian-like one searches the first
# folder and a Red Hat-like one the second.
_CONTAINER_LIBRARY_FOLDERS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")

# These have version numbers of their own.
_UNVERSIONED_LIBRARIES = ("libnvidia-egl-*.so.*.*", "libnvidia-nvvm70.so.4", "libnvidia-api.so.1")

# Names that programs use beside the SONAME. CDI can make no link, so each is a mount.
_ALIASES = {
    "libcuda": ("libcuda.so",),
    "libnvidia-ml": ("libnvidia-ml.so",),
    "libnvcuvid": ("libnvcuvid.so",),
    "libnvidia-encode": ("libnvidia-encode.so",),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so",),
    "libnvidia-vulkan-producer": ("libnvidia-vulkan-producer.so",),
    "libnvidia-allocator": ("gbm/nvidia-drm_gbm.so",),
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
    "libvdpau_nvidia": ("vdpau/libvdpau_nvidia.so.1",),
}

_TOOLS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-xconfig",
)

# Where the container's loaders look, the folder below that, and the files.
_CONFIGS = (
    ("/usr/share", "glvnd/egl_vendor.d", "*nvidia*.json"),
    ("/usr/share", "egl/egl_external_platform.d", "*nvidia*.json"),
    ("/usr/share", "nvidia", "nvoptix.bin"),
    ("/usr/share", "X11/xorg.conf.d", "*nvidia*.conf"),
    ("/etc", "vulkan/icd.d", "nvidia_icd.json"),
    ("/etc", "vulkan/icd.d", f"nvidia_icd.{os.uname().machine}.json"),
    ("/etc", "vulkan/implicit_layer.d", "nvidia_layers.json"),
    ("/etc", "OpenCL/vendors", "nvidia.icd"),
)

_SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")

_Placements = Iterator[tuple[str, Path]]
"""Paths in the container, each with its file. The first file for a path wins."""


def find_nvml(roots: Roots) -> Path | None:
    # The link names the installed version; a driver that was only unpacked has none.
    for pattern in ("libnvidia-ml.so.1", "libnvidia-ml.so.*.*"):
        for _, file in find_libraries(roots.driver, pattern):
            return file
    return None


def find_tool(roots: Roots, name: str) -> Path | None:
    return find_program(roots.driver, name)


def driver_edits(roots: Roots, driver_version: str) -> Edits:
    """The files that every GPU container gets. They change only with the driver."""
    version = glob.escape(driver_version)
    if not any(find_libraries(roots.driver, f"libcuda.so.{version}")):
        others = sorted({name for name, _ in find_libraries(roots.driver, "libcuda.so.*.*")})
        way_out = (
            f"It has {', '.join(others)}: reboot if the driver was upgraded, or point"
            if others
            else "Install the driver's CUDA library, or point"
        )
        raise DriverError(
            f"libcuda.so.{driver_version} is not under the NVIDIA driver's root {roots.driver_on_host} "
            f"(seen here as {roots.driver}). {way_out} --nvidia-driver-root at the loaded driver's files."
        )
    files: dict[str, Path] = {}
    for path, file in (
        *_libraries(roots.driver, version),
        *_x_modules(roots.driver, version),
        *_configs(roots.driver),
        *_firmware(roots, driver_version),
        *((f"/usr/bin/{name}", tool) for name in _TOOLS if (tool := find_tool(roots, name))),
    ):
        files.setdefault(path, file)
    return Edits(
        # Keeps NVIDIA's runtime, where a node has it, from adding the GPUs that the image names.
        env=("NVIDIA_VISIBLE_DEVICES=void",),
        mounts=tuple(Mount(str(roots.on_host(file)), path) for path, file in sorted(files.items())),
    )


def socket_edits(roots: Roots) -> Edits:
    """The sockets of the driver's daemons that run now."""
    mounts = []
    for name in _SOCKETS:
        for folder in ("run", "var/run"):
            # One cheap call rules out the usual case. Where var/run is a link, run has the socket.
            if not os.path.lexists(f"{roots.driver}/{folder}/{name}"):
                continue
            if (file := resolve(roots.driver, f"{folder}/{name}")) and file.is_socket():
                # Clients dial /var/run, which the runtime follows where the image links it to /run.
                mounts.append(Mount(str(roots.on_host(file)), f"/var/run/{name}", READ_WRITE))
                break
    return Edits(mounts=tuple(mounts))


def _libraries(root: Path, version: str) -> _Placements:
    vdpau_folders = [f"{folder}/vdpau" for folder in LIBRARY_FOLDERS]
    for name, file in (
        *find_libraries(root, f"lib*.so.{version}", *_UNVERSIONED_LIBRARIES),
        *find_files(root, vdpau_folders, f"libvdpau_nvidia.so.{version}"),
    ):
        stem = name.partition(".so")[0]
        if stem != "libglxserver_nvidia" and elf.is_elf64(file):
            for alias in (elf.soname(file) or name, *_ALIASES.get(stem, ())):
                for folder in _CONTAINER_LIBRARY_FOLDERS:
                    yield f"{folder}/{alias}", file


def _x_modules(root: Path, version: str) -> _Placements:
    below = ("nvidia/xorg", "nvidia/current", "xorg/modules/drivers", "xorg/modules/extensions", "")
    folders = [f"{folder}/{subfolder}" for folder in LIBRARY_FOLDERS for subfolder in below]
    for pattern, path in (
        ("nvidia_drv.so", "drivers/nvidia_drv.so"),
        (f"libglxserver_nvidia.so.{version}", "extensions/libglxserver_nvidia.so"),
    ):
        for _, file in find_files(root, folders, pattern):
            yield f"/usr/lib/xorg/modules/{path}", file
            yield f"/usr/lib64/xorg/modules/{path}", file


def _configs(root: Path) -> _Placements:
    for base, folder, pattern in _CONFIGS:
        folders = [f"{prefix}/{folder}" for prefix in ("etc", "usr/local/share", "usr/share")]
        for name, file in find_files(root, folders, pattern):
            yield f"{base}/{folder}/{name}", file


def _firmware(roots: Roots, version: str) -> _Placements:
    try:
        custom = (roots.sys / "module/firmware_class/parameters/path").read_text().split()
    except OSError:
        custom = []
    release = os.uname().release
    bases = custom + [
        f"{lib}/firmware/{below}"
        for lib in ("lib", "usr/lib")
        for below in (f"updates/{release}", "updates", release, "")
    ]
    for name, file in find_files(roots.driver, [f"{base}/nvidia/{version}" for base in bases], "gsp*.bin"):
        yield f"/lib/firmware/nvidia/{version}/{name}", file
