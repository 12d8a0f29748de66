"""What the CPU's templates ask of their back end: a register-blocked matmul microkernel, and a prefetch queue."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.kernel.builder import Builder
from fusewright.kernel.intrinsics import Intrinsic

#: The rows of the microkernel's accumulator, and its columns for elements of a size. Only the C compiler knows them.
PANEL_ROWS, PANEL_COLUMNS = Intrinsic("panel_rows"), Intrinsic("panel_columns", ("constant",))
#: On every CPU, the microkernel's rows and its columns of float32 divide these.
MOST_PANEL_ROWS, MOST_PANEL_COLUMNS = 12, 32
#: Multiplies rows of A by a packed panel of B. The operands are A's strides along M and along K; A, B, the rows and
#: K; the accumulator, its row stride, and whether to overwrite it; and a prefetch queue to work off meanwhile.
MULTIPLY_PANEL = Intrinsic(
    "multiply_panel",
    ("constant", "constant", "address", "address", "value", "value", "address", "value", "value", "array"),
)
#: Transposes rows of K elements into a panel. The operands are the rows' stride, the panel, the rows, and K.
TRANSPOSE_INTO_PANEL = Intrinsic("transpose_into_panel", ("constant", "address", "address", "value"))
#: It takes this many rows, or the panel's columns if those are fewer.
TRANSPOSED_ROWS = 16

QUEUE_CLEAR = Intrinsic("queue_clear", ("array",))
QUEUE_PREFETCH = Intrinsic("queue_prefetch", ("array", "address"))
#: Issues all of the queue's prefetches now, and clears it.
QUEUE_FLUSH = Intrinsic("queue_flush", ("array",))
#: Spreads the queue's prefetches over this many steps of the microkernel.
QUEUE_SPREAD = Intrinsic("queue_spread", ("array", "value"))


def prefetch_queue(kb: Builder) -> Buffer:
    """Runs of memory are too short for the hardware's prefetcher, and many prefetches at once would stall the core.

    So a template queues the cache lines that it will soon need, and the microkernel issues one now and then.
    """
    queue = kb.registers("prefetch_queue", dt.int64, 4100)
    kb.call(QUEUE_CLEAR, queue)
    return queue
