"""Sizes far above real use. Past them, a mistake or a damaged file would only burn time and memory."""

from fusewright.ir.errors import ShapeError

#: The axes of one array. NumPy has 64, and the reference adds some of its own.
MOST_AXES = 32
#: The ops in one traced function or graph.
MOST_OPS = 100_000
#: A serialised graph, which holds no binaries.
MOST_GRAPH_BYTES = 64 * 2**20
#: A saved plan's graphs, sources and binaries, unpacked; and its whole file, with any weights.
MOST_PLAN_BYTES, MOST_FILE_BYTES = 256 * 2**20, 16 * 2**30


def require_rank(axes: int) -> None:
    if axes > MOST_AXES:
        raise ShapeError(f"an array has {axes} axes, and the limit is {MOST_AXES}. Merge some with a reshape.")
