"""The table of C symbols, which the other modules of this package fill."""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., None])


class Kind(Flag):
    """What a handle names."""

    NONE = 0
    GPU = auto()
    MIG_DEVICE = auto()
    GPU_INSTANCE = auto()
    COMPUTE_INSTANCE = auto()
    DEVICE = GPU | MIG_DEVICE


class Symbol(NamedTuple):
    function: Callable[..., None]
    takes: Kind
    """The handles allowed as first argument; the function gets that one resolved."""
    since: int
    """The first driver branch that has it."""
    needs_driver: bool


SYMBOLS: dict[str, Symbol] = {}


def symbol(
    *names: str, takes: Kind = Kind.GPU, since: int = 0, needs_driver: bool = True
) -> Callable[[F], F]:
    def register(function: F) -> F:
        SYMBOLS.update(dict.fromkeys(names, Symbol(function, takes, since, needs_driver)))
        return function

    return register
