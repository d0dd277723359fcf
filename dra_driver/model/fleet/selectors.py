"""Evaluates device selectors as the scheduler does, or declines to: None is never a guess."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import celpy
from celpy import celtypes as cel
from celpy.celparser import CELParseError

from dra_driver.model.fleet.objects import Device
from dra_driver.model.quantity import parse_quantity

# The library logs each error that it also returns.
logging.getLogger("celpy").addHandler(logging.NullHandler())

# `parse_quantity` rounds, so only spellings of whole numbers are taken.
_WHOLE = re.compile(r"\d+([KMGTPE]i|[kMGTPE])?|\d*\.\d{1,3}[kMGTPE]|\d*\.(5|25|75)[KMGTPE]i")
_PLAIN_READ = re.compile(r"""device\.(?:driver\b|(?:attributes|capacity)\[(?:'[^']*'|"[^"]*")\]\.(\w+))""")


@dataclass(frozen=True)
class _Ordered:
    """A quantity or a version. Without a value it is one that is not understood here."""

    kind: str
    value: tuple[int, ...] | None

    def compare(self, other: object) -> int:
        if not (isinstance(other, _Ordered) and self.kind == other.kind and self.value and other.value):
            raise TypeError("not comparable")
        return (self.value > other.value) - (self.value < other.value)

    def __eq__(self, other: object) -> bool:
        return self.compare(other) == 0


def _quantity(text: str) -> _Ordered:
    return _Ordered("quantity", (parse_quantity(text),) if _WHOLE.fullmatch(text) else None)


def _semver(text: str) -> _Ordered:
    is_plain = re.fullmatch(r"\d+\.\d+\.\d+", text)
    return _Ordered("version", tuple(map(int, text.split("."))) if is_plain else None)


# What Kubernetes adds to CEL, as far as selectors on GPUs have a use for it.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": _quantity,
    "semver": _semver,
    "compareTo": lambda one, other: cel.IntType(one.compare(other)),
    "isGreaterThan": lambda one, other: cel.BoolType(one.compare(other) > 0),
    "isLessThan": lambda one, other: cel.BoolType(one.compare(other) < 0),
    "asInteger": lambda quantity: cel.IntType(quantity.value[0]),
    "major": lambda version: cel.IntType(version.value[0]),
    "minor": lambda version: cel.IntType(version.value[1]),
    "patch": lambda version: cel.IntType(version.value[2]),
    "lowerAscii": lambda text: cel.StringType(text.encode().lower().decode()),
    "upperAscii": lambda text: cel.StringType(text.encode().upper().decode()),
}
_KNOWN = {
    *_FUNCTIONS,
    *("has", "all", "exists", "exists_one", "map", "filter", "size", "int"),
    *("contains", "startsWith", "endsWith", "matches"),
}
_VALUES: dict[str, Callable[[Any], Any]] = {
    "string": cel.StringType,
    "int": cel.IntType,
    "bool": cel.BoolType,
    "version": _semver,
}


def selects(expression: str, driver: str, device: Device) -> bool | None:
    return _compiled(expression).selects(driver, device)


class _Selector:
    def __init__(self, expression: str) -> None:
        self._program = _program(expression)
        # An evaluation takes a millisecond, and a fleet's devices differ in little that a selector reads.
        is_plain = "device" not in _PLAIN_READ.sub("", expression)
        self._reads = set(_PLAIN_READ.findall(expression)) if is_plain else None
        self._answers: dict[str, bool | None] = {}

    def selects(self, driver: str, device: Device) -> bool | None:
        attributes, capacity = self._read(device.attributes), self._read(device.capacity)
        key = repr((driver, attributes, capacity, device.allow_multiple_allocations))
        if key not in self._answers:
            self._answers[key] = self._evaluate(driver, device)
        return self._answers[key]

    def _read(self, values: Mapping[str, object]) -> list[tuple[str, object]]:
        reads = self._reads
        return [each for each in values.items() if reads is None or each[0].rpartition("/")[2] in reads]

    def _evaluate(self, driver: str, device: Device) -> bool | None:
        if self._program is None:
            return None
        try:
            answer = self._program.evaluate({"device": _as_cel(driver, device)})
        except Exception:  # The library lets through whatever a function raises.
            return None
        return bool(answer) if isinstance(answer, bool | cel.BoolType) else None


_compiled = cache(_Selector)


def _program(expression: str) -> Any:
    environment = celpy.Environment()
    try:
        tree = environment.compile(expression)
    except (CELParseError, RecursionError):
        return None
    for call in list(tree.iter_subtrees()):
        name = {"member_dot_arg": 1, "ident_arg": 0}.get(call.data)
        if name is not None and call.children[name] == "bind":
            _expand_bind(environment, call)
        elif name is not None and call.children[name] not in _KNOWN:
            return None
    return environment.program(tree, _FUNCTIONS)


def _expand_bind(environment: Any, call: Any) -> None:
    """The library lacks `cel.bind(name, value, body)`, which equals `[value].map(name, body)[0]`."""
    name, value, body = call.children[2].children
    template = environment.compile("[value].map(name, body)[0]")
    index = next(template.find_data("member_index"))
    for arguments in list(template.find_data("exprlist")):
        arguments.children = [value] if len(arguments.children) == 1 else [name, body]
    call.data, call.children = index.data, index.children


def _as_cel(driver: str, device: Device) -> Any:
    attributes = {
        name: _VALUES[kind](value) if kind in _VALUES else _Ordered(kind, None)
        for name, typed in device.attributes.items()
        for kind, value in typed.items()
    }
    capacity = {name: _quantity(each.value) for name, each in device.capacity.items()}
    return _map(
        {
            "driver": cel.StringType(driver),
            "attributes": _by_domain(driver, attributes),
            "capacity": _by_domain(driver, capacity),
            "allowMultipleAllocations": cel.BoolType(device.allow_multiple_allocations),
        }
    )


def _by_domain(driver: str, values: Mapping[str, Any]) -> Any:
    domains: dict[str, dict[str, Any]] = {}
    for qualified, value in values.items():
        domain, _, name = qualified.rpartition("/")
        domains.setdefault(domain or driver, {})[name] = value
    return _map({domain: _map(each) for domain, each in domains.items()})


def _map(values: Mapping[str, Any]) -> Any:
    return cel.MapType({cel.StringType(key): value for key, value in values.items()})
