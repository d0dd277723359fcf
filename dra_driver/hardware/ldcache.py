"""A hook that adds the driver's libraries to a container's linker cache.

Libraries load without it. It serves the programs that search `ldconfig -p`, Triton among them.
The hook runs as root, among the host's files, on an image that anyone may have built. So it runs
only the host's programs, and those that read the image are confined to it.
"""

from pathlib import Path

from dra_driver.hardware.elf import is_elf64
from dra_driver.hardware.lookup import TRIPLET, find_program
from dra_driver.model.cdi import Edits, Hook

_FOLDERS = ("usr/sbin", "usr/bin", "sbin", "bin")
_HELPERS = ("sed", "timeout", "unshare")
_SECONDS = 10

# A hook that fails stops the container, so this one always succeeds.
# $1 is the host's ldconfig, $2 the time limit, and the rest are folders to add.
_SCRIPT = r"""
trap 'exit 0' EXIT
exec >/dev/null 2>&1
ulimit -c 0
ldconfig=$1 seconds=$2
shift 2

# runc starts a hook in the container's root. crun names the root on stdin, before "bundle";
# after that come annotations, which the pod's author writes.
root=$(sed -n 's|"bundle".*||; s|\\/|/|g; s|.*"root": *"\([^"]*\)".*|\1|p; q')
cd "${root:-.}" && ! [ . -ef / ] && ! [ -L proc ] || exit

# -r is a chroot. Until the runtime pivots, the container's /proc has links to the host's root,
# so a /proc in which ldconfig is alone covers it.
confined() {
  timeout -s KILL "$seconds" unshare --pid --kill-child --mount-proc=proc "$ldconfig" -r . "$@"
}

# Folders in order of precedence: the image's configuration, those in its present cache, ours.
# ldconfig finds the folders for particular CPUs by itself. -X leaves the image's links alone.
{
  echo include /etc/ld.so.conf
  confined -p | sed -n '/hwcap/d; s|.* => \(/.*\)/[^/]*$|\1|p'
  printf '%s\n' "$@"
} | confined -X -i -f /proc/self/fd/0 -C /etc/ld.so.cache
"""


def ldcache_edits(runtime_root: Path) -> Edits:
    """`runtime_root` is the runtime's `/` as this process sees it. Empty if that lacks a program."""
    ldconfig = _find_ldconfig(runtime_root)
    shell = find_program(runtime_root, "sh", ["bin"])
    if not (ldconfig and shell and all(find_program(runtime_root, name, _FOLDERS) for name in _HELPERS)):
        return Edits()
    # The host's ldconfig knows only its own family's standard folders.
    folders = (f"/lib/{TRIPLET}", f"/usr/lib/{TRIPLET}", "/lib64", "/usr/lib64", "/lib", "/usr/lib")
    hook = Hook(
        hook_name="createContainer",
        path="/bin/sh",
        args=("sh", "-c", _SCRIPT, "gpu-dra-ldcache", ldconfig, str(_SECONDS), *folders),
        # In any other locale ldconfig would load message catalogues and converters from the image.
        env=("LC_ALL=C", "PATH=" + ":".join(f"/{folder}" for folder in _FOLDERS)),
    )
    return Edits(hooks=(hook,))


def _find_ldconfig(root: Path) -> str | None:
    # Ubuntu's ldconfig is a script that may call dpkg, and Alpine's a script that builds no cache.
    for name in ("ldconfig.real", "ldconfig"):
        if (file := find_program(root, name, _FOLDERS)) and is_elf64(file):
            return f"/{file.relative_to(root)}"
    return None
