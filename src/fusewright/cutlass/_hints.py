"""Tuning hints. They are checked for spelling, kept, and change nothing: the planner chooses for itself."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fusewright.cutlass.library import (
    EpilogueScheduleType,
    KernelScheduleType,
    OpcodeClass,
    SplitKMode,
    TileSchedulerType,
)
from fusewright.ir.errors import ArgumentError

E = TypeVar("E", bound=enum.Enum)


def member(kind: type[E], value: Any) -> E:
    """The enum's member, given as itself or by a name such as "tensor_op"."""
    spelled = value.replace("_", "").lower() if isinstance(value, str) else None
    for found in kind:
        if found is value or found.name.replace("_", "").lower() == spelled:
            return found
    raise ArgumentError(f"{value!r} is no {kind.__name__}. Use one of: {', '.join(kind.__members__)}.")


def check_split_k(split_k: Any) -> None:
    if not (isinstance(split_k, tuple | list) and len(split_k) == 2):
        raise ArgumentError(f"split_k must be a mode and a count, as in ('serial', 1); got {split_k!r}.")
    member(SplitKMode, split_k[0])


@dataclasses.dataclass
class MathInstruction:
    instruction_shape: Sequence[int] = (16, 8, 16)
    opcode_class: OpcodeClass = OpcodeClass.TensorOp


@dataclasses.dataclass
class TileDescription:
    threadblock_shape: Sequence[int] = (128, 128, 64)
    warp_count: Sequence[int] = (2, 2, 1)
    stages: int | None = None
    cluster_shape: Sequence[int] = (1, 1, 1)
    math_instruction: MathInstruction = dataclasses.field(default_factory=MathInstruction)
    kernel_schedule: KernelScheduleType = KernelScheduleType.ScheduleAuto
    epilogue_schedule: EpilogueScheduleType = EpilogueScheduleType.ScheduleAuto
    tile_scheduler: TileSchedulerType = TileSchedulerType.Default


def as_tile_description(value: Any) -> TileDescription:
    if isinstance(value, TileDescription):
        return value
    known = ["instruction_shape", *(field.name for field in dataclasses.fields(TileDescription))]
    if not isinstance(value, dict) or not value.keys() <= set(known):
        raise ArgumentError(
            f"a tile description is one of tile_descriptions(), or a dict of: {', '.join(known)}. Got {value!r}."
        )
    description = TileDescription(**{name: item for name, item in value.items() if name != "instruction_shape"})
    if "instruction_shape" in value:
        description.math_instruction = MathInstruction(value["instruction_shape"])
    return description


class Hint:
    """A plan's attribute that is checked against an enum, or by a function. Setting None restores its default."""

    def __init__(self, kind: type[enum.Enum] | Callable[[Any], Any], default: Any = None) -> None:
        self._convert = functools.partial(member, kind) if isinstance(kind, enum.EnumMeta) else kind  # type: ignore[arg-type]
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, plan: Any, owner: type | None = None) -> Any:
        return self if plan is None else vars(plan).get(self._name, self._default)

    def __set__(self, plan: Any, value: Any) -> None:
        vars(plan)[self._name] = self._default if value is None else self._convert(value)
