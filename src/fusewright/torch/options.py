"""The back end's options and modes, and their equivalents among Inductor's."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch._inductor

from fusewright.ir.errors import ArgumentError
from fusewright.torch.report import log


class Options(NamedTuple):
    eager_random: bool = False
    tune: bool = False
    batch_invariant: bool = False
    library_calls: bool | None = None  # by default, only where they are faster than our kernels
    fuse_attention: bool = False
    cuda_graphs: bool = False

    @property
    def calls_libraries(self) -> bool:
        return self.library_calls is not False and not self.batch_invariant  # no library promises batch invariance


#: The options that each mode sets, under Inductor's names.
_MODES = {
    "default": (),
    "lite": ("eager_random",),  # it asks for eager's numbers, from which only our dropout departs
    "reduce-overhead": ("cuda_graphs",),
    "max-autotune": ("tune", "cuda_graphs"),
    "max-autotune-no-cudagraphs": ("tune",),
}
#: Inductor's switches that have a meaning here, each with the option that it turns on.
_INDUCTOR_SWITCHES = {
    "triton.cudagraphs": "cuda_graphs",
    "fallback_random": "eager_random",
    "max_autotune": "tune",
    "max_autotune_gemm": "tune",
    "max_autotune_pointwise": "tune",
    "coordinate_descent_tuning": "tune",
}
#: Inductor's list of the kernels that it may choose for a matmul, where "ATEN" stands for library calls.
_GEMM_BACKENDS = "max_autotune_gemm_backends"
#: `torch.compile` takes these for itself, so they come here only from `explain` and `profile`.
_DYNAMO_OPTIONS = ("guard_filter_fn", "use_aoti")


def _ignore(name: Any, value: Any) -> None:
    """Accepts an option of Inductor's that has no meaning here, and refuses any other."""
    known = [*Options._fields, *_DYNAMO_OPTIONS, *torch._inductor.list_options()]
    if name not in known:
        guess = "".join(f" Did you mean {other!r}?" for other in difflib.get_close_matches(str(name), known, 1, 0.8))
        raise ArgumentError(
            f"the fusewright back end has no option {name!r}; it has {', '.join(Options._fields)}, "
            f"and accepts Inductor's.{guess}"
        )
    if callable(value) and name not in _DYNAMO_OPTIONS:  # a pass of the user's might change results
        log.warning("the option %s is Inductor's, and its function is never called.", name)
    else:
        log.info("the option %s has no effect on fusewright.", name)


def parse(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """Our own options take precedence over Inductor's, and those over the mode."""
    if mode is not None and mode not in _MODES:
        raise ArgumentError(f"the fusewright back end has no mode {mode!r}; it has {', '.join(_MODES)}.")
    own, translated = {}, dict[str, bool]()
    for given, value in (options or {}).items():
        name = given.replace("-", "_") if isinstance(given, str) else given  # as Inductor does
        if name == _GEMM_BACKENDS:
            translated |= {} if "ATEN" in str(value).upper() else {"library_calls": False}
        elif name not in Options._fields and name not in _INDUCTOR_SWITCHES:
            _ignore(name, value)
        elif not isinstance(value, bool):
            raise ArgumentError(f"the option {name} must be True or False, got {value!r}.")
        elif name in Options._fields:
            own[name] = value
        else:
            translated[_INDUCTOR_SWITCHES[name]] = value or translated.get(_INDUCTOR_SWITCHES[name], False)
    return Options(**dict.fromkeys(_MODES[mode or "default"], True) | translated | own)
