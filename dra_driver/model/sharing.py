"""What a claim's record says about sharing, and the admin's terms for it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from dra_driver.model.validation import Invalid, choice

ENFORCERS = ("none", "mps", "hami-core")
INTERVALS = ("Default", "Short", "Medium", "Long")
"""In the order of nvidia-smi's numbers."""
ALL_CORES = 100

ComputeMode = Literal["DEFAULT", "EXCLUSIVE_PROCESS", "PROHIBITED"]


class Settings(Struct, frozen=True, omit_defaults=True):
    """Settings of a whole GPU. None says nothing about that one."""

    compute_mode: ComputeMode | None = None
    time_slice: int | None = None

    def __bool__(self) -> bool:
        return self.compute_mode is not None or self.time_slice is not None

    def __or__(self, other: "Settings") -> "Settings":
        """These, and the other's where these say nothing."""
        return Settings(
            self.compute_mode or other.compute_mode,
            other.time_slice if self.time_slice is None else self.time_slice,
        )

    def __sub__(self, other: "Settings") -> "Settings":
        """Those of which the other says nothing."""
        return Settings(
            None if other.compute_mode else self.compute_mode,
            self.time_slice if other.time_slice is None else None,
        )

    def __and__(self, other: "Settings") -> "Settings":
        """Those of which the other says something."""
        return self - (self - other)


FACTORY_SETTINGS = Settings("DEFAULT", 0)


class Share(Struct, frozen=True, omit_defaults=True):
    """What the scheduler booked of a shared device. An amount of 0 sets no limit."""

    id: str
    memory: int = 0
    cores: int = 0
    shares: int = 0
    exclusive: bool = False
    """It left no room for another, and so may do what the holder of an unshared device may."""
    mode: str = ""
    """The `--consumable-shares` under which it was booked."""
    enforcer: str = "none"
    library: str = ""
    """HAMi-core's, on the host."""


class Mps(Struct, frozen=True, omit_defaults=True):
    """One device's part in an MPS control daemon."""

    daemon: str
    """The name of its pod and of its folder."""
    threads: int | None = None
    memory_mib: int | None = None
    multi_user: bool = False


class SharingConfig(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """What holds the sharers of a device to their shares."""

    enforcer: Annotated[str, Meta(description="none, mps or hami-core")] = "none"
    hami_core_library: Annotated[str, Meta(description="The path of libvgpu.so on the host")] = ""


class Terms(Struct, frozen=True):
    """What the admin has chosen for the shares that are prepared now."""

    config: SharingConfig | None = SharingConfig()
    """None while the config file is not known."""
    mode: str = ""
    """`--consumable-shares`: memory, unlimited or a number. Empty for this driver's memory and cores."""


def check_sharing(config: SharingConfig) -> SharingConfig:
    enforcer, library = choice(config.enforcer, ENFORCERS, "sharing.enforcer"), config.hami_core_library
    if enforcer == "hami-core" and not library:
        raise Invalid("sharing", "the key hami-core-library is missing: give libvgpu.so's path on the host")
    if library and enforcer != "hami-core":
        raise Invalid("sharing.hami-core-library", "needs enforcer: hami-core")
    if library and not (library.startswith("/") and library.isprintable()):
        raise Invalid("sharing.hami-core-library", f"{library!r} is not an absolute path")
    return replace(config, enforcer=enforcer)


def parse_share_mode(text: str) -> str:
    """Raises ValueError for what `--consumable-shares` does not take."""
    word = text.strip().lower()
    if word in ("", "disabled"):
        return ""
    if word in ("memory", "unlimited"):
        return word
    if word.isascii() and word.isdigit() and 0 < int(word) < 1 << 31:
        return str(int(word))
    raise ValueError(f"{text!r} is not disabled, memory, unlimited or a number of shares above 0")
