"""`nvidia-cuda-mps-control`: the control daemon, and the client that talks to it.

No CUDA client ever connects, so the daemon starts no server and holds no GPU.
"""

import argparse
import fcntl
import os
import re
import select
import signal
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

from dra_driver.sim import mig
from dra_driver.sim.bell import Bell
from dra_driver.sim.store import Store

# Relative to the pipe folder, whose own path may be too long for a socket.
_SOCKET = Path("control")
_PID_FILE = Path("nvidia-cuda-mps-control.pid")


def run(store: Store, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("nvidia-cuda-mps-control")
    parser.add_argument("-d", action="store_true", help="start the daemon in the background")
    parser.add_argument("-f", action="store_true", help="start the daemon in the foreground")
    parser.add_argument("-M", "--multiuser-server", action="store_true", help="serve all users at once")
    options = parser.parse_args(arguments)
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    try:
        if options.d or options.f:
            return _start(store, pipes, foreground=options.f, multi_user=options.multiuser_server)
        os.chdir(pipes)
        for line in sys.stdin.read().splitlines() or [""]:
            print(_ask(line), end="")
    except OSError as error:
        starting = options.d or options.f
        print(
            f"Cannot start: {error}" if starting else "Cannot find MPS control daemon process",
            file=sys.stderr,
        )
        return 1
    return 0


def _ask(line: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(_SOCKET))
        connection.sendall(f"{line}\n".encode())
        with connection.makefile() as reply:
            return reply.read()


def _start(store: Store, pipes: Path, foreground: bool, multi_user: bool) -> int:
    log = Path(os.environ.get("CUDA_MPS_LOG_DIRECTORY", "/var/log/nvidia-mps")).absolute() / "control.log"
    daemon = _Daemon(store, log)
    pipes.mkdir(parents=True, exist_ok=True)
    os.chdir(pipes)
    with _PID_FILE.open("a") as pid_file, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("An instance of this daemon is already running", file=sys.stderr)
            return 1
        _SOCKET.unlink(missing_ok=True)
        listener.bind(str(_SOCKET))
        _SOCKET.chmod(0o666)
        listener.listen()
        pid = os.getpid() if foreground else os.fork()
        if pid:
            pid_file.truncate(0)
            print(pid, file=pid_file, flush=True)
        else:
            _detach()
        if foreground or not pid:
            daemon.log(f"Starting control daemon{' for all users' if multi_user else ''}")
            daemon.serve(listener)
    return 0


def _detach() -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)


class _Daemon:
    def __init__(self, store: Store, log: Path) -> None:
        self._store = store
        self._log = log
        self._boot_id = store.node().boot_id
        self._percentage = 100.0
        self._limits: dict[str, str] = {}
        known = []
        for gpu in map(store.gpu, store.node().listed):
            known.append([gpu.uuid, *(mig.uuid_of(gpu, *pair) for pair in mig.devices(gpu))])
        names = {uuid: uuid for uuids in known for uuid in uuids}
        names |= {str(index): uuids[0] for index, uuids in enumerate(known)}
        wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = [uuids[0] for uuids in known] if wanted is None else wanted.split(",")
        self._devices = [names[name] for name in visible if name in names]

    def log(self, message: str) -> None:
        with suppress(OSError), self._log.open("a") as log:  # As the real one, it runs without a log.
            print(message, file=log)

    def serve(self, listener: socket.socket) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            with closing(Bell(self._store)) as bell:
                while self._store.node().boot_id == self._boot_id:
                    if bell.fileno() in select.select([listener.fileno(), bell.fileno()], [], [])[0]:
                        bell.wait(0)
                        continue
                    with suppress(OSError), listener.accept()[0] as connection:
                        connection.settimeout(5)
                        with connection.makefile(errors="replace") as request:
                            words = request.readline().split()
                        if words[:1] == ["quit"]:
                            # The client learns of the end when its connection closes, with the process.
                            connection.detach()
                            return
                        connection.sendall(self._answer(words).encode())
        finally:
            _SOCKET.unlink(missing_ok=True)
            _PID_FILE.unlink(missing_ok=True)
            self.log("Exiting")

    def _answer(self, words: list[str]) -> str:
        self.log(f"Command: {' '.join(words)}")
        match words:
            case [] | ["get_server_list"]:
                return ""
            case ["get_default_active_thread_percentage"]:
                return f"{self._percentage:.1f}\n"
            case ["set_default_active_thread_percentage", value]:
                if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) or not 0 < float(value) <= 100:
                    return f"Invalid percentage {value}\n"
                self._percentage = float(value)
                return f"{self._percentage:.1f}\n"
            case ["get_default_device_pinned_mem_limit", name]:
                device = self._device(name)
                return f"{self._limits.get(device, '0M')}\n" if device else f"Invalid device {name}\n"
            case ["set_default_device_pinned_mem_limit", name, limit]:
                if not (device := self._device(name)):
                    return f"Invalid device {name}\n"
                if not re.fullmatch(r"[0-9]+[MG]", limit):
                    return f"Invalid limit {limit}\n"
                self._limits[device] = limit
                return ""
        return "Invalid command\n"

    def _device(self, name: str) -> str | None:
        """By UUID, or by its place among the daemon's devices."""
        return next((uuid for n, uuid in enumerate(self._devices) if name in (uuid, str(n))), None)
