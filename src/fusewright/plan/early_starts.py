"""The proof of which launches may run their early loads while earlier kernels are still running.

With PDL, a kernel starts once the one before it has launched its dependents. That one may have done so before its own
wait, so any number of earlier kernels may be running. The proof rests on three facts.

1. Every block waits before it stores or ends. So a kernel that has ended, or has waited, follows all earlier ones.
2. A plan's first kernel waits before it does anything else. When any later one starts, all work from before the plan
   has therefore ended, whoever launched it and whatever it wrote.
3. What remains is the plan's own kernels. They never write an input that is not among their `written`: its memory is
   the caller's throughout the call, and a call whose inputs overlap a written one is refused or planned as one buffer.

So each launch but the first may load such inputs early. So may the first, if the caller knows more: see `Settled`.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir.buffer import Buffer
from fusewright.runtime.host_program import Launch


def with_early_starts(
    launches: Sequence[Launch], inputs: Sequence[Buffer]
) -> tuple[list[Launch], frozenset[int] | None]:
    """The launches with their flags set, and the inputs that must be settled for the first to start early too.

    The latter is None if it never can.
    """
    written = {buffer.name for launch in launches for buffer in launch.code.written}
    unwritten = {buffer.name: position for position, buffer in enumerate(inputs) if buffer.name not in written}

    def is_safe(launch: Launch) -> bool:
        early = launch.code.early_loads
        return early is not None and all(buffer.name in unwritten for buffer in early)

    found = list(launches[:1])
    found += (replace(x, code=x.code.with_early_start(1)) if is_safe(x) else x for x in launches[1:])
    if not launches or not is_safe(launches[0]):
        return found, None
    # If the first does not wait, fact 2 fails for the later ones too.
    loaded = (buffer for launch in filter(is_safe, launches) for buffer in launch.code.early_loads or ())
    return found, frozenset(unwritten[buffer.name] for buffer in loaded)
