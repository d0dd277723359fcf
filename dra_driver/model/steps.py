"""The changes that can be made to a GPU. Each may be repeated after a kill."""

from msgspec import Struct

from dra_driver.model.gpu import Gpu, Placement


class SetMigMode(Struct, frozen=True, tag=True):
    enabled: bool


class Destroy(Struct, frozen=True, tag=True):
    placement: Placement


class Create(Struct, frozen=True, tag=True):
    """Makes the GPU instance if it is missing, then the compute instances that it lacks."""

    placement: Placement


Step = SetMigMode | Destroy | Create


def describe(step: Step, gpu: Gpu) -> str:
    if isinstance(step, SetMigMode):
        return f"turn MIG mode {'on' if step.enabled else 'off'}"
    return f"{'create' if isinstance(step, Create) else 'destroy'} {gpu.describe(step.placement)}"
