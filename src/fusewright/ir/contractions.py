"""Finds the sums of broadcast products that are matmuls, such as `(a[:, None, :] * b[None, :, :]).sum(-1)`."""

from collections import Counter
from typing import NamedTuple

from fusewright.ir.axes import varying_axes
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, is_map, toposort
from fusewright.ir.nodes import Cast, Node, Reduce


class Contraction(NamedTuple):
    """The two operands have the product's shape, whose axes are sorted here by their part in a matmul."""

    a: Node
    b: Node
    batch: tuple[int, ...]
    rows: tuple[int, ...]  # those that only `a` varies along
    columns: tuple[int, ...]  # those that only `b` varies along
    depth: tuple[int, ...]  # K
    product_dtype: DType  # the narrowest one that the program rounds each product to


def _product_chain(total: Node) -> list[Node]:
    """A float sum's terms, and the casts under them down to a product. It is empty for any other node."""
    if not isinstance(total, Reduce) or total.reduction.combine.name != "add" or total.dtype.kind != "f":
        return []
    chain = [total.args[0]]
    while isinstance(chain[-1], Cast) and chain[-1].dtype.kind == "f" and chain[-1].dtype.bits >= 16:
        chain.append(chain[-1].args[0])
    return chain if is_map(chain[-1], "multiply") and chain[-1].dtype is total.dtype else []


def contractions(graph: Graph) -> dict[Node, Contraction]:
    """Each sum that is a matmul, and whose products nothing else uses."""
    order = toposort(graph.results)
    chains = {node: chain for node in order if isinstance(node, Reduce) and (chain := _product_chain(node))}
    if not chains:
        return {}
    uses = Counter([*graph.results, *(arg for node in order for arg in node.args)])
    varying, found = varying_axes(order), dict[Node, Contraction]()
    for total, chain in chains.items():
        (a, b), depth = chain[-1].args, total.reduction.axes
        kept = [axis for axis in range(len(a.shape)) if axis not in depth]
        batch = tuple(axis for axis in kept if axis in varying[a] and axis in varying[b])
        rows, columns = (tuple(axis for axis in kept if axis in varying[x] and axis not in batch) for x in (a, b))
        shares_depth = bool(varying[a] & varying[b] & set(depth))
        if rows and columns and shares_depth and all(uses[node] == 1 for node in chain):
            narrowest = min((node.dtype for node in chain), key=lambda dtype: dtype.bits)
            found[total] = Contraction(a, b, batch, rows, columns, depth, narrowest)
    return found
