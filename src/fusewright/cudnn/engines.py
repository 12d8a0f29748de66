"""cuDNN's engines, knobs and notes, mapped to the candidate schedules that `tune=True` chooses from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright.cudnn.arguments import integer
from fusewright.cudnn.enums import behavior_note, knob_type, numerical_note
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.translate import Translation
from fusewright.ir import dtypes as dt
from fusewright.ir.choices import CANDIDATES
from fusewright.ir.target import Target


@dataclass(frozen=True)
class knob:
    type: knob_type
    min_value: int
    max_value: int
    stride: int = 1


#: The only knob.
KNOB = knob(knob_type.KERNEL_CFG, 0, len(CANDIDATES) - 1)


class Config(NamedTuple):
    """An engine and its knob. Engine 0 may round float32 matmul operands to TF32, and engine 1 never does."""

    engine: int
    kernel_cfg: int

    def __str__(self) -> str:
        return f"eng{self.engine}_k{knob_type.KERNEL_CFG.value}={self.kernel_cfg}"

    @staticmethod
    def checked(engine: Any, kernel_cfg: Any, engine_count: int = 2) -> Config:
        """Either engine passes by default, since a saved document may have been made for another device."""
        engine, kernel_cfg = integer(engine, "an engine"), integer(kernel_cfg, "a knob's value")
        if not 0 <= engine < engine_count:
            raise GraphError(f"there is no engine {engine}: the last is {engine_count - 1}.")
        if not KNOB.min_value <= kernel_cfg <= KNOB.max_value:
            raise GraphError(f"{KNOB.type.name} must lie in [{KNOB.min_value}, {KNOB.max_value}], got {kernel_cfg}.")
        return Config(engine, kernel_cfg)


class Engines(NamedTuple):
    translation: Translation
    target: Target

    @property
    def number(self) -> int:
        return 2 if self.target.is_gpu and dt.float32 in self.translation.matmul_dtypes else 1

    def configs(self, only_first: bool) -> list[Config]:
        """The useful configs, with the heuristics' choice first. Only a GPU has blocks, and only its matmuls tiles."""
        unused = set() if self.target.is_gpu else {"threads", "blocks", "tile"}
        unused |= set() if self.translation.matmul_dtypes else {"tile"}
        numbers = [number for number, choices in enumerate(CANDIDATES) if unused.isdisjoint(choices)]
        numbers = numbers[:1] if only_first else numbers
        return [Config(engine, number) for number in numbers for engine in range(self.number)]

    def config(self, engine: Any, knobs: Mapping[knob_type, int]) -> Config:
        if not isinstance(knobs, Mapping) or knobs.keys() - {KNOB.type}:
            raise GraphError(f"the knobs must be a dict with no key but knob_type.{KNOB.type.name}, got {knobs!r}.")
        return Config.checked(engine, knobs.get(KNOB.type, 0), self.number)

    def behavior(self) -> list[behavior_note]:
        on_gpu = [behavior_note.SUPPORTS_CUDA_GRAPH_NATIVE_API] if self.target.is_gpu else []
        return [behavior_note.RUNTIME_COMPILATION, *on_gpu]

    def numerics(self, config: Config) -> list[numerical_note]:
        notes = [numerical_note.STRICT_NAN_PROP]
        if self.number > 1 and config.engine == 0:
            return [*notes, numerical_note.DOWN_CONVERT_INPUTS, numerical_note.TENSOR_CORE]
        has_narrow = self.target.is_gpu and any(dtype.bits < 32 for dtype in self.translation.matmul_dtypes)
        return [*notes, numerical_note.TENSOR_CORE] if has_narrow else notes
