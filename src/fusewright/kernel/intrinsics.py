"""The hardware operations that templates call. A back end defines each as `fw_<name>` in its header."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir.nodes import Node
from fusewright.kernel.ir import Statement

#: A constant is a template argument. An address is that of a `Read`, which is not loaded. An array is its buffer.
Operand: TypeAlias = Literal["constant", "value", "address", "array"]


class Intrinsic(NamedTuple):
    name: str
    operands: tuple[Operand, ...] = ()
    writes_first: bool = False  # whether it writes the memory of its first operand


@dataclass(frozen=True)
class Call(Statement):
    intrinsic: Intrinsic
    args: tuple[Node, ...]


class Apply(Node, op="apply"):
    """The result of an intrinsic."""

    intrinsic: Intrinsic


# Integer arithmetic that the index algebra lacks. Division and comparison are unsigned.
MINIMUM, MAXIMUM, DIVIDE, IS_BELOW = (
    Intrinsic(f"index_{name}", ("value", "value")) for name in ("min", "max", "divide", "is_below")
)
#: Returns its operand. The compiler may hoist that value out of a loop, but cannot reassociate it with other terms.
OPAQUE = Intrinsic("opaque", ("value",))
#: Returns its operand, which must be the same in all lanes. The compiler may then keep it in a uniform register.
UNIFORM = Intrinsic("uniform", ("value",))
#: True in one lane of a converged warp. Under this test, TMA takes its operands straight from uniform registers.
ELECT = Intrinsic("elect")
#: A shuffle: returns the value that the given lane holds.
FROM_LANE = Intrinsic("from_lane", ("value", "value"))
#: A bit for each lane in which the operand is true.
BALLOT = Intrinsic("ballot", ("value",))
#: A bit for each lane whose value equals this one's. The first operand is how many bits the values have.
MATCH = Intrinsic("match", ("constant", "value"))
#: Adds 1 to a counter in global memory, and gives its old value.
ATOMIC_INCREMENT = Intrinsic("atomic_increment", ("address",), True)
#: Atomically adds to an integer of 32 or 64 bits in global or shared memory, and gives its old value. Only `kb.let` or
#: `kb.value` runs it exactly once.
FETCH_ADD = Intrinsic("fetch_add", ("address", "value"), True)
#: The number of bits that are set in an unsigned integer, as an int32.
POPCOUNT = Intrinsic("popcount", ("value",))
#: Picks four of the eight bytes of two words. Each hexadecimal digit of the constant is one's number, the lowest first.
PERMUTE_BYTES = Intrinsic("permute_bytes", ("constant", "value", "value"))
#: (a & b) ^ c, as one instruction.
AND_XOR = Intrinsic("and_xor", ("value", "value", "value"))
#: For each 16-bit float, a * b + c on words that hold two of them, and the word of two float32 rounded to it.
PACKED_FMA = {name: Intrinsic(f"packed_fma_{name}", ("value", "value", "value")) for name in ("bfloat16", "float16")}
PACKED_CAST = {name: Intrinsic(f"pair_of_{name}", ("value", "value")) for name in ("bfloat16", "float16")}
#: The two float8_e4m3fn in a word's low half, as a word of two float16.
WIDEN_FLOAT8_PAIR = Intrinsic("widen_float8_pair", ("value",))
#: Loads memory that is read only once, past L1. The operands are the bytes, the fragment, the first of its words to
#: fill, and the address.
LOAD_STREAMING = Intrinsic("load_streaming", ("constant", "array", "value", "address"))
#: As LOAD_STREAMING, but through L1, and L2 fetches all of the 256 bytes around the address.
LOAD_AND_PREFETCH = Intrinsic("load_and_prefetch", ("constant", "array", "value", "address"))
#: Loads 2 to 16 bytes of global memory, or zeros unless the last operand is true. The others are LOAD_STREAMING's, and
#: 2 bytes fill a whole word. It is one predicated instruction, and nothing waits for it before the words are used.
LOAD_OR_ZERO = Intrinsic("load_or_zero", ("constant", "array", "value", "address", "value"))
#: Returns its operand, and tells the compiler that it is seldom true.
UNLIKELY = Intrinsic("unlikely", ("value",))

#: These access 32 or 64 bits of global memory that other blocks use at the same time. They order no other access, so a
#: flag must share its word with the data that it announces.
LOAD_RELAXED = Intrinsic("load_relaxed", ("address",))
STORE_RELAXED = Intrinsic("store_relaxed", ("address", "value"), True)
#: One turn of a wait for another block. The emulator runs one block at a time, and fails here, since a kernel that
#: waits for a block that has not started can deadlock on a GPU.
SPIN = Intrinsic("spin")
#: Waits until a word of the scratch buffer has this value, which a block that has started must set. The thread's later
#: bulk copies then follow those that the setting thread had finished.
WAIT_FOR_FLAG = Intrinsic("wait_for_flag", ("address", "value"))
SET_FLAG = Intrinsic("set_flag", ("address", "value"), True)
#: Copies this many contiguous bytes from global to shared memory, and counts them on an mbarrier.
BULK_LOAD = Intrinsic("bulk_load", ("constant", "address", "address", "address"))
#: Copies this many contiguous bytes of float32 from shared to global memory, and waits until they have arrived. If the
#: last operand is true, they are added to what is there.
BULK_ACCUMULATE = Intrinsic("bulk_accumulate", ("constant", "address", "address", "value"))

WARP_BARRIER = Intrinsic("warp_barrier")
#: The operands are the number of threads that wait or arrive, and the barrier's id.
NAMED_BARRIER_WAIT = Intrinsic("named_barrier_wait", ("constant", "value"))
NAMED_BARRIER_ARRIVE = Intrinsic("named_barrier_arrive", ("constant", "value"))
#: Sets the register count of the warpgroup's threads. The second operand says whether that raises it.
SET_REGISTERS = Intrinsic("set_registers", ("constant", "constant"))
#: The compiler may move no use of these registers across this point.
FENCE_REGISTERS = Intrinsic("fence_registers", ("array",))
#: Prefetches a cache line. The address may lie outside its array.
PREFETCH_ANYWHERE = Intrinsic("prefetch_anywhere", ("address",))
#: On the CPU: as PREFETCH_ANYWHERE, and the number of threads that run the kernel's blocks.
PREFETCH, THREAD_COUNT = Intrinsic("prefetch", ("address",)), Intrinsic("thread_count")
#: In a CPU's "simd" loop: a * b + c, which is fused if the CPU has FMA.
MULTIPLY_ADD = Intrinsic("multiply_add", ("value", "value", "value"))
#: On the CPU: the sum of this many adjacent float32 elements, which is a power of two.
SUM_LANES = Intrinsic("sum_lanes", ("constant", "address"))

MBARRIER_INIT = Intrinsic("mbarrier_init", ("address", "value"))
#: Makes initialised mbarriers visible to TMA and to the cluster.
MBARRIER_INIT_FENCE = Intrinsic("mbarrier_init_fence")
MBARRIER_ARRIVE = Intrinsic("mbarrier_arrive", ("address",))
#: Arrives at the same mbarrier in the cluster's block of this rank.
MBARRIER_ARRIVE_REMOTE = Intrinsic("mbarrier_arrive_remote", ("address", "value"))
#: Arrives, and makes the phase wait for this many bytes from TMA.
MBARRIER_EXPECT_BYTES = Intrinsic("mbarrier_expect_bytes", ("address", "value"))
#: Arrives once the thread's async copies have landed.
MBARRIER_ARRIVE_AFTER_COPIES = Intrinsic("mbarrier_arrive_after_copies", ("address",))
#: Makes the phase wait for the thread's async copies, without counting as an arrival.
MBARRIER_TRACK_COPIES = Intrinsic("mbarrier_track_copies", ("address",))
#: Waits until the phase of this parity has completed.
MBARRIER_WAIT = Intrinsic("mbarrier_wait", ("address", "value"))

#: Stores 1, 2 or 4 words of an array to the same place in the cluster's block of this rank, and counts their bytes on
#: the same mbarrier there. Unlike a plain store and a cluster barrier, it needs no memory fence.
STORE_REMOTE = Intrinsic("store_remote", ("constant", "address", "array", "value", "address"))

#: Copies a number of bytes from global to shared memory, or stores zeros unless the last operand is true.
ASYNC_COPY = Intrinsic("async_copy", ("constant", "address", "address", "value"))
#: As ASYNC_COPY, where the last operand is how many of the bytes are copied. The others become zeros.
ASYNC_COPY_PREFIX = Intrinsic("async_copy_prefix", ("constant", "address", "address", "value"))
#: As ASYNC_COPY, with no condition, and into any shared buffer. Unlike a `Move`, no barrier waits for it.
COPY = Intrinsic("copy", ("constant", "address", "address"))
WAIT_FOR_COPIES = Intrinsic("finish_copies")
#: Orders earlier accesses to shared memory by threads before later ones by TMA or an async MMA. Barriers do not.
PROXY_FENCE = Intrinsic("proxy_fence")

#: A group of async MMAs lies between these two.
MMA_BEGIN, MMA_COMMIT = Intrinsic("mma_begin"), Intrinsic("mma_commit")
#: Waits until at most this many groups are unfinished.
MMA_WAIT = Intrinsic("mma_wait", ("constant",))
#: Loads four 8 x 8 matrices from shared memory. The operands are whether to transpose them, the fragment, the first of
#: its words to fill, and the row that this lane points to.
LOAD_MATRICES = Intrinsic("load_matrices", ("constant", "array", "value", "address"))
#: The reverse of LOAD_MATRICES, with no transpose. The operands are the row, the fragment and its first word.
STORE_MATRICES = Intrinsic("store_matrices", ("address", "array", "value"))
#: Transposes an 8 x 8 matrix of 16-bit elements, of which each lane has a word, as after LOAD_MATRICES.
TRANSPOSE_MATRIX = Intrinsic("transpose_matrix", ("value",))
