import subprocess
import sys
import threading
from concurrent.futures import Future
from ctypes import byref

import pynvml as nv

SIM = [sys.executable, "-c", "from dra_driver.cli.sim import sim; sim()"]
ID_1G, ID_1G_ME, ID_2G, ID_3G, ID_4G, ID_7G = 19, 20, 14, 9, 5, 0
WILDCARD = 0xFFFFFFFF


def gpu(index=0):
    return nv.nvmlDeviceGetHandleByIndex(index)


def code(call, *arguments):
    try:
        call(*arguments)
    except nv.NVMLError as error:
        return error.value
    return 0


def create(device, profile_id, start, size):
    placement = nv.c_nvmlGpuInstancePlacement_t(start, size)
    return nv.nvmlDeviceCreateGpuInstanceWithPlacement(device, profile_id, byref(placement))


def field(device, number):
    value = nv.nvmlDeviceGetFieldValues(device, [number])[0]
    return value.nvmlReturn, value.value.uiVal


def listen(*indexes, types=0x8008):
    events = nv.nvmlEventSetCreate()
    for index in indexes:
        nv.nvmlDeviceRegisterEvents(gpu(index), types, events)
    return events


def drain(events):
    found = []
    while True:
        try:
            data = nv.nvmlEventSetWait(events, 0)
        except nv.NVMLError_Timeout:
            return found
        found.append((data.eventType, data.eventData))


def tool(simulation, *words, stdin=""):
    command = [simulation.host / "usr/bin" / words[0], *words[1:]]
    return subprocess.run(command, input=stdin, text=True, capture_output=True, timeout=60)


def shown(simulation, index=0):
    return simulation.show()["gpus"][index]


def in_background(call, *arguments):
    """Gives the return code. A daemon thread, so that a failed test cannot hang the run."""
    future = Future()
    threading.Thread(target=lambda: future.set_result(code(call, *arguments)), daemon=True).start()
    return future


class Children:
    def __init__(self):
        self._started = []

    def start(self, *command):
        """Returns once the child has printed a line."""
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        self._started.append(child)
        assert child.stdout.readline()
        return child

    def end(self, child):
        child.kill()
        child.wait()
        child.stdout.close()

    def end_all(self):
        for child in self._started:
            self.end(child)
