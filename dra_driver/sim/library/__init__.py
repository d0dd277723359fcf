"""A stand-in for `libnvidia-ml.so.1`: assign `load(folder)` to `pynvml.nvmlLib`."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dra_driver.sim.codes import Code, Refused, describe
from dra_driver.sim.failures import call_of, inject
from dra_driver.sim.library import abi, computes, devices, events, health, instances, system  # noqa: F401
from dra_driver.sim.library.session import Session
from dra_driver.sim.library.symbols import SYMBOLS, Symbol
from dra_driver.sim.store import Store


def load(folder: Path) -> object:
    """Each result is a client of its own, as a process is. A folder with no simulation has no driver."""
    session = Session(Store(folder))
    functions = {name: _export(session, name, symbol) for name, symbol in SYMBOLS.items()}
    # Plain functions, since pynvml sets attributes on them.
    return SimpleNamespace(**functions, nvmlErrorString=lambda code: describe(abi.number(code)).encode())


def _export(session: Session, name: str, symbol: Symbol) -> Callable[..., int]:
    call = call_of(name)

    def function(*arguments: Any) -> int:
        try:
            if not session.references and call != "nvmlInit":
                return Code.UNINITIALIZED.value
            if symbol.since > session.branch:
                return Code.FUNCTION_NOT_FOUND.value
            if symbol.takes:
                target = session.resolve(arguments[0], symbol.takes)
                inject(session.store, target.gpu, call)
                symbol.function(session, target, *arguments[1:])
            else:
                if symbol.needs_driver:
                    inject(session.store, session.node(), call)
                symbol.function(session, *arguments)
        except Refused as refusal:
            return int(refusal.code)
        except OSError as error:
            if not session.store.exists():
                return Code.DRIVER_NOT_LOADED.value
            return int(Code.NO_PERMISSION if isinstance(error, PermissionError) else Code.OPERATING_SYSTEM)
        return Code.SUCCESS.value

    return function
