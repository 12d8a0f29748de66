"""Sizes far above real use. Past them, a mistake or a damaged file would only burn time and memory."""

#: Of one array. NumPy has 64, and the reference adds some of its own.
MOST_AXES = 32
#: In one traced function or graph.
MOST_OPS = 100_000
#: A serialised graph, which holds no binaries.
MOST_GRAPH_BYTES = 64 * 2**20
#: A saved plan, both as a file and unpacked.
MOST_PLAN_BYTES = 2**30
