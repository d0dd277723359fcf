"""Small tools for calling pynvml."""

from collections.abc import Callable
from ctypes import byref, c_uint
from typing import Any

import pynvml

Handle = Any

_CANNOT_TELL = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_NO_PERMISSION,
)


class Refused(Exception):
    """An NVML return code, with what was being done."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def optional(function: str, *args: object) -> Any:
    """The result, or None where this GPU, NVIDIA driver or pynvml does not have the call."""
    return if_it_can_tell(getattr(pynvml, function), *args) if hasattr(pynvml, function) else None


def if_it_can_tell(function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except pynvml.NVMLError as error:
        if error.value in _CANNOT_TELL:
            return None
        raise


def listed(function: Callable[..., object], item: Any, room: int, *args: object) -> list[Any]:
    """The result of a call that fills the caller's array."""
    array, count = (item * room)(), c_uint(room)
    function(*args, array, byref(count))
    return [array[i] for i in range(count.value)]
