"""Where the host's files are. Nothing in this package reaches the host by any other path."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Roots:
    driver: Path
    """The NVIDIA driver's root, as this process sees it."""
    driver_on_host: Path
    """The same folder as the container runtime sees it."""
    host: Path
    """The host's `/`, as this process sees it."""
    proc: Path
    sys: Path

    def on_host(self, path: Path) -> Path:
        """Translate a path under the driver's root for the container runtime."""
        return self.driver_on_host / path.relative_to(self.driver)
