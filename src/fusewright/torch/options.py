"""The back end's options and modes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fusewright.ir.errors import ArgumentError


class Options(NamedTuple):
    eager_random: bool = False
    tune: bool = False
    batch_invariant: bool = False
    library_calls: bool = True
    fuse_attention: bool = False
    cuda_graphs: bool = False

    @property
    def calls_libraries(self) -> bool:
        return self.library_calls and not self.batch_invariant  # no library promises batch invariance


#: The options that each mode sets, under Inductor's names.
_MODES = {
    "default": (),
    "reduce-overhead": ("cuda_graphs",),
    "max-autotune": ("tune", "cuda_graphs"),
    "max-autotune-no-cudagraphs": ("tune",),
}


def parse(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ArgumentError(f"the fusewright back end has no mode {mode!r}; it has {', '.join(_MODES)}.")
    for name, value in (options or {}).items():
        if name not in Options._fields:
            raise ArgumentError(f"the fusewright back end has no option {name!r}; it has {', '.join(Options._fields)}.")
        if not isinstance(value, bool):
            raise ArgumentError(f"the option {name} must be True or False, got {value!r}.")
    return Options(**{**dict.fromkeys(_MODES[mode or "default"], True), **(options or {})})
